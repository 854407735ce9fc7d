# A cluster that grows from no GPU to four while a sweep runs. It needs KubeRay 1.6 or later.
# Replace IMAGE with the one built from deploy/Dockerfile. docs/clusters.md has the commands.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: farm
spec:
  rayVersion: "2.61.0"
  # The operator makes a token and gives it to every container, including those that it adds.
  # They would not inherit a token that came through `envFrom`.
  authOptions:
    mode: token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 300
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # The head runs the sweep's driver, and no jobs.
    template:
      spec:
        containers:
          - name: head
            image: IMAGE
            env:
              # The sweep passes this cap to every worker. It must stay under their `sizeLimit`.
              - name: FARM_CACHE_LIMIT
                value: 80G
            envFrom:
              - secretRef:
                  name: farm-settings # FARM_DB, and HF_TOKEN if you have one.
            resources:
              limits: { cpu: "2", memory: 8Gi }
  workerGroupSpecs:
    - groupName: gpus
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      rayStartParams:
        num-gpus: "1"
        object-store-memory: "104857600" # Only jobs and results pass through Ray.
      template:
        spec:
          containers:
            - name: worker
              image: IMAGE
              env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: { name: farm-settings, key: HF_TOKEN, optional: true }
              # Requests default to these limits. With whole cores, a node whose CPU manager policy
              # is `static` gives the pod cores of its own. For NVIDIA, write nvidia.com/gpu.
              resources:
                limits: { cpu: "8", memory: 64Gi, amd.com/gpu: "1" }
              volumeMounts:
                - { name: cache, mountPath: /var/cache/farm }
          volumes:
            - name: cache
              emptyDir: { sizeLimit: 100Gi }

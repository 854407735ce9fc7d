# One image for the head and the workers of a KubeRay cluster. Build it in the repository's root:
#
#   AMD:     docker build -f deploy/Dockerfile -t IMAGE .
#   NVIDIA:  docker build -f deploy/Dockerfile -t IMAGE \
#                --build-arg BASE=ubuntu:24.04 --build-arg EXTRAS=cuda,postgres .
ARG BASE=rocm/dev-ubuntu-24.04:6.3.3
FROM ${BASE}
ARG EXTRAS=postgres

# gcc builds the kernels of the `cpu` target. Some releases of KubeRay probe a pod with wget.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates gcc libc6-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

# KubeRay's probes ask Ray's agent and dashboard over HTTP, which only `ray[default]` serves.
# The links keep `ray` on the path of any shell that KubeRay starts.
COPY . /tmp/source
RUN python3 -m venv /opt/farm \
    && /opt/farm/bin/pip install --no-cache-dir -c /tmp/source/constraints.txt \
        "/tmp/source[${EXTRAS}]" "ray[default]" \
    && ln -s /opt/farm/bin/farm /opt/farm/bin/ray /usr/local/bin/ \
    && rm -rf /tmp/source

# KubeRay starts Ray itself, so the image carries the settings that `farm node start` would make.
# Each job has its own memory cap; Ray's monitor would kill the worker and hide the cause.
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_memory_monitor_refresh_ms=0 \
    FARM_CACHE=/var/cache/farm
WORKDIR /srv/farm

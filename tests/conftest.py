import os

# ONNX Runtime has a telemetry client, and tests talk to loopback only.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

"""The command line, the scheduling of jobs, their verdicts and the SQL store."""

import os

# ONNX Runtime's Linux wheels hold a client for its makers' usage server. It reads this as it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

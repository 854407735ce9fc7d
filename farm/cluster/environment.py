"""The variables that Ray reads when it is imported."""

import os

from farm.cluster import gpus

_QUIET = {
    # Otherwise Ray finds the node's address by routing to a public DNS server. We pass it in.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working directory.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_DEFAULTS = {
    # Each job has its own memory cap. Ray's monitor would kill the worker and hide the cause.
    "RAY_memory_monitor_refresh_ms": "0",
    # A sweep needs few workers and starts them itself, so idle ones would only waste memory.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def prepare() -> None:
    os.environ.update(_QUIET)
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    gpus.prepare()

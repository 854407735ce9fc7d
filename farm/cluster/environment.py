"""What Ray reads from the environment as it is imported, and the AMD GPUs that it would miss."""

import os
from contextlib import suppress
from pathlib import Path

_QUIET = {
    # Ray then takes a node's address from us. It would find it by routing to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working directory.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_DEFAULTS = {
    # Each job has its own cap. Ray's monitor would kill the worker, which says nothing of the job.
    "RAY_memory_monitor_refresh_ms": "0",
    # Workers outnumber neither cores nor GPUs, and are started as a sweep asks for them.
    "RAY_enable_worker_prestart": "0",
}


def prepare() -> None:
    os.environ.update(_QUIET)
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    # Ray refuses to load with ROCr's variable alone. HIP's numbers what ROCr's has left.
    if (visible := _listed("ROCR_VISIBLE_DEVICES")) is not None:
        os.environ.setdefault("HIP_VISIBLE_DEVICES", ",".join(map(str, range(len(visible)))))


def amd_gpus(root: Path = Path("/")) -> list[str]:
    """The AMD GPUs that this process may use, as HIP numbers them.

    Ray finds them only through a package that ROCm does not always install, so we ask the kernel.
    """
    count = 0
    for node in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        with suppress(OSError, KeyError, ValueError):
            properties = dict(line.split() for line in node.read_text().splitlines())
            # A container sees every card in the topology, but has device files for its own.
            device = root / f"dev/dri/renderD{properties['drm_render_minor']}"
            count += int(properties["simd_count"]) > 0 and os.access(device, os.R_OK | os.W_OK)
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):
        if count and (visible := _listed(name)) is not None:
            return [each for each in visible if each != "-1"]
    return [str(number) for number in range(count)]


def _listed(name: str) -> list[str] | None:
    value = os.environ.get(name)
    return None if value is None else [each.strip() for each in value.split(",") if each.strip()]

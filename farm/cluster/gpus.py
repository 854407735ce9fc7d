"""Which of a machine's GPUs the farm uses, and the variables that tell Ray and the runtimes so.

Three variables hide AMD GPUs, in two steps. `ROCR_VISIBLE_DEVICES` picks among all the cards that
the process can open. `HIP_VISIBLE_DEVICES` then picks among those, by their position in the first
list; `CUDA_VISIBLE_DEVICES` stands in for it where it is not set. Ray reads and sets the HIP
variable if the `amdsmi` package is installed, and the CUDA one otherwise. So the farm leaves ROCr's
variable alone, and always gives the other two the same value.
"""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROCR, HIP, CUDA = (f"{name}_VISIBLE_DEVICES" for name in ("ROCR", "HIP", "CUDA"))

# The kernel's topology has no flag for an integrated GPU, so these are the targets that LLVM lists
# as APUs. MI300A is left out: it is an APU, but no discrete card stands beside it.
_INTEGRATED = (
    *("gfx902", "gfx909", "gfx90c", "gfx1013", "gfx1033", "gfx1035", "gfx1036", "gfx1037"),
    *("gfx1103", "gfx115", "gfx117"),
)


@dataclass(frozen=True)
class AmdGpu:
    architecture: str
    uuid: str

    @property
    def is_integrated(self) -> bool:
        return self.architecture.startswith(_INTEGRATED)


def prepare(root: Path = Path("/")) -> None:
    """Spells out HIP's variable, which Ray needs beside ROCr's, and hides integrated GPUs in it."""
    if (rocr := _listed(ROCR)) is not None and HIP not in os.environ:
        cuda = _listed(CUDA)
        # Slurm gives both variables the same value, and means one selection rather than two.
        positions = map(str, range(len(rocr)))
        os.environ[HIP] = ",".join(positions if cuda in (None, rocr) else cuda or ())
    visible = visible_amd_gpus(root)
    discrete = [number for number, gpu in visible.items() if not gpu.is_integrated]
    if 0 < len(discrete) < len(visible):
        os.environ[HIP] = ",".join(discrete)


def choose(nvidia_count: int, root: Path = Path("/")) -> list[str]:
    """The GPUs that this node offers, as their runtime numbers them. Sets the variables for Ray.

    Discrete AMD cards come first, then NVIDIA's, and an integrated GPU only if it is alone.
    """
    amd = visible_amd_gpus(root)
    listed = _listed(CUDA)
    nvidia = [str(number) for number in range(nvidia_count)] if listed is None else listed
    nvidia = [each for each in nvidia if each not in ("-1", "NoDevFiles")][:nvidia_count]
    has_discrete = not all(gpu.is_integrated for gpu in amd.values())
    chosen = list(amd) if has_discrete else nvidia or list(amd)
    if chosen:
        os.environ[HIP] = os.environ[CUDA] = ",".join(chosen)
    elif not nvidia_count and os.environ.get(HIP):  # `--gpus` may count cards that we cannot find.
        os.environ[CUDA] = os.environ[HIP]
    return chosen


def any_visible(root: Path = Path("/")) -> bool:
    """Whether this machine seems to have a GPU, judged without loading a runtime."""
    nvidia = any(root.glob("dev/nvidia[0-9]*")) and _listed(CUDA) not in ([], ["-1"])
    return nvidia or bool(visible_amd_gpus(root))


def gpu_in_slot(slot: int) -> str:
    """The GPU that Ray means by a slot number, on a node where it has read no list of GPUs.

    `ray start` without `amdsmi` ignores HIP's variable, and numbers its GPUs from zero.
    """
    listed = _listed(HIP) or []
    return listed[slot] if slot < len(listed) else str(slot)


def visible_amd_gpus(root: Path = Path("/")) -> dict[str, AmdGpu]:
    """The AMD GPUs that HIP would show, by the number that selects each in HIP's variable."""
    gpus = _amd_gpus(root)
    gpus = [gpus[index] for index in _selected(gpus, _listed(ROCR))]
    entries = _listed(HIP if HIP in os.environ else CUDA)
    return {str(index): gpus[index] for index in _selected(gpus, entries)}


def _amd_gpus(root: Path) -> list[AmdGpu]:
    """From the kernel's topology, since Ray finds them only through the optional `amdsmi`."""
    gpus = []
    nodes = root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*")
    for node in sorted(nodes, key=lambda node: int(node.name)):
        with suppress(OSError, KeyError, ValueError):
            pairs = (line.split() for line in (node / "properties").read_text().splitlines())
            properties = {name: int(value) for name, value in pairs}
            # A container sees every card in the topology, but has device files only for its own.
            device = root / f"dev/dri/renderD{properties['drm_render_minor']}"
            if properties["simd_count"] and os.access(device, os.R_OK | os.W_OK):
                version = properties.get("gfx_target_version", 0)
                name = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
                gpus.append(AmdGpu(name, f"GPU-{properties.get('unique_id', 0):016x}"))
    return gpus


def _selected(gpus: Sequence[AmdGpu], entries: list[str] | None) -> list[int]:
    """An entry is an index or the start of a UUID. As in ROCm, an invalid one ends the list."""
    if entries is None:
        return list(range(len(gpus)))
    selected = []
    for entry in entries:
        found = [
            index
            for index, gpu in enumerate(gpus)
            if entry == str(index) or gpu.uuid.lower().startswith(entry.lower())
        ]
        if len(found) != 1:
            break
        selected += found
    return list(dict.fromkeys(selected))


def _listed(name: str) -> list[str] | None:
    value = os.environ.get(name)
    return None if value is None else [each.strip() for each in value.split(",") if each.strip()]

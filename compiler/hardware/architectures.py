"""What the compiler must know of each processor that it writes code for."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto

CHUNK_BYTES = 16
"""What a GPU thread copies into a tile at once. A GEMM's K is padded to whole chunks."""


class Vendor(StrEnum):
    CPU = auto()
    NVIDIA = auto()
    AMD = auto()


@dataclass(frozen=True)
class Architecture:
    name: str
    vendor: Vendor
    header: str
    """The file in `kernels/` that every kernel includes first."""
    warp_size: int = 1
    """Threads that execute together."""
    shared_bytes: int = 0
    """The most shared memory that one block may have."""
    multiprocessors: int = 1
    """Multiprocessors of a typical card, which tile choices try to fill."""
    matrix_cores: bool = False
    """Whether the header has `MatrixCore<half>`."""
    fp32_matrix_cores: bool = False
    """Whether the header has `MatrixCore<float>`, with IEEE products."""
    warpgroups: bool = False
    """Whether the header has `GroupCore`."""
    vector_bytes: int = 16
    """The widest load; on a CPU, the width of a register."""
    vector_registers: int = 16
    """On a CPU, how many of those registers there are."""

    @property
    def lanes(self) -> int:
        """The floats in a vector."""
        return self.vector_bytes // 4

    @property
    def is_gpu(self) -> bool:
        return self.vendor is not Vendor.CPU


def cpu(name: str, vector_bytes: int, vector_registers: int) -> Architecture:
    return Architecture(
        name,
        Vendor.CPU,
        "cpu/cpu.h",
        vector_bytes=vector_bytes,
        vector_registers=vector_registers,
    )


def _nvidia(name: str, shared_kib: int, multiprocessors: int) -> Architecture:
    return Architecture(
        name, Vendor.NVIDIA, "arch/nvidia.h", 32, shared_kib << 10, multiprocessors, True
    )


def _cdna(name: str, shared_kib: int, multiprocessors: int) -> Architecture:
    return Architecture(
        name, Vendor.AMD, "arch/cdna.h", 64, shared_kib << 10, multiprocessors, True, True
    )


def _rdna(name: str, generation: int, multiprocessors: int) -> Architecture:
    header = f"arch/rdna{generation}.h"
    return Architecture(name, Vendor.AMD, header, 32, 64 << 10, multiprocessors, generation >= 3)


GPUS = {
    each.name: each
    for each in (
        _nvidia("sm_80", 163, 108),
        _nvidia("sm_86", 99, 84),
        _nvidia("sm_87", 163, 16),
        _nvidia("sm_89", 99, 128),
        replace(_nvidia("sm_90", 227, 132), header="arch/hopper.h", warpgroups=True),
        _nvidia("sm_100", 227, 148),
        _nvidia("sm_103", 227, 148),
        _nvidia("sm_110", 227, 20),
        _nvidia("sm_120", 99, 170),
        _nvidia("sm_121", 99, 48),
        _cdna("gfx908", 64, 120),
        _cdna("gfx90a", 64, 110),
        _cdna("gfx942", 64, 304),
        _cdna("gfx950", 160, 256),
        _rdna("gfx1030", 2, 80),
        _rdna("gfx1031", 2, 40),
        _rdna("gfx1032", 2, 32),
        _rdna("gfx1033", 2, 8),
        _rdna("gfx1034", 2, 16),
        _rdna("gfx1035", 2, 12),
        _rdna("gfx1036", 2, 2),
        _rdna("gfx1100", 3, 96),
        _rdna("gfx1101", 3, 60),
        _rdna("gfx1102", 3, 32),
        _rdna("gfx1103", 3, 12),
        _rdna("gfx1150", 3, 16),
        _rdna("gfx1151", 3, 40),
        _rdna("gfx1152", 3, 8),
        _rdna("gfx1153", 3, 4),
        _rdna("gfx1200", 4, 32),
        _rdna("gfx1201", 4, 64),
    )
}

"""The hardware table: one record for each processor that the compiler writes code for."""

from dataclasses import dataclass, replace
from enum import StrEnum, auto

CHUNK_BYTES = 16
"""What a GPU thread copies into a tile at once. A GEMM's K is padded to whole chunks."""


class Vendor(StrEnum):
    CPU = auto()
    NVIDIA = auto()
    AMD = auto()


class MmaKind(StrEnum):
    """Who issues a matrix multiply-accumulate instruction together."""

    SIMT = auto()
    """Each thread alone, with ordinary multiply-adds."""
    WARP = auto()
    """A warp, on fragments in its registers."""
    WARPGROUP = auto()
    """Four warps, asynchronously, on tiles in shared memory."""


@dataclass(frozen=True)
class Mma:
    """A way to multiply tiles. Its fragment layout is in the architecture's header."""

    instruction: str
    kind: MmaKind
    operands: str | None
    """The name of the operands' type, or None for any type. Floats accumulate in fp32 or wider."""
    k: int
    """The elements of K that one step of the main loop must give it."""
    products_per_cycle: int
    """The cost model's rate for a multiprocessor."""
    shared_bytes_per_cycle: int
    """The cost model's rate at which its operands come from shared memory."""


# All these rates were fitted on an H100. The other cards have not been timed, and share them.
_FMA = Mma("fma", MmaKind.SIMT, None, 1, 104, 81)
_MMA_SYNC = Mma("mma.sync.m16n8k16", MmaKind.WARP, "float16", 16, 2700, 168)
_WGMMA = Mma("wgmma.m64nNk16", MmaKind.WARPGROUP, "float16", 16, 6100, 114)
_MFMA_F16 = replace(_MMA_SYNC, instruction="v_mfma_f32_16x16x16_f16")
_MFMA_F32 = replace(_MMA_SYNC, instruction="v_mfma_f32_16x16x4_f32", operands="float32")
_WMMA = replace(_MMA_SYNC, instruction="v_wmma_f32_16x16x16_f16")


@dataclass(frozen=True)
class Architecture:
    name: str
    vendor: Vendor
    header: str
    """The file in `kernels/` that every kernel includes first. It defines the MMA atoms and the
    copy from global to shared memory."""
    warp_size: int = 1
    """The threads that execute together. AMD calls them a wavefront."""
    shared_bytes: int = 0
    """The most shared memory that one block may have."""
    multiprocessors: int = 1
    """Those of a typical card, which the choice of tiles tries to fill."""
    matrix_instructions: tuple[Mma, ...] = ()
    resident_threads: int = 2048
    """The most threads that a multiprocessor holds at once."""
    registers: int = 65536
    """The 32-bit registers that those threads share."""
    load_bytes_per_cycle: int = 90
    """The cost model's rate at which a multiprocessor loads tiles from global memory."""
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

    @property
    def matrix_cores(self) -> bool:
        return bool(self.matrix_instructions)

    def mma_for(self, dtype: str) -> list[Mma]:
        """The matrix instructions for operands of that type, or else ordinary multiply-adds."""
        return [each for each in self.matrix_instructions if each.operands == dtype] or [_FMA]

    def mma_of(self, kind: MmaKind, dtype: str) -> Mma:
        return next(each for each in self.mma_for(dtype) if each.kind is kind)


def cpu(name: str, vector_bytes: int, vector_registers: int) -> Architecture:
    return Architecture(
        name,
        Vendor.CPU,
        "cpu/cpu.h",
        vector_bytes=vector_bytes,
        vector_registers=vector_registers,
    )


def _nvidia(name: str, shared_kib: int, multiprocessors: int) -> Architecture:
    header, shared_bytes = "arch/nvidia.h", shared_kib << 10
    return Architecture(
        name, Vendor.NVIDIA, header, 32, shared_bytes, multiprocessors, (_MMA_SYNC,)
    )


def _hopper(name: str, shared_kib: int, multiprocessors: int) -> Architecture:
    common = _nvidia(name, shared_kib, multiprocessors)
    return replace(common, header="arch/hopper.h", matrix_instructions=(_MMA_SYNC, _WGMMA))


def _cdna(name: str, shared_kib: int, multiprocessors: int) -> Architecture:
    mma = (_MFMA_F16, _MFMA_F32)
    return Architecture(name, Vendor.AMD, "arch/cdna.h", 64, shared_kib << 10, multiprocessors, mma)


def _rdna(name: str, generation: int, multiprocessors: int) -> Architecture:
    header, mma = f"arch/rdna{generation}.h", (_WMMA,) if generation >= 3 else ()
    return Architecture(name, Vendor.AMD, header, 32, 64 << 10, multiprocessors, mma)


GPUS = {
    each.name: each
    for each in (
        _nvidia("sm_80", 163, 108),
        _nvidia("sm_86", 99, 84),
        _nvidia("sm_87", 163, 16),
        _nvidia("sm_89", 99, 128),
        _hopper("sm_90", 227, 132),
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

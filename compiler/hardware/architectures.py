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
    """The name of the operands' type, or None for any type. Floats accumulate in fp32 or wider.
    For uint8 and int8 it is the type of A. B is then int8, and the sums are int32."""
    k: int
    """The elements of K that one step of the main loop must give it."""
    products_per_cycle: int
    """The cost model's rate for a multiprocessor."""
    shared_bytes_per_cycle: int
    """The cost model's rate at which its operands come from shared memory."""


# These were fitted on an H200, as pairs: either rate alone says little about the hardware. NVIDIA's
# other cards have not been timed, and share them.
_FMA = Mma("fma", MmaKind.SIMT, None, 1, 119, 72)
_MMA_SYNC = Mma("mma.sync.m16n8k16", MmaKind.WARP, "float16", 16, 839, 873)
_WGMMA = Mma("wgmma.m64nNk16", MmaKind.WARPGROUP, "float16", 16, 29500, 85)


@dataclass(frozen=True)
class TmaPipeline:
    """The cost model's rates for a main loop that TMA feeds. A row is one of a tile."""

    products_per_cycle: int
    """Of 16-bit floats, or of pairs of bytes."""
    shared_bytes_per_cycle: int
    """At which wgmma reads its operands."""
    step_latency: int
    """The cycles that one K tile takes however small it is."""
    load_latency: int
    row_cycles: float
    """For a multiprocessor to load a row."""
    zero_row_cycles: float
    """Added for a row that is not wholly inside the tensor."""
    contended_bytes_per_cycle: int
    """When every multiprocessor is loading, bytes take time at this rate as well."""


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
    fma: Mma = _FMA
    """For the types that have no matrix instruction."""
    has_async_copy: bool = False
    """Whether threads can copy from global to shared memory without passing through registers."""
    has_dependent_launch: bool = False
    """Whether a kernel can start while the one before it is still running."""
    tma: TmaPipeline | None = None
    """Present if the card has a tensor memory accelerator, and wgmma to multiply what it loads."""
    dies: int = 1
    """The chiplets to which blocks are dealt in turn, each with its own L2. AMD calls them XCDs."""
    resident_threads: int = 2048
    """The most threads that a multiprocessor holds at once."""
    registers: int = 65536
    """The 32-bit registers that those threads share."""
    load_bytes_per_cycle: int = 74
    """The cost model's rate at which a multiprocessor loads tiles from global memory."""
    vector_bytes: int = 16
    """The widest load; on a CPU, the width of a register."""
    vector_registers: int = 16
    """On a CPU, how many of those registers there are."""
    has_byte_dot: bool = False
    """On a CPU, whether one instruction adds four products of uint8 and int8 to an int32."""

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
        matching = [each for each in self.matrix_instructions if each.operands == dtype]
        return matching or [self.fma]

    def mma_of(self, kind: MmaKind, dtype: str) -> Mma:
        return next(each for each in self.mma_for(dtype) if each.kind is kind)


def cpu(
    name: str, vector_bytes: int, vector_registers: int, has_byte_dot: bool = False
) -> Architecture:
    return Architecture(
        name,
        Vendor.CPU,
        "cpu/cpu.h",
        vector_bytes=vector_bytes,
        vector_registers=vector_registers,
        has_byte_dot=has_byte_dot,
    )


def _with_bf16(*for_fp16: Mma) -> tuple[Mma, ...]:
    """Those instructions, and their forms for bf16, which have the same shapes and rates."""
    return for_fp16 + tuple(
        replace(each, instruction=each.instruction.replace("_f16", "_bf16"), operands="bfloat16")
        for each in for_fp16
    )


def _for_bytes(
    like: Mma, instruction: str, k: int, speedup: int, unsigned: bool
) -> tuple[Mma, ...]:
    """The forms of an instruction for 8-bit integers, which are `speedup` times as quick."""
    rate = like.products_per_cycle * speedup
    return tuple(
        replace(like, instruction=instruction, operands=name, k=k, products_per_cycle=rate)
        for name in (("uint8", "int8") if unsigned else ("int8",))
    )


def _nvidia(name: str, shared_kib: int, multiprocessors: int) -> Architecture:
    header, shared_bytes = "arch/nvidia.h", shared_kib << 10
    return Architecture(
        name,
        Vendor.NVIDIA,
        header,
        32,
        shared_bytes,
        multiprocessors,
        _with_bf16(_MMA_SYNC) + _for_bytes(_MMA_SYNC, "mma.sync.m16n8k32", 32, 2, unsigned=True),
        has_async_copy=True,
        has_dependent_launch=int(name.removeprefix("sm_")) >= 90,
    )


def _hopper(name: str, shared_kib: int, multiprocessors: int) -> Architecture:
    common = _nvidia(name, shared_kib, multiprocessors)
    tma = TmaPipeline(2040, 142, 207, 560, 0.98, 1.5, 106)  # Fitted on an H200.
    wgmma = _with_bf16(_WGMMA) + _for_bytes(_WGMMA, "wgmma.m64nNk32", 32, 2, unsigned=True)
    instructions = common.matrix_instructions + wgmma
    return replace(common, header="arch/hopper.h", matrix_instructions=instructions, tma=tma)


# AMD's rates are its published peaks for one compute unit. A product is two of its FLOPs. The LDS
# delivers 128 bytes a cycle, and the vector cache 64.
_AMD_FMA = Mma("v_fma_f32", MmaKind.SIMT, None, 1, 64, 128)


def _cdna(name: str, generation: int, compute_units: int) -> Architecture:
    """CDNA 4's doubled fp16 peak needs its own instruction, which the kernels do not use."""
    f16_products = 1024 if generation >= 3 else 512
    mfma = Mma("v_mfma_f32_16x16x16_f16", MmaKind.WARP, "float16", 32, f16_products, 128)
    speedup = 2 if generation >= 3 else 1
    for_bytes = _for_bytes(mfma, f"v_mfma_i32_16x16x{16 * speedup}_i8", 64, speedup, unsigned=False)
    return Architecture(
        name,
        Vendor.AMD,
        "arch/cdna.h",
        warp_size=64,
        shared_bytes=(160 if generation >= 4 else 64) << 10,
        multiprocessors=compute_units,
        matrix_instructions=(
            *(_with_bf16(mfma) if generation >= 2 else [mfma]),
            Mma("v_mfma_f32_16x16x4_f32", MmaKind.WARP, "float32", 16, 128, 128),
            *for_bytes,
        ),
        fma=_AMD_FMA,
        dies=8 if generation >= 3 else 1,
        registers=131072 if generation >= 2 else 65536,
        load_bytes_per_cycle=64,
    )


def _rdna(name: str, generation: int, compute_units: int) -> Architecture:
    # On RDNA 3 both halves of a wave read each operand, which halves the LDS's useful rate.
    rates = {3: (256, 64), 4: (512, 128)}.get(generation)
    instructions: tuple[Mma, ...] = ()
    if rates:
        wmma = Mma("v_wmma_f32_16x16x16_f16", MmaKind.WARP, "float16", 16, *rates)
        speedup = 2 if generation >= 4 else 1
        instructions = _with_bf16(wmma)
        instructions += _for_bytes(wmma, "v_wmma_i32_16x16x16_iu8", 16 * speedup, speedup, True)
    return Architecture(
        name,
        Vendor.AMD,
        f"arch/rdna{generation}.h",
        warp_size=32,
        shared_bytes=64 << 10,
        multiprocessors=compute_units,
        matrix_instructions=instructions,
        fma=_AMD_FMA,
        resident_threads=1024,
        load_bytes_per_cycle=64,
    )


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
        _cdna("gfx908", 1, 120),
        _cdna("gfx90a", 2, 110),
        _cdna("gfx942", 3, 304),
        _cdna("gfx950", 4, 256),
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

"""How a block divides its queries, and what that costs in registers and in time."""

from dataclasses import dataclass
from enum import Enum

from compiler.codegen.expressions.scalars import stored_as
from compiler.codegen.gpu.attention.problem import Problem
from compiler.codegen.gpu.gemm_hooks import cpp_bool
from compiler.hardware.architectures import Architecture, MmaKind, Vendor
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.types import SHORT_FLOATS


class AttentionMma(Enum):
    """The implementations of `kernels/gpu/attention/mma.h`."""

    SIMT = "SimtMma", "mma_simt.h", MmaKind.SIMT, 1
    WARP = "WarpMma", "mma_warp.h", MmaKind.WARP, 2
    WARPGROUP = "WarpgroupMma", "mma_warpgroup.h", MmaKind.WARPGROUP, 2
    TRANSPOSED = "TransposedMma", "mma_transposed.h", MmaKind.WARP, 4

    def __init__(self, template: str, file: str, kind: MmaKind, key_run: int) -> None:
        self.template, self.header = f"attention::{template}", f"gpu/attention/{file}"
        self.kind, self.key_run = kind, key_run

    @classmethod
    def available(cls, problem: Problem, architecture: Architecture) -> list["AttentionMma"]:
        """Those that use the card's matrix instructions for 16 bits, or else multiply-adds."""
        kinds = {each.kind for each in architecture.mma_for(problem.dtype.name)}
        if problem.dtype not in SHORT_FLOATS or MmaKind.SIMT in kinds:
            return [cls.SIMT]
        if architecture.vendor is Vendor.AMD:
            return [cls.TRANSPOSED]
        return [each for each in (cls.WARP, cls.WARPGROUP) if each.kind in kinds]


@dataclass(frozen=True)
class Rates:
    """The cycles of a multiprocessor for each unit of work. They are a least-squares fit to
    `benchmarks/attention.py` on an H100."""

    product: float
    """For one multiply-add."""
    score: float
    """For the softmax of one score."""
    shared_byte: float
    """For a byte of K or V that a warp or warpgroup reads from shared memory."""
    row_byte: float
    """For a byte of Q or of the result."""
    stall: float
    """What a block waits in each step, at its barrier and for the results of instructions."""


_RATES = {
    AttentionMma.SIMT: Rates(0.0065, 0.098, 0.014, 0.12, 1100),
    AttentionMma.WARP: Rates(0.00085, 0.019, 0.0013, 0.053, 63),
    AttentionMma.WARPGROUP: Rates(0.00038, 0.037, 0.002, 0.063, 250),
    # These have not been timed. They follow from CDNA 3's published rates: 1,024 products, 64 other
    # operations and 128 bytes of LDS in each cycle.
    AttentionMma.TRANSPOSED: Rates(1 / 1024, 8 / 64, 1 / 128, 0.06, 250),
}
_SCORE_OPERATION_CYCLES = 0.008
_SPECULATIVE_SHARE = 0.89
"""What is left of the softmax's time if it does not look for maxima."""


@dataclass(frozen=True)
class Tiling:
    """The arguments of `AttentionConfig` in `kernels/gpu/attention/problem.h`."""

    mma: AttentionMma
    groups: int
    group_m: int
    tile_n: int
    q_in_registers: bool = False
    speculative: bool = False

    @property
    def tile_m(self) -> int:
        return self.groups * self.group_m

    def group_threads(self, architecture: Architecture) -> int:
        return architecture.warp_size * (4 if self.mma is AttentionMma.WARPGROUP else 1)

    def threads(self, architecture: Architecture) -> int:
        return self.groups * self.group_threads(architecture)

    def stage_bytes(self, problem: Problem) -> int:
        return self.tile_n * (problem.qk_row_bytes + problem.v_row_bytes)

    def q_bytes(self, problem: Problem) -> int:
        return self.tile_m * problem.qk_row_bytes

    def loads_in_a_step(self, problem: Problem, architecture: Architecture) -> int:
        """The most that a thread issues. Masks and biases may take one for each element."""
        elements = self.tile_m * self.tile_n * problem.score_loads
        return -(-(self.stage_bytes(problem) // 16 + elements) // self.threads(architecture))

    def registers(self, problem: Problem, architecture: Architecture) -> int:
        """An estimate of what a thread needs. Tests hold it to no spills."""
        threads = self.group_threads(architecture)
        scores = self.group_m * self.tile_n // threads
        outputs = self.group_m * problem.v_row_bytes // problem.dtype.itemsize // threads
        queries = self.group_m * problem.qk_row_bytes // (4 * threads) * self.q_in_registers
        # Without asynchronous copies, the next tile's masks and biases wait in registers.
        prefetched = 0 if architecture.has_async_copy else problem.score_loads * max(scores, 16)
        if self.mma is AttentionMma.SIMT:
            rows = self.group_m * 8 // threads
            return scores + outputs + prefetched + self.tile_n // 2 + 6 * rows + 48
        fragments = 0 if self.mma is AttentionMma.WARPGROUP else 24 + self.group_m // 2
        if self.mma is AttentionMma.TRANSPOSED and threads == 32:
            # On RDNA 3 each half of a warp holds the whole of an operand.
            queries, fragments = 2 * queries, fragments + 40
        weights = scores // 2 * self.speculative
        operands = prefetched or min(problem.score_loads, 2) * 16
        hooks = 8 * bool(problem.symbols) + operands
        return scores + outputs + queries + weights + fragments + hooks + 32

    @property
    def stall_cycles(self) -> float:
        return _RATES[self.mma].stall

    def product_cycles(self, problem: Problem) -> float:
        """A multiprocessor's time for the block's two products of one tile of keys."""
        rates, channels = _RATES[self.mma], problem.qk_size + problem.v_size
        read_bytes = self.groups * self.tile_n * channels * problem.dtype.itemsize
        return self.tile_m * self.tile_n * channels * rates.product + read_bytes * rates.shared_byte

    def softmax_cycles(self, problem: Problem) -> float:
        speculates = self.speculative and not problem.quantises_weights
        each = _RATES[self.mma].score * (_SPECULATIVE_SHARE if speculates else 1)
        each += _SCORE_OPERATION_CYCLES * (problem.score_operations + problem.score_loads)
        return self.tile_m * self.tile_n * each * (1 + problem.quantises_weights)

    def row_cycles(self, problem: Problem) -> float:
        """For loading the block's queries and storing their results."""
        row_bytes = (problem.qk_size + problem.v_size) * problem.dtype.itemsize
        return self.tile_m * row_bytes * _RATES[self.mma].row_byte

    def fills(self, blocks: int, batches: Dim, queries: Dim) -> Dim:
        """1 if the queries make nearly that many blocks that are nearly full, and otherwise 0."""
        rows = self.tile_m * 3 // 4
        return dims.if_less(rows, queries) * dims.if_less(blocks * rows, batches * queries)

    def text(self, problem: Problem) -> str:
        flags = map(cpp_bool, (self.q_in_registers, self.speculative))
        arguments = (
            *(stored_as(problem.dtype), self.mma.template, self.groups, self.group_m, self.tile_n),
            *(*flags, problem.qk_size, problem.v_size),
        )
        return f"attention::AttentionConfig<{', '.join(map(str, arguments))}>"

"""GEMVs that multiply a few rows straight from packed words: `kernels/gpu/gemm/block_gemv*.h`.

The costs are in the cycles of the other GEMM kernels. Most are counts of instructions, not fits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.codegen.gpu.gemm.gemv import GemvTile, Pipeline
from compiler.codegen.gpu.gemm.problem import Problem
from compiler.codegen.gpu.gemm_hooks import GemmHooks
from compiler.hardware.architectures import CHUNK_BYTES, Architecture, Vendor
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.gemm import Gemm
from compiler.ir.graph import Value
from compiler.ir.types import SHORT_FLOATS

LANES = 128
"""The threads for which a multiprocessor issues an instruction in each cycle."""
_FIXED_INSTRUCTIONS = 150
"""Of each thread, for its addresses and its sums."""
UNFUSED_CYCLES = 1500
"""Only a tile of one row can share its launch with a norm; see `one_row`."""

_MMA_STEP = 32
"""The elements of K that a warp multiplies at once on the tensor cores, with one scale."""
_MMA_COLUMNS = 8
_STAGED_BYTES = 64 << 10
"""The shared memory of a block's stages. With a prologue's row, it still fits every card."""
_RING_BYTES = 40 << 10
"""The same for one row, if two stages take turns. More resident blocks then hide their waits."""


@dataclass(frozen=True)
class PackedRows(GemvTile):
    """With ordinary multiply-adds, for every format and card."""

    product = "PackedProduct"
    header = "gpu/gemm/block_gemv.h"

    def cycles(self, problem: Problem, architecture: Architecture) -> float:
        blocks = -(-problem.m // self.rows) * -(-problem.n // self.columns)
        weights = problem.k * self.columns
        instructions = weights * self._instructions_per_weight + _FIXED_INSTRUCTIONS * self.threads
        issuing = -(-blocks // architecture.multiprocessors) * instructions / LANES
        rounds = -(-weights // (self.threads * self._weights_in_flight))
        return 1070 + issuing + 1520 * rounds + UNFUSED_CYCLES * (self.rows > 1)

    @property
    def _instructions_per_weight(self) -> float:
        return 2.5 + 1.3 * self.rows

    @property
    def _weights_in_flight(self) -> int:
        """Of a thread."""
        return 128 if self.rows == 1 else 64

    def pipeline(self, hooks: GemmHooks, products: int, has_prologue: bool, start: int) -> Pipeline:
        """The setting is the steps of K whose loads a thread has in flight."""
        gemm = hooks.gemm
        op, _ = blocks_of(gemm)
        run = max(CHUNK_BYTES // gemm.dtype.itemsize, op.codes_in_word)
        step = self.threads * 4 // self.columns * run
        return Pipeline((_depth(-(-op.k // step), 4 if self.rows == 1 else 2),))


@dataclass(frozen=True)
class MmaPackedRows(PackedRows):
    """On NVIDIA's tensor cores."""

    product = "MmaPackedProduct"
    header = "gpu/gemm/block_gemv_mma.h"

    @property
    def _instructions_per_weight(self) -> float:
        """With the waits between them, as timed for eight rows on an H200."""
        return 2.4 * (1 if self.rows == 1 else 1.5 + 8 / self.columns)

    @property
    def _weights_in_flight(self) -> int:
        return 384

    @property
    def stages_weights(self) -> bool:
        return self.rows == 1

    def pipeline(self, hooks: GemmHooks, products: int, has_prologue: bool, start: int) -> Pipeline:
        """One stage for all of K if that fits, and else two. `PackedStage` checks their bytes."""
        gemm = hooks.gemm
        op, (_, *per_block) = blocks_of(gemm)
        of_a = 0 if has_prologue else self.rows * _MMA_STEP * gemm.dtype.itemsize
        in_step = self.columns * (_MMA_STEP // 2 + sum(x.storage.itemsize for x in per_block))
        steps, room = _MMA_COLUMNS // self.rows, _STAGED_BYTES // products
        in_round = steps * (in_step + of_a)
        rounds, stages = -(-op.k // (steps * _MMA_STEP)), 1
        if rounds * in_round + of_a > room:
            ring = _RING_BYTES // products if self.rows == 1 else room
            rounds, stages = _depth(rounds, (ring // 2 - of_a) // in_round), 2
        size = stages * (rounds * in_round + of_a)
        is_paced = stages == 1 and self._starts_early(gemm, hooks.function.architecture)
        return Pipeline((rounds * steps * _MMA_STEP, start, start + size, int(is_paced)), size)

    def _starts_early(self, gemm: Gemm, architecture: Architecture) -> bool:
        """Whether all of its blocks can be loading while earlier kernels still run."""
        places = architecture.multiprocessors * (self.resident or 0)
        return architecture.has_dependent_launch and dims.bounds(gemm.n)[1] <= places * self.columns


def blocks_of(gemm: Gemm) -> tuple[p.BlockDecode, Sequence[Value]]:
    weights = gemm.block_weights
    assert weights is not None
    assert isinstance(weights.op, p.BlockDecode)
    return weights.op, weights.inputs


def _depth(steps: int, most: int) -> int:
    """The length of equal rounds of at most `most` steps, so that the last one wastes few."""
    return -(-steps // -(-steps // most)) if steps else 1


_PACKED_ROWS = (
    PackedRows(1, 8, 256),
    PackedRows(1, 16, 256),
    PackedRows(1, 32, 256),
    PackedRows(4, 16, 256),
)
_MMA_PACKED_ROWS = (
    MmaPackedRows(1, 16, 256),
    MmaPackedRows(8, 16, 256),
    MmaPackedRows(8, 32, 256),
)


def candidates(gemm: Gemm, architecture: Architecture) -> Sequence[PackedRows]:
    op, _ = blocks_of(gemm)
    has_mma = architecture.vendor is Vendor.NVIDIA and gemm.dtype in SHORT_FLOATS
    has_format = op.bits == 4 and 0 <= op.zero < 16 and not op.has_codebook
    is_whole = op.block % _MMA_STEP == op.k % _MMA_STEP == 0
    return _MMA_PACKED_ROWS if has_mma and has_format and is_whole else _PACKED_ROWS

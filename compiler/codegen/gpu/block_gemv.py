"""GEMVs that multiply a few rows straight from packed words: `kernels/gpu/gemm/block_gemv*.h`.

The costs are in the cycles of the other GEMM kernels. They are counts of instructions, not fits.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.codegen.gpu.gemm.gemv import GemvTile, Pipeline
from compiler.codegen.gpu.gemm.problem import Problem
from compiler.hardware.architectures import CHUNK_BYTES, Architecture, Vendor
from compiler.ir import primitives as p
from compiler.ir.gemm import Gemm
from compiler.ir.graph import Value
from compiler.ir.types import SHORT_FLOATS

LANES = 128
"""The threads for which a multiprocessor issues an instruction in each cycle."""
_FIXED_INSTRUCTIONS = 150
"""Of each thread, for its addresses and its sums."""
_UNFUSED_CYCLES = 1500
"""Only a tile of one row can share its launch with a norm; see `one_row`."""

_MMA_STEP = 32
"""The elements of K that a warp multiplies at once on the tensor cores, with one scale."""
_LOADING_REGISTERS = 36
_OTHER_REGISTERS = 48
"""What a thread of that kernel may hold of the weights, and what else it needs."""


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
        return 1070 + issuing + 1520 * rounds + _UNFUSED_CYCLES * (self.rows > 1)

    @property
    def _instructions_per_weight(self) -> float:
        return 2.5 + 1.3 * self.rows

    @property
    def _weights_in_flight(self) -> int:
        """Of a thread."""
        return 128 if self.rows == 1 else 64

    def pipeline(
        self, products: Sequence[Gemm], has_prologue: bool, architecture: Architecture
    ) -> Pipeline:
        op, _ = _blocks_of(products[0])
        run = max(CHUNK_BYTES // products[0].dtype.itemsize, op.codes_in_word)
        step = self.threads * 4 // self.columns * run
        return Pipeline(_depth(-(-op.k // step), 4 if self.rows == 1 else 2))


@dataclass(frozen=True)
class MmaPackedRows(PackedRows):
    """On NVIDIA's tensor cores."""

    product = "MmaPackedProduct"
    header = "gpu/gemm/block_gemv_mma.h"

    @property
    def _instructions_per_weight(self) -> float:
        return 1.3 + 8 / self.columns + 0.2 * (self.rows > 1)

    @property
    def _weights_in_flight(self) -> int:
        return 192

    def pipeline(
        self, products: Sequence[Gemm], has_prologue: bool, architecture: Architecture
    ) -> Pipeline:
        """Many blocks are resident, since one that waits for another adds its whole latency."""
        loaded = [x for each in products for x in _blocks_of(each)[1]]
        in_step = sum(-(-self.columns * x.storage.itemsize // 32) for x in loaded)
        steps = -(-_blocks_of(products[0])[0].k // (self.threads // 32 * _MMA_STEP))
        depth = _depth(steps, max(_LOADING_REGISTERS // in_step, 1))
        registers = depth * (in_step + 4 * (not has_prologue)) + _OTHER_REGISTERS
        resident = max(architecture.registers // (self.threads * registers), 1)
        return Pipeline(depth, resident if self.rows == 1 else None)


def _blocks_of(gemm: Gemm) -> tuple[p.BlockDecode, Sequence[Value]]:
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
    MmaPackedRows(1, 16, 512),
    MmaPackedRows(1, 32, 256),
    MmaPackedRows(8, 16, 256),
    MmaPackedRows(8, 32, 256),
)


def candidates(gemm: Gemm, architecture: Architecture) -> Sequence[PackedRows]:
    op, _ = _blocks_of(gemm)
    has_mma = architecture.vendor is Vendor.NVIDIA and gemm.dtype in SHORT_FLOATS
    has_format = op.bits == 4 and 0 <= op.zero < 16 and not op.has_codebook
    is_whole = op.block % _MMA_STEP == op.k % _MMA_STEP == 0
    return _MMA_PACKED_ROWS if has_mma and has_format and is_whole else _PACKED_ROWS

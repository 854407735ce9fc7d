"""The facts about an attention that decide which configurations can compute it, and how quickly."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from compiler.codegen.gpu.attention.tma_heads import tma_heads
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Bindings, Dim
from compiler.ir.types import DType
from compiler.schedule.spec import KernelSpec

_PANEL_BYTES = 128


class Sizes(NamedTuple):
    """A batch is one head of K and V. Its queries are those of all the heads that share it."""

    batches: int
    queries: int
    keys: int


@dataclass(frozen=True)
class Problem:
    dtype: DType
    batches: Dim
    queries: Dim
    keys: Dim
    qk_size: int
    v_size: int
    has_key_ranges: bool
    score_operations: int
    """Those of the model's own that each score needs."""
    score_loads: int
    """How many of their operands are not scalars."""
    fits_tma: bool
    """Whether tensor maps can describe K and V."""
    quantises_weights: bool
    """Such an attention goes over its keys twice, so one block must have them all."""

    @staticmethod
    @lru_cache
    def of(spec: KernelSpec) -> "Problem":
        gemm = spec.graph.gemm
        op, inputs = gemm.node.op, gemm.node.inputs
        qk_size, v_size = gemm.k, inputs[2].shape[-1]
        assert isinstance(op, p.Attention)
        assert isinstance(qk_size, int)
        assert isinstance(v_size, int)
        operands = [x for _, others in op.steps_with_operands(inputs) for x in others]
        return Problem(
            gemm.dtype,
            gemm.batches,
            gemm.m,
            gemm.n,
            qk_size,
            v_size,
            op.has_key_ranges,
            score_operations=len(op.steps),
            score_loads=sum(x.size != 1 for x in operands),
            fits_tma=tma_heads(spec.graph.layouts, gemm) is not None,
            quantises_weights=op.weight_steps is not None,
        )

    @property
    def symbols(self) -> frozenset[dims.Symbol]:
        return dims.symbols_of(self.batches, self.queries, self.keys)

    def sizes(self, batch: int, queries: int, keys: int) -> Sizes:
        """The sizes, given a guess for the open ones in each.

        A symbol takes the guess for the queries if they have it, and else that for the keys.
        """
        guesses = dict.fromkeys(self.symbols, batch)
        guesses |= dict.fromkeys(dims.symbols_of(self.keys), keys)
        guesses |= dict.fromkeys(dims.symbols_of(self.queries), queries)
        bindings = Bindings()
        for symbol, guess in guesses.items():
            bindings.bind(symbol, guess)
        return Sizes(*(max(bindings(n), 1) for n in (self.batches, self.queries, self.keys)))

    @property
    def qk_row_bytes(self) -> int:
        """What a query or a key takes in shared memory, which holds rows in whole panels."""
        return -(-self.qk_size * self.dtype.itemsize // _PANEL_BYTES) * _PANEL_BYTES

    @property
    def v_row_bytes(self) -> int:
        return -(-self.v_size * self.dtype.itemsize // _PANEL_BYTES) * _PANEL_BYTES

    def tiles_per_block(self, sizes: Sizes, tile_m: int, tile_n: int) -> tuple[float, int]:
        """The mean and the most tiles of keys. Key ranges are taken to be a causal mask's."""
        tiles = -(-sizes.keys // tile_n)
        if not self.has_key_ranges or sizes.queries <= tile_m:
            return tiles, tiles
        query_tiles = -(-sizes.queries // tile_m)
        shortest = max(sizes.keys - sizes.queries, 0) + min(sizes.queries, sizes.keys) / query_tiles
        return (-(-shortest // tile_n) + tiles) / 2, tiles

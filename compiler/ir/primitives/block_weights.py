"""Quantised weights that stay packed in memory, and are decoded by whatever reads them."""

from dataclasses import dataclass

import numpy as np

from compiler.ir.dims import Bindings
from compiler.ir.graph import Arrays, Primitive, Types, Value
from compiler.ir.primitives.elementwise import Cast
from compiler.ir.types import F32, U8, Array, TensorType, is_float

PANEL = 64
"""The columns that lie side by side: four vectors of AVX-512, or a warp or two of a GPU."""


@dataclass(frozen=True)
class BlockDecode(Primitive):
    """The fp32 matrix [K, N] of `(code - zero point) * scale`, whose blocks run along K.

    Its inputs are constants in panels of columns, [panel, row, column in the panel]:

    - uint32 words, each with the codes of neighbouring elements of K, lowest bits first;
    - the scales, with a row for each block;
    - optionally the zero points, likewise; or instead, if `has_codebook`, a vector that says what
      each code stands for.
    """

    k: int
    n: int
    bits: int
    block: int
    """A multiple of `codes_in_word` and of 8, so a word or a chunk of fp16 has one scale."""
    zero: int = 0
    """The zero point of every block, if there is no third input."""
    has_codebook: bool = False

    @property
    def codes_in_word(self) -> int:
        return 32 // self.bits

    def infer(self, inputs: Types) -> Types:
        return [TensorType(F32, (self.k, self.n))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        def by_row(panels: Array, repeats: int) -> Array:
            matrix = np.moveaxis(panels, 0, 1).reshape(panels.shape[1], -1)
            return np.repeat(matrix[:, : self.n], repeats, 0)[: self.k]

        words, scales, *third = inputs
        shifts = (np.arange(self.k, dtype=np.uint32) * self.bits % 32)[:, None]
        codes = (by_row(words, self.codes_in_word) >> shifts).astype(U8) & (2**self.bits - 1)
        if self.has_codebook:
            steps = third[0][codes]
        else:
            steps = codes.astype(F32) - (by_row(third[0], self.block) if third else self.zero)
        return [steps * by_row(scales, self.block).astype(F32)]


def in_panels(by_column: Array) -> Array:
    """From [N, rows] to the layout of `BlockDecode`'s inputs. Columns that fill a panel are 0."""
    columns, rows = by_column.shape
    padded = np.pad(by_column, [(0, -columns % PANEL), (0, 0)]) if columns % PANEL else by_column
    return np.ascontiguousarray(padded.reshape(-1, PANEL, rows).transpose(0, 2, 1))


def block_weights_of(x: Value) -> Value | None:
    """The result of a `BlockDecode` that `x` is, or is a cast of. A GEMM may skip the rounding."""
    while isinstance(x.op, Cast) and is_float(x.dtype) and x.dtype.itemsize > 1:
        x = x.inputs[0]
    return x if isinstance(x.op, BlockDecode) else None

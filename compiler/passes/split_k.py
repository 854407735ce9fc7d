"""Split-K: a matmul whose K is far longer than its sides becomes a batch of partial products.

A GPU's GEMM adds all of K into one accumulator, so its rounding error grows with K. Such a matmul
is usually a dot product, a Gram matrix or a layer on a flattened image. It has few tiles, so the
split also gives the card more blocks. A CPU's GEMM carries its own sums, and needs no split.
"""

import dataclasses
from collections.abc import Sequence

from compiler.hardware.architectures import CHUNK_BYTES
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.gemm import SERIAL_PRODUCTS, Gemm
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import arithmetic_type, is_float, replaced
from compiler.passes.alignment import pad_to
from compiler.passes.ranges import guess_size
from compiler.passes.rewriting import PassContext, Rewriter, rewrite

_FEWEST_PARTS = 8
_PART_TO_SIDE = 4
"""A part of K is this many times longer than M and N, so the partial sums are small next to the
operands."""


def split_long_matmuls(graph: Graph, context: PassContext) -> Graph:
    """No precondition: only the order of the terms changes. Both operands are padded with zeros,
    and the pass follows `choose_precision`, so nothing rounds the partial sums."""
    return rewrite(graph, _split) if context.gpu else graph


def _split(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    if not isinstance(op, p.MatMul) or not is_float(inputs[0].dtype):
        return None
    (x, w), (result,), gemm = inputs, b.node.outputs, Gemm(b.node)
    chunk = CHUNK_BYTES // gemm.dtype.itemsize
    # Packed weights cannot be viewed in parts. Their kernels for narrow layers share K among warps.
    if gemm.block_weights or (parts := _count_parts(gemm, chunk)) is None:
        return None
    length = dims.ceil_div(gemm.k, parts * chunk) * chunk

    def in_parts(operand: Value, axis: int) -> Value:
        operand = pad_to(b, operand, axis, parts * length)
        shape = replaced(operand.shape, axis % operand.rank, parts, length)
        return b.emit(p.Reshape(shape), operand)

    x = b.reshape(x, (*gemm.batch_shape, gemm.m, gemm.k))
    op = dataclasses.replace(op, accumulator_type=arithmetic_type(result.dtype))
    partial = b.emit(op, b.move_axis(in_parts(x, -1), -2, -3), in_parts(w, -2))
    return b.cast(b.reshape(b.reduce(Op.ADD, partial, [-3]), result.shape), result.dtype)


def _count_parts(gemm: Gemm, chunk: int) -> Dim | None:
    """Into how many parts to cut K, or None to leave it whole."""
    k = gemm.k
    longest = max(SERIAL_PRODUCTS, _PART_TO_SIDE * max(guess_size(gemm.m), guess_size(gemm.n)))
    if dims.is_less(k, _FEWEST_PARTS * longest):
        return None
    if isinstance(k, int):
        # A count that divides K saves a padded copy of each operand.
        fewest = -(-k // longest)
        return next((n for n in range(fewest, 2 * fewest) if k % (n * chunk) == 0), fewest)
    # A K that grows with M or N, as in self-attention, never becomes far longer than they are.
    if dims.symbols_of(k) & dims.symbols_of(gemm.m * gemm.n):
        return None
    return dims.maximum(dims.ceil_div(k, longest), 1)

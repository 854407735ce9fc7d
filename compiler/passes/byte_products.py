"""Multiplies quantised operands as bytes: on a GPU's matrix cores, or by VNNI's `vpdpbusd`.

Those instructions take signed weights, and activations that are unsigned or, on some, signed. So
each operand is moved into its range, and the sums are corrected for that:

    sum((q - zero) * (w + offset)) = sum(q * w) - zero * sum(w) + offset * sum(q - zero)

`sum(w)` is known at compile time. `offset` is 0 unless the weights have a zero point of their own.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from compiler.ir import primitives as p
from compiler.ir.folding import array_of, scalar_of
from compiler.ir.gemm import is_tiled
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import I8, I32, U8, Array, DType, value_range
from compiler.passes.alignment import pad_image
from compiler.passes.ranges import integer_range
from compiler.passes.rewriting import PassContext, Rewriter, is_op, rewrite

_LEAST, _MOST = map(int, value_range(I8))
_SPAN = _MOST - _LEAST


class _Shifted(NamedTuple):
    """An operand as `q - zero`. The int32 scalar `zero` fits the same 8 bits as `q` does."""

    q: Value
    zero: Value


def multiply_bytes(graph: Graph, context: PassContext) -> Graph:
    """Precondition: proved bounds show that the operands fit their bytes. The identity holds in
    arithmetic that wraps around, so the sums are the exact int32 ones."""
    return rewrite(graph, partial(_in_bytes, context=context)) if byte_types(context) else graph


def byte_types(context: PassContext) -> tuple[DType, ...]:
    """The types of activations that the processor multiplies by int8 weights."""
    if (architecture := context.architecture) is None:
        return ()
    if architecture.has_byte_dot:
        return (U8,)
    names = {each.operands for each in architecture.matrix_instructions}
    return tuple(dtype for dtype in (U8, I8) if dtype.name in names)


def _in_bytes(
    b: Rewriter, op: Primitive, inputs: Sequence[Value], context: PassContext
) -> Value | None:
    if not isinstance(op, p.Conv | p.MatMul) or inputs[0].dtype != I32 or not is_tiled(op, *inputs):
        return None
    x, w = inputs
    weights, is_conv = array_of(w), isinstance(op, p.Conv)
    if weights is None or not weights.size or not (shifted := _shifted(b, x, context)):
        return None
    summed = tuple(range(1, w.rank)) if is_conv else (w.rank - 2,)
    low, high = (each(summed, keepdims=True).astype(I32) for each in (weights.min, weights.max))
    offset = np.maximum(high - _MOST, 0) + np.minimum(low - _LEAST, 0)
    # The sums under a convolution's windows take kernels of their own, which only a GPU gains by.
    may_sum_rows = not isinstance(op, p.Conv) or (context.gpu and op.groups == 1)
    if (high.astype(np.int64) - low > _SPAN).any() or (offset.any() and not may_sum_rows):
        return None
    # Both sides wrap around alike, and the difference fits.
    weights = weights.astype(I8, copy=False)
    weights = weights - offset.astype(I8) if offset.any() else weights
    (q, zero), row_sums = shifted, _row_sums(b, op, x) if offset.any() else None
    has_zero = scalar_of(zero) != 0
    # A GPU's tile loader supplies padding, but only of zeros.
    if isinstance(op, p.Conv) and (has_zero or not context.gpu):
        op, q = pad_image(b, op, q, b.cast(zero, q.dtype))
    if context.gpu:
        y = b.emit(dataclasses.replace(op, accumulator_type=I32), q, b.emit(p.Constant(weights)))
    else:
        y = b.emit(dataclasses.replace(op, operand_type=U8), q, b.emit(p.Constant(weights, I32)))

    def by_column(array: Array) -> Value:
        return b.constant(np.swapaxes(array, 0, 1) if is_conv else array)

    if has_zero:
        y = b.sub(y, b.mul(zero, by_column(weights.sum(summed, I32, keepdims=True))))
    return y if row_sums is None else b.add(y, b.mul(row_sums, by_column(offset)))


def _row_sums(b: Rewriter, op: p.Conv | p.MatMul, x: Value) -> Value:
    """For each row of the GEMM, the sum of its elements of `x`."""
    if isinstance(op, p.MatMul):
        return b.reduce(Op.ADD, x, [-1])
    return b.emit(p.WindowReduce(Op.ADD, op.window), b.reduce(Op.ADD, x, [1]))


def _shifted(b: Rewriter, x: Value, context: PassContext) -> _Shifted | None:
    """On a GPU, `q` has an 8-bit type. If it can be, it is a view of the model's own bytes."""
    is_padded = context.gpu and isinstance(x.op, p.Pad) and scalar_of(x.inputs[1]) == 0
    if x.op and (is_padded or isinstance(x.op, p.VIEWS)):
        if not (found := _shifted(b, x.inputs[0], context)):
            return None
        fill = [b.cast(found.zero, found.q.dtype)] if is_padded else []
        return _Shifted(b.emit(x.op, found.q, *fill), found.zero)
    q, zero = x, b.scalar(0, I32)
    if is_op(x.op, Op.SUB) and x.inputs[1].size == 1 and x.inputs[0].shape == x.shape:
        q, zero = x.inputs[0], b.reshape(x.inputs[1], ())
    lows, highs = zip(integer_range(q), integer_range(zero), strict=True)
    low, high = min(lows), max(highs)
    if high - low > _SPAN:
        return None

    def shift_into(dtype: DType) -> int:
        least, most = map(int, value_range(dtype))
        return max(least - low, 0) + min(most - high, 0)

    dtype = min(byte_types(context), key=lambda each: abs(shift_into(each)))
    q, zero = b.add(q, shift_into(dtype)), b.add(zero, shift_into(dtype))
    if context.gpu:
        q = b.cast(q.inputs[0] if isinstance(q.op, p.Cast) else q, dtype)
    return _Shifted(q, zero)

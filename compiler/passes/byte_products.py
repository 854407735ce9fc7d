"""Multiplies quantised operands as bytes, on a CPU that adds four such products in one instruction.

That instruction, VNNI's `vpdpbusd`, takes unsigned activations and signed weights. So each operand
is moved into its range, and the sums are corrected for that:

    sum((q - zero) * (w + offset)) = sum(q * w) - zero * sum(w) + offset * sum(q - zero)

`sum(w)` is known at compile time. `offset` is 0 unless the weights have a zero point of their own.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from compiler.ir import primitives as p
from compiler.ir.folding import array_of, scalar_of
from compiler.ir.gemm import is_tiled
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import I8, I32, U8, value_range
from compiler.passes.alignment import pad_image
from compiler.passes.ranges import integer_range
from compiler.passes.rewriting import PassContext, Rewriter, is_op, rewrite

_LEAST, _MOST = map(int, value_range(I8))
_SPAN = _MOST - _LEAST


def multiply_bytes(graph: Graph, context: PassContext) -> Graph:
    """Precondition: proved bounds show that the operands fit their bytes. The identity holds in
    arithmetic that wraps around, so the sums are the exact int32 ones."""
    has_instruction = context.architecture is not None and context.architecture.has_byte_dot
    return rewrite(graph, _in_bytes) if has_instruction else graph


def _in_bytes(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    if not isinstance(op, p.Conv | p.MatMul) or inputs[0].dtype != I32 or not is_tiled(op, *inputs):
        return None
    x, w = inputs
    weights, is_conv = array_of(w), isinstance(op, p.Conv)
    if weights is None or not weights.size or not (unsigned := _unsigned(b, x)):
        return None
    summed = tuple(range(1, w.rank)) if is_conv else (w.rank - 2,)
    low, high = (each(summed, keepdims=True).astype(I32) for each in (weights.min, weights.max))
    offset = np.maximum(high - _MOST, 0) + np.minimum(low - _LEAST, 0)
    # The sums under a convolution's windows would cost a convolution of their own.
    if (high.astype(np.int64) - low > _SPAN).any() or (is_conv and offset.any()):
        return None
    # Both sides wrap around alike, and the difference fits.
    weights = weights.astype(I8, copy=False)
    weights = weights - offset.astype(I8) if offset.any() else weights
    q, zero = unsigned
    if isinstance(op, p.Conv):
        op, q = pad_image(b, op, q, zero)
    y = b.emit(dataclasses.replace(op, operand_type=U8), q, b.emit(p.Constant(weights, I32)))
    if scalar_of(zero) != 0:
        totals = weights.sum(summed, I32, keepdims=True)
        y = b.sub(y, b.mul(zero, b.constant(np.swapaxes(totals, 0, 1) if is_conv else totals)))
    if offset.any():
        y = b.add(y, b.mul(b.reduce(Op.ADD, x, [-1]), b.constant(offset)))
    return y


def _unsigned(b: Rewriter, x: Value) -> tuple[Value, Value] | None:
    """`q` and a scalar `zero`, both from 0 to 255, such that `x` is `q - zero`."""
    if isinstance(x.op, p.VIEWS):
        found = _unsigned(b, x.inputs[0])
        return found and (b.emit(x.op, found[0]), found[1])
    q, zero = x, b.scalar(0, I32)
    if is_op(x.op, Op.SUB) and x.inputs[1].size == 1 and x.inputs[0].shape == x.shape:
        q, zero = x.inputs[0], b.reshape(x.inputs[1], ())
    lows, highs = zip(integer_range(q), integer_range(zero), strict=True)
    shift = max(-min(lows), 0)
    return (b.add(q, shift), b.add(zero, shift)) if max(highs) + shift <= _SPAN else None

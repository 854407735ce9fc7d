"""Lets quantised integers pass through views, max pooling and Concat.

QDQ models compute those in floats.
"""

from collections.abc import Sequence
from typing import TypeGuard

from compiler.ir import primitives as p
from compiler.ir.folding import scalar_of
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import BYTES, F32, I32, DType, value_range
from compiler.passes.rewriting import PassContext, Rewriter, is_op, rewrite

_LEAST_SCALE = 1e-30


def drop_requantisation(graph: Graph, context: PassContext) -> Graph:
    """Moves the integers themselves where a model dequantises, moves and quantises them again.

    Precondition: both ends have the same 8-bit type, zero point and fp32 scale, and multiples of
    that scale are normal numbers. Two roundings in fp32 then move a step by far less than a half.

    First, a Concat that is only quantised has its parts quantised instead. That is exact, and lets
    the kernels that compute them store bytes.
    """
    return rewrite(rewrite(graph, _before_concat), _unchanged)


def _quantises(op: Primitive, inputs: Sequence[Value]) -> TypeGuard[p.Cast]:
    return isinstance(op, p.Cast) and op.dtype in BYTES and inputs[0].dtype == F32


def _before_concat(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    if not _quantises(op, inputs):
        return None
    (x,), steps = inputs, []
    while isinstance(x.op, p.Elementwise) and b.used_once(x):
        if x.inputs[0].shape != x.shape or any(each.rank for each in x.inputs[1:]):
            return None
        steps.append((x.op, x.inputs[1:]))
        x = x.inputs[0]
    if not isinstance(x.op, p.Concat) or not b.used_once(x):
        return None
    parts = x.inputs
    for step, scalars in [*reversed(steps), (op, ())]:
        parts = tuple(b.emit(step, part, *scalars) for part in parts)
    return b.emit(x.op, *parts)


def _unchanged(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    if not _quantises(op, inputs):
        return None
    if (whole := unsaturated(inputs[0], op.dtype)) is None:
        return None
    x, zero = without(whole, Op.ADD)
    if not is_op(x.op, Op.ROUND):
        return None
    x, scale = without(x.inputs[0], Op.DIV)
    views = []
    while x.op and keeps_quantised_order(x.op):
        views.append(x.op)
        (x,) = x.inputs
    x, old_scale = without(x, Op.MUL)
    is_safe = scale is None or _LEAST_SCALE < scale < 1 / _LEAST_SCALE
    if x.op != p.Cast(F32) or scale != old_scale or not is_safe:
        return None
    x, old_zero = without(x.inputs[0], Op.SUB)
    if x.op != p.Cast(I32) or x.inputs[0].dtype != op.dtype or (zero or 0) != (old_zero or 0):
        return None
    (x,) = x.inputs
    for view in reversed(views):
        x = b.emit(view, x)
    return x


def keeps_quantised_order(op: Primitive) -> bool:
    """Whether it only picks elements, and picks the same ones before and after quantisation."""
    return isinstance(op, p.VIEWS) or (isinstance(op, p.WindowReduce) and op.op is Op.MAX)


def unsaturated(x: Value, dtype: DType) -> Value | None:
    """The value that `x` clips to the range of `dtype`, if it does."""
    x, high = without(x, Op.MIN)
    x, low = without(x, Op.MAX)
    return x if (low, high) == value_range(dtype) else None


def without(x: Value, op: Op) -> tuple[Value, float | None]:
    """If `x` is `op` of a value and a constant number, those two. Else `x` and None."""
    if is_op(x.op, op) and x.inputs[0].shape == x.shape:
        number = scalar_of(x.inputs[1])
        if number is not None:
            return x.inputs[0], number
    return x, None

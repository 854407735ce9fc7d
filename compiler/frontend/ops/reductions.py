"""Reductions, ArgMax and the Softmax family."""

from collections.abc import Callable, Sequence

import numpy as np

from compiler.frontend.node import Node
from compiler.frontend.operands import axes_of, axis_flags, widen, widened, without_flagged
from compiler.frontend.ops.arithmetic import is_nan
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import F64, I64, is_float, static

Axes = Sequence[int]


def mean(b: Builder, x: Value, axes: Axes, least_count: int = 0) -> Value:
    """Like the other reductions here, it keeps the axes with size 1."""
    count = dims.product(x.shape[axis] for axis in axes)
    if not is_float(x.dtype) and x.dtype.itemsize < 8:
        x = b.cast(x, I64)
    return b.div(b.reduce(Op.ADD, x, axes), dims.maximum(count, least_count))


def _mean_or_zero(b: Builder, x: Value, axes: Axes) -> Value:
    """ONNX leaves the mean of nothing undefined, and ONNX Runtime makes it 0."""
    return mean(b, x, axes, 1)


def _real(b: Builder, x: Value) -> Value:
    return x if is_float(x.dtype) else b.cast(x, F64)


def _sum_of_squares(b: Builder, x: Value, axes: Axes) -> Value:
    return b.reduce(Op.ADD, b.mul(x, x), axes)


def _log_sum_exp(b: Builder, x: Value, axes: Axes) -> Value:
    """The maximum is subtracted so that nothing overflows, unless it is infinite: `inf - inf` would
    turn an infinite result into NaN.
    """
    x = _real(b, x)
    peak = b.reduce(Op.MAX, x, axes)
    peak = b.where(b.less(b.apply(Op.ABS, peak), np.inf), peak, 0)
    total = b.reduce(Op.ADD, b.apply(Op.EXP, b.sub(x, peak)), axes)
    return b.add(b.apply(Op.LOG, total), peak)


_REDUCTIONS: dict[str, Callable[[Builder, Value, Axes], Value]] = {
    "ReduceSum": lambda b, x, axes: b.reduce(Op.ADD, x, axes),
    "ReduceProd": lambda b, x, axes: b.reduce(Op.MUL, x, axes),
    "ReduceMin": lambda b, x, axes: b.reduce(Op.MIN, x, axes),
    "ReduceMax": lambda b, x, axes: b.reduce(Op.MAX, x, axes),
    "ReduceMean": _mean_or_zero,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda b, x, axes: b.reduce(Op.ADD, b.apply(Op.ABS, x), axes),
    "ReduceL2": lambda b, x, axes: b.apply(Op.SQRT, _sum_of_squares(b, _real(b, x), axes)),
    "ReduceLogSum": lambda b, x, axes: b.apply(Op.LOG, b.reduce(Op.ADD, _real(b, x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
}


@operator(*_REDUCTIONS)
@widened
def reduce(b: Builder, node: Node, x: Value) -> Value:
    reduction, keep = _REDUCTIONS[node.operator], node.flag("keepdims")
    axes = axes_of(b, node, 1, x.rank) or range(0 if node.flag("noop_with_empty_axes") else x.rank)
    if (known := static(axes)) is not None:
        result = reduction(b, x, sorted(set(known)))
        return result if keep else b.squeeze(result, *known)
    # Each axis becomes two: (size, 1) if it stays, and (1, size) if it goes.
    flags = axis_flags(b, axes, x.rank)
    pairs = [
        (dims.maximum(flag, (1 - flag) * size), dims.maximum(1 - flag, flag * size))
        for flag, size in zip(flags, x.shape, strict=True)
    ]
    apart = b.reshape(x, [size for pair in pairs for size in pair])
    result = reduction(b, apart, range(1, apart.rank, 2))
    return b.reshape(
        result, result.shape[::2] if keep else without_flagged(x.shape, flags, len(axes))
    )


def arg_extreme(b: Builder, op: Op, x: Value, axis: int, last: bool = False) -> Value:
    """Where the first or the last MIN or MAX is. A NaN beats every number."""
    axis = normal_axis(axis, x.rank)
    hit = b.equal(x, b.reduce(op, x, [axis]))
    if is_float(x.dtype):
        hit = b.apply(Op.OR, hit, is_nan(b, x))
    places = b.where(hit, b.iota(x.shape[axis], axis, x.rank), 0 if last else x.shape[axis])
    return b.reduce(Op.MAX if last else Op.MIN, places, [axis])


@operator("ArgMax", "ArgMin")
def arg_max(b: Builder, node: Node) -> Value:
    x, op = widen(b, node.input(0)), Op.MAX if node.operator == "ArgMax" else Op.MIN
    axis = normal_axis(node.integer("axis"), x.rank)
    found = arg_extreme(b, op, x, axis, node.flag("select_last_index"))
    b.require(dims.minimum(found.size, 1), Relation.AT_MOST, x.shape[axis], "the axis is empty")
    return found if node.flag("keepdims") else b.squeeze(found, axis)


def softmax(b: Builder, x: Value, axes: Axes) -> Value:
    """The maximum is subtracted so that nothing overflows. A row that is all minus infinity gives
    NaN, as the standard has it.
    """
    powers = b.apply(Op.EXP, b.sub(x, b.reduce(Op.MAX, x, axes)))
    return b.div(powers, b.reduce(Op.ADD, powers, axes))


def log_softmax(b: Builder, x: Value, axes: Axes) -> Value:
    shifted = b.sub(x, b.reduce(Op.MAX, x, axes))
    return b.sub(shifted, _log_of_total(b, shifted, axes))


def _log_of_total(b: Builder, shifted: Value, axes: Axes) -> Value:
    """`log(sum(exp(shifted)))`, for rows whose largest element is 0.

    That element's term, 1, is kept out of the sum. It would swallow the small terms, and they are
    all that the loss of a confident prediction consists of.
    """
    is_peak = b.equal(shifted, 0)
    others = b.reduce(Op.ADD, b.where(is_peak, 0, b.apply(Op.EXP, shifted)), axes)
    peaks = b.reduce(Op.ADD, b.cast(is_peak, shifted.dtype), axes)
    return b.apply(Op.LOG1P, b.add(others, b.sub(peaks, 1)))


def _made_by(x: Value, kind: type[p.Reduce | p.Elementwise], op: Op) -> Value | None:
    """`x`, or what it is a cast of, if that is the result of such a node."""
    x = x.inputs[0] if isinstance(x.op, p.Cast) and is_float(x.inputs[0].dtype) else x
    return (
        x
        if isinstance(x.op, p.Reduce | p.Elementwise) and x.op.op is op and type(x.op) is kind
        else None
    )


@operator("Log")
def log(b: Builder, node: Node) -> Value:
    """Recognises the `log(sum(exp(x - max(x))))` of a spelled-out LogSoftmax, and computes it as
    accurately as the operator does.

    Precondition: the maximum is of the same tensor over the same axes, so that one term is exactly
    1. A row with a NaN or an infinite maximum gives NaN either way.
    """
    x = node.input(0)
    total = _made_by(x, p.Reduce, Op.ADD)
    powers = total and _made_by(total.inputs[0], p.Elementwise, Op.EXP)
    shifted = powers and _made_by(powers.inputs[0], p.Elementwise, Op.SUB)
    peak = shifted and _made_by(shifted.inputs[1], p.Reduce, Op.MAX)
    if total and shifted and peak and isinstance(total.op, p.Reduce):
        scores, axes = widen(b, shifted.inputs[0]), total.op.axes
        if peak.op == p.Reduce(Op.MAX, axes) and peak.inputs[0] is scores:
            return b.cast(_log_of_total(b, widen(b, shifted), axes), x.dtype)
    return b.apply(Op.LOG, x)


def _hardmax(b: Builder, x: Value, axes: Axes) -> Value:
    first, end = axes[0], axes[-1] + 1
    length = dims.product(x.shape[first:end])
    rows = b.reshape(x, (*x.shape[:first], length, *x.shape[end:]))
    hot = b.equal(b.iota(length, first, rows.rank), arg_extreme(b, Op.MAX, rows, first))
    return b.reshape(b.cast(hot, x.dtype), x.shape)


_NORMALIZERS = {"Softmax": softmax, "LogSoftmax": log_softmax, "Hardmax": _hardmax}


@operator(*_NORMALIZERS)
@widened
def over_trailing_axes(b: Builder, node: Node, x: Value) -> Value:
    axes = range(normal_axis(node.integer("axis"), x.rank), x.rank)
    return _NORMALIZERS[node.operator](b, x, axes)


@operator(*_NORMALIZERS, since=13)
@widened
def over_one_axis(b: Builder, node: Node, x: Value) -> Value:
    return _NORMALIZERS[node.operator](b, x, [normal_axis(node.integer("axis"), x.rank)])

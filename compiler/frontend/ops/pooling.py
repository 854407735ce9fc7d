"""Pooling over windows and over whole images."""

import functools

from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import widened
from compiler.frontend.ops.arithmetic import is_nan
from compiler.frontend.ops.reductions import mean
from compiler.frontend.registry import operator
from compiler.frontend.windows import spatial_shape, window_of
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Window
from compiler.ir.types import I64


def _window(node: Node, x: Value, *, ceil: bool = True) -> Window:
    return window_of(node, spatial_shape(x), node.integers("kernel_shape"), ceil=ceil)


def _starts(b: Builder, window: Window, axis: int, y: Value) -> Value:
    """Where each window begins on one spatial axis, laid along that axis of `y`."""
    places = b.iota(y.shape[axis + 2], axis + 2, y.rank)
    return b.sub(b.mul(places, window.strides[axis]), window.before[axis])


@operator("MaxPool")
def max_pool(b: Builder, node: Node) -> list[Value | None]:
    x = node.input(0)
    window = _window(node, x)
    y = b.emit(p.WindowReduce(Op.MAX, window), x)
    return [y, _max_indices(b, x, y, window, node.flag("storage_order")) if node.wants(1) else None]


def _max_indices(b: Builder, x: Value, y: Value, window: Window, column_major: bool) -> Value:
    """The flat index in `x` of the first element of each window that equals `y`."""
    spatial = x.shape[2:]
    area, taps = dims.product(spatial), range(y.rank, y.rank + len(spatial))
    place, inside = b.scalar(0, I64), b.constant(True)
    for axis, size in enumerate(spatial):
        offsets = b.mul(b.iota(window.size[axis], taps[axis], taps.stop), window.dilations[axis])
        at = b.add(b.unsqueeze(_starts(b, window, axis, y), *taps), offsets)
        within = b.minimum(b.maximum(at, 0), size - 1)
        inside = b.apply(Op.AND, inside, b.equal(at, within))
        place = b.add(b.mul(place, size), within)
    elements = b.take(b.reshape(x, (*x.shape[:2], area)), b.squeeze(place, 0, 1), 2)
    hit = b.apply(Op.OR, b.equal(elements, b.unsqueeze(y, *taps)), is_nan(b, elements))
    best = b.reduce(Op.MIN, b.where(b.apply(Op.AND, inside, hit), place, area), taps, keep=False)
    if column_major:
        rest, best = best, b.scalar(0, I64)
        for size in reversed(spatial):
            best, rest = b.add(b.mul(best, size), b.apply(Op.REM, rest, size)), b.div(rest, size)
    planes = b.reshape(b.iota(y.shape[0] * y.shape[1]), (*y.shape[:2], *(1,) * len(spatial)))
    return b.add(b.mul(planes, area), best)


def average_pool(b: Builder, node: Node, x: Value, counts_overhang: bool = False) -> Value:
    """With `counts_overhang`, what `ceil_mode` adds is padding too.

    So it is in a dilated window, by the standard's own test. In any other it is not, as PyTorch's
    exports expect; PyTorch has no dilated average.
    """
    window = _window(node, x)
    is_dilated = any(step != 1 for step in window.dilations)
    declared = _window(node, x, ceil=counts_overhang or is_dilated)
    total = b.emit(p.WindowReduce(Op.ADD, window), x)
    counts = []
    for axis, size in enumerate(x.shape[2:]):
        counted: tuple[Dim, Dim] = (0, size)
        if node.flag("count_include_pad"):
            counted = (-declared.before[axis], size + declared.after[axis])
        counts.append(b.cast(_taps_within(b, window, axis, total, size, *counted), x.dtype))
    return b.div(total, functools.reduce(b.mul, counts))


def _taps_within(
    b: Builder, window: Window, axis: int, y: Value, size: Dim, low: Dim, end: Dim
) -> Value:
    """How many of each window's elements on one axis lie from `low` to before `end`."""
    reach = (y.shape[axis + 2] - 1) * window.strides[axis] - window.before[axis] + window.span(axis)
    fits = size + window.after[axis] == end or dims.is_at_most(reach, end)
    if low == -window.before[axis] and fits:
        return b.scalar(window.size[axis], I64)
    starts, step = _starts(b, window, axis, y), window.dilations[axis]

    def taps_before(limit: Dim) -> Value:
        distance = b.minimum(b.maximum(b.sub(limit, starts), 0), window.span(axis))
        return b.div(b.add(distance, step - 1), step)

    return b.maximum(b.sub(taps_before(end), taps_before(low)), 1)


operator("AveragePool")(widened(average_pool))


def _order(node: Node) -> float:
    order = node.number("p") if node.opset == 1 else node.integer("p")
    if not order > 0:
        raise invalid(f"p must be positive, not {order}")
    return order


@operator("LpPool")
@widened
def lp_pool(b: Builder, node: Node, x: Value) -> Value:
    powers = b.apply(Op.POW, b.apply(Op.ABS, x), _order(node))
    total = b.emit(p.WindowReduce(Op.ADD, _window(node, x)), powers)
    return b.apply(Op.POW, total, 1 / _order(node))


@operator("GlobalLpPool")
@widened
def global_lp_pool(b: Builder, node: Node, x: Value) -> Value:
    powers = b.apply(Op.POW, b.apply(Op.ABS, x), _order(node))
    return b.apply(Op.POW, b.reduce(Op.ADD, powers, range(2, x.rank)), 1 / _order(node))


@operator("GlobalAveragePool")
@widened
def global_average_pool(b: Builder, node: Node, x: Value) -> Value:
    return mean(b, x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(b: Builder, node: Node) -> Value:
    x = node.input(0)
    return b.reduce(Op.MAX, x, range(2, x.rank))

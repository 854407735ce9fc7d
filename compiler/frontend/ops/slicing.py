"""Slice and Split."""

from collections.abc import Sequence

from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import axes_of, axis_flags, from_end, pick, read_list
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.dims import MAX_SIZE, Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Relation
from compiler.ir.types import I64


@operator("Slice")
def slice_by_attributes(b: Builder, node: Node) -> Value:
    return _slice(b, node, node.integers("starts"), node.integers("ends"), None)


@operator("Slice", since=10)
@operator("DynamicSlice")
def slice_by_inputs(b: Builder, node: Node) -> Value:
    starts = read_list(b, node, node.input(1), lengths=range(node.input(0).rank + 1))
    ends, given = read_list(b, node, node.input(2), lengths=[len(starts)]), node.optional(4)
    steps = read_list(b, node, given, lengths=[len(starts)]) if given else None
    return _slice(b, node, starts, ends, steps)


def _slice(
    b: Builder, node: Node, starts: Sequence[Dim], ends: Sequence[Dim], steps: Sequence[Dim] | None
) -> Value:
    x = node.input(0)
    axes = axes_of(b, node, 3, x.rank, [len(starts)]) or range(min(len(starts), x.rank))
    steps = steps or [1] * len(starts)
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise invalid(f"starts, ends, axes and steps must be equally many, and fit {x.type}")
    flags = axis_flags(b, axes, x.rank)
    for step in steps:
        b.require(1, Relation.AT_MOST, dims.absolute(step), "a step must not be zero")
    steps = [dims.clamp(step, -MAX_SIZE, MAX_SIZE) for step in steps]
    sizes = [pick(axis, x.shape) for axis in axes]
    firsts, lengths = (
        zip(*map(_range, sizes, starts, ends, steps), strict=True) if axes else [(), ()]
    )
    for i, (size, flag) in enumerate(zip(x.shape, flags, strict=True)):
        hits = [dims.if_equal(axis, i) for axis in axes]
        length = _chosen(hits, lengths, size)
        length = length if isinstance(flag, int) else dims.clamp(length, 0, size)
        x = b.slice(x, i, _chosen(hits, firsts, 0), length, _chosen(hits, steps, 1))
    return x


def _chosen(hits: Sequence[Dim], values: Sequence[Dim], default: Dim) -> Dim:
    return default + sum(hit * (value - default) for hit, value in zip(hits, values, strict=True))


def _range(size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    """The first index and the number of elements. With none, the index may be anything."""
    start, end = _position(start, size), _position(end, size)
    backwards = dims.if_less(step, 0)
    if backwards == 0:
        first = dims.maximum(start, 0)
        distance = dims.minimum(end, size) - first
    else:
        first = dims.clamp(start, 0, size - backwards)
        distance = (dims.clamp(end, -backwards, size - backwards) - first) * (1 - 2 * backwards)
    return first, dims.maximum(dims.ceil_div(distance, dims.absolute(step)), 0)


def _position(index: Dim, size: Dim) -> Dim:
    """Exporters write "to the end" as a huge number, which need not stay in the arithmetic."""
    if isinstance(index, int) and abs(index) >= MAX_SIZE:
        return size if index > 0 else -1
    return from_end(index, size)


def split_into(b: Builder, x: Value, axis: int, lengths: Sequence[Dim]) -> list[Value]:
    for length in lengths:
        b.require(0, Relation.AT_MOST, length, "a part has a negative length")
    b.require(
        dims.total(lengths), Relation.EQUAL, x.shape[axis], "the parts do not add up to the axis"
    )
    starts = dims.running_totals(lengths)
    return [b.slice(x, axis, start, length) for start, length in zip(starts, lengths, strict=False)]


@operator("Split")
def split(b: Builder, node: Node) -> list[Value]:
    x, given, count = node.input(0), node.optional(1), len(node.outputs)
    axis = normal_axis(node.integer("axis", 0), x.rank)
    lengths: Sequence[Dim] = node.integers("split", ())
    if given and given.size != 0:
        lengths = b.read(b.match(b.cast(given, I64), [count], "needs a length for each output"), 0)
    elif node.has("num_outputs"):
        if node.integer("num_outputs") != count:
            raise invalid(f"num_outputs is {node.integer('num_outputs')}, with {count} outputs")
        chunk = dims.ceil_div(x.shape[axis], count)
        lengths = [*[chunk] * (count - 1), x.shape[axis] - chunk * (count - 1)]
    elif not lengths:
        lengths = [x.shape[axis] // count] * count
    if len(lengths) != count:
        raise invalid(f"{len(lengths)} lengths do not go with {count} outputs")
    return split_into(b, x, axis, lengths)

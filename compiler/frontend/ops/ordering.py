"""Operators that depend on the order of elements: running totals, TopK and Unique."""

from collections.abc import Sequence

from compiler.frontend.node import Node
from compiler.frontend.operands import on_axis, read_one
from compiler.frontend.ops.indexing import take_along
from compiler.frontend.registry import operator
from compiler.ir import dims, regions
from compiler.ir import primitives as p
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.dims import Dim, Symbol
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation, text
from compiler.ir.types import BOOL, I64, STRING, U8


@operator("CumSum", since=11)
@operator("CumProd", since=26)
def accumulate(b: Builder, node: Node) -> Value:
    x, op = node.input(0), Op.ADD if node.operator == "CumSum" else Op.MUL
    axis = on_axis(b, node, node.input(1), x.rank)
    y, size, none = b.move_axis(x, axis, -1), x.shape[axis], (0,) * x.rank
    direction = (size - 1, size, -1) if node.flag("reverse") else (0, size, 1)
    y = b.slice(y, -1, *direction)
    if node.flag("exclusive"):
        y = b.slice(b.pad(y, (*none[1:], 1), none, p.identity(op, x.dtype)), -1, 0, size)
    return b.move_axis(b.slice(b.emit(p.Cumulative(op), y), -1, *direction), -1, axis)


@operator("TopK")
def top_k(b: Builder, node: Node) -> list[Value]:
    x = node.input(0)
    axis = normal_axis(node.integer("axis"), x.rank)
    k = node.integer("k") if node.opset < 10 else read_one(b, node.input(1), 0, dims.MAX_SIZE)
    b.require(0, Relation.AT_MOST, k, "k is negative")
    b.require(k, Relation.AT_MOST, x.shape[axis], "k is more than there are")
    rows = b.move_axis(x, axis, -1)
    indices = b.emit(p.TopK(k, node.flag("largest", True)), rows)
    values = take_along(b, rows, indices, x.rank - 1)
    return [b.move_axis(values, -1, axis), b.move_axis(indices, -1, axis)]


@operator("Unique", since=11)
def unique(b: Builder, node: Node) -> list[Value]:
    x, axis = node.input(0), 0
    if node.has("axis"):
        axis = normal_axis(node.integer("axis"), x.rank)
    else:
        x = b.reshape(x, [x.size])
    size, *others = b.move_axis(x, axis, 0).shape
    rows = b.reshape(b.move_axis(_comparable(b, x), axis, 0), (size, dims.product(others)))
    order = _sorted_rows(b, rows)
    starts_run = _differs_from_previous(b, b.take(rows, order))
    count = Symbol(f"the number of results of {b.origin}")
    starts = b.emit(p.NonZero(count), starts_run)
    ends = b.slice(b.concat([starts, b.sizes([size])], 0), 0, 1, count)
    first, counts = b.take(order, starts), b.sub(ends, starts)
    run = b.sub(b.emit(p.Cumulative(Op.ADD), b.cast(starts_run, I64)), 1)
    inverse = _placed(b, run, order)
    if not node.flag("sorted"):
        by_arrival = _argsort(b, first)
        first, counts = b.take(first, by_arrival), b.take(counts, by_arrival)
        inverse = b.take(_placed(b, b.iota(count), by_arrival), inverse)
    return [b.take(x, first, axis), first, inverse, counts]


def _comparable(b: Builder, x: Value) -> Value:
    if x.dtype == STRING:
        return b.emit(text.Rank(), x)
    return b.cast(x, U8) if x.dtype == BOOL else x


def _argsort(b: Builder, keys: Value) -> Value:
    return b.emit(p.TopK(keys.size, largest=False), keys)


def _sorted_rows(b: Builder, rows: Value) -> Value:
    """The lexicographic order: a stable sort by each column, starting from the last."""
    size, width = rows.shape
    if width == 1:
        return _argsort(b, b.squeeze(rows, 1))

    def by_column(b: Builder, step: Dim, state: list[Value]) -> Sequence[Value]:
        (order,) = state
        keys = b.take(b.squeeze(b.slice(rows, 1, width - 1 - step, 1), 1), order)
        return b.constant(True), b.take(order, _argsort(b, keys))

    return regions.loop(b, width, [b.iota(size)], by_column)[0]


def _differs_from_previous(b: Builder, rows: Value) -> Value:
    """All NaNs count as one value."""
    number = b.iota(rows.shape[0])
    previous = b.take(rows, b.maximum(b.sub(number, 1), 0))
    has_number = b.apply(Op.OR, b.equal(rows, rows), b.equal(previous, previous))
    differs = b.apply(Op.AND, has_number, b.apply(Op.NOT, b.equal(rows, previous)))
    return b.apply(Op.OR, b.equal(number, 0), b.reduce(Op.MAX, differs, [1], keep=False))


def _placed(b: Builder, values: Value, permutation: Value) -> Value:
    return b.emit(p.Scatter(None), b.full(values.shape, 0, I64), permutation, values)

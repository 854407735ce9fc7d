"""Operators that choose each element by comparing its position with something."""

from compiler.frontend.contrib import contrib
from compiler.frontend.idioms import of_rank, unstack
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import read_one, read_shape, scalar
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.dims import MAX_SIZE, Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import I64, STRING, replaced


def _diagonals(b: Builder, x: Value) -> Value:
    """Which diagonal each element of a matrix is on: 0 is the main one, and above is positive."""
    if x.rank < 2:
        raise invalid(f"{x.type} is not a matrix")
    return b.sub(b.iota(x.shape[-1], 1, 2), b.iota(x.shape[-2], 0, 2))


@operator("Trilu", since=14)
@contrib("Trilu(X: T; k?: int64) -> Y", upper=1)
def trilu(b: Builder, node: Node) -> Value:
    x, k = node.input(0), node.optional(1)
    ends = (0 if k is None else scalar(b, k), _diagonals(b, x))
    kept = b.apply(Op.LE, *(ends if node.flag("upper") else ends[::-1]))
    return b.where(kept, x, b.constant("" if x.dtype == STRING else 0, x.dtype))


@operator("EyeLike", since=9)
def eye_like(b: Builder, node: Node) -> Value:
    x = of_rank(node.input(0), 2, "the input")
    return b.cast(b.equal(_diagonals(b, x), node.integer("k")), node.dtype("dtype", x.dtype))


@operator("OneHot", since=9)
def one_hot(b: Builder, node: Node) -> Value:
    indices = b.cast(node.input(0), I64)
    axis = normal_axis(node.integer("axis"), indices.rank + 1)
    depth = read_one(b, b.cast(node.input(1), I64), 0, MAX_SIZE)
    off, on = unstack(b, b.match(node.input(2), [2], "values are an off and an on value"), 0)
    indices = b.unsqueeze(b.where(b.less(indices, 0), b.add(indices, depth), indices), axis)
    return b.where(b.equal(indices, b.iota(depth, axis, indices.rank)), on, off)


@operator("ReverseSequence", since=10)
def reverse_sequence(b: Builder, node: Node) -> Value:
    x, time, batch = node.input(0), node.integer("time_axis"), node.integer("batch_axis")
    if x.rank < 2 or {time, batch} != {0, 1}:
        raise invalid("time and batch must be the first two axes")
    lengths = b.match(node.input(1), [x.shape[batch]], "needs one length for each sequence")
    lengths = b.unsqueeze(lengths, time)
    step = b.iota(x.shape[time], time, 2)
    step = b.where(b.less(step, lengths), b.sub(b.sub(lengths, 1), step), step)
    sequence = b.iota(x.shape[batch], batch, 2)
    row, column = (step, sequence) if time == 0 else (sequence, step)
    flat = b.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))
    return b.take(flat, b.add(b.mul(row, x.shape[1]), column))


@operator("TensorScatter", since=24)
def tensor_scatter(b: Builder, node: Node) -> Value:
    cache, update = node.inputs(2)
    axis = normal_axis(node.integer("axis"), cache.rank)
    if axis == 0:
        raise invalid("axis 0 is the batch, not the sequence")
    size, length = cache.shape[axis], of_rank(update, cache.rank, "the update").shape[axis]
    update = b.match(update, replaced(cache.shape, axis, length), "the update does not fit")
    b.require(length, Relation.AT_MOST, size, "the update is longer than the cache")
    start, count = b.scalar(0, I64), b.scalar(length, I64)
    if (starts := node.optional(2)) is not None:
        starts = b.match(starts, cache.shape[:1], "needs one write index for each sequence")
        start = b.unsqueeze(starts, *range(1, cache.rank))
    if node.one_of("mode", "linear", "circular") == "circular":
        # The positions that pass the end are dropped by one update, and written by the other.
        start = b.apply(Op.REM, b.add(b.apply(Op.REM, start, size), size), size)
        cache = b.emit(p.UpdateSlice(axis), cache, update, b.sub(start, size), count)
    return b.emit(p.UpdateSlice(axis), cache, update, start, count)


@operator("CenterCropPad", since=18)
def center_crop_pad(b: Builder, node: Node) -> Value:
    x = node.input(0)
    axes = [normal_axis(axis, x.rank) for axis in node.integers("axes", range(x.rank))]
    shape = b.match(node.input(1), [len(axes)], "needs one size for each axis")
    before, after = list[Dim]([0] * x.rank), list[Dim]([0] * x.rank)
    for axis, length in zip(axes, read_shape(b, node, shape), strict=True):
        growth = length - x.shape[axis]
        before[axis] = dims.truncated_div(growth, 2)
        after[axis] = growth - before[axis]
    return b.pad(x, before, after, b.constant("" if x.dtype == STRING else 0, x.dtype))

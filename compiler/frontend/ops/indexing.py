"""Gathering and scattering. All forms become `Take` or `Scatter` on flattened leading axes."""

import functools
from collections.abc import Sequence

from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import widen
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import BOOL, I64, STRING, Shape, is_float, replaced

_COMBINE = {"none": None, "add": Op.ADD, "mul": Op.MUL, "min": Op.MIN, "max": Op.MAX}
_ON_BOOLEANS: dict[Op | None, Op] = {Op.ADD: Op.MAX, Op.MUL: Op.MIN}


@operator("Gather")
def gather(b: Builder, node: Node) -> Value:
    return b.take(node.input(0), node.input(1), node.integer("axis"))


def _flat_index(b: Builder, shape: Shape, coordinates: Sequence[Value], given: range) -> Value:
    """Where `coordinates` are in a flattened `shape`.

    Those on the `given` axes come from the model: they may count from the end, and one that is
    outside its axis makes the result invalid too, rather than land in the next row.
    """
    if len(coordinates) == 1:
        return coordinates[0]
    flat, checks = b.scalar(0, I64), []
    for axis, (size, index) in enumerate(zip(shape, coordinates, strict=True)):
        if axis in given:
            index = b.cast(index, I64)
            index = b.where(b.less(index, 0), b.add(index, size), index)
            checks += [b.apply(Op.LE, 0, index), b.less(index, size)]
        flat = b.add(flat, b.mul(index, dims.product(shape[axis + 1 :])))
    if not checks:
        return flat
    valid = functools.reduce(functools.partial(b.apply, Op.AND), checks)
    return b.where(valid, flat, dims.product(shape))


def _element_index(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    axis = normal_axis(axis, x.rank)
    if indices.rank != x.rank:
        raise invalid(f"the indices {indices.type} must have the rank of the data {x.type}")
    coordinates = [b.iota(size, i, x.rank) for i, size in enumerate(indices.shape)]
    coordinates[axis] = indices
    for i, (count, size) in enumerate(zip(indices.shape, x.shape, strict=True)):
        if i != axis:
            b.require(count, Relation.AT_MOST, size, f"the indices are too many on axis {i}")
    return _flat_index(b, x.shape, coordinates, range(axis, axis + 1))


def take_along(b: Builder, x: Value, indices: Value, axis: int) -> Value:
    """`numpy.take_along_axis`, without broadcasting."""
    return b.take(b.reshape(x, [x.size]), _element_index(b, x, indices, axis))


@operator("GatherElements")
def gather_elements(b: Builder, node: Node) -> Value:
    x, indices = node.inputs(2)
    return take_along(b, x, indices, node.integer("axis"))


def _rows(b: Builder, node: Node, batch: int) -> tuple[Value, Value]:
    """The data with its indexed axes flattened into one, and the index tuples as rows of that."""
    x, indices = node.inputs(2)
    if not 0 <= batch < indices.rank or batch > x.rank:
        raise invalid(f"indices {indices.type} do not go with {x.type} and {batch} batch axes")
    width = node.case(indices.shape[-1], range(x.rank - batch + 1), "the length of an index")
    depth, places = batch + width, indices.shape[:-1]
    if depth > x.rank:
        raise invalid(f"an index of {width} numbers is too long for {x.type}")
    for count, size in zip(places[:batch], x.shape, strict=False):
        b.require(count, Relation.EQUAL, size, "the batch axes differ")
    coordinates = [b.iota(places[axis], axis, len(places)) for axis in range(batch)]
    coordinates += [b.reshape(b.slice(indices, -1, i, 1), places) for i in range(width)]
    flat = _flat_index(b, x.shape[:depth], coordinates, range(batch, depth))
    return b.reshape(x, (dims.product(x.shape[:depth]), *x.shape[depth:])), b.broadcast(
        flat, places
    )


@operator("GatherND")
def gather_nd(b: Builder, node: Node) -> Value:
    return b.take(*_rows(b, node, node.integer("batch_dims", 0)))


@operator("Scatter", "ScatterElements")
def scatter_elements(b: Builder, node: Node) -> Value:
    x, indices, updates = node.inputs(3)
    axis = normal_axis(node.integer("axis"), x.rank)
    if slabs := _slab_indices(b, x, indices, axis):
        updates = b.match(updates, indices.shape, "the updates do not fit the indices")
        y = _scatter(b, node, b.move_axis(x, axis, 0), slabs, b.move_axis(updates, axis, 0))
        return b.move_axis(y, 0, axis)
    flat = _element_index(b, x, indices, axis)
    return b.reshape(_scatter(b, node, b.reshape(x, [x.size]), flat, updates), x.shape)


def _slab_indices(b: Builder, x: Value, indices: Value, axis: int) -> Value | None:
    """If `indices` is a vector that is broadcast over all the other axes, that vector."""
    same = indices.rank == x.rank and replaced(indices.shape, axis) == replaced(x.shape, axis)
    if not same or not isinstance(indices.op, p.Broadcast):
        return None
    (vector,), length = indices.inputs, indices.shape[axis]
    if any(size != 1 for size in replaced(vector.shape, axis)):
        return None
    return b.broadcast(b.reshape(vector, [vector.size]), [length])


@operator("ScatterND")
def scatter_nd(b: Builder, node: Node) -> Value:
    x, _, updates = node.inputs(3)
    return b.reshape(_scatter(b, node, *_rows(b, node, 0), updates), x.shape)


def _scatter(b: Builder, node: Node, rows: Value, indices: Value, updates: Value) -> Value:
    updates = b.match(updates, indices.shape + rows.shape[1:], "the updates do not fit the indices")
    updates = b.reshape(updates, (indices.size, *rows.shape[1:]))
    indices = b.reshape(indices, [indices.size])
    reduction = node.one_of("reduction", *_COMBINE, "mean", default="none")
    if reduction != "none" and (
        rows.dtype == STRING or (rows.dtype == BOOL and reduction == "mean")
    ):
        raise invalid(f"cannot take the {reduction} of {rows.dtype.name}")
    if reduction == "mean":
        return b.cast(_scatter_mean(b, rows, indices, updates), rows.dtype)
    op = _COMBINE[reduction]
    op = _ON_BOOLEANS.get(op, op) if rows.dtype == BOOL else op
    return b.emit(p.Scatter(op), rows, indices, updates)


def _scatter_mean(b: Builder, rows: Value, indices: Value, updates: Value) -> Value:
    def wide(x: Value) -> Value:
        return widen(b, x) if is_float(x.dtype) or x.dtype.itemsize == 8 else b.cast(x, I64)

    total = b.emit(p.Scatter(Op.ADD), wide(rows), indices, wide(updates))
    ones = [b.full(x.shape[:1], 1, total.dtype) for x in (rows, updates)]
    count = b.emit(p.Scatter(Op.ADD), ones[0], indices, ones[1])
    count = b.unsqueeze(count, *range(1, rows.rank))
    mean = b.div(total, count)
    if is_float(mean.dtype):
        return mean
    return b.sub(mean, b.cast(b.less(b.apply(Op.REM, total, count), 0), mean.dtype))


def true_positions(b: Builder, mask: Value) -> Value:
    """Where a boolean tensor, flattened, is true."""
    flat = b.reshape(mask, [mask.size])
    if isinstance(flat.op, p.Constant):
        return b.constant(flat.op.array.nonzero()[0], I64)
    return b.nonzero(flat)


@operator("NonZero")
def nonzero(b: Builder, node: Node) -> Value:
    x = node.input(0)
    if x.dtype == STRING:
        mask = b.apply(Op.NOT, b.equal(x, b.constant("", STRING)))
    else:
        mask = b.cast(x, BOOL)
    flat = b.unsqueeze(true_positions(b, mask), 0)
    if x.rank < 2:
        return b.slice(flat, 0, 0, x.rank)
    strides: list[Dim] = [dims.product(x.shape[axis + 1 :]) for axis in range(x.rank)]
    quotients = b.div(flat, b.unsqueeze(b.sizes(strides), 1))
    return b.apply(Op.REM, quotients, b.unsqueeze(b.sizes(x.shape), 1))


@operator("Compress")
def compress(b: Builder, node: Node) -> Value:
    x, condition = node.inputs(2)
    if not node.has("axis"):
        x = b.reshape(x, [x.size])
    axis = normal_axis(node.integer("axis", 0), x.rank)
    condition = b.reshape(condition, [condition.size])
    condition = b.slice(condition, 0, 0, dims.minimum(condition.size, x.shape[axis]))
    return b.take(x, true_positions(b, condition), axis)

"""Sequences and optionals.

A sequence stays a list of values while its length and the positions used in it are known. Else it
is packed, and these operators become arithmetic on its table of shapes.
"""

from collections.abc import Sequence

from compiler.frontend import packing
from compiler.frontend.containers import Item, Listed, Maybe, Packed, describe
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import from_end, read_one
from compiler.frontend.ops.slicing import split_into
from compiler.frontend.ports import declared_port
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.dims import MAX_SIZE, Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.signature import MAX_RANK
from compiler.ir.types import BOOL, F32, I64, replaced

_LONGEST_LIST = 1024


def _sequence(node: Node) -> Listed | Packed:
    item = packing.content_of(node.item(0))
    if not isinstance(item, Listed | Packed):
        raise invalid(f"needs a sequence, not {describe(item)}")
    return item


def _length(sequence: Listed | Packed) -> Dim:
    return len(sequence.elements) if isinstance(sequence, Listed) else sequence.table.shape[0]


def _position(b: Builder, given: Value | None, length: Dim, last: Dim) -> Dim:
    """From 0 to `last`, which is also the default."""
    position = last if given is None else from_end(read_one(b, given), length)
    b.require(0, Relation.AT_MOST, position, "the position is before the start of the sequence")
    b.require(position, Relation.AT_MOST, last, "the position is past the end of the sequence")
    return dims.clamp(position, 0, last)


def _offset(b: Builder, sequence: Packed, position: Dim) -> Dim:
    """Where the data of an element begins."""
    if position == _length(sequence):
        return sequence.data.size
    sizes = b.slice(b.slice(sequence.table, 0, 0, position), 1, 1, MAX_RANK)
    total = b.reduce(Op.ADD, b.reduce(Op.MUL, sizes, [1]), [0])
    return dims.minimum(read_one(b, total, 0, MAX_SIZE), sequence.data.size)


def _spliced(b: Builder, sequence: Packed, start: Dim, end: Dim, new: Sequence[Value]) -> Packed:
    """`sequence` with `new` in place of the elements from `start` to before `end`."""

    def splice(x: Value, start: Dim, end: Dim, middle: Value) -> Value:
        return b.concat([b.slice(x, 0, 0, start), middle, b.slice(x, 0, end, x.shape[0] - end)], 0)

    middle = packing.pack(b, Listed(sequence.dtype, tuple(new)))
    data = splice(
        sequence.data, _offset(b, sequence, start), _offset(b, sequence, end), middle.data
    )
    return Packed(
        data, splice(sequence.table, start, end, middle.table), sequence.ranks | middle.ranks
    )


def _replace(
    b: Builder, sequence: Listed | Packed, start: Dim, count: int, new: Sequence[Value]
) -> Item:
    if any(x.dtype != sequence.dtype for x in new):
        raise invalid(f"cannot put {new[0].type} into {describe(sequence)}")
    if isinstance(sequence, Listed) and isinstance(start, int):
        old = sequence.elements
        return Listed(sequence.dtype, (*old[:start], *new, *old[start + count :]))
    return _spliced(b, packing.pack(b, sequence), start, start + count, new)


@operator("SequenceEmpty")
def sequence_empty(b: Builder, node: Node) -> Item:
    return Listed(node.dtype("dtype", F32), ())


@operator("SequenceConstruct")
def sequence_construct(b: Builder, node: Node) -> Item:
    return Listed(node.input(0).dtype, tuple(node.inputs()))


@operator("SequenceLength")
def sequence_length(b: Builder, node: Node) -> Value:
    return b.scalar(_length(_sequence(node)), I64)


@operator("SequenceInsert")
def sequence_insert(b: Builder, node: Node) -> Item:
    sequence = _sequence(node)
    position = _position(b, node.optional(2), _length(sequence), _length(sequence))
    return _replace(b, sequence, position, 0, [node.input(1)])


@operator("SequenceErase")
def sequence_erase(b: Builder, node: Node) -> Item:
    sequence = _sequence(node)
    position = _position(b, node.optional(1), _length(sequence), _length(sequence) - 1)
    return _replace(b, sequence, position, 1, [])


def _shape_at(b: Builder, node: Node, sequence: Packed, position: Dim) -> list[Dim]:
    rank, *sizes = b.read(b.slice(sequence.table, 0, position, 1), 0, MAX_SIZE)
    return sizes[: node.case(rank, sorted(sequence.ranks) or [0], "the rank of an element")]


@operator("SequenceAt")
def sequence_at(b: Builder, node: Node) -> Value:
    sequence = _sequence(node)
    position = _position(b, node.input(1), _length(sequence), _length(sequence) - 1)
    if isinstance(sequence, Listed) and isinstance(position, int):
        return sequence.elements[position]
    if isinstance(sequence, Listed) and len({x.type for x in sequence.elements}) == 1:
        stacked = b.concat([b.unsqueeze(x, 0) for x in sequence.elements], 0)
        return b.squeeze(b.slice(stacked, 0, position, 1), 0)
    sequence = packing.pack(b, sequence)
    shape = _shape_at(b, node, sequence, position)
    elements = b.slice(sequence.data, 0, _offset(b, sequence, position), dims.product(shape))
    return b.reshape(elements, shape)


def _places(b: Builder, lengths: Value, outer: Dim, total: Dim, inner: Dim) -> Value:
    """Where each element of [outer, total, inner] is among its parts along the middle axis, when
    these have `lengths` and lie one after the other."""
    ends = b.emit(p.Cumulative(Op.ADD), lengths)
    passed = b.cast(b.apply(Op.LE, ends, b.iota(total, 0, 2)), I64)
    part = b.reduce(Op.ADD, passed, [1])
    start, length = b.take(b.sub(ends, lengths), part), b.take(lengths, part)
    row = b.add(b.mul(start, outer - 1), b.mul(b.iota(outer, 0, 3), length))
    return b.add(b.mul(b.add(row, b.iota(total, 1, 3)), inner), b.iota(inner, 2, 3))


@operator("ConcatFromSequence")
def concat_from_sequence(b: Builder, node: Node) -> Value:
    sequence, stack = _sequence(node), node.flag("new_axis")
    b.require(1, Relation.AT_MOST, _length(sequence), "the sequence is empty")
    axis = node.integer("axis")
    if isinstance(sequence, Listed):
        return b.concat([b.unsqueeze(x, axis) if stack else x for x in sequence.elements], axis)
    shape = tuple(_shape_at(b, node, sequence, 0))
    axis = normal_axis(axis, len(shape) + stack)
    alike = b.equal(sequence.table, b.slice(sequence.table, 0, 0, 1))
    if not stack:
        alike = b.apply(Op.OR, alike, b.equal(b.iota(1 + MAX_RANK), 1 + axis))
    fits = read_one(b, b.reduce(Op.MIN, alike, [0, 1]))
    b.require(fits, Relation.EQUAL, 1, "the elements of the sequence differ in shape")
    if stack:
        return b.move_axis(b.reshape(sequence.data, (_length(sequence), *shape)), 0, axis)
    lengths = b.squeeze(b.slice(sequence.table, 1, 1 + axis, 1), 1)
    total = read_one(b, b.reduce(Op.ADD, lengths, [0]), 0, MAX_SIZE)
    data, outer = sequence.data, dims.product(shape[:axis])
    if outer != 1:
        data = b.take(data, _places(b, lengths, outer, total, dims.product(shape[axis + 1 :])))
    return b.reshape(data, replaced(shape, axis, total))


@operator("SplitToSequence")
def split_to_sequence(b: Builder, node: Node) -> Item:
    x, split = node.input(0), node.optional(1)
    axis = normal_axis(node.integer("axis"), x.rank)
    size = x.shape[axis]
    if split is not None and split.rank > 0:
        if isinstance(split.size, int) and split.size <= _LONGEST_LIST:
            return Listed(x.dtype, tuple(split_into(b, x, axis, b.read(split, 0, MAX_SIZE))))
        lengths = b.reshape(b.cast(split, I64), [split.size])
        total = b.reduce(Op.ADD, b.where(b.less(lengths, 0), MAX_SIZE + 1, lengths), [0])
        b.require(read_one(b, total), Relation.EQUAL, size, "the parts do not add up to the axis")
        return _split_packed(b, x, axis, lengths)
    chunk = 1 if split is None else read_one(b, split, 1)
    # ONNX ignores `keepdims` beside a split. PyTorch's `unbind` gives 1 and counts on it.
    count, squeezed = dims.ceil_div(size, chunk), chunk == 1 and not node.flag("keepdims")
    if isinstance(count, int) and count <= _LONGEST_LIST:
        parts = split_into(
            b, x, axis, [dims.minimum(chunk, size - i * chunk) for i in range(count)]
        )
        return Listed(x.dtype, tuple(b.squeeze(part, axis) if squeezed else part for part in parts))
    if chunk != 1:
        return _split_packed(b, x, axis, b.minimum(b.sub(size, b.mul(b.iota(count), chunk)), chunk))
    shape = replaced(x.shape, axis) if squeezed else replaced(x.shape, axis, 1)
    table = b.broadcast(packing.table_row(b, shape), (count, 1 + MAX_RANK))
    return Packed(b.reshape(b.move_axis(x, axis, 0), [x.size]), table, frozenset([len(shape)]))


def _split_packed(b: Builder, x: Value, axis: int, lengths: Value) -> Packed:
    outer, inner = dims.product(x.shape[:axis]), dims.product(x.shape[axis + 1 :])
    data = b.reshape(x, [x.size])
    if outer != 1:
        places = b.reshape(_places(b, lengths, outer, x.shape[axis], inner), [x.size])
        data = b.emit(p.Scatter(None), data, places, data)
    on_axis = b.equal(b.iota(1 + MAX_RANK), 1 + axis)
    table = b.where(on_axis, b.unsqueeze(lengths, 1), packing.table_row(b, x.shape))
    return Packed(data, table, frozenset([x.rank]))


@operator("Optional")
def optional(b: Builder, node: Node) -> Item:
    if any(node.items):
        return packing.wrapped(node.item(0))
    port = declared_port("the type attribute", node.type_proto("type"))
    if port.kind.is_sequence:
        return Maybe(0, Listed(port.dtype, ()))
    return Maybe(0, packing.blank(b, port.dtype, (0,) * len(port.shape or ())))


@operator("OptionalHasElement")
def optional_has_element(b: Builder, node: Node) -> Value:
    return b.scalar(packing.wrapped(node.item(0)).present if any(node.items) else 0, BOOL)


@operator("OptionalGetElement")
def optional_get_element(b: Builder, node: Node) -> Item:
    maybe = packing.wrapped(node.item(0))
    b.require(maybe.present, Relation.EQUAL, 1, "the optional is empty")
    return maybe.content

"""Sequences and optionals as plain tensors, for where they cross a region's or the model's edge."""

from collections.abc import Iterator

from compiler.errors import Category
from compiler.frontend.containers import Item, Listed, Maps, Maybe, Packed, describe
from compiler.frontend.node import invalid
from compiler.ir.builder import Builder
from compiler.ir.graph import Value, expect
from compiler.ir.signature import MAX_RANK
from compiler.ir.types import BOOL, I64, STRING, DType, Shape


def blank(b: Builder, dtype: DType, shape: Shape) -> Value:
    return b.broadcast(b.constant("" if dtype == STRING else 0, dtype), shape)


def table_row(b: Builder, shape: Shape) -> Value:
    message = f"an element of a sequence has over {MAX_RANK} axes"
    expect(len(shape) <= MAX_RANK, message, Category.LIMIT)
    return b.unsqueeze(b.sizes([len(shape), *shape, *[1] * (MAX_RANK - len(shape))]), 0)


def pack(b: Builder, sequence: Listed | Packed) -> Packed:
    if isinstance(sequence, Packed):
        return sequence
    data = [blank(b, sequence.dtype, (0,)), *(b.reshape(x, [x.size]) for x in sequence.elements)]
    rows = [blank(b, I64, (0, 1 + MAX_RANK)), *(table_row(b, x.shape) for x in sequence.elements)]
    ranks = frozenset(x.rank for x in sequence.elements)
    return Packed(b.concat(data, 0), b.concat(rows, 0), ranks)


def packed(b: Builder, item: Item) -> Item:
    """`item`, with the sequence in it packed."""
    if isinstance(item, Maybe):
        return wrapped(packed(b, item.content), item)
    return pack(b, item) if isinstance(item, Listed) else item


def wrapped(item: Item, like: Item | None = None) -> Maybe:
    """`item` as an optional. It is present where `like` is, or always if there is no `like`."""
    if isinstance(item, Maybe):
        return item
    return Maybe(like.present if isinstance(like, Maybe) else 1, item)


def content_of(item: Item) -> Value | Listed | Packed | Maps:
    return item.content if isinstance(item, Maybe) else item


def tensors_of(b: Builder, item: Item) -> list[Value]:
    if isinstance(item, Maybe):
        return [b.scalar(item.present, BOOL), *tensors_of(b, item.content)]
    if isinstance(item, Packed):
        return [item.data, item.table]
    if isinstance(item, Maps):
        return [item.keys, item.values]
    return list(item.elements) if isinstance(item, Listed) else [item]


def rebuild(b: Builder, like: Item, tensors: Iterator[Value]) -> Item:
    """The inverse of `tensors_of`."""
    if isinstance(like, Maybe):
        (present,) = b.read(next(tensors))
        return Maybe(present, content_of(rebuild(b, like.content, tensors)))
    if isinstance(like, Packed):
        return Packed(next(tensors), next(tensors), like.ranks)
    if isinstance(like, Maps):
        return Maps(next(tensors), next(tensors))
    if isinstance(like, Listed):
        return Listed(like.dtype, tuple(next(tensors) for _ in like.elements))
    return next(tensors)


def align(x_builder: Builder, x: Item, y_builder: Builder, y: Item) -> tuple[Item, Item]:
    """Converts both items to the same representation, so that `tensors_of` gives matching lists.
    Two tensors stay as they are."""
    if isinstance(x, Maybe) or isinstance(y, Maybe):
        x, y = wrapped(x), wrapped(y)
        first, second = _content_like(x_builder, x, y), _content_like(y_builder, y, x)
        left, right = align(x_builder, first, y_builder, second)
        return wrapped(left, x), wrapped(right, y)
    if x.dtype != y.dtype or any(isinstance(x, k) != isinstance(y, k) for k in (Value, Maps)):
        raise invalid(f"a value is {describe(x)} one way, and {describe(y)} the other")
    if isinstance(x, Value | Maps) or isinstance(y, Value | Maps) or _same_ranks(x, y):
        return x, y
    x, y = pack(x_builder, x), pack(y_builder, y)
    return Packed(x.data, x.table, x.ranks | y.ranks), Packed(y.data, y.table, x.ranks | y.ranks)


def _content_like(b: Builder, optional: Maybe, other: Maybe) -> Item:
    """An absent tensor can have any rank, so it takes that of its counterpart."""
    mine, theirs = optional.content, other.content
    if optional.present == 0 != other.present and isinstance(mine, Value):
        return blank(b, mine.dtype, (0,) * theirs.rank) if isinstance(theirs, Value) else mine
    return mine


def _same_ranks(x: Item, y: Item) -> bool:
    if not isinstance(x, Listed) or not isinstance(y, Listed):
        return False
    return [each.rank for each in x.elements] == [each.rank for each in y.elements]

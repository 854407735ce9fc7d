"""Small conversions of operands that many importers need."""

import functools
from collections.abc import Callable, Sequence

from compiler.errors import Category
from compiler.frontend.limits import MAX_AXES, MAX_RUN_TIME_AXES
from compiler.frontend.node import Node, invalid
from compiler.ir import dims
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.dims import Dim
from compiler.ir.graph import Value, expect
from compiler.ir.primitives import Relation
from compiler.ir.signature import MAX_RANK
from compiler.ir.types import Shape, arithmetic_type, is_float, static


def widen(b: Builder, x: Value) -> Value:
    """Floats as fp32 or wider, so that a computation of several steps is rounded only once."""
    return b.cast(x, arithmetic_type(x.dtype)) if is_float(x.dtype) else x


def widened(
    formula: Callable[[Builder, Node, Value], Value],
) -> Callable[[Builder, Node], Value]:
    """An importer that gives `formula` its first input widened, and rounds the result back."""

    @functools.wraps(formula)
    def importer(b: Builder, node: Node) -> Value:
        x = node.input(0)
        return b.cast(formula(b, node, widen(b, x)), x.dtype)

    return importer


def scalar(b: Builder, x: Value) -> Value:
    """A tensor of one element, with rank 0. Exporters often give it rank 1."""
    b.require(x.size, Relation.EQUAL, 1, "an operand must have one element")
    return b.reshape(x, ())


def read_one(b: Builder, x: Value, low: int | None = None, high: int | None = None) -> Dim:
    return _within(b, b.read(scalar(b, x), low, high), low, high)[0]


def read_list(
    b: Builder,
    node: Node,
    x: Value,
    low: int | None = None,
    high: int | None = None,
    lengths: Sequence[int] = range(MAX_RANK + 1),
) -> list[Dim]:
    """A shape, or a list of axes or the like, as dimensions.

    If its length is symbolic, the node is compiled for each of `lengths`.
    """
    if x.rank > 1:
        raise invalid(f"a list of integers must have one axis, but is {x.type}")
    count = node.case(x.size, lengths, "the length of a list of integers")
    message = f"a list of {count} integers is longer than a tensor's {MAX_AXES} axes"
    expect(count <= MAX_AXES, message, Category.LIMIT)
    return _within(b, b.read(b.reshape(x, [count]), low, high), low, high) if count else []


def read_shape(b: Builder, node: Node, x: Value) -> Shape:
    return tuple(read_list(b, node, x, 0, dims.MAX_SIZE))


def _within(b: Builder, values: list[Dim], low: int | None, high: int | None) -> list[Dim]:
    """Checks the bounds of constants and shape arithmetic, which `Builder.read` does not check."""
    for value in values:
        if low is not None:
            b.require(low, Relation.AT_MOST, value, "an operand is too small")
        # Symbolic sizes are already assumed to be at most MAX_SIZE, so that needs no check.
        if high is not None and (high < dims.MAX_SIZE or isinstance(value, int)):
            b.require(value, Relation.AT_MOST, high, "an operand is too large")
    return values


def from_end(index: Dim, size: Dim) -> Dim:
    """`index`, counted from the end where it is negative."""
    return index + size * dims.if_less(index, 0)


def axes_of(
    b: Builder, node: Node, position: int, rank: int | None, lengths: Sequence[int] = ()
) -> list[Dim] | None:
    """The `axes` attribute or, in later opsets, the input at `position`; None if neither is given.

    With `rank`, they are checked and counted from the front. `lengths` are as for `read_list`.
    """
    given = node.optional(position)
    if given is None and not node.has("axes"):
        return None
    lengths = lengths or range((MAX_RANK if rank is None else rank) + 1)
    axes = list[Dim](node.integers("axes", ()))
    if given:
        axes = read_list(b, node, given, lengths=lengths)
    return axes if rank is None else normal_axes(b, axes, rank)


def normal_axes(b: Builder, axes: Sequence[Dim], rank: int) -> list[Dim]:
    if (known := static(axes)) is not None:
        return [normal_axis(axis, rank) for axis in known]
    message = f"a run may pick among {MAX_RUN_TIME_AXES} axes at most"
    expect(max(rank, len(axes)) <= MAX_RUN_TIME_AXES, message, Category.LIMIT)
    _within(b, list(axes), -rank, rank - 1)
    return [dims.clamp(from_end(axis, rank), 0, rank - 1) for axis in axes]


def axis_flags(b: Builder, axes: Sequence[Dim], rank: int) -> list[Dim]:
    """For each axis, 1 where it is among `axes` and 0 where not. None may be named twice."""
    flags: list[Dim] = [int(i in axes) for i in range(rank)]
    if static(axes) is None:
        flags = [dims.maximum(0, *(dims.if_equal(axis, i) for axis in axes)) for i in range(rank)]
    b.require(sum(flags), Relation.EQUAL, len(axes), "an axis is named twice")
    return flags


def pick(index: Dim, sizes: Sequence[Dim]) -> Dim:
    """`sizes[index]`, or 0 where there is none."""
    if isinstance(index, int):
        return sizes[index] if 0 <= index < len(sizes) else 0
    return dims.maximum(0, *(dims.if_equal(index, i) * size for i, size in enumerate(sizes)))


def without_flagged(shape: Shape, flags: Sequence[Dim], count: int) -> Shape:
    """`shape` less the `count` axes whose flag is 1."""
    if (known := static(flags)) is not None:
        return tuple(size for size, flag in zip(shape, known, strict=True) if not flag)
    kept_so_far = [i + 1 - sum(flags[: i + 1]) for i in range(len(shape))]
    places = range(len(shape) - count)
    return tuple(pick(sum(dims.if_less(n, i + 1) for n in kept_so_far), shape) for i in places)


def on_axis(b: Builder, node: Node, x: Value, rank: int) -> int:
    """The axis that a tensor holds. If it is given at run time, the node is compiled for each."""
    (axis,) = normal_axes(b, [read_one(b, x)], rank)
    return node.case(axis, range(rank), "the axis")

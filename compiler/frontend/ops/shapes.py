"""Operators that rearrange all of a tensor's elements."""

from collections.abc import Sequence

from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import (
    axes_of,
    axis_flags,
    normal_axes,
    on_axis,
    pick,
    read_list,
    read_one,
    read_shape,
    without_flagged,
)
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Relation
from compiler.ir.signature import MAX_RANK
from compiler.ir.types import I64, Shape, replaced, static


@operator("Reshape")
def reshape_by_attribute(b: Builder, node: Node) -> Value:
    return _reshape(b, node.input(0), node.integers("shape"), zero_copies=True)


@operator("Reshape", since=5)
def reshape(b: Builder, node: Node) -> Value:
    entries = read_list(b, node, node.input(1), -1, dims.MAX_SIZE)
    return _reshape(b, node.input(0), entries, zero_copies=not node.flag("allowzero"))


def _reshape(b: Builder, x: Value, entries: Sequence[Dim], zero_copies: bool) -> Value:
    sizes: list[Dim] = []
    inferred: list[Dim] = []
    for axis, entry in enumerate(entries):
        if zero_copies and entry == 0 and axis >= x.rank:
            raise invalid(f"the new shape copies axis {axis}, which {x.type} does not have")
        special = _may_be_special(entry)
        b.require(-1 if special else 0, Relation.AT_MOST, entry, "a size is negative")
        copied = x.shape[axis] if zero_copies and axis < x.rank else 0
        sizes.append(dims.maximum(entry, copied * dims.if_equal(entry, 0)) if special else entry)
        inferred.append(dims.if_less(entry, 0) if special else 0)
    b.require(sum(inferred), Relation.AT_MOST, 1, "only one size may be -1")
    pairs = list(zip(sizes, inferred, strict=True))
    given = dims.product(size if flag == 0 else dims.maximum(size, flag) for size, flag in pairs)
    rest = _inferred(x.shape, [size for size, flag in pairs if flag != 1], given)
    shape = tuple(n if flag == 0 else dims.maximum(n, flag * rest) for n, flag in pairs)
    return _best_known(b, b.reshape(x, shape), x.size, entries)


def _best_known(b: Builder, y: Value, size: Dim, entries: Sequence[Dim]) -> Value:
    """If only one entry of the shape comes from data, the input's size determines it."""
    unknown = [i for i, n in enumerate(entries) if not isinstance(n, int) and _may_be_special(n)]
    if len(unknown) != 1:
        return y
    others = dims.product(replaced(y.shape, unknown[0]))
    left = dims.exact_div(size, others) if isinstance(others, int) else None
    return y if left is None else b.match(y, replaced(y.shape, unknown[0], left))


def _inferred(old: Shape, sizes: Sequence[Dim], given: Dim) -> Dim:
    """What -1 stands for. Beside an empty axis, it is what the other axes leave."""
    if given == 0:
        old, given = tuple(n for n in old if n != 0), dims.product(n for n in sizes if n != 0)
        given = 1 if given == 0 else given
    exact = dims.exact_div(dims.product(old), given)
    return dims.product(old) // given if exact is None else exact


def _may_be_special(entry: Dim) -> bool:
    """Whether an entry may stand for "copy" or "infer".

    One that is computed from sizes means itself, unless a condition chooses it.
    """
    if isinstance(entry, int):
        return entry < 1
    from_data = any(dims.bounds(each) != (0, dims.MAX_SIZE) for each in dims.symbols_of(entry))
    chosen = any(dims.bounds(atom) == (0, 1) for term, _ in dims.terms_of(entry) for atom in term)
    return (from_data or chosen) and not dims.is_at_most(0, entry)


def flatten_at(b: Builder, x: Value, axis: int) -> Value:
    if not -x.rank <= axis <= x.rank:
        raise invalid(f"axis {axis} is outside rank {x.rank}")
    return b.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@operator("Flatten")
def flatten(b: Builder, node: Node) -> Value:
    return flatten_at(b, node.input(0), node.integer("axis"))


@operator("Squeeze")
def squeeze(b: Builder, node: Node) -> Value:
    x = node.input(0)
    axes = axes_of(b, node, 1, x.rank)
    if not axes:
        return b.reshape(x, [size for size in x.shape if not node.decide(dims.if_equal(size, 1))])
    if (known := static(axes)) is not None:
        return b.squeeze(x, *known)
    for axis in axes:
        b.require(pick(axis, x.shape), Relation.EQUAL, 1, "cannot squeeze an axis")
    return b.reshape(x, without_flagged(x.shape, axis_flags(b, axes, x.rank), len(axes)))


@operator("Unsqueeze")
def unsqueeze(b: Builder, node: Node) -> Value:
    x = node.input(0)
    axes = axes_of(b, node, 1, None, range(max(MAX_RANK - x.rank, 1) + 1)) or []
    rank = x.rank + len(axes)
    flags = axis_flags(b, normal_axes(b, axes, rank), rank)
    if (known := static(axes)) is not None:
        return b.unsqueeze(x, *known)
    old = [pick(axis - sum(flags[:axis]), x.shape) for axis in range(rank)]
    return b.reshape(x, [dims.maximum(f, (1 - f) * n) for f, n in zip(flags, old, strict=True)])


@operator("Transpose")
def transpose(b: Builder, node: Node) -> Value:
    x = node.input(0)
    return b.transpose(x, node.integers("perm", range(x.rank)[::-1]))


@operator("Expand")
def expand(b: Builder, node: Node) -> Value:
    x, shape = node.input(0), read_shape(b, node, node.input(1))
    common = b.common_shape(x.shape, shape)
    for asked, size in zip(shape[::-1], common[::-1], strict=False):
        b.require(asked, Relation.BROADCASTS, size, "shapes do not broadcast")
    return b.broadcast(x, common)


@operator("Tile")
def tile_one_axis(b: Builder, node: Node) -> Value:
    x, count, axis = node.inputs(3)
    times = read_one(b, b.cast(count, I64), 0, dims.MAX_SIZE)
    return _tile(b, x, replaced((1,) * x.rank, on_axis(b, node, b.cast(axis, I64), x.rank), times))


@operator("Tile", since=6)
def tile(b: Builder, node: Node) -> Value:
    x, repeats = node.inputs(2)
    return _tile(b, x, tuple(read_list(b, node, repeats, 0, dims.MAX_SIZE, [x.rank])))


def _tile(b: Builder, x: Value, repeats: Shape) -> Value:
    if len(repeats) != x.rank:
        raise invalid(f"{len(repeats)} repeats do not go with {x.type}")
    pairs = list(zip(repeats, x.shape, strict=True))
    apart = b.reshape(x, [n for _, size in pairs for n in (1, size)])
    spread = b.broadcast(apart, [n for pair in pairs for n in pair])
    return b.reshape(spread, [times * size for times, size in pairs])


@operator("Concat")
def concat(b: Builder, node: Node) -> Value:
    """Exporters start a growing tensor as an empty one of any shape, which is left out."""
    parts = node.inputs()
    filled = [x for x in parts if x.size != 0]
    axis = normal_axis(node.integer("axis", 1), (filled or parts)[0].rank)
    if filled:
        others = replaced(filled[0].shape, axis)
        parts = [x for x in parts if x.size != 0 or _may_join(x, axis, others)]
    return b.concat(parts, axis)


def _may_join(x: Value, axis: int, others: Shape) -> bool:
    if x.rank != len(others) + 1:
        return False
    return False not in map(dims.is_equal, replaced(x.shape, axis), others)


def _blocks(node: Node) -> tuple[Value, int, bool]:
    """The image, the side of a block, and whether depth runs by channel first."""
    x, side = node.input(0), node.integer("blocksize")
    if x.rank != 4 or side < 1:
        raise invalid(f"needs 4 axes and a positive blocksize, not {x.type} and {side}")
    return x, side, node.one_of("mode", "DCR", "CRD", default="DCR") == "CRD"


@operator("DepthToSpace")
def depth_to_space(b: Builder, node: Node) -> Value:
    x, side, channel_first = _blocks(node)
    n, depth, h, w = x.shape
    c = depth // side**2
    if channel_first:
        x = b.transpose(b.reshape(x, (n, c, side, side, h, w)), (0, 1, 4, 2, 5, 3))
    else:
        x = b.transpose(b.reshape(x, (n, side, side, c, h, w)), (0, 3, 4, 1, 5, 2))
    return b.reshape(x, (n, c, h * side, w * side))


@operator("SpaceToDepth")
def space_to_depth(b: Builder, node: Node) -> Value:
    x, side, channel_first = _blocks(node)
    n, c, h, w = *x.shape[:2], x.shape[2] // side, x.shape[3] // side
    x = b.reshape(x, (n, c, h, side, w, side))
    x = b.transpose(x, (0, 1, 3, 5, 2, 4) if channel_first else (0, 3, 5, 1, 2, 4))
    return b.reshape(x, (n, c * side**2, h, w))

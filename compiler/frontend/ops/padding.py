"""Pad."""

from collections.abc import Sequence

from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import axes_of, axis_flags, scalar
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir.builder import Builder, Operand
from compiler.ir.dims import MAX_SIZE, Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import I64, STRING


@operator("Pad")
def pad_by_attributes(b: Builder, node: Node) -> Value:
    pads = node.integers("paddings" if node.opset == 1 else "pads")
    if len(pads) != 2 * node.input(0).rank:
        raise invalid(f"{len(pads)} pads do not go with {node.input(0).type}")
    return _pad(b, node, pads[: len(pads) // 2], pads[len(pads) // 2 :], node.number("value"))


@operator("Pad", since=11)
def pad_by_inputs(b: Builder, node: Node) -> Value:
    x, given, fill = *node.inputs(2), node.optional(2)
    axes = axes_of(b, node, 3, x.rank)
    axes = list(range(x.rank)) if axes is None else axes
    axis_flags(b, axes, x.rank)
    b.require(given.size, Relation.EQUAL, 2 * len(axes), "needs two pads for each axis")
    pads = b.read(b.reshape(given, [2 * len(axes)]), -MAX_SIZE, MAX_SIZE)
    before, after = (
        [
            sum(dims.if_equal(a, i) * n for a, n in zip(axes, side, strict=True))
            for i in range(x.rank)
        ]
        for side in (pads[: len(axes)], pads[len(axes) :])
    )
    if fill is None or fill.size == 0:
        fill = b.constant("" if x.dtype == STRING else 0, x.dtype)
    return _pad(b, node, before, after, scalar(b, fill))


def _pad(
    b: Builder, node: Node, before: Sequence[Dim], after: Sequence[Dim], fill: Operand
) -> Value:
    x, mode = node.input(0), node.one_of("mode", "constant", "edge", "reflect", "wrap")
    if mode == "constant":
        return b.pad(x, before, after, fill)
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        # Negative pads crop first, and the copies come from what is left.
        size = x.shape[axis] + dims.minimum(first, 0) + dims.minimum(last, 0)
        b.require(0, Relation.AT_MOST, size, "padding crops more than there is")
        x = b.slice(x, axis, dims.maximum(-first, 0), size)
        first, last = dims.maximum(first, 0), dims.maximum(last, 0)
        if first + last != 0:
            empty = "an empty axis has nothing to pad with"
            b.require(dims.minimum(first + last, 1), Relation.AT_MOST, size, empty)
            x = b.take(x, _sources(b, mode, first, size, last), axis)
    return x


def _sources(b: Builder, mode: str, before: Dim, size: Dim, after: Dim) -> Value:
    """For each place on a padded axis, the element that it copies."""
    place = b.sub(b.iota(before + size + after), before)
    if mode == "edge":
        return b.minimum(b.maximum(place, 0), size - 1)
    if mode == "wrap":
        # The remainder may be negative, and an index then counts from the end.
        return b.apply(Op.REM, place, b.scalar(size, I64))
    period = dims.maximum(2 * size - 2, 1)
    phase = b.apply(Op.REM, b.apply(Op.ABS, place), period)
    return b.minimum(phase, b.sub(period, phase))

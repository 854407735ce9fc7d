"""Expands primitives that have no kernel of their own into ones that do.

These rewrites only move elements and count them, so they are exact and have no precondition.
"""

from collections.abc import Sequence

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Symbol
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import I32, I64
from compiler.passes.rewriting import PassContext, Rewriter, rewrite

_WIDEST_CONCAT = 32


def expand_primitives(graph: Graph, context: PassContext) -> Graph:
    if context.architecture is None:
        return graph
    return rewrite(graph, _nonzero, _suppression, _wide_concat)


def _nonzero(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    return _positions(b, inputs[0], op.count) if isinstance(op, p.NonZero) else None


def _positions(b: Rewriter, mask: Value, count: Symbol) -> Value:
    """Count, let the host read the total, and then fill a tensor of just that size."""
    ones, tile = b.cast(mask, I32), p.Compact.TILE
    if not dims.is_at_most(mask.size, tile):
        tiles = dims.ceil_div(mask.size, tile)
        ones = b.emit(p.Pad((0,), (tiles * tile - mask.size,)), ones, b.scalar(0, I32))
        ones = b.emit(p.Reshape((tiles, tile)), ones)
    counts = b.reduce(Op.ADD, ones, [-1])
    counts = b.reshape(counts, [counts.size])
    b.emit_all(p.Read((count,)), b.reduce(Op.ADD, counts, [0]))
    return b.emit(p.Compact(count), mask, counts)


def _suppression(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    if not isinstance(op, p.NonMaxSuppression):
        return None
    _, classes, length = inputs[1].shape
    limit = dims.minimum(op.per_class, length)
    kept = b.emit(p.Suppress(limit), *inputs)
    kept = b.reshape(kept, [kept.size])
    places = _positions(b, b.less(-1, kept), op.count)
    problems, zeros = b.div(places, limit), b.full(places.shape, 0, I64)
    columns = [
        zeros if inputs[1].shape[0] == 1 else b.div(problems, classes),
        zeros if classes == 1 else b.apply(Op.REM, problems, classes),
        b.cast(b.take(kept, places), I64),
    ]
    return b.concat([b.unsqueeze(column, 1) for column in columns], 1)


def _wide_concat(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Joins many parts in groups, because a kernel takes each part as an argument and tests each
    part for each element.
    """
    if not isinstance(op, p.Concat) or len(inputs) <= _WIDEST_CONCAT:
        return None
    while len(inputs) > 1:
        groups = range(0, len(inputs), _WIDEST_CONCAT)
        inputs = [b.concat(inputs[i : i + _WIDEST_CONCAT], op.axis) for i in groups]
    return inputs[0]

"""Spells what no one kernel does well in primitives that kernels do."""

from collections.abc import Sequence

from compiler.ir import primitives as p
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import I32, I64
from compiler.passes.rewriting import Goal, Rewriter, rewrite

_WIDEST_CONCAT = 32


def expand_primitives(graph: Graph, goal: Goal) -> Graph:
    return graph if goal.architecture is None else rewrite(graph, _nonzero, _wide_concat)


def _nonzero(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    if not isinstance(op, p.NonZero):
        return None
    (mask,) = inputs
    ones = b.cast(mask, I32)
    b.emit_all(p.Read((op.count,)), b.reduce(Op.ADD, ones, [0]))
    rank = b.sub(b.emit(p.Cumulative(Op.ADD), ones), 1)
    # The positions that are not wanted all go to one more place, which is then cut off.
    places = b.where(mask, rank, op.count)
    found = b.emit(p.Scatter(None), b.full([op.count + 1], 0, I64), places, b.iota(mask.size))
    return b.slice(found, 0, 0, op.count)


def _wide_concat(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """A kernel tests every part for every element, and takes every part as an argument."""
    if not isinstance(op, p.Concat) or len(inputs) <= _WIDEST_CONCAT:
        return None
    while len(inputs) > 1:
        groups = range(0, len(inputs), _WIDEST_CONCAT)
        inputs = [b.concat(inputs[i : i + _WIDEST_CONCAT], op.axis) for i in groups]
    return inputs[0]

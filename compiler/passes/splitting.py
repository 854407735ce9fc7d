"""Reduces a few long rows in two steps, because a GPU gives each row of a kernel one block."""

from collections.abc import Sequence

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.types import arithmetic_type, replaced
from compiler.passes.rewriting import Goal, Rewriter, rewrite

_FEW_ROWS = 128
_LONG_ROW = 1 << 15
_PIECES = 128
_LONG_AXIS = 1024
_TYPICAL_SIZE = 256
"""Stands for a symbol in a row's length. A wrong guess costs only time."""
_LANES = 8


def split_long_reductions(graph: Graph, goal: Goal) -> Graph:
    return rewrite(graph, _split) if goal.gpu else graph


def _split(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    if not isinstance(op, p.Reduce):
        return None
    (x,), rows = inputs, b.node.outputs[0].size
    length = dims.product(x.shape[axis] for axis in op.axes)
    # One symbol among the rows is taken for a batch of 1.
    few = len(dims.symbols_of(rows)) <= 1 and _guess(rows, 1) <= _FEW_ROWS
    long = (dims.bounds(length)[1] if rows == 1 else _guess(length, _TYPICAL_SIZE)) >= _LONG_ROW
    # Partial results of a narrower type would be rounded.
    if not (few and long) or x.dtype != arithmetic_type(x.dtype):
        return None
    axis = max(op.axes, key=lambda each: _guess(x.shape[each], _TYPICAL_SIZE))
    others = [each for each in op.axes if each != axis]
    size = x.shape[axis]
    if _guess(size, _TYPICAL_SIZE) <= _LONG_AXIS and _guess(length, _TYPICAL_SIZE) >= _LONG_ROW:
        return b.reduce(op.op, b.reduce(op.op, x, others), [axis])
    piece, none = dims.ceil_div(size, _PIECES * _LANES) * _LANES, (0,) * x.rank
    if _PIECES * piece != size:
        padding = p.Pad(none, replaced(none, axis, _PIECES * piece - size))
        x = b.emit(padding, x, b.scalar(p.identity(op.op, x.dtype), x.dtype))
    x = b.emit(p.Reshape(replaced(x.shape, axis, _PIECES, piece)), x)
    partial = b.reduce(op.op, x, [each + (each >= axis) for each in op.axes])
    return b.reduce(op.op, b.squeeze(partial, axis + 1), [axis])


def _guess(dim: Dim, size: int) -> int:
    sizes = dims.Bindings()
    for symbol in dims.symbols_of(dim):
        sizes.bind(symbol, size)
    return sizes(dim)

"""Reductions that are quicker in several steps.

A GPU gives each row of a kernel one block, so a few long rows are cut into pieces. A CPU takes the
maximum of a wide window, or of a tensor with repeated parts, along one axis at a time.
"""

import math
from collections.abc import Sequence
from typing import TypeVar

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.graph import Graph, Node, Primitive, Value
from compiler.ir.types import arithmetic_type, replaced, static
from compiler.passes.ranges import guess_size
from compiler.passes.rewriting import PassContext, Rewriter, rewrite

_Number = TypeVar("_Number", bound=Dim)

_FEW_ROWS = 128
_LONG_ROW = 1 << 15
_PIECES = 128
_LONG_AXIS = 1024
_LANES = 8
_WIDE_WINDOW = 3
"""How many times fewer elements a window must read to be taken apart."""


def split_long_reductions(graph: Graph, context: PassContext) -> Graph:
    if context.architecture is None:
        return graph
    return (
        rewrite(graph, _split) if context.gpu else rewrite(graph, _axis_by_axis, _last_axis_first)
    )


def _last_axis_first(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Takes the range of a tensor with repeated parts, such as shared heads, in two steps.

    One loop over all of its axes would divide to find each element. It is exact.
    """
    if not isinstance(op, p.Reduce) or op.op not in (p.Op.MIN, p.Op.MAX):
        return None
    (x,) = inputs
    axes = [axis for axis in op.axes if x.shape[axis] != 1]
    if len(axes) < 2 or not _has_repeated_parts(x):
        return None
    return b.reduce(op.op, b.reduce(op.op, x, axes[-1:]), axes[:-1])


def _has_repeated_parts(x: Value) -> bool:
    while isinstance(x.op, p.Elementwise | p.Cast | p.Reshape | p.Transpose):
        x = next((each for each in x.inputs if each.shape == x.shape), x.inputs[0])
    # A broadcast that only settles whether two open sizes are equal adds no elements in practice.
    return isinstance(x.op, p.Broadcast) and any(
        old == 1 and new != 1 for old, new in zip(x.inputs[0].shape, x.shape, strict=True)
    )


def _axis_by_axis(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Takes the maximum of a wide window along one axis after another. It is exact."""
    if not isinstance(op, p.WindowReduce) or op.op is not p.Op.MAX:
        return None
    window, (x,) = op.window, inputs
    size = static(window.size)
    if size is None or math.prod(size) < _WIDE_WINDOW * sum(size) or max(window.strides) > 2:
        return None
    for axis in range(len(size)):
        x = b.emit(p.WindowReduce(op.op, _along(window, axis)), x)
    return b.match(x, b.node.outputs[0].shape)


def _along(window: p.Window, axis: int) -> p.Window:
    def alone(values: Sequence[_Number], other: _Number) -> tuple[_Number, ...]:
        return tuple(n if i == axis else other for i, n in enumerate(values))

    steps = alone(window.strides, 1), alone(window.dilations, 1)
    return p.Window(alone(window.size, 1), *steps, alone(window.before, 0), alone(window.after, 0))


def has_few_long_rows(reduction: Node) -> bool:
    """Whether a block for each row would leave most of a GPU idle."""
    assert isinstance(reduction.op, p.Reduce)
    (x,), rows = reduction.inputs, reduction.outputs[0].size
    length = dims.product(x.shape[axis] for axis in reduction.op.axes)
    # One symbol among the rows is taken for a batch of 1.
    few = len(dims.symbols_of(rows)) <= 1 and guess_size(rows, 1) <= _FEW_ROWS
    return few and (dims.bounds(length)[1] if rows == 1 else guess_size(length)) >= _LONG_ROW


def _split(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Reduces a few long rows in two steps, so that many blocks share each row.

    Precondition: the partial results have the arithmetic type, and so are not rounded. Only the
    order of the terms changes, and the padding is the operation's identity.
    """
    if not isinstance(op, p.Reduce):
        return None
    (x,) = inputs
    length = dims.product(x.shape[axis] for axis in op.axes)
    if not has_few_long_rows(b.node) or x.dtype != arithmetic_type(x.dtype):
        return None
    axis = max(op.axes, key=lambda each: guess_size(x.shape[each]))
    others = [each for each in op.axes if each != axis]
    size = x.shape[axis]
    if guess_size(size) <= _LONG_AXIS and guess_size(length) >= _LONG_ROW:
        return b.reduce(op.op, b.reduce(op.op, x, others), [axis])
    piece, none = dims.ceil_div(size, _PIECES * _LANES) * _LANES, (0,) * x.rank
    if _PIECES * piece != size:
        padding = p.Pad(none, replaced(none, axis, _PIECES * piece - size))
        x = b.emit(padding, x, b.scalar(p.identity(op.op, x.dtype), x.dtype))
    x = b.emit(p.Reshape(replaced(x.shape, axis, _PIECES, piece)), x)
    partial = b.reduce(op.op, x, [each + (each >= axis) for each in op.axes])
    return b.reduce(op.op, b.squeeze(partial, axis + 1), [axis])

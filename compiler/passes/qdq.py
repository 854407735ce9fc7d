"""Multiplies the integers of a QDQ model, in place of the floats that they stand for."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.folding import is_held_narrow
from compiler.ir.gemm import k_of
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import F16, F32, I32
from compiler.passes.ranges import largest_integer
from compiler.passes.rewriting import PassContext, Rewriter, is_op, rewrite

_MOST_STEPS = 255
_LARGEST_SUM = 2**31 - 1


@dataclass(frozen=True)
class _Quantised:
    """`steps * scale`. The scale has one element, or the rank of the steps."""

    steps: Value
    scale: Value


def multiply_quantised_integers(graph: Graph, context: PassContext) -> Graph:
    """Precondition: each scale is the same for all the terms of a sum, and no int32 sum can wrap.

    The scales are then applied to the sums in fp32, before anything is rounded to 16 bits.
    """

    def rule(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
        if not isinstance(op, p.Conv | p.MatMul) or not (w := _quantised(b, inputs[1])):
            return None
        if not (scales := _for_each_result(b, op, w)):
            return None
        x = _quantised(b, inputs[0])
        fits = dims.is_at_most(k_of(op, w.steps) * _MOST_STEPS**2, _LARGEST_SUM)
        if x and x.scale.size == 1 and fits:
            sums = b.cast(b.emit(dataclasses.replace(op, operand_type=None), x.steps, w.steps), F32)
            return b.mul(sums, b.mul(b.reshape(x.scale, ()), scales))
        if not is_held_narrow(w.steps):
            return None
        # Scaling large weights would copy them, so the result is scaled instead. fp16 holds their
        # integers exactly, and a CPU converts its weights without rounding the other operand.
        if context.architecture is not None and not context.gpu and op.operand_type is None:
            op = dataclasses.replace(op, operand_type=F16)
        return b.mul(b.emit(op, inputs[0], b.cast(w.steps, F32)), scales)

    return rewrite(graph, rule)


def _for_each_result(b: Rewriter, op: Primitive, w: _Quantised) -> Value | None:
    """The scale of the weights, along the product's axes. None if it varies within a sum."""
    rank = b.node.outputs[0].rank
    weights_axis, axis = (0, 1) if isinstance(op, p.Conv) else (w.steps.rank - 1, rank - 1)
    if any(n != 1 for i, n in enumerate(w.scale.shape) if i != weights_axis):
        return None
    return b.reshape(w.scale, [w.scale.size if i == axis else 1 for i in range(rank)])


def _quantised(b: Rewriter, x: Value) -> _Quantised | None:
    """What DequantizeLinear made `x` from, through any views."""
    views = []
    while isinstance(x.op, p.VIEWS):
        views.append(x.op)
        (x,) = x.inputs
    if not is_op(x.op, Op.MUL) or x.inputs[0].op != p.Cast(F32):
        return None
    (steps,), scale = x.inputs[0].inputs, x.inputs[1]
    if steps.dtype != I32 or steps.shape != x.shape or largest_integer(steps) > _MOST_STEPS:
        return None
    for view in reversed(views):
        if scale.size != 1 and not isinstance(view, p.Transpose):
            return None
        steps, scale = b.emit(view, steps), scale if scale.size == 1 else b.emit(view, scale)
    return _Quantised(steps, scale)

"""Folds a quantiser's division into the constants before it.

A requantisation is then one multiply-add. A division takes about ten instructions on a GPU, which
is more than all the rest of an int8 GEMM's epilogue.
"""

from collections.abc import Sequence

import numpy as np

from compiler.ir import primitives as p
from compiler.ir.folding import is_held_narrow, scalar_of
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import F32, Array
from compiler.passes.rewriting import (
    PassContext,
    Rewriter,
    downstream_of,
    is_op,
    rewrite,
    with_constant,
)

_LEAST_SCALE = 2.0**-40
_DEEPEST = 4
_QUANTISERS = ("QuantizeLinear", "QLinear")


def fold_quantiser_scales(graph: Graph, context: PassContext) -> Graph:
    """Precondition: what is quantised follows a contraction, and the scale is of moderate size.

    Engines differ in the last bit of such a value, by how they sum and scale it, so no model relies
    on which way a near tie goes. A quantiser of the model's inputs keeps its exact division.
    """
    if not context.gpu or not any(is_op(node.op, Op.ROUND) for node in graph.walk()):
        return graph
    activations = downstream_of(graph, lambda op: isinstance(op, p.Contraction))

    def rule(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
        if not is_op(op, Op.ROUND) or not is_op(inputs[0].op, Op.DIV) or inputs[0].dtype != F32:
            return None
        if not (b.origin and b.origin.operator.startswith(_QUANTISERS)):
            return None
        x, scale = inputs[0].inputs
        is_moderate = is_moderate_scale(scalar_of(scale) or 0) and scale.size == 1
        if not is_moderate or b.node.inputs[0] not in activations:
            return None
        return b.emit(op, _divided(b, x, scale, _DEEPEST) or b.mul(x, b.div(1, scale)))

    return rewrite(graph, rule)


def is_moderate_scale(number: float) -> bool:
    """Whether it is positive, and it and its reciprocal are far from the ends of fp32's range."""
    return _LEAST_SCALE < number < 1 / _LEAST_SCALE


def _may_overflow(constant: Array) -> bool:
    """A mask is often multiplied by the least fp32 number. Divided by a scale, that would be
    infinite, and its product with zero would be NaN."""
    return bool((np.isfinite(constant) & (np.abs(constant) > 1 / _LEAST_SCALE)).any())


def _divided(b: Rewriter, x: Value, scale: Value, depth: int) -> Value | None:
    """`x / scale`, if that takes no more operations than `x` does."""
    if isinstance(x.op, p.Constant):
        return None if is_held_narrow(x) or _may_overflow(x.op.array) else b.div(x, scale)
    if not depth or x.op is None or not b.used_once(x):
        return None
    if is_op(x.op, Op.MUL) and (pair := with_constant(x.inputs)):
        factor = _divided(b, pair[1], scale, 0)
        return factor and b.mul(pair[0], factor)
    if is_op(x.op, Op.ADD, Op.SUB, Op.MIN, Op.MAX):
        parts = [part for each in x.inputs if (part := _divided(b, each, scale, depth - 1))]
        return b.emit(x.op, *parts) if len(parts) == len(x.inputs) else None
    return None

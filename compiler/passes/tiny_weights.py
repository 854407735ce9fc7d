"""Scales up weights that are too small for fp16, so that their GEMM can use matrix instructions.

Gates are often initialised near zero. Their GEMM would stay in fp32, which is ten times slower.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from compiler.ir import primitives as p
from compiler.ir.folding import array_of
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import F16, F32
from compiler.passes.range_analysis.constants import sampled_magnitude
from compiler.passes.rewriting import PassContext, Rewriter, is_op, rewrite, with_constant

_SMALLEST_SCALED = 2**-60


def scale_up_tiny_weights(graph: Graph, context: PassContext) -> Graph:
    """The weights are multiplied by a power of two, and the fp32 sums by its reciprocal.

    Precondition: the other operand comes from a norm. Anywhere else, tiny weights are a sign that
    it is large to match, which the range analysis must still see.
    """
    if not context.gpu or context.precision.dtype != F16:
        return graph
    return rewrite(graph, partial(_scaled, smallest=context.precision.smallest))


def _scaled(b: Rewriter, op: Primitive, inputs: Sequence[Value], smallest: float) -> Value | None:
    if op != p.MatMul() or inputs[1].dtype != F32 or (weights := array_of(inputs[1])) is None:
        return None
    if sampled_magnitude(weights) >= smallest or not _is_normalised(inputs[0]):
        return None
    if not _SMALLEST_SCALED < (largest := float(np.abs(weights).max(initial=0))) < smallest:
        return None
    # The largest weight becomes about 1/16, which is ordinary for a layer.
    scale = 2.0 ** -(math.frexp(largest)[1] + 4)
    return b.mul(b.emit(op, inputs[0], b.mul(inputs[1], scale)), 1 / scale)


def _is_normalised(x: Value) -> bool:
    """Whether it was divided by a square root, and then only moved, scaled and shifted."""
    while True:
        if isinstance(x.op, p.VIEWS):
            x = x.inputs[0]
        elif is_op(x.op, Op.ADD, Op.MUL) and (pair := with_constant(x.inputs)):
            x = pair[0]
        else:
            break
    quotients = x.inputs if is_op(x.op, Op.MUL) else [x]
    return any(is_op(q.op, Op.DIV) and is_op(q.inputs[1].op, Op.SQRT) for q in quotients)

"""Carries a model's own 16-bit floats in fp32, where the program is not to be fp16 anyway.

Each result is still given in the model's type, as a cast. Whatever reads it looks behind that cast,
which so remains only where a value leaves the graph or the model asks for the rounding by name.
"""

import dataclasses
from collections.abc import Sequence

from compiler.ir import primitives as p
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.types import F16, F32
from compiler.passes.rewriting import PassContext, Rewriter, rewrite

_ARITHMETIC = (p.Elementwise, p.Reduce, p.WindowReduce, p.Cumulative, p.MatMul, p.Conv)
_MOVES = (*p.VIEWS, p.Pad, p.Concat, p.Take)
_ROUNDING_OPERATORS = ("Cast", "CastLike")


def widen_short_floats(graph: Graph, context: PassContext) -> Graph:
    short = context.precision.widened
    behind: dict[Value, Value] = {}
    """For a value of the old graph, the fp32 one that is rounded to give it."""

    def rule(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
        dtype, carried = b.node.outputs[0].dtype, list(map(behind.get, b.node.inputs, inputs))
        is_carried = carried != list(inputs)
        if isinstance(op, p.Cast):
            (result,) = carried
            is_asked_for = b.origin is not None and b.origin.operator in _ROUNDING_OPERATORS
            if is_asked_for or dtype not in short or result.dtype != F32:
                return b.cast(result, dtype) if is_carried else None
        elif not any(x.dtype in short for x in inputs) or not _gains(op, inputs, is_carried):
            return None
        else:
            wide = [b.cast(x, F32) if x.dtype in short else x for x in carried]
            if (
                context.architecture
                and isinstance(op, p.Contraction)
                and _is_fp16_weight(carried[1])
            ):
                op = dataclasses.replace(op, operand_type=F16)
            result = b.emit(op, *wide)
        if dtype in short:
            behind[b.node.outputs[0]] = result
        return b.cast(result, dtype)

    return rewrite(graph, rule)


def _gains(op: Primitive, inputs: Sequence[Value], is_carried: bool) -> bool:
    """Moves round nothing, and a product of fp16 operands adds in fp32 as it is."""
    is_exact = isinstance(op, _MOVES) or (isinstance(op, p.Contraction) and inputs[0].dtype == F16)
    return is_carried if is_exact else isinstance(op, _ARITHMETIC)


def _is_fp16_weight(w: Value) -> bool:
    """In fp32 it would take twice the memory, and gain no digit."""
    return isinstance(w.op, p.Constant) and w.dtype == F16

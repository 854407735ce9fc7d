"""Computes a model's own 16-bit floats in fp32, wherever the precision or their range calls for it.

Such a value is *carried*: beside the result in the model's type, which is now a cast, the pass
remembers the fp32 value under that cast. Arithmetic reads the fp32 one. The cast stays alive only
where the value leaves the graph, enters a 16-bit contraction, or is rounded by the model's Cast.
"""

import dataclasses
from collections.abc import Sequence

from compiler.ir import primitives as p
from compiler.ir.folding import scalar_of
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.precision import FP16
from compiler.ir.primitives import Op
from compiler.ir.types import F16, F32, SHORT_FLOATS
from compiler.passes.range_analysis import RangeAnalysis
from compiler.passes.rewriting import PassContext, Rewriter, is_op, rewrite

_ARITHMETIC = (p.Elementwise, p.Reduce, p.WindowReduce, p.Cumulative)
_MOVES = (*p.VIEWS, p.Pad, p.Concat, p.Take)


def widen_short_floats(graph: Graph, context: PassContext) -> Graph:
    """Carries every value of a type that the precision widens, and of the precision's own type
    those that the range analysis says need fp32.

    No precondition: it only removes roundings, and never one that the model asks for with a Cast. A
    result that would have overflowed in the model's type may therefore be finite.
    """
    if not any(value.dtype in SHORT_FLOATS for node in graph.walk() for value in node.inputs):
        return graph
    return rewrite(graph, _Widener(graph, context).rule)


class _Widener:
    def __init__(self, graph: Graph, context: PassContext) -> None:
        self._context = context
        # At fp32 the question is whether a GPU may round what it multiplies by fp16 weights.
        precision = context.precision if context.precision.is_reduced else FP16
        self._analysis = RangeAnalysis(graph, precision)
        self._carried: dict[Value, Value] = {}
        """For a value of the old graph, the fp32 value of the new graph that rounds to it."""

    def rule(self, b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
        (old,) = b.node.outputs
        operands = list(map(self._carried.get, b.node.inputs, inputs))
        has_carried = operands != list(inputs)
        if isinstance(op, p.Cast):
            (result,) = operands
            is_requested = b.origin is not None and b.origin.is_cast
            if is_requested or old.dtype not in SHORT_FLOATS or result.dtype != F32:
                return b.cast(result, old.dtype) if has_carried else None
        elif not any(x.dtype in SHORT_FLOATS for x in inputs):
            return None
        elif isinstance(op, _MOVES):
            # A move rounds nothing, so it is made in both types. The unused one is dead code.
            if has_carried:
                self._carried[old] = b.emit(op, *_in_fp32(b, operands))
            return None
        elif isinstance(op, p.Conv | p.MatMul):
            if (product := self._contraction(b, op, inputs, operands)) is None:
                return None
            result = product
        elif isinstance(op, _ARITHMETIC) and (has_carried or self._is_to_carry(b, old)):
            result = b.emit(op, *_in_fp32(b, operands))
        else:
            return None
        if self._is_to_carry(b, old):
            self._carried[old] = result
        return b.cast(result, old.dtype)

    def _is_to_carry(self, b: Rewriter, value: Value) -> bool:
        if value.dtype not in SHORT_FLOATS or value.dtype in self._context.precision.widened:
            return value.dtype in SHORT_FLOATS
        return self._analysis.needs_fp32(value) or _is_unscaled_product(b, value)

    def _contraction(
        self, b: Rewriter, op: p.Contraction, inputs: Sequence[Value], operands: list[Value]
    ) -> Value | None:
        """The fp32 result, or None where the contraction stays as it is."""
        analysis, dtype = self._analysis, inputs[0].dtype
        ranges = [analysis.ranges[x] for x in b.node.inputs]
        is_exact, has_carried = analysis.needs_exact_operands(b.node), operands != list(inputs)
        if dtype not in self._context.precision.widened:
            # The model itself multiplies in 16 bits, so a square is reason enough only where the
            # result grows as fast, as a variance and the terms of linear attention do.
            fits = all(x.fits(analysis.precision) for x in ranges)
            stays_wide = not fits and analysis.ranges[b.node.outputs[0]].is_wide
            overflows = any(x.estimate > 2 * analysis.precision.largest for x in ranges)
            if has_carried and (overflows or stays_wide or is_exact):
                return b.emit(dataclasses.replace(op, operand_type=F32), *_in_fp32(b, operands))
        elif has_carried or dtype != F16:
            # In fp32, fp16 weights would take twice the memory and gain no digit.
            has_fp16_weights = isinstance(operands[1].op, p.Constant) and dtype == F16
            may_round = analysis.precision is FP16 and ranges[0].fits(FP16) and not is_exact
            if self._context.architecture and has_fp16_weights and may_round:
                op = dataclasses.replace(op, operand_type=F16)
            return b.emit(op, *_in_fp32(b, operands))
        if self._is_to_carry(b, b.node.outputs[0]):
            return b.emit(dataclasses.replace(op, accumulator_type=F32), *inputs)
        return None


def _in_fp32(b: Rewriter, values: Sequence[Value]) -> list[Value]:
    return [b.cast(x, F32) if x.dtype in SHORT_FLOATS else x for x in values]


def _is_unscaled_product(b: Rewriter, value: Value) -> bool:
    """Whether it is a contraction's result that is only scaled. It may not fit until it is."""
    user, *others = b.old_users.get(value, [None])
    if not isinstance(value.op, p.Contraction) or user is None or others:
        return False
    return is_op(user.op, Op.MUL) and any(scalar_of(x) is not None for x in user.inputs)

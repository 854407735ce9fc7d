"""Replaces softmax(Q K) V by the Attention primitive, which GPUs compute in one kernel.

`matching` finds the pattern, `masks` works out which keys each query can skip, and `operands`
finds the cheapest way to read Q, K and V. `quantised` sees through the quantisers of a QDQ model.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import cache

from compiler.hardware.architectures import CHUNK_BYTES, Architecture, MmaKind
from compiler.ir import primitives as p
from compiler.ir.folding import scalar_of
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import F16, F32, I32, DType
from compiler.passes.alignment import pad_axis
from compiler.passes.attention.masks import Masking, analyse_masks
from compiler.passes.attention.matching import Match, Step, match_attention, mismatch
from compiler.passes.attention.operands import HeadGroups, as_fp16, without_scale
from compiler.passes.attention.quantised import quantised_together
from compiler.passes.rewriting import PassContext, Rewriter, rewrite

_CHUNK = CHUNK_BYTES // F16.itemsize

_LARGEST_HEAD = 256
_LARGEST_HEAD_WITHOUT_MATRIX_CORES = 128
"""Multiply-adds need more registers for each result, and beyond this two GEMMs are quicker."""

_SAFE_SCALES = (2.0**-60, 2.0**60)
"""A product of fp16 numbers times such a factor stays well inside the range of fp32."""


def recognise_attention(graph: Graph, context: PassContext) -> Graph:
    """Fuses each attention whose head sizes are known and at most 256.

    The model's arithmetic on the scores is kept operation by operation, in fp32. So a Where stays
    a selection, and scores may be larger than fp16 can hold. A constant factor moves from Q or K
    to the scores only if what it multiplies is fp16 already, so it cannot have guarded a range.

    Precondition: a mask that lowers a key's logit by 10,000 or more is meant to hide that key. Such
    keys may be skipped, which gives the same result unless the scores themselves differ by about as
    much. A NaN or an infinity among skipped keys and values does not reach the result.
    """
    architecture = context.architecture
    if architecture is None or not architecture.is_gpu:
        return graph
    # A model's layers usually share their masks.
    analyse = cache(analyse_masks)

    def rule(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
        # A product of integers is replaced where its sums become floats.
        if op == p.Cast(F32) and isinstance(inputs[0].op, p.MatMul) and inputs[0].dtype == I32:
            op, inputs = inputs[0].op, inputs[0].inputs
        elif inputs[0].dtype == I32:
            return None
        match = match_attention(b, op, inputs)
        obstacle = _obstacle(match, context, architecture) if match else mismatch(op, inputs)
        if obstacle:
            context.missed.add(b.origin, "attention is not fused", obstacle)
        if obstacle or match is None:
            return None
        (old,) = b.node.outputs
        result = _fuse(b, match, context, analyse)
        result = b.move_axis(result, -1, -2) if match.is_transposed else result
        return b.cast(b.reshape(result, old.shape), old.dtype)

    return rewrite(graph, rule)


def _operand_type(match: Match, context: PassContext) -> DType | None:
    """None leaves it to `choose_precision`."""
    if match.has_whole_operands:
        return context.precision.dtype if context.precision.is_reduced else F16
    return F32 if match.needs_fp32 else None


def _obstacle(match: Match, context: PassContext, architecture: Architecture) -> str | None:
    """Why the attention is better left as two GEMMs, if it is."""
    dtype = _operand_type(match, context) or context.precision.dtype
    has_matrix_cores = architecture.mma_for(dtype.name)[0].kind is not MmaKind.SIMT
    if dtype == F32 and has_matrix_cores:
        return "this card's fp32 matrix instructions make two GEMMs quicker"
    largest = _LARGEST_HEAD if has_matrix_cores else _LARGEST_HEAD_WITHOUT_MATRIX_CORES
    for size in match.head_sizes:
        if not isinstance(size, int):
            return "its head size is open"
        if not 0 < size <= largest:
            return f"its head size of {size} is not between 1 and {largest}"
    return None


def _fuse(
    b: Rewriter, match: Match, context: PassContext, analyse: Callable[..., Masking]
) -> Value:
    """The result, in the shape of the match."""
    operand_type, (q, k, v) = _operand_type(match, context), (match.q, match.k, match.v)
    if match.has_whole_operands and operand_type is not None:
        q, k, v = quantised_together(b, (q, k, v), operand_type)
    (q, q_scale), (k, k_scale) = without_scale(b, q), without_scale(b, k)
    scale, later = _take_factors(q_scale * k_scale, list(match.steps))
    masking = analyse(b, match.scores_shape, (Step.scaling(b, scale), *later))
    # The kernel applies a last factor with the multiplication that its exponential needs anyway.
    scale, earlier = _take_factors(1, masking.steps[::-1])
    steps = earlier[::-1]

    narrow = [as_fp16(b, x) for x in (q, k, v)]
    is_fp16 = all(narrow) and context.precision.dtype == F16 and not match.needs_fp32
    q, k, v = filter(None, narrow) if is_fp16 else (b.cast(x, F32) for x in (q, k, v))
    op = p.Attention(
        scale=scale,
        steps=tuple(step.kind for step in steps),
        has_key_ranges=bool(masking.key_ranges),
        optional_step=masking.optional_step,
        zero_if_masked=match.zero_if_masked,
        operand_type=operand_type,
        weight_steps=match.weight_steps,
    )
    if is_fp16 and b.node.outputs[0].dtype != F16:
        op = dataclasses.replace(op, accumulator_type=F32)

    groups = HeadGroups.of(k, v)
    operands = [*masking.key_ranges, *(as_fp16(b, x) or x for step in steps for x in step.others)]
    fused = b.emit(
        op,
        pad_axis(b, groups.join_queries(b, q, q.shape[-2]), -1, _CHUNK),
        pad_axis(b, groups.shared(b, k), -2, _CHUNK),
        pad_axis(b, groups.shared(b, v), -1, _CHUNK),
        *(groups.join_queries(b, x, q.shape[-2]) for x in operands),
    )
    result = groups.split_queries(b, b.slice(fused, -1, 0, v.shape[-1]), q.shape[-2])
    return b.mul(result, match.result_factor)


def _take_factors(scale: float, steps: list[Step]) -> tuple[float, list[Step]]:
    """`scale` times the positive constant factors that `steps` begin with, and the other steps."""
    smallest, largest = _SAFE_SCALES
    while steps and (factor := _constant_factor(steps[0])) and smallest < scale * factor < largest:
        scale, steps = scale * factor, steps[1:]
    return scale, steps


def _constant_factor(step: Step) -> float | None:
    number = scalar_of(step.others[0]) if step.others else None
    if not number or not math.isfinite(number):
        return None
    if step.kind.op is Op.MUL:
        return number
    return 1 / number if step.kind.op is Op.DIV and step.kind.position == 0 else None

"""Recognises softmax(Q K) V, however its scale and its mask are spelled, for the fused kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.hardware.architectures import CHUNK_BYTES
from compiler.hardware.attention import attention_tile
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.folding import scalar_of
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import F16, F32, I32
from compiler.passes.alignment import pad_axis
from compiler.passes.ranges import are_whole_in_fp16
from compiler.passes.rewriting import PassContext, Rewriter, is_op, rewrite

_CHUNK = CHUNK_BYTES // F16.itemsize
_DEEPEST = 12
"""Nodes between the first product and the softmax."""


def recognise_attention(graph: Graph, context: PassContext) -> Graph:
    def rule(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
        if not isinstance(op, p.MatMul) or inputs[0].dtype not in (F32, F16):
            return None
        weights, v = inputs
        guarded = _before_rounding(weights)
        probabilities = _without_nan_guard(guarded)
        logits = _softmax_input(_before_rounding(probabilities))
        scores = _affine(b, logits, _DEEPEST) if logits else None
        if scores is None or context.architecture is None:
            return None
        q, k = scores.product.inputs
        if scores.product.shape[-2:] != weights.shape[-2:] or q.dtype != v.dtype:
            return None
        if q.rank != k.rank or v.rank != weights.rank:
            return None
        depth, width = (dims.ceil_div(x.shape[-1], _CHUNK) * _CHUNK for x in (q, v))
        if not attention_tile(context.architecture, depth, width):
            return None
        batch = weights.shape[:-2]
        q, k = (b.reshape(x, (*batch, *x.shape[-2:])) for x in (q, k))
        fused = p.Attention(zero_if_masked=probabilities is not guarded, operand_type=F16)
        padded = (pad_axis(b, x, axis, _CHUNK) for x, axis in [(q, -1), (k, -2), (v, -1)])
        return b.slice(b.emit(fused, *padded, scores.scale, scores.shift), -1, 0, v.shape[-1])

    architecture = context.architecture
    has_kernel = context.precision.dtype == F16 and architecture and architecture.matrix_cores
    return rewrite(graph, rule) if has_kernel else graph


def _before_rounding(x: Value) -> Value:
    """An fp16 model's softmax is in fp32."""
    return x.inputs[0] if x.op == p.Cast(F16) and x.inputs[0].dtype == F32 else x


def _before_widening(x: Value) -> Value:
    return x.inputs[0] if x.op == p.Cast(F32) and x.inputs[0].dtype == F16 else x


def _in_floats(b: Rewriter, x: Value) -> Value:
    """A QDQ model's scores are a product of integers, which the kernel can take as they are."""
    sums = x.inputs[0] if x.op == p.Cast(F32) else x
    if isinstance(sums.op, p.MatMul) and sums.dtype == I32 and are_whole_in_fp16(*sums.inputs):
        return b.emit(sums.op, *(b.cast(each, F32) for each in sums.inputs))
    return x


def _without_nan_guard(x: Value) -> Value:
    """PyTorch exports `where(isnan(p), 0, p)`, for rows in which every key is masked."""
    if is_op(x.op, Op.SELECT):
        test, zero, kept = x.inputs
        if scalar_of(zero) == 0 and is_op(test.op, Op.NOT):
            (same,) = test.inputs
            if is_op(same.op, Op.EQ) and {*map(_before_widening, same.inputs)} == {kept}:
                return kept
    return x


def _softmax_input(x: Value) -> Value | None:
    def against_own_row(value: Value, op: Op, reduction: Op) -> Value | None:
        if not is_op(value.op, op):
            return None
        row, summary = value.inputs
        fits = summary.op == p.Reduce(reduction, (x.rank - 1,)) and summary.inputs == (row,)
        return row if fits else None

    powers = against_own_row(x, Op.DIV, Op.ADD)
    if powers is None or not is_op(powers.op, Op.EXP):
        return None
    return against_own_row(powers.inputs[0], Op.SUB, Op.MAX)


@dataclass(frozen=True)
class _Scores:
    """`product * scale + shift`. The last two are scalars, or have the scores' rank."""

    product: Value
    scale: Value
    shift: Value


def _affine(b: Rewriter, x: Value, depth: int) -> _Scores | None:
    x = _in_floats(b, x)
    if isinstance(x.op, p.MatMul):
        return _Scores(x, b.scalar(1, x.dtype), b.scalar(0, x.dtype))
    if (narrow := _before_widening(x)) is not x:
        inner = _affine(b, narrow, depth)
        return inner and _Scores(inner.product, b.cast(inner.scale, F32), b.cast(inner.shift, F32))
    keeps_matrices = isinstance(x.op, p.Reshape) and x.inputs[0].shape[-2:] == x.shape[-2:]
    if not depth or not (keeps_matrices or is_op(x.op, Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.SELECT)):
        return None
    for at, source in enumerate(x.inputs):
        whole = keeps_matrices or source.shape == x.shape
        if whole and source.dtype == x.dtype and (inner := _affine(b, source, depth - 1)):
            parts = _through(b, x, at, inner)
            return _Scores(inner.product, *parts) if parts else None
    return None


def _through(b: Rewriter, x: Value, at: int, inner: _Scores) -> tuple[Value, Value] | None:
    """The scale and the shift of `x`, whose operand `at` is `inner`."""
    scale, shift, others = inner.scale, inner.shift, [*x.inputs[:at], *x.inputs[at + 1 :]]
    if not isinstance(x.op, p.Elementwise):
        return _reshaped(b, scale, x), _reshaped(b, shift, x)
    match x.op.op, at:
        case (Op.ADD, _) | (Op.SUB, 0):
            return scale, b.apply(x.op.op, shift, others[0])
        case (Op.MUL, _) | (Op.DIV, 0):
            moved = shift if scalar_of(shift) == 0 else b.apply(x.op.op, shift, others[0])
            return b.apply(x.op.op, scale, others[0]), moved
        case Op.SELECT, 1:
            return b.where(others[0], scale, 0), b.where(others[0], shift, others[1])
        case Op.SELECT, 2:
            return b.where(others[0], 0, scale), b.where(others[0], others[1], shift)
    return None


def _reshaped(b: Rewriter, part: Value, like: Value) -> Value:
    if part.size == 1:
        return b.reshape(part, ())
    return b.reshape(b.broadcast(part, like.inputs[0].shape), like.shape)

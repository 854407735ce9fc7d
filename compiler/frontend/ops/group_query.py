"""GroupQueryAttention, which onnxruntime-genai's model builder writes."""

import math

from compiler.frontend.contrib import contrib
from compiler.frontend.idioms import of_rank, of_shape, saturated, split
from compiler.frontend.kv_cache import Step, grow, slide
from compiler.frontend.node import Node, invalid, unsupported
from compiler.frontend.operands import read_one, widen
from compiler.frontend.ops.attention import (
    join_heads,
    rotate,
    scaled_scores,
    soft_capped,
    split_heads,
    weighted_values,
)
from compiler.frontend.ops.indexing import take_along
from compiler.frontend.ops.multi_head import fitted
from compiler.frontend.ops.norms import rms_normalization
from compiler.frontend.ops.reductions import softmax
from compiler.frontend.ops.rotary import angles
from compiler.ir import dims
from compiler.ir.builder import Builder, Operand
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import F32, I8, I64, replaced


@contrib(
    """GroupQueryAttention(query, key?, value?: F; past_key?, past_value?: T;
    seqlens_k, total_sequence_length: int32; cos_cache?, sin_cache?: F; position_ids?: int64;
    attention_bias?, head_sink?: F; k_scale?, v_scale?: float; q_norm_weight?, k_norm_weight?: F;
    query_seqlens?: int32) -> output, present_key?, present_value?, output_qk?""",
    num_heads=int,
    kv_num_heads=int,
    scale=0.0,
    softcap=0.0,
    causal=1,
    local_window_size=-1,
    sliding_window_cache=0,
    smooth_softmax=-1,
    do_rotary=0,
    rotary_interleaved=0,
    qk_output=0,
    qk_norm_epsilon=1e-6,
    q_norm_epsilon=float | None,
    k_norm_epsilon=float | None,
    k_quant_type="NONE",
    v_quant_type="NONE",
    kv_cache_bit_width=0,
)
def group_query_attention(b: Builder, node: Node) -> list[Value | None]:
    """Each sequence of the batch has a length of its own, `seqlens_k + 1`, which includes the new
    tokens. They are written into the cache just before that length. The cache may be a buffer with
    room to spare, or hold a sliding window, and else grows to `total_sequence_length`.

    A layer that shares an earlier layer's cache has that one's present as its past, and an empty
    key and value."""
    q, k, v = _projections(b, node)
    batch, _, queries, _ = q.shape
    total = read_one(b, node.input(6), 0, dims.MAX_SIZE)
    ends = b.add(_for_each_sequence(b, node.input(5), batch, "seqlens_k"), 1)
    count: Operand = queries
    if given := node.optional(16):
        count = _for_each_sequence(b, given, batch, "query_seqlens")
    # A padded prompt is longer than its sequence, and starts at 0 like any other.
    starts = b.maximum(b.sub(ends, count), 0)
    positions = b.add(starts, b.iota(queries, 2, 3))
    if node.flag("do_rotary"):
        q, k = _rotated(b, node, q, k, b.squeeze(positions, 1))
    step = Step(starts, count, total)
    (present_k, keys, places), (present_v, values, _) = (
        _cached(b, node, which, new, step) for which, new in enumerate((k, v))
    )
    scores = scaled_scores(b, q, keys, node.number("scale") or None)
    scores = soft_capped(b, scores, node.number("softcap"))
    if bias := node.optional(10):
        scores = b.add(scores, _bias(b, node, bias, scores, places, total))
    visible = _visible(b, node, b.unsqueeze(positions, 3), b.unsqueeze(ends, 3), places)
    weights = _weights(b, node, b.where(visible, scores, -math.inf))
    stage = {1: b.where(visible, scores, 0), 2: weights}.get(node.integer("qk_output"))
    y = join_heads(b, weighted_values(b, weights, values), node.input(0))
    return [y, present_k, present_v, stage and b.cast(stage, y.dtype)]


def _for_each_sequence(b: Builder, x: Value, batch: Dim, name: str) -> Value:
    b.require(x.size, Relation.EQUAL, batch, f"{name} needs one number for each sequence")
    return b.cast(b.reshape(x, (batch, 1, 1)), I64)


def _projections(b: Builder, node: Node) -> tuple[Value, Value, Value]:
    """Q, K and V by head. Without a key and a value, the query holds all three side by side."""
    heads, groups = node.positive("num_heads"), node.positive("kv_num_heads")
    if heads % groups:
        raise invalid(f"num_heads is {heads}, which is not a multiple of kv_num_heads, {groups}")
    counts = (heads, groups, groups)
    if node.optional(1) or node.optional(2):
        q, k, v = (split_heads(b, x, n) for x, n in zip(node.inputs(3), counts, strict=True))
        batch, _, queries, size = q.shape
        shape = (batch, groups, 0 if k.shape[2] == 0 else queries, size)
        k, v = (b.match(x, shape, "the key and the value do not fit the query") for x in (k, v))
    else:
        q, k, v = split(b, split_heads(b, node.input(0), sum(counts)), 1, counts)
    if node.optional(14) or node.optional(15):
        q, k = _normalised(b, node, q, 14, "q"), _normalised(b, node, k, 15, "k")
    return q, k, v


def _normalised(b: Builder, node: Node, x: Value, weight: int, name: str) -> Value:
    epsilon = node.number(f"{name}_norm_epsilon", node.number("qk_norm_epsilon"))
    return rms_normalization(b, node.part(x, node.input(weight), axis=-1, epsilon=epsilon))


def _rotated(b: Builder, node: Node, q: Value, k: Value, positions: Value) -> tuple[Value, Value]:
    if given := node.optional(9):
        batch, queries = positions.shape
        given = of_rank(given, 2, "position_ids")
        b.require(queries, Relation.AT_MOST, given.shape[1], "position_ids is too short")
        positions = b.match(b.slice(given, 1, 0, queries), (batch, queries))
    cos, sin = node.input(7), node.input(8)
    cos, sin = angles(b, cos, sin, positions, of_rank(cos, 2, "cos_cache").shape[1])
    interleaved = node.flag("rotary_interleaved")

    def rotated(x: Value) -> Value:
        return x if x.shape[2] == 0 else b.cast(rotate(b, x, cos, sin, interleaved), x.dtype)

    return rotated(q), rotated(k)


def _cached(
    b: Builder, node: Node, which: int, new: Value, step: Step
) -> tuple[Value, Value, Value]:
    """The present keys (`which` is 0) or values (1), those that attention reads, and the position
    of each of the latter, on the last of four axes."""
    quantization = node.one_of(f"{'kv'[which]}_quant_type", "NONE", "PER_TENSOR", "PER_CHANNEL")
    scale = None
    if quantization != "NONE":
        if node.input(3 + which).dtype != I8 or node.integer("kv_cache_bit_width") not in (0, 8):
            raise unsupported("a quantised cache must be int8")
        scale = node.input(12 + which)
        scale = b.reshape(scale, () if scale.size == 1 else (new.shape[1], 1, new.shape[3]))
        new = saturated(b, b.apply(Op.ROUND, b.div(b.cast(new, F32), scale)), I8)
    past = b.full(replaced(new.shape, 2, 0), 0, new.dtype)
    if node.optional(3) or node.optional(4):
        past = of_rank(node.input(3 + which), 4, "the past state")
        if past.dtype != new.dtype:
            raise invalid(f"the past state is {past.dtype.name}, and must be {new.dtype.name}")
        past = b.match(past, replaced(new.shape, 2, past.shape[2]), "the past state does not fit")
    if node.flag("sliding_window_cache"):
        if new.shape[2] == 0:
            raise unsupported("a sliding-window cache needs a new key and value")
        present, used, places = slide(b, past, new, step, node.positive("local_window_size"))
    else:
        if which == 0 and not node.optional(16):
            # Attention would take the gap for keys of zeros. One check a layer keeps a step quick.
            # With `query_seqlens`, the total is only an upper bound.
            message = "total_sequence_length is more than the past and the new tokens together"
            b.require(step.total, Relation.AT_MOST, past.shape[2] + new.shape[2], message)
        present = past if new.shape[2] == 0 else grow(b, past, new, step)
        used, places = b.slice(present, 2, 0, step.total), b.iota(step.total, 2, 3)
    used = used if scale is None else b.mul(b.cast(used, F32), scale)
    return present, used, b.unsqueeze(places, 2)


def _bias(b: Builder, node: Node, bias: Value, scores: Value, places: Value, total: Dim) -> Value:
    """The given bias has a column for each position, whether or not the cache still holds it."""
    b.require(
        total,
        Relation.AT_MOST,
        of_rank(bias, 4, "attention_bias").shape[3],
        "attention_bias is too short",
    )
    bias = fitted(b, b.slice(bias, 3, 0, total), replaced(scores.shape, 3, total))
    if not node.flag("sliding_window_cache"):
        return bias
    columns = b.broadcast(b.minimum(places, total - 1), scores.shape)
    return take_along(b, b.broadcast(bias, replaced(scores.shape, 3, total)), columns, 3)


def _visible(b: Builder, node: Node, positions: Value, ends: Value, key: Value) -> Value:
    """Whether the query at each position sees the key at each position."""
    window = node.integer("local_window_size")
    if window == 0 or window < -1 or (window > 0 and not node.flag("causal")):
        raise invalid(f"local_window_size is {window}: it must be -1, or positive and causal")
    if not node.flag("causal"):
        return b.less(key, ends)
    # The padding after a short prompt sees what the last token sees.
    last = b.minimum(positions, b.sub(ends, 1))
    visible = b.apply(Op.LE, key, last)
    return b.apply(Op.AND, visible, b.less(b.sub(last, window), key)) if window > 0 else visible


def _weights(b: Builder, node: Node, logits: Value) -> Value:
    """The softmax. A sink is one more logit for each head, which takes weight and has no value."""
    if given := node.optional(11):
        given = of_shape(b, given, logits.shape[1:2], "head_sink")
        sink = b.unsqueeze(widen(b, given), 1, 2)
    elif node.integer("smooth_softmax") == 1:
        sink = b.scalar(0, logits.dtype)
    else:
        return softmax(b, logits, [3])
    peak = b.maximum(b.reduce(Op.MAX, logits, [3]), sink)
    powers = b.apply(Op.EXP, b.sub(logits, peak))
    return b.div(powers, b.add(b.reduce(Op.ADD, powers, [3]), b.apply(Op.EXP, b.sub(sink, peak))))

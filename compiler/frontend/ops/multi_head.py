"""The multi-head attentions that ONNX Runtime's transformer optimiser and quantiser write.

They differ in how they get their queries, keys and values, and share the rest. A padding mask adds
`mask_filter_value` to a score, as the model did before it was fused, so a query whose keys are
all masked still attends to them.
"""

import math
from collections.abc import Sequence

import numpy as np

from compiler.frontend.contrib import contrib
from compiler.frontend.idioms import of_rank, of_shape, split, stack, unstack
from compiler.frontend.kv_cache import Step, write
from compiler.frontend.node import Node, invalid, unsupported
from compiler.frontend.operands import read_one, scalar, widen
from compiler.frontend.ops.attention import join_heads, scaled_scores, split_heads, weighted_values
from compiler.frontend.ops.quantization import integer_matmul, per_tensor
from compiler.frontend.ops.reductions import softmax
from compiler.ir import dims
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import F32, I64, Shape, replaced

_COMMON = {"num_heads": int, "scale": 0.0, "mask_filter_value": -10000.0, "unidirectional": 0}
_PACKED = {**_COMMON, "do_rotary": 0, "past_present_share_buffer": 0}


@contrib(
    """Attention(input, weights, bias?: F; mask_index?: int32; past?, attention_bias?: F;
    past_sequence_length?: int32) -> output, present?""",
    **_PACKED,
    qkv_hidden_sizes=list[int],
    rotary_embedding_dim=0,
)
def attention(b: Builder, node: Node) -> list[Value | None]:
    x, w = of_rank(node.input(0), 3, "the input"), of_rank(node.input(1), 2, "the weights")
    mask, past, score_bias = (node.optional(index) for index in (3, 4, 5))
    return _self_attention(b, node, b.matmul(x, w), mask, past, score_bias)


@contrib(
    """QAttention(input: Q1; weight: Q2; bias, input_scale, weight_scale: F; mask_index?: int32;
    input_zero_point?: Q1; weight_zero_point?: Q2; past?: F) -> output, present?""",
    **_PACKED,
)
def quantized_attention(b: Builder, node: Node) -> list[Value | None]:
    if node.flag("past_present_share_buffer"):
        raise unsupported("QAttention has no input for the length of a shared buffer's contents")
    x, w = of_rank(node.input(0), 3, "the input"), of_rank(node.input(1), 2, "the weight")
    sums = integer_matmul(b, x, node.optional(6), w, node.optional(7))
    unit = b.mul(widen(b, scalar(b, node.input(3))), widen(b, per_tensor(b, node.input(4))))
    projected = b.cast(b.mul(b.cast(sums, F32), b.cast(unit, F32)), node.input(2).dtype)
    return _self_attention(b, node, projected, node.optional(5), node.optional(8), None)


def _self_attention(
    b: Builder,
    node: Node,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None,
) -> list[Value | None]:
    """`projected` holds Q, K and V side by side, before the bias that is input 2."""
    if node.flag("do_rotary"):
        raise unsupported("do_rotary is not supported")
    width = projected.shape[2]
    if bias := node.optional(2):
        projected = b.add(projected, of_shape(b, bias, (width,), "the bias"))
    sizes: Sequence[Dim] = node.integers("qkv_hidden_sizes", ()) or [width // 3] * 3
    if len(sizes) != 3 or sizes[0] != sizes[1]:
        raise invalid("qkv_hidden_sizes must be three sizes, of which the first two are equal")
    parts = split(b, projected, 2, sizes, "the weights' columns do not divide into Q, K and V")
    q, k, v = (split_heads(b, part, node.positive("num_heads")) for part in parts)
    cache = None
    if past is not None:
        past = of_rank(past, 5, "past")
        cache = unstack(b, b.match(past, replaced(past.shape, 0, 2), "past must hold K and V"))
    filled = node.input(6) if node.flag("past_present_share_buffer") else None
    y, k, v, _ = _attend(b, node, q, k, v, mask, score_bias, cache, filled)
    return [join_heads(b, y, projected), stack(b, [k, v]) if node.wants(1) else None]


@contrib(
    """MultiHeadAttention(query, key?, value?, bias?: F; key_padding_mask?: int32;
    attention_bias?, past_key?, past_value?: F; past_sequence_length?, cache_indirection?: int32)
    -> output, present_key?, present_value?, qk?""",
    **_COMMON,
)
def multi_head_attention(b: Builder, node: Node) -> list[Value]:
    if node.optional(9):
        raise unsupported("cache_indirection, which beam search uses, is not supported")
    q, k, v = _projections(b, node)
    cache = [node.input(6), node.input(7)] if node.optional(6) or node.optional(7) else None
    mask, score_bias, filled = (node.optional(index) for index in (4, 5, 8))
    y, k, v, logits = _attend(b, node, q, k, v, mask, score_bias, cache, filled)
    return [join_heads(b, y, node.input(0)), k, v, b.cast(logits, q.dtype)]


def _projections(b: Builder, node: Node) -> list[Value]:
    """Q, K and V by head and with their bias, from any of MultiHeadAttention's layouts."""
    heads, query, key = node.positive("num_heads"), node.input(0), node.optional(1)

    def unpacked(x: Value, count: int) -> list[Value]:
        batch, length, *_, size = of_rank(x, 5, "a packed input").shape
        x = b.match(x, (batch, length, heads, count, size), "a packed input has the wrong shape")
        return [b.transpose(part, (0, 2, 1, 3)) for part in unstack(b, x, 3)]

    biased = 3
    if key is None:
        parts = unpacked(query, 3)
    elif key.rank == 5:
        parts = [split_heads(b, query, heads), *unpacked(key, 2)]
    elif key.rank == 4:
        # These are the cached keys and values of cross attention, which have their bias already.
        parts, biased = [split_heads(b, query, heads), key, of_rank(node.input(2), 4, "value")], 1
    else:
        parts = [split_heads(b, x, heads) for x in node.inputs(3)]
    if bias := node.optional(3):
        sizes = [heads * part.shape[3] for part in parts]
        biases = split(
            b, of_rank(bias, 1, "the bias"), 0, sizes, "the bias does not fit Q, K and V"
        )
        for at in range(biased):
            parts[at] = b.add(parts[at], b.reshape(biases[at], (heads, 1, parts[at].shape[3])))
    return parts


def _attend(
    b: Builder,
    node: Node,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    score_bias: Value | None,
    cache: Sequence[Value] | None,
    filled: Value | None,
) -> tuple[Value, Value, Value, Value]:
    """The result by head, the present keys and values, and the scores before the softmax.

    With `filled`, the cache is a buffer of fixed size, of which that many positions are in use.
    """
    batch, heads, _, size = q.shape
    k = b.match(k, (batch, heads, k.shape[2], size), "the keys do not fit the queries")
    v = b.match(v, (*k.shape[:3], v.shape[3]), "the values do not fit the keys")
    past: Dim = 0
    added = k.shape[2]
    if cache:
        capacity = of_rank(cache[0], 4, "the past keys").shape[2]
        pairs = [
            (b.match(old, replaced(new.shape, 2, capacity), "the past state does not fit"), new)
            for old, new in zip(cache, (k, v), strict=True)
        ]
        if filled is None:
            past = capacity
            k, v = (b.concat(pair, 2) for pair in pairs)
        else:
            past = read_one(b, filled, 0, dims.MAX_SIZE)
            b.require(past + added, Relation.AT_MOST, capacity, "the shared buffer is full")
            step = Step(b.scalar(past, I64), added, past + added)
            k, v = (write(b, old, new, step) for old, new in pairs)
    keys, values = (b.slice(x, 2, 0, past + added) for x in (k, v))
    logits = scaled_scores(b, q, keys, node.number("scale") or None)
    if score_bias is not None:
        logits = b.add(logits, fitted(b, of_rank(score_bias, 4, "attention_bias"), logits.shape))
    if mask is not None:
        zero, low = (b.scalar(n, logits.dtype) for n in (0, node.number("mask_filter_value")))
        logits = b.add(logits, b.where(_unmasked(b, mask, logits.shape, past), zero, low))
    if node.flag("unidirectional") and q.shape[2] != 1:
        # A single query sees every key, also in cross attention, where there is no past.
        reach = past + dims.if_equal(q.shape[2], 1) * added
        key, query = b.iota(past + added, 3, 4), b.iota(q.shape[2], 2, 4)
        logits = b.where(b.apply(Op.LE, key, b.add(query, reach)), logits, -math.inf)
    return weighted_values(b, softmax(b, logits, [3]), values), k, v, logits


def fitted(b: Builder, x: Value, scores: Shape) -> Value:
    """A mask or a bias, widened. It must broadcast to the scores, and may not enlarge them."""
    shape = [1 if size == 1 else full for size, full in zip(x.shape, scores, strict=True)]
    return b.broadcast(widen(b, x), shape)


def _unmasked(b: Builder, mask: Value, scores: Shape, past: Dim) -> Value:
    """Which keys a padding mask lets through, in a shape that broadcasts against the scores."""
    batch, _, queries, keys = scores
    match mask.rank:
        case 1:
            return _within_bounds(b, mask, batch, keys)
        case 2:
            mask = b.unsqueeze(mask, 1, 2)
        case 3:
            mask = b.unsqueeze(mask, 1)
        case 4:
            message = "the mask is shorter than the sequence"
            b.require(keys, Relation.AT_MOST, dims.minimum(*mask.shape[2:]), message)
            mask = b.slice(b.slice(mask, 2, past, queries), 3, 0, keys)
        case _:
            raise invalid(f"the mask must have 1 to 4 axes, but is {mask.type}")
    return b.less(0, fitted(b, mask, scores))


def _within_bounds(b: Builder, bounds: Value, batch: Dim, keys: Dim) -> Value:
    """`bounds` begins with the end of each sequence. If it is twice that long, the starts follow.
    A third form goes on with offsets for a GPU kernel, which say nothing new."""
    forms = [dims.if_equal(bounds.size, n) for n in (batch, 2 * batch, 3 * batch + 2)]
    message = "a mask of one axis must have 1 or 2 numbers for each sequence, or 3 and 2 more"
    b.require(dims.maximum(*forms), Relation.EQUAL, 1, message)
    key, bounds = b.iota(keys, 3, 4), b.unsqueeze(b.cast(bounds, I64), 1, 2, 3)
    inside, has_starts = b.less(key, b.slice(bounds, 0, 0, batch)), forms[1]
    if has_starts == 0 or bounds.size == batch:
        return inside
    starts = b.mul(b.slice(bounds, 0, has_starts * batch, batch), has_starts)
    return b.apply(Op.AND, inside, b.apply(Op.LE, starts, key))


@contrib(
    "RelativePositionBias(bias_table: F; query_length, key_length: int64) -> output",
    max_distance=int,
    is_bidirectional=0,
)
def relative_position_bias(b: Builder, node: Node) -> Value:
    """T5's bias. Near distances have a bucket each, and far ones share buckets by their logarithm.

    The table's shape is [bucket, head], but its elements lie head by head.
    """
    buckets, heads = of_rank(node.input(0), 2, "bias_table").shape
    is_bidirectional, farthest = node.flag("is_bidirectional"), node.positive("max_distance")
    side = buckets // (1 + is_bidirectional)
    if not isinstance(side, int) or not 0 < side // 2 < farthest:
        raise invalid(
            "the number of buckets must be fixed, and half of a side's under max_distance"
        )
    exact, distances = side // 2, np.arange(farthest + 1)
    far = np.log(np.maximum(distances, 1).astype(F32) / exact) / math.log(farthest / exact)
    far = np.minimum(exact + (far * (side - exact)).astype(I64), side - 1)
    bucket_of = b.constant(np.where(distances < exact, distances, far))
    queries, keys = (read_one(b, node.input(i), 0, dims.MAX_SIZE) for i in (1, 2))
    back = b.sub(b.iota(queries, 0, 2), b.iota(keys, 1, 2))
    distance = b.apply(Op.ABS, back) if is_bidirectional else b.maximum(back, 0)
    bucket = b.take(bucket_of, b.minimum(distance, farthest))
    if is_bidirectional:
        bucket = b.where(b.less(back, 0), b.add(bucket, side), bucket)
    return b.take(b.reshape(node.input(0), (1, heads, buckets)), bucket, 2)

"""Attention and rotary position embeddings.

Attention is spelled as exporters spell it, a product, a scale, a bias, a softmax and a product, so
that the same pass finds both.
"""

import functools
import math

from compiler.frontend.idioms import of_rank, require_size, stack, unstack
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import widen
from compiler.frontend.ops.reductions import softmax
from compiler.frontend.registry import operator
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import BOOL, replaced


def split_heads(b: Builder, x: Value, heads: Dim) -> Value:
    """From [batch, sequence, head and channel] to [batch, head, sequence, channel]."""
    batch, length, width = of_rank(x, 3, "an input").shape
    message = f"the hidden size is not a multiple of the {heads} heads"
    require_size(b, width, width // heads * heads, message)
    return b.transpose(b.reshape(x, (batch, length, heads, width // heads)), (0, 2, 1, 3))


def _by_head(b: Builder, node: Node, x: Value, attribute: str) -> Value:
    return x if x.rank == 4 else split_heads(b, x, node.positive(attribute))


def join_heads(b: Builder, x: Value, like: Value) -> Value:
    """`x` with the type of the input `like`. The heads stay apart only if that has four axes."""
    batch, heads, length, width = x.shape
    if like.rank != 4:
        x = b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, length, heads * width))
    return b.cast(x, like.dtype)


def scaled_scores(b: Builder, q: Value, k: Value, scale: float | None) -> Value:
    """Q times the transpose of K, widened. The default scale is one over the root of their size."""
    scores = b.matmul(widen(b, q), b.transpose(_for_each_head(b, k, q.shape[1]), (0, 1, 3, 2)))
    if scale is not None:
        return b.mul(scores, scale)
    return b.mul(scores, b.div(1, b.apply(Op.SQRT, b.scalar(q.shape[3], scores.dtype))))


def soft_capped(b: Builder, scores: Value, cap: float) -> Value:
    return b.mul(b.apply(Op.TANH, b.div(scores, cap)), cap) if cap > 0 else scores


def weighted_values(b: Builder, weights: Value, v: Value) -> Value:
    return b.matmul(weights, b.cast(_for_each_head(b, v, weights.shape[1]), weights.dtype))


@operator("Attention", since=23)
def attention(b: Builder, node: Node) -> list[Value]:
    q = _by_head(b, node, node.input(0), "q_num_heads")
    k, v = (_by_head(b, node, node.input(i), "kv_num_heads") for i in (1, 2))
    past: Dim = 0
    if node.optional(4) is not None or node.optional(5) is not None:
        k, v = b.concat([node.input(4), k], 2), b.concat([node.input(5), v], 2)
        past = node.input(4).shape[2]
    scaled = scaled_scores(b, q, k, node.number("scale") if node.has("scale") else None)
    capped = soft_capped(b, scaled, node.number("softcap"))
    bias = _bias(b, node, scaled, past)
    biased = capped if bias is None else b.add(capped, bias)
    weights = softmax(b, biased, [3])
    y = weighted_values(b, weights, v)
    if bias is not None and (node.optional(3) or node.optional(6) or node.opset >= 25):
        # A query that may see no key gives zeros.
        blind = b.equal(b.reduce(Op.MAX, bias, [3]), -math.inf)
        y, weights = b.where(blind, 0, y), b.where(blind, 0, weights)
    stages, stage = (scaled, capped, biased, weights), node.integer("qk_matmul_output_mode")
    if stage not in range(len(stages)):
        raise invalid(f"qk_matmul_output_mode is {stage}, not 0 to 3")
    return [join_heads(b, y, node.input(0)), k, v, b.cast(stages[stage], q.dtype)]


def _for_each_head(b: Builder, x: Value, heads: Dim) -> Value:
    """Keys or values, widened, with each head repeated for the query heads that share it."""
    x = widen(b, x)
    batch, groups, *rest = x.shape
    shared = b.broadcast(b.unsqueeze(x, 2), (batch, groups, heads // groups, *rest))
    return x if groups == heads else b.reshape(shared, (batch, heads, *rest))


def _bias(b: Builder, node: Node, scores: Value, past: Dim) -> Value | None:
    """What is added to the scores: the given mask, and minus infinity where a key is hidden."""
    batch, _, queries, keys = scores.shape
    bias, visible = b.scalar(0, scores.dtype), _visible(b, node, batch, queries, keys, past)
    if (mask := node.optional(3)) is not None:
        mask = b.with_rank(mask, 4)
        if node.opset >= 24:
            b.require(mask.shape[3], Relation.AT_MOST, keys, "the mask is longer than the keys")
            mask = mask if mask.dtype == BOOL else b.cast(mask, scores.dtype)
            hidden = False if mask.dtype == BOOL else -math.inf
            mask = b.pad(mask, (0, 0, 0, 0), (0, 0, 0, keys - mask.shape[3]), hidden)
        mask = b.broadcast(
            mask, [1 if m == 1 else n for m, n in zip(mask.shape, scores.shape, strict=True)]
        )
        if mask.dtype == BOOL:
            visible.append(mask)
        else:
            bias = b.cast(mask, scores.dtype)
    if visible:
        return b.where(
            functools.reduce(functools.partial(b.apply, Op.AND), visible), bias, -math.inf
        )
    return None if mask is None else bias


def _visible(b: Builder, node: Node, batch: Dim, queries: Dim, keys: Dim, past: Dim) -> list[Value]:
    """The conditions on positions under which a query sees a key."""
    key, query = b.iota(keys, 3, 4), b.add(b.iota(queries, 2, 4), past)
    conditions = []
    if (lengths := node.optional(6)) is not None:
        if node.optional(4) is not None:
            raise invalid("nonpad_kv_seqlen does not go with past_key")
        lengths = b.unsqueeze(
            b.match(lengths, [batch], "needs one length for each sequence"), 1, 2, 3
        )
        query = b.add(query, b.sub(lengths, queries))
        conditions.append(b.less(key, lengths))
    left, right = node.integer("left_window_size", -1), node.integer("right_window_size", -1)
    if min(left, right) < -1:
        raise invalid("a window size is -1 or not negative")
    if left >= 0:
        conditions.append(b.apply(Op.LE, b.sub(query, key), left))
    if node.flag("is_causal"):
        conditions.append(b.apply(Op.LE, key, query))
    elif right >= 0:
        conditions.append(b.apply(Op.LE, b.sub(key, query), right))
    return conditions


@operator("RotaryEmbedding", since=23)
def rotary_embedding(b: Builder, node: Node) -> Value:
    x = widen(b, _by_head(b, node, node.input(0), "num_heads"))
    batch, _, length, width = x.shape
    if node.integer("rotary_embedding_dim") < 0:
        raise invalid("rotary_embedding_dim is negative")
    half = (node.integer("rotary_embedding_dim") or width) // 2
    tables = [widen(b, node.input(index)) for index in (1, 2)]
    if (positions := node.optional(3)) is not None:
        tables = [b.take(table, positions) for table in tables]
    cos, sin = (b.broadcast(table, (batch, length, half)) for table in tables)
    return join_heads(b, rotate(b, x, cos, sin, node.flag("interleaved")), node.input(0))


def rotate(b: Builder, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turns pairs of each head's first channels by the angles [batch, sequence, pair]."""
    half, width = cos.shape[2], x.shape[3]
    b.require(2 * half, Relation.AT_MOST, width, "rotary_embedding_dim exceeds the head's size")
    x, cos, sin = widen(b, x), *(b.unsqueeze(widen(b, table), 1) for table in (cos, sin))
    pairing, axis = ((half, 2), 4) if interleaved else ((2, half), 3)
    turned = b.slice(x, 3, 0, 2 * half)
    real, imaginary = unstack(b, b.reshape(turned, replaced(x.shape, 3, *pairing)), axis)
    rotated = [
        b.sub(b.mul(real, cos), b.mul(imaginary, sin)),
        b.add(b.mul(real, sin), b.mul(imaginary, cos)),
    ]
    turned = b.reshape(stack(b, rotated, axis), turned.shape)
    return b.concat([turned, b.slice(x, 3, 2 * half, width - 2 * half)], 3)

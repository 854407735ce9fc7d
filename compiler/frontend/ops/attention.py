"""Attention and rotary position embeddings.

Attention is spelled as exporters spell it, a product, a scale, a bias, a softmax and a product, so
that the same pass finds both.
"""

import functools
import math

from compiler.frontend.idioms import of_rank, stack, unstack
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import widen
from compiler.frontend.ops.reductions import softmax
from compiler.frontend.registry import operator
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import BOOL, replaced


def _split_heads(b: Builder, node: Node, x: Value, attribute: str) -> Value:
    """[batch, head, sequence, channel], from that or from [batch, sequence, head and channel]."""
    if x.rank == 4:
        return x
    batch, length, width = of_rank(x, 3, "an input").shape
    heads = node.integer(attribute)
    if heads < 1:
        raise invalid(f"{attribute} must be positive")
    return b.transpose(b.reshape(x, (batch, length, heads, width // heads)), (0, 2, 1, 3))


def _join_heads(b: Builder, x: Value, like: Value) -> Value:
    """`x` with the rank and the type of the input that `_split_heads` was given."""
    batch, heads, length, width = x.shape
    if like.rank == 3:
        x = b.reshape(b.transpose(x, (0, 2, 1, 3)), (batch, length, heads * width))
    return b.cast(x, like.dtype)


@operator("Attention", since=23)
def attention(b: Builder, node: Node) -> list[Value]:
    q = _split_heads(b, node, node.input(0), "q_num_heads")
    k, v = (_split_heads(b, node, node.input(i), "kv_num_heads") for i in (1, 2))
    past: Dim = 0
    if node.optional(4) is not None or node.optional(5) is not None:
        k, v = b.concat([node.input(4), k], 2), b.concat([node.input(5), v], 2)
        past = node.input(4).shape[2]
    keys, values = (_for_each_head(b, widen(b, x), q.shape[1]) for x in (k, v))
    scores = b.matmul(widen(b, q), b.transpose(keys, (0, 1, 3, 2)))
    if node.has("scale"):
        scaled = b.mul(scores, node.number("scale"))
    else:
        scaled = b.mul(scores, b.div(1, b.apply(Op.SQRT, b.scalar(q.shape[3], scores.dtype))))
    cap = node.number("softcap")
    capped = b.mul(b.apply(Op.TANH, b.div(scaled, cap)), cap) if cap > 0 else scaled
    bias = _bias(b, node, scores, past)
    biased = capped if bias is None else b.add(capped, bias)
    weights = softmax(b, biased, [3])
    y = b.matmul(weights, b.cast(values, weights.dtype))
    if bias is not None and (node.optional(3) or node.optional(6) or node.opset >= 25):
        # A query that may see no key gives zeros.
        blind = b.equal(b.reduce(Op.MAX, bias, [3]), -math.inf)
        y, weights = b.where(blind, 0, y), b.where(blind, 0, weights)
    stages, stage = (scaled, capped, biased, weights), node.integer("qk_matmul_output_mode")
    if stage not in range(len(stages)):
        raise invalid(f"qk_matmul_output_mode is {stage}, not 0 to 3")
    return [_join_heads(b, y, node.input(0)), k, v, b.cast(stages[stage], q.dtype)]


def _for_each_head(b: Builder, x: Value, heads: Dim) -> Value:
    """Keys or values, each head repeated for the query heads that share it."""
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
    x = widen(b, _split_heads(b, node, node.input(0), "num_heads"))
    batch, _, length, width = x.shape
    if node.integer("rotary_embedding_dim") < 0:
        raise invalid("rotary_embedding_dim is negative")
    half = (node.integer("rotary_embedding_dim") or width) // 2
    b.require(2 * half, Relation.AT_MOST, width, "rotary_embedding_dim exceeds the head's size")
    tables = [widen(b, node.input(index)) for index in (1, 2)]
    if (positions := node.optional(3)) is not None:
        tables = [b.take(table, positions) for table in tables]
    cos, sin = (b.unsqueeze(b.broadcast(table, (batch, length, half)), 1) for table in tables)
    pairing, axis = ((half, 2), 4) if node.flag("interleaved") else ((2, half), 3)
    turned = b.slice(x, 3, 0, 2 * half)
    real, imaginary = unstack(b, b.reshape(turned, replaced(x.shape, 3, *pairing)), axis)
    rotated = [
        b.sub(b.mul(real, cos), b.mul(imaginary, sin)),
        b.add(b.mul(real, sin), b.mul(imaginary, cos)),
    ]
    turned = b.reshape(stack(b, rotated, axis), turned.shape)
    y = b.concat([turned, b.slice(x, 3, 2 * half, width - 2 * half)], 3)
    return _join_heads(b, y, node.input(0))

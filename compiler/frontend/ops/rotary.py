"""ONNX Runtime's rotary position embeddings, which look their angles up in tables."""

import numpy as np

from compiler.frontend.contrib import contrib
from compiler.frontend.idioms import of_rank, require_size
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import scalar
from compiler.frontend.ops.attention import join_heads, rotate, split_heads
from compiler.frontend.ops.indexing import take_along
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Relation

_SIGNATURE = "(input: F; position_ids: int64; cos_cache, sin_cache: F) -> output"
_ATTRIBUTES = {
    "num_heads": 0,
    "rotary_embedding_dim": 0,
    "interleaved": 0,
    "is_packed_batching": 0,
    "scale": 1.0,
}


def angles(b: Builder, cos: Value, sin: Value, positions: Value, half: Dim) -> list[Value]:
    """The rows of both tables for each position, cut to `half` columns."""
    sin = b.match(sin, of_rank(cos, 2, "cos_cache").shape, "cos_cache and sin_cache differ")
    b.require(half, Relation.AT_MOST, cos.shape[1], "cos_cache is too narrow")
    return [b.slice(b.take(table, positions), -1, 0, half) for table in (cos, sin)]


def _by_head(b: Builder, node: Node) -> tuple[Value, Dim]:
    """The input by head, and how many pairs of its channels are turned."""
    x, turned = node.input(0), node.integer("rotary_embedding_dim")
    if turned < 0 or turned % 2:
        raise invalid(f"rotary_embedding_dim is {turned}, and must be even and not negative")
    half = turned // 2 or of_rank(node.input(2), 2, "cos_cache").shape[1]
    if half == 0:
        raise invalid("cos_cache is empty")
    if x.rank != 4:
        width = of_rank(x, 3, "the input").shape[2]
        x = split_heads(b, x, node.positive("num_heads") if turned else width // (2 * half))
    return x, half


@contrib("RotaryEmbedding" + _SIGNATURE, **_ATTRIBUTES)
def rotary_embedding(b: Builder, node: Node) -> Value:
    """As in ONNX Runtime, `scale` has no effect."""
    (x, half), positions = _by_head(b, node), node.input(1)
    batch, _, length, _ = x.shape
    if positions.rank < 2:
        positions = b.add(scalar(b, positions), b.iota(length, 1, 2))
    else:
        positions = b.match(positions, (batch, length), "position_ids does not fit the input")
    cos, sin = angles(b, node.input(2), node.input(3), positions, half)
    return join_heads(b, rotate(b, x, cos, sin, node.flag("interleaved")), node.input(0))


@contrib("MRotaryEmbedding" + _SIGNATURE, **_ATTRIBUTES, mrope_section=list[int], mrope_layout=0)
def multimodal_rotary_embedding(b: Builder, node: Node) -> Value:
    """A token has a position in time, height and width. Each pair of channels follows one."""
    (x, half), sections = _by_head(b, node), node.integers("mrope_section")
    if len(sections) != 3 or min(sections) < 0:
        raise invalid("mrope_section must be three sizes")
    require_size(b, sum(sections), half, "mrope_section must add up to the number of pairs")
    follows = np.repeat(np.arange(3), sections)
    if node.flag("mrope_layout"):
        follows[:] = 0
        for axis in (1, 2):
            follows[axis : 3 * sections[axis] : 3] = axis
    shape = (x.shape[0], x.shape[2], half)
    positions = b.match(node.input(1), (3, *shape[:2]), "position_ids does not fit the input")
    chosen = b.broadcast(b.constant(follows), (1, *shape))
    cos, sin = (
        b.mul(b.squeeze(take_along(b, each, chosen, 0), 0), node.number("scale"))
        for each in angles(b, node.input(2), node.input(3), positions, half)
    )
    return join_heads(b, rotate(b, x, cos, sin, node.flag("interleaved")), node.input(0))

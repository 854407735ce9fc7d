"""Normalisations that ONNX Runtime's optimiser fuses with the additions before them."""

from collections.abc import Callable

from compiler.frontend.contrib import contrib
from compiler.frontend.idioms import of_rank, of_shape, plus, silu
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import scalar, widen
from compiler.frontend.ops.normalization import layer_normalization
from compiler.frontend.ops.norms import group_norm, rms_normalization, root_mean_square
from compiler.frontend.ops.quantization import dequantized
from compiler.ir import dims
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import F32, I32


def _per_feature(b: Builder, vector: Value | None, x: Value, name: str) -> Value | None:
    """An optional input with one number for each element of the last axis of `x`."""
    return vector and of_shape(b, vector, x.shape[-1:], name)


def _rms_norm(b: Builder, node: Node, x: Value, scale: Value | None, axis: int) -> list[Value]:
    """The result, and the inverse of the root mean square."""
    epsilon, axes = node.number("epsilon"), range(normal_axis(axis, x.rank), x.rank)
    y = rms_normalization(b, node.part(x, scale, axis=axis, epsilon=epsilon))
    return [y, b.cast(b.div(1, root_mean_square(b, widen(b, x), axes, epsilon)), F32)]


def _layer_norm(b: Builder, node: Node, x: Value, gamma: Value, beta: Value | None) -> list[Value]:
    operands = _per_feature(b, gamma, x, "gamma"), _per_feature(b, beta, x, "beta")
    return layer_normalization(b, node.part(x, *operands, axis=-1, epsilon=node.number("epsilon")))


@contrib(
    "SimplifiedLayerNormalization(X: F1; scale: F2) -> Y, inv_std_var?",
    "",
    axis=-1,
    epsilon=1e-5,
    stash_type=1,
)
def simplified_layer_normalization(b: Builder, node: Node) -> list[Value]:
    return _rms_norm(b, node, node.input(0), node.input(1), node.integer("axis"))


def _skip_sum(b: Builder, node: Node, bias: int) -> Value:
    x, skip = node.inputs(2)
    return plus(
        b, b.add(x, b.broadcast(skip, x.shape)), _per_feature(b, node.optional(bias), x, "bias")
    )


_SKIP_OUTPUTS = "output, mean?, inv_std_var?, input_skip_bias_sum?"


@contrib(
    f"SkipLayerNormalization(input, skip, gamma, beta?, bias?: F) -> {_SKIP_OUTPUTS}", epsilon=1e-12
)
def skip_layer_normalization(b: Builder, node: Node) -> list[Value]:
    total = _skip_sum(b, node, 4)
    return [*_layer_norm(b, node, total, node.input(2), node.optional(3)), total]


@contrib(
    f"SkipSimplifiedLayerNormalization(input, skip, gamma, bias?: F) -> {_SKIP_OUTPUTS}",
    epsilon=1e-12,
)
def skip_simplified_layer_normalization(b: Builder, node: Node) -> list[Value]:
    """It subtracts no mean, and so reports a mean of zero."""
    total = _skip_sum(b, node, 3)
    y, inverse = _rms_norm(b, node, total, _per_feature(b, node.input(2), total, "gamma"), -1)
    return [y, b.full(inverse.shape, 0, F32), inverse, total]


@contrib(
    """EmbedLayerNormalization(input_ids, segment_ids?: int32; word_embedding, position_embedding,
    segment_embedding?, gamma, beta: F; mask?, position_ids?: int32)
    -> output, mask_index?, embedding_sum?""",
    epsilon=1e-12,
    mask_index_type=1,
)
def embed_layer_normalization(b: Builder, node: Node) -> list[Value]:
    return _embed(b, node, node.optional(8), lambda index, x: x)


def _embed(
    b: Builder, node: Node, positions: Value | None, real: Callable[[int, Value], Value]
) -> list[Value]:
    """`real` turns elements of the input with some index into floats. It is applied after the
    look-up, so a quantised table stays as it is."""
    words = of_rank(node.input(0), 2, "input_ids")
    batch, length = words.shape

    def look_up(index: int, ids: Value) -> Value:
        return real(index, b.take(of_rank(node.input(index), 2, "an embedding"), ids))

    if positions is None:
        message = "the sequence is longer than position_embedding"
        b.require(length, Relation.AT_MOST, dims.product(node.input(3).shape[:1]), message)
        positions = b.iota(length)
    total = b.add(look_up(2, words), look_up(3, b.broadcast(positions, words.shape)))
    if node.optional(1) or node.optional(4):
        segments = b.match(node.input(1), words.shape, "segment_ids does not fit input_ids")
        total = b.add(total, look_up(4, segments))
    gamma, beta = (real(index, node.input(index)) for index in (5, 6))
    lengths = b.full([batch], 0, I32)
    if mask := node.optional(7):
        mask = b.match(mask, words.shape, "the mask does not fit input_ids")
        lengths = b.reduce(Op.ADD, b.cast(b.equal(mask, 1), I32), [1], keep=False)
    return [_layer_norm(b, node, total, gamma, beta)[0], lengths, total]


@contrib(
    """QEmbedLayerNormalization(input_ids, segment_ids?: int32; word_embedding, position_embedding,
    segment_embedding?, gamma, beta: Q; mask?: int32; word_scale, position_scale, segment_scale?,
    gamma_scale, beta_scale: float; word_zero_point, position_zero_point, segment_zero_point?,
    gamma_zero_point, beta_zero_point: Q) -> output, mask_index?""",
    epsilon=1e-12,
    mask_index_type=1,
)
def quantized_embed_layer_normalization(b: Builder, node: Node) -> list[Value]:
    def real(index: int, x: Value) -> Value:
        return dequantized(
            b, x, scalar(b, node.input(index + 6)), scalar(b, node.input(index + 11))
        )

    return _embed(b, node, None, real)[:2]


_GROUP_NORM = {"groups": int, "activation": int, "epsilon": 1e-5, "channels_last": 1}


@contrib("GroupNorm(X: F1; gamma, beta: F2) -> Y", **_GROUP_NORM)
@contrib("SkipGroupNorm(X: F1; gamma, beta: F2; skip, bias?: F1) -> Y, S?", **_GROUP_NORM)
def skip_group_norm(b: Builder, node: Node) -> list[Value]:
    if node.integer("activation") not in (0, 1):
        raise invalid(f"activation is {node.integer('activation')}, not 0 for none or 1 for SiLU")
    channels = 3 if node.flag("channels_last") else 1
    x = b.move_axis(of_rank(node.input(0), 4, "X"), channels, 1)
    if skip := node.optional(3):
        skip = b.unsqueeze(skip, 2, 3) if skip.rank == 2 else b.move_axis(skip, channels, 1)
        x = b.add(x, b.broadcast(skip, x.shape))
    if bias := node.optional(4):
        x = b.add(x, b.unsqueeze(of_shape(b, bias, x.shape[1:2], "bias"), 1, 2))
    gamma, beta = (of_shape(b, node.input(i), x.shape[1:2], "gamma or beta") for i in (1, 2))
    part = node.part(widen(b, x), gamma, beta, epsilon=node.number("epsilon"))
    y = group_norm(b, part, node.positive("groups"))
    y = silu(b, y) if node.flag("activation") else y
    return [b.move_axis(b.cast(each, x.dtype), 1, channels) for each in (y, x)]

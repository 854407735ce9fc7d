"""The recurrent layers of hybrid language models, whose state does not grow with the sequence."""

from collections.abc import Sequence

from compiler.frontend.contrib import contrib
from compiler.frontend.idioms import of_rank, of_shape, require_size, silu, softplus_of
from compiler.frontend.node import Node, invalid, unsupported
from compiler.frontend.operands import widen
from compiler.frontend.ops.attention import join_heads, split_heads
from compiler.frontend.ops.convolution import conv
from compiler.frontend.ops.norms import rms_normalization
from compiler.ir import dims, regions
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op

_FOR_CUDA = {
    "state_window": 0,
    "state_update_capacity": 0,
    "state_channels_last": -1,
    "state_length": 0,
    "input_channel_offset": 0,
    "input_channels": 0,
}
"""Attributes that only ONNX Runtime's CUDA kernel honours, with their defaults."""


@contrib(
    "CausalConvWithState(input, weight, bias?, past_state?: F) -> output, present_state",
    ndim=1,
    dilation=1,
    activation="none",
    channels_last=0,
    **_FOR_CUDA,
)
def causal_conv_with_state(b: Builder, node: Node) -> list[Value]:
    """A depthwise convolution whose padding on the left is the end of the previous call's input."""
    for name, default in {**_FOR_CUDA, "ndim": 1}.items():
        if node.integer(name) != default:
            raise unsupported(f"{name} must be {default}")
    channels = 2 if node.flag("channels_last") else 1
    x = b.move_axis(of_rank(node.input(0), 3, "the input"), channels, 1)
    w, dilation = of_rank(node.input(1), 3, "the weight"), node.positive("dilation")
    if not isinstance(groups := w.shape[0], int):
        raise unsupported("the number of channels must be fixed")
    kept = (w.shape[2] - 1) * dilation
    shape, past = (*x.shape[:2], kept), node.optional(3)
    past = b.move_axis(past, channels, 1) if past else b.full(shape, 0, x.dtype)
    whole = b.concat([of_shape(b, past, shape, "past_state"), x], 2)
    y = conv(b, node.part(whole, w, node.optional(2), group=groups, dilations=[dilation]))
    if node.one_of("activation", "none", "silu", "swish") != "none":
        y = b.cast(silu(b, widen(b, y)), y.dtype)
    results = b.match(y, x.shape), b.slice(whole, 2, x.shape[2], kept)
    return [b.move_axis(each, 1, channels) for each in results]


@contrib(
    """LinearAttention(query, key, value: F; past_state?: F1; decay?, beta?: F)
    -> output, present_state""",
    q_num_heads=int,
    kv_num_heads=int,
    update_rule="gated_delta",
    scale=0.0,
    chunk_size=64,
    state_window=0,
)
def linear_attention(b: Builder, node: Node) -> list[Value]:
    """A loop over the tokens, which carries a matrix [key channel, value channel] for each head."""
    if node.integer("state_window"):
        raise unsupported("state_window must be 0")
    rule = node.one_of("update_rule", "linear", "gated", "delta", "gated_delta")
    query, key, value = (widen(b, x) for x in node.inputs(3))
    q = split_heads(b, query, node.positive("q_num_heads"))
    v = split_heads(b, value, heads := node.positive("kv_num_heads"))
    batch, _, length, size = q.shape
    k = _repeated(b, split_heads(b, key, of_rank(key, 3, "key").shape[2] // size), heads)
    outputs = max(heads, node.integer("q_num_heads"))
    q = _repeated(b, q, outputs)
    decay = beta = None
    if "gated" in rule:
        decay = b.apply(Op.EXP, split_heads(b, widen(b, node.input(4)), heads))
    if "delta" in rule:
        beta = b.broadcast(widen(b, node.input(5)), (batch, length, heads))
        beta = split_heads(b, beta, heads)
    shape, past = (batch, heads, size, v.shape[3]), node.optional(3)
    start = (
        b.cast(of_shape(b, past, shape, "past_state"), q.dtype)
        if past
        else b.full(shape, 0, q.dtype)
    )

    def step(b: Builder, time: Dim, carried: list[Value]) -> Sequence[Value]:
        def row(x: Value) -> Value:
            return b.slice(b.match(x, (batch, x.shape[1], length, x.shape[3])), 2, time, 1)

        def column(x: Value) -> Value:
            return b.transpose(row(x), (0, 1, 3, 2))

        state = b.mul(carried[0], column(decay)) if decay else carried[0]
        written = row(v)
        if beta:
            recalled = b.reduce(Op.ADD, b.mul(state, column(k)), [2])
            written = b.mul(b.sub(written, recalled), row(beta))
        state = b.add(state, b.mul(column(k), written))
        y = b.reduce(Op.ADD, b.mul(_repeated(b, state, outputs), column(q)), [2], keep=False)
        return b.constant(True), state, y

    state, stacked = regions.loop(b, length, [start], step)
    scale = node.number("scale") or b.div(1, b.apply(Op.SQRT, b.scalar(size, q.dtype)))
    y = join_heads(b, b.mul(b.move_axis(stacked, 0, 2), scale), node.input(0))
    return [y, b.cast(state, (past or y).dtype)]


def _repeated(b: Builder, x: Value, heads: int) -> Value:
    """Each head of `x`, repeated for the neighbouring heads that share it."""
    batch, groups, *rest = x.shape
    if not isinstance(groups, int) or groups < 1 or heads % groups:
        raise invalid(f"{heads} heads cannot share {groups}")
    shared = b.broadcast(b.unsqueeze(x, 2), (batch, groups, heads // groups, *rest))
    return b.reshape(shared, (batch, heads, *rest))


@contrib("LinearAttentionGate(a: F; dt_bias, decay_scale: float; b?: F) -> decay, beta?")
def linear_attention_gate(b: Builder, node: Node) -> list[Value | None]:
    x, rate = node.input(0), node.optional(3)
    bias, scale = (of_shape(b, node.input(i), x.shape[-1:], "a gate's weight") for i in (1, 2))
    decay = b.mul(softplus_of(b, b.add(widen(b, x), bias)), scale)
    return [b.cast(decay, x.dtype), rate and b.apply(Op.SIGMOID, rate)]


@contrib("GatedRMSNorm(X, scale, gate: F) -> Y", activation="silu", epsilon=1e-5)
def gated_rms_norm(b: Builder, node: Node) -> Value:
    """Each run of as many elements as `scale` has is normalised by itself."""
    x, scale, gate = (widen(b, each) for each in node.inputs(3))
    size, width = of_rank(scale, 1, "scale").size, dims.product(x.shape[-1:])
    require_size(b, width, width // size * size, "the last axis is not a multiple of scale's size")
    runs = b.reshape(x, (*x.shape[:-1], width // size, size))
    y = rms_normalization(b, node.part(runs, scale, axis=-1, epsilon=node.number("epsilon")))
    gate = b.match(gate, x.shape, "gate does not fit X")
    is_sigmoid = node.one_of("activation", "silu", "swish", "sigmoid") == "sigmoid"
    gate = b.apply(Op.SIGMOID, gate) if is_sigmoid else silu(b, gate)
    return b.cast(b.mul(b.reshape(y, x.shape), gate), node.input(0).dtype)


@contrib("GatedAdd(X, Y, gate, gate_weight?: F) -> output")
def gated_add(b: Builder, node: Node) -> Value:
    x, y, gate = node.inputs(3)
    if weight := node.optional(3):
        gate = b.apply(Op.SIGMOID, b.matmul(gate, weight))
    gate = of_shape(b, gate, (*x.shape[:-1], 1), "the gate")
    return b.add(x, b.mul(b.match(y, x.shape, "Y does not fit X"), gate))

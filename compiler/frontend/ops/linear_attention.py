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
from compiler.ir.types import F32, replaced

_FOR_CUDA = {
    "state_window": 0,
    "state_update_capacity": 0,
    "state_channels_last": -1,
    "state_length": 0,
    "input_channel_offset": 0,
    "input_channels": 0,
}
"""Attributes that only ONNX Runtime's CUDA kernel honours, with their defaults."""

_UPDATE_RULES = ("linear", "gated", "delta", "gated_delta")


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
    if node.integer("state_window"):
        raise unsupported("state_window must be 0")
    rule = node.one_of("update_rule", *_UPDATE_RULES)
    query, key, value = (widen(b, x) for x in node.inputs(3))
    q = split_heads(b, query, node.positive("q_num_heads"))
    v = split_heads(b, value, heads := node.positive("kv_num_heads"))
    batch, _, length, size = q.shape
    if size == 0:
        raise invalid("the query has no channels")
    groups = of_rank(key, 3, "key").shape[2] // size
    if not isinstance(groups, int):
        raise unsupported("the last axes of the query and the key must have fixed sizes")
    if groups == 0:
        raise invalid("the key is narrower than one head")
    k = split_heads(b, key, groups)
    k = b.match(k, replaced(q.shape, 1, groups), "the key does not fit the query")
    decay = beta = None
    if "gated" in rule:
        decay = split_heads(b, widen(b, node.input(4)), heads)
    if "delta" in rule:
        beta = b.broadcast(widen(b, node.input(5)), (batch, length, heads))
        beta = split_heads(b, beta, heads)
    past = node.optional(3)
    start = past and of_shape(b, past, (batch, heads, size, v.shape[3]), "past_state")
    y, state = _recurrence(b, node, q, k, v, decay, beta, start)
    y = join_heads(b, y, node.input(0))
    return [y, b.cast(state, (past or y).dtype)]


@contrib(
    """GatedDeltaNet(query, key?, value?: F; cu_seqlens?: int32; decay?, beta?: F1;
    initial_state?, a_log?, dt_bias?: float; capture_count?, state_update_active?: int32)
    -> output, final_state?, state_update?""",
    update_rule="gated_delta",
    scale=0.0,
    qk_l2_norm=0,
    gate_activation="none",
    gate_lower_bound=-5.0,
    beta_activation="none",
    chunk_size=64,
    state_update_capacity=0,
)
def gated_delta_net(b: Builder, node: Node) -> list[Value]:
    """LinearAttention with its gates and norms fused in. The inputs are [batch, token, head,
    channel], and the state is [batch, head, value channel, key channel]."""
    if node.optional(3) or node.integer("state_update_capacity") or node.input(0).rank != 4:
        raise unsupported("packed sequences and state updates are not supported")
    rule = node.one_of("update_rule", *_UPDATE_RULES)

    def by_head(x: Value) -> Value:
        return b.transpose(b.cast(of_rank(x, 4, "an input"), F32), (0, 2, 1, 3))

    q, k, v = map(by_head, node.inputs(3))
    k = b.match(k, q.shape, "the key does not fit the query")
    if node.flag("qk_l2_norm"):
        q, k = (_unit_length(b, x) for x in (q, k))
    (batch, _, length, size), heads = q.shape, v.shape[1]

    def gate(index: int) -> Value:
        x = node.input(index)
        x = by_head(b.unsqueeze(x, 3) if x.rank == 3 else x)
        return of_shape(b, x, (batch, heads, length, 1 if x.shape[3] == 1 else size), "a gate")

    decay = _activated_decay(b, node, gate(4), size) if "gated" in rule else None
    beta = gate(5) if "delta" in rule else None
    if beta and node.one_of("beta_activation", "none", "sigmoid") == "sigmoid":
        beta = b.apply(Op.SIGMOID, beta)
    if start := node.optional(6):
        start = of_shape(b, start, (batch, heads, v.shape[3], size), "initial_state")
        start = b.transpose(start, (0, 1, 3, 2))
    y, state = _recurrence(b, node, q, k, v, decay, beta, start)
    y = b.cast(b.transpose(y, (0, 2, 1, 3)), node.input(0).dtype)
    return [y, b.transpose(state, (0, 1, 3, 2))]


def _unit_length(b: Builder, x: Value) -> Value:
    return b.div(x, b.apply(Op.SQRT, b.add(b.reduce(Op.ADD, b.mul(x, x), [3]), 1e-12)))


def _activated_decay(b: Builder, node: Node, x: Value, size: Dim) -> Value:
    """The logarithm of the decay, from a projection [batch, head, token, 1 or key channel]."""
    kind = node.one_of("gate_activation", "none", "softplus", "qwen", "sigmoid", "kda")
    if kind == "none":
        return x
    heads, bias = x.shape[1], node.input(8)
    rate = b.unsqueeze(b.apply(Op.EXP, of_shape(b, node.input(7), (heads,), "a_log")), 1, 2)
    width = 1 if bias.size == heads else size
    require_size(b, bias.size, heads * width, "dt_bias has the wrong size")
    x = b.add(x, b.reshape(bias, (heads, 1, width)))
    if kind in ("softplus", "qwen"):
        return b.mul(b.apply(Op.NEG, rate), softplus_of(b, x))
    return b.mul(b.apply(Op.SIGMOID, b.mul(rate, x)), node.number("gate_lower_bound"))


def _recurrence(
    b: Builder,
    node: Node,
    q: Value,
    k: Value,
    v: Value,
    log_decay: Value | None,
    beta: Value | None,
    start: Value | None,
) -> tuple[Value, Value]:
    """A loop over the tokens, which carries a matrix [key channel, value channel] for each head.

    It gives the scaled result and the last state. All else is [batch, head, token, channel].
    """
    (batch, queries, length, size), heads = q.shape, v.shape[1]
    if not isinstance(queries, int) or not isinstance(heads, int):
        raise unsupported("the number of heads must be fixed")
    outputs = max(heads, queries)
    q, k = _repeated(b, q, outputs), _repeated(b, k, heads)
    decay = log_decay and b.apply(Op.EXP, log_decay)
    start = b.cast(start or b.full((batch, heads, size, v.shape[3]), 0, q.dtype), q.dtype)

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
    return b.mul(b.move_axis(stacked, 0, 2), scale), state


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
    if size == 0:
        raise invalid("scale is empty")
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

"""Mixtures of experts. Each expert multiplies only the tokens that are routed to it."""

import math
from collections.abc import Callable

from compiler.frontend.block_weights import BlockWeights
from compiler.frontend.contrib import contrib
from compiler.frontend.idioms import clip, of_rank, of_shape, silu, unstack
from compiler.frontend.node import Node, invalid, unsupported
from compiler.frontend.operands import widen
from compiler.frontend.ops.activations import gelu
from compiler.frontend.ops.reductions import softmax
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import static

_ATTRIBUTES = {
    "k": 1,
    "normalize_routing_weights": 0,
    "use_sparse_mixer": 0,
    "activation_type": "relu",
    "activation_alpha": 1.0,
    "activation_beta": 0.0,
    "swiglu_fusion": 0,
    "swiglu_limit": math.inf,
    "swiglu_limit_after_activation": 0,
}

_Layer = Callable[[int, Value], Value]
"""Given an expert's number and its tokens, applies one of its linear layers."""


@contrib(
    """MoE(input: F; router_probs: F1; fc1_experts_weights, fc1_experts_bias?, fc2_experts_weights,
    fc2_experts_bias?, fc3_experts_weights?, fc3_experts_bias?: F) -> output""",
    **_ATTRIBUTES,
)
def mixture_of_experts(b: Builder, node: Node) -> Value:
    def layer(first: int) -> _Layer:
        weights = of_rank(node.input(first), 3, "the experts' weights")

        def apply(expert: int, x: Value) -> Value:
            y = b.matmul(x, b.transpose(_of_expert(b, node, weights, expert), (1, 0)))
            return _biased(b, node, y, first + 1, expert)

        return apply

    return _mix(b, node, layer(2), layer(4), layer(6) if node.optional(6) else None, None)


@contrib(
    """QMoE(input: F; router_probs: F1; fc1_experts_weights: T1; fc1_scales?: T2;
    fc1_experts_bias?: F; fc2_experts_weights: T1; fc2_scales?: T2; fc2_experts_bias?: F;
    fc3_experts_weights?: T1; fc3_scales?: T2; fc3_experts_bias?: F; fc1_zero_points?,
    fc2_zero_points?, fc3_zero_points?: T1; router_weights?: F1; fc1_global_scale?,
    fc2_global_scale?, fc1_act_scale?, fc2_act_scale?: float; fc1_act_block_scale?,
    fc2_act_block_scale?: T2) -> output""",
    **_ATTRIBUTES,
    **{f"fc{n}_expert_weight_bits": int | None for n in (1, 2, 3)},
    expert_weight_bits=4,
    block_size=0,
    quant_type="int",
    weights_prepacked=-1,
    accuracy_level=0,
)
def quantized_mixture_of_experts(b: Builder, node: Node) -> Value:
    node.one_of("quant_type", "int")
    if node.integer("weights_prepacked") > 0:
        raise unsupported("weights that are prepacked for a CUDA kernel are not supported")

    def layer(number: int) -> _Layer:
        first = 3 * number - 1
        bits = node.integer(f"fc{number}_expert_weight_bits", node.integer("expert_weight_bits"))
        codes, scales, zeros = node.input(first), node.input(first + 1), node.optional(10 + number)
        if zeros is not None and zeros.rank != 3:
            raise unsupported("zero points are supported only for blocks")
        if (shape := static(of_rank(codes, 3, "the experts' weights").shape)) is None or bits < 1:
            raise invalid("the experts' weights need a fixed shape and a positive number of bits")
        if (k := shape[2] * 8 // bits) == 0:
            raise invalid("the experts' weights are empty")
        block = node.integer("block_size") if scales.rank == 3 else 0

        def apply(expert: int, x: Value) -> Value:
            own_codes, own_scales = (_of_expert(b, node, x, expert) for x in (codes, scales))
            own_zeros = zeros and _of_expert(b, node, zeros, expert)
            sizes = {"bits": bits, "block": block if block > 0 else k, "k": k, "n": shape[1]}
            w = BlockWeights.from_inputs(b, own_codes, own_scales, own_zeros, **sizes)
            return _biased(b, node, b.matmul(x, w.decoded(b, x.dtype)), first + 2, expert)

        return apply

    third = layer(3) if node.optional(8) else None
    return _mix(b, node, layer(1), layer(2), third, node.optional(14))


def _of_expert(b: Builder, node: Node, x: Value, expert: int) -> Value:
    x = of_shape(b, x, (node.input(2).shape[0], *x.shape[1:]), "an input for each expert")
    return b.squeeze(b.slice(x, 0, expert, 1), 0)


def _biased(b: Builder, node: Node, y: Value, index: int, expert: int) -> Value:
    bias = node.optional(index)
    return b.add(y, _of_expert(b, node, bias, expert)) if bias else y


def _mix(
    b: Builder, node: Node, up: _Layer, down: _Layer, third: _Layer | None, given: Value | None
) -> Value:
    """`given` are the weights of the experts' results, if those are not the router's softmax."""
    x, experts = node.input(0), of_rank(node.input(2), 3, "the experts' weights").shape[0]
    if node.flag("use_sparse_mixer") or node.flag("swiglu_limit_after_activation"):
        raise unsupported("use_sparse_mixer and swiglu_limit_after_activation are not supported")
    if x.rank not in (2, 3) or not isinstance(experts, int) or node.positive("k") > experts:
        raise invalid("needs an input of 2 or 3 axes, and a fixed number of at least k experts")
    tokens = b.reshape(x, (dims.product(x.shape[:-1]), x.shape[-1]))
    logits = widen(b, of_shape(b, node.input(1), (tokens.shape[0], experts), "router_probs"))
    best = b.emit(p.TopK(node.integer("k"), True), logits)
    is_chosen = b.reduce(Op.MAX, b.equal(b.unsqueeze(best, 1), b.iota(experts, 1, 3)), [2], False)
    shares = widen(b, b.match(given, logits.shape)) if given else softmax(b, logits, [1])
    # QMoE takes the softmax of the chosen experts' logits alone.
    if node.flag("normalize_routing_weights") or (node.operator == "QMoE" and not given):
        shares = b.div(shares, b.reduce(Op.ADD, b.where(is_chosen, shares, 0), [1]))
    # All counts are found before the first expert runs, so the host waits for the device once.
    routes = [b.nonzero(mask) for mask in unstack(b, is_chosen, 1)]
    total = b.full(tokens.shape, 0, widen(b, x).dtype)
    for expert, rows in enumerate(routes):
        own = b.take(tokens, rows)
        hidden = _activated(b, node, up(expert, own), third and third(expert, own))
        y = widen(b, down(expert, hidden))
        y = b.mul(y, b.cast(b.take(b.slice(shares, 1, expert, 1), rows), y.dtype))
        total = b.emit(p.Scatter(Op.ADD), total, rows, b.match(y, own.shape))
    return b.cast(b.reshape(total, x.shape), x.dtype)


def _activated(b: Builder, node: Node, x: Value, linear: Value | None) -> Value:
    """`linear` is the result of the third layer, which multiplies the activation."""
    kind = node.one_of("activation_type", "relu", "gelu", "silu", "swiglu", "identity")
    if kind == "swiglu":
        if linear is None:
            rows, half = x.shape[0], x.shape[1] // 2
            pairing, axis = ((2, half), 1) if node.integer("swiglu_fusion") == 2 else ((half, 2), 2)
            x, linear = unstack(b, b.reshape(x, (rows, *pairing)), axis)
        limit = node.number("swiglu_limit")
        x, linear = b.minimum(x, limit), clip(b, linear, -limit, limit)
        gate = b.mul(x, b.apply(Op.SIGMOID, b.mul(x, node.number("activation_alpha"))))
        return b.mul(gate, b.add(linear, node.number("activation_beta")))
    match kind:
        case "relu":
            x = b.maximum(x, 0)
        case "silu":
            x = silu(b, x)
        case "gelu":
            x = gelu(b, node.part(x, approximate="tanh"))
    return x if linear is None else b.mul(x, linear)

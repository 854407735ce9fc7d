"""Mixtures of experts and recurrent layers, against ONNX Runtime."""

import numpy as np
import pytest

from tests.compiler.operators.nodes import MICROSOFT, OneNode, floats, integers, stored, symbolic

TOKENS = symbolic(floats(1, 5, 32), 0, 1)
ROUTER = symbolic(floats(5, 4, high=3) - np.float32([0, 0, 9, 0]), 0)
"""No token goes to the third expert."""
SWIGLU = {
    "activation_type": "swiglu",
    "swiglu_fusion": 1,
    "swiglu_limit": 1.5,
    "activation_alpha": 1.7,
    "activation_beta": 1.0,
}


def mixture(options):
    width = 32 if options["activation_type"] == "swiglu" else 16
    layers = floats(4, width, 32), floats(4, width), floats(4, 32, 16), floats(4, 32, high=2)
    return OneNode("MoE", TOKENS, ROUTER, *map(stored, layers), k=2, **options, **MICROSOFT)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity"])
def test_the_activations_of_experts(activation):
    mixture({"activation_type": activation}).matches_runtime()


def test_a_mixture_of_gated_experts(target):
    mixture({**SWIGLU, "normalize_routing_weights": 1}).matches_runtime(target)


@pytest.mark.parametrize("normalised", [0, 1])
@pytest.mark.parametrize(("bits", "block", "has_zeros"), [(4, 0, 0), (4, 16, 1), (8, 0, 0)])
def test_a_mixture_of_quantised_experts(bits, block, has_zeros, normalised):
    def layer(n):
        scales = floats(4, n, 2, high=2) if block else floats(4, n, high=2)
        return stored(integers(4, n, 4 * bits)), stored(scales / 2**bits), stored(floats(4, n))

    zeros = [stored(integers(4, n, 1)) for n in (64, 32) if has_zeros]
    operands = TOKENS, ROUTER, *layer(64), *layer(32), None, None, None, *zeros
    options = {"expert_weight_bits": bits, "normalize_routing_weights": normalised, **SWIGLU}
    options |= {"block_size": block} if block else {}
    OneNode("QMoE", *operands, k=2, **options, **MICROSOFT).matches_runtime()


@pytest.mark.parametrize(
    ("x", "past", "options"),
    [
        (floats(2, 4, 5), None, {}),
        (floats(2, 4, 1), floats(2, 4, 4), {"activation": "silu", "dilation": 2}),
        (floats(2, 5, 4), floats(2, 2, 4), {"channels_last": 1}),
    ],
)
def test_a_causal_convolution_carries_its_state(x, past, options, target):
    operands = symbolic(x), stored(floats(4, 1, 3)), stored(floats(4)), past
    node = OneNode("CausalConvWithState", *operands, outputs=2, **options, **MICROSOFT)
    node.matches_runtime(target)


def linear_attention(rule, queries=2, keys=2, decays=2):
    q, k, v = (symbolic(floats(2, 3, n), 0, 1) for n in (4 * queries, 4 * keys, 6))
    decay = floats(2, 3, decays, high=0) if "gated" in rule else None
    beta = floats(2, 3, 2, low=0) if "delta" in rule else None
    options = {"q_num_heads": queries, "kv_num_heads": 2, "update_rule": rule}
    operands = q, k, v, floats(2, 2, 4, 3), decay, beta
    return OneNode("LinearAttention", *operands, outputs=2, **options, **MICROSOFT)


@pytest.mark.parametrize("rule", ["linear", "gated", "delta"])
def test_the_rules_of_linear_attention(rule):
    linear_attention(rule).matches_runtime()


@pytest.mark.parametrize("sizes", [(4, 2, 2), (1, 1, 8)])
def test_linear_attention_with_shared_heads(sizes, target):
    linear_attention("gated_delta", *sizes).matches_runtime(target)


def gated_delta_net(decay, bias, magnitude=1.0, **options):
    q, k = (floats(2, 3, 2, 4, high=n) * np.float32(magnitude) for n in (1, 2))
    sequences = q, k, floats(2, 3, 4, 5), None, decay, floats(2, 3, 4, low=0)
    operands = [x if x is None else symbolic(x, 0, 1) for x in sequences] + [floats(2, 4, 5, 4)]
    operands += [] if bias is None else [stored(floats(4, high=2)), stored(bias)]
    return OneNode("GatedDeltaNet", *operands, outputs=2, **options, **MICROSOFT)


QWEN = {"gate_activation": "qwen", "beta_activation": "sigmoid", "qk_l2_norm": 1}


@pytest.mark.parametrize(
    "node",
    [
        gated_delta_net(floats(2, 3, 4), floats(4), **QWEN),
        gated_delta_net(floats(2, 3, 4), floats(4), magnitude=1e-6, **QWEN),
        gated_delta_net(floats(2, 3, 4, 4), floats(16), gate_activation="kda"),
        gated_delta_net(floats(2, 3, 4, high=0), None, scale=0.3),
        gated_delta_net(None, None, update_rule="delta"),
    ],
    ids=["qwen", "tiny keys", "kimi", "plain gates", "no decay"],
)
def test_gated_delta_net(node, target):
    node.matches_runtime(target)


X, Y = floats(2, 3, 8), floats(2, 3, 8, high=2)


@pytest.mark.parametrize(
    ("operator", "operands", "options"),
    [
        ("LinearAttentionGate", (X, floats(8), floats(8, high=0), Y), {"outputs": 2}),
        ("GatedRMSNorm", (X, floats(4), Y), {}),
        ("GatedRMSNorm", (X, floats(8), Y), {"activation": "sigmoid"}),
        ("GatedAdd", (X, Y, floats(2, 3, 1)), {}),
    ],
)
def test_gates(operator, operands, options):
    OneNode(operator, *operands, **options, **MICROSOFT).matches_runtime()


HEADS = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "linear"}
NO_CODES = stored(integers(2, 8, 0)), stored(floats(2, 8)), None


@pytest.mark.parametrize(
    ("operator", "operands", "options", "cause"),
    [
        ("LinearAttention", (X[..., :0], X, X), HEADS | {"outputs": 2}, "no channels"),
        ("LinearAttention", (X, X[..., :1], X), HEADS | {"outputs": 2}, "narrower than one head"),
        ("GatedRMSNorm", (X, floats(0), Y), {}, "scale is empty"),
        ("QMoE", (X, floats(6, 2), *NO_CODES, *NO_CODES), {}, "weights are empty"),
    ],
)
def test_a_layer_without_channels_is_invalid(operator, operands, options, cause):
    OneNode(operator, *operands, **options, **MICROSOFT).is_invalid(cause)

"""Attention with a quantiser on each operand and result of its products, as ONNX Runtime writes."""

import os

import numpy as np
import pytest

import compiler
from compiler.ir import primitives as p
from tests.compiler.checks import VERIFY, kernel_counts, noise, optimized
from tests.compiler.network import Network
from tests.compiler.passes.test_integers import steps
from tests.compiler.references import open_session

NAMED = os.environ.get("FARM_TEST_TARGET")
HEADS, SIZE = 2, 32
WIDTH = HEADS * SIZE
RESULT_SCALE = 0.021


def layer(length, mask=None, scores_zero=9):
    """One projection gives Q, K and V. The scores and the weights both saturate."""
    net = Network()

    def through(x, scale, zero):
        parameters = np.float32(scale), np.int8(zero)
        return net.DequantizeLinear(net.QuantizeLinear(x, *parameters), *parameters)

    x = through(net.input("x", [2, length, WIDTH]), 0.031, 3)
    projected = net.MatMul(x, net.DequantizeLinear(steps(WIDTH, 3 * WIDTH), np.float32(0.0023)))
    parts = net.Split(through(projected, 0.043, -7) + noise(3 * WIDTH) / 4, axis=2, outputs=3)
    q, k, v = (net.Reshape(each, np.int64([2, -1, HEADS, SIZE])) for each in parts)
    q = through(net.Transpose(q, perm=[0, 2, 1, 3]) * SIZE**-0.5, 0.0071, 5)
    k = through(net.Transpose(k, perm=[0, 2, 3, 1]), 0.037, -11)
    scores = through(net.MatMul(q, k), 0.041, scores_zero)
    weights = through(net.Softmax(scores if mask is None else scores + mask), 0.0013, -128)
    result = net.MatMul(weights, through(net.Transpose(v, perm=[0, 2, 1, 3]), 0.039, 0))
    return net.model(net.QuantizeLinear(result, np.float32(RESULT_SCALE), np.int8(2)))


def causal(length):
    return np.triu(np.full((length, length), -np.inf, np.float32), 1)


def padding(length):
    return np.float32(np.arange(length) % 5 == 4) * np.finfo(np.float32).min


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("card", ["sm_90", "gfx942"])
def test_it_is_fused_and_its_quantisers_need_no_kernels(card, precision):
    assert kernel_counts(layer(150), precision, card) == {"map": 1, "matmul": 1, "attention": 1}


def test_it_is_fused_at_an_open_length_and_without_a_zero_point():
    nodes = optimized(layer("length", scores_zero=0)).nodes
    (op,) = [node.op for node in nodes if isinstance(node.op, p.Attention)]
    assert op.weight_steps == pytest.approx((1 / 0.0013, 255))


@pytest.mark.parametrize(
    ("card", "length", "mask"),
    [
        ("sm_90", 150, causal(150)),
        ("gfx942", 150, padding(150)),
        pytest.param("sm_80", "length", None, marks=pytest.mark.slow),
    ],
    ids=["causal", "padding", "open length"],
)
def test_the_weights_are_rounded_as_the_model_rounds_them(card, length, mask):
    """Leaving the weights unrounded would move most results to another step."""
    model, feed = layer(length, mask), {"x": noise(2, 150, WIDTH)}
    (actual,) = compiler.compile(model, NAMED or f"sim:{card}", options=VERIFY).run(feed)
    (expected,) = open_session(model).run(None, feed)
    assert len(np.unique(expected)) > 50
    assert np.mean(actual != expected) < 0.01

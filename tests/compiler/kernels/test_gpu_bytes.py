"""8-bit integers on a GPU's matrix cores: exact sums, and activations that stay bytes."""

import os
import re

import numpy as np
import onnx
import pytest

import compiler
from compiler.codegen.family import by_cost
from compiler.codegen.gpu.gemm.tiled import TiledConfig
from compiler.codegen.gpu.gemm.warp_specialized import WarpSpecializedConfig
from compiler.hardware.architectures import MmaKind
from compiler.pipeline import compile_with
from tests.compiler.checks import VERIFY, kernel_counts, launches, noise
from tests.compiler.kernels.test_gpu_gemm import first, having, machine_code
from tests.compiler.network import Network
from tests.compiler.passes.test_integers import operand_types, steps
from tests.compiler.references import open_session

NAMED = os.environ.get("FARM_TEST_TARGET")
CARDS = ["sm_80", "gfx90a", "gfx942", "gfx1100", "gfx1201"]


def assert_exact(choose, model, card, feed):
    program = compile_with(choose, model, NAMED or f"sim:{card}", "fp32", None, VERIFY)
    expected = open_session(model).run(None, feed)
    for actual, wanted in zip(program.run(feed), expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def both_signs():
    """A matmul of uint8 and a convolution of int8, whose sums go beyond what fp32 holds."""
    net = Network()
    x, image = net.input("x", [70, 2100], np.uint8), net.input("image", [2, 40, 7, 9], np.int8)
    weights = steps(2100, 24)
    weights[:, 0] = -128
    sums = net.MatMulInteger(x, weights), net.ConvInteger(image, steps(24, 40, 3, 3), pads=[1] * 4)
    feed = {"x": steps(70, 2100, dtype=np.uint8) | 0x81, "image": steps(2, 40, 7, 9)}
    return net.model(*sums), feed


@pytest.mark.parametrize("card", CARDS)
def test_each_card_multiplies_bytes_exactly(card):
    model, feed = both_signs()
    assert operand_types(model, card) == ["int8" if card.startswith("gfx9") else "uint8", "int8"]
    assert_exact(by_cost, model, card, feed)


HOPPER_KERNELS = {
    "multistage": first(TiledConfig, lambda c: c.mma is MmaKind.WARPGROUP and c.warps_k == 2),
    "warp-specialised": having(tile_n=32, consumers=1),
}


@pytest.mark.parametrize("kernel", HOPPER_KERNELS)
def test_wgmma_multiplies_bytes_exactly(kernel):
    model, feed = both_signs()
    assert_exact(HOPPER_KERNELS[kernel], model, "sm_90", feed)


def test_neighbouring_taps_share_a_tile_of_bytes():
    net, inputs = Network(), {"few": 32, "many": 144}
    feed = {name: steps(1, n, 5, 21, dtype=np.uint8) for name, n in inputs.items()}
    sums = [
        net.ConvInteger(
            net.input(name, x.shape, np.uint8), steps(16, x.shape[1], 2, 3), pads=[1] * 4
        )
        for name, x in feed.items()
    ]
    choose = first(WarpSpecializedConfig, lambda c: c.step.halo and c.tile_n == 32)
    assert_exact(choose, net.model(*sums), "sm_90", feed)


def test_a_strided_first_layer_pads_with_its_zero_point():
    net = Network()
    x, weights = net.input("x", ["N", 3, 12, "W"], np.uint8), steps(32, 3, 7, 7)
    model = net.model(net.ConvInteger(x, weights, np.uint8(114), pads=[3] * 4, strides=[2, 2]))
    assert kernel_counts(model) == {"map": 1, "conv": 1}
    feed = {"x": steps(2, 3, 12, 23, dtype=np.uint8)}
    assert_exact(having(tile_n=32, consumers=1), model, "sm_90", feed)


@pytest.mark.parametrize("card", ["gfx942", pytest.param("sm_80", marks=pytest.mark.slow)])
def test_zero_points_that_only_the_run_knows_are_folded_exactly(card):
    net = Network()
    q, _, zero = net.DynamicQuantizeLinear(net.input("x", ["N", 6, 5, 20]), outputs=3)
    by_matrix = net.MatMulInteger(q, steps(20, 9, dtype=np.uint8), zero, np.uint8(100))
    grouped = net.ConvInteger(q, steps(10, 3, 3, 3), zero, pads=[1] * 4, group=2)
    window = {"pads": [1, 0, 2, 1], "strides": [1, 2], "dilations": [2, 1]}
    offset = net.ConvInteger(q, steps(5, 6, 2, 3, dtype=np.uint8), zero, np.uint8(9), **window)
    model = net.model(by_matrix, grouped, offset)
    assert set(operand_types(model, card)) <= {"int8", "uint8"}
    assert_exact(by_cost, model, card, {"x": noise(2, 6, 5, 20) + 0.7})


def residual_block(shape, dtype, scale):
    """In QDQ form, as ONNX Runtime writes it: each ReLU is left to the quantiser that follows."""
    net, low, channels = Network(), np.iinfo(dtype).min, shape[1]

    def through(x, zero):
        parameters = np.float32(scale), dtype(low + zero)
        return net.DequantizeLinear(net.QuantizeLinear(x, *parameters), *parameters)

    def conv(x, size, group=1):
        weights = steps(channels, channels // group, size, size) // 32
        scales = np.float32(scale * 2.0 ** (np.arange(channels) % 2))
        bias = np.float32(steps(channels) * scale / 4)
        w = net.DequantizeLinear(weights, scales, np.zeros(channels, np.int8), axis=0)
        return net.Conv(x, w, bias, pads=[size // 2] * 4, group=group)

    x = through(net.input("x", shape), 77)
    x = through(net.MaxPool(through(conv(x, 3), 0), kernel_shape=[3, 3], pads=[1] * 4), 0)
    y = through(conv(through(conv(x, 3), 0), 3, group=channels), 0)
    y = through(through(conv(y, 1), 131) + through(conv(x, 1), 128), 0)
    return net.model(net.QuantizeLinear(conv(y, 1), np.float32(scale), dtype(low + 101)))


@pytest.mark.parametrize(("card", "dtype"), [("sm_90", np.int8), ("gfx942", np.uint8)])
def test_requantisation_rounds_ties_to_even_and_saturates(card, dtype):
    """With scales that are powers of two, nothing but the quantisers rounds, and ties are many."""
    model = residual_block([1, 16, 6, 5], dtype, 1 / 8)
    assert_exact(by_cost, model, card, {"x": 4 * noise(1, 16, 6, 5)})


def test_a_thread_stores_sixteen_bytes_at_once_up_to_a_ragged_edge():
    net = Network()
    sums = net.MatMulInteger(net.input("x", [70, 32], np.int8), steps(32, 144))
    model = net.model(
        net.QuantizeLinear(net.to_float(sums) + noise(144).round(), 256.0, np.int8(3))
    )
    assert_exact(having(tile_n=128, run_n=16), model, "sm_90", {"x": steps(70, 32)})


def test_a_product_is_rounded_to_fp32_before_it_is_quantised():
    """That makes ties of 5, 15 and 25 times 0.1, which a fused multiply-add would miss."""
    net, one, zero = Network(), np.float32(1), np.int8(0)
    x, w = net.input("x", [64, 1], np.int8), np.ones((1, 8), np.int8)
    y = net.QLinearMatMul(x, np.float32(0.1), zero, w, one, zero, one, np.int8(3))
    assert_exact(by_cost, net.model(y), "sm_80", {"x": np.arange(64, dtype=np.int8)[:, None]})


def test_layers_that_differ_only_in_their_scales_share_kernels():
    one, other = (residual_block([8, 64, 28, 28], np.int8, scale) for scale in (0.1, 0.07))
    assert [x.kernel for x in launches(one)] == [x.kernel for x in launches(other)]


@pytest.mark.slow
def test_scales_that_are_folded_move_few_steps():
    model, feed = residual_block([1, 16, 6, 5], np.int8, 0.0937), {"x": 3 * noise(1, 16, 6, 5)}
    (actual,) = compiler.compile(model, NAMED or "sim:sm_80", options=VERIFY).run(feed)
    (expected,) = open_session(model).run(None, feed)
    assert len(np.unique(expected)) > 50
    assert np.mean(actual != expected) < 0.01


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_activations_stay_bytes_between_layers(dtype):
    model = residual_block([8, 64, 28, 28], dtype, 0.1)
    assert kernel_counts(model) == {"map": 1, "conv": 5, "pool": 1, "direct": 1}
    assert {x.dtype.itemsize for each in launches(model) for x in each.written} == {1}


@pytest.mark.slow
def test_an_int8_epilogue_has_no_division_and_no_slow_conversion():
    listings = machine_code(by_cost, residual_block([32, 128, 28, 28], np.int8, 0.1))
    assert any("F2IP" in code for code in listings)
    for code in listings:
        assert "IGMMA" in code
        # The tile scheduler has a few, for its integer divisions.
        assert len(re.findall(r"\b(MUFU|FRND|I2F|F2I)\b", code)) < 16


def rectified_bytes():
    """The ReLU's result is quantised as it is, to each type."""
    net = Network()
    x, one, outputs = net.input("x", [64, 64], np.int8), np.array(1, np.float32), []
    for n, dtype in ((64, np.uint8), (32, np.int8)):
        sums = net.Cast(net.MatMulInteger(x, steps(64, n)), to=onnx.TensorProto.FLOAT)
        rectified = net.Relu(net.Mul(sums, np.array(1 / 256, np.float32)))
        outputs.append(net.QuantizeLinear(rectified, one, np.array(0, dtype)))
    return net.model(*outputs)


@pytest.mark.slow
def test_a_relu_before_a_quantiser_is_exact():
    assert_exact(by_cost, rectified_bytes(), "sm_90", {"x": steps(64, 64)})


def test_no_relu_is_folded_into_a_conversion_to_unsigned_bytes():
    """The assembler would do that, and the instruction is illegal on Hopper."""
    code = "".join(machine_code(by_cost, rectified_bytes()))
    assert "F2IP.U8" in code
    assert not re.search(r"F2IP\.U8\S*RELU", code)

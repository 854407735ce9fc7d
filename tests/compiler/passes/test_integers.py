"""Quantised products add exactly, as in int32, however the model spells them."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import compiler
from compiler.hardware.processors import LEVELS
from compiler.ir import primitives as p
from compiler.ir.gemm import Gemm
from tests.compiler.checks import (
    VERIFY,
    assert_right,
    kernel_counts,
    launches,
    noise,
    optimized,
    optimized_for,
)
from tests.compiler.network import Network
from tests.compiler.references import open_session

TARGETS = ["ref", "cpu", "sim:sm_80", "sim:gfx942"]


def steps(*shape, dtype=np.int8):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


def through_uint8(net, x):
    parameters = 0.03, np.uint8(120)
    return net.DequantizeLinear(net.QuantizeLinear(x, *parameters), *parameters)


def dequantised(net, weights, axis):
    scales = np.linspace(0.01, 0.02, weights.shape[axis], dtype=np.float32)
    return net.DequantizeLinear(weights, scales, steps(len(scales)) // 16, axis=axis)


def operand_types(model, card=None):
    """In which each product multiplies, on `ref` or on a card."""
    nodes = optimized(model, "fp32", card).nodes
    products = [node for node in nodes if isinstance(node.op, p.Contraction)]
    return [Gemm(node).dtype.name for node in products]


def conv(net, x):
    return net.Conv(x, dequantised(net, steps(12, 8, 3, 3), 0), noise(12), pads=[1] * 4)


def depthwise(net, x):
    return net.Conv(x, dequantised(net, steps(8, 1, 3, 3), 0), group=8)


def matmul(net, x):
    return net.MatMul(x, dequantised(net, steps(6, 10), 1))


def gemm(net, x):
    return net.Gemm(net.Flatten(x), dequantised(net, steps(10, 240), 0), noise(10), transB=1)


def scores(net, x):
    return net.MatMul(x, net.Transpose(x, perm=[0, 1, 3, 2]))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layer", [conv, depthwise, matmul, gemm, scores])
def test_a_product_between_quantisers_is_one_of_integers(layer, target):
    net = Network()
    model = net.model(layer(net, through_uint8(net, net.input("x", ["N", 8, 5, 6]))))
    assert operand_types(model) == ["int32"]
    assert_right(model, target, "fp32", {"x": noise(2, 8, 5, 6)})


@pytest.mark.parametrize("case", ["float input", "a scale for each term"])
def test_other_products_get_their_weights_as_constant_floats(case):
    net = Network()
    x = net.input("x", [4, 6])
    x, axis = (x, 1) if case == "float input" else (through_uint8(net, x), 0)
    model = net.model(net.MatMul(x, dequantised(net, steps(6, 10), axis)))
    (product,) = [n for n in optimized(model, "fp32").nodes if isinstance(n.op, p.MatMul)]
    assert isinstance(product.inputs[1].op, p.Constant)
    assert product.inputs[1].dtype == np.float32
    assert_right(model, "cpu", "fp32", {"x": noise(4, 6)})


@pytest.mark.parametrize("card", ["sm_80", "gfx942"])
def test_quantised_queries_and_keys_get_the_fused_attention(card):
    net = Network()
    x = through_uint8(net, net.input("x", [1, 2, "S", 20]))
    model = net.model(net.MatMul(net.Softmax(scores(net, x) * 0.125), x))
    counts = kernel_counts(model, "fp16", card)
    assert (counts["attention"], counts.get("matmul")) == (1, None)
    # The sums of the steps are far beyond fp16's range.
    assert_right(model, f"sim:{card}", "fp16", {"x": noise(1, 2, 70, 20) * 3})


def recurrent(net, x):
    w, r = (dequantised(net, steps(1, 24, 6) // n, 1) for n in (4, 5))
    return net.LSTM(x, w, r, hidden_size=6)


def branch_in_a_loop(net, x):
    w = dequantised(net, steps(6, 6) // 4, 1)

    def body():
        turn, proceed = net.input("turn", [], np.int64), net.input("proceed", [], np.bool_)
        state = net.input("state", [4, 2, 6])
        then = net.subgraph(lambda: [net.MatMul(state, net.Transpose(w))])
        otherwise = net.subgraph(lambda: [net.MatMul(state, w)])
        return [proceed, net.If(net.Less(turn, 1), then_branch=then, else_branch=otherwise)]

    return net.Loop(3, None, x, body=net.subgraph(body))


@pytest.mark.parametrize("layer", [recurrent, branch_in_a_loop])
def test_weights_dequantised_outside_a_region_are_constants_in_it(layer):
    net = Network()
    model = net.model(layer(net, net.input("x", [4, 2, 6])))
    products = [n for n in optimized(model, "fp32").walk() if isinstance(n.op, p.MatMul)]
    assert [type(node.inputs[1].op) for node in products] == [p.Constant] * 2
    for target in ("ref", "cpu", "sim:sm_80"):
        assert_right(model, target, "fp32", {"x": noise(4, 2, 6)})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_winograd_takes_floats_that_are_held_as_integers(dtype):
    net = Network()
    weights = net.to_float(np.maximum(steps(32, 16, 3, 3, dtype=dtype), np.iinfo(dtype).min or 1))
    model = net.model(net.Conv(net.input("x", [1, 16, 12, 12]), weights, pads=[1] * 4))
    assert_right(model, "cpu", "fp32", {"x": noise(1, 16, 12, 12)})


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_qdq_sum_is_exact_where_floats_would_lose_it(target, precision):
    """The first half of the terms adds up to over 2**24, and the second takes it away again."""
    half = np.full((1100, 3), 127, np.int8)
    weights = np.concatenate([half, np.int8([[1, 2, 3]]), -half])
    net = Network()
    x = net.DequantizeLinear(net.input("x", [2, len(weights)], np.uint8), 0.5)
    model = net.model(net.MatMul(x, net.DequantizeLinear(weights, 0.25)))
    program = compiler.compile(model, target, precision, options=VERIFY)
    (y,) = program.run({"x": np.full((2, len(weights)), 255, np.uint8)})
    np.testing.assert_array_equal(y, np.float32([[1, 2, 3]] * 2) * 255 / 8)


@pytest.mark.parametrize(
    ("depth", "expected"),
    [(256, ["float16"]), (512, ["float16"] * 2), (4096, ["int32"])],
    ids=["whole", "in parts", "too deep"],
)
def test_matrix_cores_take_only_the_sums_that_fp32_holds(depth, expected):
    """Products of two activations are multiplied as fp16."""
    net = Network()
    x, w = net.input("x", [3, depth], np.uint8), net.input("w", [depth, 5], np.uint8)
    model, weights = net.model(net.MatMulInteger(x, w)), np.full((depth, 5), 255, np.uint8)
    assert operand_types(model, "sm_80") == expected
    assert operand_types(model, "gfx1030") == ["int32"]
    x = steps(3, depth, dtype=np.uint8) | 0xF0
    (y,) = compiler.compile(model, "sim:sm_80", options=VERIFY).run({"x": x, "w": weights})
    np.testing.assert_array_equal(y, x.astype(np.int32) @ weights)


@pytest.mark.parametrize("card", ["sm_80", "gfx1030"])
@pytest.mark.parametrize(("zero", "held"), [(0, "int8"), (3, "int16")])
@pytest.mark.parametrize("quantises_input", [False, True])
def test_large_weights_are_not_widened_before_they_go_to_the_device(
    quantises_input, zero, held, card
):
    net = Network()
    x, weights = net.input("x", [4, 96]), steps(80, 96)
    x = through_uint8(net, x) if quantises_input else x
    model = net.model(net.Gemm(x, net.DequantizeLinear(weights, 0.5, np.int8(zero)), transB=1))
    buffers = [each for launch in launches(model, "fp32", card) for each in launch.buffers]
    large = [x.contents for x in buffers if x.contents is not None and x.contents.size > 96]
    multiplies_bytes = quantises_input and card == "sm_80"
    assert [each.dtype.name for each in large] == ["int8" if multiplies_bytes else held]
    for target in ("ref", "cpu", f"sim:{card}"):
        assert_right(model, target, "fp32", {"x": noise(4, 96)})


SHORT_TYPES = [np.int8, ml_dtypes.int4, ml_dtypes.uint4]


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", SHORT_TYPES)
def test_weights_scaled_by_blocks_keep_their_width_on_the_device(dtype, has_zeros):
    net = Network()
    zeros = steps(3, 80, dtype=dtype) if has_zeros else None
    w = net.DequantizeLinear(steps(96, 80, dtype=dtype), noise(3, 80), zeros, axis=0, block_size=32)
    model = net.model(net.MatMul(net.input("x", [4, 96]), w), opset=21)
    buffers = {each for launch in launches(model, "fp32", "sm_80") for each in launch.buffers}
    # The 80 columns take two whole panels.
    bits = ml_dtypes.iinfo(dtype).bits
    assert max(each.bytes for each in buffers if each.contents is not None) == 96 * 128 * bits // 8
    for target, precision in [("ref", "fp32"), ("cpu", "fp32"), ("sim:sm_80", "fp16")]:
        assert_right(model, target, precision, {"x": noise(4, 96)})


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("quantises_input", [False, True])
@pytest.mark.parametrize("dtype", SHORT_TYPES[1:])
def test_large_four_bit_weights_are_multiplied(dtype, quantises_input, target):
    net = Network()
    x = net.input("x", [1, 32, 6, 6])
    x = through_uint8(net, x) if quantises_input else x
    w = net.DequantizeLinear(steps(64, 8, 3, 3, dtype=dtype), noise(64), axis=0)
    rows = net.DequantizeLinear(steps(70, 1152, dtype=dtype), 0.5)
    outputs = net.Conv(x, w, group=4), net.Gemm(net.Flatten(x), rows, transB=1)
    assert_right(net.model(*outputs, opset=21), target, "fp32", {"x": noise(1, 32, 6, 6)})


@pytest.mark.parametrize("target", ["cpu", "sim:sm_80"])
def test_quantised_weights_alone_cost_fp32_no_digits(target):
    net = Network()
    x, feed = net.input("x", [1, 32, 12, 12]), {"x": noise(1, 32, 12, 12)}
    model = net.model(net.Conv(x, dequantised(net, steps(24, 32, 3, 3), 0), pads=[1] * 4))
    (y,), (expected,) = (
        compiler.compile(model, target).run(feed),
        open_session(model).run(None, feed),
    )
    assert np.linalg.norm(y - expected) < 2e-6 * np.linalg.norm(expected)


def test_integers_that_fp16_cannot_hold_stay_off_the_matrix_cores():
    net = Network()
    x = net.Cast(net.input("x", [3, 4], np.int16), to=6)
    assert operand_types(net.model(net.MatMul(x, np.eye(4, dtype=np.int32))), "sm_80") == ["int32"]


VNNI = LEVELS["avx512-vnni"].architecture


def types_with_vnni(model):
    nodes = optimized_for(model, "fp32", VNNI).nodes
    return [Gemm(node).dtype.name for node in nodes if isinstance(node.op, p.Contraction)]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("operator", "weights_zero", "multiplied"),
    [
        ("MatMulInteger", 0, "uint8"),
        ("MatMulInteger", 9, "uint8"),
        ("ConvInteger", 0, "uint8"),
        ("ConvInteger", 9, "int16"),
    ],
)
def test_bytes_are_multiplied_exactly_whatever_the_zero_points(
    operator, weights_zero, multiplied, dtype
):
    """The input's zero point is known only to the run, and is what a convolution pads with."""
    net, is_conv = Network(), operator == "ConvInteger"
    x, zero = net.input("x", ["N", 6, 5, 203], dtype), net.input("zero", [], dtype)
    w = steps(10, 3, 3, 31) if is_conv else steps(203, 21)
    options = {"pads": [1, 0, 1, 2], "group": 2} if is_conv else {}
    model = net.model(getattr(net, operator)(x, w, zero, np.int8(weights_zero), **options))
    assert types_with_vnni(model) == [multiplied]
    feed = {"x": steps(2, 6, 5, 203, dtype=dtype), "zero": np.array(77, dtype)}
    expected = compiler.compile(model, "ref").run(feed)
    np.testing.assert_array_equal(
        compiler.compile(model, "cpu", options=VERIFY).run(feed), expected
    )


@pytest.mark.parametrize(
    ("scale", "zero", "roundings"), [(0.03, 120, 1), (0.04, 120, 2), (0.03, 9, 2)]
)
def test_a_view_between_equal_quantisers_moves_the_integers(scale, zero, roundings):
    net = Network()
    moved = net.Transpose(through_uint8(net, net.input("x", [4, 96])))
    model = net.model(net.QuantizeLinear(moved, scale, np.uint8(zero)))
    nodes = optimized(model, "fp32", None).nodes
    assert [node.op for node in nodes].count(p.Elementwise(p.Op.ROUND)) == roundings
    assert_right(model, "ref", "fp32", {"x": 3 * noise(4, 96)})


def test_the_parts_of_a_concat_are_quantised_before_it():
    net = Network()
    joined = net.Concat(net.input("x", [4, 5]), net.input("y", [4, 3]), axis=1)
    model = net.model(net.QuantizeLinear(joined, 0.03, np.uint8(120)))
    assert isinstance(optimized(model, "fp32", None).results[0].op, p.Concat)
    assert_right(model, "cpu", "fp32", {"x": noise(4, 5), "y": noise(4, 3)})


def test_a_mask_of_the_least_float_is_not_divided_by_a_quantisers_scale():
    """The quotient would be infinite, and every position that is not masked would be NaN."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[4, 4] x, float[4, 4] mask) => (int8[] y)
        <float cap = {3}, float least = {-3.4e38}, float scale = {0.05}, int8 zero = {0}> {
            scores = MatMul(x, x) bounded = Tanh(scores) capped = Mul(bounded, cap)
            bias = Mul(mask, least) masked = Add(capped, bias)
            y = QuantizeLinear(masked, scale, zero) }""")
    feed = {"x": noise(4, 4), "mask": np.eye(4, dtype=np.float32)}
    (actual,) = compiler.compile(model, "sim:gfx942").run(feed)
    np.testing.assert_array_equal(actual, open_session(model).run(None, feed)[0])

import numpy as np
import pytest
from onnx import helper

from compiler.frontend.ops.packed import FORMATS
from tests.compiler.operators.nodes import OneNode, floats, integers, stored, symbolic

MICROSOFT = {"domain": "com.microsoft", "opset": 1}
ONE_STEP = 1
"""ONNX Runtime orders some float operations differently, which can tip a rounding."""


def parameters(scale, zero, dtype=np.uint8):
    return stored(scale, np.float32), stored(zero, dtype)


def operand(*shape, scale=0.03, zero=100, dtype=np.uint8):
    return symbolic(integers(*shape, dtype=dtype), 0), *parameters(scale, zero, dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("operator", ["QLinearAdd", "QLinearMul"])
def test_binary_operators_broadcast(operator, dtype, target):
    operands = *operand(2, 3, 8, dtype=dtype), *operand(3, 1, scale=0.0171, zero=7, dtype=dtype)
    node = OneNode(operator, *operands, *parameters(0.0613, 20, dtype), **MICROSOFT)
    node.matches_runtime(target)


def test_a_scale_that_is_not_fp32_is_named():
    x, _, zero = operand(2, 3)
    operands = x, stored(0.5, np.float16), zero, *parameters(0.1, 0)
    OneNode("QLinearSigmoid", *operands, **MICROSOFT).is_invalid("'X_scale'.*float16")


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        ("QLinearSigmoid", {}),
        ("QLinearLeakyRelu", {"alpha": 0.2}),
        ("QLinearGlobalAveragePool", {"channels_last": 0}),
        ("QLinearGlobalAveragePool", {"channels_last": 1}),
        ("QLinearAveragePool", {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "strides": [2, 2]}),
        ("QLinearAveragePool", {"kernel_shape": [2, 2], "channels_last": 1}),
        (
            "QLinearAveragePool",
            {"kernel_shape": [3, 3], "strides": [3, 3], "ceil_mode": 1, "count_include_pad": 1},
        ),
    ],
)
def test_unary_operators(operator, attributes, target):
    node = OneNode(
        operator, *operand(2, 3, 5, 6), *parameters(0.0137, 30), **MICROSOFT, **attributes
    )
    node.matches_runtime(target)


def test_softmax():
    node = OneNode("QLinearSoftmax", *operand(4, 9), *parameters(1 / 256, 0), axis=-1, **MICROSOFT)
    node.model.graph.node[0].attribute.append(helper.make_attribute("opset", 13))
    node.matches_runtime(tolerance=ONE_STEP)


def test_concat_and_where_rescale_each_part(target):
    result, parts = parameters(0.0413, 90), (*operand(2, 3), *operand(2, 3, scale=0.011, zero=3))
    OneNode("QLinearConcat", *result, *parts, axis=1, **MICROSOFT).matches_runtime(target)
    OneNode("QLinearWhere", floats(2, 3) > 0, *parts, *result, **MICROSOFT).matches_runtime(target)


@pytest.mark.parametrize("result", [(), parameters(0.31, 120)], ids=["float", "quantised"])
def test_gemm_with_a_scale_for_each_column(result, target):
    w = (
        stored(integers(5, 16, dtype=np.int8)),
        *parameters(floats(5, low=0.01, high=0.02), [0] * 5, np.int8),
    )
    bias = stored(integers(5, dtype=np.int16), np.int32)
    node = OneNode("QGemm", *operand(3, 16), *w, bias, *result, transB=1, alpha=0.5, **MICROSOFT)
    node.matches_runtime(target)


def test_conv_with_a_scale_for_each_filter_pads_with_the_zero_point(target):
    w = (
        stored(integers(6, 2, 3, 3, dtype=np.int8)),
        *parameters(floats(6, low=0.01, high=0.02), [0] * 6, np.int8),
    )
    bias = stored(integers(6, dtype=np.int16), np.int32)
    operands = *operand(2, 4, 6, 5), *w, *parameters(0.21, 120), bias
    OneNode("QLinearConv", *operands, group=2, pads=[1, 1, 1, 1]).matches_runtime(target)


def test_products_are_exact_beyond_the_reach_of_fp32(target):
    x, w = np.full((2, 2001), 255, np.uint8), np.full((2001, 3), 253, np.uint8)
    OneNode("MatMulInteger", x, w).gives(np.full((2, 3), 2001 * 255 * 253, np.int32), target=target)


def test_zero_points_for_each_row_and_column():
    x, w, rows, columns = integers(3, 8), integers(8, 3), integers(3), integers(3)[::-1]
    expected = (x.astype(np.int32) - rows[:, None]) @ (w.astype(np.int32) - columns)
    OneNode("MatMulInteger", x, w, rows, columns).gives(expected)


def test_products_that_end_in_floats(target):
    w, (scale, zero) = stored(integers(16, 5)), parameters(floats(5, low=0.01, high=0.02), [9] * 5)
    x, x_scale, x_zero = operand(2, 3, 16)
    operands = x, w, x_scale, scale, x_zero, zero, floats(5)
    OneNode("MatMulIntegerToFloat", *operands, **MICROSOFT).matches_runtime(target)
    operands = floats(2, 3, 16), w, scale, zero, floats(5)
    OneNode("DynamicQuantizeMatMul", *operands, **MICROSOFT).matches_runtime(target)


def test_the_last_block_may_be_short(target):
    scale, zero = floats(3, 3, low=0.01, high=0.02), integers(3, 3)
    for operator, x in ("QuantizeLinear", floats(3, 10)), ("DequantizeLinear", integers(3, 10)):
        OneNode(operator, symbolic(x), scale, zero, block_size=4).matches_runtime(target)


def test_a_vector_takes_a_scale_whose_one_element_is_not_declared():
    node = OneNode("DequantizeLinear", np.int8([1, -2]), symbolic(np.float32([0.5])))
    node.gives(np.float32([0.5, -1]))


def test_quantising_saturates_and_rounds_halves_to_even(target):
    x = np.float32([-np.inf, -1e30, 0.5, 1.5, 2.5, 1e30, np.inf])
    node = OneNode("QuantizeLinear", x, *parameters(1, 1, np.int8))
    node.gives(np.int8([-128, -128, 1, 3, 3, 127, 127]), target=target)


@pytest.mark.parametrize("name", FORMATS)
def test_packed_blocks(name):
    elements, size, _ = FORMATS[name]
    data = integers(3 * size)
    # Without the top bit of its exponent, no scale is infinite or NaN.
    data[1::2] &= 0xBF
    node = OneNode("DequantizePacked", data, opset=29, format=name, shape=[3, elements])
    node.matches_standard(tolerance=0)

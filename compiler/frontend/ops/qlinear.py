"""The quantised operators of the com.microsoft domain, which ONNX Runtime's quantiser writes.

A quantised operand is three inputs in a row: the integers, their scale and their zero point.
"""

from dataclasses import replace

from compiler.frontend.contrib import contrib
from compiler.frontend.idioms import of_rank
from compiler.frontend.node import Node, invalid
from compiler.frontend.ops.convolution import CONV_ATTRIBUTES, WINDOW_ATTRIBUTES
from compiler.frontend.ops.pooling import average_pool, max_pool
from compiler.frontend.ops.quantization import (
    dequantized,
    dynamically_quantized,
    integer_matmul,
    per_row,
    per_tensor,
    qlinear_conv,
    quantized,
    requantized,
)
from compiler.frontend.ops.reductions import mean, softmax
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import F32, I32

_UNARY = "(X: Q; X_scale: float; X_zero_point?: Q; Y_scale: float; Y_zero_point?: Q) -> Y"
_BINARY = """(A: Q; A_scale: float; A_zero_point?, B: Q; B_scale: float; B_zero_point?: Q;
    C_scale: float; C_zero_point?: Q) -> C"""


def _real(b: Builder, node: Node, first: int) -> Value:
    """The floats that the quantised operand at input `first` stands for."""
    scale, zero = b.reshape(node.input(first + 1), ()), node.optional(first + 2)
    return dequantized(b, node.input(first), scale, None if zero is None else b.reshape(zero, ()))


def _result(b: Builder, node: Node, y: Value, first: int, like: int = 0) -> Value:
    """`y` with the scale at input `first` and the zero point after it, typed as input `like`."""
    steps, zero = b.div(y, b.reshape(node.input(first), ())), node.optional(first + 1)
    zero = None if zero is None else b.reshape(zero, ())
    return quantized(b, steps, zero, node.input(like).dtype)


@contrib("QLinearAdd" + _BINARY)
@contrib("QLinearMul" + _BINARY)
def binary(b: Builder, node: Node) -> Value:
    op = Op.ADD if node.operator == "QLinearAdd" else Op.MUL
    return _result(b, node, b.apply(op, _real(b, node, 0), _real(b, node, 3)), 6)


@contrib("QLinearSigmoid" + _UNARY)
def sigmoid(b: Builder, node: Node) -> Value:
    return _result(b, node, b.apply(Op.SIGMOID, _real(b, node, 0)), 3)


@contrib("QLinearLeakyRelu" + _UNARY, alpha=0.01)
def leaky_relu(b: Builder, node: Node) -> Value:
    x = _real(b, node, 0)
    return _result(b, node, b.where(b.less(x, 0), b.mul(x, node.number("alpha")), x), 3)


@contrib("QLinearSoftmax" + _UNARY, axis=-1, opset=int)
def qlinear_softmax(b: Builder, node: Node) -> Value:
    x = _real(b, node, 0)
    axis = normal_axis(node.integer("axis"), x.rank)
    axes = range(axis, x.rank if node.integer("opset") < 13 else axis + 1)
    return _result(b, node, softmax(b, x, axes), 3)


@contrib(
    """QLinearWhere(condition: bool; X: Q; x_scale: float; x_zero_point, Y: Q; y_scale: float;
    y_zero_point: Q; z_scale: float; z_zero_point: Q) -> Z"""
)
def where(b: Builder, node: Node) -> Value:
    return _result(b, node, b.where(node.input(0), _real(b, node, 1), _real(b, node, 4)), 7, like=1)


@contrib("QLinearConcat(Y_scale: float; Y_zero_point: Q; inputs*: T) -> Y", axis=int)
def concat(b: Builder, node: Node) -> Value:
    if len(node.items) < 5 or len(node.items) % 3 != 2:
        raise invalid("needs a scale and a zero point, then three inputs for each part")
    parts = [_real(b, node, first) for first in range(2, len(node.items), 3)]
    return b.concat([_result(b, node, x, 0, like=2) for x in parts], node.integer("axis"))


@contrib("QLinearGlobalAveragePool" + _UNARY, channels_last=0)
@contrib(
    "QLinearAveragePool" + _UNARY,
    **WINDOW_ATTRIBUTES,
    channels_last=0,
    ceil_mode=0,
    count_include_pad=0,
)
def pool(b: Builder, node: Node) -> Value:
    channels = -1 if node.flag("channels_last") else 1
    x = b.move_axis(_real(b, node, 0), channels, 1)
    is_global = node.operator == "QLinearGlobalAveragePool"
    y = (
        mean(b, x, range(2, x.rank))
        if is_global
        else average_pool(b, node, x, counts_overhang=True)
    )
    return _result(b, node, b.move_axis(y, 1, channels), 3)


@contrib(
    """QLinearConv(x: Q1; x_scale: float; x_zero_point: Q1; w: Q2; w_scale: float; w_zero_point: Q2;
    y_scale: float; y_zero_point: Q3; B?: int32) -> y""",
    **CONV_ATTRIBUTES,
    channels_last=0,
)
def conv_in_either_layout(b: Builder, node: Node) -> Value:
    channels = -1 if node.flag("channels_last") else 1
    x = b.move_axis(node.input(0), channels, 1)
    return b.move_axis(qlinear_conv(b, replace(node, items=(x, *node.items[1:]))), 1, channels)


@contrib("NhwcMaxPool(x: Q) -> y", **WINDOW_ATTRIBUTES, ceil_mode=0)
def max_pool_with_channels_last(b: Builder, node: Node) -> Value:
    y, _ = max_pool(b, replace(node, items=[b.move_axis(node.input(0), -1, 1)]))
    assert y is not None
    return b.move_axis(y, 1, -1)


@contrib(
    """QGemm(A: Q1; a_scale: float; a_zero_point?: Q1; B: Q2; b_scale: float; b_zero_point?: Q2;
    C?: int32; y_scale?: float; y_zero_point?: Q3) -> Y""",
    alpha=1.0,
    transA=0,
    transB=0,
)
def qgemm(b: Builder, node: Node) -> Value:
    x, w = of_rank(node.input(0), 2, "A"), of_rank(node.input(3), 2, "B")
    x = b.transpose(x, (1, 0)) if node.flag("transA") else x
    w = b.transpose(w, (1, 0)) if node.flag("transB") else w
    sums = integer_matmul(b, x, node.optional(2), w, node.optional(5))
    if (bias := node.optional(6)) is not None:
        sums = b.add(sums, b.broadcast(b.cast(bias, I32), sums.shape))
    unit = b.mul(b.mul(per_tensor(b, node.input(1)), node.number("alpha")), node.input(4))
    if (scale := node.optional(7)) is None:
        return b.mul(b.cast(sums, F32), unit)
    return requantized(b, sums, unit, scale, node.input(8))


@contrib(
    """MatMulIntegerToFloat(A: Q1; B: Q2; a_scale, b_scale: F; a_zero_point?: Q1;
    b_zero_point?: Q2; bias?: F) -> Y"""
)
def matmul_integer_to_float(b: Builder, node: Node) -> Value:
    x, w, x_scale, w_scale = node.inputs(4)
    sums = integer_matmul(b, x, node.optional(4), w, node.optional(5))
    return _as_float(b, sums, b.mul(per_row(b, x_scale), per_tensor(b, w_scale)), node.optional(6))


@contrib("DynamicQuantizeMatMul(A: F; B: Q; b_scale: F; b_zero_point?: Q; bias?: F) -> Y")
def dynamic_quantize_matmul(b: Builder, node: Node) -> Value:
    x, w, w_scale = node.inputs(3)
    x, scale, zero = dynamically_quantized(b, x, range(x.rank))
    sums = integer_matmul(b, x, zero, w, node.optional(3))
    return _as_float(b, sums, b.mul(per_tensor(b, scale), per_tensor(b, w_scale)), node.optional(4))


def _as_float(b: Builder, sums: Value, unit: Value, bias: Value | None) -> Value:
    y = b.cast(b.mul(b.cast(sums, F32), b.cast(unit, F32)), unit.dtype)
    return y if bias is None else b.add(y, bias)

"""Activation functions."""

import math

import numpy as np

from compiler.frontend.idioms import clip, softplus_of
from compiler.frontend.node import Node
from compiler.frontend.operands import scalar, widened
from compiler.frontend.registry import operator
from compiler.ir.builder import Builder
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import F64, is_float


@operator("Relu")
def relu(b: Builder, node: Node) -> Value:
    return b.maximum(node.input(0), 0)


@operator("LeakyRelu")
@widened
def leaky_relu(b: Builder, node: Node, x: Value) -> Value:
    return b.where(b.less(x, 0), b.mul(x, node.number("alpha")), x)


@operator("PRelu")
def prelu(b: Builder, node: Node) -> Value:
    x, slope = node.inputs(2)
    if node.opset < 7 and slope.rank == 1 and x.rank > 2:
        slope = b.reshape(slope, slope.shape + (1,) * (x.rank - 2))
    return b.where(b.less(x, 0), b.mul(x, slope), x)


@operator("ThresholdedRelu")
def thresholded_relu(b: Builder, node: Node) -> Value:
    x = node.input(0)
    return b.where(b.less(node.number("alpha"), x), x, 0)


@operator("Clip")
def clip_by_attributes(b: Builder, node: Node) -> Value:
    x = node.input(0)
    return clip(b, x, node.number("min", -np.inf), node.number("max", np.inf))


@operator("Clip", since=11)
def clip_by_inputs(b: Builder, node: Node) -> Value:
    x = node.input(0)
    if low := node.optional(1):
        x = b.maximum(x, scalar(b, low))
    if high := node.optional(2):
        x = b.minimum(x, scalar(b, high))
    return x


def _exponential_unit(b: Builder, x: Value, alpha: float, divisor: float = 1) -> Value:
    """The minimum changes no result. It shows the range analysis that nothing can overflow."""
    exponent = b.div(b.minimum(x, 0), divisor)
    return b.where(b.less(x, 0), b.mul(b.apply(Op.EXPM1, exponent), alpha), x)


@operator("Elu")
@widened
def elu(b: Builder, node: Node, x: Value) -> Value:
    return _exponential_unit(b, x, node.number("alpha"))


@operator("Selu")
@widened
def selu(b: Builder, node: Node, x: Value) -> Value:
    return b.mul(_exponential_unit(b, x, node.number("alpha")), node.number("gamma"))


@operator("Celu")
@widened
def celu(b: Builder, node: Node, x: Value) -> Value:
    return _exponential_unit(b, x, node.number("alpha"), node.number("alpha"))


def _ramp(b: Builder, x: Value, slope: float, offset: float) -> Value:
    return clip(b, b.add(b.mul(x, slope), offset), 0, 1)


@operator("HardSigmoid")
@widened
def hard_sigmoid(b: Builder, node: Node, x: Value) -> Value:
    return _ramp(b, x, node.number("alpha"), node.number("beta"))


@operator("HardSwish")
@widened
def hard_swish(b: Builder, node: Node, x: Value) -> Value:
    return b.mul(x, _ramp(b, x, 1 / 6, 0.5))


@operator("Swish")
@widened
def swish(b: Builder, node: Node, x: Value) -> Value:
    return b.mul(x, b.apply(Op.SIGMOID, b.mul(x, node.number("alpha"))))


@operator("Softplus")
@widened
def softplus(b: Builder, node: Node, x: Value) -> Value:
    return softplus_of(b, x)


@operator("Mish")
@widened
def mish(b: Builder, node: Node, x: Value) -> Value:
    return b.mul(x, b.apply(Op.TANH, softplus_of(b, x)))


@operator("Softsign")
@widened
def softsign(b: Builder, node: Node, x: Value) -> Value:
    return b.div(x, b.add(b.apply(Op.ABS, x), 1))


@operator("Gelu")
@widened
def gelu(b: Builder, node: Node, x: Value) -> Value:
    if node.one_of("approximate", "none", "tanh") == "tanh":
        cubic = b.add(x, b.mul(b.mul(b.mul(x, x), x), 0.044715))
        curve = b.apply(Op.TANH, b.mul(cubic, math.sqrt(2 / math.pi)))
    else:
        curve = b.apply(Op.ERF, b.mul(x, math.sqrt(0.5)))
    return b.mul(b.mul(x, 0.5), b.add(curve, 1))


@operator("Shrink")
@widened
def shrink(b: Builder, node: Node, x: Value) -> Value:
    x = x if is_float(x.dtype) else b.cast(x, F64)
    limit, bias = node.number("lambd"), node.number("bias")
    return b.where(b.less(x, -limit), b.add(x, bias), b.where(b.less(limit, x), b.sub(x, bias), 0))

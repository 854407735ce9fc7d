"""Operators that ONNX Runtime's optimiser makes out of standard ones, taken apart again."""

import dataclasses

from compiler.frontend.contrib import contrib
from compiler.frontend.idioms import clip, of_rank, of_shape, plus, split
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import widened
from compiler.frontend.ops.activations import gelu
from compiler.frontend.ops.convolution import CONV_ATTRIBUTES, conv
from compiler.frontend.ops.linear import gemm, gemm_operands
from compiler.frontend.registry import find_importer
from compiler.ir.builder import Builder
from compiler.ir.graph import Value
from compiler.ir.primitives import Op

_MATMUL = {"alpha": 1.0, "transA": 0, "transB": 0}

_AFTER_GEMM: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")},
    "LeakyRelu": {"alpha": 0.01},
    "Elu": {"alpha": 1.0},
    "ThresholdedRelu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Selu": {"alpha": 1.6732632, "gamma": 1.050701},
}
"""The activations of FusedGemm, with the defaults of their attributes."""


@contrib("FusedMatMul(A, B: F) -> Y", **_MATMUL, transBatchA=0, transBatchB=0)
@contrib("TransposeMatMul(A, B: F) -> Y", **_MATMUL)
def fused_matmul(b: Builder, node: Node) -> Value:
    x, w = (
        b.move_axis(each, 0, -2) if node.flag(flag) else each
        for each, flag in zip(node.inputs(2), ("transBatchA", "transBatchB"), strict=True)
    )
    return b.mul(b.matmul(*gemm_operands(b, node, x, w)), node.number("alpha"))


@contrib(
    "FusedConv(X, W, B?, Z?: F) -> Y",
    **CONV_ATTRIBUTES,
    activation=str | None,
    activation_params=list[float],
)
def fused_conv(b: Builder, node: Node) -> Value:
    y = plus(b, conv(b, node), node.optional(3))
    if not node.has("activation"):
        return y
    name = node.one_of("activation", "Relu", "Tanh", "Sigmoid", "LeakyRelu", "Clip", "HardSigmoid")
    match name, node.numbers("activation_params", ()):
        case "Relu", _:
            return b.maximum(y, 0)
        case "Tanh" | "Sigmoid", _:
            return b.apply(Op(name.lower()), y)
        case "LeakyRelu", (slope,):
            return b.where(b.less(y, 0), b.mul(y, slope), y)
        case "Clip", (low, high):
            return clip(b, y, low, high)
        case "HardSigmoid", (slope, offset):
            return clip(b, b.add(b.mul(y, slope), offset), 0, 1)
    raise invalid(f"activation_params do not fit {name}")


@contrib(
    "FusedGemm(A, B, C?: F) -> Y",
    **_MATMUL,
    beta=1.0,
    activation=str,
    activation_alpha=float | None,
    activation_beta=float | None,
    activation_gamma=float | None,
)
def fused_gemm(b: Builder, node: Node) -> Value:
    y = gemm(b, node)
    name = node.one_of("activation", *_AFTER_GEMM)
    given = {key: node.number(f"activation_{key}", n) for key, n in _AFTER_GEMM[name].items()}
    importer = find_importer("", name, node.opset)
    assert importer is not None
    result = importer(b, dataclasses.replace(node.part(y, **given), operator=name))
    assert isinstance(result, Value)
    return result


@contrib("Gelu(X: F) -> Y")
@contrib("BiasGelu(A, B: F) -> C")
@contrib("FastGelu(X, bias?: F) -> Y")
def bias_gelu(b: Builder, node: Node) -> Value:
    x = _biased(b, node)
    return gelu(b, node.part(x, approximate="tanh" if node.operator == "FastGelu" else "none"))


@contrib("QuickGelu(X: F) -> Y", alpha=1.702)
@widened
def quick_gelu(b: Builder, node: Node, x: Value) -> Value:
    return b.mul(x, b.apply(Op.SIGMOID, b.mul(x, node.number("alpha"))))


@contrib("GemmFastGelu(X, W, bias?: F) -> Y")
def gemm_fast_gelu(b: Builder, node: Node) -> Value:
    y = plus(b, b.matmul(*node.inputs(2)), node.optional(2))
    return gelu(b, node.part(y, approximate="tanh"))


def _biased(b: Builder, node: Node) -> Value:
    x, bias = node.input(0), node.optional(1)
    return plus(b, x, bias and of_shape(b, bias, x.shape[-1:], "the bias"))


@contrib("BiasAdd(X, bias, skip: F) -> Y")
def bias_add(b: Builder, node: Node) -> Value:
    x = _biased(b, node)
    return b.add(x, b.match(node.input(2), x.shape, "skip does not fit the input"))


@contrib("BiasSplitGelu(X, bias: F) -> Y")
def bias_split_gelu(b: Builder, node: Node) -> Value:
    x = of_rank(_biased(b, node), 3, "X")
    value, gate = split(b, x, 2, [x.shape[2] // 2] * 2, "the last axis must be even")
    return b.mul(value, gelu(b, node.part(gate, approximate="none")))


@contrib("NhwcConv(X, W, B?: F) -> Y", **CONV_ATTRIBUTES)
def nhwc_conv(b: Builder, node: Node) -> Value:
    """The weights have their input channels last too."""
    x, w = (b.move_axis(each, -1, 1) for each in node.inputs(2))
    return b.move_axis(conv(b, dataclasses.replace(node, items=(x, w, node.optional(2)))), 1, -1)

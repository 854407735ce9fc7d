"""Operators that ONNX Runtime's optimiser makes out of standard ones, taken apart again."""

import dataclasses
from typing import Any

from onnx import helper

from compiler.frontend.domains import MICROSOFT
from compiler.frontend.idioms import clip
from compiler.frontend.node import Node, invalid, unsupported
from compiler.frontend.operands import widened
from compiler.frontend.ops.activations import gelu
from compiler.frontend.ops.convolution import conv
from compiler.frontend.ops.linear import gemm, gemm_operands
from compiler.frontend.ops.normalization import layer_normalization
from compiler.frontend.ops.norms import rms_normalization
from compiler.frontend.registry import find_importer, operator
from compiler.ir.builder import Builder
from compiler.ir.graph import Value
from compiler.ir.primitives import Op

_AFTER_GEMM: dict[str, dict[str, float]] = {
    **{name: {} for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")},
    "LeakyRelu": {"alpha": 0.01},
    "Elu": {"alpha": 1.0},
    "ThresholdedRelu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "Selu": {"alpha": 1.6732632, "gamma": 1.050701},
}
"""The activations of FusedGemm, with the defaults of their attributes."""


def _part(node: Node, *inputs: Value | None, **attributes: Any) -> Node:
    """One of the standard nodes that `node` stands for."""
    listed = {name: helper.make_attribute(name, value) for name, value in attributes.items()}
    return dataclasses.replace(node, items=inputs, attributes=listed)


def _plus(b: Builder, x: Value, addend: Value | None) -> Value:
    return x if addend is None else b.add(x, addend)


@operator("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(b: Builder, node: Node) -> Value:
    x, w = (
        b.move_axis(each, 0, -2) if node.flag(flag) else each
        for each, flag in zip(node.inputs(2), ("transBatchA", "transBatchB"), strict=True)
    )
    return b.mul(b.matmul(*gemm_operands(b, node, x, w)), node.number("alpha", 1.0))


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(b: Builder, node: Node) -> Value:
    y = _plus(b, conv(b, node), node.optional(3))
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


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(b: Builder, node: Node) -> Value:
    defaults = _part(node, alpha=1.0, beta=1.0).attributes
    y = gemm(b, dataclasses.replace(node, attributes={**defaults, **node.attributes}))
    name = node.one_of("activation", *_AFTER_GEMM)
    given = {key: node.number(f"activation_{key}", n) for key, n in _AFTER_GEMM[name].items()}
    importer = find_importer("", name, node.opset)
    assert importer is not None
    result = importer(b, dataclasses.replace(_part(node, y, **given), operator=name))
    assert isinstance(result, Value)
    return result


@operator("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def bias_gelu(b: Builder, node: Node) -> Value:
    x = _plus(b, node.input(0), node.optional(1))
    return gelu(b, _part(node, x, approximate="tanh" if node.operator == "FastGelu" else "none"))


@operator("QuickGelu", domain=MICROSOFT)
@widened
def quick_gelu(b: Builder, node: Node, x: Value) -> Value:
    return b.mul(x, b.apply(Op.SIGMOID, b.mul(x, node.number("alpha", 1.702))))


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(b: Builder, node: Node) -> Value:
    axis, epsilon = node.integer("axis", -1), node.number("epsilon", 1e-5)
    return rms_normalization(b, _part(node, *node.inputs(2), axis=axis, epsilon=epsilon))


@operator("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(b: Builder, node: Node) -> list[Value | None]:
    if node.wants(1) or node.wants(2):
        raise unsupported("the mean and the variance are outputs for training")
    x, skip, scale = node.inputs(3)
    simplified = "Simplified" in node.operator
    total = _plus(b, b.add(x, skip), node.optional(3 if simplified else 4))
    epsilon = node.number("epsilon", 1e-12)
    part = _part(node, total, scale, node.optional(3), axis=-1, epsilon=epsilon, stash_type=1)
    y = rms_normalization(b, part) if simplified else layer_normalization(b, part)[0]
    return [y, None, None, total]

"""Experimental operators that the standard dropped, and that old models still use."""

from compiler.frontend.idioms import of_rank, softplus_of
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import read_shape
from compiler.frontend.ops.convolution import per_channel
from compiler.frontend.registry import operator
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import F32


@operator("ImageScaler")
def image_scaler(b: Builder, node: Node) -> Value:
    x = of_rank(node.input(0), 4, "the input")
    bias = b.broadcast(b.constant(node.numbers("bias", [0]), x.dtype), [x.shape[1]])
    return b.add(b.mul(x, node.number("scale", 1.0)), per_channel(b, bias, x.rank))


@operator("Affine")
def affine(b: Builder, node: Node) -> Value:
    return b.add(b.mul(node.input(0), node.number("alpha", 1.0)), node.number("beta", 0.0))


@operator("Scale")
def scale(b: Builder, node: Node) -> Value:
    return b.mul(node.input(0), node.number("scale", 1.0))


@operator("ScaledTanh")
def scaled_tanh(b: Builder, node: Node) -> Value:
    y = b.apply(Op.TANH, b.mul(node.input(0), node.number("beta", 1.0)))
    return b.mul(y, node.number("alpha", 1.0))


@operator("ParametricSoftplus")
def parametric_softplus(b: Builder, node: Node) -> Value:
    y = softplus_of(b, b.mul(node.input(0), node.number("beta", 1.0)))
    return b.mul(y, node.number("alpha", 1.0))


@operator("Crop")
def crop(b: Builder, node: Node) -> Value:
    x = of_rank(node.input(0), 4, "the input")
    border, sizes = node.integers("border"), node.integers("scale", ())
    if len(border) != 4 or len(sizes) not in (0, 2) or min(border + sizes) < 0:
        raise invalid("border is left, top, right and bottom, and scale is height and width")
    left, top, right, bottom = border
    for axis, start, end in ((2, top, bottom), (3, left, right)):
        length = sizes[axis - 2] if sizes else x.shape[axis] - start - end
        b.require(0, Relation.AT_MOST, length, "the borders overlap")
        b.require(start + length, Relation.AT_MOST, x.shape[axis], "the crop leaves the image")
        x = b.slice(x, axis, start, length)
    return x


@operator("ConstantFill")
def constant_fill(b: Builder, node: Node) -> Value:
    x = node.optional(0)
    shape: list[Dim]
    if x is None:
        shape = list(node.integers("shape", ()))
    else:
        shape = list(read_shape(b, node, x) if node.flag("input_as_shape") else x.shape)
    shape += node.integers("extra_shape", ())
    for size in shape:
        b.require(0, Relation.AT_MOST, size, "a size is negative")
    value = b.cast(b.scalar(node.number("value", 0.0), F32), node.dtype("dtype", F32))
    return b.broadcast(value, shape)

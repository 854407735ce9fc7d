"""Linear quantisation: to it, from it, and the products that accumulate in int32."""

from collections.abc import Iterable

from compiler.frontend.block_weights import BlockWeights, for_each_element
from compiler.frontend.contrib import contrib
from compiler.frontend.idioms import of_rank, saturated
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import scalar, widen
from compiler.frontend.ops.casts import convert
from compiler.frontend.ops.convolution import convolve, per_channel
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.folding import array_of
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import F32, I16, I32, U8, DType, is_float, is_integer, replaced


def centred(b: Builder, x: Value, zero: Value | None) -> Value:
    """Quantised integers less their zero point, in int32."""
    if zero is None or ((known := array_of(zero)) is not None and not known.any()):
        return b.cast(x, I32)
    # Weights can then stay in 16 bits until they go to the device.
    is_weight = isinstance(x.op, p.Constant) and x.dtype.itemsize == zero.dtype.itemsize == 1
    dtype = I16 if is_weight and isinstance(zero.op, p.Constant) else I32
    return b.cast(b.sub(b.cast(x, dtype), b.cast(zero, dtype)), I32)


def dequantized(b: Builder, x: Value, scale: Value, zero: Value | None) -> Value:
    """In fp32. The scale and the zero point broadcast against `x`."""
    if is_float(x.dtype):
        steps = b.sub(b.cast(x, F32), 0 if zero is None else b.cast(zero, F32))
    else:
        steps = b.cast(centred(b, x, zero), F32)
    return b.mul(steps, b.cast(scale, F32))


def quantized(b: Builder, steps: Value, zero: Value | None, dtype: DType) -> Value:
    """The integer that stands for a real number, given as a multiple of the scale."""
    whole = b.apply(Op.ROUND, widen(b, steps))
    return saturated(b, whole if zero is None else b.add(whole, b.cast(zero, whole.dtype)), dtype)


def per_tensor(b: Builder, x: Value) -> Value:
    """A scale or a zero point with one element is a scalar, whatever its rank."""
    return b.reshape(x, ()) if x.size == 1 else x


def _spread(b: Builder, node: Node, parameter: Value, x: Value) -> Value:
    """A scale or zero point per tensor, per axis or per block, made to broadcast against `x`."""
    axis, block = node.integer("axis", 1), node.integer("block_size", 0)
    # The axis means nothing for a scale per tensor, so a vector may leave it at 1.
    if parameter.size == 1 or (axis == 1 and x.rank < 2):
        return scalar(b, parameter)
    axis = normal_axis(axis, x.rank)
    size = x.shape[axis]
    if block < 0:
        raise invalid("block_size is negative")
    if not block:
        parameter = b.broadcast(of_rank(parameter, 1, "a scale or zero point"), [size])
        return b.reshape(parameter, replaced((1,) * x.rank, axis, size))
    blocks = dims.ceil_div(size, block)
    parameter = b.match(parameter, replaced(x.shape, axis, blocks), "needs a scale for each block")
    return for_each_element(b, parameter, axis, block, size)


def _parameters(b: Builder, node: Node) -> tuple[Value, Value | None]:
    x, zero = node.input(0), node.optional(2)
    return _spread(b, node, node.input(1), x), None if zero is None else _spread(b, node, zero, x)


@operator("QuantizeLinear", since=10)
@contrib("QuantizeLinear(x, y_scale: F; y_zero_point?: T) -> y", axis=1, block_size=0)
def quantize_linear(b: Builder, node: Node) -> Value:
    scale, zero = _parameters(b, node)
    dtype = node.dtype("output_dtype", U8 if zero is None else zero.dtype)
    if zero is not None and zero.dtype != dtype:
        raise invalid(f"output_dtype is {dtype.name}, but the zero point is {zero.dtype.name}")
    has_arithmetic = is_float(scale.dtype) and scale.dtype.itemsize > 1
    precision = node.dtype("precision", scale.dtype if has_arithmetic else F32)
    steps = b.div(b.cast(node.input(0), precision), b.cast(scale, precision))
    if not is_float(dtype):
        return quantized(b, steps, zero, dtype)
    steps = b.add(b.cast(steps, F32), 0 if zero is None else b.cast(zero, F32))
    return convert(b, steps, dtype, node.flag("saturate", True))


@operator("DequantizeLinear", since=10)
@contrib("DequantizeLinear(x: T; x_scale: F; x_zero_point?: T) -> y", axis=1, block_size=0)
def dequantize_linear(b: Builder, node: Node) -> Value:
    scale, zero = _parameters(b, node)
    dtype = node.dtype("output_dtype", scale.dtype if scale.dtype.itemsize > 1 else F32)
    x = node.input(0)
    if (packed := _kept_packed(b, node, dtype)) is not None:
        return packed
    if x.rank < 2 or not is_integer(x.dtype) or x.dtype.itemsize > 1:
        return b.cast(dequantized(b, x, scale, zero), dtype)
    # These may be weights, which `passes.qdq` wants as integers.
    steps = b.emit_unfolded(p.Cast(F32), centred(b, x, zero))
    return b.cast(b.mul(steps, b.cast(scale, F32)), dtype)


def _kept_packed(b: Builder, node: Node, dtype: DType) -> Value | None:
    """The result of a DequantizeLinear, if it is a matrix of weights in blocks."""
    (x, scale), zero, block = node.inputs(2), node.optional(2), node.integer("block_size", 0)
    if block < 1 or x.rank != 2 or scale.rank != 2 or scale.size == 1:
        return None
    order = (0, 1) if normal_axis(node.integer("axis"), 2) else (1, 0)
    x, scale, zero = (
        b.transpose(x, order),
        b.transpose(scale, order),
        zero and b.transpose(zero, order),
    )
    weights = BlockWeights.from_integers(b, x, scale, zero, block)
    return b.transpose(weights.decoded(b, dtype), order[::-1]) if weights else None


def dynamically_quantized(b: Builder, x: Value, axes: Iterable[int]) -> tuple[Value, Value, Value]:
    """`x` as uint8, with the scale and the zero point that cover its range over `axes`."""
    axes = list(axes)
    low = b.minimum(b.reduce(Op.MIN, x, axes), 0)
    high = b.maximum(b.reduce(Op.MAX, x, axes), 0)
    scale = b.where(b.equal(low, high), 1, b.div(b.sub(high, low), 255))
    zero = quantized(b, b.apply(Op.NEG, b.div(low, scale)), None, U8)
    return quantized(b, b.div(x, scale), zero, U8), scale, zero


def rounded_to_uint8(b: Builder, x: Value, axes: Iterable[int]) -> Value:
    """The floats that `x` would stand for once it is dynamically quantised."""
    return dequantized(b, *dynamically_quantized(b, x, axes))


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize_linear(b: Builder, node: Node) -> list[Value]:
    x = node.input(0)
    # The range is quickest to find in the order in which the elements lie.
    views = []
    while isinstance(x.op, p.Reshape | p.Transpose):
        views.append(x.op)
        (x,) = x.inputs
    y, scale, zero = dynamically_quantized(b, x, range(x.rank))
    for view in reversed(views):
        y = b.emit(view, y)
    return [y, b.reshape(scale, ()), b.reshape(zero, ())]


def per_row(b: Builder, x: Value) -> Value:
    """A scale or zero point of a product's left operand, where a vector runs along the rows."""
    x = per_tensor(b, x)
    return b.unsqueeze(x, 1) if x.rank == 1 else x


def integer_matmul(
    b: Builder, x: Value, x_zero: Value | None, w: Value, w_zero: Value | None
) -> Value:
    x = centred(b, x, None if x_zero is None else per_row(b, x_zero))
    return b.matmul(x, centred(b, w, None if w_zero is None else per_tensor(b, w_zero)))


def requantized(b: Builder, sums: Value, unit: Value, scale: Value, zero: Value) -> Value:
    """Converts int32 sums whose scale is `unit` to another scale and zero point."""
    multiplier = b.div(unit, b.cast(per_tensor(b, scale), F32))
    return quantized(b, b.mul(b.cast(sums, F32), multiplier), per_tensor(b, zero), zero.dtype)


@operator("MatMulInteger", since=10)
def matmul_integer(b: Builder, node: Node) -> Value:
    return integer_matmul(b, node.input(0), node.optional(2), node.input(1), node.optional(3))


@operator("QLinearMatMul", since=10)
def qlinear_matmul(b: Builder, node: Node) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero = node.inputs(8)
    unit = b.mul(b.cast(per_row(b, x_scale), F32), b.cast(per_tensor(b, w_scale), F32))
    return requantized(b, integer_matmul(b, x, x_zero, w, w_zero), unit, scale, zero)


def _integer_conv(
    b: Builder, node: Node, x: Value, x_zero: Value | None, w: Value, w_zero: Value | None
) -> Value:
    """Padding with zeros is right because the zero points are subtracted first."""
    if w_zero is not None:
        w_zero = b.reshape(w_zero, (w_zero.size, *(1,) * (w.rank - 1)))
    x = centred(b, x, None if x_zero is None else b.reshape(x_zero, ()))
    return convolve(b, node, x, centred(b, w, w_zero))


@operator("ConvInteger", since=10)
def conv_integer(b: Builder, node: Node) -> Value:
    return _integer_conv(b, node, node.input(0), node.optional(2), node.input(1), node.optional(3))


@operator("QLinearConv", since=10)
def qlinear_conv(b: Builder, node: Node) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero = node.inputs(8)
    sums = _integer_conv(b, node, x, x_zero, w, w_zero)
    if (bias := node.optional(8)) is not None:
        sums = b.add(sums, per_channel(b, bias, sums.rank))
    w_scale = per_channel(b, b.reshape(w_scale, [w_scale.size]), sums.rank)
    return requantized(b, sums, b.mul(b.reshape(x_scale, ()), w_scale), scale, zero)

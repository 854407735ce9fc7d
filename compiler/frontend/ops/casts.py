"""Conversions between element types."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import TensorProto

from compiler.errors import Category, Error
from compiler.frontend.containers import Item
from compiler.frontend.idioms import clip
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import widen
from compiler.frontend.registry import operator
from compiler.frontend.sizes import truncated_sizes
from compiler.frontend.tensors import dtype_of
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.dims import Bindings
from compiler.ir.graph import Arrays, Primitive, Types, Value
from compiler.ir.primitives import Op
from compiler.ir.types import (
    F16,
    F32,
    F64,
    I32,
    I64,
    STRING,
    U8,
    U64,
    DType,
    TensorType,
    arithmetic_type,
    is_float,
    is_integer,
    value_range,
)

_EXPONENT_ONLY: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
_MANTISSA_BITS = 23
_ROUNDING = {"down": 0, "nearest": 1 << (_MANTISSA_BITS - 1), "up": (1 << _MANTISSA_BITS) - 1}


@dataclass(frozen=True)
class FormatNumbers(Primitive):
    host_only = True

    def infer(self, inputs: Types) -> Types:
        return [TensorType(STRING, inputs[0].shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        x = inputs[0].astype(arithmetic_type(inputs[0].dtype))
        special = {"nan": "NaN", "inf": "INF", "-inf": "-INF", "True": "1", "False": "0"}
        texts = [str(number).removesuffix(".0") for number in x.ravel()]
        return [np.array([special.get(text, text) for text in texts], STRING).reshape(x.shape)]


@dataclass(frozen=True)
class ParseNumbers(Primitive):
    host_only = True

    dtype: DType
    """I64 or F64."""

    def infer(self, inputs: Types) -> Types:
        return [TensorType(self.dtype, inputs[0].shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        numbers = [self._parse(text) for text in inputs[0].ravel().tolist()]
        return [np.array(numbers, U64 if self.dtype == I64 else F64).reshape(inputs[0].shape)]

    def _parse(self, text: str) -> float:
        try:
            if self.dtype == F64:
                return float(text)
            return (int(text) if text.strip(" +-").isdigit() else int(float(text))) % 2**64
        except (ValueError, OverflowError):
            raise Error(Category.UNSUPPORTED_TYPE, f"cannot cast {text!r} to a number") from None


def convert(b: Builder, x: Value, dtype: DType, saturate: bool = True, mode: str = "up") -> Value:
    """ONNX's cast: floats of eight bits may saturate, and narrower ones always do."""
    if x.dtype == dtype:
        return x
    if dtype == STRING:
        return b.emit(FormatNumbers(), x)
    if x.dtype == STRING:
        x = b.emit(ParseNumbers(I64 if is_integer(dtype) else F64), x)
    if is_float(x.dtype) and dtype in (I32, I64) and (sizes := truncated_sizes(b, x)):
        x = sizes
    if is_float(dtype) and dtype.itemsize == 1:
        x = widen(b, x) if is_float(x.dtype) else b.cast(x, F32)
        if dtype == _EXPONENT_ONLY:
            return _power_of_two(b, b.cast(x, F32), saturate, mode)
        if saturate and dtype.name.startswith("float8"):
            largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
            x = clip(b, x, -largest, largest)
    if is_float(x.dtype) and is_integer(dtype) and dtype != arithmetic_type(dtype):
        # ONNX leaves floats outside 4 or 2 bits undefined. Its tests expect ml_dtypes' answer, 0.
        x = widen(b, x)
        x = b.where(b.equal(x, clip(b, x, *value_range(dtype))), x, 0)
    return b.cast(x, dtype)


def _power_of_two(b: Builder, x: Value, saturate: bool, mode: str) -> Value:
    """The format is an fp32's exponent field, with 255 for NaN."""
    size = b.apply(Op.ABS, x)
    bits = b.emit(p.Bitcast(I32), clip(b, size, 2.0**-126, 2.0**127))
    exponent = b.apply(Op.SHR, b.add(bits, _ROUNDING[mode]), _MANTISSA_BITS)
    # 2**-127 is the least that the format holds, and a subnormal fp32.
    rounds_to_least = {
        "down": b.less(size, 2.0**-126),
        "nearest": b.less(size, 1.5 * 2.0**-127),
        "up": b.apply(Op.LE, size, 2.0**-127),
    }
    exponent = b.where(rounds_to_least[mode], 0, exponent)
    held = size if saturate else clip(b, size, 2.0**-127, 2.0**127)
    return b.emit(
        p.Bitcast(_EXPONENT_ONLY), b.cast(b.where(b.equal(size, held), exponent, 255), U8)
    )


def _cast_to(b: Builder, node: Node, dtype: DType) -> Value:
    mode = node.one_of("round_mode", *_ROUNDING, default="up")
    x = node.input(0)
    y = convert(b, x, dtype, node.flag("saturate", True), mode)
    if x.dtype == F16 and y.node and y.inputs == (x,) and not (y.origin and y.origin.is_cast):
        # An importer may have made the same cast before. Passes must see that the model wants it.
        y.node.origin = b.origin
    return y


@operator("Cast")
def cast_by_name(b: Builder, node: Node) -> Value:
    name = node.text("to").upper()
    if name not in TensorProto.DataType.keys():  # noqa: SIM118 (an enum, not a dict)
        raise invalid(f"{name!r} is not an element type")
    return _cast_to(b, node, dtype_of(TensorProto.DataType.Value(name)))


@operator("Cast", since=6)
def cast(b: Builder, node: Node) -> Value:
    return _cast_to(b, node, node.dtype("to"))


@operator("CastLike")
def cast_like(b: Builder, node: Node) -> Value:
    return _cast_to(b, node, node.input(1).dtype)


@operator("BitCast")
def bit_cast(b: Builder, node: Node) -> Value:
    x, dtype = node.input(0), node.dtype("to")
    if STRING in (x.dtype, dtype):
        raise invalid("strings have no bits to cast")
    return x if x.dtype == dtype else b.emit(p.Bitcast(dtype), x)


@operator("Identity")
def identity(b: Builder, node: Node) -> Item:
    return node.item(0)

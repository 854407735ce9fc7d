"""Primitives that compute each element from the elements at the same index."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

import numpy as np

from compiler.errors import Category
from compiler.ir.dims import Bindings
from compiler.ir.graph import Arrays, Primitive, Types, expect
from compiler.ir.types import (
    BOOL,
    F64,
    I64,
    STRING,
    Array,
    DType,
    TensorType,
    arithmetic_type,
    is_float,
    is_integer,
)


class Op(StrEnum):
    NEG = auto()
    ABS = auto()
    NOT = auto()
    """Logical on booleans and bitwise on integers, as are AND, OR and XOR."""
    SQRT = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    ERF = auto()
    SIGMOID = auto()
    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()
    """Halves go to the even neighbour."""
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    """On integers it rounds towards zero, and anything divided by zero is zero."""
    REM = auto()
    """Has the sign of the dividend. On integers the remainder by zero is zero."""
    POW = auto()
    MIN = auto()
    """NaN if either is, as is MAX."""
    MAX = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()
    SHR = auto()
    EQ = auto()
    LT = auto()
    LE = auto()
    SELECT = auto()


COMPARISONS = frozenset({Op.EQ, Op.LT, Op.LE})


def _divide(a: Array, b: Array) -> Any:
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _power(base: Array, exponent: Array) -> Any:
    if is_float(base.dtype):
        return np.power(base, exponent)
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


def _erf(x: Array) -> Any:
    return np.fromiter(map(math.erf, x.ravel().tolist()), F64, x.size).reshape(x.shape)


@dataclass(frozen=True)
class _Rule:
    function: Callable[..., Any]
    accepts: Callable[[DType], bool]


def _number(dtype: DType) -> bool:
    return is_float(dtype) or is_integer(dtype)


def _bits(dtype: DType) -> bool:
    return dtype == BOOL or is_integer(dtype)


def _ordered(dtype: DType) -> bool:
    return dtype != STRING


_RULES = {
    Op.NEG: _Rule(np.negative, _number),
    Op.ABS: _Rule(np.abs, _number),
    Op.NOT: _Rule(np.invert, _bits),
    Op.SQRT: _Rule(np.sqrt, is_float),
    Op.EXP: _Rule(np.exp, is_float),
    Op.EXPM1: _Rule(np.expm1, is_float),
    Op.LOG: _Rule(np.log, is_float),
    Op.LOG1P: _Rule(np.log1p, is_float),
    Op.SIN: _Rule(np.sin, is_float),
    Op.COS: _Rule(np.cos, is_float),
    Op.TAN: _Rule(np.tan, is_float),
    Op.ASIN: _Rule(np.arcsin, is_float),
    Op.ACOS: _Rule(np.arccos, is_float),
    Op.ATAN: _Rule(np.arctan, is_float),
    Op.SINH: _Rule(np.sinh, is_float),
    Op.COSH: _Rule(np.cosh, is_float),
    Op.TANH: _Rule(np.tanh, is_float),
    Op.ASINH: _Rule(np.arcsinh, is_float),
    Op.ACOSH: _Rule(np.arccosh, is_float),
    Op.ATANH: _Rule(np.arctanh, is_float),
    Op.ERF: _Rule(_erf, is_float),
    Op.SIGMOID: _Rule(lambda x: 1 / (1 + np.exp(-x)), is_float),
    Op.FLOOR: _Rule(np.floor, is_float),
    Op.CEIL: _Rule(np.ceil, is_float),
    Op.ROUND: _Rule(np.rint, is_float),
    Op.ADD: _Rule(np.add, _number),
    Op.SUB: _Rule(np.subtract, _number),
    Op.MUL: _Rule(np.multiply, _number),
    Op.DIV: _Rule(_divide, _number),
    Op.REM: _Rule(np.fmod, _number),
    Op.POW: _Rule(_power, _number),
    Op.MIN: _Rule(np.minimum, _ordered),
    Op.MAX: _Rule(np.maximum, _ordered),
    Op.AND: _Rule(np.bitwise_and, _bits),
    Op.OR: _Rule(np.bitwise_or, _bits),
    Op.XOR: _Rule(np.bitwise_xor, _bits),
    Op.SHL: _Rule(np.left_shift, is_integer),
    Op.SHR: _Rule(np.right_shift, is_integer),
    Op.EQ: _Rule(np.equal, lambda dtype: True),
    Op.LT: _Rule(np.less, _ordered),
    Op.LE: _Rule(np.less_equal, _ordered),
    Op.SELECT: _Rule(np.where, lambda dtype: True),
}


def numpy_function(op: Op) -> Any:
    return _RULES[op].function


def widened(array: Array) -> Array:
    return array.astype(arithmetic_type(array.dtype), copy=False)


@dataclass(frozen=True)
class Elementwise(Primitive):
    """An operand is a scalar, or has the result's rank and on each axis its size or a literal 1."""

    op: Op

    def infer(self, inputs: Types) -> Types:
        operands = inputs[1:] if self.op is Op.SELECT else inputs
        dtype = operands[0].dtype
        if any(each.dtype != dtype for each in operands) or not _RULES[self.op].accepts(dtype):
            names = " and ".join(each.dtype.name for each in operands)
            expect(False, f"{self.op} does not take {names}", Category.INVALID_MODEL)
        if self.op is Op.SELECT:
            expect(inputs[0].dtype == BOOL, "a condition must be bool", Category.INVALID_MODEL)
        shape = max((each.shape for each in inputs), key=len)
        for each in inputs:
            if each.shape and each.shape != shape:
                pairs = list(zip(shape, each.shape, strict=True))
                if not all(a == b or 1 in (a, b) for a, b in pairs):
                    expect(False, f"shapes {list(shape)} and {list(each.shape)} do not broadcast")
                shape = tuple(b if a == 1 else a for a, b in pairs)
        return [TensorType(BOOL if self.op in COMPARISONS else dtype, shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return [_RULES[self.op].function(*map(widened, inputs))]


@dataclass(frozen=True)
class Cast(Primitive):
    """Floats round to the nearest even and overflow as their format does; to integers they
    truncate. Integers wrap."""

    dtype: DType

    def infer(self, inputs: Types) -> Types:
        return [TensorType(self.dtype, inputs[0].shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        array = widened(inputs[0])
        if is_float(array.dtype) and is_integer(self.dtype) and self.dtype.itemsize < 8:
            array = array.astype(I64)
        return [array.astype(self.dtype)]


@dataclass(frozen=True)
class Bitcast(Primitive):
    dtype: DType

    def infer(self, inputs: Types) -> Types:
        same_width = inputs[0].dtype.itemsize == self.dtype.itemsize
        expect(same_width, "a bit cast keeps the width", Category.INVALID_MODEL)
        return [TensorType(self.dtype, inputs[0].shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return [inputs[0].view(self.dtype)]

"""Elementwise arithmetic, comparisons and logic."""

import functools
from collections.abc import Sequence

import numpy as np

from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import widen, widened
from compiler.frontend.registry import operator
from compiler.frontend.sizes import with_short_sizes
from compiler.ir.builder import Builder
from compiler.ir.folding import scalar_of
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import BF16, BOOL, F16, F64, is_float, value_range

_LEAST_INFINITE = {F16: 2.0**16 - 2.0**4, BF16: 2.0**128 - 2.0**119}
"""The least magnitude that rounds to infinity. IsInf needs it, because a 16-bit result that is
computed in fp32 has not been rounded yet."""

_REAL = {
    name: Op(name.lower())
    for name in (
        *("Sqrt", "Exp", "Expm1", "Log1p", "Erf", "Sigmoid"),
        *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"),
        *("Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
        *("Floor", "Ceil", "Round"),
    )
}
_UNARY = {"Neg": Op.NEG, "Abs": Op.ABS, "Not": Op.NOT, "BitwiseNot": Op.NOT}
_BINARY = {
    "Add": Op.ADD,
    "Sub": Op.SUB,
    "Mul": Op.MUL,
    "Div": Op.DIV,
    "And": Op.AND,
    "Or": Op.OR,
    "Xor": Op.XOR,
    "BitwiseAnd": Op.AND,
    "BitwiseOr": Op.OR,
    "BitwiseXor": Op.XOR,
    "Equal": Op.EQ,
    "Less": Op.LT,
    "LessOrEqual": Op.LE,
}
_MIRRORED = {"Greater": Op.LT, "GreaterOrEqual": Op.LE}
_VARIADIC = {"Sum": Op.ADD, "Min": Op.MIN, "Max": Op.MAX}


@operator(*_REAL)
def real_function(b: Builder, node: Node) -> Value:
    x = node.input(0)
    return b.cast(
        b.apply(_REAL[node.operator], x if is_float(x.dtype) else b.cast(x, F64)), x.dtype
    )


@operator(*_UNARY)
def unary(b: Builder, node: Node) -> Value:
    return b.apply(_UNARY[node.operator], node.input(0))


@operator("Reciprocal")
def reciprocal(b: Builder, node: Node) -> Value:
    return b.div(1, node.input(0))


@operator("Sign")
def sign(b: Builder, node: Node) -> Value:
    x = node.input(0)
    if value_range(x.dtype)[0] == 0:
        return b.minimum(x, 1)
    return b.where(b.less(0, x), b.scalar(1, x.dtype), b.where(b.less(x, 0), -1, x))


def is_nan(b: Builder, x: Value) -> Value:
    return b.apply(Op.NOT, b.equal(x, x))


@operator("IsNaN")
def isnan(b: Builder, node: Node) -> Value:
    return is_nan(b, widen(b, node.input(0)))


@operator("IsInf")
def isinf(b: Builder, node: Node) -> Value:
    x = widen(b, node.input(0))
    positive, negative = node.flag("detect_positive"), node.flag("detect_negative")
    least = _LEAST_INFINITE.get(node.input(0).dtype, np.inf)
    if positive and negative:
        return b.apply(Op.LE, least, b.apply(Op.ABS, x))
    if positive or negative:
        return b.apply(Op.LE, least, x) if positive else b.apply(Op.LE, x, -least)
    return b.full(x.shape, False, BOOL)


def _operands(b: Builder, node: Node) -> tuple[Value, Value]:
    """Both inputs. Before opset 7, `axis` says where the second lines up with the first."""
    x, y = node.inputs(2)
    if node.flag("broadcast") and node.has("axis") and y.size != 1:
        axis = node.integer("axis")
        trailing = x.rank - y.rank - (axis + x.rank if axis < 0 else axis)
        if not 0 <= trailing <= x.rank - y.rank:
            raise invalid(f"{y.type} does not fit into {x.type} at axis {axis}")
        y = b.reshape(y, y.shape + (1,) * trailing)
    return x, y


@operator(*_BINARY)
def binary(b: Builder, node: Node) -> Value:
    return b.apply(_BINARY[node.operator], *_operands(b, node))


@operator(*_MIRRORED)
def greater(b: Builder, node: Node) -> Value:
    return b.apply(_MIRRORED[node.operator], *reversed(_operands(b, node)))


@operator(*_VARIADIC)
def variadic(b: Builder, node: Node) -> Value:
    return _combine(b, _VARIADIC[node.operator], node.inputs())


def _combine(b: Builder, op: Op, operands: Sequence[Value]) -> Value:
    """Each operand may broadcast the result further, so its sizes are kept short at every step."""
    return functools.reduce(lambda x, y: with_short_sizes(b, b.apply(op, x, y)), operands)


@operator("Mean")
@widened
def mean(b: Builder, node: Node, first: Value) -> Value:
    others = [widen(b, x) for x in node.inputs()[1:]]
    return b.div(_combine(b, Op.ADD, [first, *others]), 1 + len(others))


@operator("Pow")
def power(b: Builder, node: Node) -> Value:
    """The exponents 1, 2 and 3 become multiplications, which agree with `pow` on zeros, infinities
    and NaN, and overflow where it does.
    """
    base, exponent = _operands(b, node)
    x = b.cast(base, F64) if is_float(exponent.dtype) and not is_float(base.dtype) else base
    x = widen(b, x)
    times = scalar_of(exponent) if exponent.size == 1 and exponent.rank <= x.rank else None
    if times in (1, 2, 3):
        return b.cast(functools.reduce(b.mul, [x] * int(times)), base.dtype)
    return b.cast(b.apply(Op.POW, x, b.cast(exponent, x.dtype)), base.dtype)


@operator("Mod")
@widened
def mod(b: Builder, node: Node, x: Value) -> Value:
    y = widen(b, node.input(1))
    rest = b.apply(Op.REM, x, y)
    if node.flag("fmod") or value_range(x.dtype)[0] == 0:
        return rest
    floored = b.where(b.apply(Op.XOR, b.less(rest, 0), b.less(y, 0)), b.add(rest, y), rest)
    zero = b.where(b.less(y, 0), b.scalar(-0.0, x.dtype), 0) if is_float(x.dtype) else rest
    return b.where(b.equal(rest, 0), zero, floored)


@operator("BitShift")
def bit_shift(b: Builder, node: Node) -> Value:
    x, amount = node.inputs(2)
    op = node.choice("direction", {"LEFT": Op.SHL, "RIGHT": Op.SHR})
    last = 8 * x.dtype.itemsize - 1
    within = b.minimum(b.maximum(amount, 0), last)
    beyond = b.apply(op, x, last) if op is Op.SHR and x.dtype.kind == "i" else 0
    return b.where(b.equal(amount, within), b.apply(op, x, within), beyond)


@operator("Where")
def where(b: Builder, node: Node) -> Value:
    return b.where(*node.inputs(3))

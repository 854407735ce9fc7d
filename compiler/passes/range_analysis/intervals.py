"""Interval arithmetic: bounds on the result of an elementwise operation, NaN aside."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from compiler.ir.primitives import Op


class Interval(NamedTuple):
    low: float = -math.inf
    high: float = math.inf

    @property
    def magnitude(self) -> float:
        """The largest absolute value."""
        return max(-self.low, self.high)

    def __abs__(self) -> "Interval":
        return Interval(max(self.low, -self.high, 0), self.magnitude)


def hull(intervals: Sequence[Interval]) -> Interval:
    return Interval(min(x.low for x in intervals), max(x.high for x in intervals))


def square(x: Interval) -> Interval:
    return _product(abs(x), abs(x))


def sum_of_many(x: Interval) -> Interval:
    """Bounds on a sum of any number of terms from `x`: only its sign is known."""
    return Interval(0 if x.low >= 0 else -math.inf, 0 if x.high <= 0 else math.inf)


def apply(op: Op, operands: Sequence[Interval]) -> Interval:
    if op in _IMAGES:
        return _IMAGES[op]
    result = _RULES[op](*operands) if op in _RULES else Interval()
    return result if result.low <= result.high else Interval()


def _product(x: Interval, y: Interval) -> Interval:
    corners = [a * b if a and b else 0 for a in x for b in y]
    return Interval(min(corners), max(corners))


def _quotient(x: Interval, y: Interval) -> Interval:
    if y.low < 0 or y.high == 0:
        return Interval()
    return _product(x, Interval(1 / y.high, 1 / y.low if y.low else math.inf))


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else math.inf


def _rounded(x: Interval) -> Interval:
    return Interval(x.low - 1, x.high + 1)


_IMAGES = {
    **dict.fromkeys((Op.SIN, Op.COS, Op.TANH, Op.ERF), Interval(-1, 1)),
    **dict.fromkeys((Op.SIGMOID, Op.EQ, Op.LT, Op.LE), Interval(0, 1)),
    **dict.fromkeys((Op.ASIN, Op.ACOS, Op.ATAN), Interval(-math.pi, math.pi)),
}
"""The functions that are bounded whatever their operands are."""

_RULES: dict[Op, Callable[..., Interval]] = {
    Op.NEG: lambda x: Interval(-x.high, -x.low),
    Op.ABS: abs,
    Op.SQRT: lambda x: Interval(math.sqrt(max(x.low, 0)), math.sqrt(max(x.high, 0))),
    Op.EXP: lambda x: Interval(_exp(x.low), _exp(x.high)),
    Op.EXPM1: lambda x: Interval(_exp(x.low) - 1, _exp(x.high) - 1),
    **dict.fromkeys((Op.FLOOR, Op.CEIL, Op.ROUND), _rounded),
    Op.ADD: lambda x, y: Interval(x.low + y.low, x.high + y.high),
    Op.SUB: lambda x, y: Interval(x.low - y.high, x.high - y.low),
    Op.MUL: _product,
    Op.DIV: _quotient,
    Op.REM: lambda x, y: Interval(-y.magnitude, y.magnitude),
    Op.POW: lambda x, y: Interval(0 if x.low >= 0 else -math.inf),
    Op.MIN: lambda x, y: Interval(min(x.low, y.low), min(x.high, y.high)),
    Op.MAX: lambda x, y: Interval(max(x.low, y.low), max(x.high, y.high)),
    Op.SELECT: lambda condition, x, y: hull([x, y]),
}

"""Interval analysis of a mask over a band of diagonals of the score matrix.

The diagonal of an element is its key's index minus its query's. Integers that are computed from
those indices are followed exactly, as polynomials, so that a comparison such as `key <= query` is
known to be true on one band and false on another. Everything else is an interval.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim, Symbol
from compiler.ir.graph import Value
from compiler.ir.indexing import Index, aligned, through_view
from compiler.ir.primitives import Op
from compiler.ir.types import BOOL, I32, I64, Array, Shape, is_float, is_integer

_DEEPEST = 48
"""How many nodes back from a mask the analysis looks."""


@dataclass(frozen=True)
class Band:
    """The diagonals from `low` to `high`, both included. None leaves that side open."""

    low: Dim | None = None
    high: Dim | None = None

    def complement(self) -> Iterator[Band]:
        if self.low is not None:
            yield Band(high=self.low - 1)
        if self.high is not None:
            yield Band(low=self.high + 1)


@dataclass(frozen=True)
class Interval:
    """Booleans count as 0 and 1. Only `ANYTHING` may be NaN."""

    low: float
    high: float

    @classmethod
    def spanning(cls, *numbers: float) -> Interval:
        return ANYTHING if any(map(math.isnan, numbers)) else cls(min(numbers), max(numbers))


ANYTHING = Interval(-math.inf, math.inf)
FALSE, TRUE, EITHER = Interval(0, 0), Interval(1, 1), Interval(0, 1)

_Element: TypeAlias = Interval | Dim


def apply_op(op: Op, operands: Sequence[Interval]) -> Interval:
    """Bounds on the result of an elementwise operation. The logical ones are for booleans."""
    match op, operands:
        case Op.SELECT, [condition, a, b]:
            if condition in (TRUE, FALSE):
                return a if condition == TRUE else b
            return Interval.spanning(a.low, a.high, b.low, b.high)
        case Op.ADD, [a, b]:
            # Minus infinity hides a key whatever is added to it.
            if -math.inf in (a.high, b.high):
                return Interval(-math.inf, -math.inf)
            return Interval.spanning(a.low + b.low, a.high + b.high)
        case Op.SUB, [a, b]:
            return apply_op(Op.ADD, [a, apply_op(Op.NEG, [b])])
        case Op.NEG, [a]:
            return Interval(-a.high, -a.low)
        case Op.MUL, [a, b]:
            return Interval.spanning(*(x * y for x in (a.low, a.high) for y in (b.low, b.high)))
        case Op.DIV, [a, b] if b.low > 0 or b.high < 0:
            return apply_op(Op.MUL, [a, Interval(1 / b.high, 1 / b.low)])
        case Op.TANH, _:
            return Interval(-1, 1)
        case Op.MIN | Op.AND, [a, b]:
            return Interval(min(a.low, b.low), min(a.high, b.high))
        case Op.MAX | Op.OR, [a, b]:
            return Interval(max(a.low, b.low), max(a.high, b.high))
        case Op.NOT, [a]:
            return Interval(1 - a.high, 1 - a.low)
        case Op.LT | Op.LE | Op.EQ, [a, b]:
            return EITHER if ANYTHING in (a, b) else _compare(op, a, b)
    return ANYTHING


def _compare(op: Op, a: Interval, b: Interval) -> Interval:
    if op is Op.LT:
        return Interval(a.high < b.low, a.low < b.high)
    if op is Op.LE:
        return Interval(a.high <= b.low, a.low <= b.high)
    return Interval(a.low == a.high == b.low == b.high, a.low <= b.high and b.low <= a.high)


class BandAnalysis:
    """Bounds the operands of scores of the given shape, over the elements in `band`."""

    def __init__(self, shape: Shape, band: Band) -> None:
        self._band = band
        self._query, self._key = Symbol.below("query", shape[-2]), Symbol.below("key", shape[-1])
        self._index = (*(Symbol.below("batch", n) for n in shape[:-2]), self._query, self._key)
        self._known: dict[tuple[Value, Index], _Element] = {}
        self.edges: dict[Dim, None] = {}
        """The diagonals after which something that was analysed changes."""
        self.depends_on_query = False
        """Whether something that was analysed may differ from one query to the next."""

    def interval(self, operand: Value) -> Interval:
        return _as_interval(self._element(operand, aligned(self._index, operand), _DEEPEST))

    def _element(self, x: Value, index: Index, depth: int) -> _Element:
        if (x, index) not in self._known:
            found = self._compute(x, index, depth - 1) if depth else ANYTHING
            self._known[x, index] = EITHER if x.dtype == BOOL and found == ANYTHING else found
        return self._known[x, index]

    def _compute(self, x: Value, index: Index, depth: int) -> _Element:
        match x.op:
            case p.Iota():
                return index[0]
            case p.Sizes(values=(size,)) if x.dtype != BOOL:
                return size
            case p.Reshape() if _only_renames(x):
                return self._element(x.inputs[0], index, depth)
            case p.Reshape() | p.Transpose() | p.Slice() | p.Broadcast():
                return self._element(x.inputs[0], through_view(x, index), depth)
            case p.Cast():
                return _cast(self._element(x.inputs[0], index, depth), x)
            case p.Elementwise(op=op):
                operands = [self._element(each, aligned(index, each), depth) for each in x.inputs]
                return self._elementwise(op, operands, x)
        found = self._constant(x.op.array, index) if isinstance(x.op, p.Constant) else ANYTHING
        return self._note_dependence(found, *index) if isinstance(found, Interval) else found

    def _note_dependence(self, found: Interval, *indices: Dim) -> Interval:
        self.depends_on_query |= found.low != found.high and self._query in dims.symbols_of(
            *indices
        )
        return found

    def _elementwise(self, op: Op, operands: list[_Element], x: Value) -> _Element:
        exact = [each for each in operands if not isinstance(each, Interval)]
        if len(exact) == len(operands) == 2:
            a, b = exact
            match op:
                case Op.ADD:
                    return a + b
                case Op.SUB:
                    return a - b
                case Op.MUL:
                    return a * b
                case Op.LE:
                    return self._note_dependence(self._is_not_positive(a - b), a - b)
                case Op.LT:
                    return self._note_dependence(self._is_not_positive(a - b + 1), a - b)
        for each in exact:
            self._note_dependence(_as_interval(each), each)
        is_logical = op in (Op.NOT, Op.AND, Op.OR)
        if (is_logical and x.dtype != BOOL) or (op is Op.DIV and is_integer(x.dtype)):
            return ANYTHING
        return _in_type(apply_op(op, [_as_interval(each) for each in operands]), x)

    def _is_not_positive(self, number: Dim) -> Interval:
        slope, rest = self._along_diagonals(number)
        if slope not in (1, -1):
            return apply_op(Op.LE, [_as_interval(number), Interval(0, 0)])
        # With a slope of 1 the answer is yes up to the edge, and with -1 it is yes after it.
        edge = -rest if slope == 1 else rest - 1
        self.edges[edge] = None
        low, high = self._band.low, self._band.high
        if high is not None and dims.is_at_most(high, edge):
            return TRUE if slope == 1 else FALSE
        if low is not None and dims.is_less(edge, low):
            return FALSE if slope == 1 else TRUE
        return EITHER

    def _along_diagonals(self, number: Dim) -> tuple[Dim | None, Dim]:
        """`(slope, rest)` with `number == slope * diagonal + rest`, where only sizes are in `rest`.
        The slope is None if there is no such form."""
        slope, _ = dims.split_linear(number, self._key)
        rest = number - slope * (self._key - self._query)
        return (slope if dims.symbols_of(slope, rest).isdisjoint(self._index) else None), rest

    def _constant(self, array: Array, index: Index) -> _Element:
        if array.size == 0:
            return ANYTHING
        if array.dtype in (I32, I64) and (polynomial := _progression(array, index)) is not None:
            return polynomial
        if array.ndim >= 2 and min(array.shape[-2:]) > 1:
            slope, offset = self._along_diagonals(index[-1] - index[-2])
            if slope == 1 and (diagonals := _diagonals(array)) is not None:
                array = self._in_band(diagonals, offset + array.shape[-2] - 1)
        return Interval.spanning(float(array.min()), float(array.max())) if array.size else ANYTHING

    def _in_band(self, diagonals: Array, main: Dim) -> Array:
        """Those of a constant's diagonals that the band may meet. `main` numbers diagonal 0."""
        (changes,) = np.nonzero((diagonals[:, 1:] != diagonals[:, :-1]).any(0))
        self.edges.update(dict.fromkeys(int(at) - main for at in (*changes[:1], *changes[-1:])))
        low, high = self._band.low, self._band.high
        start = 0 if low is None else max(dims.bounds(low + main)[0], 0)
        end = None if high is None else max(dims.bounds(high + main)[1] + 1, 0)
        return diagonals[:, start:end]


def _only_renames(reshape: Value) -> bool:
    """If no axis shrinks then none grows. A slice of a mask table, min(n, 1024), becomes n so."""
    old, new = reshape.inputs[0].shape, reshape.shape
    return len(old) == len(new) and all(map(dims.is_at_most, old, new))


def _as_interval(element: _Element) -> Interval:
    return element if isinstance(element, Interval) else Interval(*dims.bounds(element))


def _in_type(interval: Interval, x: Value) -> Interval:
    """What becomes of the bounds in the type of `x`, in which they are rounded or may wrap."""
    if is_float(x.dtype):
        with np.errstate(over="ignore"):
            return Interval(*map(float, np.array([interval.low, interval.high]).astype(x.dtype)))
    # Small numbers fit every integer type. Nothing larger is of use in a mask.
    return interval if interval.low >= 0 and interval.high <= 127 else ANYTHING


def _cast(element: _Element, x: Value) -> _Element:
    if not isinstance(element, Interval) and x.dtype in (I32, I64):
        return element
    interval = _as_interval(element)
    if x.dtype == BOOL:
        return apply_op(Op.NOT, [apply_op(Op.EQ, [interval, Interval(0, 0)])])
    if is_float(x.inputs[0].dtype) and not is_float(x.dtype) and interval != ANYTHING:
        interval = Interval(*map(float, np.trunc([interval.low, interval.high])))
    return _in_type(interval, x)


def _progression(array: Array, index: Index) -> Dim | None:
    """The element at `index`, if the constant is an arithmetic progression, as a Range is."""
    moving = [at for at, size in zip(index, array.shape, strict=True) if size != 1]
    if len(moving) > 1:
        return None
    numbers = array.ravel()
    if not moving:
        return int(numbers[0])
    steps = np.diff(numbers)
    return int(numbers[0]) + int(steps[0]) * moving[0] if (steps == steps[0]).all() else None


def _diagonals(array: Array) -> Array | None:
    """For each matrix, the values of its diagonals from the lowest up, if each has only one."""
    if not (array[..., 1:, 1:] == array[..., :-1, :-1]).all():
        return None
    diagonals = np.concatenate([array[..., ::-1, 0], array[..., 0, 1:]], -1)
    return diagonals.reshape(-1, diagonals.shape[-1])

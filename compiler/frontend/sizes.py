"""Keeps arithmetic on sizes simple enough to prove things about."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim, Symbol
from compiler.ir.folding import MAX_SIZES, array_of, dims_of, scalar_of, source_of
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import F32, F64, I64, is_float, static

_DEEPEST = 10
_FINEST = 64
"""The largest denominator of a constant that counts as exact."""
_LARGEST_WHOLE = 2**24


def with_short_sizes(b: Builder, x: Value) -> Value:
    """`x`, with a symbol in place of each size that has grown unwieldy.

    Sizes that come from data do not cancel, so each layer of a model would multiply their length.
    """
    long = list(dict.fromkeys(filter(dims.is_too_complex, x.shape)))
    if not long:
        return x
    names = {size: Symbol(f"a size of the result of {b.origin}") for size in long}
    b.emit_all(p.Read(tuple(names.values())), b.sizes(long))
    return b.emit(p.Reshape(tuple(names.get(size, size) for size in x.shape)), x)


def truncated_sizes(b: Builder, x: Value) -> Value | None:
    """Floats as int64 dimensions, if exact arithmetic on sizes is all that made them.

    Exporters write `ceil(height / 7)` in floats, and some slice every shape as floats. The result
    is what fp32 gives, up to the 2**24 to which it counts.
    """
    return _rounded(b, x, None, _DEEPEST)


@dataclass(frozen=True)
class _Fraction:
    top: Value
    bottom: int


def _rounded(b: Builder, x: Value, rounding: Op | None, depth: int) -> Value | None:
    """`rounding` is FLOOR, CEIL, or None for towards zero. An inexact quotient is allowed only
    directly under this rounding."""
    divides = x.op == p.Elementwise(Op.DIV)
    parts = _all_exact(b, x.inputs if divides else [x], depth)
    shape = static(x.shape)
    if parts is None or shape is None:
        return None
    first, second = parts if divides else (*parts, _Fraction(b.scalar(1, I64), 1))
    tops, bottoms = (
        dims_of(b.broadcast(b.mul(one.top, other.bottom), shape))
        for one, other in ((first, second), (second, first))
    )
    if tops is None or bottoms is None or not all(dims.is_at_most(0, n) for n in bottoms):
        return None
    if 0 in bottoms:
        return None
    pairs = zip(tops, bottoms, strict=True)
    return b.emit(source_of([_quotient(*pair, rounding) for pair in pairs], shape, I64))


def _quotient(top: Dim, bottom: Dim, rounding: Op | None) -> Dim:
    if bottom == 1:
        return top
    if rounding is None:
        return dims.truncated_div(top, bottom)
    return top // bottom if rounding is Op.FLOOR else dims.ceil_div(top, bottom)


def _all_exact(b: Builder, values: Sequence[Value], depth: int) -> list[_Fraction] | None:
    found = []
    for x in values:
        small = isinstance(x.size, int) and 0 < x.size <= MAX_SIZES
        fraction = _exact(b, x, depth - 1) if depth and small else None
        if fraction is None or dims_of(fraction.top) is None:
            return None
        found.append(fraction)
    return found


def _exact(b: Builder, x: Value, depth: int) -> _Fraction | None:
    if not is_float(x.dtype):
        return _Fraction(b.cast(x, I64), 1) if isinstance(x.op, p.Sizes) else None
    if x.dtype not in (F32, F64) or x.op is None:
        return None
    if (array := array_of(x)) is not None:
        if not (abs(array) <= _LARGEST_WHOLE).all():
            return None
        bottom = max(number.as_integer_ratio()[1] for number in array.ravel().tolist())
        return _Fraction(b.constant(array * bottom, I64), bottom) if bottom <= _FINEST else None
    op = x.op.op if isinstance(x.op, p.Elementwise) else None
    if op in (Op.FLOOR, Op.CEIL):
        whole = _rounded(b, x.inputs[0], op, depth)
        return _Fraction(whole, 1) if whole else None
    if op is Op.DIV:
        divisor = scalar_of(x.inputs[1]) or 0
        is_exact = math.frexp(divisor)[0] == 0.5 and 1 <= divisor <= _LARGEST_WHOLE
        parts = _all_exact(b, x.inputs[:1], depth) if is_exact else None
        if parts is None:
            return None
        return _Fraction(b.broadcast(parts[0].top, x.shape), parts[0].bottom * int(divisor))
    return _combined(b, x, op, depth)


def _combined(b: Builder, x: Value, op: Op | None, depth: int) -> _Fraction | None:
    linear = op in (Op.ADD, Op.SUB, Op.NEG, Op.MIN, Op.MAX, Op.MUL)
    moves = isinstance(x.op, (*p.VIEWS, p.Concat, p.Cast))
    parts = _all_exact(b, x.inputs, depth) if linear or moves else None
    if parts is None or x.op is None or math.prod(each.bottom for each in parts) > _LARGEST_WHOLE:
        return None
    if isinstance(x.op, p.Cast):
        return parts[0]
    if op is Op.MUL:
        return _Fraction(b.mul(parts[0].top, parts[1].top), parts[0].bottom * parts[1].bottom)
    bottom = max(each.bottom for each in parts)
    tops = (b.mul(each.top, bottom // each.bottom) for each in parts)
    return _Fraction(b.emit(x.op, *tops), bottom)

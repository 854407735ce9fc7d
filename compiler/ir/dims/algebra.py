"""The functions of dimensions that are not polynomial, each simplified as it is made."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping

from compiler.ir.dims.expr import (
    Atom,
    Compound,
    Dim,
    Expr,
    Function,
    Symbol,
    bounds,
    divide,
    from_terms,
    raw_terms,
    symbols_of,
)
from compiler.ir.dims.proofs import nonnegative


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def floor_div(a: Dim, b: Dim) -> Dim:
    if not isinstance(b, Expr):
        b = operator.index(b)
        if b in (0, 1) or not isinstance(a, Expr):
            return a // b if b > 1 or b < 0 else a * b
        if b < 0:
            a, b = -a, -b
    quotient, rest = divide(a, b)
    if rest == 0 or _within(rest, b):
        return quotient
    if isinstance(b, int):
        carry = raw_terms(rest).get((), 0) // b
        quotient, rest = quotient + carry, rest - carry * b
        if isinstance(rest, int) or (carry and _within(rest, b)):
            return quotient
        if (simpler := _divide_remainders(rest, b)) is not None:
            return quotient + simpler
    if bounds(b)[0] >= 0:
        for factor in _common_factors(rest, b):
            high, low = divide(rest, factor)
            if high != 0 and _within(low, factor):
                return quotient + floor_div(high, divide(b, factor)[0])
        inner, offset = _atom_plus_constant(rest, Function.FLOOR_DIV)
        if inner is not None and bounds(inner.operands[1])[0] >= (1 if offset else 0):
            top, bottom = inner.operands
            return quotient + floor_div(top + offset * bottom, bottom * b)
    return quotient + _quotient(rest, b)


def _divide_remainders(dividend: Dim, divisor: int) -> Dim | None:
    """The quotient of an index in which the terms of two remainders have merged, if it simplifies.

    With `c = i - 2560 * q` and `p = q - 1024 * r`, the index `1024 * c + p` has the one term
    `-2621439 * q`. That hides the factor 1024, and overflows long before the index does.
    """
    terms = raw_terms(dividend)
    merged = [c for monomial, c in terms.items() if monomial and c < 0]
    if not merged or all(symbol.extent is None for symbol in symbols_of(dividend)):
        return None
    atoms = {atom for monomial in terms for atom in monomial}
    for factor in _common_factors(dividend, divisor):
        if isinstance(factor, int) and any(c < -factor and c % factor for c in merged):
            inner = floor_div(dividend, factor)
            if all(atoms.issuperset(monomial) for monomial in raw_terms(inner)):
                return floor_div(inner, divisor // factor)
    whole = from_terms({m: c // divisor for m, c in terms.items() if m and c < -divisor})
    rest = dividend - whole * divisor
    (low, high), (new_low, new_high) = bounds(dividend), bounds(rest)
    return whole + floor_div(rest, divisor) if 2 * (new_high - new_low) < high - low else None


def _within(dim: Dim, limit: Dim) -> bool:
    return nonnegative(limit - 1 - dim) and nonnegative(dim)


def _common_factors(dividend: Dim, divisor: Dim) -> Iterator[Dim]:
    """Proper factors of `divisor` that divide some term of `dividend`."""
    content = math.gcd(*raw_terms(divisor).values())
    shared = {math.gcd(content, c) for monomial, c in raw_terms(dividend).items() if monomial}
    yield from (n for n in sorted(shared, reverse=True) if n != 1 and n != divisor)
    if len(raw_terms(divisor)) == 1:
        (monomial,) = raw_terms(divisor)
        yield from (atom for atom in monomial if atom is not divisor and bounds(atom)[0] >= 0)


def _atom_plus_constant(dim: Dim, function: Function) -> tuple[Compound | None, int]:
    offset = raw_terms(dim).get((), 0)
    atom = dim - offset
    if isinstance(atom, Compound) and atom.function is function:
        return atom, offset
    return None, 0


def _quotient(a: Dim, b: Dim) -> Dim:
    (low, high), (least, most) = bounds(a), bounds(b)
    if least < 0:
        reach = max(abs(low), abs(high))
        return Compound.of(Function.FLOOR_DIV, (a, b), -reach, reach)
    if low < 0 and nonnegative(a):
        low = 0
    corners = [top // max(bottom, 1) for top in (low, high) for bottom in (least, most)]
    if least == 0:
        corners.append(0)
    if min(corners) == max(corners):
        return corners[0]
    return Compound.of(Function.FLOOR_DIV, (a, b), min(corners), max(corners))


def ceil_div(a: Dim, b: Dim) -> Dim:
    """For a positive `b`."""
    return floor_div(a + b - 1, b)


def exact_div(a: Dim, b: Dim) -> Dim | None:
    """`a / b` where that is proved to leave no remainder."""
    if b == 0:
        return None
    quotient, rest = divide(a, b)
    return quotient if rest == 0 else None


def truncated_div(a: Dim, b: Dim) -> Dim:
    """Division as C and ONNX do it, rounding towards zero."""
    sign = (1 - 2 * if_less(a, 0)) * (1 - 2 * if_less(b, 0))
    return sign * floor_div(absolute(a), absolute(b))


def minimum(*dims: Dim) -> Dim:
    return _extreme(Function.MIN, dims)


def maximum(*dims: Dim) -> Dim:
    return _extreme(Function.MAX, dims)


def _extreme(function: Function, dims: tuple[Dim, ...]) -> Dim:
    if not any(isinstance(dim, Expr) for dim in dims):
        return function([dim for dim in dims if not isinstance(dim, Expr)])
    sign = 1 if function is Function.MAX else -1
    kept: list[Dim] = []
    for dim in dims:
        inner, offset = _atom_plus_constant(dim, function)
        for new in [dim] if inner is None else [each + offset for each in inner.operands]:
            if not any(nonnegative((old - new) * sign) for old in kept):
                kept = [old for old in kept if not nonnegative((new - old) * sign)]
                kept.append(new)
    if len(kept) == 1:
        return kept[0]
    lows, highs = zip(*map(bounds, kept), strict=True)
    return Compound.of(function, tuple(kept), function(list(lows)), function(list(highs)))


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    """`high` wins where it is under `low`."""
    return minimum(maximum(dim, low), high)


def absolute(dim: Dim) -> Dim:
    return maximum(dim, -dim)


def if_less(a: Dim, b: Dim) -> Dim:
    """1 where `a < b`, else 0."""
    return clamp(b - a, 0, 1)


def if_equal(a: Dim, b: Dim) -> Dim:
    """1 where `a == b`, else 0."""
    return 1 - minimum(absolute(a - b), 1)


def select(flag: Dim, chosen: Dim, otherwise: Dim) -> Dim:
    """`chosen` where `flag` is 1, `otherwise` where it is 0."""
    return otherwise + flag * (chosen - otherwise)


def broadcast(*dims: Dim) -> Dim:
    """The size that `dims` broadcast to, provided that they do."""
    kept: list[Dim] = []
    for dim in dims:
        low, high = bounds(dim)
        if low > 1 or high < 1:
            return next((d for d in dims if isinstance(d, int) and d != 1), dim)
        merged = isinstance(dim, Compound) and dim.function is Function.BROADCAST
        for each in dim.operands if merged and isinstance(dim, Compound) else (dim,):
            if each != 1 and each not in kept:
                kept.append(each)
    if len(kept) < 2:
        return kept[0] if kept else 1
    lows, highs = zip(*map(bounds, kept), strict=True)
    return Compound.of(Function.BROADCAST, tuple(kept), min(lows), max(highs))


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    """`dim` with some symbols replaced, and simplified again."""
    done: dict[Atom, Dim] = dict(values.items())

    def visit(dim: Dim) -> Dim:
        if symbols_of(dim).isdisjoint(values):
            return dim
        if not isinstance(dim, Atom):
            return sum(c * product(map(visit, m)) for m, c in raw_terms(dim).items())
        if dim not in done:
            assert isinstance(dim, Compound)
            done[dim] = apply(dim.function, *map(visit, dim.operands))
        return done[dim]

    return visit(dim)


def apply(function: Function, *operands: Dim) -> Dim:
    if function is Function.FLOOR_DIV:
        return floor_div(*operands)
    return broadcast(*operands) if function is Function.BROADCAST else _extreme(function, operands)

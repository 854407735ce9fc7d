"""Functions of dimensions beyond the arithmetic operators. Each simplifies its result."""

import math
from collections.abc import Iterable, Mapping

from compiler.ir.dims.expr import (
    Atom,
    Compound,
    Dim,
    Expr,
    Function,
    Monomial,
    Symbol,
    atom_plus_constant,
    bounds,
    divide,
    floor_div,
    from_terms,
    nonnegative,
    raw_terms,
    symbols_of,
)
from compiler.ir.dims.growth import nested_compounds


def total(dims: Iterable[Dim]) -> Dim:
    """The sum, in linear time. Python's `sum` would copy all the earlier terms at each step."""
    terms: dict[Monomial, int] = {}
    for dim in dims:
        for monomial, coefficient in raw_terms(dim).items():
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return from_terms(terms)


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


def ceil_div(a: Dim, b: Dim) -> Dim:
    """Division that rounds up. `b` must be positive."""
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
        inner, offset = atom_plus_constant(dim, function)
        for new in [dim] if inner is None else [each + offset for each in inner.operands]:
            if not any(nonnegative((old - new) * sign) for old in kept):
                kept = [old for old in kept if not nonnegative((new - old) * sign)]
                kept.append(new)
    if len(kept) == 1:
        return kept[0]
    lows, highs = zip(*map(bounds, kept), strict=True)
    return Compound.of(function, tuple(kept), function(list(lows)), function(list(highs)))


def clamp(dim: Dim, low: Dim, high: Dim) -> Dim:
    """`dim`, limited to the range from `low` to `high`. If `high < low`, the result is `high`."""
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
            return total(c * product(map(visit, m)) for m, c in raw_terms(dim).items())
        if dim not in done:
            assert isinstance(dim, Compound)
            for inner in nested_compounds(dim, done.__contains__):
                done[inner] = visit(inner)
            done[dim] = apply(dim.function, *map(visit, dim.operands))
        return done[dim]

    return visit(dim)


def apply(function: Function, *operands: Dim) -> Dim:
    if function is Function.FLOOR_DIV:
        return floor_div(*operands)
    return broadcast(*operands) if function is Function.BROADCAST else _extreme(function, operands)

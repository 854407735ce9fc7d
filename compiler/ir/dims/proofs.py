"""Deciding comparisons of dimensions. Sound, and incomplete: None means unknown."""

from collections.abc import Iterator

from compiler.ir.dims.expr import (
    Atom,
    Compound,
    Dim,
    Expr,
    Function,
    Symbol,
    bounds,
    divide,
    split_linear,
    symbols_of,
)

_EFFORT = 24
"""How many eliminations one proof may try."""


def is_at_most(a: Dim, b: Dim) -> bool | None:
    if bounds(a)[1] <= bounds(b)[0]:
        return True
    if nonnegative(b - a):
        return True
    return False if nonnegative(a - b - 1) else None


def is_less(a: Dim, b: Dim) -> bool | None:
    return is_at_most(a + 1, b)


def is_equal(a: Dim, b: Dim) -> bool | None:
    if a == b:
        return True
    if isinstance(b, int) and not isinstance(a, Expr):
        return False
    if isinstance(b, int) and isinstance(a, Symbol) and a.extent is None:
        return None if bounds(a)[0] <= b <= bounds(a)[1] else False
    return False if nonnegative(a - b - 1) or nonnegative(b - a - 1) else None


def is_multiple(dim: Dim, factor: int) -> bool:
    """Whether `factor` is proved to divide `dim`."""
    return divide(dim, factor)[1] == 0


def nonnegative(dim: Dim) -> bool:
    """Whether `dim >= 0` is proved."""
    return _prove(dim, iter(range(_EFFORT)))


def _prove(dim: Dim, effort: Iterator[int]) -> bool:
    """Replace the newest atom by something that makes `dim` no larger, until intervals decide."""
    low, high = bounds(dim)
    if low >= 0:
        return True
    if high < 0 or not isinstance(dim, Expr) or next(effort, None) is None:
        return False
    atoms = [atom for monomial in dim.terms for atom in monomial if _is_related(atom)]
    if not atoms:
        return False
    atom = max(atoms, key=lambda atom: atom.serial)
    scale, rest = split_linear(dim, atom)
    least, most = bounds(scale)
    if least < 0 < most:
        return False
    rising = least >= 0
    if isinstance(atom, Symbol):
        assert atom.extent is not None
        return _prove(rest if rising else rest + scale * (atom.extent - 1), effort)
    assert isinstance(atom, Compound)
    if atom.function is Function.FLOOR_DIV:
        if any(_prove(bound, effort) for bound in _without_quotient(atom, scale, rest, rising)):
            return True
    else:
        cases = (_prove(rest + scale * operand, effort) for operand in atom.operands)
        one_is_enough = atom.function is (Function.MAX if rising else Function.MIN)
        if any(cases) if one_is_enough else all(cases):
            return True
    return _prove(rest + scale * bounds(atom)[0 if rising else 1], effort)


def _is_related(atom: Atom) -> bool:
    """Whether more is known about `atom` than its interval."""
    return not isinstance(atom, Symbol) or atom.extent is not None


def _without_quotient(quotient: Compound, scale: Dim, rest: Dim, rising: bool) -> Iterator[Dim]:
    """Expressions whose being nonnegative proves that `rest + scale * quotient` is.

    They follow from `a - (b - 1) <= b * (a // b) <= a`. A symbolic `b` counts as positive only
    where an index is divided, because a kernel over an empty axis never runs.
    """
    a, b = quotient.operands
    if bounds(b)[0] < (0 if _has_index(a) else 1):
        return
    bound = a - b + 1 if rising else a
    times, remainder = divide(scale, b)
    if remainder == 0:
        yield rest + times * bound
    else:
        yield b * rest + scale * bound + b - 1


def _has_index(dim: Dim) -> bool:
    return any(symbol.extent is not None for symbol in symbols_of(dim))

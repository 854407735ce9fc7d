"""Symbolic integers in canonical form: polynomials over symbols and a few non-polynomial functions.

There is no remainder function: `a % b` is `a - b * (a // b)`. When a reshape splits an index into a
quotient and a remainder, and an address joins them again, the terms cancel with no special rule.

Expressions, floor division and proofs of sign are mutually recursive, and so share this module:
`//` is an operator of `Expr`, simplifying a quotient takes proofs, and a proof builds expressions.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import lru_cache
from typing import NoReturn, TypeAlias

from compiler.ir.dims.polynomials import add, by_serial, long_division, multiply

MAX_SIZE = 2**31 - 1
"""The longest axis that a tensor may have."""

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "Mapping[Monomial, int]"

_PROOF_STEPS = 24
"""How many atoms one proof may try to eliminate."""

_serials = itertools.count()


class Expr:
    """A sum of products of atoms, with integer coefficients. Never a plain integer."""

    __slots__ = ("_bounds", "_hash", "_symbols", "terms")

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self._hash: int | None = None
        self._bounds: tuple[int, int] | None = None
        self._symbols: frozenset[Symbol] | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Expr and self.terms == other.terms)

    def __bool__(self) -> NoReturn:
        raise TypeError(f"whether {self} is zero is not known until the program runs")

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other, 1)

    __radd__ = __add__

    def __sub__(self, other: Dim) -> Dim:
        return _add(self, other, -1)

    def __rsub__(self, other: Dim) -> Dim:
        return _add(other, self, -1)

    def __neg__(self) -> Dim:
        return self * -1

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, Expr):
            factor = operator.index(other)
            if factor in (0, 1):
                return self if factor else 0
            return _from_nonzero({m: c * factor for m, c in self.terms.items()})
        return from_terms(multiply(self.terms, other.terms))

    __rmul__ = __mul__

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * floor_div(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * floor_div(other, self)

    def __repr__(self) -> str:
        text = ""
        for monomial, coefficient in terms_of(self):
            factors = [repr(atom) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


Dim: TypeAlias = int | Expr


class Atom(Expr):
    """A factor of a monomial. Atoms are equal only when they are the same object."""

    __slots__ = ("serial",)
    _bounds: tuple[int, int]
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __init__(self, low: int, high: int, symbols: frozenset[Symbol]) -> None:
        self.serial = next(_serials)
        super().__init__({(self,): 1})
        self._bounds = (low, high)
        self._symbols = symbols


class Symbol(Atom):
    """An integer that is known when the program runs. The name is only used in messages."""

    __slots__ = ("compounds", "extent", "name")

    def __init__(self, name: str, low: int = 0, high: int = MAX_SIZE) -> None:
        super().__init__(low, high, frozenset((self,)))
        self.name = name
        self.extent: Dim | None = None
        # Interns the compounds whose newest symbol this is, so that they are freed with it.
        self.compounds: dict[object, Compound] = {}

    @classmethod
    def below(cls, name: str, extent: Dim) -> Symbol:
        """An index in `range(extent)`."""
        symbol = cls(name, 0, max(bounds(extent)[1] - 1, 0))
        symbol.extent = extent
        return symbol

    def __repr__(self) -> str:
        return self.name


class Function(Enum):
    FLOOR_DIV = "floordiv"
    """Rounds down; anything divided by zero is zero."""
    MIN = "min"
    MAX = "max"
    BROADCAST = "broadcast"
    """The operand that is not 1, or 1."""

    def __call__(self, values: list[int]) -> int:
        if self is Function.FLOOR_DIV:
            return values[0] // values[1] if values[1] else 0
        if self is Function.BROADCAST:
            return next((value for value in values if value != 1), 1)
        return min(values) if self is Function.MIN else max(values)


class Compound(Atom):
    """A function of dimensions that does not simplify. `Compound.of` interns them."""

    __slots__ = ("depth", "function", "operands")
    function: Function
    operands: tuple[Dim, ...]
    depth: int
    """How deeply functions nest in it. A function of n operands counts as n - 1 binary ones."""

    @classmethod
    def of(cls, function: Function, operands: tuple[Dim, ...], low: int, high: int) -> Compound:
        symbols = symbols_of(*operands)
        known = max(symbols, key=by_serial).compounds
        key = (function, operands if function is Function.FLOOR_DIV else frozenset(operands))
        if key not in known:
            known[key] = compound = cls(low, high, symbols)
            compound.function, compound.operands = function, operands
            compound.depth = max(len(operands) - 1, 1) + max(map(depth_of, operands))
        return known[key]

    def __repr__(self) -> str:
        return self._describe(depth=4)

    def _describe(self, depth: int) -> str:
        # Operands are shared, so the whole text of a deep compound is exponentially long.
        def show(dim: Dim) -> str:
            if isinstance(dim, Compound):
                return dim._describe(depth - 1)
            nested = any(isinstance(a, Compound) for m, _ in terms_of(dim) for a in m)
            return "..." if nested else repr(dim)

        operands = ", ".join(map(show, self.operands)) if depth else "..."
        return f"{self.function.value}({operands})"


def from_terms(terms: Terms) -> Dim:
    if not all(terms.values()):
        terms = {monomial: c for monomial, c in terms.items() if c}
    return _from_nonzero(terms)


def _from_nonzero(terms: Terms) -> Dim:
    if len(terms) > 1:
        return Expr(terms)
    for monomial, coefficient in terms.items():
        if not monomial:
            return coefficient
        return monomial[0] if coefficient == 1 and len(monomial) == 1 else Expr(terms)
    return 0


def raw_terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): operator.index(dim)}


def terms_of(dim: Dim) -> list[tuple[Monomial, int]]:
    """The terms in an order that is the same in every process, the constant last."""
    terms = list(raw_terms(dim).items())
    if len(terms) > 1:
        terms.sort(key=lambda term: (not term[0], *map(by_serial, term[0])))
    return terms


def symbols_of(*dims: Dim) -> frozenset[Symbol]:
    found: frozenset[Symbol] = frozenset()
    for dim in dims:
        if isinstance(dim, Expr):
            if dim._symbols is None:
                dim._symbols = symbols_of(*(atom for monomial in dim.terms for atom in monomial))
            found = found | dim._symbols if found else dim._symbols
    return found


def compounds_of(dim: Dim) -> list[Compound]:
    """The compounds that are factors of its terms, without those nested inside them."""
    return [atom for monomial in raw_terms(dim) for atom in monomial if isinstance(atom, Compound)]


def depth_of(dim: Dim) -> int:
    return max((compound.depth for compound in compounds_of(dim)), default=0)


def bounds(dim: Dim) -> tuple[int, int]:
    """An interval that holds every value of `dim`."""
    if not isinstance(dim, Expr):
        return dim, dim
    if dim._bounds is None:
        low = high = 0
        for monomial, coefficient in dim.terms.items():
            least = most = coefficient
            for atom in monomial:
                a, b = atom._bounds
                if least == most:
                    least, most = (least * a, least * b) if least >= 0 else (least * b, least * a)
                else:
                    corners = (least * a, least * b, most * a, most * b)
                    least, most = min(corners), max(corners)
            low, high = low + least, high + most
        dim._bounds = (low, high)
    return dim._bounds


def split_linear(dim: Dim, atom: Atom) -> tuple[Dim, Dim]:
    """`(coefficient, rest)` with `dim == coefficient * atom + rest`.

    Either may still depend on `atom`, through a power of it or through a compound.
    """
    with_atom, without = {}, {}
    for monomial, coefficient in raw_terms(dim).items():
        if atom in monomial:
            at = monomial.index(atom)
            with_atom[monomial[:at] + monomial[at + 1 :]] = coefficient
        else:
            without[monomial] = coefficient
    return from_terms(with_atom), from_terms(without)


def divide(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """`(quotient, rest)` with `dividend == quotient * divisor + rest`.

    The quotient is 0 unless the division leaves `rest` with fewer terms than `dividend`.
    """
    if isinstance(divisor, int):
        terms = raw_terms(dividend)
        whole = {m: c // divisor for m, c in terms.items() if c % divisor == 0}
        if not whole:
            return 0, dividend
        return from_terms(whole), from_terms({m: c for m, c in terms.items() if c % divisor})
    quotient, rest = map(from_terms, long_division(raw_terms(dividend), divisor.terms))
    shorter = rest == 0 or len(raw_terms(rest)) < len(raw_terms(dividend))
    return (quotient, rest) if shorter else (0, dividend)


def _add(left: Dim, right: Dim, sign: int) -> Dim:
    if isinstance(right, int) and right == 0:
        return left
    return from_terms(add(raw_terms(left), raw_terms(right), sign))


# Floor division.


def floor_div(a: Dim, b: Dim) -> Dim:
    """`a // b`, with as much as possible moved out of the division. Division by 0 gives 0."""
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
        inner, offset = atom_plus_constant(rest, Function.FLOOR_DIV)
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
    """Whether `0 <= dim < limit` is proved."""
    (low, high), (least, _) = bounds(dim), bounds(limit)
    return (high < least or nonnegative(limit - 1 - dim)) and (low >= 0 or nonnegative(dim))


def _common_factors(dividend: Dim, divisor: Dim) -> Iterator[Dim]:
    """Proper factors of `divisor` that divide some term of `dividend`."""
    content = math.gcd(*raw_terms(divisor).values())
    shared = {math.gcd(content, c) for monomial, c in raw_terms(dividend).items() if monomial}
    yield from (n for n in sorted(shared, reverse=True) if n != 1 and n != divisor)
    if len(raw_terms(divisor)) == 1:
        (monomial,) = raw_terms(divisor)
        yield from (atom for atom in monomial if atom is not divisor and bounds(atom)[0] >= 0)


def atom_plus_constant(dim: Dim, function: Function) -> tuple[Compound | None, int]:
    """`(atom, n)` if `dim` is `atom + n` for a compound of `function`, or else `(None, 0)`."""
    offset = raw_terms(dim).get((), 0)
    atom = dim - offset
    if isinstance(atom, Compound) and atom.function is function:
        return atom, offset
    return None, 0


def _quotient(a: Dim, b: Dim) -> Dim:
    """The atom for a division that does not simplify, or a constant if its bounds meet."""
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


# Proofs of sign.


def nonnegative(dim: Dim) -> bool:
    """Whether `dim >= 0` is proved."""
    low, high = bounds(dim)
    return low >= 0 or (high >= 0 and _is_proved(dim))


@lru_cache(maxsize=1024)
def _is_proved(dim: Dim) -> bool:
    """The layers of a model ask the same about their sizes again and again."""
    return _prove(dim, iter(range(_PROOF_STEPS)))


def _prove(dim: Dim, effort: Iterator[int]) -> bool:
    """Replace the newest atom by something that makes `dim` no larger, until intervals decide."""
    low, high = bounds(dim)
    if low >= 0:
        return True
    if high < 0 or not isinstance(dim, Expr) or next(effort, None) is None:
        return False
    if len(dim.terms) > _PROOF_STEPS:
        return False  # Each step would be slow, and there are too few to reach every term.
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
        least_case = rest if rising else rest + scale * (atom.extent - 1)
        return _prove(least_case, effort) if _has_index(least_case) else nonnegative(least_case)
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

"""Canonical integer polynomials over symbols and a few opaque functions.

There is no remainder function: `a % b` is `a - b * (a // b)`. So an index that a reshape split
into quotient and remainder collapses, with no rule, when an address puts the two together again.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping
from enum import Enum
from typing import NoReturn, TypeAlias

MAX_SIZE = 2**31 - 1
"""The longest axis that a tensor may have."""

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "Mapping[Monomial, int]"

_serials = itertools.count()
_by_serial = operator.attrgetter("serial")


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
            if factor == 1:
                return self
            return from_terms({m: c * factor for m, c in self.terms.items()})
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in other.terms.items():
                monomial = tuple(sorted(left + right, key=_by_serial))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __rmul__ = __mul__

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_div(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * _floor_div(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * _floor_div(other, self)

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
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __init__(self, low: int, high: int, symbols: frozenset[Symbol]) -> None:
        self.serial = next(_serials)
        super().__init__({(self,): 1})
        self._bounds = (low, high)
        self._symbols = symbols


class Symbol(Atom):
    """An integer that is known when the program runs. The name is only for people."""

    __slots__ = ("compounds", "extent", "name")

    def __init__(self, name: str, low: int = 0, high: int = MAX_SIZE) -> None:
        super().__init__(low, high, frozenset((self,)))
        self.name = name
        self.extent: Dim | None = None
        # The compounds whose newest symbol this is: they are shared, and die with it.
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
    """A function of dimensions that does not simplify. `Compound.of` makes each one once."""

    __slots__ = ("function", "operands")
    function: Function
    operands: tuple[Dim, ...]

    @classmethod
    def of(cls, function: Function, operands: tuple[Dim, ...], low: int, high: int) -> Compound:
        symbols = symbols_of(*operands)
        known = max(symbols, key=_by_serial).compounds
        key = (function, operands if function is Function.FLOOR_DIV else frozenset(operands))
        if key not in known:
            known[key] = compound = cls(low, high, symbols)
            compound.function, compound.operands = function, operands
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
    kept = {monomial: c for monomial, c in terms.items() if c}
    if len(kept) > 1:
        return Expr(kept)
    for monomial, coefficient in kept.items():
        if not monomial:
            return coefficient
        return monomial[0] if coefficient == 1 and len(monomial) == 1 else Expr(kept)
    return 0


def raw_terms(dim: Dim) -> Terms:
    return dim.terms if isinstance(dim, Expr) else {(): operator.index(dim)}


def terms_of(dim: Dim) -> list[tuple[Monomial, int]]:
    """The terms in an order that is the same in every process, the constant last."""
    return sorted(
        raw_terms(dim).items(), key=lambda term: (not term[0], [a.serial for a in term[0]])
    )


def symbols_of(*dims: Dim) -> frozenset[Symbol]:
    found: frozenset[Symbol] = frozenset()
    for dim in dims:
        if isinstance(dim, Expr):
            if dim._symbols is None:
                dim._symbols = symbols_of(*(atom for monomial in dim.terms for atom in monomial))
            found = found | dim._symbols if found else dim._symbols
    return found


def bounds(dim: Dim) -> tuple[int, int]:
    """An interval that holds every value of `dim`."""
    if not isinstance(dim, Expr):
        return dim, dim
    if dim._bounds is None:
        low = high = 0
        for monomial, coefficient in dim.terms.items():
            least = most = coefficient
            for atom in monomial:
                a, b = bounds(atom)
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
    """`(quotient, rest)` with `dividend == quotient * divisor + rest`, and `rest` short."""
    if isinstance(divisor, int):
        terms = raw_terms(dividend)
        return (
            from_terms({m: c // divisor for m, c in terms.items() if c % divisor == 0}),
            from_terms({m: c for m, c in terms.items() if c % divisor}),
        )
    lead, scale = max(divisor.terms.items(), key=_degree)
    quotient: Dim = 0
    rest = dividend
    while True:
        for monomial, coefficient in sorted(raw_terms(rest).items(), key=_degree, reverse=True):
            factors = _without(monomial, lead)
            if factors is not None and coefficient and coefficient % scale == 0:
                step = from_terms({factors: coefficient // scale})
                quotient, rest = quotient + step, rest - step * divisor
                break
        else:
            shorter = rest == 0 or len(raw_terms(rest)) < len(raw_terms(dividend))
            return (quotient, rest) if shorter else (0, dividend)


def _degree(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    """A monomial order, which is what makes long division end."""
    return len(term[0]), [atom.serial for atom in reversed(term[0])]


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    left = list(monomial)
    for factor in factors:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


def _add(left: Dim, right: Dim, sign: int) -> Dim:
    terms = dict(raw_terms(left))
    for monomial, coefficient in raw_terms(right).items():
        terms[monomial] = terms.get(monomial, 0) + sign * coefficient
    return from_terms(terms)


def _floor_div(dividend: Dim, divisor: Dim) -> Dim:
    # Division needs proofs, and proofs need the rest of this module.
    from compiler.ir.dims.algebra import floor_div

    return floor_div(dividend, divisor)

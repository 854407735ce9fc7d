"""Arithmetic on sparse polynomials with integer coefficients, whatever their variables stand for.

A polynomial is a mapping from monomials to coefficients. A monomial is a tuple of variables, sorted
by serial number, in which a variable is repeated for each power. The empty monomial holds the
constant term. Results may have coefficients of zero.
"""

import operator
from collections.abc import Mapping
from typing import Protocol, TypeAlias, TypeVar


class Variable(Protocol):
    serial: int


V = TypeVar("V", bound=Variable)
Polynomial: TypeAlias = Mapping[tuple[V, ...], int]

by_serial = operator.attrgetter("serial")


def add(left: Polynomial[V], right: Polynomial[V], scale: int) -> Polynomial[V]:
    """`left + scale * right`."""
    terms = dict(left)
    for monomial, coefficient in right.items():
        terms[monomial] = terms.get(monomial, 0) + scale * coefficient
    return terms


def multiply(left: Polynomial[V], right: Polynomial[V]) -> Polynomial[V]:
    terms: dict[tuple[V, ...], int] = {}
    for first, a in left.items():
        for second, b in right.items():
            monomial = first + second
            if first and second and first[-1].serial > second[0].serial:
                monomial = tuple(sorted(monomial, key=by_serial))
            terms[monomial] = terms.get(monomial, 0) + a * b
    return terms


def long_division(
    dividend: Polynomial[V], divisor: Polynomial[V]
) -> tuple[Polynomial[V], Polynomial[V]]:
    """The quotient and the remainder. The divisor's leading term divides no term of the latter."""
    lead, scale = max(divisor.items(), key=_monomial_order)
    quotient: Polynomial[V] = {}
    rest = dividend
    while True:
        for monomial, coefficient in sorted(rest.items(), key=_monomial_order, reverse=True):
            factors = _divide_monomial(monomial, lead)
            if factors is not None and coefficient and coefficient % scale == 0:
                step = {factors: coefficient // scale}
                quotient, rest = add(quotient, step, 1), add(rest, multiply(step, divisor), -1)
                break
        else:
            return quotient, rest


def _monomial_order(term: tuple[tuple[V, ...], int]) -> tuple[int, list[int]]:
    """Graded lexicographic order. Each step of a division lowers a term in it, and so they end."""
    return len(term[0]), [variable.serial for variable in reversed(term[0])]


def _divide_monomial(monomial: tuple[V, ...], factors: tuple[V, ...]) -> tuple[V, ...] | None:
    left = list(monomial)
    for factor in factors:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)

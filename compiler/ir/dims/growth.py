"""Keeps the time and the stack that expressions need in proportion to the model.

A model decides how long a sum of sizes is and how deeply its shape arithmetic nests. Code that
builds expressions limits them with `is_too_complex` and `running_totals`, and code that recurses
into them calls `nested_compounds` first.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from compiler.ir.dims.expr import (
    Compound,
    Dim,
    Expr,
    Function,
    Symbol,
    bounds,
    compounds_of,
    depth_of,
    raw_terms,
)
from compiler.ir.dims.polynomials import by_serial

_MAX_TERMS = 24
_MAX_DEPTH = 48
_MAX_BOUND_BITS = 320
"""Each factor of a term adds 31 bits or more to its bounds, so this limits the degree."""

_MAX_RUNNING_TERMS = 8
_SAFE_RECURSION_DEPTH = 8


def is_too_complex(dim: Dim) -> bool:
    """Whether further arithmetic should use a symbol that holds the value of `dim`."""
    if not isinstance(dim, Expr) or isinstance(dim, Symbol):
        return False
    bits = max(bound.bit_length() for bound in bounds(dim))
    return bits > _MAX_BOUND_BITS or len(dim.terms) > _MAX_TERMS or depth_of(dim) > _MAX_DEPTH


def running_totals(dims: Iterable[Dim]) -> Iterator[Dim]:
    """0, and then the sum up to and including each of `dims`.

    Written out, the prefix sums of n unrelated sizes have n * n / 2 terms. Here a sum that has
    grown long becomes one atom, the maximum of one operand, which the later sums share.
    """
    total: Dim = 0
    yield total
    for dim in dims:
        total += dim
        if len(raw_terms(total)) > _MAX_RUNNING_TERMS:
            total = Compound.of(Function.MAX, (total,), *bounds(total))
        yield total


def nested_compounds(outer: Compound, is_done: Callable[[Compound], bool]) -> Sequence[Compound]:
    """What a recursive, memoised visitor must visit before `outer` for its stack to stay shallow.

    These are the compounds inside `outer` that are not done, each after those inside it. There are
    none if `outer` is shallow enough to recurse into.
    """
    if outer.depth <= _SAFE_RECURSION_DEPTH:
        return ()
    found: set[Compound] = set()
    pending = [outer]
    while pending:
        for operand in pending.pop().operands:
            for inner in compounds_of(operand):
                if inner not in found and not is_done(inner):
                    found.add(inner)
                    pending.append(inner)
    # A compound is made after its operands, so it has a higher serial number.
    return sorted(found, key=by_serial)

"""Bounds on a GPU kernel's index arithmetic, which decide whether 32 bits can hold it.

An index is a polynomial whose terms can be far larger than its value. `a % b` is kept as
`a - b * (a // b)`, so a remainder times a stride has two large terms that nearly cancel. Every term
and every partial sum therefore needs a bound of its own, and the size of the tensor is not one.
"""

from collections.abc import Callable

from compiler.ir import dims
from compiler.ir.dims import Atom, Compound, Dim, Function, Symbol

INT32_MAX = 2**31 - 1

_SMALL = 1 << 12
"""An index whose interval is within this needs no closer bound."""


class IndexRange:
    """Collects one bound on all the integers of a kernel, in terms of sizes that the host knows."""

    def __init__(self) -> None:
        self._coefficients: dict[tuple[Atom, ...], int] = {}
        self._largest_constant = 0
        self._magnitudes: dict[Atom, Dim] = {}

    @property
    def bound(self) -> Dim:
        """It is an integer if no open size takes part, or if a known one already needs 64 bits."""
        if self._largest_constant > INT32_MAX or not self._coefficients:
            return self._largest_constant
        return sum(c * dims.product(atoms) for atoms, c in self._coefficients.items())

    def include(self, bound: Dim) -> None:
        """Records that the kernel computes an integer of at most `bound`, a result of `magnitude`.

        Each monomial keeps its largest coefficient. Since none is negative, the one polynomial
        that results is at least as large as each of those that went into it.
        """
        if isinstance(bound, int):
            self._largest_constant = max(self._largest_constant, bound)
        elif dims.bounds(bound)[1] > INT32_MAX:
            for atoms, coefficient in dims.terms_of(bound):
                self._coefficients[atoms] = max(self._coefficients.get(atoms, 0), coefficient)

    def magnitude(self, dim: Dim, is_known: Callable[[Dim], bool]) -> Dim:
        """A bound on the absolute value of `dim`, of each of its terms and of any sum of them.

        `is_known` says whether the host can compute a dimension. The result is made only of such
        dimensions, and has no negative coefficient or factor.
        """
        return sum(
            abs(coefficient) * dims.product(self._of_atom(atom, is_known) for atom in atoms)
            for atoms, coefficient in dims.terms_of(dim)
        )

    def _of_atom(self, atom: Atom, is_known: Callable[[Dim], bool]) -> Dim:
        if atom not in self._magnitudes:
            self._magnitudes[atom] = (
                _absolute(atom) if is_known(atom) else self._of_index(atom, is_known)
            )
        return self._magnitudes[atom]

    def _of_index(self, atom: Atom, is_known: Callable[[Dim], bool]) -> Dim:
        low, high = dims.bounds(atom)
        if max(-low, high) <= _SMALL:
            return max(-low, high)
        if isinstance(atom, Symbol):
            assert atom.extent is not None
            return self.magnitude(atom.extent, is_known)
        assert isinstance(atom, Compound)
        operands = [self.magnitude(each, is_known) for each in atom.operands]
        if atom.function is not Function.FLOOR_DIV:
            return sum(operands)
        divisor = atom.operands[1]
        if not is_known(divisor) or dims.bounds(divisor)[0] < 0:
            return operands[0]
        return self.magnitude(operands[0] // divisor, is_known) + 1


def _absolute(atom: Atom) -> Dim:
    low, high = dims.bounds(atom)
    if low >= 0:
        return atom
    return Compound.of(Function.MAX, (atom, -atom), 0, max(-low, high))


def has_remainder(dim: Dim) -> bool:
    """Whether a quotient is subtracted, which is how a remainder appears in a polynomial."""
    return any(
        coefficient < 0 and isinstance(atom, Compound) and atom.function is Function.FLOOR_DIV
        for atoms, coefficient in dims.terms_of(dim)
        for atom in atoms
    )

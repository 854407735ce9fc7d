"""The values that symbols have during one run."""

from collections.abc import Iterable

from compiler.ir.dims.expr import Compound, Dim, Expr, Symbol
from compiler.ir.dims.growth import nested_compounds


class Bindings:
    """Evaluates dimensions. A symbol in a loop's body is bound again in each iteration."""

    def __init__(self) -> None:
        self.values: dict[Symbol, int] = {}
        self._known: dict[Expr, int] = {}

    def bind(self, symbol: Symbol, value: int) -> None:
        if self.values.get(symbol, value) != value:
            self._known.clear()
        self.values[symbol] = value

    def __call__(self, dim: Dim) -> int:
        if not isinstance(dim, Expr):
            return dim
        if isinstance(dim, Symbol):
            return self.values[dim]
        value = self._known.get(dim)
        if value is None:
            value = self._known[dim] = self._compute(dim)
        return value

    def each(self, dims: Iterable[Dim]) -> tuple[int, ...]:
        return tuple([self(dim) for dim in dims])

    def _compute(self, dim: Expr) -> int:
        if isinstance(dim, Compound):
            for inner in nested_compounds(dim, self._known.__contains__):
                self(inner)
            return dim.function([self(operand) for operand in dim.operands])
        total = 0
        for monomial, coefficient in dim.terms.items():
            for atom in monomial:
                coefficient *= self(atom)
            total += coefficient
        return total

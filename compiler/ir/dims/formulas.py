"""Compiles dimensions into one straight-line Python function.

This is for dimensions that are evaluated again for every new input shape. The function is several
times as fast as `Bindings`, and building it costs as much as some tens of evaluations.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from compiler.ir.dims.expr import Compound, Dim, Expr, Function, Symbol, terms_of
from compiler.ir.dims.growth import nested_compounds

_PAIRS = {
    Function.FLOOR_DIV: "{0} // {1} if {1} else 0",
    Function.MIN: "{0} if {0} < {1} else {1}",
    Function.MAX: "{0} if {0} > {1} else {1}",
    Function.BROADCAST: "{0} if {0} != 1 else {1}",
}
_TERMS_IN_A_LINE = 64
"""Python's compiler recurses once for each term of a sum, so longer sums are split."""


def formulas(
    wanted: Sequence[Dim], symbols: Sequence[Symbol], defined: Mapping[Symbol, Dim] | None = None
) -> Callable[..., list[int]]:
    """A function that takes the values of `symbols` and returns those of `wanted`.

    `defined` gives any other symbols, each in terms of the ones before it.
    """
    writer = _Writer(symbols)
    parameters = ", ".join(writer.names.values())
    for symbol, dim in (defined or {}).items():
        writer.names[symbol] = writer.name(dim)
    results = ", ".join(map(writer.name, wanted))
    # No text from the model is in this source: it has only integers and generated names.
    scope: dict[str, Any] = {}
    exec(f"def evaluate({parameters}):\n{''.join(writer.lines)} return [{results}]", scope)
    function: Callable[..., list[int]] = scope.pop("evaluate")
    return function


class _Writer:
    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self.names: dict[Expr, str] = {symbol: f"s{i}" for i, symbol in enumerate(symbols)}
        self.lines: list[str] = []

    def name(self, dim: Dim) -> str:
        if not isinstance(dim, Expr):
            return f"({dim:d})"
        if dim not in self.names:
            assert not isinstance(dim, Symbol), f"{dim} has no value"
            self.names[dim] = self._compound(dim) if isinstance(dim, Compound) else self._sum(dim)
        return self.names[dim]

    def _compound(self, dim: Compound) -> str:
        for inner in nested_compounds(dim, self.names.__contains__):
            self.name(inner)
        result, *others = map(self.name, dim.operands)
        for other in others:
            result = self._assign(_PAIRS[dim.function].format(result, other))
        return result

    def _sum(self, dim: Expr) -> str:
        terms = []
        for monomial, scale in terms_of(dim):
            factors = [self.name(scale)] if scale != 1 or not monomial else []
            terms.append(" * ".join([*factors, *map(self.name, monomial)]))
        while len(terms) > _TERMS_IN_A_LINE:
            terms[-_TERMS_IN_A_LINE:] = [self._assign(" + ".join(terms[-_TERMS_IN_A_LINE:]))]
        return self._assign(" + ".join(terms))

    def _assign(self, expression: str) -> str:
        name = f"t{len(self.lines)}"
        self.lines.append(f" {name} = {expression}\n")
        return name

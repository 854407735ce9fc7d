"""Dimensions as one straight-line Python function, for those that each new size needs again.

It is several times as fast as `Bindings`, and takes as long to make as some tens of evaluations.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from compiler.ir.dims.expr import Compound, Dim, Expr, Function, Symbol, terms_of

_PAIRS = {
    Function.FLOOR_DIV: "{0} // {1} if {1} else 0",
    Function.MIN: "{0} if {0} < {1} else {1}",
    Function.MAX: "{0} if {0} > {1} else {1}",
    Function.BROADCAST: "{0} if {0} != 1 else {1}",
}
_TERMS_IN_A_LINE = 64
"""Python's parser recurses into a sum."""


def formulas(
    wanted: Sequence[Dim], symbols: Sequence[Symbol], defined: Mapping[Symbol, Dim] | None = None
) -> Callable[..., list[int]]:
    """From the values of `symbols` to those of `wanted`.

    `defined` has the other symbols, each in terms of the ones before it.
    """
    writer = _Writer(symbols)
    parameters = ", ".join(writer.names.values())
    for symbol, dim in (defined or {}).items():
        writer.names[symbol] = writer.name(dim)
    results = ", ".join(map(writer.name, wanted))
    # The text has only integers and names that were made here.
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

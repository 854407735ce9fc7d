"""A quick way through the host steps that only name sizes and compare them.

A loop over boxes meets new sizes in each iteration, so there is no outcome to remember.
"""

import math
from collections.abc import Sequence

from compiler.ir import primitives as p
from compiler.ir.dims import Dim, Symbol, bounds, formulas
from compiler.ir.folding import dims_of
from compiler.ir.graph import Graph
from compiler.ir.types import I64


class Checks:
    def __init__(self, graph: Graph, symbols: Sequence[Symbol]) -> None:
        defined: dict[Symbol, Dim] = {}
        conditions: list[tuple[Dim, float]] = []
        for node in graph.nodes:
            if isinstance(node.op, p.Read):
                defined.update(zip(node.op.symbols, dims_of(node.inputs[0]) or (), strict=True))
            elif isinstance(node.op, p.Require):
                conditions.append(_slack(node.op))
        self._defined = list(defined)
        self._limits = [*map(bounds, defined), *((0, most) for _, most in conditions)]
        self._values = formulas([*defined, *(dim for dim, _ in conditions)], symbols, defined)

    @staticmethod
    def cover(graph: Graph) -> bool:
        return not graph.results and all(
            isinstance(node.op, p.Read | p.Require)
            or (isinstance(node.op, p.Constant | p.Sizes) and node.outputs[0].dtype == I64)
            for node in graph.nodes
        )

    def passed(self, *values: int) -> list[tuple[Symbol, int]] | None:
        """The symbols that the graph defines. With None, evaluating it says what is wrong."""
        results = self._values(*values)
        for result, (low, high) in zip(results, self._limits, strict=True):
            if not low <= result <= high:
                return None
        return list(zip(self._defined, results, strict=False))


def _slack(check: p.Require) -> tuple[Dim, float]:
    """A dimension that is from zero up to the given limit just where the check passes."""
    slack = check.right - check.left
    if check.relation is p.Relation.BROADCASTS:
        return slack * (check.left - 1), 0
    return slack, math.inf if check.relation is p.Relation.AT_MOST else 0

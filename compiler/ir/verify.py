"""Checks the invariants that every pass must keep."""

from collections.abc import Iterable

from compiler.errors import Category
from compiler.ir import primitives as p
from compiler.ir.dims import Symbol, symbols_of
from compiler.ir.graph import Graph, expect


def verify(graph: Graph, outer: Iterable[Symbol] = ()) -> None:
    """Values and symbols are defined before they are used, and types are what the rules give."""
    values = set(graph.params)
    symbols = {*outer, *symbols_of(*(dim for value in graph.params for dim in value.shape))}
    for node in graph.nodes:
        op, name = node.op, f"{type(node.op).__name__} from {node.origin}"
        _hold(values.issuperset(node.inputs), f"{name} uses a value before it is computed")
        _hold(all(value.node is node for value in node.outputs), f"{name} has a foreign result")
        inferred = list(op.infer([value.type for value in node.inputs]))
        _hold(inferred == [value.type for value in node.outputs], f"{name} is wrongly typed")
        symbols.update(op.defines)
        if not op.regions:
            _hold(node.symbols() <= symbols, f"{name} uses a symbol before it is bound")
        for region in op.regions:
            _hold(len(region.params) == len(node.inputs), f"{name} lacks a capture")
            verify(region, symbols | ({op.iteration} if isinstance(op, p.Loop) else set()))
        values.update(node.outputs)
    _hold(values.issuperset(graph.results), "a result is never computed")


def _hold(invariant: bool, message: str) -> None:
    expect(invariant, message, Category.INTERNAL)

"""A graph as text, for people."""

import dataclasses
from collections.abc import Iterable, Iterator

from compiler.ir import primitives as p
from compiler.ir.graph import Graph, Primitive, Value


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, {}, "")) + "\n"


def _lines(graph: Graph, numbers: dict[Value, int], indent: str) -> Iterator[str]:
    def names(values: Iterable[Value]) -> str:
        return ", ".join(f"%{numbers.setdefault(value, len(numbers))}" for value in values)

    def declare(values: Iterable[Value]) -> str:
        return ", ".join(f"{names([value])}: {value.type}" for value in values)

    yield f"{indent}graph({declare(graph.params)}):"
    for node in graph.nodes:
        results = f"{declare(node.outputs)} = " if node.outputs else ""
        origin = f"  # {node.origin}" if node.origin else ""
        yield f"{indent}  {results}{describe(node.op)} {names(node.inputs)}".rstrip() + origin
        for region in node.op.regions:
            yield from _lines(region, numbers, indent + "    ")
    yield f"{indent}  return {names(graph.results)}"


def describe(op: Primitive) -> str:
    if isinstance(op, p.Elementwise):
        return op.op
    if isinstance(op, p.Constant):
        return repr(op)
    fields = [(f.name, getattr(op, f.name)) for f in dataclasses.fields(op)]
    shown = [
        f"{name}={value}"
        for name, value in fields
        if not isinstance(value, Graph | None) and name not in ("shape", "types", "dtype")
    ]
    return type(op).__name__ + (f"({', '.join(shown)})" if shown else "")

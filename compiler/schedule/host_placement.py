"""Finds the nodes that the host runs: checks, reads of sizes, and whatever touches a string."""

from dataclasses import dataclass

from compiler.ir import primitives as p
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.types import STRING

_MOST_ELEMENTS = 1024
"""In a tensor that counts as shape arithmetic."""
_MOST_FETCHED = 1 << 16
"""The elements of a parameter that is fetched whole, for the sake of a few."""


@dataclass(frozen=True)
class Placement:
    nodes: list[Node]
    """The graph's nodes, without those that only the host's graphs need."""
    hosted: dict[Node, Graph]
    """Each node that the host runs, after the shape arithmetic that it needs. The parameters are
    what has to be fetched from the device."""


def place(graph: Graph) -> Placement:
    arithmetic: set[Value] = set()
    hosted: dict[Node, Graph] = {}
    for node in graph.nodes:
        if _needs_host(node):
            hosted[node] = _with_arithmetic(node, arithmetic, _views_of_parameter(node))
        elif _is_arithmetic(node, arithmetic):
            arithmetic.update(node.outputs)
    needed, nodes = set(graph.results), []
    for node in reversed(graph.nodes):
        if node in hosted or node.op.regions or not needed.isdisjoint(node.outputs):
            needed.update(hosted[node].params if node in hosted else node.inputs)
            nodes.append(node)
    return Placement(nodes[::-1], hosted)


def _needs_host(node: Node) -> bool:
    if isinstance(node.op, p.Require | p.Fail | p.Read) or node.op.host_only:
        return True
    has_strings = any(value.dtype == STRING for value in (*node.inputs, *node.outputs))
    return has_strings and not node.op.regions


def _is_arithmetic(node: Node, arithmetic: set[Value]) -> bool:
    if isinstance(node.op, p.Constant):
        return True
    small = all(isinstance(v.size, int) and v.size <= _MOST_ELEMENTS for v in node.outputs)
    plain = not node.op.regions and not node.op.defines
    return small and plain and arithmetic.issuperset(node.inputs)


def _views_of_parameter(node: Node) -> list[Value]:
    """The way from what a read needs back to a parameter, if it has only views.

    The host fetches a tensor once, so a loop that reads one row in each iteration waits only in
    the first.
    """
    if not isinstance(node.op, p.Read):
        return []
    views, (source,) = [], node.inputs
    while isinstance(source.op, p.VIEWS):
        views.append(source)
        (source,) = source.inputs
    small = not isinstance(source.size, int) or source.size <= _MOST_FETCHED
    return views if source.node is None and small else []


def _with_arithmetic(last: Node, arithmetic: set[Value], views: list[Value]) -> Graph:
    def is_computed(value: Value) -> bool:
        return value in arithmetic or value in views

    ordered: dict[Node, None] = {}
    pending = [last]
    while pending:
        missing = [
            value.node
            for value in pending[-1].inputs
            if is_computed(value) and value.node and value.node not in ordered
        ]
        if missing:
            pending.extend(missing)
        else:
            ordered[pending.pop()] = None
    params = dict.fromkeys(x for node in ordered for x in node.inputs if not is_computed(x))
    return Graph(tuple(params), tuple(ordered), last.outputs)

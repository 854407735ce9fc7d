"""Finds the nodes that the host runs: checks, reads of sizes, and whatever touches a string."""

from dataclasses import dataclass

from compiler.ir import primitives as p
from compiler.ir.graph import Graph, Node, Value
from compiler.ir.types import STRING

_MOST_ELEMENTS = 1024
"""In a tensor that counts as shape arithmetic."""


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
            hosted[node] = _with_arithmetic(node, arithmetic)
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


def _with_arithmetic(last: Node, arithmetic: set[Value]) -> Graph:
    ordered: dict[Node, None] = {}
    pending = [last]
    while pending:
        missing = [
            value.node
            for value in pending[-1].inputs
            if value in arithmetic and value.node and value.node not in ordered
        ]
        if missing:
            pending.extend(missing)
        else:
            ordered[pending.pop()] = None
    params = dict.fromkeys(value for value in last.inputs if value not in arithmetic)
    return Graph(tuple(params), tuple(ordered), last.outputs)

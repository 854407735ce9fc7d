"""Moves reads up to where their numbers come from.

A model that computes several sizes from a few integers, as when it crops to a box, would launch a
kernel and wait for the device for each. With those integers read once, the rest is arithmetic on
dimensions.
"""

from collections.abc import Sequence

from compiler.ir import primitives as p
from compiler.ir.folding import folds_on_dims
from compiler.ir.graph import Graph, Node, Primitive, Value
from compiler.passes.rewriting import PassContext, Rewriter, rewrite

_MOST_ELEMENTS = 8


def read_at_the_source(graph: Graph, context: PassContext) -> Graph:
    """Precondition: the arithmetic is on a few integers and does not wrap, for dimensions have no
    fixed width.
    """
    derived = _derived(graph)

    def rule(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
        return b.emit(op, *(_as_sizes(b, x) for x in inputs)) if b.node in derived else None

    return rewrite(graph, rule) if derived and context.architecture else graph


def _derived(graph: Graph) -> set[Node]:
    """The arithmetic that leads to reads and to loops' conditions. Its operands are read."""
    derived: set[Node] = set()
    nodes = list(graph.walk())
    wanted = {node.op.body.results[0] for node in nodes if isinstance(node.op, p.Loop)}
    for node in reversed(nodes):
        if isinstance(node.op, p.Read):
            wanted.update(node.inputs)
        elif not wanted.isdisjoint(node.outputs) and _is_arithmetic(node):
            derived.add(node)
            wanted.update(node.inputs)
    return derived


def _is_arithmetic(node: Node) -> bool:
    sizes = [value.size for value in (*node.inputs, *node.outputs)]
    small = all(isinstance(size, int) and 0 < size <= _MOST_ELEMENTS for size in sizes)
    return small and folds_on_dims(
        node.op, [value.dtype for value in (*node.inputs, *node.outputs)]
    )


def _as_sizes(b: Rewriter, x: Value) -> Value:
    if isinstance(x.op, p.Constant | p.Sizes):
        return x
    return b.reshape(b.cast(b.sizes(b.read(x)), x.dtype), x.shape)

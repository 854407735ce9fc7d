"""Passes as rules: a graph is built again node by node, and a rule may build a node otherwise."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from compiler.errors import Error
from compiler.hardware.architectures import Architecture
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.graph import Graph, Node, Primitive, Value
from compiler.ir.primitives import Op


@dataclass(frozen=True)
class PassContext:
    """The precision and the processor that the graph is being optimised for."""

    half: bool
    architecture: Architecture | None

    @property
    def gpu(self) -> bool:
        return self.architecture is not None and self.architecture.is_gpu


class Rewriter(Builder):
    """The builder of the new graph. What a rule sees through `Value.op` is already rewritten."""

    node: Node
    """The old node that is being rebuilt."""

    def __init__(self, old: Graph) -> None:
        super().__init__()
        self.old_users = old.users()
        self._uses: Counter[Value] = Counter()

    def used_once(self, value: Value) -> bool:
        """Whether a rule that looks through `value` makes it dead, rather than computed twice."""
        return self._uses[value] <= 1

    def stand_for(self, old: Value, new: Value, inputs: Sequence[Value]) -> None:
        self._uses[new] += len(self.old_users.get(old, ())) - inputs.count(new)


Rule: TypeAlias = Callable[[Rewriter, Primitive, Sequence[Value]], Value | None]
"""Given a primitive with one result and its new inputs: the new result, or None to keep it."""

RegionRule: TypeAlias = Callable[[Rewriter, Primitive, Sequence[Value]], Sequence[Value] | None]
"""The same for a branch or a loop, with all of its results."""


def rewrite(graph: Graph, *rules: Rule, regions: RegionRule | None = None) -> Graph:
    """Apply to each node, in regions too, the first rule that takes it.

    The result shares the nodes that no change reaches, and is `graph` itself if nothing changes.
    """
    b = Rewriter(graph)
    new: dict[Value, Value] = {}
    for node in graph.nodes:
        b.node, b.origin, op = node, node.origin, node.op
        inputs = tuple(map(new.get, node.inputs, node.inputs))
        if op.regions:
            rewritten = tuple(rewrite(each, *rules, regions=regions) for each in op.regions)
            op = op if rewritten == op.regions else op.with_regions(rewritten)
        try:
            outputs = regions(b, op, inputs) if regions and op.regions else None
            outputs = outputs or _by_rule(b, op, inputs, rules)
            if outputs is None:
                is_kept = op is node.op and inputs == node.inputs
                outputs = b.adopt(node) if is_kept else b.emit_all(op, *inputs)
        except Error as error:
            if node.origin and not error.operator:
                error.operator, error.node = node.origin.operator, node.origin.name
            raise
        for old, value in zip(node.outputs, outputs, strict=True):
            if value is not old:
                assert value.type == old.type, f"{old.type} from {node.origin} became {value.type}"
                new[old] = value
            b.stand_for(old, value, inputs)
    return b.finish(graph.params, [new.get(v, v) for v in graph.results]) if new else graph


def _by_rule(
    b: Rewriter, op: Primitive, inputs: Sequence[Value], rules: Sequence[Rule]
) -> Sequence[Value] | None:
    if inputs and len(b.node.outputs) == 1:
        for rule in rules:
            if (value := rule(b, op, inputs)) is not None:
                return [value]
    return None


def is_op(op: Primitive | None, *wanted: Op) -> bool:
    return isinstance(op, p.Elementwise) and op.op in wanted


def with_constant(inputs: Sequence[Value]) -> tuple[Value, Value] | None:
    """The two operands of a commutative operation, if one is constant: that one second."""
    x, y = inputs
    if isinstance(y.op, p.Constant):
        return x, y
    return (y, x) if isinstance(x.op, p.Constant) else None

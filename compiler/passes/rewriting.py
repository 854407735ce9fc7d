"""The rewrite driver: it rebuilds a graph node by node, and lets rules replace nodes on the way."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from compiler.errors import Error
from compiler.hardware.architectures import Architecture
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.graph import Graph, Node, Primitive, Value
from compiler.ir.missed import MissedFastPaths
from compiler.ir.precision import Precision
from compiler.ir.primitives import Op
from compiler.locks import cached_property


@dataclass(frozen=True)
class PassContext:
    """The precision and the processor that the graph is being optimised for."""

    precision: Precision
    architecture: Architecture | None
    """None for the `ref` target."""
    missed: MissedFastPaths = field(default_factory=MissedFastPaths)

    @property
    def gpu(self) -> bool:
        return self.architecture is not None and self.architecture.is_gpu


class Rewriter(Builder):
    """The builder of the new graph. What a rule sees through `Value.op` is already rewritten."""

    node: Node
    """The old node that is being rebuilt."""

    def __init__(self, old: Graph) -> None:
        super().__init__()
        self._old = old
        self._gained_uses: Counter[Value] = Counter()

    @cached_property
    def old_users(self) -> dict[Value, list[Node | None]]:
        return self._old.users()

    def used_once(self, value: Value) -> bool:
        """Whether a rule that looks through `value` makes it dead, rather than computed twice."""
        return len(self.old_users.get(value, ())) + self._gained_uses.get(value, 0) <= 1

    def transfer_uses(self, old: Value, new: Value, inputs: Sequence[Value]) -> None:
        """Records that `new` replaces `old`, which was computed from `inputs`."""
        self._gained_uses[new] += len(self.old_users.get(old, ())) - inputs.count(new)

    def emit_all(self, op: Primitive, *inputs: Value) -> tuple[Value, ...]:
        """A contraction that replaces one on inputs of the same type inherits its precision."""
        old = self.node.op
        is_replacement = isinstance(op, p.Contraction) and isinstance(old, p.Contraction)
        if is_replacement and inputs[0].dtype == self.node.inputs[0].dtype:
            op = _with_precision_of(old, op)
        return super().emit_all(op, *inputs)


def _with_precision_of(old: Primitive, new: Primitive) -> Primitive:
    assert isinstance(old, p.Contraction)
    assert isinstance(new, p.Contraction)
    if new.operand_type is None and old.operand_type is not None:
        new = dataclasses.replace(new, operand_type=old.operand_type)
    if new.accumulator_type is None and old.accumulator_type is not None:
        new = dataclasses.replace(new, accumulator_type=old.accumulator_type)
    return new


Rule: TypeAlias = Callable[[Rewriter, Primitive, Sequence[Value]], Value | None]
"""Given a primitive with one result and its new inputs, it returns the new result, or None to keep
the node."""

RegionRule: TypeAlias = Callable[[Rewriter, Primitive, Sequence[Value]], Sequence[Value] | None]
"""The same for a branch or a loop, with all of its results."""


def rewrite(graph: Graph, *rules: Rule, regions: RegionRule | None = None) -> Graph:
    """Applies to each node, in regions too, the first rule that takes it.

    A replacement keeps the storage type of the value that it replaces. `graph` is not changed. The
    result shares the nodes that no change reaches, and is `graph` itself if nothing changes.
    """
    b = Rewriter(graph)
    new: dict[Value, Value] = {}
    for node in graph.nodes:
        b.node, b.origin, op = node, node.origin, node.op
        inputs = tuple(map(new.get, node.inputs, node.inputs)) if new else node.inputs
        if op.regions:
            rewritten = tuple(rewrite(each, *rules, regions=regions) for each in op.regions)
            op = op if rewritten == op.regions else op.with_regions(rewritten)
        try:
            outputs = regions(b, op, inputs) if regions and op.regions else None
            outputs = outputs or _by_rule(b, op, inputs, rules)
            if outputs is None:
                outputs = b.copy(node, inputs) if op is node.op else b.emit_all(op, *inputs)
        except Error as error:
            if node.origin and not error.operator:
                error.operator, error.node = node.origin.operator, node.origin.name
            raise
        if outputs is node.outputs:
            continue
        for old, value in zip(node.outputs, outputs, strict=True):
            if value.type is not old.type:
                value = b.stored_as(value, old.storage)
                is_alike = (value.dtype, value.shape) == (old.dtype, old.shape)
                assert is_alike, f"{old.type} from {node.origin} became {value.type}"
            if value is not old:
                new[old] = value
                b.transfer_uses(old, value, inputs)
    return b.finish(graph.params, [new.get(v, v) for v in graph.results]) if new else graph


def _by_rule(
    b: Rewriter, op: Primitive, inputs: Sequence[Value], rules: Sequence[Rule]
) -> Sequence[Value] | None:
    if inputs and len(b.node.outputs) == 1:
        for rule in rules:
            if (value := rule(b, op, inputs)) is not None:
                return [value]
    return None


def downstream_of(graph: Graph, is_start: Callable[[Primitive], bool]) -> set[Value]:
    """The results of the primitives that `is_start` accepts, and all that is computed from them."""
    found: set[Value] = set()
    for node in graph.walk():
        if is_start(node.op) or not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def is_op(op: Primitive | None, *wanted: Op) -> bool:
    return isinstance(op, p.Elementwise) and op.op in wanted


def with_constant(inputs: Sequence[Value]) -> tuple[Value, Value] | None:
    """If one of a commutative operation's operands is constant, the other and then that one."""
    x, y = inputs
    if isinstance(y.op, p.Constant):
        return x, y
    return (y, x) if isinstance(x.op, p.Constant) else None

"""Appending nodes to a graph: types are inferred, constants folded and duplicates merged."""

from collections.abc import Iterable, Sequence
from typing import Self

from compiler.ir import primitives as p
from compiler.ir.dims import Symbol, symbols_of
from compiler.ir.folding import fold
from compiler.ir.graph import Graph, Node, Origin, Primitive, Value
from compiler.ir.types import DType

_REMEMBERED_BYTES = 4096
_SOURCES = (p.Constant, p.Sizes)


class Emitter:
    """Collects the nodes of one graph or region.

    A region's emitter uses values from outside as if they were its own. `close` makes them
    explicit captures.
    """

    def __init__(self, parent: Self | None = None) -> None:
        self.parent = parent
        self.origin: Origin | None = parent.origin if parent else None
        """What the nodes emitted from now on are attributed to."""
        self._nodes: list[Node] = []
        self._known: dict[tuple[object, ...], Node] = {}
        """Nodes by primitive and inputs, and by storage type where a result is narrowed."""
        self._unindexed: list[Node] = []
        """Copied nodes that are not in `_known` yet. Most passes change nothing, and never look."""
        self._folded: dict[tuple[Primitive, tuple[Value, ...]], tuple[Value, ...]] = {}

    def region(self) -> Self:
        """An emitter for a branch or a loop's body."""
        return type(self)(self)

    def absorb(self, region: Self) -> None:
        """Take over the nodes of a region that turned out to run always."""
        self._nodes += region._nodes
        self._known.update(region._known)

    def defines_any(self, symbols: frozenset[Symbol]) -> bool:
        """Whether one of `symbols` has a value only inside this region."""
        return any(not symbols.isdisjoint(node.op.defines) for node in self._nodes)

    def emit(self, op: Primitive, *inputs: Value) -> Value:
        (value,) = self.emit_all(op, *inputs)
        return value

    def emit_all(self, op: Primitive, *inputs: Value) -> tuple[Value, ...]:
        self._index()
        scope: Emitter | None = self
        while scope is not None:
            if node := scope._known.get((op, inputs)):
                return node.outputs
            scope = scope.parent
        # An exported model repeats its shape arithmetic in every layer.
        if outputs := self._folded.get((op, inputs)):
            return outputs
        types = op.infer([value.type for value in inputs])
        sources = fold(op, inputs, types)
        if not sources:
            return self.adopt(Node.of(op, inputs, types, self.origin))
        outputs = tuple(self.emit(source) for source in sources)
        if not any(_is_large_constant(value.op) for value in (*inputs, *outputs)):
            self._folded[op, inputs] = outputs
        return outputs

    def emit_unfolded(self, op: Primitive, *inputs: Value) -> Value:
        """For a node that a pass must see as it is, although its inputs may be constant."""
        types = op.infer([value.type for value in inputs])
        (value,) = self.adopt(Node.of(op, inputs, types, self.origin))
        return value

    def stored_as(self, value: Value, storage: DType) -> Value:
        """`value` with another storage type. A parameter, or one of several results, stays."""
        node = value.node
        if value.storage == storage or node is None or len(node.outputs) != 1:
            return value
        types = [value.type.stored_as(storage)]
        return self.adopt(Node.of(node.op, node.inputs, types, node.origin))[0]

    def copy(self, node: Node, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        """Append a node of another graph. `inputs` replace its own, and have the same types."""
        if inputs != node.inputs:
            if all(value.node and _is_source(value.node) for value in inputs):
                return self.emit_all(node.op, *inputs)
            return self.adopt(Node.of(node.op, inputs, [x.type for x in node.outputs], node.origin))
        if self._known:
            return self.adopt(node)
        self._unindexed.append(node)
        return self._append(node)

    def adopt(self, node: Node) -> tuple[Value, ...]:
        """Append a typed node that is not to be folded, unless an equal one is already here."""
        self._index()
        twin = self._remember(node)
        return self._append(node) if twin is node else twin.outputs

    def _index(self) -> None:
        if self._unindexed:
            for node in self._unindexed:
                self._remember(node)
            self._unindexed.clear()

    def _remember(self, node: Node) -> Node:
        """The first node that is equal to it. A large constant is not remembered, so a weight that
        has been folded away is freed at once."""
        if _is_large_constant(node.op):
            return node
        narrowed = [x.storage for x in node.outputs if x.type.narrowed is not None]
        return self._known.setdefault((node.op, node.inputs, *narrowed), node)

    def _append(self, node: Node) -> tuple[Value, ...]:
        # `finish` puts constants in the node list, and only the live ones.
        if not _is_source(node):
            self._nodes.append(node)
        return node.outputs

    def finish(self, params: Sequence[Value], results: Sequence[Value]) -> Graph:
        """The graph, without its dead nodes. It may still use values from outside."""
        needed = set(results)
        symbols = set(symbols_of(*(dim for value in results for dim in value.shape)))
        symbols.update(_symbols_of_sizes(results))
        defines_symbols = any(node.op.defines for node in self._nodes)
        live = []
        for node in reversed(self._nodes):
            is_used = not needed.isdisjoint(node.outputs) or not symbols.isdisjoint(node.op.defines)
            if is_used or _has_effect(node):
                live.append(node)
                needed.update(node.inputs)
                if defines_symbols:
                    symbols.update(node.symbols(), _symbols_of_sizes(node.inputs))
        return Graph(tuple(params), _with_sources(live[::-1], results), tuple(results))


def _is_source(node: Node) -> bool:
    return isinstance(node.op, _SOURCES)


def _is_large_constant(op: Primitive | None) -> bool:
    return isinstance(op, p.Constant) and op.array.nbytes > _REMEMBERED_BYTES


def _has_effect(node: Node) -> bool:
    return isinstance(node.op, p.Require | p.Fail)


def _symbols_of_sizes(values: Iterable[Value]) -> frozenset[Symbol]:
    sizes = (value.op for value in values if isinstance(value.op, p.Sizes))
    return symbols_of(*(dim for op in sizes for dim in op.values))


def _with_sources(nodes: Sequence[Node], results: Sequence[Value]) -> tuple[Node, ...]:
    """`nodes`, with each source just before its first use."""
    ordered: dict[Node, None] = {}
    for user in (*nodes, None):
        for value in user.inputs if user else results:
            if value.node and _is_source(value.node):
                ordered.setdefault(value.node)
        if user:
            ordered[user] = None
    return tuple(ordered)


def close(*regions: Graph) -> tuple[list[Graph], list[Value]]:
    """Regions that take, after their own parameters, the values that any of them uses from
    outside; and those values."""
    captures: dict[Value, None] = {}
    for region in regions:
        own = {*region.params, *(value for node in region.nodes for value in node.outputs)}
        used = (*(value for node in region.nodes for value in node.inputs), *region.results)
        captures.update((value, None) for value in used if value not in own)
    return [_copy(region, list(captures)) for region in regions], list(captures)


def _copy(region: Graph, captures: list[Value]) -> Graph:
    copies = {value: Value(value.type) for value in (*region.params, *captures)}
    params, nodes = tuple(copies.values()), []
    for node in region.nodes:
        inputs, types = [copies[v] for v in node.inputs], [v.type for v in node.outputs]
        nodes.append(Node.of(node.op, inputs, types, node.origin))
        copies.update(zip(node.outputs, nodes[-1].outputs, strict=True))
    return Graph(params, tuple(nodes), tuple(copies[value] for value in region.results))

"""Makes the updates of a decoder's caches write into the caller's memory: `Options.in_place`."""

import dataclasses
from collections.abc import Mapping, Sequence

from compiler.ir import primitives as p
from compiler.ir.dims import Dim, Symbol
from compiler.ir.graph import Graph, Node, Primitive, Value
from compiler.ir.missed import MissedFastPaths
from compiler.ir.primitives import Relation
from compiler.ir.types import I64, STRING
from compiler.passes.rewriting import Rewriter, rewrite

_NO_UPDATE = "no output is that input with new positions written into it or appended to it"


def update_in_place(graph: Graph, inputs: Mapping[str, int], missed: MissedFastPaths) -> Graph:
    """`inputs` has the position among the parameters of each input that the caller gives up.

    Precondition: the update is that input's only reader, and is a result. The result becomes the
    whole buffer, so this runs before the passes that must keep a graph's types.
    """
    users = graph.users()
    equal = {
        frozenset((node.op.left, node.op.right))
        for node in graph.nodes
        if isinstance(node.op, p.Require) and node.op.relation is Relation.EQUAL
    }
    caches: dict[Node, Value] = {}
    for name, position in inputs.items():
        found = _update_of(graph.params[position], users, equal)
        if isinstance(found, Node):
            caches[found] = graph.params[position]
        else:
            missed.add_input(name, "An input is not updated in place", found)
    buffers: dict[Value, Value] = {}

    def rule(b: Rewriter, op: Primitive, operands: Sequence[Value]) -> Value | None:
        if b.node not in caches:
            return None
        (old,) = b.node.outputs
        buffer = _updated_buffer(b, caches[b.node], op, operands)
        visible = b.emit(p.Slice((0,) * old.rank, (1,) * old.rank, old.shape), buffer)
        buffers[visible] = buffer
        return visible

    graph = rewrite(graph, rule)
    # A result that is listed twice is given the buffer once, and a copy of it the second time.
    return dataclasses.replace(graph, results=tuple(buffers.pop(x, x) for x in graph.results))


def _update_of(
    cache: Value, users: Mapping[Value, list[Node | None]], equal: set[frozenset[Dim]]
) -> Node | str:
    """The node that updates `cache`, or why there is none that can do so in place."""
    value, padded_axes = cache, set[int]()
    while True:
        node, *others = users.get(value, [None])
        if others:
            return "several nodes read it"
        if node is not None and node.op.regions:
            return "it is read inside a branch or a loop"
        if node is None or node.inputs[0] is not value or cache.dtype == STRING:
            return _NO_UPDATE
        op = node.op
        if isinstance(op, p.UpdateSlice | p.Concat):
            is_result = None in users.get(node.outputs[0], ())
            return node if is_result and padded_axes <= {op.axis} else _NO_UPDATE
        if isinstance(op, p.Pad) and _is_room_for_update(node, users):
            padded_axes.update(axis for axis, amount in enumerate(op.after) if amount != 0)
        elif not (isinstance(op, p.Reshape) and _is_same_shape(value.shape, op.shape, equal)):
            return _NO_UPDATE
        (value,) = node.outputs


def _is_room_for_update(pad: Node, users: Mapping[Value, list[Node | None]]) -> bool:
    """Whether it is the lengthening of `frontend.kv_cache.grow`."""
    update = users[pad.outputs[0]][0]
    return update is not None and isinstance(update.op, p.UpdateSlice) and update.op.clears_rest


def _is_same_shape(a: Sequence[Dim], b: Sequence[Dim], equal: set[frozenset[Dim]]) -> bool:
    """Each input has symbols of its own, so the importer reshapes one to match the others."""
    pairs = zip(a, b, strict=False)
    return len(a) == len(b) and all(x == y or frozenset((x, y)) in equal for x, y in pairs)


def _updated_buffer(b: Rewriter, cache: Value, op: Primitive, operands: Sequence[Value]) -> Value:
    assert isinstance(op, p.UpdateSlice | p.Concat)
    axis, (past, *rest) = op.axis, operands
    if isinstance(op, p.Concat):
        new = b.concat(rest, axis)
        rest = [new, b.scalar(past.shape[axis], I64), b.scalar(new.shape[axis], I64)]
    reserve = p.Reserve(axis, b.node.outputs[0].shape[axis], Symbol("a cache's capacity"))
    return b.emit(p.UpdateInPlace(axis), b.emit(reserve, cache), *rest)

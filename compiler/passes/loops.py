"""Carried values that a loop need not carry on the device: counters, and tensors that only grow."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim, Symbol
from compiler.ir.folding import scalar_of
from compiler.ir.graph import Graph, Node, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import I32, I64, replaced
from compiler.passes.rewriting import PassContext, Rewriter, is_op, rewrite

_Item = TypeVar("_Item")


def count_on_the_host(graph: Graph, context: PassContext) -> Graph:
    """Computes a loop's counters from the iteration number, so that a condition on one need not
    wait for the device.

    Precondition: the counter is an integer that changes by a constant, and does not wrap.
    """
    return rewrite(graph, regions=_counted) if _has_loop(graph) else graph


def stack_what_loops_append(graph: Graph, context: PassContext) -> Graph:
    """Turns a tensor that a loop appends to into a scan output. It is exact.

    `torch.cat` in a scripted loop copies all that it has so far, which takes quadratic time.
    Precondition: the body appends a fixed length, and never reads the tensor.
    """
    return rewrite(graph, regions=_stacked) if _has_loop(graph) else graph


def _has_loop(graph: Graph) -> bool:
    return any(isinstance(node.op, p.Loop) for node in graph.walk())


def _counted(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Sequence[Value] | None:
    if not isinstance(op, p.Loop):
        return None
    params, counters = list(op.body.params), []
    for slot, param in enumerate(params[: op.carried]):
        if (step := _step(param, op.body.results[1 + slot])) is not None:
            (start,) = b.read(inputs[slot])
            sizes = p.Sizes((start + step * op.iteration,), (1,) * param.rank, param.dtype)
            # The body's nodes go on using this value, which a node now computes.
            param.node = Node(sizes, (), (param,), b.origin)
            counters.append(param.node)
            params[slot] = Value(param.type)
    if not counters:
        return None
    body = rewrite(Graph(tuple(params), (*counters, *op.body.nodes), op.body.results), _refolded)
    return b.emit_all(dataclasses.replace(op, body=body), *inputs)


def _refolded(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value:
    """Building a node anew folds it, now that a counter among its operands is a size."""
    return b.emit(op, *inputs)


def _step(param: Value, following: Value) -> int | None:
    """The constant by which a carried integer changes in each iteration."""
    if param.size != 1 or param.dtype not in (I32, I64) or not is_op(following.op, Op.ADD, Op.SUB):
        return None
    left, right = following.inputs
    if right is param and is_op(following.op, Op.ADD):
        left, right = right, left
    step = scalar_of(right) if left is param else None
    return None if step is None else int(step if is_op(following.op, Op.ADD) else -step)


def _stacked(
    b: Rewriter, op: Primitive, inputs: Sequence[Value], limit: int = 64
) -> Sequence[Value] | None:
    """Each level of the recursion stacks one carried value, up to `limit` of them."""
    if not isinstance(op, p.Loop) or not limit:
        return None
    slot = next((slot for slot in range(op.carried) if _only_grows(op, slot)), None)
    if slot is None:
        return None
    initial, param, grown = inputs[slot], op.body.params[slot], op.body.results[1 + slot]
    assert isinstance(grown.op, p.Concat)
    axis, part = grown.op.axis, grown.inputs[1]
    # Its sizes on the other axes never change, so they are known before the loop.
    for size, actual in zip(
        replaced(param.shape, axis), replaced(initial.shape, axis), strict=True
    ):
        if size in op.fresh:
            _define(b, size, actual)
    fresh = [symbol for symbol in op.fresh if symbol not in param.shape]
    count: Dim = dims.maximum(op.trips, 0)
    if len(op.types) > op.carried:
        count = op.types[op.carried].shape[0]
    elif scalar_of(op.body.results[0]) != 1:
        fresh.append(count := Symbol(f"the number of iterations of {b.origin}"))
    body = Graph(
        _without(op.body.params, slot),
        tuple(node for node in op.body.nodes if node is not grown.node),
        (*_without(op.body.results, 1 + slot), part),
    )
    types = (*_without(op.types, slot), part.type.with_shape((count, *part.shape)))
    loop = p.Loop(op.trips, op.iteration, body, op.carried - 1, types, tuple(fresh))
    others = _without(inputs, slot)
    *results, stack = _stacked(b, loop, others, limit - 1) or b.emit_all(loop, *others)
    shape = replaced(part.shape, axis, count * part.shape[axis])
    whole = b.concat([initial, b.reshape(b.move_axis(stack, 0, axis), shape)], axis)
    _define(b, param.shape[axis], whole.shape[axis])
    return [*results[:slot], b.emit(p.Reshape(param.shape), whole), *results[slot:]]


def _only_grows(loop: p.Loop, slot: int) -> bool:
    """Whether the body appends a fixed length to a carried value, and never looks at it."""
    param, grown = loop.body.params[slot], loop.body.results[1 + slot]
    if not isinstance(grown.op, p.Concat) or len(grown.inputs) != 2 or grown.inputs[0] is not param:
        return False
    users, length = loop.body.users(), param.shape[grown.op.axis]
    return (
        users[param] == [grown.node]
        and users[grown] == [None]
        and length in loop.fresh
        and isinstance(grown.inputs[1].shape[grown.op.axis], int)
        and not any(length in node.symbols() for node in loop.body.nodes if node is not grown.node)
        and not any(
            length in dims.symbols_of(*x.shape) for x in loop.body.results if x is not grown
        )
    )


def _define(b: Rewriter, symbol: Dim, size: Dim) -> None:
    assert isinstance(symbol, Symbol)
    b.emit_all(p.Read((symbol,)), b.sizes([size]))


def _without(items: Sequence[_Item], at: int) -> tuple[_Item, ...]:
    return (*items[:at], *items[at + 1 :])

"""Lets a loop carry its state already rounded, for the matmul that begins the next iteration.

A recurrent layer's state is fp32, and its GEMM reads 16 bits. On a GPU the conversion would be a
third launch in every step. As a carried value, it is another output of the kernel of the cell.
"""

import dataclasses
from collections.abc import Sequence

from compiler.ir import primitives as p
from compiler.ir.graph import Graph, Node, Primitive, Value
from compiler.ir.types import F32, SHORT_FLOATS, DType, TensorType
from compiler.passes.rewriting import PassContext, Rewriter, rewrite


def carry_rounded_states(graph: Graph, context: PassContext) -> Graph:
    """It is exact: the same values are rounded to the type that `choose_precision` chose."""
    return rewrite(graph, regions=_with_rounded_state) if context.gpu else graph


def _operand_type(node: Node, state: Value) -> DType | None:
    """The 16-bit type in which the node multiplies `state` by weights, if it does."""
    if not isinstance(node.op, p.MatMul) or node.inputs[0] is not state or state.dtype != F32:
        return None
    has_weights = isinstance(node.inputs[1].op, p.Constant)
    return node.op.operand_type if has_weights and node.op.operand_type in SHORT_FLOATS else None


def _with_rounded_state(
    b: Rewriter, op: Primitive, inputs: Sequence[Value]
) -> Sequence[Value] | None:
    if not isinstance(op, p.Loop) or op.fresh:
        return None
    found = (
        (slot, dtype)
        for slot, state in enumerate(op.body.params[: op.carried])
        for node in op.body.nodes
        if (dtype := _operand_type(node, state))
    )
    if (first := next(found, None)) is None:
        return None
    (slot, dtype), end = first, op.carried
    body = _body_with_rounded_state(op, slot, dtype)
    types = (*op.types[:end], body.params[end].type, *op.types[end:])
    loop = dataclasses.replace(op, body=body, carried=end + 1, types=types)
    results = b.emit_all(loop, *inputs[:end], b.cast(inputs[slot], dtype), *inputs[end:])
    return (*results[:end], *results[end + 1 :])


def _body_with_rounded_state(loop: p.Loop, slot: int, dtype: DType) -> Graph:
    """The rounded state becomes the last of the carried values."""
    body, state, end = loop.body, loop.body.params[slot], loop.carried
    rounded = Value(TensorType(dtype, state.shape))

    def multiply(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
        if _operand_type(b.node, state) != dtype:
            return None
        return b.emit(p.MatMul(accumulator_type=F32), rounded, b.cast(inputs[1], dtype))

    following = body.results[1 + slot]
    cast = Node.of(p.Cast(dtype), [following], [rounded.type], following.origin)
    params = (*body.params[:end], rounded, *body.params[end:])
    results = (*body.results[: 1 + end], *cast.outputs, *body.results[1 + end :])
    return rewrite(Graph(params, (*body.nodes, cast), results), multiply)

"""Multiplies by each shared head of grouped-query attention once, where attention is not fused."""

from collections.abc import Sequence

from compiler.ir import primitives as p
from compiler.ir.graph import Graph, Primitive, Value
from compiler.passes.rewriting import PassContext, Rewriter, rewrite


def stack_queries_of_shared_heads(graph: Graph, context: PassContext) -> Graph:
    """Where neighbouring batches of a matmul have copies of one right operand, their left operands
    become the rows of one batch. No copy of the keys or the values is then made or read.

    No precondition: every sum keeps its terms.
    """
    return rewrite(graph, _stacked)


def _stacked(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    if not isinstance(op, p.MatMul) or inputs[1].rank < 3:
        return None
    x, w = inputs
    swap = (*range(w.rank - 2), w.rank - 1, w.rank - 2)
    is_transposed = w.op == p.Transpose(swap)
    repeated = w.inputs[0] if is_transposed else w
    if not isinstance(repeated.op, p.Reshape) or not isinstance(repeated.inputs[0].op, p.Broadcast):
        return None
    (apart,) = repeated.inputs
    (shared,) = apart.inputs
    if apart.rank != w.rank + 1 or apart.shape[-2:] != repeated.shape[-2:] or shared.shape[-3] != 1:
        return None
    *batch, copies, _, _ = apart.shape
    w = b.reshape(b.broadcast(shared, (*batch, 1, *apart.shape[-2:])), (*batch, *apart.shape[-2:]))
    x = b.reshape(x, (*batch, copies * x.shape[-2], x.shape[-1]))
    y = b.emit(op, x, b.transpose(w, swap) if is_transposed else w)
    return b.reshape(y, b.node.outputs[0].shape)

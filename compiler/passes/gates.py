"""Moves the gate of a gated linear unit (GLU, GEGLU, SwiGLU) into a GEMM's epilogue.

Many models compute both halves of the unit in one product and then split it. An epilogue sees one
element of the product at a time, so the gating would be a kernel of its own, which reads the whole
product again. With a product for each half, the second has the first as an operand of its epilogue.
"""

from collections.abc import Sequence

from compiler.ir import primitives as p
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import replaced
from compiler.passes.rewriting import PassContext, Rewriter, is_op, rewrite, with_constant


def split_gated_products(graph: Graph, context: PassContext) -> Graph:
    return rewrite(graph, _half_of_product) if context.gpu else graph


def _half_of_product(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Precondition: the weights and any bias are constant, and nothing else reads the product.

    Each element is the same sum as before.
    """
    if not isinstance(op, p.Slice):
        return None
    product, bias = inputs[0], None
    if is_op(product.op, Op.ADD) and (pair := with_constant(product.inputs)):
        product, bias = pair
        if not b.used_once(product) or product.shape != inputs[0].shape:
            return None
    if isinstance(product.op, p.MatMul):
        axis, weight_axis = product.rank - 1, -1
    elif isinstance(product.op, p.Conv) and product.op.groups == 1:
        axis, weight_axis = 1, 0
    else:
        return None
    x, weights = product.inputs
    if not isinstance(weights.op, p.Constant) or not _is_gated(b, b.node.inputs[0], axis):
        return None
    start, width = op.starts[axis], op.shape[axis]
    half = b.emit(product.op, x, b.slice(weights, weight_axis, start, width))
    if bias is None:
        return half
    varies = bias.rank > 0 and bias.shape[axis] != 1
    return b.add(half, b.slice(bias, axis, start, width) if varies else bias)


def _is_gated(b: Rewriter, whole: Value, axis: int) -> bool:
    """Whether `whole` is only cut in two along `axis`, for elementwise nodes to read."""
    width, rank = whole.shape[axis] // 2, whole.rank
    shape, users = replaced(whole.shape, axis, width), b.old_users[whole]
    halves = {p.Slice(replaced((0,) * rank, axis, at), (1,) * rank, shape) for at in (0, width)}
    if len(users) != 2 or {user and user.op for user in users} != halves:
        return False
    readers = (reader for user in users if user for reader in b.old_users[user.outputs[0]])
    return all(reader and isinstance(reader.op, p.Elementwise | p.Cast) for reader in readers)

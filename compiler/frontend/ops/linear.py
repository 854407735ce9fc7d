"""Matrix products."""

from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import widen
from compiler.frontend.ops.shapes import flatten_at
from compiler.frontend.registry import operator
from compiler.ir.builder import Builder
from compiler.ir.graph import Value
from compiler.ir.primitives import Relation
from compiler.ir.types import F64, is_float

_BATCHED_GEMM = 29


@operator("MatMul")
def matmul(b: Builder, node: Node) -> Value:
    return b.matmul(*node.inputs(2))


def gemm_operands(b: Builder, node: Node, a: Value, w: Value) -> tuple[Value, Value]:
    """Both, transposed as `transA` and `transB` say."""
    if node.flag("transA") and a.rank > 1:
        a = b.move_axis(a, -1, -2)
    return a, b.move_axis(w, -1, -2) if node.flag("transB") else w


@operator("Gemm")
def flattening_gemm(b: Builder, node: Node) -> Value:
    """Models from Caffe2 feed it feature maps, and count on their being flattened."""
    return _gemm(b, node, *(flatten_at(b, x, 1 if x.rank > 1 else 0) for x in node.inputs(2)))


@operator("Gemm", since=7)
def gemm(b: Builder, node: Node) -> Value:
    a, w = node.inputs(2)
    if w.rank != 2 or (a.rank > 2 and node.opset < _BATCHED_GEMM):
        raise invalid(f"needs two matrices, not {a.type} and {w.type}")
    return _gemm(b, node, b.with_rank(a, 2) if node.opset < _BATCHED_GEMM else a, w)


def _gemm(b: Builder, node: Node, a: Value, w: Value) -> Value:
    """As in BLAS, a `beta` of zero leaves C unread, so a NaN in it does not reach the result."""
    alpha, beta, bias = node.number("alpha"), node.number("beta"), node.optional(2)
    whole = is_float(a.dtype) or (alpha, beta) in ((1, 1), (1, 0))

    def scaled(x: Value, factor: float) -> Value:
        return b.mul(widen(b, x) if whole else b.cast(x, F64), factor)

    y = scaled(b.matmul(*gemm_operands(b, node, a, w)), alpha)
    if bias and beta:
        bias = b.with_rank(scaled(bias, beta), y.rank)
        for size, wanted in zip(bias.shape, y.shape, strict=True):
            b.require(size, Relation.BROADCASTS, wanted, "C does not broadcast to the product")
        kept = [1 if size == 1 else n for size, n in zip(bias.shape, y.shape, strict=True)]
        y = b.add(y, b.broadcast(bias, kept))
    return b.cast(y, a.dtype)

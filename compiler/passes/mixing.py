"""Layers that mix tokens or heads. A model writes them as a matmul between two transposes."""

from collections.abc import Iterator, Sequence
from functools import reduce

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.graph import Graph, Node, Primitive, Value
from compiler.ir.types import F32, is_float, replaced
from compiler.passes.ranges import guess_size
from compiler.passes.rewriting import PassContext, Rewriter, rewrite

_TINY_SIDE = 8
_MANY_ROWS = 1 << 12
_FEWEST_COLUMNS = 64
_LONGEST_EPILOGUE = 8


def unroll_tiny_matmuls(graph: Graph, context: PassContext) -> Graph:
    """Writes a product with a tiny matrix as elementwise arithmetic, which reads any layout.

    A GPU's tile would be mostly padding, and would need a transposed copy of its operand.
    Precondition: the type is fp32, so no partial sum is narrower than a GEMM's accumulator.
    """
    return rewrite(graph, _unrolled) if context.gpu else graph


def _unrolled(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    if op != p.MatMul() or not _has_weights(inputs) or inputs[0].dtype != F32:
        return None
    x, w = inputs
    k, n = w.shape
    if not (isinstance(k, int) and 1 < k <= _TINY_SIDE and dims.is_at_most(n, _TINY_SIDE)):
        return None
    if not isinstance(x.op, p.Transpose) or guess_size(x.size // k) < _MANY_ROWS:
        return None
    # The arithmetic is done before the transpose, so that its result keeps the source's layout.
    (source,), axis = x.inputs, x.op.order[-1]
    rows = (b.reshape(b.slice(w, 0, i, 1), replaced((1,) * x.rank, axis, n)) for i in range(k))
    terms = (b.mul(b.slice(source, axis, i, 1), row) for i, row in enumerate(rows))
    return b.transpose(reduce(b.add, terms), x.op.order)


def transpose_turned_matmuls(graph: Graph, context: PassContext) -> Graph:
    """Computes `x @ w` as `(w.T @ x.T).T` where the next layer reads the result transposed.

    A GEMM's threads hold neighbouring columns. Otherwise its epilogue would load the residual, and
    store the result, one element at a time. Each sum keeps its terms, so there is no precondition.
    """
    return rewrite(graph, _transposed) if context.gpu else graph


def _transposed(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    if not isinstance(op, p.MatMul) or not _has_weights(inputs) or not is_float(inputs[0].dtype):
        return None
    (x, w), (result,) = inputs, b.node.outputs
    # Each item of a batch gets a copy of the weights, which must not outweigh the item.
    columns = guess_size(x.shape[-2])
    if columns < max(_FEWEST_COLUMNS, guess_size(w.shape[1]) // 2) or not _is_read_turned(
        b, result
    ):
        return None
    weights = b.broadcast(_swapped(b, w), (*x.shape[:-2], *reversed(w.shape)))
    return _swapped(b, b.stored_as(b.emit(op, weights, _swapped(b, x)), result.storage))


def _has_weights(inputs: Sequence[Value]) -> bool:
    return isinstance(inputs[1].op, p.Constant) and inputs[1].rank == 2


def _swapped(b: Rewriter, x: Value) -> Value:
    return b.move_axis(x, -1, -2)


def _is_read_turned(b: Rewriter, result: Value) -> bool:
    """Whether its last two axes change places, and a norm or a matmul then runs along the last."""
    last = result.rank - 1
    swap = p.Transpose((*range(last - 1), last, last - 1))
    readers = [node for _, node in _readers(b, result)]
    if len(readers) != 1 or readers[0].op != swap:
        return False
    return any(
        node.op == p.Reduce(p.Op.ADD, (last,))
        or (isinstance(node.op, p.MatMul) and node.inputs[0] is value)
        for value, node in _readers(b, readers[0].outputs[0])
    )


def _readers(b: Rewriter, start: Value) -> Iterator[tuple[Value, Node]]:
    """The first nodes after `start` that are not elementwise, each with the value that it reads."""
    values = [start]
    for _ in range(_LONGEST_EPILOGUE):
        uses = [(x, node) for x in values for node in b.old_users.get(x, ()) if node]
        passing = [node for _, node in uses if isinstance(node.op, p.Elementwise | p.Cast | p.Pad)]
        yield from ((x, node) for x, node in uses if node not in passing)
        values = list(dict.fromkeys(node.outputs[0] for node in passing))

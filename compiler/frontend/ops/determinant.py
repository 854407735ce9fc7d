"""Det, by Gaussian elimination with partial pivoting, all matrices of a batch in step."""

from collections.abc import Sequence

from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import widen
from compiler.frontend.registry import operator
from compiler.ir import primitives as p
from compiler.ir import regions
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op


@operator("Det", since=11)
def det(b: Builder, node: Node) -> Value:
    x = node.input(0)
    if x.rank < 2:
        raise invalid(f"{x.type} is not a matrix")
    *batch, size, _ = x.shape
    matrix = b.match(widen(b, x), (*batch, size, size), "the matrix is not square")
    _, product = regions.loop(
        b, size, [matrix, b.full((*batch, 1, 1), 1, matrix.dtype)], _eliminate
    )
    return b.cast(b.squeeze(product, -2, -1), x.dtype)


def _eliminate(b: Builder, step: Dim, state: list[Value]) -> Sequence[Value]:
    matrix, product = state
    row = b.iota(matrix.shape[-1], 0, 2)
    candidates = b.where(b.less(row, step), -1, b.apply(Op.ABS, b.slice(matrix, -1, step, 1)))
    best = b.emit(p.TopK(1, largest=True), b.move_axis(candidates, -1, -2))
    pivot_row = b.reduce(Op.ADD, b.where(b.equal(row, best), matrix, 0), [-2])
    pivot = b.slice(pivot_row, -1, step, 1)
    # Half of the swap is enough: no later step looks at row `step`.
    matrix = b.where(b.equal(row, best), b.slice(matrix, -2, step, 1), matrix)
    factors = b.where(b.equal(pivot, 0), 0, b.div(b.slice(matrix, -1, step, 1), pivot))
    signed = b.where(b.equal(best, step), pivot, b.apply(Op.NEG, pivot))
    return b.constant(True), b.sub(matrix, b.mul(factors, pivot_row)), b.mul(product, signed)

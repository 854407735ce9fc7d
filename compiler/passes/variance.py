"""Takes the mean and the variance of a few long rows in one pass over memory.

A group norm or an instance norm of a large image has too few rows to give each a block. Reduced in
pieces, its mean and then its variance would each read the whole image. Here one kernel takes both
for each short piece of each channel, and a small one combines them by Chan's parallel formula.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.graph import Graph, Node, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import F32, Shape
from compiler.passes.rewriting import PassContext, Rewriter, is_op, rewrite
from compiler.passes.splitting import has_few_long_rows

_PIECE_LENGTH = 64
"""Part of one warp reduces a piece, without a barrier. A power of two divides without rounding."""
_MOST_PIECES = 1024
"""Of one channel. More are first combined into longer pieces."""


@dataclass(frozen=True)
class _Pieces:
    """The statistics of pieces that have `length` elements each."""

    length: int
    sums: Value
    squares: Value | None = None
    """The sums of the squared distances from each piece's own mean. Single elements have none."""

    def reshaped(self, b: Builder, shape: Shape) -> "_Pieces":
        squares = self.squares and b.reshape(self.squares, shape)
        return _Pieces(self.length, b.reshape(self.sums, shape), squares)

    def squares_around(self, b: Builder, mean: Value) -> Value:
        """For each piece, the sum of the squared distances of its elements from `mean`."""
        if self.squares is None:
            distance = b.sub(self.sums, mean)
            return b.mul(distance, distance)
        distance = b.sub(b.mul(self.sums, 1 / self.length), mean)
        return b.add(self.squares, b.mul(b.mul(distance, distance), self.length))

    def joined(self, b: Builder) -> "_Pieces":
        """With one piece for those along the last axis."""
        count = self.sums.shape[-1]
        assert isinstance(count, int)
        sums, length = b.reduce(Op.ADD, self.sums, [-1]), self.length * count
        squares = self.squares_around(b, b.mul(sums, 1 / length))
        return _Pieces(length, sums, b.reduce(Op.ADD, squares, [-1]))


def take_variances_in_one_pass(graph: Graph, context: PassContext) -> Graph:
    """Precondition: the values are fp32, and so are the statistics of the pieces.

    No square of an uncentred value is taken, so the variance survives a large mean as before.
    """
    if not context.gpu:
        return graph
    sum_of = {node: found for node in graph.walk() if (found := _sum_behind_variance(node))}
    sums = set(sum_of.values())
    pieces: dict[Node, _Pieces] = {}

    def rule(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
        if b.node in sums and (found := _in_pieces(b, inputs[0], op)):
            pieces[b.node] = found
            return b.emit(op, found.sums)
        if b.node in sum_of and sum_of[b.node] in pieces and (centred := _centred(inputs[0])):
            return b.emit(op, pieces[sum_of[b.node]].squares_around(b, centred.inputs[1]))
        return None

    return rewrite(graph, rule) if sums else graph


def _centred(squares: Value) -> Value | None:
    """The difference of which it is the square."""
    is_square = is_op(squares.op, Op.MUL) and squares.inputs[0] is squares.inputs[1]
    return squares.inputs[0] if is_square and is_op(squares.inputs[0].op, Op.SUB) else None


def _sum_behind_variance(node: Node) -> Node | None:
    """For `sum((x - sum(x) / n) ** 2)` over long rows, the inner sum."""
    if not isinstance(node.op, p.Reduce) or node.op.op is not Op.ADD:
        return None
    centred = _centred(node.inputs[0])
    if centred is None or centred.dtype != F32 or not has_few_long_rows(node):
        return None
    x, mean = centred.inputs
    if not is_op(mean.op, Op.DIV, Op.MUL) or mean.shape != node.outputs[0].shape:
        return None
    total = mean.inputs[0]
    return total.node if total.op == node.op and total.inputs == (x,) else None


def _in_pieces(b: Builder, x: Value, op: Primitive) -> _Pieces | None:
    """With the rank of `x`. None unless its rows are its last axes, and divide into pieces."""
    assert isinstance(op, p.Reduce)
    kept = x.rank - len(op.axes)
    if op.axes != tuple(range(kept, x.rank)):
        return None
    # A group's channels stay apart, so that a thread loads a whole vector of an image's channels.
    source = x.inputs[0] if isinstance(x.op, p.Reshape) else x
    is_grouped = kept == 2 and source.rank == x.rank - 1 > 2 and source.shape[2:] == x.shape[3:]
    image = source if is_grouped else x
    pieces, count = _Pieces(1, image), dims.product(image.shape[kept:])
    if not dims.is_multiple(count, _PIECE_LENGTH):
        return None
    while True:
        count //= _PIECE_LENGTH
        pieces = pieces.reshaped(b, (*image.shape[:kept], count, _PIECE_LENGTH)).joined(b)
        if not (dims.is_less(_MOST_PIECES, count) and dims.is_multiple(count, _PIECE_LENGTH)):
            break
    outer = (*x.shape[: kept + is_grouped], count)
    return pieces.reshaped(b, (*outer, *[1] * (x.rank - len(outer))))

"""Writing a step's keys or values into a cache of [batch, head, position, channel]."""

from compiler.frontend.idioms import clip
from compiler.ir.builder import Builder, Operand
from compiler.ir.graph import Value
from compiler.ir.primitives import Op


def write_at(
    b: Builder, cache: Value, new: Value, start: Value, count: Operand | None = None
) -> Value:
    """`cache` with the positions of `new`, or the first `count` of them, put in from `start` on.

    `start` and `count` are int64, and either scalars or of the shape [batch, 1, 1].
    """
    batch, heads, added, size = new.shape
    offset = b.sub(b.iota(cache.shape[2], 2, 3), start)
    is_new = b.apply(
        Op.AND, b.apply(Op.LE, 0, offset), b.less(offset, added if count is None else count)
    )
    if added != 1:
        first = b.mul(b.reshape(b.iota(batch * heads), (batch, heads, 1)), added)
        rows = b.add(first, clip(b, offset, 0, added - 1))
        new = b.take(b.reshape(new, (batch * heads * added, size)), rows)
    return b.where(b.unsqueeze(is_new, 3), new, cache)

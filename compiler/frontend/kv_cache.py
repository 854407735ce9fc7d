"""Writing a step's keys or values into a cache of [batch, head, position, channel]."""

from dataclasses import dataclass

from compiler.frontend.idioms import clip
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder, Operand
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Relation
from compiler.ir.types import I64


@dataclass(frozen=True)
class Step:
    """Where the new tokens go. A tensor here is int64, and a scalar or [batch, 1, 1]."""

    start: Value
    """The position of the first."""
    count: Operand
    """How many of them are not padding."""
    total: Dim
    """No sequence is longer than this after the step."""


def _rows(b: Builder, x: Value, rows: Value) -> Value:
    """For each sequence, the positions of `x` that `rows` [batch, 1, any] names."""
    batch, heads, length, size = x.shape
    first = b.mul(b.reshape(b.iota(batch * heads), (batch, heads, 1)), length)
    rows = b.add(first, clip(b, rows, 0, length - 1))
    return b.take(b.reshape(x, (batch * heads * length, size)), rows)


def write(b: Builder, cache: Value, new: Value, step: Step, clears_rest: bool = False) -> Value:
    """`cache` with the new tokens put in."""
    count = step.count if isinstance(step.count, Value) else b.scalar(step.count, I64)
    bounds = (b.unsqueeze(x, 3) if x.rank else x for x in (step.start, count))
    return b.emit(p.UpdateSlice(2, clears_rest), cache, new, *bounds)


def grow(b: Builder, past: Value, new: Value, step: Step) -> Value:
    """`write`, into a cache that is first made long enough. It is zero after a sequence's end."""
    held = past.shape[2]
    past = b.pad(past, (0, 0, 0, 0), (0, 0, dims.maximum(step.total, held) - held, 0))
    return write(b, past, new, step, clears_rest=True)


def slide(
    b: Builder, past: Value, new: Value, step: Step, window: int
) -> tuple[Value, Value, Value]:
    """For a cache of fixed capacity, which holds the latest positions from its first row on.

    When it is full, all but the last `window` are evicted at once. The results are the present
    cache, the past one followed by the new tokens, and the position of each row of that. A row
    that holds nothing has a position after the end of every sequence.
    """
    capacity = past.shape[2]
    b.require(window, Relation.AT_MOST, capacity, "the cache is smaller than its window")
    at_once = dims.maximum(capacity - window + 1, 1)

    def evicted(length: Value) -> Value:
        excess = b.maximum(b.sub(length, capacity), 0)
        return b.mul(b.div(b.add(excess, at_once - 1), at_once), at_once)

    row, end = b.iota(capacity, 2, 3), b.add(step.start, step.count)
    before, after = b.add(row, evicted(step.start)), b.add(row, evicted(end))
    is_held = b.less(before, step.start)
    joined = b.concat([b.where(b.unsqueeze(is_held, 3), past, 0), new], 2)
    added = b.add(step.start, b.iota(new.shape[2], 2, 3))
    places = b.concat([b.where(is_held, before, step.total), added], 2)
    source = b.where(
        b.less(after, step.start),
        b.sub(after, evicted(step.start)),
        b.add(b.sub(after, step.start), capacity),
    )
    present = b.where(b.unsqueeze(b.less(after, end), 3), _rows(b, joined, source), past)
    return present, joined, places

"""Reads a concatenation of many stored tensors with one load.

The general way is a guarded load from each part, and a choice among the loaded elements. Here a
thread first chooses the part, and so pays for one load however many parts there are.
"""

import itertools
from collections.abc import Sequence

from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.body import Body, Term
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.memory import load
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.indexing import Index, offset
from compiler.ir.types import replaced, static
from compiler.schedule.spec import Input

_FEWEST_PARTS = 3


def load_from_part(
    context: KernelContext, body: Body, value: Value, axis: int, index: Index, guard: Term | None
) -> Term | None:
    """None unless the parts are laid out alike, and all of a thread's lanes lie in the same one."""
    parts, orders = value.inputs, context.layouts.orders
    lengths = static(tuple(x.shape[axis] for x in parts))
    are_alike = len({(x.op, x.storage, orders[x]) for x in parts}) == 1 and parts[0].op == Input()
    if not (lengths and all(lengths) and are_alike) or (guard and not body.gpu):
        return None
    if _parts_reached(index[axis], lengths) < _FEWEST_PARTS:
        return None
    # Positions on the axis are counted in runs of lanes, which keeps their alignment provable.
    at, lanes = index[axis], body.index_scope(index[axis]).lanes
    lane, width = (lanes.symbol, lanes.capacity) if lanes and body.varies(at) else (0, 1)
    if width is None or body.varies(at - lane) or not dims.is_multiple(at - lane, width):
        return None
    if body.is_fixed(at - lane) or any(length % width for length in lengths):
        return None
    run, counts = body.index((at - lane) // width), [length // width for length in lengths]
    starts = [0, *itertools.accumulate(counts[:-1])]

    def of_part(ctype: str, options: Sequence[object]) -> Term:
        cases = zip(starts[1:], options, strict=False)
        earlier = "".join(f"{{0}} < {end} ? {option} : " for end, option in cases)
        return body.let(ctype, f"{earlier}{options[-1]}", run)

    buffers = [context.buffer(x) for x in parts]
    largest = buffers[counts.index(max(counts))]
    names = [body.function.buffer(each) for each in buffers]
    pointer = of_part(f"const {scalars.stored_as(largest.dtype)}*", names)
    count = body.variable(of_part("ix", counts), max(counts) + 1)
    in_part = body.variable(body.let("ix", "{} - {}", run, of_part("ix", starts)), max(counts) + 1)
    index = replaced(index, axis, in_part * width + lane)
    shape = replaced(value.shape, axis, count * width)
    return load(body, largest, offset(index, shape, orders[parts[0]]), guard, pointer.text)


def _parts_reached(at: Dim, lengths: Sequence[int]) -> int:
    low, high = dims.bounds(at)
    return 1 + sum(low < boundary <= high for boundary in itertools.accumulate(lengths[:-1]))

"""Building branches and loops."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from compiler.errors import Category
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.dims import MAX_SIZE, Dim, Symbol, symbols_of
from compiler.ir.emitter import close
from compiler.ir.folding import scalar_of
from compiler.ir.graph import Graph, Value, expect
from compiler.ir.types import TensorType

Arm: TypeAlias = tuple[Builder, Sequence[Value]]
"""A builder from `Builder.region`, and the results that were built with it."""

Body: TypeAlias = Callable[[Builder, Dim, list[Value]], Sequence[Value]]
"""Given the iteration and the carried values, it builds a boolean scalar that says whether to go
on, the next carried values, and the values to stack."""


def branch(b: Builder, condition: Dim, then: Arm, otherwise: Arm) -> Sequence[Value]:
    """The results of `then` where `condition` is not zero. The arms agree in type and rank."""
    regions, captures = close(*(arm.finish([], results) for arm, results in (then, otherwise)))
    inner = _defined_in(*regions)
    types, fresh = [], []
    for x, y in zip(then[1], otherwise[1], strict=True):
        message = f"one branch gives {x.type} and the other {y.type}"
        expect(x.dtype == y.dtype, message, Category.INVALID_MODEL)
        expect(x.rank == y.rank, message)
        shape = list(x.shape)
        for axis, size in enumerate(x.shape):
            if size != y.shape[axis] or not inner.isdisjoint(symbols_of(size)):
                most = max(dims.bounds(size)[1], dims.bounds(y.shape[axis])[1])
                fresh.append(_result_size(b, axis, most))
                shape[axis] = fresh[-1]
        types.append(x.type.with_shape(shape))
    op = p.If(condition, regions[0], regions[1], tuple(types), tuple(fresh))
    return b.emit_all(op, *captures)


def loop(b: Builder, trips: Dim, initial: Sequence[Value], body: Body) -> Sequence[Value]:
    """The last carried values, then the stacks.

    `body` is called again each time that an axis of a carried value turns out to change.
    """
    iteration = Symbol("the iteration", 0, max(dims.bounds(trips)[1] - 1, 0))
    types = [value.type for value in initial]
    fresh: list[Symbol] = []
    while True:
        inner, params = b.region(), [Value(each) for each in types]
        proceed, *results = body(inner, iteration, params)
        loosened = [_loosened(b, t, x.type, fresh) for t, x in zip(types, results, strict=False)]
        if loosened == types:
            break
        types = loosened
    (region,), captures = close(inner.finish(params, [inner.reshape(proceed, ()), *results]))
    changing = _defined_in(region) | {iteration, *fresh}
    length = dims.maximum(trips, 0)
    if scalar_of(proceed) != 1 and len(results) > len(initial):
        fresh.append(length := _result_size(b, 0))
    for value in results[len(initial) :]:
        shape = [length, *value.shape]
        for axis, size in enumerate(value.shape, 1):
            if not changing.isdisjoint(symbols_of(size)):
                fresh.append(_result_size(b, axis))
                shape[axis] = fresh[-1]
        types.append(value.type.with_shape(shape))
    op = p.Loop(trips, iteration, region, len(initial), tuple(types), tuple(fresh))
    return b.emit_all(op, *initial, *captures)


def _loosened(b: Builder, before: TensorType, after: TensorType, fresh: list[Symbol]) -> TensorType:
    message = f"a carried value changes from {before} to {after}"
    expect(before.dtype == after.dtype, message, Category.INVALID_MODEL)
    expect(before.rank == after.rank, message)
    shape = list(before.shape)
    for axis, size in enumerate(before.shape):
        if size != after.shape[axis] and size not in fresh:
            fresh.append(_result_size(b, axis))
            shape[axis] = fresh[-1]
    return before.with_shape(shape)


def _result_size(b: Builder, axis: int, most: int = MAX_SIZE) -> Symbol:
    return Symbol(f"axis {axis} of a result of {b.origin or 'a region'}", 0, min(most, MAX_SIZE))


def _defined_in(*regions: Graph) -> set[Symbol]:
    return {symbol for region in regions for node in region.nodes for symbol in node.op.defines}

"""Loop nests on a CPU.

Where the innermost axis has a known length, a run of lanes is exactly one vector, and the last run
overlaps the one before it. The C compiler then writes no loop for a remainder, and the length can
be an argument, so that layers of all sizes share a kernel.
"""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from compiler.codegen.common.builder import (
    TASK_ELEMENTS,
)
from compiler.codegen.common.nests import IterationSpace, Nest
from compiler.codegen.expressions.accumulators import SERIAL_TERMS, Accumulator
from compiler.codegen.expressions.body import MOST_LANES, Body, Scope, Term
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.family import fixed_family
from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.indexing import Index, reshape_groups, unflatten
from compiler.ir.types import (
    Shape,
    static,
)
from compiler.schedule.layouts import Copy
from compiler.schedule.spec import KernelSpec

_LONGEST_LINE = 4096
"""A longer innermost axis is shared between tasks."""
_SUMMING_LANES = 64
_SHORT_AXIS = 4
"""Lanes had better run along another axis than one of this length."""
_MOST_SEGMENTS = 6
_MOST_INTERLEAVED = 4
_POINTWISE = (p.Elementwise, p.Cast, p.Bitcast, Copy)


def render(spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
    space = IterationSpace.of(spec.graph)
    if space.lanes_along_row and space.outer and dims.is_at_most(space.row_length, _SHORT_AXIS):
        space = IterationSpace(space.shape, space.outer, space.row, space.outer[-1])
    return [_CpuNest(KernelContext(spec, architecture), space).launch()]


FAMILY = fixed_family("loop nest", render)


@contextmanager
def vector_loop(
    body: Body, parent: Scope, length: Dim, most: int, part: tuple[str, str] | None = None
) -> Iterator[tuple[Scope, Dim]]:
    """Lanes over `range(length)`, or over a part of it that starts at a whole vector and, unless
    it is everything, is at least one long."""
    lanes = _fitting(most, length)
    if isinstance(length, int) and length <= lanes:
        with body.block(parent) as scope:
            yield scope, body.add_lanes(scope, length)
        return
    first, end = part or ("0", body.index(length).text)
    if not isinstance(length, int):
        with body.block(parent) as scope:
            start = body.variable(Term(first, "ix", parent), length)
            yield scope, start + body.add_lanes(scope, MOST_LANES, f"{end} - {first}")
        return
    run = body.name("run")
    header = f"for (ix {run} = {first} / {lanes}; {run} * {lanes} < {end}; {run}++)"
    with body.block(parent, header) as scope:
        yield scope, _vector(body, Term(run, "ix", scope), length, lanes)


def _fitting(lanes: int, length: Dim) -> int:
    """A vector, or the largest half or quarter of one that fits."""
    while lanes > _SHORT_AXIS and dims.is_less(length, lanes):
        lanes //= 2
    return lanes


def _vector(body: Body, run: Term, length: int, lanes: int) -> Dim:
    """Gives the run's scope its lanes, and returns their index."""
    if length % lanes == 0:
        start = body.variable(run, length // lanes) * lanes
    else:
        moved = body.let("ix", f"smaller({{}} * {lanes}, {{}})", run, body.index(length - lanes))
        start = body.variable(moved, length - lanes + 1)
    return start + body.add_lanes(run.scope, lanes)


class _CpuNest(Nest):
    _tails: tuple[Index, ...] = ((),)
    """The indices of a short innermost axis, all of which each lane handles."""

    def launch(self) -> RenderedLaunch:
        space, lanes = self.space, self.function.architecture.lanes
        sizes, work = space.sizes(space.outer), space.row_length * self._taps()
        if space.lanes_along_row or not sizes:
            with self._tasks(sizes, work) as (scope, index):
                self.unit(scope, index)
            return self._launch()
        if self._is_flat():
            sizes = [dims.product(sizes)]
        elif self._is_plain and len(sizes) > 1 and sizes[-1] in range(2, _SHORT_AXIS + 1):
            self._tails = tuple((at,) for at in range(dims.bounds(sizes.pop())[1]))
            work *= len(self._tails)
            # The C compiler joins a lane's stores only if it sees that they are neighbours.
            self.function.any_size = False
        *outer, length = sizes
        # A kernel that works in place must visit each element once, so its vectors cannot overlap.
        if not isinstance(length, int) or self.graph.aliases:
            width = _SUMMING_LANES if self.graph.anchor or space.row else MOST_LANES
            work *= dims.minimum(length, width)
            with self._tasks([*outer, dims.ceil_div(length, width)], work) as (scope, index):
                start = index[-1] * width
                count = self.body.index(dims.minimum(length - start, width)).text
                self._store(scope, index[:-1], start + self.body.add_lanes(scope, width, count))
        elif length > (lanes if space.row else _LONGEST_LINE):
            with self._tasks([*outer, -(-length // lanes)], work * lanes) as (scope, index):
                run = self.body.index(index[-1])
                self._store(scope, index[:-1], _vector(self.body, run, length, lanes))
        else:
            with self._tasks(outer, work * max(length, lanes // 2)) as (scope, index):
                self._line(scope, index, length)
        return self._launch()

    def _launch(self) -> RenderedLaunch:
        return self.function.launch(self.kind, self.body.text(), self._task_count)

    @contextmanager
    def _tasks(self, shape: list[Dim], work: Dim) -> Iterator[tuple[Scope, Index]]:
        """Loops over the part of `shape` that the tasks cover. Only a new line takes a division."""
        body, (*outer, length) = self.body, shape or [1]
        total, each = dims.product(shape), dims.maximum(TASK_ELEMENTS // dims.maximum(work, 1), 1)
        self._task_count = dims.ceil_div(total, each)
        step, count, n = (self.function.distinct(size) for size in (each, total, length))
        body.top.items.append(f"ix start = first * {step}, stop = smaller(end * {step}, {count});")
        lines = f"for (ix unit = start / {n}; unit * {n} < stop; unit++)" if outer else ""
        with body.block(body.top, lines) as line:
            unit = body.variable(Term("unit", "ix", line), dims.product(outer))
            header = "for (ix at = start; at < stop; at++)"
            if outer:
                line.items.append(f"ix until = smaller(stop - unit * {n}, {n});")
                header = f"for (ix at = -smaller(unit * {n} - start, 0); at < until; at++)"
            with body.block(line, header) as scope:
                at = 0 if length == 1 else body.variable(Term("at", "ix", scope), length)
                yield scope, (*unflatten(unit, outer), at)[: len(shape)]

    def _line(self, parent: Scope, outer: Index, length: int) -> None:
        seams = self._seams(length) if self._is_plain else [0, length]
        ways = self._interleaved() if self._is_plain and len(self._tails) == 1 else 1
        if any(seam % ways for seam in seams):
            seams, ways = ([0, length], ways) if length % ways == 0 else (seams, 1)
        for start, end in itertools.pairwise(seams):
            count, lanes = (end - start) // ways, self.function.architecture.lanes
            with vector_loop(self.body, parent, count, lanes) as (scope, at):
                if ways == 1:
                    self._store(scope, outer, start + at)
                else:
                    places = ((*outer, start + at * ways + way) for way in range(ways))
                    self.elements.store_neighbours(scope, [self._index(x, 0) for x in places])

    def _store(self, scope: Scope, outer: Index, inner: Dim) -> None:
        sizes = self.space.sizes(self.space.outer)
        for tail in self._tails:
            index = unflatten(inner, sizes[len(outer) : len(sizes) - len(tail)])
            self.unit(scope, (*outer, *index, *tail))

    @property
    def _is_plain(self) -> bool:
        """Whether a scope may store several elements. A sum is computed once in each."""
        return not self.graph.anchor and not self.space.row

    def _is_flat(self) -> bool:
        """Whether every tensor lies as the root does, so that all axes are one."""
        orders, root = self.graph.layouts.orders, self.graph.root
        return all(isinstance(node.op, _POINTWISE) for node in self.graph.nodes) and all(
            x.size == 1 or (x.shape == root.shape and orders[x] == orders[root])
            for x in (*self.graph.inputs, *self.graph.outputs)
        )

    def _seams(self, length: int) -> list[int]:
        """Where joined parts meet, and where padding ends. Between two, no lane has to choose."""
        axis, seams = self.space.outer[-1 - len(self._tails[0])], {0, length}
        for node in self.graph.nodes:
            op, parts = node.op, None
            if isinstance(op, p.Concat) and op.axis == axis:
                parts = static(x.shape[axis] for x in node.inputs)
            elif isinstance(op, p.Pad) and axis < len(op.before):
                parts = static((op.before[axis], node.inputs[0].shape[axis], op.after[axis]))
            if parts and min(parts) >= 0 and sum(parts) == length:
                seams.update(itertools.accumulate(parts))
        return sorted(seams) if len(seams) <= _MOST_SEGMENTS + 1 else [0, length]

    def _interleaved(self) -> int:
        """How many runs a channel shuffle deals into the innermost axis. Each is read in order."""
        for node in reversed(self.graph.nodes):
            if isinstance(node.op, p.Reshape) and _is_transposed(node.inputs[0]):
                ways = _last_factor(node.inputs[0].shape, node.op.shape, self.space.innermost)
                if 1 < ways <= _MOST_INTERLEAVED:
                    return ways
        return 1

    def _taps(self) -> Dim:
        op = self.graph.anchor.op if self.graph.anchor else None
        return dims.product(op.window.size) if isinstance(op, p.Conv | p.WindowReduce) else 1

    def along_row(
        self, scope: Scope, accumulator: Accumulator | None = None
    ) -> AbstractContextManager[tuple[Scope, Dim]]:
        length, in_lanes = self.space.row_length, self.space.lanes_along_row
        # Lanes are added up in vectors, each of whose elements takes only a share of the terms.
        strip = MOST_LANES if in_lanes else SERIAL_TERMS
        strips = accumulator.strips(length, strip) if accumulator else None
        return (self.body.lane_loop if in_lanes else self.body.loop)(scope, length, strips)

    def once_for_row(self, scope: Scope) -> AbstractContextManager[Scope]:
        return nullcontext(scope)

    def row_total(self, accumulator: Accumulator) -> Term:
        return accumulator.result()


def _is_transposed(x: Value) -> bool:
    while isinstance(x.op, _POINTWISE):
        x = next((each for each in x.inputs if each.shape == x.shape), x.inputs[0])
    return isinstance(x.op, p.Transpose)


def _last_factor(source: Shape, target: Shape, axis: int | None) -> int:
    """The size of the last of the axes that a reshape merges into `axis`, or else 1."""
    for old, new in reshape_groups(source, target):
        if new == [axis] and len(old) > 1 and isinstance(size := source[old[-1]], int):
            return size
    return 1

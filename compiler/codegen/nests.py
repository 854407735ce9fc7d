"""Kernels that are a loop nest over their root: elementwise, pooling, and reductions over rows.

The work is cut into units. A unit is a run of lanes along the axis that is innermost in memory,
or, where that axis is reduced, one row. On a GPU a thread takes a unit, or a team shares its row;
on a CPU a task takes many, as `cpu_nests` says.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from compiler.codegen.accumulators import Accumulator
from compiler.codegen.body import Body, Scope, Term
from compiler.codegen.context import Context
from compiler.codegen.elements import Elements
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.indexing import Index, unflatten
from compiler.ir.types import Shape
from compiler.plan import Launch
from compiler.schedule.fusion import Group

_THREADS = 128
_LARGEST_TEAM = 512
_ABREAST = 4
_BUSY_THREADS = 1 << 16
_LONG_ROW = 512
"""In runs of lanes. A row of unknown length gets a wave up to this, and a block beyond."""


@dataclass(frozen=True)
class Space:
    """The axes of size other than 1, in the order of memory."""

    shape: Shape
    outer: tuple[int, ...]
    row: tuple[int, ...]
    innermost: int | None

    @classmethod
    def of(cls, context: Context, group: Group) -> Self:
        leader = group.row_source or group.root
        reduced = group.rows.axes if group.rows else ()
        axes = [axis for axis in context.layouts.orders[leader] if leader.shape[axis] != 1]
        return cls(
            leader.shape,
            tuple(axis for axis in axes if axis not in reduced),
            tuple(axis for axis in axes if axis in reduced),
            axes[-1] if axes else None,
        )

    def sizes(self, axes: tuple[int, ...]) -> list[Dim]:
        return [self.shape[axis] for axis in axes]

    @property
    def row_length(self) -> Dim:
        return dims.product(self.sizes(self.row))

    @property
    def inner_size(self) -> Dim:
        return 1 if self.innermost is None else self.shape[self.innermost]

    @property
    def lanes_along_row(self) -> bool:
        return self.innermost in self.row


def generate_gpu_nest(context: Context, group: Group) -> list[Launch]:
    space = Space.of(context, group)
    width, wave = gpu_width(group, space.inner_size), context.architecture.warp_size
    # A window's loads wait for one another, so a small tensor needs threads more than wide loads.
    while group.anchor and width > 2 and dims.is_less(group.root.size, width * _BUSY_THREADS):
        width //= 2
    runs = space.row_length // width if space.lanes_along_row else space.row_length
    if isinstance(runs, int):
        return [_GpuNest(context, group, space, width, _team(space, runs, wave)).launch(1)]
    long = dims.if_less(_LONG_ROW, runs)
    return [
        _GpuNest(context, group, space, width, wave).launch(1 - long),
        _GpuNest(context, group, space, width, _LARGEST_TEAM).launch(long),
    ]


def gpu_width(group: Group, size: Dim) -> int:
    """Lanes that fill 16 bytes of the narrowest tensor, or fewer so as to divide `size`."""
    large = [v for v in (group.root, *group.reads) if v.size != 1] or [group.root]
    widest = 8 if any(value.storage.itemsize <= 2 for value in large) else 4
    return next(n for n in (8, 4, 2, 1) if n <= widest and dims.is_multiple(size, n))


def _team(space: Space, runs: int, wave: int) -> int:
    """Enough threads that each has a few loads to wait for at once."""
    each = 2 if space.lanes_along_row else 8
    if runs <= (1 if space.lanes_along_row else 16):
        return 1
    if space.lanes_along_row and wave <= runs <= 4 * wave:
        return wave
    return min(1 << (math.ceil(runs / each) - 1).bit_length(), _LARGEST_TEAM)


class Nest:
    team = 1
    abreast = 1
    """The teams whose threads alternate, so that a wave's loads take whole lines of the cache."""

    def __init__(self, context: Context, group: Group, space: Space) -> None:
        self.group, self.space = group, space
        self.function = context.function(group, any_size=not context.architecture.is_gpu)
        self.body = Body(self.function)
        self.elements = Elements(context, group, self.body)
        self.elements.reduce = self._reduce
        self._outer: Index = ()

    @property
    def kind(self) -> str:
        if self.group.anchor:
            return "pool" if isinstance(self.group.anchor.op, p.WindowReduce) else "direct"
        return "reduce" if self.group.rows else "map"

    def unit(self, scope: Scope, outer: Index) -> None:
        """The code of one unit, given its index on the outer axes."""
        self.elements.scope, self._outer = scope, outer
        if self.space.row and self.group.root.shape == self.space.shape:
            with self.along_row(scope) as (inner, at):
                self.elements.store_root(inner, self._index(at))
        elif self.team == 1:
            self.elements.store_root(scope, self._index(0))
        else:
            with self.body.block(scope, "if (member == 0)") as inner:
                self.elements.store_root(inner, self._index(0))

    @contextmanager
    def along_row(self, scope: Scope) -> Iterator[tuple[Scope, Dim]]:
        raise NotImplementedError

    def _index(self, in_row: Dim) -> Index:
        space = self.space
        along = unflatten(in_row, space.sizes(space.row))
        placed = dict(zip((*space.outer, *space.row), (*self._outer, *along), strict=True))
        return tuple(placed.get(axis, 0) for axis in range(len(space.shape)))

    def _reduce(self, value: Value) -> Term:
        assert isinstance(value.op, p.Reduce)
        total = Accumulator(self.body, self.elements.scope, value.op.op, value.dtype)
        with self.along_row(self.elements.scope) as (inner, at):
            total.add(inner, self.elements.at(value.inputs[0], self._index(at)))
        return total.result(self.team, self.abreast)


class _GpuNest(Nest):
    def __init__(self, context: Context, group: Group, space: Space, width: int, team: int):
        super().__init__(context, group, space)
        self.width, self.team = width, team
        self.unit_lanes = 1 if space.lanes_along_row else width
        self.units = dims.product(space.sizes(space.outer)) // self.unit_lanes
        architecture = context.architecture
        is_scattered = not space.lanes_along_row and team >= architecture.warp_size
        if is_scattered and dims.is_at_most(architecture.multiprocessors * _ABREAST, self.units):
            self.team, self.abreast = min(team, _LARGEST_TEAM // _ABREAST), _ABREAST

    def launch(self, enabled: Dim) -> Launch:
        body, space, team, abreast = self.body, self.space, self.team, self.abreast
        wave, width, units = self.function.architecture.warp_size, self.unit_lanes, self.units
        spans_waves = team * abreast > wave
        threads = team * abreast if spans_waves else _THREADS
        count, thread = body.index(units).text, "(u32)thread_index()"
        place = f"{thread} % {abreast}" if abreast > 1 else f"{thread} / {team}"
        body.expect_index(units + threads)
        body.top.items += [
            f"ix unit = (ix)block_index() * {threads // team} + {place};",
            f"ix member = {thread} / {abreast} % {team};",
            # A team must stay for its wave's shuffles, so a spare one repeats the last unit.
            f"if (unit >= {count}) " + ("return;" if team == 1 else f"unit = {count} - 1;"),
        ]
        with body.block(body.top) as scope:
            flat = body.parameter("unit", units) * width + body.add_lanes(scope, width)
            self.unit(scope, unflatten(flat, space.sizes(space.outer)))
        blocks = dims.ceil_div(units, threads // team) * enabled
        shared = 8 * abreast * threads // wave if spans_waves else 0
        return self.function.launch(
            self.kind, body.text(), blocks, threads=threads, shared_bytes=shared
        )

    @contextmanager
    def along_row(self, scope: Scope) -> Iterator[tuple[Scope, Dim]]:
        width = self.width if self.space.lanes_along_row else 1
        runs = self.space.row_length // width
        with self.body.team_loop(scope, runs, self.team) as (inner, run):
            yield inner, run * width + self.body.add_lanes(inner, width)

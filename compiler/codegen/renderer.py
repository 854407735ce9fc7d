"""Decides which kernel calls share a launch, and renders each distinct kernel once."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from compiler.codegen.family import Chooser, Family, Variant
from compiler.codegen.gpu import one_row
from compiler.codegen.gpu.gemm.gemv import GemvTile
from compiler.codegen.gpu.nests import render_side_by_side
from compiler.codegen.rendered import RenderedLaunch
from compiler.codegen.selection import family_of
from compiler.errors import Error
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.schedule.calls import KernelCall
from compiler.schedule.horizontal_fusion import group_independent_calls
from compiler.schedule.spec import KernelSpec


class RenderedGroup(NamedTuple):
    calls: Sequence[KernelCall]
    launches: Sequence[RenderedLaunch]
    """They number the nodes of the calls on from one to the next."""


class Renderer:
    def __init__(self, architecture: Architecture, choose: Chooser) -> None:
        self._architecture, self._choose = architecture, cache(choose)
        self._known: dict[object, Sequence[RenderedLaunch]] = {}

    def groups(self, calls: Sequence[KernelCall], kept: Collection[Value]) -> list[RenderedGroup]:
        """In an order in which they can run. `kept` are the values that later steps read."""
        if not self._architecture.is_gpu:
            return [self._ordinary([call]) for call in calls]
        readers = Counter([*kept, *(value for call in calls for value in call.inputs)])
        groups: list[RenderedGroup] = []
        waiting: list[KernelCall] = []
        for is_gemv, run in itertools.groupby(calls, lambda call: bool(self._one_row_tile(call))):
            if not is_gemv:
                waiting = list(run)
                continue
            gemvs = list(run)
            norm = waiting.pop() if waiting and _feeds_only(waiting[-1], gemvs, readers) else None
            groups += map(self._ordinary, group_independent_calls(waiting))
            groups += self._with_one_row_fused(norm, gemvs)
            waiting = []
        return [*groups, *map(self._ordinary, group_independent_calls(waiting))]

    def _ordinary(self, calls: Sequence[KernelCall]) -> RenderedGroup:
        specs = tuple(call.spec for call in calls)
        if specs not in self._known:
            with _blaming(calls[0]):
                self._known[specs] = (
                    render(specs[0], self._architecture, self._choose)
                    if len(specs) == 1
                    else [render_side_by_side(specs, self._choose, self._architecture)]
                )
        return RenderedGroup(calls, self._known[specs])

    def _one_row_tile(self, call: KernelCall) -> GemvTile | None:
        """The GEMV that was chosen for a single row and for no more, if there is one."""
        spec = call.spec
        if one_row.has_one_row(spec) == 0 or spec.graph.is_empty:
            return None
        with _blaming(call):
            variants = self._choose(family_of(spec, self._architecture), spec, self._architecture)
        at_most_one = 1 - dims.if_less(1, spec.graph.gemm.m)
        chosen = [config for config, enabled in variants if enabled == at_most_one]
        is_gemv = len(chosen) == 1 and isinstance(chosen[0], GemvTile) and chosen[0].rows == 1
        return chosen[0] if is_gemv else None

    def _with_one_row_fused(
        self, norm: KernelCall | None, gemvs: Sequence[KernelCall]
    ) -> Iterator[RenderedGroup]:
        if norm:
            reader = next(call for call in gemvs if norm.outputs[0] in call.inputs)
            if (is_fused := one_row.has_one_row(reader.spec)) != 1:
                yield _enabled(self._ordinary([norm]), 1 - is_fused)
        tiles = [tile for call in gemvs if (tile := self._one_row_tile(call))]
        for calls, tile in one_row.in_pairs(gemvs, tiles):
            yield from (self._for_more_rows(call, tile) for call in calls)
            if norm and any(norm.outputs[0] in call.inputs for call in calls):
                calls.insert(0, norm)
            fused = one_row.FusedGemv.of(calls, tile)
            if fused not in self._known:
                with _blaming(calls[-1]):
                    self._known[fused] = [fused.render(self._architecture)]
            group = RenderedGroup(calls, self._known[fused])
            yield _enabled(group, one_row.has_one_row(calls[-1].spec))

    def _for_more_rows(self, call: KernelCall, tile: GemvTile) -> RenderedGroup:
        def others(family: Family[Any], spec: KernelSpec, card: Architecture) -> list[Variant[Any]]:
            return [each for each in self._choose(family, spec, card) if each.config != tile]

        if (key := (call.spec, tile)) not in self._known:
            with _blaming(call):
                self._known[key] = render(call.spec, self._architecture, others)
        return RenderedGroup([call], self._known[key])


def render(spec: KernelSpec, architecture: Architecture, choose: Chooser) -> list[RenderedLaunch]:
    """The launches of all the chosen variants, without those that no size needs."""
    if spec.graph.is_empty:
        return []
    family = family_of(spec, architecture)
    launches = [
        dataclasses.replace(launch, blocks=launch.blocks * enabled)
        for config, enabled in choose(family, spec, architecture)
        for launch in family.render(spec, config, architecture)
    ]
    return [launch for launch in launches if launch.blocks != 0]


def _feeds_only(norm: KernelCall, gemvs: Sequence[KernelCall], readers: Counter[Value]) -> bool:
    """Whether `norm` can be the prologue of all that reads its result."""
    return sum(one_row.is_prologue(norm, gemv) for gemv in gemvs) == readers[norm.outputs[0]] > 0


def _enabled(group: RenderedGroup, flag: Dim) -> RenderedGroup:
    launches = [dataclasses.replace(each, blocks=each.blocks * flag) for each in group.launches]
    return group._replace(launches=launches)


@contextmanager
def _blaming(call: KernelCall) -> Iterator[None]:
    try:
        yield
    except Error as error:
        if call.origin and not error.operator:
            error.operator, error.node = call.origin.operator, call.origin.name
        raise

"""Chooses the inputs for a model and runs a reference on them. This is costly, and is cached."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Self

from farm.verdicts.comparison import compare
from farm.verdicts.derived_inputs import other_shapes, other_values
from farm.verdicts.engines import InvalidInput, Refused, Run
from farm.verdicts.graph_analysis import is_quantised, may_be_random
from farm.verdicts.probes import Probe, probe, spread
from farm.verdicts.records import SEPARATION, TOLERANCES, Reference
from model_zoo import STYLES, UNIFORM, DataSet, Feed, InputGenerator, Model, Shape, Style

_SHAPES = 3
_REFUSALS_PER_SHAPE = 3
# After this many inputs, a pair whose outputs differ will do even if rounding moves them.
_PATIENCE = 8
_LACKS_FEATURE = re.compile(r"implement|support", re.IGNORECASE)


@dataclass(frozen=True)
class ReferenceRun:
    reference: Reference
    probes: Sequence[Probe]
    spread: float | None = None

    def to_data(self) -> list[object]:
        probes = [[p.feed, p.outputs, p.sensitivity, sorted(p.random_outputs)] for p in self.probes]
        return [self.reference.value, probes, self.spread]

    @classmethod
    def from_data(cls, data: list[Any]) -> Self:
        reference, rows, distance = data
        probes = [Probe(feed, out, moved, frozenset(random)) for feed, out, moved, random in rows]
        return cls(Reference(reference), probes, distance)


def run_stored(run: Run, model: Model, data: Sequence[DataSet]) -> tuple[list[Probe], None]:
    """A probe for each data set, then for the inputs that the stored data lacks.

    Those are other values at the first shape and, for a dynamic model, another shape.
    """
    random = may_be_random(model)
    probes = [probe(run, data_set.feed, random) for data_set in data]
    # An engine that contradicts the stored outputs is no guide on other inputs.
    if any(
        compare(probes[0].outputs[name], stored, TOLERANCES["fp32"]).problem
        for name, stored in data[0].outputs.items()
    ):
        return probes, None

    def usable(feeds: Iterable[Feed]) -> Iterator[Probe]:
        for feed in feeds:
            with suppress(Refused):
                extra = probe(run, feed, random)
                if extra.finite and (extra.steady or is_quantised(model)):
                    yield extra

    # If no other values change the outputs, the last that were tried still test the later calls.
    chosen = []
    for extra in usable(other_values(model, data)):
        chosen = [extra]
        if spread(probes[0], extra) >= TOLERANCES["fp32"]:
            break
    return [*probes, *chosen, *islice(usable(other_shapes(model, data)), 1)], None


def run_generated(
    run: Run, model: Model, generator: InputGenerator
) -> tuple[list[Probe], float | None]:
    """Two inputs with different outputs at the first shape that works, then one at each other."""
    search = _Search(run, generator, may_be_random(model), is_quantised(model))
    requested = generator.requested_shapes()
    remaining = requested.copy() or generator.proposed_shapes()
    first_refusal = None
    while True:
        try:
            working = remaining.pop(0)
            chosen, distance = search.best_pair(working)
            break
        except Refused as refusal:
            first_refusal = first_refusal or refusal
            if requested or not remaining:
                raise _blaming_input(first_refusal) from None
    probes = [found for _, found in chosen]
    for shapes in remaining if requested else generator.further_shapes(working):
        if not requested and len(probes) - len(chosen) == _SHAPES - 1:
            break
        try:
            probes.append(search.another(shapes, [style for style, _ in chosen]))
        except Refused as refusal:
            if requested:
                raise _blaming_input(refusal) from None
    return probes, distance


def _blaming_input(refusal: Refused) -> Refused:
    """Ends the chain of references unless the engine says that it lacks a feature.

    A later engine may be lax enough to run invalid inputs, and the compiler would be blamed.
    """
    return refusal if _LACKS_FEATURE.search(str(refusal)) else InvalidInput(*refusal.args)


class _Merit(NamedTuple):
    """How good a pair of inputs is, the most important thing first."""

    finite: bool
    separates_at_fp32: bool
    steady: bool
    separates_at_fp16: bool
    nonzero: bool
    steadiness: float
    spread: float

    def suffices(self, patient: bool) -> bool:
        return (
            self.finite
            and self.separates_at_fp16
            and (not patient or (self.steady and self.nonzero))
        )


class _Pair(NamedTuple):
    merit: _Merit
    inputs: list[tuple[Style, Probe]]


@dataclass(frozen=True)
class _Search:
    run: Run
    generator: InputGenerator
    may_be_random: bool
    quantised: bool

    def best_pair(
        self, shapes: Mapping[str, Shape]
    ) -> tuple[list[tuple[Style, Probe]], float | None]:
        """The best pair of inputs and their spread; one input if no second is to be had."""
        tried: list[tuple[Style, Probe]] = []
        best: _Pair | None = None
        for seed, style in enumerate(STYLES):
            try:
                latest = style, self._probe(shapes, style, seed)
            except Refused:
                if not tried and seed + 1 == _REFUSALS_PER_SHAPE:
                    raise
                continue
            if not self.generator.has_choices:
                return [latest], None
            best = self._best(best, [[earlier, latest] for earlier in tried])
            tried.append(latest)
            if best and best.merit.suffices(patient=len(tried) < _PATIENCE):
                break
        if best and not best.merit.steady:
            with suppress(Refused):
                uniform = [(UNIFORM, self._probe(shapes, UNIFORM, seed)) for seed in range(2)]
                best = self._best(best, [uniform])
        return (best.inputs, best.merit.spread) if best else (tried, 0.0)

    def _best(
        self, so_far: _Pair | None, pairs: Sequence[list[tuple[Style, Probe]]]
    ) -> _Pair | None:
        rated = [_Pair(self._merit(*(found for _, found in pair)), pair) for pair in pairs]
        return max(filter(None, [so_far, *rated]), key=lambda pair: pair.merit, default=None)

    def another(self, shapes: Mapping[str, Shape], styles: Sequence[Style]) -> Probe:
        """An input at other shapes, in a style that has done well."""
        probes: list[Probe] = []
        for seed, style in enumerate([*styles, *styles], len(STYLES)):
            try:
                probes.append(found := self._probe(shapes, style, seed))
            except Refused:
                # One refusal may be of the values, such as a length, and not of the shapes.
                if not probes and seed > len(STYLES):
                    raise
                continue
            if found.finite and found.nonzero and (found.steady or self.quantised):
                return found
        return max(probes, key=lambda found: (found.finite, -found.sensitivity))

    def _probe(self, shapes: Mapping[str, Shape], style: Style, seed: int) -> Probe:
        return probe(self.run, self.generator.feed(shapes, style, seed), self.may_be_random)

    def _merit(self, first: Probe, second: Probe) -> _Merit:
        distance = spread(first, second)
        sensitivity = max(first.sensitivity, second.sensitivity)
        floor = 2 * sensitivity if self.quantised else 0
        steady = self.quantised or (first.steady and second.steady)
        return _Merit(
            finite=first.finite and second.finite,
            separates_at_fp32=distance >= SEPARATION * max(TOLERANCES["fp32"], floor),
            steady=steady,
            separates_at_fp16=distance >= SEPARATION * max(TOLERANCES["fp16"], floor),
            nonzero=first.nonzero and second.nonzero,
            steadiness=0.0 if steady else -sensitivity,
            spread=distance,
        )

"""What a reference engine says about a model: the costly part of a verdict, which is cached."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from farm.verdicts.comparison import compare
from farm.verdicts.engines import InvalidInput, Refused, Run
from farm.verdicts.probes import Probe, probe, spread
from farm.verdicts.records import TELLING, TOLERANCES, Reference
from farm.verdicts.traits import detection_outputs, is_quantised, may_be_random
from model_zoo import STYLES, DataSet, Feed, InputGenerator, Model, Shape, Style

_SHAPES = 3
_REFUSALS_PER_SHAPE = 3
# After this many inputs, a telling pair will do even if it is not steady.
_PATIENCE = 8
_OWN_GAP = re.compile(r"implement|support", re.IGNORECASE)


@dataclass(frozen=True)
class Study:
    reference: Reference
    probes: Sequence[Probe]
    spread: float | None = None


def study_stored(run: Run, model: Model, data: Sequence[DataSet]) -> tuple[list[Probe], None]:
    """A probe for each data set and then, for a dynamic model, up to one at another shape."""
    random = may_be_random(model)
    probes = [probe(run, data_set.feed, random) for data_set in data]
    # An engine that contradicts the stored outputs is no guide at other shapes.
    trusted = not any(
        compare(probes[0].outputs[name], stored, TOLERANCES["fp32"]).problem
        for name, stored in data[0].outputs.items()
    )
    for feed in other_shapes(model, data) if trusted else ():
        with suppress(Refused):
            extra = probe(run, feed, random)
            if extra.finite and extra.steady:
                return [*probes, extra], None
    return probes, None


def other_shapes(model: Model, data: Sequence[DataSet]) -> list[Feed]:
    """Feeds that would show a dynamic model at a second shape, if its stored data does not."""
    shapes = {
        tuple(getattr(value, "shape", None) for value in data_set.feed.values())
        for data_set in data
    }
    # Repeating an image repeats its boxes, and exact ties decide which of those are suppressed.
    if len(shapes) > 1 or detection_outputs(model):
        return []
    return InputGenerator(model).resized(data[0].feed)


def study_generated(
    run: Run, model: Model, generator: InputGenerator
) -> tuple[list[Probe], float | None]:
    """Two telling inputs at the first shape that works, then one at each further shape."""
    search = _Search(run, generator, may_be_random(model), is_quantised(model))
    requested = generator.requested_shapes()
    remaining = requested.copy() or generator.proposed_shapes()
    first_refusal = None
    while True:
        try:
            working = remaining.pop(0)
            chosen, distance = search.telling(working)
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
    """A later engine may be lax enough to run invalid inputs, and the compiler would be blamed."""
    return refusal if _OWN_GAP.search(str(refusal)) else InvalidInput(*refusal.args)


@dataclass(frozen=True)
class _Search:
    run: Run
    generator: InputGenerator
    may_be_random: bool
    quantised: bool

    def telling(
        self, shapes: Mapping[str, Shape]
    ) -> tuple[list[tuple[Style, Probe]], float | None]:
        """The best pair of inputs and their spread; one input if no second is to be had."""
        tried: list[tuple[Style, Probe]] = []
        best: tuple[_Merit, list[tuple[Style, Probe]]] | None = None
        for seed, style in enumerate(STYLES):
            try:
                latest = self._probe(shapes, style, seed)
            except Refused:
                if not tried and seed + 1 == _REFUSALS_PER_SHAPE:
                    raise
                continue
            if not self.generator.has_choices:
                return [(style, latest)], None
            for earlier in tried:
                merit = self._merit(earlier[1], latest)
                if best is None or merit > best[0]:
                    best = merit, [earlier, (style, latest)]
            tried.append((style, latest))
            if best and best[0].suffices(patient=len(tried) < _PATIENCE):
                break
        return (best[1], best[0].spread) if best else (tried, 0.0)

    def another(self, shapes: Mapping[str, Shape], styles: Sequence[Style]) -> Probe:
        """An input at other shapes, in a style that has done well."""
        probes = []
        for seed, style in enumerate([*styles, *styles], len(STYLES)):
            probes.append(found := self._probe(shapes, style, seed))
            if found.finite and found.alive and (found.steady or self.quantised):
                return found
        return max(probes, key=lambda found: (found.finite, -found.sensitivity))

    def _probe(self, shapes: Mapping[str, Shape], style: Style, seed: int) -> Probe:
        return probe(self.run, self.generator.feed(shapes, style, seed), self.may_be_random)

    def _merit(self, first: Probe, second: Probe) -> "_Merit":
        distance = spread(first, second)
        sensitivity = max(first.sensitivity, second.sensitivity)
        floor = 2 * sensitivity if self.quantised else 0
        steady = self.quantised or (first.steady and second.steady)
        return _Merit(
            finite=first.finite and second.finite,
            tells_at_fp32=distance >= TELLING * max(TOLERANCES["fp32"], floor),
            steady=steady,
            tells_at_fp16=distance >= TELLING * max(TOLERANCES["fp16"], floor),
            alive=first.alive and second.alive,
            calm=0.0 if steady else -sensitivity,
            spread=distance,
        )


class _Merit(NamedTuple):
    """How good a pair of inputs is, the most important thing first."""

    finite: bool
    tells_at_fp32: bool
    steady: bool
    tells_at_fp16: bool
    alive: bool
    calm: float
    spread: float

    def suffices(self, patient: bool) -> bool:
        return self.finite and self.tells_at_fp16 and (not patient or (self.steady and self.alive))

"""The noise floor: how far the reference's own outputs move when it rounds as the job may.

The reference runs each input several times, rounding every value somewhat more coarsely than the
job's precision does, and differently each time. Each such run is a sample. The coarser rounding
makes a few samples enough to show rare events, such as a value that crosses a rounding boundary.

Samples are most of a job's work on the cores. More of them show more noise, so a program that
passes with a quick floor of two samples needs no more.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np

from farm.verdicts import detections
from farm.verdicts.caching import cached
from farm.verdicts.comparison import (
    compare,
    holds_whole_numbers,
    is_exact,
    rms,
    tensors_by_name,
    widened,
)
from farm.verdicts.detection_rows import Layout, Tensors
from farm.verdicts.detections import DetectionNoise
from farm.verdicts.engines import Refused, Run, intermediates, open_candidates, open_rounding_engine
from farm.verdicts.graph_analysis import detection_outputs, is_quantised
from farm.verdicts.precisions import PRECISIONS
from farm.verdicts.records import TOLERANCES, Case, Expectation, Outputs
from farm.verdicts.rounding import multipliers
from farm.verdicts.smoothing import Movement
from farm.verdicts.tails import BoundTail, Tail
from model_zoo import Array, Feed, Model, Value

# In a quantised model, one value that changes its level sets off many more.
_LEAST_BITS_LOST_IF_QUANTISED = 10

# The noise of a quantised output is at least this share of a level. So two values in five may
# change their level, but not every second one, as they do in an engine that truncates.
_LEVEL_SHARE = 0.55

# Small and discrete outputs have little to average over, so they get more samples.
_SAMPLES, _MORE_SAMPLES, _FEWEST_SAMPLES = 8, 16, 3
_SMALL_OUTPUT = 256
SECONDS_FOR_A_CASE = 30.0

_MOST_CANDIDATE_VALUES = 1 << 17

_QUICK_SAMPLES = 2
# Under this share of the nominal tolerance, the full floor would not raise the tolerance either.
_QUIET = 0.4


@dataclass(frozen=True)
class Noise:
    """The noise floor of one case. Tensors are named as `tensors_by_name` names them."""

    floats: Mapping[str, Array] = field(default_factory=dict)
    """For each element, the most that it moved."""

    integers: Mapping[str, list[Array]] = field(default_factory=dict)
    """For each element, its lowest and its highest value.

    Floats are here too if they are whole numbers in every sample, and rounding changes some.
    """

    shapes: Mapping[str, Array] = field(default_factory=dict)
    """For each axis of a tensor whose shape depends on rounding, the most that it changed."""

    detections: DetectionNoise | None = None

    jumps: Mapping[str, Array] = field(default_factory=dict)
    """For each element of a quantised output, how far a change of one level moves it."""

    tail_inputs: Mapping[str, Array] = field(default_factory=dict)
    """The values that the float tails of a quantised model read in the reference."""

    is_partial: bool = False
    """Whether it comes from so few samples that it can pass a program, but not fail one."""


def noise_floor(expectation: Expectation, precision: str) -> list[Noise]:
    """One for each case. It is empty where no outside reference runs the rounding model."""
    return _cached_floor(expectation, precision, quick=False)


def quick_floor(expectation: Expectation, precision: str) -> list[Noise]:
    """As `noise_floor`, but partial for a case whose outputs are large, smooth and quiet."""
    is_quick = not all(_needs_more_samples(expectation.model, case) for case in expectation.cases)
    return _cached_floor(expectation, precision, quick=is_quick)


def _cached_floor(expectation: Expectation, precision: str, quick: bool) -> list[Noise]:
    cases, model = expectation.cases, expectation.model
    if (reference := expectation.noise_reference) is None:
        return [Noise()] * len(cases)

    def compute() -> list[dict[str, Any]]:
        try:
            run = open_rounding_engine(reference, model, expectation.threads)
        except Refused:
            return [vars(Noise())] * len(cases)
        noises: Iterator[Noise] = (
            _floor_of(case, expectation, run, precision, quick) for case in cases
        )
        if is_quantised(model):
            noises = map(partial(_with_level_noise, expectation), cases, noises)
        return [vars(n) | {"detections": n.detections and vars(n.detections)} for n in noises]

    inputs = [precision, quick, [[case.feed, case.expected, case.computed] for case in cases]]
    return [
        Noise(**row | {"detections": row["detections"] and DetectionNoise(**row["detections"])})
        for row in cached(model, expectation.settings, "noise floor", inputs, compute)
    ]


def _floor_of(case: Case, expectation: Expectation, run: Run, precision: str, quick: bool) -> Noise:
    model = expectation.model
    quantised, more = is_quantised(model), _needs_more_samples(model, case)
    bits = max(PRECISIONS[precision].bits_lost, _LEAST_BITS_LOST_IF_QUANTISED * quantised)
    settings = partial(multipliers, bits, underflow=precision == "fp16")
    samples = _samples(run, case, settings, _MORE_SAMPLES if more else _SAMPLES)
    measure = partial(_measure, case, expectation, precision)
    if not quick or more:
        return measure(samples)
    first = list(islice(samples, _QUICK_SAMPLES))
    if _is_quiet(noise := measure(iter(first)), case, precision):
        return replace(noise, is_partial=True)
    return measure(chain(first, samples))


def _with_level_noise(expectation: Expectation, case: Case, noise: Noise) -> Noise:
    """The samples may all have left a quantised value on a level that an engine moves it from."""
    model, floats = expectation.model, dict(noise.floats)
    tails = [tail for name in floats if (tail := Tail.of(model, name))]
    if not (names := sorted({name for tail in tails for name in tail.inputs})):
        return noise
    try:
        values = tensors_by_name(intermediates(model, case.feed, names, expectation.threads))
        bound = [each for tail in tails if (each := BoundTail.of(tail, values))]
        jumps = {each.tail.output: np.atleast_1d(each.jumps()).astype("f4") for each in bound}
    except Refused:
        return noise
    for tail in (each.tail for each in bound):
        # ONNX Runtime's integer Softmax gives every probability near 1 one level too few.
        share = 1 if any(source.holds_probabilities for source in tail.sources) else _LEVEL_SHARE
        floats[tail.output] = np.maximum(floats[tail.output], share * jumps[tail.output])
    return replace(noise, floats=floats, jumps=jumps, tail_inputs=values)


def _needs_more_samples(model: Model, case: Case) -> bool:
    tensors = tensors_by_name(case.expected).values()
    is_discrete = is_quantised(model) or bool(detection_outputs(model))
    return is_discrete or any(
        is_exact(each) or each.size < _SMALL_OUTPUT or holds_whole_numbers(each) for each in tensors
    )


def _is_quiet(noise: Noise, case: Case, precision: str) -> bool:
    expected, share = tensors_by_name(case.expected), _QUIET * TOLERANCES[precision]
    return not noise.shapes and all(
        rms(moved) <= share * rms(np.nan_to_num(widened(expected[name]), posinf=0, neginf=0))
        for name, moved in noise.floats.items()
    )


def _samples(
    run: Run, case: Case, settings: Callable[[np.random.Generator], Feed], count: int
) -> Iterator[Outputs]:
    rng, deadline = np.random.default_rng(0), time.monotonic() + SECONDS_FOR_A_CASE
    for number in range(count):
        if number >= _FEWEST_SAMPLES and time.monotonic() > deadline:
            return
        # Equal values are rounded alike, and an engine may or may not keep them equal.
        feed: Feed = {n: _jittered(v, rng) for n, v in case.feed.items() if number % 2}
        with suppress(Refused):
            yield run(case.feed | feed | settings(rng))


def _jittered(value: Value, rng: np.random.Generator) -> Value:
    """Moved by the last bit. A small tensor may be a setting, and a whole number is exact."""
    if not isinstance(value, np.ndarray) or value.dtype != np.float32 or value.size < _SMALL_OUTPUT:
        return value
    moved = np.nextafter(value, rng.choice(np.array([-np.inf, np.inf], np.float32), value.shape))
    return np.where(value == np.rint(value), value, moved)


def _candidates(case: Case, expectation: Expectation, detected: Tensors) -> Tensors | None:
    """What a detector selects from, if its graph shows that. It is the same at each precision."""
    model, names = expectation.model, detections.candidate_outputs(detected)

    def compute() -> Outputs | None:
        try:
            found = tensors_by_name(open_candidates(model, names, expectation.threads)(case.feed))
        except Refused:
            return None
        return found if sum(t.size for t in found.values()) <= _MOST_CANDIDATE_VALUES else None

    return cached(model, expectation.settings, "candidates", case.feed, compute) if names else None


def _measure(
    case: Case, expectation: Expectation, precision: str, samples: Iterator[Outputs]
) -> Noise:
    own = tensors_by_name(case.computed or case.expected)
    due = {name: tensor for name, tensor in own.items() if tensor.dtype.kind not in "OSU"}
    movements: dict[str, Movement] = {}
    integers: dict[str, list[Array]] = {}
    shapes: dict[str, Array] = {}
    listed = {name: due[name] for name in detection_outputs(expectation.model) if name in due}
    # Rows change places, so single elements of these are no guide. Masks are also very large.
    in_rows = layout.names if (layout := Layout.of(listed)) else ()
    detected = []
    quantised = is_quantised(expectation.model)
    whole = {name for name, tensor in due.items() if not quantised and holds_whole_numbers(tensor)}

    def add(name: str, tensor: Array) -> None:
        expected = due[name]
        if tensor.shape != expected.shape:
            change = np.abs(np.subtract(tensor.shape, expected.shape))
            shapes[name] = np.maximum(shapes.get(name, 0), change)
            return
        if not holds_whole_numbers(tensor):
            whole.discard(name)
        if is_exact(expected) or name in whole:
            low, high = integers.get(name, (expected, expected))
            integers[name] = [np.minimum(low, tensor), np.maximum(high, tensor)]
        if not is_exact(expected):
            if name not in movements:
                movements[name] = Movement(np.atleast_1d(widened(expected)))
            movements[name].add(widened(tensor))

    for sample in samples:
        tensors = tensors_by_name(sample)
        for name in tensors.keys() & due.keys() - set(in_rows):
            if tensors[name].ndim == due[name].ndim:
                add(name, tensors[name])
        detected.append({name: tensors[name] for name in listed})
    # Stored outputs come from a third implementation, whose error the engine is not to answer for.
    for name, stored in tensors_by_name(case.expected if case.computed else {}).items():
        if name in movements and not compare(stored, due[name], TOLERANCES["fp32"]).problem:
            movements[name].allow(widened(stored))
    for name in movements.keys() & integers.keys():
        low, high = integers[name]
        if name not in whole or np.array_equal(low, high):
            del integers[name]
    floats = {
        name: movement.noise(quantised=quantised).astype("f8" if due[name].itemsize > 4 else "f4")
        for name, movement in movements.items()
    }
    if not listed or not detected:
        return Noise(floats, integers, shapes)
    candidates = _candidates(case, expectation, listed)
    floor, coarse = PRECISIONS[precision].relative, precision == "fp32" and not quantised
    as_sets = detections.measure(listed, detected, floor, candidates, coarse=coarse)
    return Noise(floats, integers, shapes, as_sets)

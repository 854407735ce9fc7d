"""Calls a compiled program as a user would, and keeps what it returns for the verdict.

Later calls take other paths than the first one does: a captured graph is replayed, a buffer is used
again, or a cached result is returned. So their outputs are judged too.
"""

import copy
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from farm.engines import Compiled
from farm.verdicts import Call, Case, compare

_FEWEST_SAMPLES = 3
_MOST_SAMPLES = 50
_SAMPLING_S = 1.0


@dataclass
class Calls:
    first: list[list[Any]] = field(default_factory=list)
    """The outputs of the first call for each case."""

    samples_ms: list[float] = field(default_factory=list)
    _farthest: dict[tuple[int, str, str], tuple[float, Call]] = field(default_factory=dict)

    @property
    def later(self) -> list[Call]:
        """For each case and kind of call, those that differed most from the first, if any did."""
        return list({id(call): call for _, call in self._farthest.values()}.values())

    def keep_first(self, outputs: list[Any]) -> None:
        self.first.append(copy.deepcopy(outputs))

    def note(self, case: int, kind: str, outputs: list[Any]) -> None:
        if _identical(outputs, self.first[case]):
            return
        difference = compare(outputs, self.first[case], 0)
        if not difference.problem:
            return
        # In an engine that is not deterministic, noise in boxes would outweigh a fault in scores.
        distances = {
            "absolute": difference.max_error or math.inf,
            "by slice": max(map(_slice_distance, outputs, self.first[case]), default=0),
        }
        call = Call(case, copy.deepcopy(outputs), kind)
        for measure, distance in distances.items():
            if distance > self._farthest.get((case, kind, measure), (0, None))[0]:
                self._farthest[case, kind, measure] = distance, call


def make_calls(
    compiled: Compiled, cases: Sequence[Case], *, timed: bool, slow_s: float = math.inf
) -> Calls:
    """Run each case, repeat the first, then run the others again.

    A case of the first one's shape is written over the first one's inputs. If a call takes longer
    than `slow_s`, the job must not time out for the sake of more: only one more is made.
    """
    calls, seconds = Calls(), []
    for case in cases:
        feed = copy.deepcopy(case.feed)  # An engine may write over its inputs, and its outputs.
        start = perf_counter()
        outputs = compiled.run(feed)
        seconds.append(perf_counter() - start)
        calls.keep_first(outputs)

    placed = compiled.place(cases[0].feed)

    def repeat(case: int, feed: dict[str, Any], kind: str) -> float:
        outputs, milliseconds = compiled.run_timed(feed)
        calls.note(case, kind, compiled.to_host(outputs))
        compiled.restore(feed, cases[case].feed)
        return float(f"{milliseconds:.5g}")

    if seconds[0] > slow_s:
        milliseconds = repeat(0, placed, "a repeated call")
        calls.samples_ms += [milliseconds] * timed
        return calls
    for _ in range(
        compiled.warm_up_calls if timed else max(compiled.warm_up_calls + 1, _FEWEST_SAMPLES)
    ):
        repeat(0, placed, "a repeated call")
    while timed and _needs_more(calls.samples_ms):
        calls.samples_ms.append(repeat(0, placed, "a timed call"))

    same_shape = [n for n, case in enumerate(cases) if n and case.shapes == cases[0].shapes]
    for number in same_shape[:1]:
        compiled.overwrite(placed, cases[number].feed)
        repeat(number, placed, "a call with new values in the same input buffers")
    for number, case in enumerate(cases):
        if case.shapes != cases[0].shapes:
            repeat(number, compiled.place(case.feed), "a repeated call")
    return calls


def _needs_more(samples_ms: Sequence[float]) -> bool:
    if len(samples_ms) < _FEWEST_SAMPLES:
        return True
    affordable = _SAMPLING_S * 1e3 / max(statistics.median(samples_ms), 1e-3)
    return len(samples_ms) + 1 <= min(affordable, _MOST_SAMPLES)


def _slice_distance(output: Any, first: Any) -> float:
    """The largest difference in any index of any axis, as a share of that slice's largest value."""
    output, first = (np.atleast_1d(a) if hasattr(a, "shape") else None for a in (output, first))
    if output is None or first is None or output.shape != first.shape:
        return 0
    if not output.dtype.kind == first.dtype.kind == "f":
        return 0
    finite = np.isfinite(first)
    scale = np.where(finite, first, 0).astype(np.float64)
    error = np.nan_to_num(np.abs(np.where(finite, output, 0) - scale), nan=np.finfo(float).max)

    def worst(axis: int) -> float:
        others = tuple(each for each in range(first.ndim) if each != axis)
        errors, scales = (np.abs(each).max(others, initial=0) for each in (error, scale))
        return float(np.max(errors / np.maximum(scales, errors).clip(min=1e-300), initial=0))

    return max(map(worst, range(first.ndim)))


def _identical(outputs: Sequence[Any], first: Sequence[Any]) -> bool:
    """A quick test for the usual case, so that little runs between two timed calls."""
    return len(outputs) == len(first) and all(
        isinstance(a, np.ndarray)
        and isinstance(b, np.ndarray)
        and a.dtype == b.dtype
        and np.array_equal(a, b)
        for a, b in zip(outputs, first, strict=True)
    )

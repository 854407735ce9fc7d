"""Chooses the rule for each output of one call, and applies it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from farm.verdicts import detections
from farm.verdicts.comparison import Difference, compare, is_exact, rms, tensors_by_name, widened
from farm.verdicts.engines import Refused, intermediates
from farm.verdicts.graph_analysis import (
    detection_outputs,
    has_bfloat16,
    is_quantised,
    is_softmax,
    ranking_behind,
)
from farm.verdicts.levels import LevelCheck
from farm.verdicts.noise import Noise
from farm.verdicts.precisions import PRECISIONS
from farm.verdicts.probabilities import check_sums
from farm.verdicts.records import TOLERANCES, Case, Expectation, Rule
from farm.verdicts.slices import SLICE_LIMIT, check_floats, check_integers, slice_peaks
from farm.verdicts.tails import BoundTail, Tail
from farm.verdicts.ties import are_near_ties
from model_zoo import Array

# Without a noise floor, a slice may be off by this many tolerances of its largest value.
_UNMEASURED_FACTOR = 3
_BFLOAT16_TOLERANCE = 5e-2


@dataclass(frozen=True)
class Finding:
    difference: Difference
    rule: Rule = Rule.TOLERANCE
    inconclusive: bool = False
    """The output passed only because nothing could be asked of its values."""


Findings = dict[str, Finding]


@dataclass(frozen=True)
class Checker:
    """Checks calls of one case."""

    expectation: Expectation
    case: Case
    noise: Noise
    precision: str
    users_tolerance: float | None

    def check(self, outputs: Sequence[object]) -> Findings:
        names = self.expectation.model.output_names
        if len(outputs) != len(names):
            problem = f"is one of {len(names)}, but the program returned {len(outputs)}"
            return {name: Finding(Difference(problem=problem)) for name in names}
        actual = dict(zip(names, outputs, strict=True))
        as_sets = self._as_sets(actual)
        return {name: as_sets.get(name) or self._output(name, actual[name]) for name in names}

    @cached_property
    def tolerance(self) -> float:
        """The most relative RMS error that a whole output may have."""
        nominal = self.users_tolerance or TOLERANCES[self.precision]
        if self.users_tolerance and not self._quantised:
            return nominal
        if not self.noise.floats and not self.noise.detections:
            narrow = has_bfloat16(self.expectation.model) and not self.users_tolerance
            sensitivity = self.expectation.sensitivity * self._quantised
            return max(nominal, 2 * sensitivity, _BFLOAT16_TOLERANCE * narrow)
        limits = [
            SLICE_LIMIT * rms(noise) / scale
            for name, noise in self.noise.floats.items()
            if name in self._expected and name not in self._detection_outputs
            if name not in self.expectation.random_outputs and name not in self.noise.integers
            if (scale := rms(self._magnitudes(name)))
        ]
        return max([nominal, *limits])

    @property
    def loosest_limit(self) -> float:
        """The tolerance or, if that is more, the share of detections that may come and go."""
        found = self.noise.detections
        changing = found.most_changed / max(found.detections, 1) if found else 0
        return max(self.tolerance, changing)

    @cached_property
    def _quantised(self) -> bool:
        return is_quantised(self.expectation.model)

    @cached_property
    def _detection_outputs(self) -> list[str]:
        return detection_outputs(self.expectation.model)

    @cached_property
    def _expected(self) -> dict[str, Array]:
        return tensors_by_name(self.case.expected)

    def _magnitudes(self, name: str) -> Array:
        return np.nan_to_num(np.abs(widened(self._expected[name])), posinf=0)

    def _output(self, name: str, actual: object) -> Finding:
        expected = self.case.expected[name]
        if name in self.expectation.random_outputs:
            return Finding(_compare_random(actual, expected), Rule.RANDOM)
        whole = compare(actual, expected, self.tolerance)
        if whole.problem and not whole.rel_error:  # The type, shape, NaNs or strings differ.
            if self._shape_is_unstable(name, actual):
                return Finding(Difference(), Rule.ROUNDING, inconclusive=True)
            return Finding(whole)
        if not whole.rel_error:
            return Finding(whole)
        tensors = tensors_by_name({name: actual})
        findings = [self._tensor(part, tensor) for part, tensor in tensors.items()]
        worst = max(findings, key=lambda finding: finding.difference.severity)
        if worst.rule is Rule.NEAR_TIES:
            return worst
        difference = replace(worst.difference, rel_error=whole.rel_error, max_error=whole.max_error)
        return replace(worst, difference=difference)

    def _tensor(self, name: str, actual: Array) -> Finding:
        expected = self._expected[name]
        if not expected.size or expected.dtype.kind in "OSU":
            return Finding(compare(actual, expected, 0))
        if is_exact(expected):
            return self._integers(name, actual, expected)
        if name in self.noise.integers and not self.users_tolerance:
            return self._whole_numbers(name, actual, expected)
        measured = self.noise.floats.get(name)
        if measured is not None and measured.shape != np.atleast_1d(expected).shape:
            measured = None
        jumps = None if measured is None else self.noise.jumps.get(name)
        # A level that changes, or an approximation in fp32, may well affect one slice alone.
        adapt = self.precision != "fp32" and not self._quantised
        adapt = adapt and measured is not None and not self.users_tolerance
        allowance = self._allowance(name, measured)
        difference = check_floats(actual, expected, allowance, jumps, adapt=adapt)
        # Without a measured noise floor, or on the user's word, the whole tensor has a fixed limit.
        if not difference.problem and (measured is None or self.users_tolerance):
            problem = compare(actual, expected, self.tolerance).problem
            difference = replace(difference, problem=problem)
        elif not difference.problem:
            difference = replace(self._invariants(name, actual), limit_used=difference.limit_used)
        raised = self.tolerance > (self.users_tolerance or TOLERANCES[self.precision])
        return Finding(difference, Rule.QUANTISED if raised and self._quantised else Rule.TOLERANCE)

    def _invariants(self, name: str, actual: Array) -> Difference:
        expected, precision = self._expected[name], PRECISIONS[self.precision]
        if (
            self._is_fp32_softmax(name)
            and (sums := check_sums(actual, expected, precision)).problem
        ):
            return sums
        levels = self._level_checks.get(name)
        return levels.check(actual, precision) if levels else Difference()

    @cached_property
    def _level_checks(self) -> dict[str, LevelCheck]:
        model, values = self.expectation.model, self.noise.tail_inputs
        computed = self.case.computed or self.case.expected
        return {
            name: LevelCheck(bound, widened(np.asarray(computed[name])))
            for name in self.noise.jumps
            if (bound := BoundTail.of(Tail.of(model, name), values))
        }

    def _allowance(self, name: str, measured: Array | None) -> Array:
        """How far each element may move, in the units of `check_floats`."""
        magnitudes = self._magnitudes(name)
        scale, peak = rms(magnitudes), float(magnitudes.max())
        if measured is None:
            own_scale = np.maximum(slice_peaks(magnitudes), self.tolerance * peak)
            return _UNMEASURED_FACTOR * self.tolerance * own_scale
        absolute = min(PRECISIONS[self.precision].absolute, TOLERANCES[self.precision] * peak)
        # An engine may take the exponentials of quantised logits from a table.
        if self._is_fp32_softmax(name) and not self._quantised:
            absolute = PRECISIONS[self.precision].underflow
        allowance = np.maximum(
            measured, PRECISIONS[self.precision].relative * magnitudes + absolute
        )
        if not self.users_tolerance or not scale:
            return allowance
        # The user accepts this much error overall. It is shared out as the measured noise is.
        stretch = max(1, self.users_tolerance * scale / rms(allowance))
        return np.maximum(allowance * stretch, self.users_tolerance * magnitudes / SLICE_LIMIT)

    def _is_fp32_softmax(self, name: str) -> bool:
        wide = self._expected[name].dtype == np.float32
        return wide and is_softmax(self.expectation.model, name)

    def _whole_numbers(self, name: str, actual: Array, expected: Array) -> Finding:
        """As floats, all elements would borrow the noise of the few that jump to another value."""
        nearest, precision = np.rint(actual), PRECISIONS[self.precision]
        if np.allclose(actual, nearest, precision.relative, precision.absolute):
            return self._integers(name, nearest, expected)
        return Finding(check_integers(actual, expected, expected, expected))

    def _integers(self, name: str, actual: Array, expected: Array) -> Finding:
        low, high = self.noise.integers.get(name, (expected, expected))
        if low.shape != expected.shape:
            low = high = expected
        near_ties = self._near_ties(name, actual, (low <= actual) & (actual <= high) & (low < high))
        if near_ties:
            return Finding(Difference(), Rule.NEAR_TIES)
        if near_ties is not None and not self._quantised:
            low = high = expected
        difference = check_integers(actual, expected, low, high)
        exact = difference.problem or np.array_equal(actual, expected)
        return Finding(difference, Rule.TOLERANCE if exact else Rule.ROUNDING)

    def _near_ties(self, name: str, actual: Array, seen: Array) -> bool | None:
        """None unless the output holds indices whose operand the reference can show."""
        model = self.expectation.model
        if (ranking := ranking_behind(model, name)) is None:
            return None
        # Where nothing was rounded before the ranking, ONNX says which index wins.
        if self.precision == "fp32" and ranking.operand in self.case.feed:
            return False
        if (operand := self._operands.get(ranking.operand)) is None:
            return None
        expected = self._expected[name]
        return are_near_ties(actual, expected, operand, ranking.axis, self.tolerance, seen)

    @cached_property
    def _operands(self) -> Mapping[str, Array]:
        model = self.expectation.model
        names = {r.operand for name in model.output_names if (r := ranking_behind(model, name))}
        try:
            return tensors_by_name(
                intermediates(model, self.case.feed, sorted(names), self.expectation.threads)
            )
        except Refused:
            return {}

    def _shape_is_unstable(self, name: str, actual: object) -> bool:
        """Whether rounding changes this output's shape by about as much, as with a duration."""
        change = self.noise.shapes.get(name)
        if change is None or name in self._detection_outputs or not isinstance(actual, np.ndarray):
            return False
        expected = self._expected[name]
        if actual.shape == expected.shape or _compare_random(actual, expected).problem:
            return False
        return bool((np.abs(np.subtract(actual.shape, expected.shape)) <= 2 * change).all())

    def _as_sets(self, actual: Mapping[str, object]) -> Findings:
        """Findings for the outputs that list detections, unless they equal the reference's.

        Rows that change places make the noise of single elements large, so it is no guide here.
        """
        ours = {n: t for n in self._detection_outputs if isinstance(t := actual[n], np.ndarray)}
        if not ours.keys() <= self._expected.keys() - self.expectation.random_outputs:
            return {}
        theirs = {name: self._expected[name] for name in ours}
        differences = [compare(ours[name], theirs[name], 0) for name in ours]
        if any(d.non_finite for d in differences) or not any(d.problem for d in differences):
            return {}
        noise = self.noise.detections
        tolerance = self.users_tolerance or (0 if noise else self.tolerance)
        noise = noise or detections.measure(theirs, [], PRECISIONS[self.precision].relative)
        # An engine may leave most quantised values on their levels, and move a few by much.
        adapt = not self._quantised and not tolerance
        compared = detections.compare(ours, theirs, noise, tolerance, adapt=adapt) if noise else {}
        return {name: Finding(found, Rule.DETECTIONS) for name, found in compared.items()}


def _compare_random(actual: object, expected: object) -> Difference:
    """All that can be asked of a random output, whose very size may be random."""
    if not isinstance(expected, np.ndarray):
        return compare(actual, actual if isinstance(actual, type(expected)) else expected, 0)
    tensor = np.asarray(actual)
    if (tensor.ndim, tensor.dtype) != (expected.ndim, expected.dtype):
        return compare(actual, expected, 0)
    if tensor.dtype.kind == "f" and np.isfinite(expected).all():
        return replace(compare(tensor, np.nan_to_num(tensor), 0), rel_error=None, max_error=None)
    return Difference()

"""Checks that the output of a quantised model stands for whole levels.

Rounding may move a quantised value to another level, but not between two levels. So this check
finds faults that are far smaller than the noise. Distances are in steps from one level to the next.
"""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from farm.verdicts.comparison import Difference, widened
from farm.verdicts.inversion import SPAN, Blocks
from farm.verdicts.precisions import PRECISIONS, Precision
from farm.verdicts.probabilities import class_axis
from farm.verdicts.rounding import multipliers
from farm.verdicts.tails import BoundTail, Source
from model_zoo import Array

_FP32 = PRECISIONS["fp32"]

# A value that was never quantised lies this near a level one time in five.
_NEAR, _NEAR_BY_CHANCE = 0.1, 0.2
_SIGMAS_ABOVE_CHANCE = 5.5

# A value shows fp32 arithmetic if it uses a small share of fp32's slack, and the job's precision
# would allow it many times that slack. All but one value and a few more must show it.
_EXACT_SHARE_OF_SLACK, _TELLING_RATIO = 1 / 8, 50
_FEWEST_EXACT, _INEXACT_SHARE = 5, 0.01

# A tail's own rounding error may be this many times the most that these samples show.
_SAMPLES, _MARGIN = 8, 3


def _have_few_bits(values: Array) -> bool:
    """Whether half of the distinct values end in six zero bits, as those from a narrow type do."""
    last_bits = np.unique(values).astype(np.float32).view(np.uint32) & 0x3F
    return bool(np.mean(last_bits == 0) >= 0.5)


@dataclass(frozen=True)
class _Positions:
    """Where the values of one source must lie to give an engine's output. All arrays are flat."""

    source: Source
    steps: Array
    """From the reference's level."""

    slack: Array
    """How far from its level the rounding in the tail may make a value seem."""

    element: Array
    """The index of an output that the value affects."""

    @cached_property
    def distance(self) -> Array:
        """From the nearest level."""
        return np.asarray(np.nan_to_num(np.abs(self.steps - np.rint(self.steps)), nan=0.5))

    @property
    def between(self) -> Array:
        return np.asarray(self.distance > self.slack)


@dataclass(frozen=True)
class LevelCheck:
    """Checks one output of one case."""

    bound: BoundTail
    expected: Array
    """What the reference computed from the values in `bound`."""

    def check(self, actual: Array, precision: Precision) -> Difference:
        ours = widened(actual)
        with np.errstate(all="ignore"):
            if (np.abs(ours - self.expected) <= _FP32.arithmetic * np.abs(self.expected)).all():
                return Difference()
            found = self._positions(ours, _FP32)
            # An engine that computes the tail in fp32 during an fp16 job is held to fp32.
            if precision is not _FP32 and any(each.between.any() for each in found):
                pairs = zip(found, self._positions(ours, precision), strict=True)
                found = [wide if self._is_exact(wide, narrow) else narrow for wide, narrow in pairs]
        for positions in found:
            if positions.between.any() and not self._may_be_unquantised(positions):
                return self._describe(positions, ours)
        return Difference()

    def _is_exact(self, wide: _Positions, narrow: _Positions) -> bool:
        """Whether the engine's values show fp32 arithmetic, where a narrower type was allowed."""
        # A tail may hide a narrow type's error, as a Sigmoid's far end does. A plain value cannot.
        shows_error = self.bound.tail.is_plain | (narrow.slack > _TELLING_RATIO * wide.slack)
        telling = self._distinct(wide, shows_error)
        if telling.size < _FEWEST_EXACT:
            return False
        # No narrow type moves all values by the very same amount, so that shows fp32 too.
        offsets = (wide.steps - np.rint(wide.steps))[telling]
        scatter = np.abs(offsets - np.median(offsets))
        is_exact = scatter < _EXACT_SHARE_OF_SLACK * wide.slack[telling]
        return bool(is_exact.sum() >= max(_FEWEST_EXACT, (1 - _INEXACT_SHARE) * telling.size - 1))

    def _may_be_unquantised(self, positions: _Positions) -> bool:
        """An engine that removes the last QuantizeLinear with its inverse is only more exact."""
        if not positions.source.removable:
            return False
        near = positions.distance[self._distinct(positions, positions.slack < 0.5)] < _NEAR
        sigma = math.sqrt(near.size * _NEAR_BY_CHANCE * (1 - _NEAR_BY_CHANCE))
        by_chance = near.size * _NEAR_BY_CHANCE + _SIGMAS_ABOVE_CHANCE * sigma
        return bool(near.sum() <= max(by_chance, near.size / 2))

    def _distinct(self, positions: _Positions, among: Array) -> Array:
        """Equal outputs, such as a Relu's zeros, are rounded alike, so one stands for them all."""
        indices = np.flatnonzero(among)
        outputs = self.expected.ravel()[positions.element[indices]]
        return np.asarray(indices[np.unique(outputs, return_index=True)[1]])

    def _describe(self, positions: _Positions, actual: Array) -> Difference:
        worst = (positions.distance * positions.between).argmax()
        element = np.unravel_index(positions.element[worst], actual.shape)
        count = f"{np.count_nonzero(positions.between)} of {positions.between.size} values"
        return Difference(
            problem=f"lies between its quantisation levels in {count}",
            where=f"element {list(map(int, element))}, which is {actual[element]:.7g}, and "
            f"{positions.distance[worst]:.2g} of a step from a level; the reference has "
            f"{self.expected[element]:.7g}",
        )

    def _positions(self, actual: Array, precision: Precision) -> list[_Positions]:
        """One for each source whose levels the output reveals."""
        tail = self.bound.tail
        if tail.is_plain:
            return [self._of_values(actual, precision)]
        if tail.is_softmax and (axis := class_axis(self.expected)) is not None:
            return [self._of_logits(actual, precision, axis)]
        return [self._by_inversion(actual, precision, blocks) for blocks in self._blocks]

    def _of_values(self, actual: Array, precision: Precision) -> _Positions:
        [source] = self.bound.tail.sources
        steps = (actual - self.expected).ravel() / self.bound.step(source)
        values, elements = actual.ravel(), np.arange(steps.size)
        slack = self._dequantising_error(source, values, precision)
        if precision is _FP32 or _have_few_bits(values):
            return _Positions(source, steps, slack, elements)
        # The engine computed in fp32, so at most it rounded its constants: a gain and an offset.
        middle = np.argsort(values)[values.size // 2]
        offset = np.clip(steps[middle] - np.rint(steps[middle]), -slack[middle], slack[middle])
        gain = 2 * precision.arithmetic * np.abs(values - values[middle]) / self.bound.step(source)
        slack = gain + 2 * self._dequantising_error(source, values, _FP32)
        return _Positions(source, steps - offset, slack, elements)

    def _of_logits(self, actual: Array, precision: Precision, axis: int) -> _Positions:
        """Probabilities give the logits up to a constant, so the top class is the origin."""
        [source] = self.bound.tail.sources
        step, ratios = self.bound.step(source), np.log(actual / self.expected)
        change = ratios - np.take_along_axis(
            ratios, self.expected.argmax(axis, keepdims=True), axis
        )
        largest_logit = SPAN * step + self.bound.largest_constant
        slack = precision.underflow / np.minimum(np.abs(actual), self.expected)
        slack += 2 * precision.relative + 3 * precision.arithmetic * largest_logit
        slack[self.expected == self.expected.max(axis, keepdims=True)] = np.inf
        return _Positions(
            source, change.ravel() / step, slack.ravel() / step, np.arange(slack.size)
        )

    def _by_inversion(self, actual: Array, precision: Precision, blocks: Blocks) -> _Positions:
        source = blocks.source
        steps, slack = blocks.solve(actual, partial(self._rounding_error, blocks, precision))
        values = self.bound.values[source.name].ravel()[blocks.members]
        slack += self._dequantising_error(source, values, precision)
        return _Positions(source, steps.ravel(), slack.ravel(), blocks.most_affected.ravel())

    def _dequantising_error(self, source: Source, values: Array, precision: Precision) -> Array:
        """In steps. An engine may round the scale, q * scale and zero_point * scale each apart.

        It may also hold q as signed or as unsigned, which moves the zero point by 128.
        """
        step, zero_point = self.bound.step(source), self.bound.values[source.zero_point]
        unsigned = int(zero_point.item()) - np.iinfo(zero_point.dtype).min
        magnitudes = 3 * np.abs(values) / step + 2 * max(unsigned, SPAN // 2 - unsigned)
        return np.asarray(precision.arithmetic * magnitudes + SPAN * precision.underflow / step)

    def _rounding_error(self, blocks: Blocks, precision: Precision, moves: Array) -> Array:
        run, rng = partial(self.bound.run, blocks.as_source(moves)), np.random.default_rng(0)
        exact, largest = run(), np.zeros(self.expected.shape)
        for _ in range(_SAMPLES):
            sample = run(multipliers(precision.bits_lost, rng, underflow=False))
            largest = np.maximum(largest, np.abs(sample - exact))
        floor = precision.arithmetic * np.abs(exact) + precision.absolute
        return np.asarray(_MARGIN * largest + floor)

    @cached_property
    def _blocks(self) -> list[Blocks]:
        sources = self.bound.tail.sources if self.bound.tail.is_monotonic else ()
        return [blocks for source in sources if (blocks := Blocks.of(self.bound, source))]

"""Decides whether a step is a real change, or an excursion from which the series will return.

Noise looks the same with time reversed: every spike, and every stay at a machine's slower speed,
ends in a fall that mirrors its rise. So the falls that resemble a rise, in size and in how long
the levels on either side lasted, estimate how many such rises noise alone produces in a run.
"""

import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import numpy as np

from reports.detection.panel import (
    FEWEST_TO_POOL,
    LARGE,
    RUNS_TO_BE_SURE,
    Context,
    Floats,
    Integers,
    Mask,
    Panel,
)
from reports.detection.segmentation import Segmentation

_LARGE_WITHOUT_CAUSE = {
    Context.NOTHING: math.log(6),
    Context.SAME_CODE: math.log(3),
    Context.SAME_COMMIT: LARGE,
}
"""Where nothing is known to have changed, a timing step below this size has to last first."""

_TOLERATED = 0.05
"""The expected number of false alarms, in a run, from steps of one size and age."""

_TOLERATED_DOUBLINGS = 0.75
"""The same for steps that come with new code or a new environment, and may be a doubling."""

_FALSE_SHARE_IF_LARGE = 0.1
"""The share of false alarms that is tolerated among large steps which begin together."""

_TOO_SHORT_TO_RETURN = 8
_NOTABLE_SIGMAS = 2.5

_DIP_SIGMAS = 5
"""Chance does not make a run this much faster, so such a dip is a short stay at a higher speed."""

_MUCH_LARGER = 1.5
"""Steps that are so much larger than another have a cause that it need not share."""


class Doubt(StrEnum):
    """Why a change is only a suspect."""

    WEAK = "the noise could explain it"
    UNCHANGED_CODE = "the generated code is unchanged"
    UNCHANGED_COMMIT = "the commit is the same"
    SEEN_BEFORE = "this job has changed so before, and returned"
    COMMON_NOISE = "other jobs often change so, and return"
    BUSY = "the machine was busy"
    BACK_DOWN = "the latest run is back down"
    HABIT = "this job switches between two speeds"


@dataclass(frozen=True)
class Step:
    row: int
    column: int
    size: float
    error: float
    before: int
    """The number of values at the old level."""
    after: int
    """The number of values since the step that have not returned to the old level."""
    significant: bool


@dataclass(frozen=True)
class _Edges:
    """A panel's steps, both sides of its spikes and the start of its dips, as parallel arrays."""

    row: Integers
    run: Integers
    size: Floats
    before: Integers
    after: Integers
    context: Integers
    is_noise: Mask
    """The series came back, or its code did not change."""


class Precedents:
    """The ups and downs in a panel's history, by which a new step is judged."""

    def __init__(self, panel: Panel, fit: Segmentation) -> None:
        self._panel, self._fit = panel, fit
        self._lengths = panel.lengths
        # Where code changes seldom, a step that coincides with new code is probably its effect.
        caused = panel.contexts >= Context.NEW_CODE
        self._explained = caused & (caused.sum(axis=1) <= (self._lengths + 1) / 3)[:, None]
        self._edges = _find_edges(panel, fit, self._explained)
        self._spike_heights = fit.spikes[(fit.spikes > 0) & ~self._explained]
        self._has_controls = (panel.contexts <= Context.SAME_CODE).sum() >= FEWEST_TO_POOL
        # Moves that stand out, whether or not they were fitted as steps.
        sigmas = np.abs(fit.scan.size) / fit.scan.error
        notable = sigmas >= _NOTABLE_SIGMAS
        self._moves = panel.runs[notable], fit.scan.size[notable], sigmas[notable]
        self._later_runs = np.unique(panel.runs[np.isfinite(sigmas)])

    def doubt(self, step: Step) -> Doubt | None:
        """The reason not to trust the step yet, if there is one."""
        context = Context(self._panel.contexts[step.row, step.column])
        size = abs(step.size)
        large_with_cause = size >= LARGE and context >= Context.NEW_CODE
        if not large_with_cause:
            if not step.significant:
                return Doubt.WEAK
            if doubt := self._own_precedent(step, context):
                return doubt
        if doubt := self.blame_on_machine(step):
            return doubt

        exposure = int(self._fit.exposure[step.row, step.column])
        # An exposure of two or less means that all the series in this context moved one way.
        if size < self._panel.sizeable and exposure > 2 and self._is_everyday(step):
            return Doubt.COMMON_NOISE
        company = self._company(step)
        if large_with_cause:
            return Doubt.COMMON_NOISE if self._is_one_of_many_spikes(step, company) else None
        rate = self._rate_of_noise(step, self._resembling(step, -1))
        expected = exposure * max(rate, self._rate_of_spikes(step))
        # Where many series take the same step at once, a few false alarms are a small price.
        beyond_chance = max(len(company) - 2 * expected, 0)
        tolerated = _TOLERATED + beyond_chance * (_FALSE_SHARE_IF_LARGE if size >= LARGE else 0.01)
        if size >= LARGE and context is Context.UNKNOWN and step.after >= RUNS_TO_BE_SURE:
            tolerated += 4 * _TOLERATED  # One earlier fix of that size is no sign of noise.
        return Doubt.COMMON_NOISE if expected > tolerated else None

    def _company(self, step: Step) -> Floats:
        """The sizes of the like steps that other series took in the same run and context."""
        edges, sizes, place = self._edges, np.abs(self._edges.size), (step.row, step.column)
        together = (edges.run == self._panel.runs[place]) & (edges.row != step.row)
        together &= edges.context == self._panel.contexts[place]
        together &= edges.after >= min(step.after, 2)
        alike = self._resembling(step, 1) & (sizes < _MUCH_LARGER * abs(step.size))
        return np.asarray(sizes[together & alike])

    def _is_one_of_many_spikes(self, step: Step, company: Floats) -> bool:
        """Whether noise explains a large step that came with a cause.

        That takes a farm so large that every run has spikes which fall on new code and look like a
        doubling. The largest step of the run is reported even there, so that the gate fails closed.
        The others are reported if noise accounts for few of them (the Benjamini-Hochberg rule).
        """
        size, exposure = abs(step.size), self._fit.exposure[step.row, step.column]
        opposite = -math.copysign(1, step.size) * self._edges.size

        def expected_from(least: float) -> float:
            larger = self._resembling(step, -1) & (opposite >= least)
            return float(exposure * self._rate_of_noise(step, larger))

        least_doubling = math.log(2) - _NOTABLE_SIGMAS * step.error
        rank = int((company > size).sum())
        if expected_from(min(size, least_doubling)) <= _TOLERATED_DOUBLINGS:
            return False
        if rank == 0 and size >= least_doubling:
            return False
        return expected_from(size) > _TOLERATED + _FALSE_SHARE_IF_LARGE * rank

    def _rate_of_spikes(self, step: Step) -> float:
        """The probability of as many spikes in a row as a young step has values, and as high."""
        heights, count = self._spike_heights, len(self._spike_heights)
        if step.after >= RUNS_TO_BE_SURE or step.size < 0 or not count:
            return 0
        # However few spikes have been seen, they do not explain a large step that dwarfs them all.
        if step.size >= max(LARGE, _MUCH_LARGER * heights.max()):
            return 0
        # The next spike may set a record, by a margin that shrinks as more have been seen.
        record = min(heights.max() / step.size, 1) ** count
        as_high = np.count_nonzero(heights >= step.size) + record * count / (count + 1)
        inner_values = np.maximum(self._lengths - 2, 0).sum()
        if step.after == 1:
            return float(as_high / inner_values)
        # Two spikes make a level that is their mean, so both are taken to be of any height.
        return float((count / inner_values) ** 2 * record)

    def blame_on_machine(self, step: Step) -> Doubt | None:
        """The reason to think that the machine, and no commit, caused the step."""
        if not self._panel.timing:
            return None
        size, context = abs(step.size), Context(self._panel.contexts[step.row, step.column])
        has_lasted = context > Context.NOTHING and step.after >= RUNS_TO_BE_SURE
        if size < _LARGE_WITHOUT_CAUSE.get(context, 0) and not has_lasted:
            return Doubt.UNCHANGED_CODE if context <= Context.SAME_CODE else Doubt.UNCHANGED_COMMIT
        # The slower side is what a busy machine could explain.
        start = step.column - step.before
        slower = slice(step.column, None) if step.size > 0 else slice(start, step.column)
        busy = self._panel.busy[step.row, slower]
        corrected = self._panel.sampled and context >= Context.SAME_COMMIT
        # Work on the same core slows even the fastest sample, which no correction shows.
        limit = LARGE if corrected else _LARGE_WITHOUT_CAUSE[Context.NOTHING]
        mostly_busy = (~busy).sum() < min(RUNS_TO_BE_SURE, len(busy) * 0.75)
        return Doubt.BUSY if mostly_busy and size < limit else None

    def _is_everyday(self, step: Step) -> bool:
        """Whether many runs have a move like this step's mirror image, and its run has few more."""
        runs, sizes, sigmas = self._moves
        shares, clear = sizes / step.size, sigmas >= 0.6 * abs(step.size) / step.error
        mirrors = np.bincount(runs[clear & (shares <= -0.8)], minlength=self._later_runs[-1] + 1)
        usual = float(np.median(mirrors[self._later_runs]))
        # A quarter of the runs is enough, unless the step has a known cause and has lasted.
        # Where the generated code is the same, so is a single run.
        same_code = self._panel.contexts[step.row, step.column] <= Context.SAME_CODE
        enough = 1 if same_code else max(3, len(self._later_runs) / 4)
        if step.after < RUNS_TO_BE_SURE or not self._explained[step.row, step.column]:
            usual = max(usual, float(np.count_nonzero(mirrors) >= enough))
        alike = clear & (shares >= 0.8) & (shares < _MUCH_LARGER)
        company = (runs[alike] == self._panel.runs[step.row, step.column]).sum()
        return bool(usual >= 1 and company < 5 * usual)

    def _resembling(self, step: Step, direction: int) -> Mask:
        """The edges of about the step's size, in its direction (1) or against it (-1)."""
        excess = direction * math.copysign(1, step.size) * self._edges.size - abs(step.size)
        slack = min(max(0.2 * abs(step.size), 2 * step.error), 0.5 * abs(step.size))
        # A young step may be a spike of any size, so larger ones count too.
        return np.asarray((excess >= -slack) & ((excess <= slack) | (step.after < RUNS_TO_BE_SURE)))

    def _own_precedent(self, step: Step, context: Context) -> Doubt | None:
        if self._explained[step.row, step.column]:
            return None
        edges = self._edges
        earlier = (edges.row == step.row) & (edges.run < self._panel.runs[step.row, step.column])
        stays = edges.before[earlier & edges.is_noise & self._resembling(step, -1)]
        # One long stay is no precedent if it may have been a regression that was fixed.
        if len(stays) == 1 and context > Context.SAME_CODE and stays[0] >= RUNS_TO_BE_SURE:
            return None
        if not len(stays) or step.after > 4 * stays.max() - 2:
            return None
        habit = (stays >= RUNS_TO_BE_SURE).sum() >= 2 and context <= Context.SAME_CODE
        return Doubt.HABIT if habit else Doubt.SEEN_BEFORE

    def _others_switch(self, step: Step) -> bool:
        """Whether other series fall by the step's size in different runs, with no known cause.

        One of those falls has to be a return, and one has to end a level that had lasted.
        """
        edges = self._edges
        falls = self._resembling(step, -1) & (edges.row != step.row)
        falls &= edges.is_noise | (edges.context < Context.NEW_CODE)
        scattered = min(len(set(edges.row[falls])), len(set(edges.run[falls]))) >= 2
        lasted = (edges.before[falls] >= RUNS_TO_BE_SURE).any()
        return bool(scattered and lasted and edges.is_noise[falls].any())

    def _rate_of_noise(self, step: Step, opposite: Mask) -> float:
        """The probability that noise gives a series such a step in one run.

        `opposite` selects the edges that mirror the step's size.
        """
        edges = self._edges
        # Shorter levels than the step's own are counted too, since long ones are seldom seen whole.
        lasted = min(step.after, (step.after + RUNS_TO_BE_SURE) // 2)
        calm = (step.before + 1) // 2
        alike = opposite & (edges.before >= lasted)
        # Where other series switch to such a level and back, any fall may be a return. A switch is
        # as likely after a long calm as after a short one.
        switching = self._others_switch(step)
        any_calm = switching and not self._explained[step.row, step.column]
        mirrors = alike & ((edges.after >= calm) | any_calm)
        counted = mirrors & (edges.is_noise | switching)
        # In a very short history, nothing has had time to return. Many falls are noise even so.
        young = mirrors & (self._lengths[edges.row] <= _TOO_SHORT_TO_RETURN)
        if self._has_controls:  # Unchanged code shows the noise, so a gain from new code is real.
            young &= edges.context < Context.NEW_CODE
        if young.sum() >= 3:
            counted |= young
        places = np.maximum(self._lengths - lasted - calm + 1, 0)
        by_run = np.bincount(edges.run[counted], minlength=1)
        # One fix of an earlier regression makes many series fall in the same run.
        one_cause = by_run.max() if places.max() > _TOO_SHORT_TO_RETURN else 0
        return float((by_run.sum() - max(one_cause - 1, 0)) / max(places.sum(), 1))


def _find_edges(panel: Panel, fit: Segmentation, explained: Mask) -> _Edges:
    length = panel.values.shape[1]
    columns = np.arange(length)
    first = length - panel.lengths[:, None]
    level_start = np.maximum.accumulate(np.where(fit.steps, columns, first), axis=1)
    level_end = np.minimum.accumulate(np.where(fit.steps, columns, length)[:, ::-1], axis=1)
    level_end = np.hstack([level_end[:, -2::-1], np.full_like(first, length)])

    rows, starts = np.nonzero(fit.steps)
    sizes = fit.scan.size[rows, starts]
    steps = (
        rows,
        starts,
        sizes,
        starts - level_start[rows, starts - 1],
        level_end[rows, starts] - starts,
        _has_return(rows, sizes),
    )

    def excursions(away: Mask) -> list[tuple[Any, ...]]:
        """The onsets, and the returns."""
        turns = np.diff(away, axis=1, prepend=False, append=False)
        rows, starts = np.nonzero(turns[:, :-1] & away)
        ends = np.nonzero(turns[:, 1:] & away)[1] + 1
        sizes = (fit.spikes[rows, starts] + fit.spikes[rows, ends - 1]) / 2
        returned = np.ones(len(rows), bool)
        return [
            (rows, starts, sizes, starts - level_start[rows, starts], ends - starts, returned),
            (rows, ends, -sizes, ends - starts, level_end[rows, starts] - ends, returned),
        ]

    dips, _ = excursions(fit.spikes < -_DIP_SIGMAS * fit.noise[:, None])
    parts = [steps, *excursions(fit.spikes > 0), dips]
    row, column, size, before, after, returned = map(np.concatenate, zip(*parts, strict=True))
    context = panel.contexts[row, column]
    is_noise = (returned & ~explained[row, column]) | (context <= Context.SAME_CODE)
    return _Edges(row, panel.runs[row, column], size, before, after, context, is_noise)


def _has_return(rows: Integers, sizes: Floats) -> Mask:
    """Whether a neighbouring step of the same series undoes each step. `rows` is sorted."""
    cancel = np.abs(sizes[1:] + sizes[:-1]) < np.abs(sizes[1:] - sizes[:-1]) / 3
    pairs = cancel & (rows[1:] == rows[:-1])
    return np.asarray(np.append(pairs, False) | np.append(False, pairs))[: len(rows)]

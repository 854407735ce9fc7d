"""Decides whether a step is a real change, or an excursion from which the series will return.

A step that stands out from the noise model must pass three more questions:

1. Has this series made the same move before, and come back?
2. Could the machine have caused it, given what changed in that run?
3. How many steps like it would noise be expected to produce in that run, over all series?

The comments speak of a rise. A gain is judged in the same way, with the signs exchanged.
"""

import math
from enum import StrEnum

import numpy as np

from reports.detection.common import turbulence
from reports.detection.excursions import Excursions
from reports.detection.panel import (
    CERTAIN,
    LARGE,
    MUCH_LARGER,
    RUNS_TO_BE_SURE,
    Context,
    Panel,
)
from reports.detection.segmentation import Segmentation
from reports.detection.step import Step

_LARGE_WITHOUT_CAUSE = {
    Context.NOTHING: math.log(6),
    Context.SAME_CODE: math.log(3),
    Context.SAME_COMMIT: LARGE,
}
"""Where nothing is known to have changed, a timing step below this size has to last first."""

_TOLERATED = 0.05
"""The expected number of false alarms, in a run, from steps of one size and age."""

_TOLERATED_LARGE = 0.25
_TOLERATED_DOUBLINGS = 0.75
"""The same for large steps that come with a cause, and for those that may be a doubling."""

_FALSE_SHARE = 0.01
_FALSE_SHARE_IF_LARGE = 0.1
"""The share of false alarms that is tolerated among steps which begin together."""

_NOTABLE_SIGMAS = 2.5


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


class Precedents:
    """The ups and downs in a panel's history, by which a new step is judged."""

    def __init__(self, panel: Panel, fit: Segmentation) -> None:
        self._panel, self._fit = panel, fit
        self._excursions = Excursions(panel, fit)
        self._turbulence = turbulence(panel, fit.noise)
        # Moves that stand out, whether or not they were fitted as steps.
        sigmas = np.abs(fit.scan.size) / fit.scan.error
        notable = sigmas >= _NOTABLE_SIGMAS
        self._moves = panel.runs[notable], fit.scan.size[notable], sigmas[notable]
        self._later_runs = np.unique(panel.runs[np.isfinite(sigmas)])

    def doubt(self, step: Step) -> Doubt | None:
        """The reason not to trust the step yet, if there is one."""
        if step.is_large and self._panel.contexts[step.place] >= Context.NEW_CODE:
            return self._warm_up(step) or self._machine(step) or self._one_of_many_spikes(step)
        if not step.significant or self._is_lost_in_turbulence(step):
            return Doubt.WEAK
        return self._own_precedent(step) or self._machine(step) or self._common_noise(step)

    def _is_lost_in_turbulence(self, step: Step) -> bool:
        """Whether all series were noisier than usual around the step, and that much explains it."""
        factor = self._turbulence[self._panel.runs[step.place]]
        return bool(factor > MUCH_LARGER and abs(step.size) < CERTAIN * factor * step.error)

    def _machine(self, step: Step) -> Doubt | None:
        """The reason to think that the machine, and no commit, caused the step."""
        if not self._panel.timing:
            return None
        size, context = abs(step.size), Context(self._panel.contexts[step.place])
        has_lasted = context > Context.NOTHING and step.has_lasted
        if size < self._least_without_waiting(context) and not has_lasted:
            return Doubt.UNCHANGED_CODE if context <= Context.SAME_CODE else Doubt.UNCHANGED_COMMIT
        # The slower side is what a busy machine could explain.
        start = step.column - step.before
        slower = slice(step.column, None) if step.size > 0 else slice(start, step.column)
        busy = self._panel.busy[step.row, slower]
        if (~busy).sum() >= min(RUNS_TO_BE_SURE, len(busy) * 0.75):
            return None
        # Work on the same core slows even the fastest sample, which no correction shows. So a large
        # step is trusted only with a cause, or while that has not been seen on this machine.
        corrected = self._panel.sampled and context >= Context.SAME_COMMIT
        trusted = corrected and (
            context >= Context.NEW_CODE or not self._excursions.seen_under_load(step)
        )
        limit = LARGE if trusted else _LARGE_WITHOUT_CAUSE[Context.NOTHING]
        return Doubt.BUSY if size < limit else None

    def _least_without_waiting(self, context: Context) -> float:
        """A slower pass slows most compiles at once, and generates the same code as before."""
        panel = self._panel
        if context is Context.SAME_CODE and panel.is_common_level and not panel.of_generated_code:
            return LARGE
        return _LARGE_WITHOUT_CAUSE.get(context, 0)

    def _own_precedent(self, step: Step) -> Doubt | None:
        """The reason to think that the series is repeating an excursion of its own."""
        if self._panel.explained[step.place]:
            return None
        same_code = self._panel.contexts[step.place] <= Context.SAME_CODE
        stays = self._excursions.own_stays(step)
        long_stays = np.count_nonzero(stays >= RUNS_TO_BE_SURE)
        # One long stay is no precedent if it may have been a regression that was fixed.
        if len(stays) == long_stays == 1 and not same_code:
            return None
        # A step outlasts a spike in its third run, and a longer stay in about four times its runs.
        if not len(stays) or step.after > 4 * stays.max() - 2:
            return None
        return Doubt.HABIT if long_stays >= 2 and same_code else Doubt.SEEN_BEFORE

    def _warm_up(self, step: Step) -> Doubt | None:
        """The reason to doubt a large step in a series that spikes whenever its code changes.

        A compile time does that where a cache serves every run but the first.
        """
        caused = self._panel.contexts[step.row, : step.column] >= Context.NEW_CODE
        shares = np.diff(self._panel.values[step.row, : step.column]) / step.size
        passed = caused[:-1] & ~caused[1:] & (shares <= -1 / MUCH_LARGER)
        usual = passed.sum() > max(caused.sum() / 2, 1)
        return Doubt.SEEN_BEFORE if usual and not step.has_lasted else None

    def _common_noise(self, step: Step) -> Doubt | None:
        """The reason to think that some series or other was bound to take such a step."""
        if abs(step.size) < self._panel.sizeable and self._is_everyday(step):
            return Doubt.COMMON_NOISE
        expected = self._excursions.expected(step)
        # Where many series take the same step at once, a few false alarms are a small price.
        beyond_chance = max(len(self._excursions.company(step)) - 2 * expected, 0)
        share = _FALSE_SHARE_IF_LARGE if step.is_large else _FALSE_SHARE
        return Doubt.COMMON_NOISE if expected > _TOLERATED + share * beyond_chance else None

    def _one_of_many_spikes(self, step: Step) -> Doubt | None:
        """The reason to doubt a large step although it came with a cause.

        That takes a farm so large that every run has spikes which fall on new code and look like a
        doubling. The largest step of the run is reported even there, so that the gate fails closed.
        The others are reported if noise accounts for few of them (the Benjamini-Hochberg rule).
        """
        size, doubling = abs(step.size), math.log(2) - _NOTABLE_SIGMAS * step.error
        tolerated = _TOLERATED_DOUBLINGS if size >= doubling else _TOLERATED_LARGE
        if self._excursions.expected(step, least=min(size, doubling)) <= tolerated:
            return None
        rank = np.count_nonzero(self._excursions.company(step) > size)
        if rank == 0 and size >= doubling:
            return None
        tolerated = _TOLERATED + _FALSE_SHARE_IF_LARGE * rank
        expected = self._excursions.expected(step, least=size)
        return Doubt.COMMON_NOISE if expected > tolerated else None

    def _is_everyday(self, step: Step) -> bool:
        """Whether many runs have a move that mirrors a small step, and its run has few more.

        Small moves are seldom fitted as steps, so the excursions would miss most of them.
        """
        if self._fit.exposure[step.place] <= 2:  # All the series in this context moved one way.
            return False
        runs, sizes, sigmas = self._moves
        same_code = self._panel.contexts[step.place] <= Context.SAME_CODE
        # The moves of much noisier series say nothing about this one, if its code may have changed.
        clear = same_code | (sigmas >= abs(step.size) / step.error / 2)
        shares = np.where(clear, sizes / step.size, 0)
        mirrors = np.bincount(runs[shares <= -1 / MUCH_LARGER], minlength=self._later_runs[-1] + 1)
        usual = float(np.median(mirrors[self._later_runs]))
        # A quarter of the runs is enough, unless the step has a known cause and has lasted.
        # Where the generated code is the same, so is a single run.
        enough = 1 if same_code else max(3, len(self._later_runs) / 4)
        if not (step.has_lasted and self._panel.explained[step.place]):
            usual = max(usual, float(np.count_nonzero(mirrors) >= enough))
        alike = (shares >= 1 / MUCH_LARGER) & (shares < MUCH_LARGER)
        company = np.count_nonzero(runs[alike] == self._panel.runs[step.place])
        return bool(usual >= 1 and company < 5 * usual)

"""Sums up each series' steps, drift and share of a common change as one shift over a window."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import NormalDist, median

import numpy as np

from reports.detection.common import jitter, split_common
from reports.detection.confirmation import Doubt, Precedents
from reports.detection.envelope import departures
from reports.detection.panel import (
    CERTAIN,
    LARGE,
    RUNS_TO_BE_SURE,
    Context,
    Floats,
    Integers,
    Mask,
    Panel,
)
from reports.detection.segmentation import Ramp, Segmentation, segment
from reports.detection.step import Step

SETTLED = 5
"""The number of runs after which a level counts as established."""

_LEVEL_RUNS = 20
"""The most values from which a reported level is taken."""

_DEPARTED = 0.25
"""The share of a step's size from which a value has left the old level."""

_SUSPICIOUS = 2.8
"""The size, in standard errors, from which a recent rise that is not significant is a suspect."""


@dataclass(frozen=True, kw_only=True)
class Shift:
    """A series that ends at another level than it had."""

    row: int
    first: int
    """The column of the first value at the new level."""
    before: float
    after: float
    error: float
    """The standard error of the difference."""
    noise: float
    doubt: Doubt | None = None
    drift: int = 0
    """The number of runs over which it came about, if it is no step."""
    common: bool = False
    """Whether most series shifted in the same run."""
    repeated: bool = False
    """Whether a rerun measured it again."""
    further: tuple[Step, ...] = ()
    """The later steps in the same direction that `after` includes."""

    @property
    def size(self) -> float:
        return self.after - self.before


class Detector:
    """Fits a panel once, and then answers for any window."""

    def __init__(self, panel: Panel) -> None:
        self._panel, common = split_common(panel)
        self._fit: Segmentation = segment(self._panel)
        self._common = Detector(common) if common else None
        self._measured = panel.values.copy()
        if self._common and not self._common._fit.ramps:
            self._measured -= jitter(self._common._panel, self._common._fit.steps[0], panel.runs)
        self._precedents = Precedents(self._panel, self._fit)
        self._length = panel.values.shape[1]
        self._tentative = self._tentative_steps()
        self._departures = departures(self._panel.values, self._fit.exposure, panel.sizeable)

    def shifts(self, opens: Integers) -> dict[int, Shift]:
        """By row, the shifts that began in the window and still hold. `opens` is its columns."""
        moved = np.flatnonzero(self._fit.steps.any(axis=1)).tolist()
        rows = sorted({*moved, *self._tentative, *self._fit.ramps})
        own = [shift for row in rows for shift in self._own_shifts(row, int(opens[row]))]
        settled = filter(None, map(self._settle, [*own, *self._shares_of_common(opens)]))
        # The last shift of a row wins: a rise before a fall, and a sure one before a suspect.
        ranked = sorted(settled, key=lambda s: (s.size > 0, s.doubt is None, -s.first, s.common))
        found = {shift.row: shift for shift in ranked if shift.doubt is None or shift.size > 0}
        sure = {row for row, shift in found.items() if shift.doubt is None}
        departed = filter(None, map(self._settle, self._departed(opens)))
        return found | {shift.row: shift for shift in departed if shift.row not in sure}

    def _departed(self, opens: Integers) -> Iterator[Shift]:
        """The rises that the noise model may miss, because its tails are too heavy."""
        for each in self._departures:
            row, column, after = each.row, each.column, self._length - each.column
            if column < opens[row] or row in self._fit.ramps:
                continue
            error = float(self._fit.noise[row]) * math.sqrt(1 / each.before + 1 / after)
            step = Step(row, column, each.size, error, each.before, after, significant=True)
            old, new = slice(column - each.before, column), slice(column, None)
            shift = self._shift(row, old, new, error, self._precedents.doubt(step))
            if shift.size > each.size / 2:  # Otherwise it stood still while the others got faster.
                yield shift

    def _tentative_steps(self) -> dict[int, int]:
        """By row, the column of a recent rise that is notable but not significant."""
        scan, start = self._fit.scan, max(self._length - SETTLED, 0)
        size, error = scan.size[:, start:], scan.error[:, start:]
        large = (size >= LARGE) & (self._panel.contexts[:, start:] >= Context.NEW_CODE)
        notable = size >= np.maximum(self._panel.sizeable, _SUSPICIOUS * error)
        last_level = self._fit.steps[:, ::-1].cumsum(axis=1)[:, ::-1][:, start:] == 0
        strength = np.where((notable | large) & last_level, size / error + large, 0)
        rows = np.flatnonzero(strength.any(axis=1))
        return dict(
            zip(rows.tolist(), (start + strength[rows].argmax(axis=1)).tolist(), strict=True)
        )

    def _steps(self, row: int) -> list[Step]:
        fit, values, contexts = self._fit, self._panel.values[row], self._panel.contexts[row]
        columns = np.flatnonzero(fit.steps[row]).tolist()
        columns += [self._tentative[row]] if row in self._tentative else []
        steps: list[Step] = []
        for column in columns:
            size, error = float(fit.scan.size[row, column]), float(fit.scan.error[row, column])
            significant = bool(fit.steps[row, column])
            # A spike just before a step with a known cause is no level to measure that step from.
            if steps and column - steps[-1].column < RUNS_TO_BE_SURE:
                after_spike = contexts[steps[-1].column] < Context.NEW_CODE <= contexts[column]
                if after_spike and steps[-1].size > 0 and size + steps[-1].size >= LARGE:
                    size += steps.pop().size
            start = steps[-1].column if steps else int(self._panel.starts[row])
            old = _without_spikes(values[start:column], fit.spikes[row, start:column])
            away = (values - _level(old[-SETTLED:])) / size > _DEPARTED
            column = self._first_column(row, column, size, away, start)
            after = max(int(away[column:].sum()), 1)
            steps.append(Step(row, column, size, error, column - start, after, significant))
        return steps

    def _first_column(self, row: int, column: int, size: float, away: Mask, start: int) -> int:
        """Where a step that was fitted at `column` began, given its neighbours' contexts.

        `away` marks the values that have left the old level, which began at `start`.
        """
        contexts = self._panel.contexts[row]
        caused = contexts >= Context.NEW_CODE
        # A run earlier, if that run is a spike, or has the cause and is part of the way there.
        if column - 1 > start and contexts[column - 1] >= contexts[column]:
            spiked = self._fit.spikes[row, column - 1] * size > 0
            if spiked or (caused[column - 1] and not caused[column] and away[column - 1]):
                return column - 1
        # A run later, if the newest run has the cause. One spike must not hide a large step.
        newest = self._length - 1
        if column + 1 == newest and size >= LARGE and caused[newest] and not caused[column]:
            has_own_step = self._fit.steps[row, newest] or self._tentative.get(row) == newest
            return newest if away[newest] and not has_own_step else column
        return column

    def _own_shifts(self, row: int, opens: int) -> Iterator[Shift]:
        every = self._steps(row)
        steps = [step for step in every if step.column >= opens]
        past = [step.size for step in every if step.column < opens]
        excess = max(accumulate(reversed(past), initial=0.0))
        if (ramp := self._fit.ramps.get(row)) and ramp.end > opens:
            yield from self._drift(row, ramp)
        if ramp:  # Its values make no steps, but a jump at the very end may be one.
            steps = [s for s in steps if s.column < ramp.first - 1 or s.column > ramp.end]
        doubts = {step: self._precedents.doubt(step) for step in steps}
        steps = [step for step in steps if doubts[step] is not Doubt.HABIT]
        for index, step in enumerate(steps):
            later = _lasting(step, steps[index + 1 :], doubts, self._length)
            end = [*(each.column for each in steps), self._length][index + 1 + len(later)]
            if self._stands(step, steps[:index], later, excess):
                old = slice(step.column - step.before, step.column)
                new = slice((later or [step])[-1].column, end)
                shift = self._shift(row, old, new, step.error, doubts[step])
                # A series that stood still while most others moved has a step against their level.
                fitted = abs(sum(each.size for each in (step, *later)))
                if abs(shift.size) >= min(fitted / 2, CERTAIN * step.error):
                    sure = (each for each in later if doubts[each] is None)
                    further = (each for each in sure if each.size * step.size > 0)
                    yield replace(shift, further=tuple(further))
                elif step.size > 0:
                    yield from self._left_behind(step, doubts[step], opens)

    def _drift(self, row: int, ramp: Ramp) -> Iterator[Shift]:
        values, noise, runs = (
            self._measured[row],
            float(self._fit.noise[row]),
            ramp.end - ramp.first,
        )
        before = _level(values[: ramp.first][-SETTLED:])
        # A series that stood still while most others drifted has a ramp against their level.
        others = (values - self._panel.values[row])[: ramp.end]
        shared = _level(others[-RUNS_TO_BE_SURE:]) - _level(others[: ramp.first][-SETTLED:])
        if shared / ramp.size < -0.5:
            return
        unchanged = self._panel.contexts[row, ramp.first : ramp.end].max() == Context.NOTHING
        yield Shift(
            row=row,
            first=ramp.first,
            before=before,
            after=before + ramp.size,
            error=noise * math.sqrt(12 / runs),
            noise=noise,
            doubt=Doubt.UNCHANGED_CODE if unchanged else None,
            drift=runs,
        )

    def _left_behind(self, step: Step, doubt: Doubt | None, opens: int) -> Iterator[Shift]:
        """The rise that a series shared with all others, and kept at `step` when they fell back."""
        row, start = step.row, step.column - step.before
        first = self._common_level_start(row, step.column - 1)
        if self._common is None or first < max(opens, start + 1):
            return
        run, common = self._panel.runs[row, first], self._common
        rise = [each for each in common._steps(0) if common._panel.runs[0, each.column] <= run][-1]
        doubt = doubt and common._precedents.doubt(rise)
        shift = self._shift(row, slice(start, first), slice(first, None), step.error, doubt)
        if shift.size >= max(step.size / 2, CERTAIN * step.error):
            yield shift

    def _stands(
        self, step: Step, earlier: Sequence[Step], later: Sequence[Step], excess: float
    ) -> bool:
        """Whether the series has stayed away from its level before the step.

        `earlier` and `later` are the window's other steps. `excess` is how far the series lay above
        its lowest earlier level when the window opened.
        """
        sign, threshold = math.copysign(1, step.size), self._panel.threshold
        path = [sign * total for total in accumulate(each.size for each in (step, *later))]
        if path[-1] < threshold or min(path) < min(threshold, path[0] / 2):
            return False
        if later and min(path) < 2 * max(each.error for each in later):
            return False
        # Undoing an earlier step of the window is a change only if it loses an established gain,
        # or brings back a regression from before the window.
        net = sign * sum(each.size for each in earlier) + path[-1]
        least = max(threshold, 2.5 * step.error)
        relapse = net + excess >= max(least, path[-1] / 2)
        if not earlier or net >= least:
            return True
        if sign > 0 and (relapse or self._ends_established_level(step, earlier[-1])):
            return True
        # A fall that noise made hides no rise of another size. That is a fall from the series'
        # first value, which may be a spike, or one with the same code before a rise with new code.
        contexts = self._panel.contexts[step.row]
        fall_context = contexts[[each.column for each in earlier]].max()
        from_first_value = earlier[-1].column == self._panel.starts[step.row] + 1
        same_code = fall_context <= Context.SAME_CODE and contexts[step.column] >= Context.NEW_CODE
        by_noise = same_code or (from_first_value and fall_context < Context.NEW_CODE)
        return bool(sign > 0 and by_noise and net < -path[-1] / 2)

    def _ends_established_level(self, step: Step, previous: Step) -> bool:
        """Noise makes no large moves just when the code changes, so such a level counts sooner."""
        by_the_code = all(
            each.is_large and self._panel.explained[each.place] for each in (previous, step)
        )
        return step.before >= (RUNS_TO_BE_SURE if by_the_code else SETTLED)

    def _shift(self, row: int, old: slice, new: slice, error: float, doubt: Doubt | None) -> Shift:
        """With its levels as they were measured, the machine's lasting changes included."""
        old = slice(max(old.start, self._common_level_start(row, old.stop - 1)), old.stop)
        values = _without_spikes(self._measured[row, old], self._fit.spikes[row, old])
        usual, recent = (_level(values[-runs:]) for runs in (_LEVEL_RUNS, SETTLED))
        return Shift(
            row=row,
            first=old.stop,
            # After a drift, the older values no longer show the level.
            before=usual if abs(recent - usual) < 2 * error else recent,
            after=_level(self._measured[row, new][-_LEVEL_RUNS:]),
            error=error,
            noise=float(self._fit.noise[row]),
            doubt=doubt,
        )

    def _common_level_start(self, row: int, column: int) -> int:
        """The column of the last step that all series took together, up to `column`; or 0."""
        if self._common is None:
            return 0
        runs, steps = self._panel.runs[row], self._common._panel.runs[self._common._fit.steps]
        return int(np.searchsorted(runs, steps[steps <= runs[column]].max(initial=-1)))

    def _shares_of_common(self, opens: Integers) -> Iterator[Shift]:
        """The series that took part in a shift of the common level."""
        if self._common is None:
            return
        runs, common_runs = self._panel.runs, self._common._panel.runs[0]
        inside = np.arange(self._length) >= opens[:, None]
        common_opens = np.searchsorted(common_runs, runs[inside].min(initial=runs.max() + 1))
        for common in self._common.shifts(np.array([common_opens])).values():
            firsts = (runs < common_runs[common.first]).sum(axis=1)
            rows = np.flatnonzero((firsts > self._panel.starts) & (firsts < self._length))
            sizes, errors = self._own_change_since(rows, firsts[rows])
            # Where the common level rose and a series did not, its own values show a fall.
            for index in shares_change(np.sign(common.size) * (common.size + sizes), errors):
                row, first = int(rows[index]), int(firsts[rows[index]])
                start = np.flatnonzero(self._fit.steps[row, :first]).max(initial=0)
                new = slice(-RUNS_TO_BE_SURE if common.drift else first, None)
                shift = self._shift(row, slice(start, first), new, errors[index], common.doubt)
                if shift.size * common.size > 0:
                    yield replace(shift, drift=common.drift, common=True)

    def _own_change_since(self, rows: Integers, firsts: Integers) -> tuple[Floats, Floats]:
        """Each row's change at its column in `firsts` plus its later steps; and the error."""
        fit = self._fit
        # A step at the last value may be a spike, and is left out.
        later = fit.steps[rows, :-1] & (np.arange(self._length - 1) > firsts[:, None])
        sizes = np.nan_to_num(fit.scan.size[rows, firsts])
        sizes += np.where(later, fit.scan.size[rows, :-1], 0).sum(axis=1)
        return sizes, np.fmin(fit.scan.error[rows, firsts], 2 * fit.noise[rows])

    def _settle(self, shift: Shift) -> Shift | None:
        """Check a shift against the newest measurements of its series."""
        threshold = self._panel.threshold
        if abs(shift.size) < threshold:
            return None
        if shift.size < 0 or shift.drift:
            return shift
        row, values = shift.row, self._measured[shift.row, shift.first :]
        halfway = shift.before + shift.size / 2
        near_old_level = shift.before + max(2 * threshold, 3 * shift.noise)
        line = min(halfway, near_old_level, shift.after - 3 * shift.noise)
        back = int(np.cumprod(values[::-1] < line).sum())
        rerun = len(values) > 1 and self._panel.reruns[row, -1]
        if rerun and values[-1] >= max(halfway, shift.before + threshold):
            return replace(shift, doubt=None, repeated=True)
        if back:
            fixed = self._panel.contexts[row, -1] == Context.NEW_CODE
            return None if back > 1 or rerun or fixed else replace(shift, doubt=Doubt.BACK_DOWN)
        return shift


def _lasting(
    step: Step, later: Sequence[Step], doubts: Mapping[Step, Doubt | None], end: int
) -> Sequence[Step]:
    """The steps after `step`, without the newest ones where those may be a spike or a lucky run."""
    if not later:
        return later
    last = later[-1]
    runs = end - last.column
    if last.size * step.size > 0:
        passing = doubts[last] is not None and runs < RUNS_TO_BE_SURE
    else:
        undoes = abs(last.size) > abs(step.size) * 0.75
        passing = runs == 1 and (doubts[last] is not None or (undoes and step.size > 0))
    return _lasting(step, later[:-1], doubts, last.column) if passing else later


def shares_change(sizes: Floats, errors: Floats) -> Integers:
    """The series that clearly rose, given that most did.

    A series that did not change is as likely to fall as to rise. So the falls tell how many such
    series there are, and the bar is set to keep all of them out (Storey's estimator).
    """
    unchanged = 2 * int((sizes <= 0).sum())
    bar = -NormalDist().inv_cdf(0.05 / (unchanged + 0.5))
    return np.flatnonzero(sizes >= bar * errors)


def _without_spikes(values: Floats, spikes: Floats) -> Floats:
    """The values that are no spikes, or all of them if none would be left."""
    calm = np.isfinite(values) & (spikes == 0)
    return values[calm] if calm.any() else values


def _level(values: Floats) -> float:
    return float(median(value for value in values.tolist() if not math.isnan(value)))

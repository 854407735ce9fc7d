"""Finding steps and drift in many noisy series at once.

Series are the rows of a matrix of logarithms, aligned at their last value and padded with NaN
on the left. A value is its series' level plus Gaussian noise or, now and then, plus a spike. The
noise is each series' own. How often spikes of each size occur is learnt from all series
together, since one series has seen too few. The levels are the piecewise constant fit of least
cost (negative log likelihood), where each step pays a penalty that grows with the number of
series watched. So on a farm whose nights have spikes, one slow night is not yet a step; on one
that has never had any, it is.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_MAD_TO_SIGMA = 1.4826
_OUTLIER = 3.5
"""Distance from its neighbours, in standard deviations, from which a value is a spike."""

_NOTABLE = 2.8
"""Standard errors from which a difference is worth a closer look."""

_LEVELS = 32
"""Quantiles of a series that are tried as its levels."""

_SPIKE_SIZES = 0.01 * 1.35 ** np.arange(26)
"""Edges of the histogram of spikes."""

_FEWEST_TURNS = 300
_SHORTEST_DRIFT = 7
_RAMP_ENDS = 12
_COST_OF_AN_END = 4
SETTLED = 5
"""Runs after which a level counts as established."""

RUNS_TO_BE_SURE = 3
"""A step that has lasted so long is no spike."""


@dataclass(frozen=True)
class Shift:
    """A series that ends at another level than it had."""

    row: int
    first: int
    """The column of the first value that differs."""
    before: float
    after: float
    sigmas: float
    """The size of the shift over its standard error."""
    noise: float
    drift: int = 0
    """The values over which it came about, if it is no step."""
    confirmed: bool = True
    """False where noise of a kind that has been seen before would explain it too."""
    undone: int = 0
    """The last values, too few to be a step themselves, that are back down at the old level."""


def estimate_noise(values: Floats, prior: Floats, floor: Floats) -> Floats:
    """Each series' standard deviation, from the differences between neighbouring values.

    Differences ignore steps and drift. A few values may look calm by chance, so an estimate is
    raised towards that of the typical series, as far as its own uncertainty allows. `prior`
    serves where there is no history at all; `floor` is the resolution of the measurement.
    """
    differences = np.diff(values, axis=1) / math.sqrt(2)
    count = np.isfinite(differences).sum(axis=1)
    rough = _MAD_TO_SIGMA * _median(np.abs(differences))
    usual = np.abs(differences) <= 3 * rough[:, None] + 1e-12
    own = np.sqrt(np.where(usual, differences**2, 0).sum(axis=1) / np.maximum(usual.sum(axis=1), 1))

    seasoned = count >= SETTLED - 1
    if seasoned.sum() >= 8:
        typical = np.full_like(own, np.median(own[seasoned]))
    elif (count > 0).sum() >= 8:
        across = differences[count > 0, -1]
        typical = np.maximum(_MAD_TO_SIGMA * np.median(np.abs(across - np.median(across))), prior)
    else:
        typical = prior
    doubt = 1 + 2 / np.sqrt(np.maximum(count, 1))
    # Among two or three differences, the step itself cannot be told from the noise.
    calmest = np.where(np.isfinite(differences), np.abs(differences), np.inf).min(axis=1)
    short = np.maximum(typical, np.where(count > 1, calmest, 0))
    noise = np.where(seasoned, np.maximum(own, np.minimum(typical, own * doubt)), short)
    return np.asarray(np.maximum(noise * _persistence(differences), floor))


def _persistence(differences: Floats) -> float:
    """How much more noise there is than neighbours show, where a slow night tends to last.

    Independent values turn from rising to falling, or back, two times in three, and correlated
    ones less often. Counting turns over all series is blind to steps and spikes.
    """
    products = differences[:, 1:] * differences[:, :-1]
    turns, runs = int((products < 0).sum()), int((products > 0).sum())
    if turns + runs < _FEWEST_TURNS:
        return 1
    share = min((turns + math.sqrt(turns + runs)) / (turns + runs), 1)  # In doubt, independent.
    correlation = min(max(1 + 2 * math.cos(math.pi * share), 0), 0.7)
    return math.sqrt((1 + correlation) / (1 - correlation))


def find_shifts(
    values: Floats, noise: Floats, opens: NDArray[np.intp], least: float
) -> list[Shift]:
    """The series that now stand at least `least` away from where they stood.

    `opens` is the column of each series' first value inside the window. Where the window is too
    short to be sure of a step, one that began just before it counts too.
    """
    # The odds against a step at any one place, which leave room for about one false alarm in
    # twenty reports however many series there are.
    penalty = math.log(200 * max(len(values), 50))
    spikes = _spike_densities(values, noise)
    rows = np.flatnonzero(_may_have_shifted(values, noise))
    steps = _fit_steps(values[rows], noise[rows], spikes, penalty)

    shifts, length = [], values.shape[1]
    for row, starts in zip(rows.tolist(), steps, strict=True):
        fit = _Fit(row, values[row], float(noise[row]), starts)
        step = fit.step(int(opens[row]), least)
        # A step names a commit, so a ramp must fit clearly better to take its place.
        drift = fit.drift(int(opens[row]), penalty, least, margin=5 if step else 1.5)
        shift = drift or step or fit.jump(least)
        if not shift and length - opens[row] < RUNS_TO_BE_SURE:
            shift = fit.step(length - SETTLED, least)
        if shift:
            shifts.append(replace(shift, undone=fit.undone(shift)))
    return _corroborate(shifts, length)


def _corroborate(shifts: list[Shift], length: int) -> list[Shift]:
    """Confirm a repeated jump that matches sure steps in time and size: one cause hits many."""
    sure = [(s.first, s.after - s.before) for s in shifts if s.confirmed and not s.drift]
    firsts, sizes = np.array(sure).reshape(-1, 2).T

    def has_company(shift: Shift) -> bool:
        alike = np.abs(sizes - (shift.after - shift.before)) <= 1.5 * shift.noise
        return bool((alike & (np.abs(firsts - shift.first) <= 1)).sum() >= 3)

    return [
        replace(shift, confirmed=True)
        if not shift.confirmed and shift.first < length - 1 and has_company(shift)
        else shift
        for shift in shifts
    ]


def _median(values: Floats) -> Floats:
    """Along the last axis, without NaNs; far quicker than `np.nanmedian` on short rows."""
    ordered = np.sort(values, axis=-1)
    count = np.isfinite(values).sum(axis=-1, keepdims=True)
    lower = np.take_along_axis(ordered, np.maximum(count - 1, 0) // 2, axis=-1)
    upper = np.take_along_axis(ordered, count // 2, axis=-1)
    return np.asarray((lower + upper)[..., 0] / 2)


def _spike_densities(values: Floats, noise: Floats) -> Floats:
    """The probability density of spikes in each bin of `_SPIKE_SIZES`, upward and downward."""
    densities = np.zeros((2, len(_SPIKE_SIZES) + 1))
    reach = 2 if values.shape[1] > 5 else 1
    if values.shape[1] <= 2 * reach:
        return densities
    neighbourhood = np.lib.stride_tricks.sliding_window_view(values, 2 * reach + 1, axis=1)
    excess = values[:, reach:-reach] - _median(neighbourhood)
    seen = np.isfinite(neighbourhood[..., 0])
    spikes = excess[seen & (np.abs(excess) > _OUTLIER * noise[:, None])]
    widths = np.diff(_SPIKE_SIZES, prepend=0, append=2 * _SPIKE_SIZES[-1])
    for side, sizes in enumerate((spikes[spikes > 0], -spikes[spikes < 0])):
        counts = np.bincount(np.searchsorted(_SPIKE_SIZES, sizes), minlength=len(widths))
        # The next spike may be somewhat smaller than any so far, or a good deal larger.
        spread = np.convolve(counts, [0.15, 0.55, 0.2, 0.07, 0.03])[1:-3]
        densities[side] = spread / widths / max(seen.sum(), 1)
    return densities


def _may_have_shifted(values: Floats, noise: Floats) -> NDArray[np.bool_]:
    """A cheap, generous test that spares most series the fit: do its two ends differ anywhere?"""
    present = np.isfinite(values)
    scores = np.where(present, (values - _median(values)[:, None]) / noise[:, None], 0)
    scores = np.clip(scores, -_OUTLIER, _OUTLIER)
    total = present.sum(axis=1, keepdims=True)
    left = present.cumsum(axis=1)
    sums = scores.cumsum(axis=1)
    gap = np.abs(sums - sums[:, -1:] * left / total)
    variance = left * (total - left) / total
    return np.asarray(((gap > _NOTABLE * np.sqrt(variance)) & (variance > 0)).any(axis=1))


def _fit_steps(values: Floats, noise: Floats, spikes: Floats, penalty: float) -> list[list[int]]:
    """For each series, the columns at which a new level begins (Viterbi over candidate levels)."""
    count, length = values.shape
    levels = _candidate_levels(values)
    peak = 1 / (noise[:, None] * math.sqrt(2 * math.pi))
    # Above one penalty and below two: an unheard-of last value is a step, and one in the middle
    # of a series is a spike.
    least_likely = math.exp(-penalty - 3)
    # However common spikes are, three equal ones in a row are a step.
    most_likely = math.exp(-penalty / 2.4)

    cost = np.zeros_like(levels)
    stepped = np.zeros((length, *levels.shape), bool)
    best = np.zeros((length, count), np.intp)
    for column in range(length):
        best[column] = cost.argmin(axis=1)
        after_step = cost.min(axis=1, keepdims=True) + penalty
        stepped[column] = after_step < cost
        excess = values[:, column, None] - levels
        as_noise = np.exp(-0.5 * np.minimum((excess / noise[:, None]) ** 2, 100))
        as_spike = spikes[(excess < 0).astype(int), np.searchsorted(_SPIKE_SIZES, np.abs(excess))]
        likelihood = as_noise + np.minimum(as_spike / peak, most_likely) + least_likely
        cost = np.minimum(cost, after_step) - np.nan_to_num(np.log(likelihood))

    starts: list[list[int]] = [[] for _ in range(count)]
    level = cost.argmin(axis=1)
    for column in reversed(range(1, length)):
        here = stepped[column, np.arange(count), level]
        level = np.where(here, best[column], level)
        for row in np.flatnonzero(here):
            starts[row].insert(0, column)
    return starts


def _candidate_levels(values: Floats) -> Floats:
    ordered = np.sort(values, axis=1)
    last = np.isfinite(values).sum(axis=1, keepdims=True) - 1
    place = np.linspace(0, 1, _LEVELS) * last
    lower = np.take_along_axis(ordered, np.floor(place).astype(int), axis=1)
    upper = np.take_along_axis(ordered, np.ceil(place).astype(int), axis=1)
    # A young level is too rare to be a quantile.
    newest = values[:, -4:]
    newest = np.hstack([newest, (newest[:, 1:] + newest[:, :-1]) / 2])
    newest = np.where(np.isfinite(newest), newest, values[:, -1:])
    return np.hstack([lower + (upper - lower) * (place % 1), newest])


class _Fit:
    """One series with its fitted steps, and the shift, if any, that they amount to."""

    def __init__(self, row: int, values: Floats, noise: float, starts: list[int]) -> None:
        self.row, self.values, self.noise = row, values, noise
        self.edges = [int(np.isnan(values).sum()), *starts, len(values)]
        self.levels = [_middle(values[start:end]) for start, end in pairwise(self.edges)]

    def step(self, opens: int, least: float) -> Shift | None:
        """The net change since the window opened, or a step back from an established gain."""
        now = len(self.levels) - 1
        base = sum(start < opens for start in self.edges[1:-1])
        if base == now:
            return None
        rose = self.levels[now] - self.levels[now - 1] >= least
        settled = self.edges[now] - self.edges[now - 1] >= SETTLED
        if rose and settled and self.levels[now] - self.levels[base] < least:
            base = now - 1
        before, after = self.levels[base], self.levels[now]
        sign = math.copysign(1, after - before)
        first = now
        while first - 1 > base and sign * (self.levels[first - 1] - before) >= least:
            first -= 1
        old, new = self.edges[base + 1] - self.edges[base], self.edges[-1] - self.edges[now]
        sigmas = abs(after - before) / (self.noise * math.sqrt(1 / old + 1 / new))
        if abs(after - before) < least or sigmas < 3:
            return None
        return Shift(
            self.row, self.edges[first], before, after, sigmas, self.noise,
            confirmed=not self._comes_and_goes(),
        )  # fmt: skip

    def _comes_and_goes(self) -> bool:
        """Whether the series has visited its present level repeatedly, and for about as long."""
        past = self.values[self.edges[0] : self.edges[-2]]
        near = min(2 * self.noise, abs(self.levels[-1] - self.levels[-2]) / 4)
        there = np.abs(past - self.levels[-1]) <= near
        bounds = np.flatnonzero(np.diff(there, prepend=False, append=False))
        stays = bounds[1::2] - bounds[::2]
        return len(stays) >= 3 and self.edges[-1] - self.edges[-2] <= stays.max() + 1

    def jump(self, least: float) -> Shift | None:
        """Last values that stand out, but are too few for the fit to call them a step."""
        tail = self.values[self.edges[-2] :]
        for young in (3, 2, 1):
            if len(tail) > young:
                before, after = _middle(tail[:-young]), _middle(tail[-young:])
                error = self.noise * math.sqrt(1 / young + 1 / (len(tail) - young))
                each = tail[-young:].min() - before >= max(2 * self.noise, (after - before) / 2)
                # The noise of a short series is a cautious guess already.
                errors = _OUTLIER if len(tail) >= SETTLED else _NOTABLE
                if each and after - before >= max(2 * least, errors * error):
                    first, sigmas = len(self.values) - young, (after - before) / error
                    return Shift(
                        self.row, first, before, after, sigmas, self.noise, confirmed=False
                    )
        return None

    def undone(self, shift: Shift) -> int:
        """How many of the last values have left a risen level for the one before it."""
        if shift.after < shift.before:
            return 0
        line = min((shift.before + shift.after) / 2, shift.after - 3 * self.noise)
        return int(np.cumprod(self.values[shift.first :][::-1] < line).sum())

    def drift(self, opens: int, penalty: float, least: float, margin: float) -> Shift | None:
        """A ramp that reaches the window, where it costs `margin` less than the last steps do."""
        rises = np.diff(self.levels)
        best, most = None, margin
        for segment in reversed(range(len(rises))):
            if rises[segment] * rises[-1] < 0:
                break
            start = self.edges[segment]
            values = self.values[start:]
            if len(values) < _SHORTEST_DRIFT + 2:
                continue
            stairs = np.repeat(self.levels[segment:], np.diff(self.edges[segment:]))
            usable = np.abs(values - stairs) < (_OUTLIER + 1) * self.noise
            cost, onset, end, ramp = self._best_ramp(values, usable)
            # One step and one ramp have as many parameters; further steps pay.
            saving = self._cost(values - stairs) - cost + penalty * (len(rises) - segment - 1)
            if saving > most and abs(ramp[-1] - ramp[0]) >= 1.5 * least:
                sigmas = float(np.std(ramp) * math.sqrt(len(ramp)) / self.noise)
                before, after = float(ramp[0]), float(ramp[-1])
                most = saving
                best = Shift(
                    self.row, start + onset, before, after, sigmas, self.noise, drift=end - onset
                )
        return best if best and best.first + best.drift > opens else None

    def _best_ramp(
        self, values: Floats, usable: NDArray[np.bool_]
    ) -> tuple[float, int, int, Floats]:
        """Its cost, first and end columns, and curve. It goes on, unless it clearly ends."""
        length = len(values)
        stride = max(length // _RAMP_ENDS, 2)
        fits = []
        for end in (length, *range(length - _SHORTEST_DRIFT, _SHORTEST_DRIFT, -stride)):
            onset, ramp = _fit_ramp(values, usable, end)
            fits.append(
                (self._cost(values - ramp) + _COST_OF_AN_END * (end < length), onset, end, ramp)
            )
        return min(fits, key=lambda fit: fit[0])

    def _cost(self, residuals: Floats) -> float:
        return float(np.minimum((residuals / self.noise) ** 2, (_OUTLIER + 1) ** 2).sum() / 2)


def _middle(values: Floats) -> float:
    ordered = sorted(values.tolist())
    return float(ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2


def _fit_ramp(values: Floats, usable: NDArray[np.bool_], end: int) -> tuple[int, Floats]:
    """The least-squares curve that is flat, straight up to `end` and flat again; and its onset."""
    columns = np.minimum(np.arange(len(values)), end - 1)
    ramps = np.maximum(columns - columns[: end - _SHORTEST_DRIFT, None], 0.0)
    weights = usable / max(usable.sum(), 1)
    ramps -= (ramps @ weights)[:, None]
    mean = values @ weights
    covariances = ramps @ (weights * (values - mean))
    slopes = covariances / np.maximum(ramps**2 @ weights, 1e-12)
    best = int(np.argmax(slopes * covariances))
    return best + 1, mean + slopes[best] * ramps[best]

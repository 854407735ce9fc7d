"""Finds the spikes, steps and drift that the noise model cannot explain."""

import math
from dataclasses import dataclass

import numpy as np

from reports.detection import noise
from reports.detection.panel import (
    FEWEST_TO_POOL,
    LARGE,
    MAD_TO_SIGMA,
    RUNS_TO_BE_SURE,
    Context,
    Floats,
    Integers,
    Mask,
    Panel,
    cancel,
    forward_filled,
    median,
    since_last_value,
)

_OUTLIER = 3.5
"""The distance, in standard deviations, from which a value or a difference stands out."""

_RESEMBLES = 0.6
"""A step may have the same cause as others if it has this share of their size."""

_SHORTEST_DRIFT = 7
_DRIFT_ENDS = 12
_COST_OF_DRIFT = 4
"""The log odds against a ramp for having a slope to choose, as a step has a size."""

_BASE_ODDS = {
    Context.NOTHING: 200,
    Context.SAME_CODE: 60,
    Context.SAME_COMMIT: 18,
    Context.UNKNOWN: 18,
    Context.NEW_CODE: 0.5,
    Context.NEW_ENVIRONMENT: 3,
}
"""The odds against a step in a series that is watched alone."""

_LEAST_ODDS_ONCE_LASTED = 2
_PLACES_IN_A_WINDOW = 6


@dataclass(frozen=True)
class Ramp:
    """A drift: the level is flat before the column `first`, and again from the column `end`."""

    first: int
    end: int
    size: float


@dataclass(frozen=True)
class Segmentation:
    spikes: Floats
    """How far each spike lies from its neighbours, and 0 for other values."""
    steps: Mask
    """The first values of new levels."""
    scan: noise.Scan
    exposure: Integers
    """How many series had the same context in the same run, and could raise a false alarm there."""
    ramps: dict[int, Ramp]
    noise: Floats
    """Each series' standard deviation from run to run."""


def segment(panel: Panel) -> Segmentation:
    """Fit the noise and the steps in turn, starting from the differences that stand out."""
    sigma = _rough_noise(panel)
    spikes = find_spikes(panel.values, sigma)
    spikes[_brief_gains(panel, spikes, sigma)] = 0
    values = np.where(spikes == 0, panel.values, np.nan)
    abrupt = np.isfinite(_jumps(values, sigma))
    # A step that a spike hides in its first run is placed at the next value.
    contexts = np.maximum(panel.contexts, np.roll(panel.contexts * (spikes != 0), 1, axis=1))
    groups = (panel.runs + 1) * len(Context) + contexts
    exposure = np.bincount(groups.ravel())[groups]
    required = _required_evidence(contexts, exposure)

    least_scale = math.sqrt(2) * panel.least_noise
    prior = noise.Prior(np.maximum(math.sqrt(2) * panel.assumed_noise, least_scale))
    steps = abrupt
    # Steps that are only probable are fitted at first, or many of them would pass for wander.
    probable = np.minimum(required, _required_once_lasted(contexts, exposure, panel.busy, spikes))
    probable = np.minimum(probable, math.log(3 * values.shape[1]))
    for _ in range(2):
        prior = noise.fit_prior(noise.residuals(values, steps), prior, least_scale)
        steps, scan = _search(values, _without_last(steps), prior, probable)
    prior = noise.fit_prior(noise.residuals(values, steps), prior, least_scale)
    # One cause often hits many series, so a step needs less evidence where others agree with it.
    company = _company(steps, np.nan_to_num(scan.size), groups)
    # A series that did not change is as likely to fall as to rise, so where nearly all move one
    # way, few are left that could raise a false alarm (Storey's estimator).
    rises = np.bincount(groups.ravel(), (scan.size > 0).ravel())[groups].astype(np.intp)
    falls = np.bincount(groups.ravel(), (scan.size < 0).ravel())[groups].astype(np.intp)
    exposure = np.minimum(exposure, 2 * np.minimum(rises, falls) + 2)
    required = _required_evidence(contexts, exposure)
    once_lasted = _required_once_lasted(contexts, exposure, panel.busy, spikes)
    lenient = np.minimum(required - np.log1p(company), once_lasted - np.log(np.maximum(company, 1)))
    steps, scan = _search(values, steps, prior, lenient)

    fit = noise.residuals(values, steps)
    variance = (prior.degrees * prior.scale**2 + fit.squares[0]) / (prior.degrees + fit.count)
    ramps = _find_ramps(values, steps, steps & abrupt, prior, required, panel.threshold)
    return Segmentation(spikes, steps, scan, exposure, ramps, np.sqrt(variance / 2))


def find_spikes(values: Floats, sigma: Floats) -> Floats:
    """A Hampel filter, which finds one or two outliers in a row and leaves steps alone.

    The first and last values are never spikes, since nothing shows that they did not last.
    """
    padded = np.pad(values, ((0, 0), (3, 3)), constant_values=np.nan)
    around = np.lib.stride_tricks.sliding_window_view(padded, 7, axis=1)
    balanced = np.where(np.isfinite(around[..., ::-1]), around, np.nan)
    excess = values - median(balanced[..., 1:-1])
    stands_out = np.abs(excess) > _OUTLIER * sigma[:, None]
    # Beside a step, the median may come from the other level. A spike stands out from both,
    # and not by much less than they differ: that may be the very value that places the step.
    before, after = median(around[..., :3]), median(around[..., 4:])
    apart = np.abs(after - before) * np.where(excess > 0, 0.6, 1)
    least = np.maximum((_OUTLIER - 0.5) * sigma[:, None], apart)
    for level in (before, after):
        stands_out &= np.sign(excess) * (values - level) > least
    return np.where(stands_out, excess, 0)


def _brief_gains(panel: Panel, spikes: Floats, sigma: Floats) -> Mask:
    """The dips that a commit made, which are short levels and no outliers.

    Such a dip is large and comes with new code, or it undoes the series' last jump, as when a
    regression is fixed for a night or two.
    """
    last_jump = forward_filled(_jumps(np.where(spikes == 0, panel.values, np.nan), sigma))
    begins = (spikes <= -LARGE) & (panel.contexts == Context.NEW_CODE)
    begins |= (spikes < 0) & cancel(spikes, last_jump) & (panel.contexts >= Context.UNKNOWN)
    return np.asarray((begins | np.roll(begins, 1, axis=1)) & (spikes < 0))


def _jumps(values: Floats, sigma: Floats) -> Floats:
    """Each value's difference from the previous one where that stands out, and NaN elsewhere."""
    differences = since_last_value(values)
    stands_out = np.abs(differences) > _OUTLIER * math.sqrt(2) * sigma[:, None]
    return np.where(stands_out, differences, np.nan)


def _rough_noise(panel: Panel) -> Floats:
    """A standard deviation for each series that its steps and spikes hardly affect."""
    sizes = MAD_TO_SIGMA * np.abs(np.diff(panel.values, axis=1)) / math.sqrt(2)
    own, lengths = median(sizes), panel.lengths
    typical = panel.assumed_noise
    if len(own) >= FEWEST_TO_POOL:
        typical = np.full(len(own), median(sizes.ravel()))
        if np.median(lengths) <= 3:  # Most of so few differences may be real changes.
            typical = np.minimum(typical, panel.assumed_noise)
    # The median of a few differences is uncertain, so it moves towards the typical one.
    doubt = 1 + 3 / np.sqrt(lengths)
    seasoned = np.clip(typical, own / np.sqrt(doubt), own * doubt)
    return np.asarray(np.maximum(np.where(lengths > 5, seasoned, typical), panel.least_noise))


def _required_evidence(contexts: Integers, exposure: Integers) -> Floats:
    """It grows with the number of series, so that the number of false alarms does not."""
    base = np.array([_BASE_ODDS[context] for context in Context])[contexts]
    # Runs with a known cause are fewer, so each can take a larger share of the false alarms.
    causes = [contexts == Context.NEW_ENVIRONMENT, contexts == Context.NEW_CODE]
    return np.asarray(np.log(base + exposure * np.select(causes, [0.05, 0.5], 1)))


def _required_once_lasted(
    contexts: Integers, exposure: Integers, busy: Mask, spikes: Floats
) -> Floats:
    """The lower bar for a step that has lasted, where no hash tells whether the code changed.

    As in a group sequential test, the first looks at a step are strict and the last is lenient.
    A short history has fewer places for such a step, so each takes more of the false alarms.
    A busy machine gets no leniency, or its noise would be fitted as steps.
    """
    places = contexts.shape[1] - RUNS_TO_BE_SURE
    first_runs = np.arange(contexts.shape[1]) - np.roll(spikes > 0, 1, axis=1)
    lasted = (first_runs <= places) & (contexts == Context.UNKNOWN) & ~busy
    odds = np.maximum(exposure, _LEAST_ODDS_ONCE_LASTED) * np.clip(
        places / _PLACES_IN_A_WINDOW, 0.1, 1
    )
    return np.where(lasted, np.log(odds), np.inf)


def _company(steps: Mask, sizes: Floats, groups: Integers) -> Floats:
    """The net number of other steps in each value's group, if a step there would resemble them."""

    def of_others(amounts: Floats) -> Floats:
        own = np.where(steps, amounts, 0)
        return np.asarray(np.bincount(groups.ravel(), own.ravel())[groups] - own)

    count = np.abs(of_others(np.sign(sizes)))
    usual = of_others(sizes) / np.maximum(count, 1)
    return np.where(sizes * usual > _RESEMBLES * usual**2, count, 0)


def _without_last(steps: Mask) -> Mask:
    """Drops each series' last step, so that the search can put it back in a better place."""
    return np.asarray(steps & (steps[:, ::-1].cumsum(axis=1)[:, ::-1] > 1))


def _search(
    values: Floats, steps: Mask, prior: noise.Prior, required: Floats
) -> tuple[Mask, noise.Scan]:
    """Greedily add or remove one step in each series, until no such move improves any."""
    steps = steps.copy()
    result = noise.Scan(*np.empty((3, *values.shape)))
    rows = np.arange(len(values))
    while len(rows):
        scan = noise.scan(values[rows], steps[rows], prior.of(rows))
        result.evidence[rows], result.size[rows] = scan.evidence, scan.size
        result.error[rows] = scan.error
        margin = np.nan_to_num(scan.evidence - required[rows])
        # The slack exceeds the error of the evidence, so that no two moves undo each other.
        gain = np.where(steps[rows], -margin - 0.5, margin)
        improves = gain.max(axis=1) > 0
        rows, columns = rows[improves], gain.argmax(axis=1)[improves]
        steps[rows, columns] ^= True
    return steps, result


def _find_ramps(
    values: Floats,
    steps: Mask,
    abrupt: Mask,
    prior: noise.Prior,
    required: Floats,
    threshold: float,
) -> dict[int, Ramp]:
    """The series in which one ramp explains the values since the last abrupt step best."""
    length = values.shape[1]
    if length < _SHORTEST_DRIFT + 2:
        return {}
    recent = abrupt[:, ::-1].cumsum(axis=1)[:, ::-1] - abrupt == 0
    shapes, spans = _ramp_shapes(length)
    best, sizes = _best_shapes(np.where(recent, values, np.nan), shapes, spans)
    rows = np.flatnonzero(np.abs(sizes) >= 1.5 * threshold)
    if not len(rows):
        return {}

    kept = steps & (abrupt | ~recent)
    replaced = (steps & ~kept)[rows]
    prior = prior.of(rows)
    flattened = values[rows] - sizes[rows, None] * shapes[best[rows]]
    as_ramp = noise.residuals(flattened, kept[rows]).log_likelihood(prior)
    as_ramp -= _COST_OF_DRIFT + median(np.where(recent, required, np.nan)[rows])
    as_steps = noise.residuals(values[rows], steps[rows]).log_likelihood(prior)
    as_steps -= (required[rows] * replaced).sum(axis=1)
    # A step names a commit, so a ramp has to fit clearly better to take its place.
    return {
        int(row): Ramp(int(spans[best[row], 0]), int(spans[best[row], 1]), float(sizes[row]))
        for row in rows[as_ramp > as_steps + 2 * replaced.any(axis=1)]
    }


def _ramp_shapes(length: int) -> tuple[Floats, Integers]:
    """Curves that rise from 0 to 1, and the first and end columns of each one's rise."""
    ends = [length, *range(length - _SHORTEST_DRIFT, 0, -max(length // _DRIFT_ENDS, 2))]
    stride = max(length // 60, 1)
    spans = np.array(
        [(first, end) for end in ends for first in range(end - _SHORTEST_DRIFT, 0, -stride)]
    )
    first, end = spans[:, :1], spans[:, 1:]
    return np.clip((np.arange(length) - first + 1) / (end - first), 0, 1), spans


def _best_shapes(values: Floats, shapes: Floats, spans: Integers) -> tuple[Integers, Floats]:
    """For each series, the shape of the least-squares fit and its size; 0 if none has room."""
    present = np.isfinite(values).astype(float)
    count = present.sum(axis=1, keepdims=True)
    centred = np.nan_to_num(values - np.nansum(values, axis=1, keepdims=True) / count)
    covariance = centred @ shapes.T
    variance = present @ (shapes**2).T - (present @ shapes.T) ** 2 / count
    has_room = spans[:, 0] > present.argmax(axis=1)[:, None]
    sizes = has_room * covariance / np.maximum(variance, 1e-9)
    # A ramp counts as going on, unless one that has ended fits clearly better.
    unexplained = (centred**2).sum(axis=1, keepdims=True) - sizes * covariance
    ended = spans[:, 1] < values.shape[1]
    best = (unexplained * (1 + ended * 8 / count)).argmin(axis=1)
    return best, sizes[np.arange(len(values)), best]

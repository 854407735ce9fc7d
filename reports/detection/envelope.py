"""Finds the series that have left the range of their earlier values, with no model of the noise.

Noise that is bounded, as when a machine switches between two speeds, has far lighter tails than
`noise` assumes, and the middle of a series' range shows its level better than the mean does. The
bar for a rise above that middle comes from the falls below it, which only noise and gains produce.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from reports.detection.panel import RUNS_TO_BE_SURE, Floats, Integers

_REACH = 20
"""The most values that make up a range."""

_TAIL = 10
"""The number of the largest falls from which the tail of the noise is estimated."""

_TOLERATED = 0.02
"""The expected number of false alarms in a run."""


@dataclass(frozen=True)
class Departure:
    row: int
    column: int
    size: float
    """The distance from the middle of the old range to the middle of the new one."""
    before: int
    """The number of values in that range."""


def departures(values: Floats, exposure: Integers, least: float) -> list[Departure]:
    """For each series that has one, the rise after which every value lies above the old range.

    Rises that are smaller than `least` are left to the noise model.
    """
    places = values.shape[1] - RUNS_TO_BE_SURE + 1
    if places < 3:
        return []
    padded = np.pad(values, ((0, 0), (_REACH, 0)), constant_values=np.nan)
    earlier = sliding_window_view(padded, _REACH, axis=1)[:, :places]
    low, high = np.fmin.reduce(earlier, axis=2), np.fmax.reduce(earlier, axis=2)
    counts = np.isfinite(earlier).sum(axis=2)
    later = sliding_window_view(values, RUNS_TO_BE_SURE, axis=1)
    rises = np.where(counts >= 2, (later.min(axis=2) + later.max(axis=2) - low - high) / 2, np.nan)

    falls = -rises[np.isfinite(rises)]
    if len(falls) < 20 * _TAIL:
        return []
    bar = np.maximum(_bar(falls, exposure[:, :places]), least)

    lowest_since = np.fmin.accumulate(values[:, ::-1], axis=1)[:, ::-1][:, :places]
    clearance = lowest_since - high
    # A range that is much wider than the bar holds an earlier step, and its middle is no level.
    clearance *= (rises > bar) & (clearance > bar / 4) & (high - low < 1.5 * bar)
    clearance = np.nan_to_num(clearance)
    rows = np.flatnonzero(clearance.max(axis=1) > 0)
    return [
        Departure(row, column, float(rises[row, column]), int(counts[row, column]))
        for row, column in zip(rows.tolist(), clearance[rows].argmax(axis=1).tolist(), strict=True)
    ]


def _bar(falls: Floats, exposure: Integers) -> Floats:
    """The size that noise seldom reaches in any of `exposure` series (peaks over threshold).

    The largest falls exceed the next one by amounts that are about exponential. Where only a few
    falls are switches of speed, that tail is far too long, so the largest fall limits it.
    """
    base, *peaks = np.sort(falls)[-_TAIL - 1 :]
    expected_at_base = exposure * _TAIL / len(falls)
    reach = np.log(np.maximum(expected_at_base / _TOLERATED, math.e))
    return np.asarray(np.minimum(base + (np.mean(peaks) - base) * reach, 1.5 * peaks[-1]))

"""Separates what all series on a machine do together from what each does alone."""

from dataclasses import replace

import numpy as np
import pandas as pd

from reports.detection.panel import (
    FEWEST_TO_POOL,
    MAD_TO_SIGMA,
    Context,
    Floats,
    Integers,
    Mask,
    Panel,
    cancel,
    median,
    since_last_value,
)

_ASSUMED_NOISE = 0.02
"""Of the common level, from run to run."""

_TOGETHER_SIGMAS = 3
_ALONE_SIGMAS = 4

_LEVEL_RUNS = 21
"""The number of runs around each one that give the machine's usual level there."""


def split_common(panel: Panel) -> tuple[Panel, Panel | None]:
    """The panel without its common level, and that level as a panel of one series.

    The level follows the series whose code did not change, where there are enough of them.
    A commit that slows most models then stays in those models' series.
    """
    present = panel.runs >= 0
    # A rerun holds the series that looked slow, which are no fair sample of the machine.
    counts = np.bincount(panel.runs[present & ~panel.reruns], minlength=1)
    runs = np.flatnonzero(counts >= FEWEST_TO_POOL)
    if not panel.timing or len(runs) < 2:
        return panel, None

    # From here on there is a column for each of `runs`.
    used = np.isin(panel.runs, runs)
    cells = np.nonzero(used)[0], np.searchsorted(runs, panel.runs[used])
    values = np.full((len(panel.values), len(runs)), np.nan)
    contexts = np.full(values.shape, -1)
    values[cells], contexts[cells] = panel.values[used], panel.contexts[used]
    new_code = contexts == Context.NEW_CODE
    set_aside = new_code & (((contexts >= 0) & ~new_code).sum(axis=0) >= FEWEST_TO_POOL)
    levels = _median_polish(values, set_aside)

    voters = np.where(set_aside, -1, contexts).T
    common = replace(
        panel,
        values=levels[None],
        runs=runs[None],
        contexts=np.array([[np.bincount(each[each >= 0]).argmax() for each in voters]]),
        reruns=np.zeros((1, len(runs)), bool),
        busy=np.isin(runs, panel.runs[panel.busy])[None],
        assumed_noise=np.array([_ASSUMED_NOISE]),
        least_noise=panel.least_noise.min(keepdims=True),
        is_common_level=True,
    )
    # A run that is too small to show the machine's level is given that of the runs before it.
    usual = pd.Series(levels).rolling(3, min_periods=1).median().to_numpy()
    latest = np.maximum(np.searchsorted(runs, panel.runs, side="right") - 1, 0)
    own = panel.values - np.where(used, levels[latest], usual[latest])
    return replace(panel, values=own), common


def jitter(common: Panel, steps: Mask, runs: Integers) -> Floats:
    """How far the machine was from its usual level in each of `runs`, where `steps` begin levels.

    It is 0 unless the history shows an unsteady machine, so that levels are reported as measured.
    """
    values = pd.Series(common.values[0], common.runs[0])
    windows = values.groupby(steps.cumsum()).rolling(_LEVEL_RUNS, min_periods=1, center=True)
    away = values - windows.median().to_numpy()
    if len(away) < FEWEST_TO_POOL or MAD_TO_SIGMA * away.abs().median() < common.threshold / 2:
        return np.zeros(runs.shape)
    return np.asarray(away.reindex(runs.ravel(), fill_value=0)).reshape(runs.shape)


def turbulence(panel: Panel, noise: Floats) -> Floats:
    """By run, how many times their usual `noise` most series moved, in most runs around it.

    A commit that changes many series by different amounts does so in one run only.
    """
    moves = np.abs(np.diff(panel.values, axis=1)) / noise[:, None]
    by_run = pd.Series(moves.ravel()).groupby(panel.runs[:, 1:].ravel())
    typical = by_run.median()[by_run.count() >= FEWEST_TO_POOL]
    factors = typical.rolling(5, min_periods=3, center=True).median() / typical.median()
    return np.asarray(factors.reindex(range(panel.runs.max() + 1)).fillna(1))


def _median_polish(values: Floats, new_code: Mask) -> Floats:
    """Each column's level, where a row keeps one offset from it until the row moves by itself."""

    def by_column(deviations: Floats) -> Floats:
        columns = (column[np.isfinite(column)] for column in deviations.T)
        return np.array([majority_value(column) if len(column) else 0 for column in columns])

    moves = since_last_value(values)
    common_moves = by_column(np.where(new_code, np.nan, moves))
    levels = common_moves.cumsum()

    # The errors of the common moves add up, and only long stretches can correct that.
    starts = _moved(moves - common_moves, new_code) | (np.arange(values.shape[1]) == 0)
    stretches = starts.cumsum()
    for _ in range(2):
        offsets = pd.Series((values - levels).ravel()).groupby(stretches)
        # A value that is alone in its stretch agrees with any level.
        centres = offsets.transform("median").where(offsets.transform("count") > 1)
        levels += by_column(values - levels - centres.to_numpy().reshape(values.shape))
    return levels


def _moved(moves: Floats, new_code: Mask) -> Mask:
    """Where a row took a step of its own, or new code moved a column's rows on average."""
    sigma = MAD_TO_SIGMA * median(np.abs(moves).ravel())
    stands_out = np.abs(moves) > _ALONE_SIGMAS * sigma
    returns = cancel(moves, np.roll(moves, 1, axis=1))
    spiked = stands_out & (returns | np.roll(returns, -1, axis=1))
    count = np.maximum(new_code.sum(axis=0), 1)
    others = np.maximum((np.isfinite(moves) & ~new_code).sum(axis=0), 1)
    mean = np.nansum(moves * (new_code & ~spiked), axis=0) / count
    together = np.abs(mean) > _TOGETHER_SIGMAS * sigma * np.sqrt(1 / count + 1 / others)
    return np.asarray((stands_out & ~spiked) | (new_code & together))


def majority_value(values: Floats) -> float:
    """The centre of the largest cluster. Unlike the median, a large minority does not move it."""
    ordered = np.sort(values)
    half = len(ordered) // 2
    widths = ordered[half:] - ordered[: len(ordered) - half]
    start = int(widths.argmin())
    centre = (ordered[start] + ordered[start + half]) / 2
    # Few values may lie close together by chance, so the reach is wider for them.
    reach = MAD_TO_SIGMA * widths[start] / 2 * (1.5 + 20 / len(ordered))
    return float(ordered[np.abs(ordered - centre) <= reach].mean())

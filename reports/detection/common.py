"""Separates what all series on a machine do together from what each does alone."""

from dataclasses import replace

import numpy as np
import pandas as pd

from reports.detection.panel import FEWEST_TO_POOL, MAD_TO_SIGMA, Context, Floats, Mask, Panel

_ASSUMED_NOISE = 0.02
"""Of the common level, from run to run."""


def split_common(panel: Panel) -> tuple[Panel, Panel | None]:
    """The panel without its common level, and that level as a panel of one series.

    The level is measured on the series whose code did not change, where there are enough of them.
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
    )
    # A run that is too small to show the machine's level is given that of the runs before it.
    usual = pd.Series(levels).rolling(3, min_periods=1).median().to_numpy()
    latest = np.maximum(np.searchsorted(runs, panel.runs, side="right") - 1, 0)
    own = panel.values - np.where(used, levels[latest], usual[latest])
    return replace(panel, values=own), common


def _median_polish(values: Floats, restarts: Mask) -> Floats:
    """Each column's level, where a row keeps one offset from it between its `restarts`."""

    def by_column(deviations: Floats) -> Floats:
        columns = (column[np.isfinite(column)] for column in deviations.T)
        return np.array([majority_value(column) if len(column) else 0 for column in columns])

    filled = pd.DataFrame(values).ffill(axis=1).to_numpy()
    moves = np.where(restarts[:, 1:], np.nan, values[:, 1:] - filled[:, :-1])
    levels = np.append(0, by_column(moves).cumsum())

    starts = restarts | (np.arange(values.shape[1]) == 0)
    stretches = starts.cumsum()
    for _ in range(2):
        offsets = pd.Series((values - levels).ravel()).groupby(stretches)
        # A value that is alone in its stretch agrees with any level.
        centres = offsets.transform("median").where(offsets.transform("count") > 1)
        levels += by_column(values - levels - centres.to_numpy().reshape(values.shape))
    return levels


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

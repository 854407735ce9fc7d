"""Turns result rows into the matrices that change-point detection reads."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from reports.detection.panel import (
    LEAST_NOISE,
    RUNS_TO_BE_SURE,
    Context,
    Floats,
    Integers,
    Mask,
    Panel,
)
from reports.detection.shifts import SETTLED
from reports.environment import contexts
from reports.metrics import Metric, Noise

_LARGEST = 1e100
"""The error of a wrong answer may be any double, and a ratio of two values has to stay finite."""

_LEAST_NOISE_OF_SAMPLES = 0.02
"""Samples come from one process, and miss what differs between one process and the next."""

_DELAYED = 1.15
"""A median that is this much further above the fastest sample than in a calm run was delayed."""

_DISTURBED = 1.6
"""A median this many times the fastest sample shows that other work took the processor."""

_BUSY_SHARE = 0.2
"""A run in which this share of the jobs were disturbed had a busy machine."""


@dataclass(frozen=True)
class Layout:
    """A panel, and where its values came from."""

    panel: Panel
    places: Integers
    """Each value's position in the frame, or -1."""
    offsets: Floats
    """What was added to each series' values before their logarithm was taken."""


def lay_out(frame: pd.DataFrame, lines: "pd.Series[int]", metric: Metric, noise: Noise) -> Layout:
    """`lines` numbers the series of the rows to use, and is indexed by their positions."""
    line = pd.factorize(lines)[0]
    age = lines.groupby(line).cumcount(ascending=False).to_numpy()
    places = np.full((line.max() + 1, age.max() + 1), -1, np.intp)
    places[line, -1 - age] = lines.index
    present = places >= 0

    def matrix(column: str) -> Floats:
        return np.where(present, frame[column].to_numpy(float)[places], np.nan)

    precisions = frame["precision"].iloc[places[:, -1]].astype(object)
    offsets: Floats = np.array(precisions.map(metric.negligible).fillna(1e-9), np.float64)
    measured = matrix(metric.column).clip(max=_LARGEST) + offsets[:, None]
    values, context = np.log(measured), contexts(frame, places)

    young = present.sum(axis=1) < SETTLED
    assumed = np.full(len(places), noise.relative)
    if noise.fastest:
        spread = (values - np.log(matrix(noise.fastest) + offsets[:, None])).clip(min=0)
        values -= disturbance(spread, context)
        # The fastest of some dozens of samples lies about two standard deviations below the median.
        from_samples = np.maximum(np.fmin.reduce(spread, axis=1) / 2, _LEAST_NOISE_OF_SAMPLES)
        assumed = np.where(young & np.isfinite(from_samples), from_samples, assumed)
    absolute = np.where(young, noise.absolute / np.nanmin(measured, axis=1), 0)
    panel = Panel(
        values=values,
        runs=np.where(present, frame["order"].to_numpy()[places], -1),
        contexts=context,
        reruns=present & frame["rerun_of"].notna().to_numpy()[places],
        busy=present & _in_busy_run(frame, lines, noise)[places],
        assumed_noise=assumed,
        least_noise=absolute.clip(LEAST_NOISE, 0.35),
        threshold=math.log(metric.threshold),
        timing=noise.timing,
        sampled=bool(noise.fastest),
        of_generated_code=noise.of_generated_code,
    )
    return Layout(panel, places, offsets)


def disturbance(spread: Floats, context: Integers) -> Floats:
    """How much other work added to each median, given its distance from the fastest sample.

    All are logarithms. A busy machine delays most calls but seldom all of them, so the distance
    grows beyond that of the series' calmest run. Slower code delays the fastest call too.
    """
    excess = np.nan_to_num(spread - np.fmin.reduce(spread, axis=1, keepdims=True))
    disturbed = excess > math.log(_DELAYED)
    # Code that delays only some calls shows as a calm series that is disturbed ever since.
    first, rows = disturbed.argmax(axis=1), np.arange(len(spread))
    lasting = disturbed.sum(axis=1) == disturbed.shape[1] - first
    lasting &= disturbed.sum(axis=1) >= RUNS_TO_BE_SURE
    was_calm = (np.isfinite(spread) & ~disturbed).sum(axis=1) >= SETTLED
    by_the_code = lasting & was_calm & (context[rows, first] >= Context.UNKNOWN)
    return np.where(disturbed & ~by_the_code[:, None], excess, 0)


def _in_busy_run(frame: pd.DataFrame, lines: "pd.Series[int]", noise: Noise) -> Mask:
    rows = frame.loc[lines.index, ["order", "latency_ms", "latency_min_ms"]].dropna()
    spread = rows["latency_ms"] / rows["latency_min_ms"]
    disturbed = spread > _DISTURBED
    if not noise.fastest:  # Nothing corrects such a metric, so a light load spoils it too.
        disturbed |= spread > _DELAYED * spread.groupby(lines).transform("min")
    shares = disturbed.groupby(rows["order"]).mean()
    return frame["order"].isin(shares.index[shares >= _BUSY_SHARE]).to_numpy()

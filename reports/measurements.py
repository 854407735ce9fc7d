"""Changes in what is measured: accuracy, compile time, latency, and the program's own figures."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from reports.findings import Change, Confidence, Kind, Run
from reports.rows import Row, Series, indexed, latest
from reports.shifts import RUNS_TO_BE_SURE, SETTLED, Floats, Shift, estimate_noise, find_shifts

_LARGEST = 1e100
"""The error of garbage may be any double, and a ratio of two values has to stay finite."""

_LEAST_NOISE = 0.005
_LEAST_NOISE_OF_SAMPLES = 0.02
"""Samples come from one process, and miss what differs between one process and the next."""


@dataclass(frozen=True, kw_only=True)
class Noisy:
    """A measurement that varies from run to run."""

    kind: Kind
    column: str
    least: float
    """The smallest ratio worth telling."""
    prior: float
    """Relative noise to assume of a series with no history."""
    jitter: float = 0
    """Absolute noise to assume of such a series as well. History shows how much is real."""
    negligible: Mapping[str, float] = field(default_factory=dict)
    """By precision: values well below this are all the same."""
    conditions: tuple[str, ...]
    """Columns that must agree with the latest row's, for a value to be comparable."""


NOISY = [
    Noisy(
        kind=Kind.ACCURACY,
        column="rel_error",
        least=2,
        prior=0.15,
        negligible={"fp32": 2e-6, "fp16": 1e-4},
        conditions=("status", "reference"),
    ),
    Noisy(
        kind=Kind.COMPILE_TIME,
        column="compile_s",
        least=1.05,
        prior=0.05,
        jitter=0.05,
        conditions=("cores",),
    ),
    Noisy(
        kind=Kind.LATENCY,
        column="latency_ms",
        least=1.05,
        prior=0.04,
        jitter=0.01,
        conditions=("cores",),
    ),
]

EXACT = [
    (Kind.PROGRAM_SIZE, "program_size", 1.05),
    (Kind.RECOMPILES, "recompiles", 1),
    (Kind.SPILLS, "spills", 1),
]
"""Figures that the same compiler repeats exactly, with the ratio that they must exceed."""


def measurement_changes(frame: pd.DataFrame) -> Iterator[Change]:
    """Changes in series that work. Those of a wrong answer's error count too."""
    works = ~frame.groupby("series")["failed"].transform("last")
    working = works & ~frame["failed"]
    for metric in NOISY:
        usable = working
        if metric.kind is Kind.ACCURACY:
            usable = frame["status"].isin(["pass", "inaccurate"])
        for name in metric.conditions:
            usable = usable & _as_in_latest_row(frame, name)
        yield from _news(frame, _measured(frame, usable, metric.column), metric)
    for kind, column, least in EXACT:
        yield from _exact_changes(frame, _measured(frame, working, column), kind, least)


def _as_in_latest_row(frame: pd.DataFrame, name: str) -> "pd.Series[bool]":
    codes = pd.Series(pd.factorize(frame[name])[0], frame.index)
    newest = codes.where(codes >= 0).groupby(frame["series"]).transform("last")
    return (codes == newest) | (codes < 0)


def _measured(frame: pd.DataFrame, usable: "pd.Series[bool]", column: str) -> pd.DataFrame:
    """The usable values of the series that have two or more, the last of them in the window."""
    rows = frame[["series", "inside"]].assign(value=frame[column])
    rows = rows[usable & np.isfinite(rows["value"]) & (rows["value"] >= 0)]
    inside = rows.groupby("series")["inside"]
    return pd.DataFrame(rows[inside.transform("last") & (inside.transform("size") > 1)])


def _news(frame: pd.DataFrame, rows: pd.DataFrame, metric: Noisy) -> list[Change]:
    """The changes that began in the window, and the steps that were in doubt when it opened.

    A step may be a suspect for as long as a short window holds its first run. Without the second
    sort, a report on each night alone would never call it a regression.
    """
    window = set(frame.loc[frame["inside"], "run"].unique())
    news: list[Change] = []
    older: list[Change] = []
    for change in _noisy_changes(frame, rows, metric):
        if change.drift or change.first_changed.name in window:
            news.append(change)
        elif change.worse:
            older.append(change)
    if not older:
        return news
    baseline = rows[~rows["inside"]]
    lately = baseline.groupby("series").cumcount(ascending=False) < SETTLED
    then = _noisy_changes(frame, baseline.assign(inside=lately), metric)
    told = {change.series for change in then if change.worse and change.confirmed}
    return [*news, *(change for change in older if change.series not in told)]


def _noisy_changes(frame: pd.DataFrame, rows: pd.DataFrame, metric: Noisy) -> Iterator[Change]:
    if rows.empty:
        return
    places = _as_matrix(rows)
    newest = frame.loc[places[:, -1]]
    offset = newest["precision"].astype(object).map(metric.negligible).fillna(1e-9).to_numpy(float)
    present = places >= 0
    measured = frame[metric.column].to_numpy()[places].clip(max=_LARGEST)
    raw = np.where(present, measured, np.nan) + offset[:, None]
    values = np.log(raw)
    opens = places.shape[1] - rows.groupby("series", sort=False)["inside"].sum().to_numpy(np.intp)

    young = present.sum(axis=1) < SETTLED
    floor = np.where(young, metric.jitter / np.nanmin(raw, axis=1), 0).clip(_LEAST_NOISE, 0.35)
    prior = np.full(len(places), metric.prior)
    if metric.kind is Kind.LATENCY:
        prior[young] = [_spread(each, metric.prior) for each in newest["latency_samples_ms"][young]]
    noise = estimate_noise(values, prior, floor)

    shifts = find_shifts(values, noise, opens, math.log(metric.least))
    ends = [places[shift.row, [shift.first - 1, shift.first, -1]] for shift in shifts]
    found = indexed(frame.loc[np.unique(np.array(ends, int))])
    for shift, (before, first, now) in zip(shifts, ends, strict=True):
        if shift.undone > 1 or (shift.undone and found[now]["rerun_of"]):
            continue  # It is mended. One quick run of a sweep may be luck, and leaves a suspect.
        runs = int(present[shift.row, : shift.first].sum()), places.shape[1] - shift.first
        yield _describe(
            metric, shift, offset[shift.row], runs, found[before], found[first], found[now]
        )


def _as_matrix(rows: pd.DataFrame) -> NDArray[np.intp]:
    """Row labels, one series to a line, aligned at the right; -1 pads."""
    line = pd.factorize(rows["series"])[0]
    back = rows.groupby("series").cumcount(ascending=False).to_numpy()
    places = np.full((line.max() + 1, back.max() + 1), -1, np.intp)
    places[line, -1 - back] = rows.index
    return places


def _spread(samples: object, otherwise: float) -> float:
    """The relative scatter of one run's latency samples."""
    if not isinstance(samples, list) or len(samples) < 3:
        return otherwise
    logs: Floats = np.log(np.maximum(samples, 1e-9))
    lower, upper = np.quantile(logs, [0.25, 0.75])
    return max(float(upper - lower) / 1.35, _LEAST_NOISE_OF_SAMPLES)


def _describe(
    metric: Noisy,
    shift: Shift,
    offset: float,
    runs: tuple[int, int],
    old: Row,
    first: Row,
    now: Row,
) -> Change:
    before, after = runs
    established = before >= SETTLED and after >= RUNS_TO_BE_SURE
    evidence = [f"{shift.sigmas:.0f} sigma, noise {shift.noise:.1%}"]
    confirmed = shift.confirmed
    if shift.drift:
        confidence = Confidence.HIGH
        rate = math.expm1((shift.after - shift.before) / shift.drift)
        evidence = [f"drift of {rate:+.1%} a run", *evidence, f"over {shift.drift} runs"]
    else:
        confidence = Confidence.MEDIUM if max(before, after) >= 3 else Confidence.LOW
        confidence = Confidence.HIGH if established else confidence
        evidence.append(f"{before} run{'s' * (before > 1)} before and {after} after")
    if not shift.drift and (alibi := _alibi(metric, shift, old, now)):
        # The runtime, a driver or the node may still be at fault, but only time can show that.
        evidence.append(alibi)
        confirmed &= after >= RUNS_TO_BE_SURE
    if shift.undone:
        confirmed = False
        evidence.insert(0, "the latest run is back down")
    elif now["rerun_of"] and after > 1:
        confirmed = True
        evidence.append("repeated in a rerun")
    return Change(
        series=Series.of(now),
        kind=metric.kind,
        worse=shift.after > shift.before,
        before=_rounded(math.exp(shift.before) - offset, offset),
        after=_rounded(math.exp(shift.after) - offset, offset),
        last_unchanged=Run.of(old),
        first_changed=Run.of(first),
        confidence=confidence if confirmed else Confidence.LOW,
        confirmed=confirmed,
        drift=bool(shift.drift),
        detail="; ".join(evidence),
        source=now["source"],
    )


def _alibi(metric: Noisy, shift: Shift, old: Row, now: Row) -> str | None:
    """A reason to think that a busy node changed this time, and the engine did not."""
    factor = math.exp(abs(shift.after - shift.before))
    # A slow pass leaves the code as it was, and a busy node seldom trebles a compile.
    if metric.kind is Kind.ACCURACY or (metric.kind is Kind.COMPILE_TIME and factor > 3):
        return None
    if now["code_hash"]:
        return "the generated code is unchanged" if now["code_hash"] == old["code_hash"] else None
    return "the commit is the same" if now["commit"] == old["commit"] and factor < 1.45 else None


def _rounded(value: float, offset: float) -> float:
    return float(f"{value:.6g}") if value > offset * 1e-6 else 0.0


def _exact_changes(
    frame: pd.DataFrame, rows: pd.DataFrame, kind: Kind, least: float
) -> Iterator[Change]:
    # Each series from its last value before the window.
    rows = rows[rows["inside"] | rows.groupby("series")["inside"].shift(-1, fill_value=False)]
    values = rows.groupby("series")["value"]
    now, opening = values.transform("last"), values.transform("first")
    grew = now > values.transform("min") * least
    origin = values.transform("min").where(grew, opening)
    as_it_was = (rows["value"] <= origin * least) & (origin <= rows["value"] * least)
    as_it_was |= ~grew & (rows["value"] > origin)
    lasts = latest(rows[as_it_was & (grew | (opening > now * least))]).index
    firsts = rows.index[rows.index.get_indexer(lasts) + 1]
    found = indexed(frame.loc[lasts.union(firsts)])
    for last, first in zip(lasts, firsts, strict=True):
        yield Change(
            series=Series.of(found[first]),
            kind=kind,
            worse=bool(grew[last]),
            before=int(origin[last]),
            after=int(now[last]),
            last_unchanged=Run.of(found[last]),
            first_changed=Run.of(found[first]),
            source=found[first]["source"],
        )

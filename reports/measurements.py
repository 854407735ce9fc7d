"""Changes in the metrics of jobs that work."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import pandas as pd

from reports.detection.panel import RUNS_TO_BE_SURE, Mask
from reports.detection.shifts import SETTLED, Detector, Shift
from reports.environment import code_changed, environment_changes
from reports.figures import counted
from reports.findings import Change, Confidence, Run
from reports.metrics import METRICS, Metric, Noise
from reports.panels import Layout, lay_out
from reports.rows import Row, Series, alternates, indexed

_DEVICE = ["engine", "target", "hardware"]
"""The series that share these are analysed together, and no others affect them."""

_LOOKBACK = 10
"""The number of runs before a short window in which a step may have been waiting for evidence."""

_SETTINGS = {
    "cores": "another number of cores",
    "tuned": "--tune newly on or off",
    "engine_options": "other engine options",
    "dataset_sha256": "another data set",
    "rules_version": "another version of the verdict rules",
}
"""The conditions of metrics that a user or a machine sets, and how to say that one changed."""


def measurement_changes(frame: pd.DataFrame) -> Iterator[Change]:
    """At most one change for each job and metric. `frame` has the verdicts, indexed from 0."""
    newest = frame.sort_values("order", kind="stable").groupby("family")["failed"].last()
    working = ~frame["failed"] & ~frame["family"].map(newest).astype(bool)
    for metric in METRICS.values():
        usable = (
            frame["status"].isin(["pass", "inaccurate"]) if metric.of_wrong_answers else working
        )
        usable = usable & np.isfinite(frame[metric.column]) & (frame[metric.column] >= 0)
        if usable.any():
            yield from _metric_changes(frame, usable, metric)


def uncompared(frame: pd.DataFrame) -> Iterator[str]:
    """A sentence for each setting whose new value left jobs with nothing to be compared with."""
    for condition, words in _SETTINGS.items():
        rows = frame.loc[~frame["failed"] & frame[condition].notna(), ["series", condition]]
        began = rows.duplicated("series") & ~rows.duplicated() & frame.loc[rows.index, "inside"]
        if jobs := rows.loc[began, "series"].nunique():
            labels = ", ".join(m.label for m in METRICS.values() if condition in m.conditions)
            yield f"{counted(jobs, 'job')} ran with {words}. Not compared across that: {labels}."


def _metric_changes(frame: pd.DataFrame, usable: "pd.Series[bool]", metric: Metric) -> list[Change]:
    rows = frame.loc[usable, [*_DEVICE, "family", "series", "order", "inside", "rerun_of"]]
    lines = _lines(frame[usable], metric.conditions)
    rows = rows.assign(value=frame[metric.column], line=lines)
    newest = _newest(frame[usable], metric)
    rows = rows[rows.groupby("line")["inside"].transform("size") > 1]
    rows = rows.sort_values("line", kind="stable")

    found: list[tuple[int, Change]] = []
    for _, part in rows.groupby(_DEVICE, observed=True, dropna=False):
        if metric.noise is None:
            found += _exact_changes(frame, part, metric)
        elif part["inside"].any() and _ever_moves(part, metric):
            found += _noisy_changes(frame, part, metric, metric.noise)

    # A new model file starts a new line. It ends a regression only if it is back at the old level.
    values = frame[metric.column]
    changes: dict[Series, Change] = {}
    for last, change in sorted(found, key=lambda pair: (pair[1].worse, pair[1].confirmed)):
        value = values[newest[last]]
        before, after = float(change.before), float(change.after)
        still_worse = change.worse and abs(value - after) < abs(value - before)
        if lines[last] == lines[newest[last]] or still_worse:
            changes[change.series] = change
    return list(changes.values())


def _newest(rows: pd.DataFrame, metric: Metric) -> "pd.Series[int]":
    """For each row, its job's latest one. Where settings take turns, each has its own."""
    setting = _lines(rows, [name for name in metric.conditions if name in _SETTINGS])
    places = rows["order"].sort_values(kind="stable").index.to_series()
    of_job, of_setting = (places.groupby(by).transform("last") for by in (rows["family"], setting))
    return of_setting.where(alternates(rows, setting), of_job)


def _lines(frame: pd.DataFrame, conditions: Sequence[str]) -> "pd.Series[int]":
    """A number for each set of comparable values. A condition that is not recorded matches any."""
    keys = frame[["series", *conditions]]
    partial = [name for name in conditions if 0 < keys[name].count() < len(keys)]
    if partial:
        filled = keys[partial].groupby(keys["series"]).bfill().groupby(keys["series"]).ffill()
        keys = keys.assign(**{name: filled[name] for name in partial})
    return keys.groupby(list(keys.columns), observed=True, dropna=False, sort=False).ngroup()


def _ever_moves(rows: pd.DataFrame, metric: Metric) -> bool:
    values = rows.groupby("line")["value"]
    return bool((values.max() >= values.min() * metric.threshold).any())


def _noisy_changes(
    frame: pd.DataFrame, rows: pd.DataFrame, metric: Metric, noise: Noise
) -> Iterator[tuple[int, Change]]:
    """Each change, with the position of its line's last row."""
    layout = lay_out(frame, rows["line"], metric, noise)
    detector = Detector(layout.panel)
    inside = frame["inside"].to_numpy()[layout.places] & (layout.places >= 0)
    opens = inside.shape[1] - inside.sum(axis=1)
    shifts = detector.shifts(opens)
    gathered = frame["gathered"].to_numpy()[layout.places] & inside
    for shift in _rises_since_later_runs(detector, gathered):
        held = shifts.get(shift.row)
        if held is None or held.size < 0 or (held.doubt and not shift.doubt):
            shifts[shift.row] = shift

    # A step may still be a suspect when a short window has moved past its first run. It is reported
    # in the window that confirms it, or a report on each night alone would never do so.
    short = inside.any(axis=1) & ((inside & ~layout.panel.reruns).sum(axis=1) < RUNS_TO_BE_SURE)
    short |= gathered.any(axis=1)
    older = [
        shift
        for shift in detector.shifts(np.where(short, opens - _LOOKBACK, inside.shape[1])).values()
        if shift.size > 0
        and shift.first < opens[shift.row]
        and (shift.row not in shifts or shifts[shift.row].doubt)
        and (not shift.doubt or opens[shift.row] - shift.first < SETTLED)
    ]
    if older:
        reported = _confirmed_before_window(frame, rows, metric, noise)
        for shift in older:
            if layout.places[shift.row, opens[shift.row] - 1] not in reported:
                shifts[shift.row] = shift

    ends = {
        row: layout.places[row, [-1, s.first - 1, s.first, *(step.column for step in s.further)]]
        for row, s in shifts.items()
    }
    records = indexed(frame.loc[sorted(set(chain(*ends.values())))])
    for row, (last, *places) in ends.items():
        change = _describe(metric, layout, shifts[row], [records[place] for place in places])
        # A moment's delay by the scheduler doubles a time that short.
        if not noise.timing or abs(float(change.after) - float(change.before)) >= metric.minor:
            yield last, change


def _rises_since_later_runs(detector: Detector, gathered: Mask) -> Iterator[Shift]:
    """The rises in windows that open at each line's second gathered run, its third, and so on.

    Since an older run, a gain and its loss would cancel.
    """
    counts = gathered.cumsum(axis=1)
    for earlier in range(1, counts.max()):
        shifts = detector.shifts((counts <= earlier).sum(axis=1))
        yield from (shift for shift in shifts.values() if shift.size > 0)


def _confirmed_before_window(
    frame: pd.DataFrame, rows: pd.DataFrame, metric: Metric, noise: Noise
) -> set[int]:
    """The last row before the window of each line that had a recent regression by then."""
    layout = lay_out(frame, rows.loc[~rows["inside"], "line"], metric, noise)
    lines, length = layout.places.shape
    if length < 2:
        return set()
    shifts = Detector(layout.panel).shifts(np.full(lines, length - _LOOKBACK - 1)).values()
    return {int(layout.places[s.row, -1]) for s in shifts if s.size > 0 and not s.doubt}


def _describe(metric: Metric, layout: Layout, shift: Shift, rows: Sequence[Row]) -> Change:
    """`rows` are the last at the old level, the first at the new, and those of further steps."""
    old, first, *further = rows
    runs_before = int((layout.places[shift.row, : shift.first] >= 0).sum())
    runs_after = layout.places.shape[1] - shift.first
    sigmas = abs(shift.size) / shift.error
    evidence = [f"{sigmas:.0f} sigma, noise {shift.noise:.1%}"]
    if shift.drift:
        rate = math.expm1(shift.size / shift.drift)
        evidence = [f"drift of {rate:+.1%} a run over {shift.drift} runs", *evidence]
    else:
        evidence.append(f"{counted(runs_before, 'run')} before and {runs_after} after")
    steps = [
        f"includes a further {math.expm1(step.size):+.0%} in run {row['run']}"
        for step, row in zip(shift.further, further, strict=True)
    ]
    evidence = [
        *filter(None, [shift.doubt]),
        *steps,
        *evidence,
        *["repeated in a rerun"] * shift.repeated,
    ]

    offset = layout.offsets[shift.row]
    before, after = (
        _rounded(math.exp(each) - offset, offset) for each in (shift.before, shift.after)
    )
    established = runs_before >= SETTLED and runs_after >= RUNS_TO_BE_SURE
    if shift.doubt or abs(after - before) < metric.minor:
        confidence = Confidence.LOW
    elif established or shift.repeated or sigmas >= 10:
        confidence = Confidence.HIGH
    else:
        confidence = Confidence.MEDIUM
    return Change(
        series=Series.of(first),
        kind=metric.kind,
        worse=shift.size > 0,
        before=before,
        after=after,
        last_unchanged=Run.of(old),
        first_changed=Run.of(first),
        confidence=confidence,
        confirmed=not shift.doubt,
        drift=bool(shift.drift),
        detail="; ".join(evidence),
        source=first["source"],
        environment=() if shift.drift else environment_changes(old, first),
        code_changed=code_changed(old, first),
        common=shift.common,
    )


def _rounded(value: float, offset: float) -> float:
    return float(f"{value:.6g}") if value > offset * 1e-6 else 0.0


def _exact_changes(
    frame: pd.DataFrame, rows: pd.DataFrame, metric: Metric
) -> Iterator[tuple[int, Change]]:
    """A value grew if it exceeds its least in the window, and shrank if below its opening value."""
    rows = rows[rows["inside"] | rows.groupby("line")["inside"].shift(-1, fill_value=False)]
    rows = rows.assign(value=rows["value"].map(metric.cost)) if metric.share else rows
    values, ratio = rows.groupby("line")["value"], metric.threshold
    now, opening = values.transform("last"), values.transform("first")
    grew = now > values.transform("min") * ratio
    origin = values.transform("min").where(grew, opening)
    unchanged = (rows["value"] <= origin * ratio) & (origin <= rows["value"] * ratio)
    unchanged |= ~grew & (rows["value"] > origin)
    moved = grew | (opening > now * ratio)
    lasts = rows[unchanged & moved].drop_duplicates("line", keep="last").index
    firsts = rows.index[rows.index.get_indexer(lasts) + 1]
    records = indexed(frame.loc[lasts.union(firsts)])

    def value_of(cost: float) -> float:
        return round(abs(math.log(cost)), 6) if metric.share else int(cost)

    for last, first in zip(lasts, firsts, strict=True):
        minor = abs(now[last] - origin[last]) < metric.minor
        change = Change(
            series=Series.of(records[first]),
            kind=metric.kind,
            worse=bool(grew[last]),
            before=value_of(origin[last]),
            after=value_of(now[last]),
            last_unchanged=Run.of(records[last]),
            first_changed=Run.of(records[first]),
            confidence=Confidence.LOW if minor else Confidence.HIGH,
            source=records[first]["source"],
            environment=environment_changes(records[last], records[first]),
            code_changed=code_changed(records[last], records[first]),
        )
        yield last, change

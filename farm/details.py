"""Adds logs and time by kernel to findings. They are bulky, so only the rows named are read."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from farm.store import Store
from reports.analysis import CHANGE_LISTS, Report
from reports.findings import Change
from reports.kernels import kernel_changes
from reports.metrics import Kind
from reports.rows import FAMILY, Series, records
from reports.triage import Group

_MOST_EXPLAINED = 200
"""Of each list of findings. A driver's upgrade may slow thousands of jobs at once."""

Place = tuple[str, Series]
"""A run's name, and a job."""


def with_details(store: Store, report: Report) -> Report:
    current = records(report.current[[*FAMILY, "run", "signature"]])
    places = [(row["run"], Series.of(row)) for row in current]
    failed = (place for place, row in zip(places, current, strict=True) if row["signature"])
    logs = _read(store, "log", failed)
    column = pd.Series([*map(logs.get, places)], report.current.index, dtype=object)
    newest = {job: run for run, job in places}
    lists: dict[str, Any] = {
        name: _with_kernels(store, getattr(report, name), newest) for name in CHANGE_LISTS
    }
    return replace(
        report,
        **lists,
        current=report.current.assign(log=column),
        failures=[replace(group, log=logs.get(group.example)) for group in report.failures],
    )


def with_logs(store: Store, groups: Sequence[Group]) -> list[Group]:
    logs = _read(store, "log", (group.example for group in groups))
    return [replace(group, log=logs.get(group.example)) for group in groups]


def _with_kernels(
    store: Store, changes: Sequence[Change], newest: dict[Series, str]
) -> list[Change]:
    timed = [n for n, each in enumerate(changes) if each.kind is Kind.LATENCY][:_MOST_EXPLAINED]
    ends = {
        number: [(run, each.series) for run in (each.last_unchanged.name, newest[each.series])]
        for number in timed
        if (each := changes[number]).series in newest
    }
    times = _read(store, "kernel_times", (place for both in ends.values() for place in both))
    return [
        replace(each, kernels=kernel_changes(*map(times.get, ends[n]))) if n in ends else each
        for n, each in enumerate(changes)
    ]


def _read(store: Store, column: str, places: Iterable[Place]) -> dict[Place, Any]:
    jobs = defaultdict(set)
    for run, job in places:
        jobs[run].add(job)
    found = {}
    for run, wanted in jobs.items():
        frame = store.frame([*FAMILY, column], runs=[run], models={job.model for job in wanted})
        stored = {Series.of(row): row[column] for row in records(frame)}
        # A report gives a row that has no device, or its short name, the one that its series has.
        loosely = {replace(job, hardware=""): value for job, value in stored.items()}
        for job in wanted:
            found[run, job] = stored.get(job, loosely.get(replace(job, hardware="")))
    return found

"""Changes of verdict: new failures, changed causes, fixes, and flaky jobs."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import pandas as pd

from reports.findings import Change, Confidence, Kind, Notice, Run
from reports.rows import FAMILY, Row, Series, causes_of, records, signatures_of

_FLAKY_MEMORY = 30
"""Results of a series that count towards calling it flaky."""

_COLUMNS = [
    *FAMILY, "series", "run", "started", "commit", "source", "inside", "failed",
    "status", "stage", "category", "message", "blockers", "signature",
]  # fmt: skip


def status_changes(frame: pd.DataFrame) -> Iterator[Change | Notice]:
    """At most one finding for each series whose verdict moved inside the window."""
    # Only failures have a cause to compare; a `bad_reference` has a signature too.
    state = frame["signature"].astype(object).where(frame["failed"], "").to_numpy()
    follows = frame["series"].diff() == 0
    moved = follows & frame["inside"] & (state != pd.Series(state, frame.index).shift())
    rows = records(frame.loc[frame["series"].isin(frame.loc[moved, "series"]), _COLUMNS])
    for _, group in groupby(rows, lambda row: row["series"]):
        history = _telling(list(group))
        if not history[-1]["inside"]:
            continue
        if finding := _flaky(history[-_FLAKY_MEMORY:]) or _change(history):
            yield finding


def _telling(history: list[Row]) -> list[Row]:
    """A job that was only compiled says nothing about a failure that takes a run to show."""
    failures = [row for row in history if row["failed"]]
    if failures and failures[-1]["stage"] in ("run", "verify"):
        return [row for row in history if row["status"] != "compiled"]
    return history


def _flaky(history: Sequence[Row]) -> Notice | None:
    """A job that has twice recovered, and is doing nothing that it has not done before."""
    spells = [list(rows) for _, rows in groupby(history, lambda row: row["failed"])]
    *past, present = spells
    failures = [spell for spell in past if spell[0]["failed"]]
    if len(failures) < 2:
        return None
    if present[0]["failed"]:
        seen = {row["signature"] for spell in failures for row in spell}
        if present[-1]["signature"] not in seen or len(present) > max(map(len, failures)) + 1:
            return None
    failed = sum(row["failed"] for row in history)
    detail = f"failed {failed} of its last {len(history)} runs, in separate spells"
    return Notice(Series.of(history[-1]), history[-1]["status"], detail)


def _change(history: Sequence[Row]) -> Change | None:
    opens = next(index for index, row in enumerate(history) if row["inside"])
    window = history[max(opens - 1, 0) :]
    now = window[-1]
    others = [index for index, row in enumerate(window) if row["failed"] != now["failed"]]
    if not others:
        return _changed_cause(history, window) if now["failed"] else None
    if not now["failed"] and not window[0]["failed"]:
        return None  # Broken and mended again.
    before, first = window[others[-1]], window[others[-1] + 1]
    failure = now if now["failed"] else before
    return _finding(Kind.STATUS, before, first, now, before["status"], now["status"], failure)


def _changed_cause(history: Sequence[Row], window: Sequence[Row]) -> Change | None:
    """A cause that the job did not have when the window opened. Losing a blocker is progress."""
    now = window[-1]
    gained = signatures_of(now) - signatures_of(window[0])
    if not gained:
        return None
    has = [bool(gained & signatures_of(row)) for row in history]
    if sum(was and not still for was, still in pairwise(has)) >= 2:
        return None  # It wavers between causes, as a job at both its time and memory limits does.
    last = max(index for index, row in enumerate(window) if not gained & signatures_of(row))
    before, first = window[last], window[last + 1]
    return _finding(Kind.CAUSE, before, first, now, _cause(before), _cause(now), now)


def _cause(row: Row) -> str:
    return "; ".join(f"{cause.category}: {cause.pattern}" for cause in causes_of(row))


def _finding(
    kind: Kind, before: Row, first: Row, now: Row, old: str, new: str, failure: Row
) -> Change:
    # A single time-out or exhausted memory may be a busy node's doing.
    doubtful = first is now and now["status"] in ("timeout", "oom")
    return Change(
        series=Series.of(now),
        kind=kind,
        worse=bool(now["failed"]),
        before=old,
        after=new,
        last_unchanged=Run.of(before),
        first_changed=Run.of(first),
        confidence=Confidence.MEDIUM if doubtful else Confidence.HIGH,
        detail=failure["message"] or "",
        signatures=tuple(sorted(signatures_of(failure))),
        source=now["source"],
    )

"""Changes of verdict: new failures, changed causes, fixes, and flaky jobs."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import pandas as pd

from reports.environment import code_changed, environment_changes
from reports.findings import RUN_COLUMNS, Change, Confidence, Notice, Run
from reports.metrics import Kind
from reports.rows import (
    ENVIRONMENT,
    FAMILY,
    RUN_SETTINGS,
    Row,
    Series,
    alternates,
    causes_of,
    records,
    signatures_of,
    variants,
)

_FLAKY_MEMORY = 30
"""The number of a job's latest results that count towards calling it flaky."""

_COINCIDENCE = 0.01
"""Verdicts follow the code if chance would line up their changes less often than this."""

_COLUMNS = [
    *FAMILY, *RUN_COLUMNS, *ENVIRONMENT, "host_moved", "code_hash", "source",
    "family", "series", "order", "inside", "failed",
    "status", "stage", "category", "message", "blockers", "operator", "signature",
    "rules_version", "rel_error", "tolerance", "tuned", "model_sha256", "only_self_checked",
    *RUN_SETTINGS,
]  # fmt: skip


def status_changes(frame: pd.DataFrame) -> Iterator[Change | Notice]:
    """At most one finding for each job whose verdict has moved."""
    # Only failures have a cause to compare, though a `bad_reference` has a signature too.
    state = frame["signature"].astype(object).where(frame["failed"], "").to_numpy()
    moved = (frame["series"].diff() == 0) & (state != pd.Series(state, frame.index).shift())
    wanted = frame["family"].isin(frame.loc[moved, "family"])
    wanted &= frame["family"].isin(frame.loc[frame["inside"], "family"])
    rows = frame.loc[wanted, _COLUMNS].sort_values(["family", "order"], kind="stable")
    variant = variants(rows)
    rows = rows.assign(variant=variant, alternates=alternates(rows, variant))
    for _, group in groupby(records(rows), lambda row: row["family"]):
        histories = map(_informative, _histories(list(group)))
        findings = (_finding_of(each) for each in histories if each and each[-1]["inside"])
        if found := [*filter(None, findings)]:
            yield max(found, key=_precedence)


def _precedence(finding: Change | Notice) -> tuple[bool, float]:
    """Where several variants of a job broke, the first to show it has the commit's range."""
    if isinstance(finding, Change) and finding.worse:
        return not finding.rules, -finding.first_changed.started.timestamp()
    return False, -math.inf


def _histories(rows: list[Row]) -> list[list[Row]]:
    """A job's results as one history, unless its model files, shapes or settings take turns."""
    apart = dict.fromkeys(row["variant"] for row in reversed(rows) if row["alternates"])
    histories = [[row for row in rows if row["variant"] == variant] for variant in apart]
    return histories if rows[-1]["alternates"] else [rows, *histories]


def _informative(history: list[Row]) -> list[Row]:
    """Without the results that stopped short of the check at which the job last failed."""
    stage = next((row["stage"] for row in reversed(history) if row["failed"]), None)
    inaccurate = any(row["status"] == "inaccurate" for row in history)
    silent = {"run": ["compiled"], "verify": ["compiled", "bad_reference"]}
    skipped = silent.get(stage or ("verify" if inaccurate else ""), [])
    rows = [row for row in history if row["status"] not in skipped]
    return [row for row in rows if not (inaccurate and row["only_self_checked"])]


def _finding_of(history: Sequence[Row]) -> Change | Notice | None:
    if flaky := _flaky(history[-_FLAKY_MEMORY:]):
        return flaky
    opens = next(index for index, row in enumerate(history) if row["inside"])
    now = history[-1]
    if now["failed"] and opens and _flaky(history[:opens][-_FLAKY_MEMORY:]):
        # It passed for flaky until now, so its failure is news even if it began earlier.
        last_pass = max(index for index, row in enumerate(history) if not row["failed"])
        opens = min(opens, last_pass + 1)
    return _change(history, max(opens - 1, 0))


def _flaky(history: Sequence[Row]) -> Notice | None:
    """A job that has twice recovered, and is doing nothing that it has not done before."""
    spells = [list(rows) for _, rows in groupby(history, lambda row: row["failed"])]
    *past, present = spells
    failures = [spell for spell in past if spell[0]["failed"]]
    if len(failures) < 2 or _follows_the_code(history):
        return None
    if present[0]["failed"]:
        seen = {row["signature"] for spell in failures for row in spell}
        if present[-1]["signature"] not in seen or len(present) > max(map(len, failures)) + 1:
            return None
    failed = sum(row["failed"] for row in history)
    detail = f"failed {failed} of its last {len(history)} runs, in separate spells"
    return Notice(Series.of(history[-1]), history[-1]["status"], detail)


def _follows_the_code(history: Sequence[Row]) -> bool:
    """Whether each failure and each recovery came with new code, which is otherwise rare."""
    pairs = [(a["failed"] != b["failed"], code_changed(a, b)) for a, b in pairwise(history)]
    if not all(new_code for flipped, new_code in pairs if flipped):
        return False
    flips = sum(flipped for flipped, _ in pairs)
    changes = sum(new_code is not False for _, new_code in pairs)
    return math.comb(changes, flips) < _COINCIDENCE * math.comb(len(pairs), flips)


def _change(history: Sequence[Row], baseline: int) -> Change | None:
    window = history[baseline:]
    now = window[-1]
    others = [index for index, row in enumerate(window) if row["failed"] != now["failed"]]
    if not others:
        return _changed_cause(history, window) if now["failed"] else None
    if not now["failed"] and not window[0]["failed"]:
        return None  # It broke and was fixed again.
    before, first = window[others[-1]], window[others[-1] + 1]
    failure = now if now["failed"] else before
    change = _finding(Kind.STATUS, before, first, now, before["status"], now["status"], failure)
    if change and change.rules and now["failed"]:
        # New rules explain the first failure, but not another that came later.
        return _changed_cause(history, window[others[-1] + 1 :]) or change
    return change


def _changed_cause(history: Sequence[Row], window: Sequence[Row]) -> Change | None:
    """A cause that the job did not have when the window opened. Losing a blocker is progress."""
    now = window[-1]
    gained = signatures_of(now) - signatures_of(window[0])
    if not gained:
        return None
    has = [bool(gained & signatures_of(row)) for row in history]
    if sum(was and not still for was, still in pairwise(has)) >= 2:
        return None  # It alternates between causes, as a job at its time and memory limits does.
    last = max(index for index, row in enumerate(window) if not gained & signatures_of(row))
    before, first = window[last], window[last + 1]
    return _finding(Kind.CAUSE, before, first, now, _cause(before), _cause(now), now)


def _cause(row: Row) -> str:
    return "; ".join(cause.title for cause in causes_of(row))


def _finding(
    kind: Kind, before: Row, first: Row, now: Row, old: str, new: str, failure: Row
) -> Change | None:
    if before["series"] != first["series"]:
        return None  # The model file or the shapes changed, so the two results are not comparable.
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
        environment=environment_changes(before, first),
        code_changed=code_changed(before, first),
        rules=_rules_that_explain(before, first),
    )


def _rules_that_explain(before: Row, first: Row) -> tuple[int, int] | None:
    """The two versions of the verdict rules, if they differ and could have changed the verdict."""
    versions = int(before["rules_version"]), int(first["rules_version"])
    judged = {before["status"], first["status"]} <= {"pass", "inaccurate", "bad_reference"}
    if versions[0] == versions[1] or not judged:
        return None
    # Outputs that the old rules would have failed too are the commit's fault, unless the code is
    # known to be the same. Then the new rules have found an input that shows an old fault.
    old, new = before["rel_error"], first["rel_error"]
    limit = before["tolerance"] or first["tolerance"]
    crossed = None not in (old, new, limit) and old <= limit < new
    crossed |= before["status"] == "pass" and first["category"] == "non_finite"
    return None if crossed and code_changed(before, first) is not False else versions

"""Findings for programs and spreadsheets. Fields may be added, but never renamed or removed."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from reports.analysis import Report
from reports.findings import Change, Notice, Run
from reports.formats.document import printable
from reports.known import Known
from reports.triage import Group

Json = dict[str, Any]

_CSV_FIELDS = [
    "section", "model", "target", "precision", "hardware", "engine", "kind", "before", "after",
    "ratio", "first_run", "first_commit", "previous_run", "previous_commit", "confidence",
    "drift", "status", "detail",
]  # fmt: skip


def report_json(report: Report) -> Json:
    current = report.current
    passes = current[current["status"] == "pass"]
    return {
        "runs": [run_json(run) for run in report.window.inside],
        "summary": {
            "jobs": len(current),
            "compared": report.compared,
            "statuses": dict(Counter(current["status"])),
            "self_checked": int((passes["reference"] == "self").sum()),
        },
        **_findings(report),
        "failures": [group_json(group) for group in report.failures],
    }


def report_csv(report: Report) -> str:
    findings = _findings(report).items()
    return to_csv(
        _CSV_FIELDS, ({"section": name, **row} for name, rows in findings for row in rows)
    )


def _findings(report: Report) -> dict[str, list[Json]]:
    return {
        "regressions": list(map(change_json, report.regressions)),
        "suspects": list(map(change_json, report.suspects)),
        "known": list(map(change_json, report.known)),
        "improvements": list(map(change_json, report.improvements)),
        "new": list(map(_notice_json, report.new)),
        "missing": list(map(_notice_json, report.missing)),
        "flaky": list(map(_notice_json, report.flaky)),
    }


def run_json(run: Run) -> Json:
    return {"run": run.name, "started": run.started.isoformat(), "commit": run.commit}


def change_json(change: Change) -> Json:
    return {
        **vars(change.series),
        "kind": change.kind.value,
        "before": change.before,
        "after": change.after,
        "ratio": change.ratio and round(change.ratio, 4),
        "first_run": change.first_changed.name,
        "first_commit": change.first_changed.commit,
        "previous_run": change.last_unchanged.name,
        "previous_commit": change.last_unchanged.commit,
        "confidence": change.confidence.value,
        "drift": change.drift,
        "detail": change.detail,
        "signatures": list(change.signatures),
    }


def _notice_json(notice: Notice) -> Json:
    return {**vars(notice.series), "status": notice.status, "detail": notice.detail}


def group_json(group: Group) -> Json:
    return {
        "signature": group.cause.signature,
        "stage": group.cause.stage,
        "category": group.cause.category,
        "pattern": group.cause.pattern,
        "count": len(group.jobs),
        "models": group.models,
        "jobs": [vars(job) for job in group.jobs],
        "new": len(group.new_jobs),
        "unblocks": group.unblocks,
        "unblocks_in_turn": group.unblocks_in_turn,
        "first_seen": group.first_seen.started.isoformat(),
        "first_run": group.first_seen.name,
        "last_seen": group.last_seen.started.isoformat(),
        "last_run": group.last_seen.name,
        "example": group.cause.example,
        "reproduce": group.reproduce,
        "known": group.known and known_json(group.known),
        "quiet": group.quiet,
    }


def known_json(known: Known) -> Json:
    fields = vars(known).items()
    return {name: each.isoformat() if isinstance(each, datetime) else each for name, each in fields}


def to_csv(fields: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(fields)
    writer.writerows([_inert(row.get(field)) for field in fields] for row in rows)
    return output.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@")) or text[:1] == "\t" else text

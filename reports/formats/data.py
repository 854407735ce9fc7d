"""Findings for programs and spreadsheets. Fields may be added, but never renamed or removed."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from reports.analysis import CHANGE_LISTS, Report
from reports.findings import Change, CommonCause, Notice, Run
from reports.formats.cells import to_cell
from reports.known import Known
from reports.triage import Group

Json = dict[str, Any]

_CSV_FIELDS = [
    "section", "model", "target", "precision", "hardware", "engine", "kind", "before", "after",
    "ratio", "first_run", "first_commit", "previous_run", "previous_commit", "confidence",
    "drift", "status", "detail", "branch", "batch",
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
        "common_causes": [_cause_json(cause) for cause in report.common_causes],
        "remarks": list(report.remarks),
        "failures": [group_json(group) for group in report.failures],
    }


def report_csv(report: Report) -> str:
    findings = _findings(report).items()
    return to_csv(
        _CSV_FIELDS, ({"section": name, **row} for name, rows in findings for row in rows)
    )


def changes_json(report: Report) -> dict[str, list[Json]]:
    return {name: list(map(change_json, getattr(report, name))) for name in CHANGE_LISTS}


def _findings(report: Report) -> dict[str, list[Json]]:
    return {
        **changes_json(report),
        "new": list(map(notice_json, report.new)),
        "missing": list(map(notice_json, report.missing)),
        "flaky": list(map(notice_json, report.flaky)),
    }


def run_json(run: Run) -> Json:
    started = run.started.isoformat()
    return {"run": run.name, "started": started, "commit": run.commit, "branch": run.branch}


def change_json(change: Change) -> Json:
    return {
        **vars(change.series),
        "kind": change.kind.value,
        "before": change.before,
        "after": change.after,
        "ratio": change.ratio and round(change.ratio, 4),
        "first_run": change.first_changed.name,
        "first_commit": None if change.rules else change.first_changed.commit,
        "previous_run": change.last_unchanged.name,
        "previous_commit": None if change.rules else change.last_unchanged.commit,
        "confidence": change.confidence.value,
        "drift": change.drift,
        "detail": change.detail,
        "signatures": list(change.signatures),
        "branch": change.first_changed.branch,
        "environment": [vars(each) for each in change.environment],
        "code_changed": change.code_changed,
        "rules_versions": change.rules and list(change.rules),
        "kernels": [vars(each) for each in change.kernels],
    }


def _cause_json(cause: CommonCause) -> Json:
    return {
        **run_json(cause.run),
        "environment": [vars(each) for each in cause.environment],
        "models": sorted({change.series.model for change in cause.changes}),
    }


def notice_json(notice: Notice) -> Json:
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
        "operator": group.operator,
        "log": group.log,
        "reproduce": group.reproduce,
        "known": group.known and known_json(group.known),
        "expected": dict(group.expected),
        "quiet": group.quiet,
    }


def known_json(known: Known) -> Json:
    fields = vars(known).items()
    return {name: each.isoformat() if isinstance(each, datetime) else each for name, each in fields}


def to_csv(fields: Sequence[str], rows: Iterable[Mapping[str, object]]) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(fields)
    writer.writerows([_cell(row.get(field)) for field in fields] for row in rows)
    return output.getvalue()


def _cell(value: object) -> object:
    return to_cell(value) if isinstance(value, str) else value

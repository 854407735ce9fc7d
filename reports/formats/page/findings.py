"""A report as the page's scripts read it. Its words and its sections are those of `farm report`."""

import re
from collections.abc import Mapping
from datetime import timedelta

import numpy as np
import pandas as pd

from reports.analysis import Report
from reports.findings import Change, Notice
from reports.formats import kernels
from reports.formats.data import Json
from reports.formats.document import Section, one_line, printable
from reports.formats.page.tables import Numbering, Results, filled
from reports.formats.repository import Repository
from reports.formats.wording import commit_range, describe, report_sections
from reports.kernels import KernelChange
from reports.metrics import HEADLINE, METRICS, Kind
from reports.rows import FAMILY, Row, Series, current_rows, records
from reports.trends import trend_of
from reports.triage import Group, command_for, reproduce_command

_SAME_NIGHT = timedelta(hours=20)
_SETUP = [name for name in FAMILY if name != "model"]

_TAGS = {
    "regressions": "regressed",
    "suspects": "suspect",
    "known": "accepted",
    "improvements": "improved",
    "rule_changes": "new rules",
    "new": "new",
    "missing": "missing",
    "flaky": "flaky",
}
"""For each of a report's lists, the word that marks its jobs in the table of models."""


def listed_jobs(report: Report) -> list[Series]:
    """Every job that the report has a result or a finding of."""
    results = records(report.history.drop_duplicates("family")[FAMILY])
    findings = (each.series for name in _TAGS for each in getattr(report, name))
    return [*map(Series.of, results), *findings]


def shown_rows(report: Report) -> pd.DataFrame:
    """The report's current rows, and the last row of each job that is missing from them."""
    missing = {notice.series for notice in report.missing}
    last = current_rows(report.history[~report.history["family"].isin(report.current["family"])])
    gone = last.loc[[Series.of(row) in missing for row in records(last[FAMILY])]]
    return pd.concat([report.current, gone])


def report_part(
    report: Report, history: pd.DataFrame, numbering: Numbering, repository: Repository
) -> Json:
    """`history` has the rows of the report's branch, for its charts."""
    summary, *sections = report_sections(report, results=False)
    shown = shown_rows(report)
    rows = {Series.of(row): row for row in records(shown)}
    writer = _SectionWriter(report, rows, numbering, repository)
    return {
        "title": one_line(summary.title),
        "tone": summary.tone,
        "notes": [_note(note) for note in summary.notes],
        "sections": [writer.section(each) for each in sections if not _is_of_kernels(each)],
        "kernel_header": kernels.HEADER,
        "current": Results(shown, numbering, HEADLINE).table(np.arange(len(shown)), HEADLINE),
        "states": _states(report, shown),
        "trends": _trends(history, numbering),
    }


def _is_of_kernels(section: Section) -> bool:
    """Text formats have these for a few slowdowns. The page has them for all, by model."""
    return any(isinstance(subject, KernelChange) for subject in section.subjects)


def _note(text: str) -> str:
    return one_line(text).replace("`", "")


def _states(report: Report, shown: pd.DataFrame) -> list[Json]:
    """What there is to say of each shown row beside its result, above all whether it is old."""
    history = report.history
    missing = {notice.series for notice in report.missing}
    last_attempt = history.groupby("family")["order"].max().to_dict()
    tonight = history.loc[history["rerun_of"].isna(), "started"].max() - _SAME_NIGHT

    def absent(row: Row) -> str | None:
        if last_attempt[row["family"]] > row["order"]:
            return "no verdict"
        # A job may also be missing because it ran and was not checked, which its status shows.
        judged = row["status"] == "pass" or row["failed"]
        skipped = judged and Series.of(row) in missing
        return "not run" if skipped or row["started"] < tonight else None

    def state(row: Row) -> Json:
        doubt = "self-checked" if row["reference"] == "self" else None
        fields = {
            "absent": absent(row),
            "doubt": "weak inputs" if row["weak_reference"] else doubt,
            "reproduce": row["signature"] and reproduce_command(row),
            "log": row.get("log"),
        }
        return filled(fields)

    return [state(row) for row in records(shown)]


def _trends(history: pd.DataFrame, numbering: Numbering) -> list[Json]:
    wanted = [*FAMILY, "family", "order", "started", "rerun_of", "status", "signature", "lost"]
    trends = []
    for _, rows in history[wanted].groupby(_SETUP, observed=True, dropna=False):
        label = printable(numbering.label(Series.of(records(rows[:1])[0])))
        trends.append({"label": label, **vars(trend_of(rows))})
    return sorted(trends, key=lambda trend: str(trend["label"]), reverse=True)


class _SectionWriter:
    def __init__(
        self,
        report: Report,
        rows: Mapping[Series, Row],
        numbering: Numbering,
        repository: Repository,
    ) -> None:
        self._rows, self._jobs, self._repository = rows, numbering.jobs, repository
        self._tags = {
            id(each): tag for name, tag in _TAGS.items() for each in getattr(report, name)
        }

    def section(self, section: Section) -> Json:
        """Text formats cut long lists, and say so in a note. The page has every row."""
        subjects, notes = section.subjects, section.notes
        rows: list[object]
        match subjects:
            case [Change(), *_]:
                kind, rows = "changes", [*map(self._change, subjects)]
            case [Notice(), *_]:
                kind, rows, notes = "notices", [*map(self._notice, subjects)], ()
            case [Group(), *_]:
                kind, rows, notes = "causes", [*map(self._group, subjects)], ()
            case _:
                kind, rows = "text", [[*map(one_line, row)] for row in section.rows]
        return {
            "id": "-".join(re.findall("[a-z]+", section.title.lower())),
            "kind": kind,
            "title": one_line(section.title),
            "tone": section.tone,
            "notes": [*map(_note, notes)],
            "header": section.header,
            "rows": rows,
        }

    def _notice(self, notice: Notice) -> Json:
        return {
            "job": self._jobs[notice.series],
            "tag": self._tags[id(notice)],
            "status": printable(notice.status),
            "detail": printable(notice.detail),
        }

    def _change(self, change: Change) -> Json:
        commits: Json = {"text": printable(commit_range(change))}
        if span := _blamed(change):
            commits["range"] = [*map(self._repository.commit, span)]
            commits["url"] = self._repository.comparison(*span)
        row = self._rows.get(change.series)
        return {
            "job": self._jobs[change.series],
            "tag": self._tags[id(change)],
            "kind": change.kind,
            "change": describe(change),
            "ratio": change.ratio,
            "run": printable(change.first_changed.name),
            "commits": commits,
            "confidence": change.confidence,
            "detail": printable(change.detail),
            "signatures": change.signatures,
            "kernels": [[*map(one_line, kernels.kernel_cells(each))] for each in change.kernels],
            "commands": [*map(printable, _commands(change, row))] if row and change.worse else [],
        }

    def _group(self, group: Group) -> Json:
        known = group.known and filled({"url": group.known.url, "note": group.known.note})
        return {
            "signature": group.cause.signature,
            "jobs": [self._jobs[job] for job in group.jobs],
            "models": len(group.models),
            "new_jobs": len(group.new_jobs),
            "unblocks": group.unblocks,
            "first_seen": printable(group.first_seen.name),
            "example": printable(group.cause.example),
            "reproduce": printable(group.reproduce),
            "log": printable(group.log or ""),
            "known": known,
            "expected": [[*map(printable, each)] for each in group.expected.items()],
            "quiet": group.quiet,
        }


def _blamed(change: Change) -> tuple[str, str] | None:
    """The last good and the first bad commit, if the report blames what lies between them."""
    old, new = change.last_unchanged.commit, change.first_changed.commit
    return (old, new) if old and new and ".." in commit_range(change) else None


def _commands(change: Change, row: Row) -> list[str]:
    """One that shows the fault, and one that finds its commit."""
    if change.kind not in METRICS or change.kind is Kind.ACCURACY:
        commands = [reproduce_command(row)]
    elif change.kind is Kind.LATENCY and row["engine"] == "compiler" and change.series.batch == 1:
        commands = [command_for(row, "perf")]
    else:
        commands = [command_for(row, "sweep")]
    if span := _blamed(change):
        good, bad = span
        commands += [
            command_for(row, "bisect", "--kind", change.kind, "--good", good, "--bad", bad)
        ]
    return commands

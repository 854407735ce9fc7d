"""One model's history."""

from collections.abc import Sequence
from itertools import groupby

from reports.analysis import Report
from reports.figures import counted, figure
from reports.findings import Run
from reports.formats.data import Json, changes_json, group_json, run_json
from reports.formats.document import Section, one_line
from reports.formats.triage import group_section
from reports.formats.wording import (
    RESULT_HEADER,
    batch_words,
    change_sections,
    labeller,
    result_cells,
    short_commit,
)
from reports.metrics import HEADLINE, METRICS
from reports.rows import FAMILY, Row, Series, records
from reports.signatures import headline

_FIELDS = [*FAMILY, "status", "stage", "category", "message", "batch", "throughput"]
_FIELDS += [metric.column for metric in METRICS.values()]
_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 60


def model_json(model: str, report: Report) -> Json:
    return {
        "model": model,
        **changes_json(report),
        "failures": list(map(group_json, report.failures)),
        "results": [run_json(Run.of(row)) | {n: row[n] for n in _FIELDS} for row in _rows(report)],
    }


def model_sections(model: str, report: Report, last: int) -> list[Section]:
    rows = _rows(report)
    label = labeller([Series.of(row) for row in rows])
    return [
        Section(f"{model}: {counted(len(rows), 'result')} {report.window.label}", report.remarks),
        *(section for section in change_sections(report, label) if section.rows),
        *(group_section(rank, group) for rank, group in enumerate(report.failures, 1)),
        *(
            _job(job, [*runs], last)
            for job, runs in groupby(sorted(rows, key=Series.of), Series.of)
        ),
    ]


def _rows(report: Report) -> list[Row]:
    return records(report.history[report.history["inside"]].sort_values("order", kind="stable"))


def _job(job: Series, rows: Sequence[Row], last: int) -> Section:
    notes = [f"{sum(row['failed'] for row in rows):,} of {counted(len(rows), 'run')} failed."]
    for metric in HEADLINE:
        if metric.noise and metric.noise.timing:
            values = [row[metric.column] for row in rows[-_MOST_BARS:]]
            notes += _sparkline(metric.label, f" {metric.unit}", values)
    table = [
        [
            row["run"],
            f"{row['started']:%Y-%m-%d %H:%M}",
            short_commit(row["commit"]),
            *result_cells(row),
            "(other model file or shapes) " * (row["series"] != rows[-1]["series"])
            + one_line(headline(row["message"] or ""), 100),
        ]
        for row in rows[-last:]
    ]
    title = f"{job.target} {job.precision} on {job.hardware}, engine {job.engine}"
    title = ", ".join(filter(None, [title, batch_words(job)]))
    return Section(
        title, notes, ["run", "started (UTC)", "commit", *RESULT_HEADER, "message"], table
    )


def _sparkline(name: str, unit: str, values: Sequence[float | None]) -> list[str]:
    present = [value for value in values if value]
    if len(present) < 2:
        return []
    low, high = min(present), max(present)
    span = max(high - low, 0.2 * low)  # Otherwise a calm series' noise fills the height.
    bars = "".join(_BARS[round(7 * (value - low) / span)] if value else " " for value in values)
    return [f"{name} {bars} {figure(low)} to {figure(high, unit)}"]

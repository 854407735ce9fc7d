"""`farm results` and `farm import`."""

import json
import sys
from datetime import UTC, datetime
from enum import StrEnum
from itertools import compress
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
import typer

from farm.commands import reporting
from farm.commands.options import Database, open_store, print_json
from farm.commands.reporting import emit
from farm.errors import UsageError
from farm.history import History
from farm.importing import read_runs
from farm.store.queries import COLUMNS
from farm.store.records import CLOCK_SKEW
from farm.sweep.display import outcome
from farm.text import one_line
from reports.figures import counted
from reports.formats.data import to_csv
from reports.formats.document import Section
from reports.rows import FAMILY, Filter

_ADDED = [
    "branch", "versions", "latency_min_ms", "rules_version", "series_batch", "batch", "fixed_batch",
    "tuned", "throughput", "top1", "top5", "agreement", "dataset_sha256", "exporter", "tags",
    "kernel_times",
]  # fmt: skip
_CSV_FIELDS = [*(name for name in COLUMNS if name not in _ADDED), *_ADDED]
"""Scripts may read columns by position, so those that a release adds come last."""


class RowFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    CSV = "csv"


def results(
    run: Annotated[
        list[str] | None,
        typer.Option(metavar="RUN", help="Repeat it for several. Default: the latest."),
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Every run.")] = False,
    since: reporting.Since = None,
    until: reporting.Until = None,
    model: reporting.Models = None,
    target: reporting.Targets = None,
    precision: reporting.Precisions = None,
    hardware: reporting.Hardware = None,
    engine: reporting.Engines = None,
    branch: reporting.Branch = None,
    output: Annotated[RowFormat, typer.Option("--format", help="How to print.")] = RowFormat.TEXT,
    db: Database = None,
) -> None:
    """Print the rows of a run, or of all runs in a window."""
    only = reporting.make_filter(model, target, precision, hardware, engine)
    if run and (since or until):
        raise UsageError("give either --run or a window with --since and --until")
    with open_store(db) as store:
        names = [store.run(name).name for name in run or ()]
        if since or until or branch or (only != Filter() and not (names or every)):
            window = History(store).runs_in(since, until, only, branch, every=every or bool(names))
            names = [each.name for each in window if not names or each.name in names]
        elif every or not names:
            names = [each.name for each in (store.runs() if every else [store.run()])]
        rows = store.rows(names)
    if only != Filter():
        rows = list(compress(rows, only.matches(pd.DataFrame(rows, columns=FAMILY))))
        if not rows:
            raise UsageError("no result matches the filters")
    if output is RowFormat.JSON:
        print_json(rows)
    elif output is RowFormat.CSV:
        emit(to_csv(_CSV_FIELDS, ({name: _cell(row[name]) for name in COLUMNS} for row in rows)))
    else:
        emit([_table(name, rows) for name in names] or [Section("No runs")])


def _cell(value: object) -> object:
    return json.dumps(value) if isinstance(value, list | dict | bool) else value


def _table(run: str, rows: list[dict[str, Any]]) -> Section:
    """Engine, hardware and batch get a column only where they tell the run's jobs apart."""
    rows = [row for row in rows if row["run"] == run]
    optional = ("engine", "hardware", "series_batch")
    varying = [key for key in optional if len({row[key] for row in rows} - {"unknown"}) > 1]
    keys = ["model", "target", "precision", *varying, "status"]
    header = [*(key.removeprefix("series_") for key in keys), "result"]
    cells = [[*(str(row[key]) for key in keys), outcome(row)] for row in rows]
    return Section(f"Run {run}", header=header, rows=cells)


def import_(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="`-` is standard input.")],
    db: Database = None,
) -> None:
    """Load rows, as `farm results` prints them, from JSON or CSV: all of them, or none.

    Rows that are stored already are left as they are.
    """
    runs = read_runs(files)
    with open_store(db, create=True) as store:
        added = store.import_runs(runs)
    if future := [run for run, _ in runs if run.started > datetime.now(UTC) + CLOCK_SKEW]:
        print(
            f"The run {one_line(future[0].name)} is dated in the future, on "
            f"{future[0].started:%Y-%m-%d}. If that is a mistake, `farm runs delete` removes it.",
            file=sys.stderr,
        )
    known = sum(len(rows) for _, rows in runs) - added
    print(
        f"Imported {counted(added, 'row')} of {counted(len(runs), 'run')}"
        + (f"; {known:,} were there already" if known else "")
    )

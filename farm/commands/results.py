"""`farm results` and `farm import`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from farm.commands.options import Database, open_store, print_json
from farm.commands.reporting import emit
from farm.importing import read_runs
from farm.store.queries import COLUMNS
from farm.sweep.display import outcome
from reports.formats.data import to_csv
from reports.formats.document import Section, counted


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
    output: Annotated[RowFormat, typer.Option("--format", help="How to print.")] = RowFormat.TEXT,
    db: Database = None,
) -> None:
    """Print the rows of a run."""
    with open_store(db) as store:
        runs = store.runs() if every else list(map(store.run, run or ())) or [store.run()]
        rows = store.rows([each.name for each in runs])
    if output is RowFormat.JSON:
        print_json(rows)
    elif output is RowFormat.CSV:
        emit(to_csv(COLUMNS, ({name: _cell(row[name]) for name in COLUMNS} for row in rows)))
    else:
        emit([_table(each.name, rows) for each in runs])


def _cell(value: object) -> object:
    return json.dumps(value) if isinstance(value, list | dict | bool) else value


def _table(run: str, rows: list[dict[str, Any]]) -> Section:
    header = ["model", "target", "precision", "status"]
    cells = [[*(row[key] for key in header), outcome(row)] for row in rows if row["run"] == run]
    return Section(f"Run {run}", header=[*header, "result"], rows=cells)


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
    known = sum(len(rows) for _, rows in runs) - added
    print(
        f"Imported {counted(added, 'row')} of {counted(len(runs), 'run')}"
        + (f"; {known:,} were there already" if known else "")
    )

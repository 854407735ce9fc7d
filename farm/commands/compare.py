"""`farm compare`."""

from enum import StrEnum
from typing import Annotated

import typer

from farm.commands import reporting
from farm.commands.options import Database, open_store
from farm.errors import UsageError
from farm.history import History
from reports.formats import comparison, markdown
from reports.formats.data import to_csv


class Format(StrEnum):
    TEXT = "text"
    MARKDOWN = "md"
    JSON = "json"
    CSV = "csv"


def compare(
    a: Annotated[str, typer.Argument(help="A run, a commit, or an engine such as `compiler`.")],
    b: Annotated[str, typer.Argument(help="Another. Ratios are B's time over A's.")],
    model: reporting.Models = None,
    target: reporting.Targets = None,
    precision: reporting.Precisions = None,
    hardware: reporting.Hardware = None,
    form: Annotated[Format, typer.Option("--format", help="How to print.")] = Format.TEXT,
    output: reporting.Output = None,
    db: Database = None,
) -> None:
    """Set two runs side by side. An engine or a commit stands for its latest sweep."""
    only = reporting.make_filter(model, target, precision, hardware)
    with open_store(db) as store:
        history = History(store)
        (a, left), (b, right) = history.side(a, only), history.side(b, only)
    pairs = comparison.pair_up(left, right)
    if not pairs:
        raise UsageError(f"neither {a} nor {b} has a result that matches")
    if form is Format.JSON:
        reporting.emit(reporting.as_json(comparison.comparison_json(a, b, pairs)), output)
    elif form is Format.CSV:
        reporting.emit(to_csv(comparison.CSV_FIELDS, comparison.flat_rows(pairs)), output)
    else:
        sections = comparison.comparison_sections(a, b, pairs)
        reporting.emit(markdown.render(sections) if form is Format.MARKDOWN else sections, output)

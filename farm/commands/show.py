"""`farm show`."""

import difflib
from typing import Annotated

import typer

from farm.commands import reporting
from farm.commands.options import Database, Format, TextOrJson, open_store, print_json
from farm.errors import UsageError
from farm.history import History
from reports.formats.model import model_json, model_sections


def show(
    model: Annotated[str, typer.Argument(help="A model's name, as in the reports.")],
    since: reporting.Since = None,
    last: Annotated[
        int, typer.Option(min=1, help="Runs to list for each job. JSON has them all.")
    ] = 15,
    target: reporting.Targets = None,
    precision: reporting.Precisions = None,
    hardware: reporting.Hardware = None,
    engine: reporting.Engines = None,
    branch: reporting.Branch = None,
    form: Format = TextOrJson.TEXT,
    db: Database = None,
) -> None:
    """Print one model's history: what changed, why it fails, and its results run by run."""
    only = reporting.make_filter(None, target, precision, hardware, engine)
    with open_store(db) as store:
        history = History(store)
        report = history.of_model(model, since, only, branch)
        if report.history.empty:
            near = difflib.get_close_matches(model, history.models() - {model})
            hint = f"; did you mean {' or '.join(near)}?" if near else ""
            filtered = " that match the filters" * any(
                [target, precision, hardware, engine, branch]
            )
            raise UsageError(f"{store.name} has no results of {model!r}{filtered}{hint}")
    if form is TextOrJson.JSON:
        print_json(model_json(model, report))
    else:
        reporting.emit(model_sections(model, report, last))

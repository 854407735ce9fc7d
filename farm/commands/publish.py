"""`farm publish`."""

from pathlib import Path
from typing import Annotated

import typer

from farm.commands import reporting
from farm.commands.options import Database, open_store
from farm.errors import UsageError
from farm.history import History
from reports.figures import counted
from reports.formats import page
from reports.rows import Filter


def publish(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to write the site.")],
    since: reporting.Since = None,
    model: reporting.Models = None,
    target: reporting.Targets = None,
    precision: reporting.Precisions = None,
    hardware: reporting.Hardware = None,
    engine: reporting.Engines = None,
    branch: Annotated[
        str | None,
        reporting.branch_option("The branch that the site opens on. Default: main."),
    ] = None,
    repo_url: reporting.RepositoryUrl = None,
    db: Database = None,
) -> None:
    """Write a static site with an overview, and a view of each run, cause and model.

    The overview has the findings of `farm report` with the same flags. The other views reach back
    to the first run. Open DIR/index.html, or put DIR on any web server.
    """
    only = reporting.make_filter(model, target, precision, hardware, engine)
    index = folder / "index.html"
    if index.is_file() and not page.is_page(index.read_bytes()):
        raise UsageError(f"{index} is not one of the farm's pages: move it, or name another folder")
    with open_store(db) as store:
        history = History(store)
        repository = reporting.repository(repo_url, history.runs)
        names = history.active_branches(first=branch)
        reports = {name: history.report(since, None, only, name) for name in names}
        rows = history.everything(only)
    if rows.empty:
        raise UsageError("no run has a result" + " that matches the filters" * (only != Filter()))
    try:
        page.publish(folder, reports, rows, repository)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    runs, models = counted(rows["run"].nunique(), "run"), counted(rows["model"].nunique(), "model")
    print(f"Wrote {index}: {runs} of {models}")

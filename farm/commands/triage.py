"""`farm triage`."""

from enum import StrEnum
from typing import Annotated

import typer

from farm.commands import reporting
from farm.commands.options import Database, open_store
from farm.errors import UsageError
from farm.history import History
from farm.results import Category, Stage
from reports.formats import markdown
from reports.formats.data import group_json
from reports.formats.wording import no_failures_section, triage_sections
from reports.rows import Filter


class Format(StrEnum):
    TEXT = "text"
    MARKDOWN = "md"
    JSON = "json"


def triage(
    run: Annotated[
        str | None, typer.Option(metavar="RUN", help="A run or a commit. Default: the latest run.")
    ] = None,
    since: reporting.Since = None,
    new: Annotated[
        bool, typer.Option("--new", help="Only causes that some job gained in these runs.")
    ] = False,
    stage: Annotated[
        list[str] | None, typer.Option("--stage", metavar="STAGE", help="Only these stages.")
    ] = None,
    category: Annotated[
        list[str] | None, typer.Option("--category", metavar="NAME", help="Only these categories.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Known failures too.")] = False,
    model: reporting.Models = None,
    target: reporting.Targets = None,
    precision: reporting.Precisions = None,
    hardware: reporting.Hardware = None,
    engine: reporting.Engines = None,
    branch: reporting.Branch = None,
    form: Annotated[Format, typer.Option("--format", help="How to print.")] = Format.TEXT,
    output: reporting.Output = None,
    db: Database = None,
) -> None:
    """Group failures by cause, and rank the causes by the models that a fix would unblock.

    With --since, it takes each job's latest result from all runs since then.
    """
    only = reporting.make_filter(model, target, precision, hardware, engine)
    with open_store(db) as store:
        history = History(store)
        window, groups = history.triage(since, run, only, branch)
        # "No failures" must not pass for good news where nothing was judged.
        statuses = None if groups else history.statuses(window, only)
    if window.inside and only != Filter() and statuses is not None and not statuses:
        raise UsageError(f"no result {window.label} matches the filters")

    # Imported rows may have stages and categories of their own.
    stages = reporting.chosen("--stage", stage, sorted({*Stage, *(g.cause.stage for g in groups)}))
    present = {group.cause.category for group in groups}
    categories = reporting.chosen("--category", category, sorted({*Category, *present}))
    groups = [
        group
        for group in groups
        if (not stages or group.cause.stage in stages)
        and (not categories or group.cause.category in categories)
        and (not new or group.new_jobs)
    ]
    shown = [group for group in groups if everything or not group.quiet]
    if form is Format.JSON:
        reporting.emit(reporting.as_json([group_json(group) for group in shown]), output)
        return
    scope = window.label if since or not window.inside else f"in run {window.inside[0].name}"
    scope += " that match" * bool(new or stages or categories)
    if statuses is None:
        sections = triage_sections(scope, shown, [g for g in groups if g.quiet and not everything])
    else:
        sections = [no_failures_section(scope, statuses)]
    reporting.emit(markdown.render(sections) if form is Format.MARKDOWN else sections, output)

"""`farm triage`."""

from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from farm.commands import reporting
from farm.commands.known import complete
from farm.commands.options import Database, open_store
from farm.errors import UsageError
from farm.history import History
from farm.results import Category, Stage
from farm.store import Store
from reports.formats import markdown
from reports.formats.data import group_json
from reports.formats.document import Section
from reports.formats.tracking import issue_sections, tracking_json, tracking_sections
from reports.formats.triage import no_failures_section, triage_sections
from reports.rows import Filter, Series
from reports.triage import Group


class Format(StrEnum):
    TEXT = "text"
    MARKDOWN = "md"
    JSON = "json"


def triage(
    run: Annotated[
        str | None, typer.Option(metavar="RUN", help="A run or a commit. Default: the latest runs.")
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
    table: Annotated[
        bool, typer.Option("--table", help="One table to track all causes, and the pass rates.")
    ] = False,
    issue: Annotated[
        str | None, typer.Option(metavar="SIGNATURE", help="The body of an issue for this cause.")
    ] = None,
    reduced: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For --issue. Default: MODEL-reduced.")
    ] = None,
    model: reporting.Models = None,
    target: reporting.Targets = None,
    precision: reporting.Precisions = None,
    hardware: reporting.Hardware = None,
    engine: reporting.Engines = None,
    branch: reporting.Branch = None,
    form: Annotated[
        Format | None, typer.Option("--format", help="Default: text, and md for --issue.")
    ] = None,
    output: reporting.Output = None,
    db: Database = None,
) -> None:
    """Group failures by cause, and rank the causes by the models that a fix would unblock.

    With --since, it takes each job's latest result from all runs since then.
    """
    if (table and issue) or (reduced and not issue) or (issue and form is Format.JSON):
        raise UsageError("--issue goes with --reduced, and with neither --table nor JSON")
    only = reporting.make_filter(model, target, precision, hardware, engine)
    with open_store(db) as store:
        history = History(store)
        window, groups = history.triage(since, run, only, branch)
        if issue is not None:
            return _print(_issue(store, groups, issue, reduced), form or Format.MARKDOWN, output)
        tracking = history.tracking(window, groups, only) if table else None
        # "No failures" must not pass for good news where nothing was judged.
        statuses = None if groups else history.statuses(window, only)
    if window.inside and only != Filter() and statuses is not None and not statuses:
        raise UsageError(f"no result {window.label} matches the filters")

    # Imported rows may have stages and categories of their own.
    stages = reporting.chosen("--stage", stage, sorted({*Stage, *(g.cause.stage for g in groups)}))
    present = {group.cause.category for group in groups}
    categories = reporting.chosen("--category", category, sorted({*Category, *present}))

    def wanted(group: Group) -> bool:
        cause = group.cause
        of_kind = cause.stage in (stages or [cause.stage])
        return of_kind and cause.category in (categories or [cause.category])

    groups = [group for group in groups if wanted(group) and (not new or group.new_jobs)]
    shown = [group for group in groups if everything or not group.quiet]
    scope = window.label if since or not window.inside else f"in run {window.inside[0].name}"
    scope += " that match" * bool(new or stages or categories)
    if tracking is not None:
        listed = {group.cause.signature for group in groups}
        kept = filter(wanted, tracking.previous_groups)
        earlier = [group for group in kept if not new or group.cause.signature in listed]
        tracking = replace(tracking, groups=groups, previous_groups=earlier)
    if form is Format.JSON:
        value = tracking_json(tracking) if tracking else [*map(group_json, shown)]
        return reporting.emit(reporting.as_json(value), output)
    if tracking is not None:
        sections = tracking_sections(scope, tracking)
    elif statuses is None:
        sections = triage_sections(scope, shown, [g for g in groups if g.quiet and not everything])
    else:
        sections = [no_failures_section(scope, statuses)]
    return _print(sections, form, output)


def _print(sections: Sequence[Section], form: Format | None, output: Path | None) -> None:
    reporting.emit(markdown.render(sections) if form is Format.MARKDOWN else sections, output)


def _issue(store: Store, groups: Sequence[Group], typed: str, given: Path | None) -> list[Section]:
    by_signature = {group.cause.signature: group for group in groups}
    group = by_signature[complete(typed, by_signature, "no failure of these runs", "triage")]
    run, job = group.example
    rows = store.rows([run], failed=True)
    # Its device is left out, because a job that fails early is stored without one.
    row = next(r for r in rows if replace(Series.of(r), hardware=job.hardware) == job)
    folder = given or Path(f"{job.model.replace('/', '-')}-reduced")
    is_reduced = (folder / "model.onnx").is_file()
    if given and not is_reduced:
        raise UsageError(f"{given} has no model.onnx; `farm reduce` writes such a folder")
    return issue_sections(group, row, str(folder), is_reduced)

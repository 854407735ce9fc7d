"""`farm report`."""

from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from farm.commands import reporting
from farm.commands.options import Database, open_store
from farm.errors import GateFailed, UsageError
from farm.history import History
from reports.analysis import CHANGE_LISTS, Report
from reports.figures import counted
from reports.formats import data, junit, markdown
from reports.formats.document import Section
from reports.formats.wording import report_sections
from reports.metrics import Kind
from reports.rows import Filter


class Format(StrEnum):
    TEXT = "text"
    MARKDOWN = "md"
    HTML = "html"
    JSON = "json"
    CSV = "csv"
    JUNIT = "junit"


def report(
    since: reporting.Since = None,
    until: reporting.Until = None,
    model: reporting.Models = None,
    target: reporting.Targets = None,
    precision: reporting.Precisions = None,
    hardware: reporting.Hardware = None,
    engine: reporting.Engines = None,
    branch: reporting.Branch = None,
    kind: Annotated[
        list[str] | None,
        typer.Option("--kind", metavar="KIND", help=f"Only these changes: {', '.join(Kind)}."),
    ] = None,
    form: Annotated[
        Format | None,
        typer.Option("--format", help="Default: by the ending of --output, else text."),
    ] = None,
    output: reporting.Output = None,
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="Exit with 1 if there is a regression.")
    ] = False,
    fail_on_missing: Annotated[
        bool,
        typer.Option("--fail-on-missing", help="Exit with 1 if a job has no verdict, or none ran."),
    ] = False,
    repo_url: reporting.RepositoryUrl = None,
    db: Database = None,
) -> None:
    """Tell what got worse since WHEN and still is, and what got better.

    Without --since, it compares the latest run with those before it and lists its results.
    """
    kinds = reporting.chosen("--kind", kind, list(Kind))
    only = reporting.make_filter(model, target, precision, hardware, engine)
    with open_store(db) as store:
        found = History(store).report(since, until, only, branch)
    if found.history.empty and only != Filter() and (found.window.inside or found.window.before):
        raise UsageError("no result matches the filters")
    if kinds:
        found = _of_kinds(found, kinds)
    results = since is None or not (found.compared or found.new or found.missing)
    reporting.emit(_render(found, form or _format_of(output), results, repo_url), output)
    if fail_on_regression and found.regressions:
        raise GateFailed(f"{counted(len(found.regressions), 'regression')} {found.window.label}")
    if fail_on_missing and (jobs := len(found.without_verdict)):
        raise GateFailed(f"no verdict on {counted(jobs, 'job')} {found.window.label}")
    if fail_on_missing and not found.history["inside"].any():
        raise GateFailed(f"no results {found.window.label}")


def _of_kinds(found: Report, kinds: Sequence[str]) -> Report:
    kept = {
        name: [each for each in getattr(found, name) if each.kind in kinds] for name in CHANGE_LISTS
    }
    return replace(found, **kept)  # type: ignore[arg-type]


def _format_of(output: Path | None) -> Format:
    endings = {f".{form}": form for form in Format} | {".xml": Format.JUNIT, ".htm": Format.HTML}
    return endings.get(output.suffix.lower() if output else "", Format.TEXT)


def _render(
    found: Report, form: Format, results: bool, repo_url: str | None
) -> str | list[Section]:
    match form:
        case Format.TEXT:
            return report_sections(found, results=results)
        case Format.MARKDOWN:
            return markdown.render(report_sections(found, results=results))
        case Format.HTML:
            from reports.formats import page  # Jinja is slow to import.

            runs = [*found.window.before, *found.window.inside]
            return page.render(found, reporting.repository(repo_url, runs))
        case Format.JSON:
            return reporting.as_json(data.report_json(found))
        case Format.CSV:
            return data.report_csv(found)
        case Format.JUNIT:
            return junit.render(found)

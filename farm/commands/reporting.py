"""Flags and output that the commands which read history share."""

import dataclasses
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from farm.diagnose.git import git, repository_with
from farm.errors import UsageError
from farm.provenance import branch_name
from reports.findings import Run
from reports.formats import terminal
from reports.formats.document import Section
from reports.formats.repository import Repository
from reports.rows import Filter


def _patterns(flag: str, what: str) -> Any:
    return typer.Option(flag, metavar="GLOB", help=f"Only {what}. Repeat it, or use commas.")


Models = Annotated[list[str] | None, _patterns("--model", "these models")]
Targets = Annotated[list[str] | None, _patterns("--target", "these targets")]
Precisions = Annotated[list[str] | None, _patterns("--precision", "these precisions")]
Hardware = Annotated[list[str] | None, _patterns("--hardware", "these devices")]
Engines = Annotated[list[str] | None, _patterns("--engine", "these engines")]


def branch_option(text: str) -> Any:
    """It takes a name as CI gives it, and gives the one that a sweep records."""
    return typer.Option(metavar="NAME", help=text, callback=lambda name: name and branch_name(name))


Branch = Annotated[
    str | None, branch_option("Only this branch's runs. Default: the latest run's branch.")
]

Since = Annotated[
    str | None,
    typer.Option(
        metavar="WHEN",
        help="yesterday, 7d, 36h, '2 weeks ago', a date or time, a run or a commit.",
    ),
]
Until = Annotated[
    str | None, typer.Option(metavar="WHEN", help="The window's end, included. Default: now.")
]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Write to this file, not to stdout."),
]
RepositoryUrl = Annotated[
    str | None,
    typer.Option(
        envvar="FARM_REPO_URL",
        metavar="URL",
        help="The repository to which HTML links commits. Default: git's remote `origin`.",
    ),
]


def repository(url: str | None, runs: Sequence[Run]) -> Repository:
    """By default the remote of the farm's checkout if that has the last commit, else git's here."""
    if url is not None:
        if (given := Repository.at(url)).url is None:
            raise UsageError("--repo-url needs an address such as https://github.com/OWNER/NAME")
        return given
    commit = next((run.commit for run in reversed(runs) if run.commit), None)
    if commit is None or not shutil.which("git"):
        return Repository()
    checkout = repository_with(commit, [Path(__file__).parent, Path.cwd()])
    return Repository.at(git(checkout, "remote", "get-url", "origin").stdout)


def listed(values: Sequence[str] | None) -> tuple[str, ...]:
    return tuple(
        part.strip() for value in values or () for part in value.split(",") if part.strip()
    )


def make_filter(*flags: Sequence[str] | None) -> Filter:
    """From the flags in the order of `Filter`'s fields. A name may itself contain a comma."""
    patterns = (tuple(dict.fromkeys([*(values or ()), *listed(values)])) for values in flags)
    names = (field.name for field in dataclasses.fields(Filter))
    given: dict[str, Any] = dict(zip(names, patterns, strict=False))
    return Filter(**given)


def chosen(flag: str, values: Sequence[str] | None, choices: Sequence[str]) -> tuple[str, ...]:
    for value in listed(values):
        if value not in choices:
            raise UsageError(f"{flag} {value!r} is not one of {', '.join(choices)}")
    return listed(values)


def as_json(value: object) -> str:
    return json.dumps(value, indent=2, allow_nan=False) + "\n"


def emit(content: str | Sequence[Section], output: Path | None = None) -> None:
    """Write a finished document, which is UTF-8 whatever the locale, or sections as text."""
    if not isinstance(content, str):
        text = terminal.render(content)
        if output is None and sys.stdout.isatty():
            Console().print(text, soft_wrap=True)
            return
        content = text.plain + "\n"
    if output is None:
        sys.stdout.flush()
        sys.stdout.buffer.write(content.encode())
        return
    try:
        output.write_text(content, "utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None

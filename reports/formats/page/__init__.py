"""Reports for a browser: one HTML file, or a static site.

Both are the same page. The file holds all of its data. The site keeps each model's and each run's
results in a file of their own, which is loaded when that view is opened.
"""

import base64
import hashlib
import re
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

import jinja2
import msgspec
import numpy as np
import pandas as pd
from markupsafe import Markup

from reports.analysis import Report
from reports.figures import counted
from reports.formats.data import Json
from reports.formats.document import one_line
from reports.formats.page.content import Content
from reports.formats.page.findings import shown_rows
from reports.formats.repository import Repository
from reports.formats.wording import report_sections
from reports.metrics import HEADLINE, METRICS

__all__ = ["is_page", "publish", "render"]

_STYLES = ["uplot/uPlot.min.css", "page.css"]
_SCRIPTS = ["elements", "data", "table", "chart", "results", "findings", "views", "router"]
_INDEX = "data"
_PART_FILE = re.compile(r"[0-9a-f]{16}\.js")
_NO_LINKS = Repository()

_FILE_BYTES = 4_000_000
"""About as much history as the single file holds."""
_ROW_BYTES = 50


def render(report: Report, repository: Repository = _NO_LINKS) -> str:
    """One file that needs nothing else."""
    parts: dict[str, Json] = {}

    def keep(part: Json) -> str:
        name = f"part-{len(parts)}"
        parts[name] = part
        return name

    history = report.history
    branch = next(
        (run.branch for run in [*report.window.before, *report.window.inside][::-1]), None
    )
    content = Content({branch: report}, history, repository)
    recent = history["order"].isin(_runs_that_fit(history))
    kept = recent | history.index.isin(shown_rows(report).index)
    results = keep(content.results.table(np.flatnonzero(kept), METRICS.values()))
    abridged = set(history.loc[~kept, "run"])
    of_run = {run: {"part": results, "abridged": run in abridged} for run in content.numbering.runs}
    index = content.index(keep, dict.fromkeys(content.models, results), of_run)
    if abridged:
        runs = counted(history.loc[recent, "order"].nunique(), "run")
        index["remark"] = (
            f"This file has all results of the last {runs}; farm publish has them all."
        )
    return _page(report, {_INDEX: index, **parts})


def publish(
    folder: Path,
    reports: Mapping[str | None, Report],
    history: pd.DataFrame,
    repository: Repository = _NO_LINKS,
) -> None:
    """Write a site that opens on the first of `reports`, which are by branch.

    A part is named after its content, so browsers may cache it and an unchanged one is not written
    again. index.html is replaced at once when all parts are there, and the old parts go after it.
    """
    data = folder / "data"
    data.mkdir(parents=True, exist_ok=True)
    unused = {path for path in data.iterdir() if _PART_FILE.fullmatch(path.name)}

    def keep(part: Json) -> str:
        encoded = msgspec.json.encode(part)
        name = hashlib.sha256(encoded).hexdigest()[:16]
        path = data / f"{name}.js"
        if not path.exists():
            _write(path, b'receive("%b",%b);\n' % (name.encode(), encoded))
        unused.discard(path)
        return name

    content = Content(reports, history, repository)

    def split(column: str) -> dict[str, np.ndarray]:
        groups = history.groupby(column, observed=True).indices
        return {str(name): np.asarray(places) for name, places in groups.items()}

    table = content.results.table
    of_model = {name: keep(table(rows, METRICS.values())) for name, rows in split("model").items()}
    of_run = {name: {"part": keep(table(rows, HEADLINE))} for name, rows in split("run").items()}
    index = content.index(keep, of_model, of_run)
    _write(folder / "index.html", _page(next(iter(reports.values())), {_INDEX: index}).encode())
    for path in unused:
        path.unlink()


def is_page(content: bytes) -> bool:
    """Whether this is a page that `render` or `publish` wrote."""
    return f'<script id="{_INDEX}" type="application/json">'.encode() in content


def _runs_that_fit(history: pd.DataFrame) -> pd.Index:
    """The `order` of the latest runs. A message that repeats is stored once."""
    messages = history.sort_values("order")["message"].drop_duplicates(keep="last")
    sizes = messages.map(len, na_action="ignore").reindex(history.index).fillna(0) + _ROW_BYTES
    by_run = sizes.groupby(history["order"]).sum()[::-1]
    return by_run.index[by_run.cumsum() - by_run < _FILE_BYTES]


def _write(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(content)
    partial.replace(path)


def _page(report: Report, parts: Mapping[str, Json]) -> str:
    def read(name: str) -> str:
        return files(__name__).joinpath(name).read_text("utf-8")

    own = "\n".join(read(f"scripts/{name}.js") for name in _SCRIPTS)
    library = f"/*!\n{read('uplot/LICENSE')}\n*/\n{read('uplot/uPlot.iife.min.js')}"
    script, style = f'"use strict";\n{library}\n{own}', "\n".join(map(read, _STYLES))
    summary = report_sections(report, results=False)[0]
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(read("page.html")).render(
        summary={
            "title": one_line(summary.title),
            "tone": summary.tone,
            "notes": [*map(one_line, summary.notes)],
        },
        # JSON has "<" only inside strings, where the escape keeps it from ending the element.
        parts={
            name: Markup(msgspec.json.encode(part).decode().replace("<", r"\u003c"))
            for name, part in parts.items()
        },
        style=Markup(style),
        script=Markup(script),
        # Only the page's own script runs, and the parts that it loads.
        policy=f"default-src 'none'; img-src data:; style-src {_digest(style)}; "
        f"script-src {_digest(script)} 'strict-dynamic'",
    )


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

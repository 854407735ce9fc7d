"""A report as one HTML file that needs nothing else."""

import base64
import hashlib
import json
from collections import Counter, defaultdict
from importlib.resources import files
from itertools import groupby
from typing import Any

import jinja2
import numpy as np
import pandas as pd
from markupsafe import Markup

from reports.analysis import Report
from reports.formats.data import Json
from reports.formats.document import one_line, printable
from reports.formats.wording import describe, report_sections, short_commit
from reports.rows import Row, Series, records

_MOST_POINTS = 180_000
"""In all plots together: about 4 MB. The series share them, and each keeps its latest."""

_MESSAGE_BUDGET = 1_500_000
_MOST_ROWS = 200
_MEASURES = ("latency_ms", "compile_s", "rel_error")


def render(report: Report) -> str:
    assets = files(__name__)
    style, script, template = (
        assets.joinpath(name).read_text("utf-8") for name in ("page.css", "page.js", "page.html")
    )
    summary, *sections = report_sections(report, results=False)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["line"] = one_line
    # JSON has "<" only inside strings, where the escape keeps it from ending the script element.
    data = json.dumps(_data(report), separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")
    return environment.from_string(template).render(
        summary=summary,
        sections=sections,
        most_rows=_MOST_ROWS,
        data=Markup(data),
        style=Markup(style),
        script=Markup(script),
        policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}",
    )


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _data(report: Report) -> Json:
    history = report.history
    runs = records(history.drop_duplicates("order").sort_values("order"))
    current = records(report.current)
    categories = Counter(row["category"] or row["status"] for row in current if row["failed"])
    return {
        "runs": [
            [one_line(row["run"]), f"{row['started']:%Y-%m-%d}", short_commit(row["commit"])]
            for row in runs
        ],
        "precisions": sorted({row["precision"] for row in current}, reverse=True),
        "trend": _trend(history),
        "categories": categories.most_common(),
        "models": _models(report, current),
    }


def _trend(history: pd.DataFrame) -> dict[str, list[list[int]]]:
    """For each precision: the run, the jobs that pass and those that have a verdict.

    Each job counts with its latest verdict, so that a run of a few models makes no cliff. It
    leaves after the last run that has it.
    """
    rows = history[~history["lost"]].sort_values("order", kind="stable")
    trend = {}
    for precision, group in rows.groupby("precision", observed=True):
        good = group["status"].isin(["pass", "compiled"]).astype(int)
        gained = good - good.groupby(group["family"]).shift(fill_value=0)
        events = pd.DataFrame({"pass": gained, "jobs": ~group["family"].duplicated()})
        last = ~group["family"].duplicated(keep="last")
        leaving = pd.DataFrame({"pass": good * last, "jobs": last}).groupby(group["order"]).sum()
        totals = events.groupby(group["order"]).sum().cumsum() - leaving.cumsum() + leaving
        trend[str(precision)] = totals.reset_index().to_numpy().tolist()
    return trend


def _models(report: Report, current: list[Row]) -> list[Json]:
    plots = _plots(report.history, report.current)
    changes = defaultdict(list)
    for change in (*report.regressions, *report.suspects, *report.improvements):
        tone = "good" if not change.worse else "bad" if change.confirmed else "doubtful"
        text = f"{change.kind} {describe(change)}, from run {change.first_changed.name}"
        changes[change.series].append([tone, one_line(text)])
    longest = min(_MESSAGE_BUDGET // max(sum(bool(row["message"]) for row in current), 1), 2000)

    def job(row: Row) -> Json:
        message = printable(row["message"] or "")
        return {
            "status": row["status"],
            "category": row["category"],
            "message": message if len(message) <= longest else message[:longest] + "...",
            "now": [_rounded(row[name]) for name in _MEASURES],
            "changes": changes[Series.of(row)],
            "history": plots.get(row["series"], [[], [], [], [], []]),
        }

    def place(row: Row) -> tuple[str, ...]:
        return tuple(row[name] or "" for name in ("model", "target", "hardware", "engine"))

    return [
        {
            "name": one_line(model),
            "setup": [one_line(each) for each in setup],
            "jobs": {row["precision"]: job(row) for row in rows},
        }
        for (model, *setup), rows in groupby(sorted(current, key=place), place)
    ]


def _plots(history: pd.DataFrame, current: pd.DataFrame) -> dict[int, list[list[Any]]]:
    """For each series: its runs, the ones that failed, and then each of `_MEASURES`."""
    rows = history[history["series"].isin(current["series"]) & ~history["lost"]]
    rows = rows.groupby("series").tail(max(_MOST_POINTS // max(len(current), 1), 2))
    order, failed = rows["order"].to_numpy(), rows["failed"].to_numpy()
    measures = [np.array([*map(_rounded, rows[name].tolist())], object) for name in _MEASURES]
    return {
        int(series): [  # type: ignore[call-overload]
            order[places].tolist(),
            order[places][failed[places]].tolist(),
            *(values[places].tolist() for values in measures),
        ]
        for series, places in rows.groupby("series").indices.items()
    }


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.3g}") if value is not None and abs(value) < np.inf else None

"""The page's data: an index, and named parts that a view loads when it needs them."""

from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from reports.analysis import Report
from reports.branches import Branches
from reports.findings import RUN_COLUMNS, Run
from reports.formats.data import Json
from reports.formats.document import printable
from reports.formats.page.findings import listed_jobs, report_part
from reports.formats.page.tables import Numbering, Results, filled
from reports.formats.repository import Repository
from reports.metrics import HEADLINE, METRICS, Metric
from reports.rows import FAMILY, Series, causes_of, records

Keep = Callable[[Json], str]
"""Stores a part, and returns the name by which the page loads it."""


class Content:
    def __init__(
        self, reports: Mapping[str | None, Report], history: pd.DataFrame, repository: Repository
    ) -> None:
        """`reports` are by branch, and the page opens on the first. `history` is prepared rows."""
        self._reports, self._history, self._repository = reports, history, repository
        others = (job for report in reports.values() for job in listed_jobs(report))
        self.numbering = Numbering(history, others)
        self.results = Results(history, self.numbering, METRICS.values())
        self.models = list(dict.fromkeys(job.model for job in self.numbering.jobs))
        firsts = history[[*RUN_COLUMNS, "order", "dirty", "rerun_of"]].drop_duplicates("order")
        self._runs = records(firsts.sort_values("order"))
        self._branches = Branches([Run.of(row) for row in self._runs])

    def index(self, keep: Keep, of_model: Mapping[str, str], of_run: Mapping[str, Json]) -> Json:
        """`of_model` names the part with each model's results. `of_run` has fields for each run."""
        setups: dict[tuple[str, ...], int] = {}
        models = {name: number for number, name in enumerate(self.models)}
        jobs = []
        for job in self.numbering.jobs:
            setup = self.numbering.label(job), self.numbering.place(job), job.precision
            jobs.append([models[job.model], setups.setdefault(setup, len(setups))])
        names = ("label", "place", "precision")
        return {
            "main": printable(self._branches.main or ""),
            "branches": [
                self._branch(name, report, keep) for name, report in self._reports.items()
            ],
            "metrics": [*map(_metric, METRICS.values())],
            "models": [{"name": printable(name), "part": of_model.get(name)} for name in models],
            "setups": [dict(zip(names, map(printable, each), strict=True)) for each in setups],
            "jobs": jobs,
            "runs": self._run_entries(of_run),
            "causes": self._causes(),
        }

    def _branch(self, name: str | None, report: Report, keep: Keep) -> Json:
        name = name or self._branches.main
        own = [row["order"] for row in self._runs if self._branches.has(name, Run.of(row))]
        rows = self._history[self._history["order"].isin(own)]
        # Charts refer to runs by their number, and a filter leaves gaps in `order`.
        rows = rows.assign(order=self.numbering.runs_of(rows))
        part = report_part(report, rows, self.numbering, self._repository)
        return {"name": printable(name or ""), "part": keep(part)}

    def _run_entries(self, of_run: Mapping[str, Json]) -> list[Json]:
        entries: dict[str, Json] = {
            row["run"]: {
                "name": printable(row["run"]),
                "started": row["started"].timestamp(),
                "branch": printable(self._branches.of(Run.of(row)) or ""),
                "commit": self._repository.commit(row["commit"]),
                **filled({"dirty": row["dirty"], "rerun_of": row["rerun_of"]}),
                "statuses": {},
                "places": [],
                **of_run[row["run"]],
            }
            for row in self._runs
        }
        counts: Any = self._history.value_counts(["run", "status"])
        for (run, status), count in counts[counts > 0].items():
            entries[run]["statuses"][printable(status)] = count
        place = [name for name in FAMILY if name not in ("model", "precision")]
        for row in records(self._history[["run", *FAMILY]].drop_duplicates(["run", *place])):
            entries[row["run"]]["places"].append(printable(self.numbering.place(Series.of(row))))
        return list(entries.values())

    def _causes(self) -> Json:
        """Those of earlier runs too, so that every failure in a run's view has its cause."""
        history = self._history
        examples = records(
            history[history["signature"].notna() & ~history["signature"].duplicated()]
        )
        unknown = {"pattern": "unknown", "stage": "unknown", "category": "unknown"}
        named = {signature: unknown for row in examples for signature in row["signature"].split()}
        causes = [cause for row in examples for cause in causes_of(row)]
        causes += [group.cause for report in self._reports.values() for group in report.failures]
        return named | {
            cause.signature: {name: printable(getattr(cause, name)) for name in unknown}
            for cause in causes
        }


def _metric(metric: Metric) -> Json:
    return {
        "kind": metric.kind,
        "column": metric.column,
        "title": f"{metric.label} {metric.unit}".rstrip(),
        "scientific": metric.scientific,
        "share": metric.share,
        "of_wrong_answers": metric.of_wrong_answers,
        "headline": metric in HEADLINE,
    }

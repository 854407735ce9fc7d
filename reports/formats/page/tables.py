"""Results as the columns that the page's scripts read."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import numpy.typing as npt
import pandas as pd

from reports.formats.data import Json
from reports.formats.document import printable
from reports.formats.wording import labeller
from reports.metrics import Metric
from reports.rows import FAMILY, Row, Series, records

Places = npt.NDArray[np.intp]

_OUTCOME = ["status", "stage", "category", "message", "signature", "replaced"]


class Numbering:
    """A number for each job and each run, by which results refer to them.

    Both are numbered in order of first appearance, so a new night changes no earlier number.
    """

    def __init__(self, history: pd.DataFrame, other_jobs: Iterable[Series]) -> None:
        by_time = history[[*FAMILY, "family", "order", "run"]].sort_values("order", kind="stable")
        firsts = map(Series.of, records(by_time.drop_duplicates("family")))
        self.jobs = {job: n for n, job in enumerate(dict.fromkeys([*firsts, *other_jobs]))}
        self.runs = {run: n for n, run in enumerate(by_time["run"].drop_duplicates())}
        self.label = labeller(list(self.jobs))

    def place(self, job: Series) -> str:
        """The job's label without its precision."""
        return self.label(replace(job, precision=""))

    def jobs_of(self, rows: pd.DataFrame) -> Places:
        firsts = records(rows[[*FAMILY, "family"]].drop_duplicates("family"))
        numbers = {row["family"]: self.jobs[Series.of(row)] for row in firsts}
        return rows["family"].map(numbers).to_numpy(np.intp)

    def runs_of(self, rows: pd.DataFrame) -> Places:
        numbers = pd.Index(self.runs).get_indexer(rows["run"].cat.categories)
        return np.asarray(numbers[rows["run"].cat.codes], np.intp)


class Results:
    """Prepared rows, converted once so that thousands of tables can be cut from them quickly."""

    def __init__(self, rows: pd.DataFrame, numbering: Numbering, metrics: Iterable[Metric]) -> None:
        self.jobs, self.runs = numbering.jobs_of(rows), numbering.runs_of(rows)
        self._values = {m.column: _rounded(rows[m.column].to_numpy(float)) for m in metrics}
        # The first result of a series that is not its job's first: the file or the shapes are new.
        began = rows.groupby("family")["order"].transform("min")
        rows = rows.assign(replaced=~rows["series"].duplicated() & (rows["order"] > began))
        groups = rows.groupby(_OUTCOME, observed=True, dropna=False, sort=False)
        self._outcome = groups.ngroup().to_numpy()
        firsts = np.unique(self._outcome, return_index=True)[1]
        self._outcomes = [_outcome(row) for row in records(rows[_OUTCOME].iloc[firsts])]

    def table(self, places: Places, metrics: Iterable[Metric]) -> Json:
        """The rows at those positions. Each distinct outcome, with its message, stands once."""
        outcome, distinct = pd.factorize(self._outcome[places])
        columns = {metric.column: self._values[metric.column][places] for metric in metrics}
        return {
            "jobs": self.jobs[places].tolist(),
            "runs": self.runs[places].tolist(),
            "outcome": outcome.tolist(),
            "outcomes": [self._outcomes[each] for each in distinct],
            "values": {
                name: values.tolist()
                for name, values in columns.items()
                if np.isfinite(values).any()
            },
        }


def filled(fields: Mapping[str, object]) -> Json:
    """Without the fields that are empty, and with text that is safe to show."""
    return {
        name: printable(value) if isinstance(value, str) else value
        for name, value in fields.items()
        if value
    }


def _outcome(row: Row) -> Json:
    return filled({**row, "signature": None, "signatures": (row["signature"] or "").split()})


def _rounded(values: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    """To four significant digits or a whole number, so that each value prints short."""
    with np.errstate(all="ignore"):
        scale = 10 ** (3 - np.floor(np.log10(abs(values)))).clip(0, 22)
        rounded: npt.NDArray[np.float64] = np.rint(values * scale) / scale
    return rounded

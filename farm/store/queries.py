"""Result rows, chosen by run, time and model: as plain dictionaries, or as a DataFrame."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from farm.results import Status
from farm.store.schema import FAILED, details, results, runs

if TYPE_CHECKING:
    import pandas as pd

_OF_RUN: dict[str, sa.Column[Any]] = {
    "run": runs.c.name,
    "started": runs.c.started,
    "commit": runs.c.commit,
    "dirty": runs.c.dirty,
    "branch": runs.c.branch,
    "rerun_of": runs.c.rerun_of,
    "versions": runs.c.versions,
}
_OF_RESULT: dict[str, sa.Column[Any]] = {
    column.name: column
    for column in (*results.c, *details.c)
    if column.name not in ("id", "run_id", "result_id")
}
COLUMNS = (*_OF_RUN, *_OF_RESULT)
BRIEF_COLUMNS = tuple(name for name in COLUMNS if name not in details.c)

# Rows fetched at a time. As Python objects they take many times what they take in a frame.
_CHUNK = 20_000


@dataclass(frozen=True, kw_only=True)
class Selection:
    since: datetime | None = None
    until: datetime | None = None
    runs: Collection[str] | None = None
    models: Collection[str] | None = None
    failed: bool = False

    def of_runs(self) -> list[sa.ColumnElement[bool]]:
        conditions: list[sa.ColumnElement[bool]] = []
        if self.since is not None:
            conditions.append(runs.c.started >= self.since)
        if self.until is not None:
            conditions.append(runs.c.started <= self.until)
        if self.runs is not None:
            conditions.append(runs.c.name.in_(self.runs))
        return conditions

    def of_results(self) -> list[Any]:
        conditions: list[Any] = []
        if of_runs := self.of_runs():
            conditions.append(results.c.run_id.in_(sa.select(runs.c.id).where(*of_runs)))
        if self.models is not None:
            conditions.append(results.c.model.in_(self.models))
        if self.failed:
            conditions.append(FAILED)
        return conditions


def read_rows(
    connection: sa.Connection, names: Collection[str], failed: bool
) -> list[dict[str, Any]]:
    fine = [status.value for status in Status if status.ok and failed]
    query = (
        sa.select(*(column.label(name) for name, column in (_OF_RUN | _OF_RESULT).items()))
        .select_from(results.join(runs).outerjoin(details))
        .where(runs.c.name.in_(names), results.c.status.not_in(fine))
        .order_by(runs.c.started, runs.c.id, results.c.model, results.c.precision.desc())
        .order_by(results.c.engine, results.c.series_batch)
    )
    rows = connection.execute(query).mappings()
    return [
        {**row, "started": row["started"].isoformat(), "versions": row["versions"] or None}
        for row in rows
    ]


def read_frame(
    connection: sa.Connection, names: Sequence[str], selection: Selection
) -> "pd.DataFrame":
    import pandas as pd

    columns = [_OF_RESULT[name] for name in names if name not in _OF_RUN]
    bulky = any(column.table is details for column in columns)
    query = (
        sa.select(results.c.run_id, *map(_undecoded, columns))
        .select_from(results.outerjoin(details) if bulky else results)
        .where(*selection.of_results())
    )
    frame = _fetch(connection, query, [results.c.run_id, *columns])

    # Read after the results, so that a sweep that starts meanwhile leaves no row without its run.
    of_runs = sa.select(runs.c.id, *_OF_RUN.values()).order_by(runs.c.started, runs.c.id)
    by_run = pd.DataFrame(list(connection.execute(of_runs)), columns=["id", *_OF_RUN]).astype(
        {"run": "str", "commit": "str", "dirty": "boolean", "branch": "str", "rerun_of": "str"}
    )
    by_run["started"] = pd.to_datetime(by_run["started"], utc=True)
    positions = pd.Index(by_run["id"]).get_indexer(pd.Index(frame["run_id"]))
    for name in _OF_RUN.keys() & set(names):
        frame[name] = by_run[name].array.take(positions)
    return frame[list(names)].take(positions.argsort(kind="stable")).reset_index(drop=True)


def _undecoded(column: sa.Column[Any]) -> sa.ColumnElement[Any]:
    return sa.cast(column, sa.Text) if isinstance(column.type, sa.JSON) else column


def _fetch(
    connection: sa.Connection, query: sa.Select[Any], columns: Sequence[sa.Column[Any]]
) -> "pd.DataFrame":
    import numpy as np
    import pandas as pd

    parts: list[list[np.ndarray]] = [[] for _ in columns]
    with connection.execute(query) as result:
        # The driver's own tuples: SQLAlchemy's rows would double the time.
        while rows := result.cursor.fetchmany(_CHUNK):
            table = np.array(rows, dtype=object)
            for part, column, values in zip(parts, columns, table.T, strict=True):
                part.append(_compact(values, column))
    return pd.DataFrame(
        {
            column.name: pd.Series(np.concatenate(part) if part else [], dtype=_dtype(column))
            for column, part in zip(columns, parts, strict=True)
        }
    )


def _dtype(column: sa.Column[Any]) -> str:
    kinds = {sa.JSON: "object", sa.Text: "str", sa.Boolean: "boolean"}
    return kinds.get(type(column.type), "float64")


def _compact(values: Any, column: sa.Column[Any]) -> Any:
    """Numbers unboxed, and equal texts as one object, decoded once if they are JSON."""
    import numpy as np
    import pandas as pd

    if _dtype(column) in ("float64", "boolean"):
        return values.astype(np.float64)
    codes, distinct = pd.factorize(values)
    decoded = map(json.loads, distinct) if _dtype(column) == "object" else distinct
    return np.fromiter([*decoded, None], dtype=object)[codes]  # A null has the code -1.

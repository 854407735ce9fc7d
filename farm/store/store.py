"""Everything that the farm reads from and writes to its database."""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Self

import sqlalchemy as sa

from farm.errors import UsageError
from farm.results import Result, Status
from farm.store import schema
from farm.store.database import Database
from farm.store.queries import BRIEF_COLUMNS, Selection, read_frame, read_rows
from farm.store.records import CLOCK_SKEW, LONGEST_RUN, Run, RunState
from farm.store.schema import SERIES, details, known_failures, pending_jobs, results, runs
from farm.text import storable
from reports.commits import same_commit
from reports.known import Acceptance, Known
from reports.signatures import signature_key

if TYPE_CHECKING:
    import pandas as pd

_OUTCOME = ("status", "latency_ms", "compile_s")
_RUN_FIELDS = [runs.c[field.name] for field in dataclasses.fields(Run)]


class NameTaken(UsageError):
    """Another run has this name."""


class Store:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.name = database.name
        """The file, or the URL without its password."""

    @classmethod
    def open(cls, location: str, *, create: bool = True) -> Self:
        """Open a SQLite file or a URL, and migrate it if it is older than this release."""
        return cls(Database(location, create=create))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drops its connections. Used again, it makes new ones."""
        self._database.close()

    def runs(self) -> list[Run]:
        """Every run, the oldest first."""
        with self._database.reading() as connection:
            rows = connection.execute(sa.select(*_RUN_FIELDS).order_by(runs.c.started, runs.c.id))
            return [_run(row) for row in rows.mappings()]

    def run(self, name: str | None = None) -> Run:
        """The run of that name, or the latest that is not dated in the future."""
        future = runs.c.started > datetime.now(UTC) + CLOCK_SKEW
        query = sa.select(*_RUN_FIELDS).order_by(future, runs.c.started.desc(), runs.c.id.desc())
        query = query.limit(1)
        if name is not None:
            query = query.where(runs.c.name == storable(name))
        with self._database.reading() as connection:
            row = connection.execute(query).mappings().first()
        if row is None:
            wanted = "runs yet" if name is None else f"run {name!r}; `farm runs` lists them"
            raise UsageError(f"{self.name} has no {wanted}")
        return _run(row)

    def frame(
        self,
        columns: Sequence[str] = BRIEF_COLUMNS,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        runs: Collection[str] | None = None,
        models: Collection[str] | None = None,
        failed: bool = False,
    ) -> "pd.DataFrame":
        """Result rows, in the order of their runs' starts. `since` and `until` are inclusive.

        `columns` are names from `COLUMNS`, and the time taken grows with their
        number. Numbers are float64. Lists and mappings are as in JSON, or
        None if empty; equal ones are shared between rows, so leave them unchanged. `failed` keeps
        the rows that have a signature: those that are not `pass`, `compiled` or `infra`.
        """
        selection = Selection(since=since, until=until, runs=runs, models=models, failed=failed)
        with self._database.reading() as connection:
            return read_frame(connection, columns, selection)

    def rows(self, runs: Collection[str], *, failed: bool = False) -> list[dict[str, Any]]:
        """The results of those runs, ready for JSON; with `failed`, those that did not pass."""
        with self._database.reading() as connection:
            return read_rows(connection, runs, failed)

    def first_seen(self, among: Collection[str] | None = None) -> dict[str, datetime]:
        """For each stored signature, the start of the earliest run that has it, among those."""
        pairs = sa.select(results.c.signature, results.c.run_id).where(schema.FAILED).distinct()
        seen = pairs.subquery()
        query = (
            sa.select(seen.c.signature, sa.func.min(runs.c.started))
            .join_from(seen, runs, seen.c.run_id == runs.c.id)
            .where(*Selection(runs=among).of_runs())
            .group_by(seen.c.signature)
        )
        with self._database.reading() as connection:
            return dict(connection.execute(query).all())

    def latest(
        self, engines: Collection[str], target: str | None
    ) -> dict[tuple[str, str, str, int | None], tuple[Status, float]]:
        """By model, precision, engine and batch: the last status and duration in 100 runs.

        The batch is None for a model that allows only one, whose result stands for every size.
        """
        newest = sa.select(runs.c.id, runs.c.started).order_by(runs.c.started.desc()).limit(100)
        recent = newest.subquery()
        job = [*results.c["model", "precision", "engine", "series_batch"]]
        age = sa.func.row_number().over(partition_by=job, order_by=recent.c.started.desc())
        ranked = (
            sa.select(*job, *results.c["fixed_batch", "status", "duration_s"], age.label("age"))
            .join_from(results, recent, results.c.run_id == recent.c.id)
            .where(results.c.engine.in_(engines), results.c.target == (target or results.c.target))
            .subquery()
        )
        with self._database.reading() as connection:
            rows = connection.execute(sa.select(ranked).where(ranked.c.age == 1))
            return {
                (model, precision, engine, None if fixed else batch): (Status(status), seconds or 0)
                for model, precision, engine, batch, fixed, status, seconds, _ in rows
            }

    def status_counts(self, run_names: Collection[str]) -> dict[str, Counter[Status]]:
        query = (
            sa.select(runs.c.name, results.c.status, sa.func.count())
            .select_from(results.join(runs))
            .where(runs.c.name.in_(run_names))
            .group_by(runs.c.name, results.c.status)
        )
        counts: dict[str, Counter[Status]] = {name: Counter() for name in run_names}
        with self._database.reading() as connection:
            for name, status, count in connection.execute(query):
                counts[name][Status(status)] = count
        return counts

    def source_of(self, model: str) -> str | None:
        """Where the model of this name came from when it last ran."""
        query = (
            sa.select(results.c.source)
            .select_from(results.join(runs))
            .where(results.c.model == storable(model), results.c.source.is_not(None))
            .order_by(runs.c.started.desc())
        )
        with self._database.reading() as connection:
            source: str | None = connection.scalar(query.limit(1))
        return source

    def fixed_batches(self, run: str) -> dict[str, int]:
        """The models of a run that allow only one batch size, with that size."""
        query = sa.select(results.c.model, results.c.batch).order_by(results.c.model)
        query = query.where(results.c.run_id == _id_of(run), results.c.fixed_batch)
        query = query.where(results.c.batch.is_not(None))  # A job that fails early has no size.
        with self._database.reading() as connection:
            return dict(connection.execute(query).all())

    def start_run(self, run: Run, jobs: Iterable[Mapping[str, Any]]) -> None:
        """Record a run with its jobs, which are numbered from 0."""
        try:
            with self._database.writing() as connection:
                run_id = _insert_run(connection, run)
                pending = [{"run_id": run_id, "number": n, "job": j} for n, j in enumerate(jobs)]
                if pending:
                    connection.execute(pending_jobs.insert(), pending)
        except sa.exc.IntegrityError:
            raise NameTaken(f"{self.name} already has a run named {run.name!r}") from None

    def pending_jobs(self, run: str) -> dict[int, dict[str, Any]]:
        query = (
            sa.select(pending_jobs.c.number, pending_jobs.c.job)
            .where(pending_jobs.c.run_id == _id_of(run))
            .order_by(pending_jobs.c.number)
        )
        with self._database.reading() as connection:
            return dict(connection.execute(query).all())

    def finish_job(self, run: str, number: int, result: Result) -> None:
        """Store a job's result, unless it has one. Safe to repeat when the outcome is unknown."""
        claim = (
            pending_jobs.delete()
            .where(pending_jobs.c.run_id == _id_of(run), pending_jobs.c.number == number)
            .returning(pending_jobs.c.run_id)
        )
        with self._database.writing() as connection:
            if (run_id := connection.scalar(claim)) is not None:
                _insert_results(connection, run_id, [result])

    def drop_job(self, run: str, number: int) -> None:
        """Take a pending job out of its run's plan. Safe to repeat."""
        job = (pending_jobs.c.run_id == _id_of(run), pending_jobs.c.number == number)
        with self._database.writing() as connection:
            if connection.execute(pending_jobs.delete().where(*job)).rowcount:
                fewer = runs.update().where(runs.c.name == run).values(jobs=runs.c.jobs - 1)
                connection.execute(fewer)

    def take_over(self, run: Run, host: str, pid: int) -> bool:
        """Become the driver of a run, unless another has been since `run` was read."""
        update = (
            runs.update()
            .where(runs.c.name == run.name, runs.c.heartbeat == run.heartbeat)
            .values(state=RunState.RUNNING.value, heartbeat=datetime.now(UTC), host=host, pid=pid)
        )
        with self._database.writing() as connection:
            return connection.execute(update).rowcount == 1

    def mark(self, run: str, state: RunState) -> None:
        """Record the state of a run, and that its driver is alive now."""
        now = datetime.now(UTC)
        finished = now if state is RunState.FINISHED else None
        with self._database.writing() as connection:
            connection.execute(
                runs.update()
                .where(runs.c.name == run)
                .values(state=state.value, heartbeat=now, finished=finished)
            )

    def import_runs(self, imported: Iterable[tuple[Run, Sequence[Result]]]) -> int:
        """Add, in one transaction, the rows that are not there yet. Returns how many."""
        with self._database.writing() as connection:
            return sum(_import_run(connection, run, rows) for run, rows in imported)

    def delete_runs(self, names: Collection[str]) -> None:
        """With their results and pending jobs, in one transaction."""
        with self._database.writing() as connection:
            for name in names:
                connection.execute(runs.delete().where(runs.c.name == name))

    def acceptances(self) -> list[Acceptance]:
        with self._database.reading() as connection:
            rows = connection.execute(
                schema.acceptances.select().order_by(schema.acceptances.c.since)
            )
            return [Acceptance(**row) for row in rows.mappings()]

    def replace_acceptances(
        self, old: Iterable[Acceptance] = (), new: Sequence[Acceptance] = ()
    ) -> None:
        """Remove `old` and add `new`, each of which replaces any entry of its job and kind."""
        with self._database.writing() as connection:
            for each in (*old, *new):
                same = (key == getattr(each, key.name) for key in schema.acceptances.primary_key)
                connection.execute(schema.acceptances.delete().where(*same))
            if new:
                connection.execute(schema.acceptances.insert(), [_plain(each) for each in new])

    def known_failures(self) -> list[Known]:
        with self._database.reading() as connection:
            rows = connection.execute(known_failures.select().order_by(known_failures.c.since))
            return [Known(**row) for row in rows.mappings()]

    def add_known_failure(self, known: Known) -> None:
        """Replaces an entry of the same signature."""
        row = _plain(known)
        with self._database.writing() as connection:
            same = known_failures.c.signature == row["signature"]
            connection.execute(known_failures.delete().where(same))
            connection.execute(known_failures.insert(), row)

    def remove_known_failure(self, signature: str) -> bool:
        with self._database.writing() as connection:
            same = known_failures.c.signature == storable(signature)
            return connection.execute(known_failures.delete().where(same)).rowcount > 0


def _id_of(run: str) -> sa.ScalarSelect[int]:
    return sa.select(runs.c.id).where(runs.c.name == run).scalar_subquery()


def _run(row: Mapping[Any, Any]) -> Run:
    return Run(**{**row, "state": RunState(row["state"])})


def _insert_run(connection: sa.Connection, run: Run) -> int:
    run_id: int = connection.execute(runs.insert().returning(runs.c.id), _plain(run)).scalar_one()
    return run_id


def _import_run(connection: sa.Connection, run: Run, rows: Sequence[Result]) -> int:
    stored = connection.execute(runs.select().where(runs.c.name == storable(run.name))).first()
    if stored is not None:
        _check_same_run(_run({field.name: stored._mapping[field] for field in _RUN_FIELDS}), run)
    run_id = _insert_run(connection, run) if stored is None else stored.id
    query = sa.select(*results.c[*SERIES, *_OUTCOME]).where(results.c.run_id == run_id)
    present = {row[: len(SERIES)]: row for row in connection.execute(query)}
    new = []
    for row in rows:
        earlier = present.get(tuple(_plain(getattr(row, key)) for key in SERIES))
        if earlier is None:
            new.append(row)
        elif differing := [n for n in _OUTCOME if _differ(getattr(earlier, n), getattr(row, n))]:
            name = differing[0]
            raise UsageError(
                f"the run {run.name!r} is already stored with {name} {getattr(earlier, name)} for "
                f"{row.model} {row.precision}, not {getattr(row, name)}: rename the run to be "
                "imported, or delete the stored one with `farm runs delete`"
            )
    if new:
        _insert_results(connection, run_id, new)
        jobs = max(len(present) + len(new), stored.jobs if stored else 0)
        connection.execute(runs.update().where(runs.c.id == run_id).values(jobs=jobs))
    return len(new)


def _check_same_run(stored: Run, imported: Run) -> None:
    """Two runs may have been given one name. Their rows must not be merged."""
    conflicts = {
        "commit": not same_commit(stored.commit, _plain(imported.commit)),
        "branch": imported.branch is not None and stored.branch != _plain(imported.branch),
        "started": abs(stored.started - imported.started) >= LONGEST_RUN,
    }
    for name, conflict in conflicts.items():
        if conflict:
            raise UsageError(
                f"the run {stored.name!r} is already stored with the {name.removesuffix('ed')} "
                f"{getattr(stored, name)}, not {getattr(imported, name)}: rename the one to be "
                "imported"
            )


def _differ(stored: object, imported: object) -> bool:
    """A spreadsheet may have rounded a number or dropped a column, which is no difference."""
    if isinstance(stored, float) and isinstance(imported, float):
        return not math.isclose(stored, imported, rel_tol=0.005, abs_tol=0.005)
    return None not in (stored, imported) and stored != imported


def _insert_results(connection: sa.Connection, run_id: int, new: Sequence[Result]) -> None:
    rows = [
        {name: _plain(value) for name, value in vars(each).items() if value not in (None, (), {})}
        for each in new
    ]
    for row in rows:
        if samples := [each for each in row.get("latency_samples_ms", ()) if each is not None]:
            row["latency_min_ms"] = min(samples)
    bulky = [{name: row.pop(name, None) for name in schema.DETAIL_FIELDS} for row in rows]
    # Only the columns that some row fills: an import has few, and each costs time.
    common = dict.fromkeys(name for row in rows for name in row) | {"run_id": run_id}
    brief = [common | row | {"signature": _signature(row)} for row in rows]
    if not any(value for row in bulky for value in row.values()):
        connection.execute(results.insert(), brief)
        return
    insert = results.insert().returning(results.c.id, sort_by_parameter_order=True)
    ids = connection.scalars(insert, brief).all()
    connection.execute(
        details.insert(), [row | {"result_id": id_} for id_, row in zip(ids, bulky, strict=True)]
    )


def _signature(row: Mapping[str, Any]) -> str | None:
    told = (row.get(name) for name in ("stage", "category", "message", "blockers", "operator"))
    return signature_key(row["model"], row["status"], *told)


def _plain(value: Any) -> Any:
    """The same, of the types and values that both databases and JSON take."""
    if value is None:
        return None
    if isinstance(value, str):
        return storable(str(value))
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {name: _plain(item) for name, item in vars(value).items()}
    return value

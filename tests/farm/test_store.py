import json
import math
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import fields
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from farm.errors import UsageError
from farm.jobs import Job
from farm.results import Blocker, Result, Status
from farm.store import Run, RunState, Store, schema
from farm.store.database import Database
from farm.store.queries import COLUMNS
from farm.store.signatures import update_signatures
from farm.sweep.recorder import state_now
from reports.known import Known
from tests.farm.postgres import PASSWORD

NIGHT = datetime(2026, 12, 1, 2, tzinfo=UTC)


def run(name="night", days=0, **settings):
    return Run(name=name, started=NIGHT + timedelta(days), state=RunState.RUNNING, **settings)


def result(model="m", status=Status.PASS, **given):
    return Result(model=model, target="cpu", precision="fp32", hardware="h", status=status, **given)


@pytest.fixture
def store(database):
    with Store.open(database) as store:
        yield store


def test_migrations_build_the_tables_of_the_schema(database):
    with closing(Database(database, create=True)) as opened, opened.reading() as connection:
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, schema.metadata) == []
        assert context.get_current_revision() == schema.REVISION


def test_every_field_of_a_result_has_a_column():
    assert {field.name for field in fields(Result)} <= set(COLUMNS)


def restore(dump, path):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript((Path(__file__).with_name("databases") / dump).read_text())
    return str(path)


def test_a_database_of_an_earlier_release_opens(tmp_path):
    with Store.open(restore("0.1.0.sql", tmp_path / "old.db")) as store:
        rows = {row["model"]: row for row in store.rows(["kept"])}
        (pending,) = store.pending_jobs("kept").values()
        assert [known.url for known in store.known_failures()] == ["https://example.org/7"]
    assert (rows["good"]["status"], rows["good"]["latency_samples_ms"]) == ("pass", [1.5, 2.5])
    assert rows["good"]["latency_min_ms"] == 1.5
    assert rows["bad"]["blockers"][0]["operator"] == "Foo"
    assert Job.from_json(pending).hints.shapes == ({"x": (1, 8)},)


def test_migrating_keeps_the_index_of_failures_small(tmp_path):
    Store.open(restore("0.1.0.sql", tmp_path / "old.db")).close()
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        query = "SELECT sql FROM sqlite_master WHERE name = 'results_failed'"
        assert "WHERE signature IS NOT NULL" in connection.execute(query).fetchone()[0]


def test_the_jobs_that_an_interrupted_run_left_undone_are_missing(cli, tmp_path):
    restore("0.1.0.sql", tmp_path / "farm.db")
    printed = cli("report", "--fail-on-missing", "--format", "json")
    missing = [(each["model"], each["status"]) for each in json.loads(printed.out)["missing"]]
    assert (printed.code, missing) == (1, [("left", "pending")])


@pytest.mark.parametrize("writable", [True, False])
def test_known_failures_of_an_earlier_release_still_hold(cli, tmp_path, monkeypatch, writable):
    path = Path(restore("0.1.0-nights.sql", tmp_path / "farm.db"))
    before = path.read_bytes()
    if not writable:
        monkeypatch.setattr("os.access", lambda _, mode: mode != os.W_OK)
    rows = json.loads(cli("results", "--all", "--format", "json").out)
    assert [(row["rules_version"], row["branch"]) for row in rows] == [(1, None)] * 12
    report = json.loads(cli("report", "--since", "night-0", "--format", "json").out)
    assert {change["model"] for change in report["known"]} == {"refused", "wrong"}
    assert [change["model"] for change in report["regressions"]] == ["crashes"]
    assert {group["first_run"] for group in report["failures"]} == {"night-1"}
    assert cli("known", "remove", report["known"][0]["signatures"][0]).code == (
        0 if writable else 2
    )
    assert (path.read_bytes() == before) != writable


def test_known_failures_and_first_sightings_follow_a_change_of_signature(database):
    def refused(model, *operators):
        blockers = tuple(Blocker("unsupported_operator", name) for name in operators)
        return result(model, Status.ERROR, blockers=blockers)

    rows = [refused("a", "Foo"), refused("b", "Bar"), refused("c", "Baz", "Qux")]
    with Store.open(database) as store, closing(Database(database, create=False)) as opened:
        store.import_runs([(run(), rows)])
        keys = {row["model"]: row["signature"] for row in store.rows(["night"])}
        store.add_known_failure(Known(signature="merged", since=NIGHT, url="kept"))
        with opened.writing() as connection:
            for model, old in {"a": "merged", "b": "merged", "c": "merged unknown"}.items():
                update = schema.results.update().where(schema.results.c.model == model)
                connection.execute(update.values(signature=old))
            update_signatures(connection)
        assert store.first_seen() == dict.fromkeys(keys.values(), NIGHT)
        moved = {Known(signature=keys[model], since=NIGHT, url="kept") for model in "ab"}
        assert set(store.known_failures()) == moved


@pytest.mark.parametrize("migrated", [True, False])
def test_a_run_deleted_by_hand_leaves_nothing_to_the_next(tmp_path, migrated):
    path = restore("0.1.0.sql", tmp_path / "old.db")
    if migrated:
        Store.open(path).close()
    with closing(sqlite3.connect(path)) as shell, shell:
        shell.execute("DELETE FROM runs")
    with Store.open(path) as store:
        store.start_run(run(), [{}])
        store.finish_job("night", 0, result("good", latency_samples_ms=(7.0,)))
        assert [row["latency_samples_ms"] for row in store.rows(["night"])] == [[7.0]]
        assert store.pending_jobs("night") == {}


def test_a_database_of_a_later_release_is_refused(tmp_path):
    with Store.open(path := str(tmp_path / "new.db")), closing(sqlite3.connect(path)) as connection:
        connection.executescript("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(UsageError, match="schema 9999, which a newer release"):
        Store.open(path)


def test_reading_another_programs_database_leaves_it_alone(cli, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "other.db")) as connection:
        connection.executescript("CREATE TABLE notes (text)")
    before = path.read_bytes()
    printed = cli("results", "--db", path)
    assert (printed.code, "another program's" in printed.err) == (2, True)
    assert path.read_bytes() == before


def test_a_database_in_a_read_only_folder_is_read_without_writing(tmp_path, monkeypatch):
    with Store.open(str(path := tmp_path / "50% kept?.db")) as store:
        store.import_runs([(run(), [result()])])
    monkeypatch.setattr("os.access", lambda *_: False)  # Permissions would not hold root back.
    with Store.open(str(path), create=False) as store:
        assert [row["model"] for row in store.rows(["night"])] == ["m"]
        assert list(tmp_path.iterdir()) == [path]


def test_a_job_is_stored_once_however_often_it_is_written(store):
    store.start_run(run(), [{"n": 0}, {"n": 1}])
    store.finish_job("night", 1, result(latency_ms=1.0))
    store.finish_job("night", 1, result(latency_ms=2.0))
    assert [row["latency_ms"] for row in store.rows(["night"])] == [1.0]
    assert store.pending_jobs("night") == {0: {"n": 0}}


def test_any_text_and_any_number_can_be_stored(store):
    message = "'); DROP TABLE runs; --\0\udcff" + "x" * 5_000_000 + "end"
    hostile = result(
        "m\0\udcff",
        Status.ERROR,
        message=message,
        rel_error=math.inf,
        latency_samples_ms=(math.nan,),
        shapes={"in\0": (1,)},
    )
    store.import_runs([(run(), [hostile])])
    (row,) = store.rows(["night"])
    assert row["message"].startswith(r"'); DROP TABLE runs; --\x00\udcff")
    assert row["message"].endswith("end")
    assert len(row["message"]) < 10_000
    assert (row["rel_error"], row["shapes"]) == (None, {r"in\x00": [1]})
    assert store.frame(["shapes"])["shapes"].tolist() == [row["shapes"]]


def test_frames_are_chosen_by_time_run_model_and_failure(store):
    crash = result("b", Status.CRASH, message="killed by SIGSEGV")
    store.import_runs([(run(f"n{d}", d), [result("a", latency_ms=d), crash]) for d in (2, 0, 1)])

    def chosen(**selection):
        return store.frame(["run", "model"], **selection).sum(axis=1).tolist()

    tokyo = timezone(timedelta(hours=9))
    assert chosen() == ["n0a", "n0b", "n1a", "n1b", "n2a", "n2b"]
    assert chosen(since=(NIGHT + timedelta(1)).astimezone(tokyo), models=["a"]) == ["n1a", "n2a"]
    assert chosen(until=NIGHT, failed=True) == ["n0b"]
    assert chosen(runs=[]) == []
    assert store.frame(COLUMNS)["started"].iloc[0] == NIGHT
    assert list(store.first_seen().values()) == [NIGHT]
    assert store.latest(["compiler"], None)["b", "fp32", "compiler", 1] == (Status.CRASH, 0.0)
    assert store.run().name == "n2"


def test_writers_that_start_together_share_a_new_database(database):
    def sweep(name):
        with Store.open(database) as store:
            store.start_run(run(name), [{}] * 20)
            for number in range(20):
                store.finish_job(name, number, result(f"m{number}"))
            return len(store.frame(runs=[name]))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(sweep, "abcd")) == [20] * 4


def test_only_one_driver_can_take_a_run_over(store):
    store.start_run(run(heartbeat=NIGHT), [])
    seen = store.run("night")
    assert [store.take_over(seen, host, 1) for host in "ab"] == [True, False]


def test_a_run_whose_driver_is_silent_is_interrupted():
    assert state_now(run(host="elsewhere", pid=1, heartbeat=datetime.now(UTC))) == "running"
    assert (
        state_now(run(host="elsewhere", pid=1, heartbeat=NIGHT - timedelta(999))) == "interrupted"
    )


def test_known_failures_are_replaced_and_removed(store):
    for url in ("old", "new"):
        store.add_known_failure(Known(signature="abc", since=NIGHT, url=url))
    assert store.known_failures() == [Known(signature="abc", since=NIGHT, url="new")]
    assert [store.remove_known_failure("abc") for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda url: url.replace("farm:", "stranger:"),
        lambda url: url + "_missing",
        lambda url: url.replace("postgresql", "postgresql+nonsense"),
        lambda url: url.replace("postgresql", "mysql"),
        lambda url: url.replace("://", ":/"),
        lambda url: url.replace("farm:", "farm:at@"),
        lambda url: url.replace("127.0.0.1:", "127.0.0.1:x"),
        lambda url: url.replace(f":{PASSWORD}", "") + f"_missing?password={PASSWORD}",
    ],
)
def test_a_wrong_url_is_one_line_without_the_password(cli, postgres, spoil):
    printed = cli("runs", "--db", spoil(postgres.new_database()))
    assert (printed.code, printed.err.count("\n")) == (2, 1)
    assert PASSWORD not in printed.out + printed.err

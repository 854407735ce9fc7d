import json

import pytest

from farm.jobs import Job
from farm.results import Status
from farm.store import Store
from farm.sweep.estimate import Durations, Forecast, Storage, spelled, wall_seconds
from model_zoo import ModelRef, Origin, Settings
from model_zoo.refs import RemoteFile, Repository
from tests.farm.harness import write_model
from tests.farm.test_store import result, run


def remote(name, size=20_000_000):
    place = {"repository": Repository("http://127.0.0.1:9", "zoo"), "path": name, "source": name}
    files = (RemoteFile(name, size),)
    return ModelRef(name=name, origin=Origin.HUB, size=size, files=files, **place)


JOBS = {number: Job(model=remote(f"m{number}")) for number in range(8)}


def lasted(seconds, count, status=Status.PASS):
    return {(f"m{n}", "fp32", "compiler", 1): (status, seconds) for n in range(count)}


def test_jobs_that_have_run_set_the_scale_for_those_that_have_not():
    assert Durations.of(JOBS, lasted(30, 5)) == Durations(dict.fromkeys(JOBS, 30), measured=5)
    assert Durations.of(JOBS, lasted(30, 5, Status.INFRA)) == Durations.of(JOBS, {})


def test_a_sweep_takes_at_least_as_long_as_its_longest_job():
    assert [wall_seconds(each, 4) for each in ([10] * 8, [100, 1], [])] == [20, 100, 0]


def test_the_forecast_follows_the_results(tmp_path):
    forecast = Forecast(JOBS, lasted(100, 8), Settings(cache=tmp_path))
    assert forecast.describe({}, 2) == "about 7 min left, 152.6 MiB to download"
    assert forecast.seconds_left({0: 60, 1: 500}, 2) == 320
    for number in range(6):
        forecast.finish(number, 300)
    assert 200 < forecast.seconds_left({}, 2) < 300
    assert forecast.describe({}, 2).endswith("38.1 MiB to download")


@pytest.mark.parametrize(("limit", "disk"), [(10**9, 160_000_000), (10**8, 10**8)])
def test_the_cache_grows_up_to_its_limit(tmp_path, limit, disk):
    storage = Storage.of(
        [job.model for job in JOBS.values()], Settings(cache=tmp_path, limit=limit)
    )
    assert (storage.disk_bytes, "evicts" in str(storage)) == (disk, disk == limit)


def test_times_are_spelled_to_a_useful_precision():
    assert [*map(spelled, (0, 89, 600, 3599, 5400))] == [
        "1 s", "89 s", "10 min", "1 h 0 min", "1 h 30 min"
    ]  # fmt: skip


def test_a_dry_run_estimates_from_the_last_night(cli, tmp_path):
    for name in "abcd":
        write_model(tmp_path / f"models/{name}.onnx")
    command = ("sweep", "models", "--precision", "fp32", "--dry-run")
    assert "a rough guess" in cli(*command).out
    with Store.open("farm.db") as store:
        night = run("old", -1, options={"target": "cpu", "at_once": 2})
        store.import_runs([(night, [result(name, duration_s=300.0) for name in "abcd"])])
    assert "About 10 min with 2 jobs at once" in cli(*command).out
    planned = json.loads(cli(*command, "--workers", 1, "--format", "json").out)
    assert (planned["seconds"], planned["disk_bytes"]) == (1200, 0)

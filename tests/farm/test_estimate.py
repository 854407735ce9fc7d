import json
import tarfile
from dataclasses import replace

import pytest

from farm.cluster import gpus
from farm.config import Config
from farm.jobs import Job, machine
from farm.results import Status
from farm.store import RunState, Store
from farm.sweep.estimate import Durations, Forecast, Storage, jobs_at_once, spelled, wall_seconds
from model_zoo import ModelRef, Origin, Settings, pull, resolve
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


def test_what_is_unpacked_or_generated_takes_disk_but_no_download(tmp_path):
    zoo = Settings(cache=tmp_path / "cache", limit=10**10)
    write_model(tmp_path / "plain.onnx")
    with tarfile.open(tmp_path / "packed.tar", "w") as archive:
        archive.add(tmp_path / "plain.onnx", "model.onnx")
    plain, packed, starter = (
        resolve([str(source)], zoo)
        for source in (tmp_path / "plain.onnx", tmp_path / "packed.tar", "starter:resnet50")
    )
    assert Storage.of(plain, zoo).disk_bytes == 0
    assert Storage.of(packed, zoo).disk_bytes > 0
    assert str(Storage.of(starter, zoo)).startswith("0 B to download; the cache grows by 9")
    pull(packed[0], zoo)
    assert Storage.of(packed, zoo).disk_bytes == 0


@pytest.mark.parametrize(("has_gpu", "at_once"), [(True, 16), (False, 4)])
def test_the_default_target_is_estimated_for_the_machines_device(monkeypatch, has_gpu, at_once):
    monkeypatch.setattr(machine, "usable_cores", lambda: range(16))
    monkeypatch.setattr(machine, "usable_memory", lambda: 100 << 30)
    monkeypatch.setattr(gpus, "any_visible", lambda: has_gpu)
    assert jobs_at_once(Config(), []) == at_once


def test_a_dry_run_of_a_resume_estimates_with_the_runs_own_settings(cli):
    options = {"target": "cuda", "address": "127.0.0.1:9", "workers": 4}
    cut_short = replace(run(options=options, jobs=len(JOBS)), state=RunState.INTERRUPTED)
    with Store.open("other.db") as store:
        store.start_run(cut_short, (job.to_json() for job in JOBS.values()))
    command = ("sweep", "--resume", "--dry-run", "--db", "other.db", "--format", "json")
    assert json.loads(cli(*command).out)["jobs_at_once"] == 4
    assert json.loads(cli(*command, "--workers", 7).out)["jobs_at_once"] == 7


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

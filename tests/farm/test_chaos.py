"""Two hundred jobs on two nodes and PostgreSQL, while everything that can go wrong does.

Each node has a network namespace of its own, and the link between them is cut and restored. Each
has a fake GPU, on which two jobs take turns.
"""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from farm.store import Store
from farm.store.database import Unavailable
from tests.environment import need
from tests.farm import gpu_engine
from tests.farm.harness import wait_for, write_model
from tests.farm.namespaces import can_make_namespaces, linked_hosts
from tests.farm.postgres import PASSWORD, postgres_server

JOBS = 200
FAULTS = {
    "segfault": ("crash", "crash"),
    "segfault in load": ("crash", "crash"),
    "gpu_fault in run": ("crash", "device"),
    "hang in run": ("timeout", "timeout"),
    "hog": ("oom", "oom"),
    "babble": ("error", "internal"),
    "unsupported": ("error", "unsupported_operator"),
    "full_disk": ("infra", "disk"),
    "kill_supervisor in run": ("infra", "node"),
}


def family(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def send(processes, number):
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def workers_of(node):
    found = []
    for process in family(node):
        with suppress(psutil.Error):
            found += [process] * process.name().startswith("ray::Worker")
    return found


@pytest.fixture
def hosts():
    need(can_make_namespaces(), "root and iproute2, to make network namespaces")
    with linked_hosts() as made:
        yield made


@pytest.mark.slow
def test_every_job_has_one_right_result_after_a_night_of_faults(hosts, farm):
    near, far = hosts
    gate = farm.folder / "gate"
    expected = {f"m{i:03}": ("pass", None) for i in range(JOBS - len(FAULTS))} | FAULTS
    for name in expected:
        write_model(farm.folder / f"models/{name}.onnx", fault=name if name in FAULTS else "paced")
    farm.environment["GPU_JOURNAL"] = str(journal := farm.folder / "journal")
    (farm.folder / "farm.toml").write_text(
        'node_timeout = 10\n[models."hang*"]\ntimeout = 3\n[models.hog]\nmemory = "600M"\n'
    )

    with postgres_server() as server, Store.open(url := server.new_database()) as store:
        farm.db = server.over_socket(url)

        def stored():
            with suppress(Unavailable):
                return store.status_counts(["night"])["night"].total()
            return 0

        def with_jobs_running(condition, what):
            """Otherwise they wait, so that a fast machine does not run out of them."""
            gate.touch()
            wait_for(condition, what)
            gate.unlink()

        def go_on(driver, jobs=5):
            goal = stored() + jobs
            with_jobs_running(lambda: stored() >= goal or driver.poll() is not None, "more results")
            assert driver.poll() is None, driver.err()

        head = farm.head("--host", near.address, "--gpus", 1, cores=2, wrapper=near.wrapper)
        other = farm.node("--address", head.address, "--gpus", 1, cores=2, wrapper=far.wrapper)
        sweep = ("sweep", "--run", "night", "--address", head.address, "--commit", "c0ffee")
        sweep += ("--engine", gpu_engine.__file__, "--target", "hip", "--precision", "fp32")
        sweep += ("--jobs-per-gpu", 2)

        driver = farm.start(*sweep, "models", wrapper=near.wrapper)
        go_on(driver)
        wait_for(lambda: workers_of(other), "a worker")[0].kill()
        wait_for(lambda: "its worker died" in driver.err(), "the driver to miss the worker")
        go_on(driver)

        server.crash()
        with_jobs_running(lambda: "results are kept" in driver.err(), "the database to be missed")
        server.start()
        go_on(driver)

        def wait_until_missed(count):
            wait_for(lambda: driver.err().count("no word") >= count, "the driver to miss the node")

        def new_worker(old=()):
            def started():
                return [w for w in workers_of(other) if w not in old and w.children()]

            workers = wait_for(started, "a new worker")
            go_on(driver, 10)
            return workers

        cut_off = new_worker()
        missed = driver.err().count("no word")
        far.set_link("down")
        wait_until_missed(missed + 1)
        far.set_link("up")

        new_worker(old=cut_off)
        missed = driver.err().count("no word")
        send(frozen := family(other), signal.SIGSTOP)
        wait_until_missed(missed + 1)
        send(frozen, signal.SIGCONT)

        os.killpg(driver.pid, signal.SIGINT)
        assert driver.wait(timeout=120) == 130
        assert store.run("night").state == "interrupted"

        driver = farm.start(*sweep, "--resume", wrapper=near.wrapper)
        go_on(driver)
        driver.kill()
        driver.wait()
        assert [run["state"] for run in farm.query("status")] == ["interrupted"]

        driver = farm.start(*sweep, "--resume", wrapper=near.wrapper)
        go_on(driver)
        send(family(other), signal.SIGKILL)
        gate.touch()
        assert driver.wait(timeout=400) == 0, driver.err()

        rows = farm.query("results")
        assert store.run("night").state == "finished"

    assert len(rows) == JOBS
    assert {row["model"]: (row["status"], row["category"]) for row in rows} == expected
    assert any(row["attempts"] > 1 for row in rows if row["status"] == "pass")
    overlaps = gpu_engine.overlaps(journal)
    assert {"compile", "run"} in overlaps
    assert not overlaps & gpu_engine.DISTURBING
    assert not any(PASSWORD in process.out() + process.err() for process in farm.started)
    head.terminate()
    farm.assert_no_process_is_left()

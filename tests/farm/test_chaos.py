"""Two hundred jobs on two nodes and PostgreSQL, while everything that can go wrong does.

Each node has a network namespace of its own, and the link between them is cut and restored. Each
has a fake GPU, on which two jobs take turns.
"""

import os
import signal
from contextlib import contextmanager, suppress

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


def freeze(node):
    """Stops all its processes at once, as a fault of its machine would, and returns them.

    A job that began while they were being listed would outlive its node, and wait for ever.
    """
    frozen = set()
    while running := set(family(node)) - frozen:
        send(running, signal.SIGSTOP)
        frozen |= running
    return frozen


def workers_of(node):
    found = []
    for process in family(node):
        with suppress(psutil.Error):
            found += [process] * process.name().startswith("ray::Worker")
    return found


@contextmanager
def opened(gates):
    """A node's jobs wait for its gate's file, so that a fast machine does not run out of them."""
    for gate in gates:
        gate.touch()
    yield
    for gate in gates:
        gate.unlink()


@pytest.fixture
def hosts():
    need(can_make_namespaces(), "root and iproute2, to make network namespaces")
    with linked_hosts() as made:
        yield made


@pytest.mark.slow
def test_every_job_has_one_right_result_after_a_night_of_faults(hosts, farm):
    near, far = hosts
    near_gate, far_gate = both_gates = farm.folder / "near-gate", farm.folder / "far-gate"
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

        def go_on(driver, jobs=5, gates=both_gates):
            goal = stored() + jobs
            with opened(gates):
                wait_for(lambda: stored() >= goal or driver.poll() is not None, "more results")
            assert driver.poll() is None, driver.err()

        def recover_far_node(driver):
            """The near node reruns the far one's lost jobs, and then the far one passes some.

            Otherwise the next fault could go unnoticed: the far node might have no worker yet, or
            be set aside for losing three jobs without passing one.
            """
            go_on(driver, 8, [near_gate])
            go_on(driver, 5, [far_gate])

        def wait_for_notice(driver, words, count=1):
            wait_for(lambda: driver.err().count(words) >= count, f"{words!r} in the driver's log")

        on_near = {"cores": 2, "wrapper": near.wrapper, "GATE": str(near_gate)}
        on_far = {"cores": 2, "wrapper": far.wrapper, "GATE": str(far_gate)}
        head = farm.head("--host", near.address, "--gpus", 1, **on_near)
        other = farm.node("--address", head.address, "--gpus", 1, **on_far)
        sweep = ("sweep", "--run", "night", "--address", head.address, "--commit", "c0ffee")
        sweep += ("--engine", gpu_engine.__file__, "--target", "hip", "--precision", "fp32")
        sweep += ("--jobs-per-gpu", 2)

        driver = farm.start(*sweep, "models", wrapper=near.wrapper)
        go_on(driver)
        wait_for(lambda: workers_of(other), "a worker")[0].kill()
        with opened(both_gates):
            wait_for_notice(driver, "its worker died")
        go_on(driver)

        server.crash()
        with opened(both_gates):
            wait_for_notice(driver, "results are kept")
        server.start()
        go_on(driver)

        recover_far_node(driver)
        missed = driver.err().count("no word")
        far.set_link("down")
        wait_for_notice(driver, "no word", missed + 1)
        far.set_link("up")

        recover_far_node(driver)
        missed = driver.err().count("no word")
        frozen = freeze(other)
        wait_for_notice(driver, "no word", missed + 1)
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
        send(freeze(other), signal.SIGKILL)
        near_gate.touch()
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

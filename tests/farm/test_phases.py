"""Jobs that share a GPU: they compile at once, and each has it alone for its check and timing."""

import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import model_zoo
from farm.jobs import Job, Supervisor, machine
from farm.jobs.messages import Progress, Share, Wait
from farm.results import Result
from tests.farm import gpu_engine
from tests.farm.harness import wait_for, write_model


class Lanes:
    """Supervisors that share one GPU, as those of a worker do."""

    def __init__(self, stack, folder, count):
        self.folder, self.gate, self.journal = folder, folder / "gate", folder / "journal"
        share = Share(zoo=model_zoo.Settings(cache=folder), cores=1, gpu="0", jobs_at_once=count)
        environment = {"GATE": self.gate, "GPU_JOURNAL": self.journal}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [*sys.path, str(Path(gpu_engine.__file__).parent)])
            for name, value in environment.items():
                patch.setenv(name, str(value))
            self.supervisors = [stack.enter_context(Supervisor(share)) for _ in range(count)]

    def submit(self, lane, fault="", engine="gpu_engine", target="hip", **settings):
        model = model_zoo.resolve_one(str(write_model(self.folder / f"{lane}.onnx", fault=fault)))
        self.supervisors[lane].submit(Job(model=model, engine=engine, target=target, **settings))

    def hold(self, lane, phase):
        """Starts a job that stays in that phase until the gate is opened."""
        self.submit(lane, f"gated in {phase}")
        wait_for((self.folder / "gate-reached").exists, "the job to reach its gate")

    def until_waiting(self, lane):
        def waiting():
            progress = self.supervisors[lane].poll(0.05)
            assert isinstance(progress, Progress), progress
            return progress.waiting is Wait.GPU and progress

        wait_for(waiting, "the job to wait for the GPU")
        time.sleep(0.3)  # Even a free lock is waited for, for a moment.
        return wait_for(waiting, "the job to go on waiting")

    def result(self, lane):
        while not isinstance(answer := self.supervisors[lane].poll(1), Result):
            pass
        return answer


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with ExitStack() as stack:
        yield Lanes(stack, tmp_path_factory.mktemp("lanes"), 2)


@pytest.fixture
def lanes(shared):
    for name in ("gate", "gate-reached", "journal"):
        (shared.folder / name).unlink(missing_ok=True)
    return shared


def test_a_job_is_timed_while_another_compiles(lanes):
    lanes.hold(0, "prepare")
    lanes.submit(1)
    assert lanes.result(1).latency_ms > 0
    lanes.gate.touch()
    assert lanes.result(0).status == "pass"


@pytest.mark.parametrize(("held", "stage"), [("run", "codegen"), ("load", "run")])
def test_a_run_shares_the_gpu_with_no_other_run_or_load(lanes, held, stage):
    lanes.hold(0, held)
    lanes.submit(1)
    wait_for(lambda: lanes.until_waiting(1).stage == stage, "the job to come that far")
    lanes.gate.touch()
    assert [lanes.result(lane).status for lane in (0, 1)] == ["pass"] * 2
    assert not gpu_engine.overlaps(lanes.journal) & gpu_engine.DISTURBING


def test_waiting_counts_towards_neither_the_time_limit_nor_the_compile_time(lanes):
    lanes.hold(0, "run")
    lanes.submit(1, engine="compiler", target="sim:gfx942", timeout_s=600)
    lanes.until_waiting(1)
    waiting_since = time.monotonic()
    time.sleep(0.5)
    lanes.gate.touch()
    waited_s = time.monotonic() - waiting_since
    result = lanes.result(1)
    assert (result.status, lanes.result(0).status) == ("pass", "pass")
    *compiling, load = result.stage_seconds.values()
    assert list(result.stage_seconds) == ["parse", "optimize", "codegen", "load"]
    assert sum(compiling) <= result.compile_s < result.duration_s - load - waited_s


@pytest.mark.slow
def test_a_job_may_wait_for_longer_than_its_time_limit(lanes):
    lanes.hold(0, "run")
    lanes.submit(1, timeout_s=8)
    lanes.until_waiting(1)
    time.sleep(9)
    lanes.gate.touch()
    assert [lanes.result(lane).status for lane in (0, 1)] == ["pass"] * 2


@pytest.mark.parametrize(
    ("fault", "status", "stage"),
    [
        ("segfault in load", "crash", "codegen"),
        ("gpu_fault in run", "crash", "run"),
        ("hang in run", "timeout", "run"),
    ],
)
def test_a_fault_on_the_gpu_keeps_its_stage_and_frees_the_gpu(lanes, fault, status, stage):
    lanes.submit(0, fault, timeout_s=3 if status == "timeout" else 600)
    lanes.submit(1)
    failed = lanes.result(0)
    assert (failed.status, failed.stage, lanes.result(1).status) == (status, stage, "pass")


def test_a_job_that_others_left_no_memory_runs_again(lanes):
    lanes.submit(0, "short_of_memory in load")
    assert lanes.result(0).status == "pass"
    assert lanes.gate.exists()


def test_an_engine_that_may_compile_on_the_gpu_has_it_throughout(lanes):
    lanes.submit(0, "gated in prepare", engine="gpu_engine:needs_the_gpu")
    wait_for((lanes.folder / "gate-reached").exists, "the job to reach its gate")
    lanes.submit(1)
    assert lanes.until_waiting(1).stage == "codegen"
    lanes.gate.touch()
    assert [lanes.result(lane).status for lane in (0, 1)] == ["pass"] * 2
    assert gpu_engine.overlaps(lanes.journal) == {frozenset(["compile"])}


def test_jobs_start_only_within_the_nodes_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: [0, 1, 2])
    monkeypatch.setattr(machine, "usable_memory", lambda: 1000)
    waiting, started = threading.Event(), threading.Event()

    def too_large_for_the_node():
        with machine.lease(tmp_path, 1, 5000, waiting.set):
            started.set()

    late = threading.Thread(target=too_large_for_the_node)
    with machine.lease(tmp_path, 1, 500, pytest.fail), machine.lease(tmp_path, 1, 400, pytest.fail):
        late.start()
        assert waiting.wait(60)
        assert not started.is_set()
    late.join()
    assert started.is_set()

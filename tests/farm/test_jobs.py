import importlib.util
import json
import os
import secrets
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import compiler
import model_zoo
from farm.jobs import Job, Supervisor, SupervisorLost, endings, machine
from farm.jobs.messages import Share
from farm.verdicts.records import RULES_VERSION
from tests.environment import need
from tests.farm.harness import FAULTY, marked_processes, wait_for, write_model
from tests.model_zoo.samples import X, save, save_data, save_external

MARK = secrets.token_hex(8)


def start_supervisor(cache):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", [*sys.path, str(Path(FAULTY).parent)])
        patch.setenv("MARK", MARK)
        return Supervisor(Share(zoo=model_zoo.Settings(cache=cache), cores=1, exclusive=True))


@pytest.fixture(scope="module")
def supervisor(tmp_path_factory):
    with start_supervisor(tmp_path_factory.mktemp("cache")) as supervisor:
        yield supervisor


def job_for(path, engine="faulty_engine", **settings):
    return Job(model=model_zoo.resolve_one(str(path)), engine=engine, **settings)


@pytest.fixture
def run(supervisor, tmp_path):
    def run(*operators, fault="", shape=(2, 8), **settings):
        path = write_model(tmp_path / "m.onnx", *operators, fault=fault, shape=shape)
        return supervisor.run(job_for(path, **settings))

    return run


def sleepers():
    return [process for process in marked_processes(MARK) if process.name() == "sleep"]


def test_a_pass_carries_its_measurements(run):
    result = run("Abs", "Neg")
    assert (result.status, result.stage, result.category, result.message) == ("pass", *[None] * 3)
    assert (result.reference, result.rel_error, result.cores) == ("onnxruntime", 0, 1)
    assert result.compile_s > 0
    assert min(result.latency_samples_ms) <= result.latency_ms <= max(result.latency_samples_ms)
    assert result.shapes == {"x": (2, 8)}
    assert [(output.name, output.passed) for output in result.outputs] == [("y", True)]
    assert result.peak_memory_bytes > 10 << 20
    assert len(result.model_sha256) == 64


@pytest.mark.parametrize(
    ("fault", "stage", "signal", "log"),
    [
        ("segfault", "codegen", "SIGSEGV", "last words"),
        ("segfault in run", "run", "SIGSEGV", "in segfault"),
        ("gpu_fault in run", "run", "SIGABRT", "Memory access fault"),
    ],
)
def test_a_crash_has_its_signal_stage_and_last_output(run, fault, stage, signal, log):
    result = run(fault=fault)
    assert (result.status, result.category) == ("crash", "device" if "gpu" in fault else "crash")
    assert (result.stage, result.signal, result.rules_version) == (stage, signal, RULES_VERSION)
    assert log in result.log
    assert (result.compile_s is not None) == (stage == "run")
    assert run().status == "pass"


def test_an_exit_with_code_0_is_no_pass(run):
    result = run(fault="leave")
    assert (result.status, result.signal) == ("crash", None)
    assert "code 0" in result.message


def test_a_native_hang_is_ended_with_what_it_started(run):
    assert run(fault="hang in run", timeout_s=3).status == "timeout"
    wait_for(lambda: not sleepers(), "the job's child to end", 20)


def test_memory_is_capped(run):
    result = run(fault="hog in run", memory_bytes=500 << 20)
    assert (result.status, result.category, result.stage) == ("oom", "oom", "run")
    assert result.peak_memory_bytes > 500 << 20


def test_a_full_disk_is_not_the_engines_fault(run):
    result = run(fault="full_disk")
    assert (result.status, result.category) == ("infra", "disk")


def test_a_failure_with_a_full_temporary_folder_is_not_the_engines_fault(monkeypatch):
    failure = {"status": "error", "category": "toolchain", "message": "ld returned 1 exit status"}
    room = SimpleNamespace(f_files=1000, f_favail=900, f_frsize=4096, f_bavail=1 << 20)
    monkeypatch.setattr(os, "statvfs", lambda _: room)
    assert not endings.disk_is_full(failure, "")
    room.f_bavail = 2
    assert endings.disk_is_full(failure, "")
    assert not endings.disk_is_full(failure | {"category": "mismatch"}, "")


def test_megabytes_of_bad_text_keep_their_ends(run):
    result = run(fault="babble")
    assert result.message.startswith(r"RuntimeError: begins \x00 \udcff")
    assert result.message.endswith(" ends")
    assert len((result.message + result.log).encode()) < 20_000


def test_another_engines_refusal_is_classified(run):
    result = run(fault="unsupported")
    assert (result.status, result.category) == ("error", "unsupported_operator")


def test_fp16_reaches_another_engine(run):
    assert run("Tanh", engine="onnxruntime").rel_error < 1e-6
    half = run("Tanh", engine="onnxruntime", precision="fp16")
    assert (half.status, half.tolerance) == ("pass", 2e-2)


def test_another_engine_gets_weights_from_a_hugging_face_cache(supervisor, tmp_path):
    model = save_external(tmp_path / "snapshot/model.onnx")
    (tmp_path / "blobs").mkdir()
    for number, link in enumerate([model, model.with_name("weights.bin")]):
        link.symlink_to(link.rename(tmp_path / f"blobs/{number}"))
    assert supervisor.run(job_for(model, "onnxruntime.backend")).status == "pass"


def test_hints_and_tolerance_reach_the_verdict(run):
    shapes = ({"x": (1, 8)}, {"x": (5, 8)})
    result = run(shape=("n", 8), hints=model_zoo.InputHints(shapes=shapes), tolerance=0.25)
    assert (result.status, result.tolerance) == ("pass", 0.25)
    assert result.checked_shapes == shapes


def test_settings_that_do_not_fit_the_model_are_not_the_engines_fault(run):
    result = run(hints=model_zoo.InputHints(values={"misspelt": 1}))
    assert (result.status, result.stage, result.category) == (
        "bad_reference",
        "verify",
        "reference",
    )
    assert "farm.toml" in result.message
    assert "no input 'misspelt'" in result.message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "LFS"),
        (b"<html>Not found</html>", "ONNX"),
    ],
)
def test_a_bad_file_is_a_result_that_names_the_cause(supervisor, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(content)
    result = supervisor.run(job_for(tmp_path / "bad.onnx"))
    assert (result.status, result.category) == ("error", "invalid_model")
    assert cause in result.message


@pytest.mark.slow
def test_a_model_that_hangs_the_reference_too_is_a_timeout(supervisor, tmp_path):
    def value(name, kind=TensorProto.FLOAT, shape=(1,)):
        return helper.make_tensor_value_info(name, kind, shape)

    body = helper.make_graph(
        [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Neg", ["a"], ["b"])],
        "body",
        [value("i", TensorProto.INT64, ()), value("go", TensorProto.BOOL, ()), value("a")],
        [value("on", TensorProto.BOOL, ()), value("b")],
    )
    loop = helper.make_node("Loop", ["", "always", "x"], ["y"], body=body)
    always = helper.make_tensor("always", TensorProto.BOOL, (), [True])
    graph = helper.make_graph([loop], "endless", [value("x")], [value("y")], [always])
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), tmp_path / "m.onnx")
    result = supervisor.run(job_for(tmp_path / "m.onnx", "onnxruntime", timeout_s=1.5))
    assert result.status == "timeout"


def test_stored_data_is_enough_when_the_reference_runs_out_of_memory(supervisor, tmp_path):
    # ONNX Runtime makes a tensor of 2.4 GB, of which the compiler needs only the shape.
    graph = """(float[2, 3] x) => (float[2, 3] y) {
        big = Expand(x, huge) s = Shape<start = 1>(big) n = Neg(x) y = Reshape(n, s) }"""
    path = save(tmp_path / "model.onnx", graph, huge=np.array([100_000_000, 1, 1]))
    save_data(tmp_path / "test_data_set_0", [X], [-X])
    result = supervisor.run(job_for(path, "compiler", target="ref", memory_bytes=1 << 30))
    assert (result.status, result.reference) == ("pass", "stored")


def test_a_killed_supervisor_takes_the_jobs_processes_with_it(tmp_path):
    job = job_for(write_model(tmp_path / "m.onnx", fault="kill_supervisor"))
    with start_supervisor(tmp_path) as supervisor, pytest.raises(SupervisorLost, match="died"):
        supervisor.run(job)
    wait_for(lambda: not sleepers(), "the job's child to end", 20)


def test_a_job_survives_the_trip_through_json(tmp_path):
    hints = model_zoo.InputHints(shapes=({"x": (1, 8)},), values={"k": [1]}, ranges={"x": (0, 9)})
    job = job_for(write_model(tmp_path / "m.onnx"), hints=hints, skip_passes=frozenset({"fold"}))
    assert Job.from_json(json.loads(json.dumps(job.to_json()))) == job


def test_jobs_get_cores_of_their_own_and_wait_for_them(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "usable_cores", lambda: [0, 2, 1, 3])
    waiting, got = threading.Event(), []

    def late_job():
        with machine.lease(tmp_path, 3, 0, waiting.set) as cores:
            got.extend(cores)

    late = threading.Thread(target=late_job)
    with machine.lease(tmp_path, 2, 0, pytest.fail) as first:
        with machine.lease(tmp_path, 1, 0, pytest.fail) as second:
            assert (first, second) == ([0, 2], [1])
        late.start()
        assert waiting.wait(60)
        assert not got
    late.join()
    assert len(set(got)) == 3


def test_one_compile_serves_several_shapes(run):
    result = run("Abs", "Tanh", shape=("n", "length"), engine="compiler", precision="fp16")
    assert (result.status, result.recompiles) == ("pass", 0)
    assert len({shapes["x"] for shapes in result.checked_shapes}) > 1
    assert result.program_size > 0
    assert result.code_hash
    assert sum(result.stage_seconds.values()) <= result.compile_s


def test_a_refused_model_lists_all_its_blockers(run):
    result = run("Frobnicate", "Neg", "Defenestrate", engine="compiler")
    assert (result.status, result.stage, result.category) == (
        "error",
        "parse",
        "unsupported_operator",
    )
    assert {blocker.operator for blocker in result.blockers} == {"Frobnicate", "Defenestrate"}


def test_passes_can_be_left_out_and_timing_too(run):
    def code(**settings):
        result = run("Neg", "Tanh", engine="compiler", timed=False, **settings)
        return result.status, result.compile_s, result.latency_ms

    assert code(skip_passes=frozenset(compiler.PASSES), verify_passes=True) == ("pass", None, None)
    assert code(skip_passes=frozenset({"no_such_pass"}))[0] == "error"


def test_a_card_that_is_not_there_gets_kernels_with_their_registers(run):
    need(importlib.util.find_spec("cuda"), "the `cuda` extra")
    result = run("Tanh", engine="compiler", target="cuda:sm_90")
    assert (result.status, result.stage, result.latency_ms) == ("compiled", None, None)
    (kernel,) = result.kernels
    assert kernel.registers > 0
    assert (kernel.spills, result.spills) == (0, 0)

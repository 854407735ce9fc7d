"""What a job learns beyond its verdict: from the engine, at a batch size, and on labelled data."""

import importlib.util
from dataclasses import make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest

import compiler
import model_zoo
from farm.engines import Device, own
from farm.jobs.job import Duplicate
from farm.jobs.steps import Steps
from tests.environment import need
from tests.farm.harness import write_model
from tests.farm.test_jobs import job_for, start_supervisor


@pytest.fixture(scope="module")
def supervisor(tmp_path_factory):
    with start_supervisor(tmp_path_factory.mktemp("cache")) as supervisor:
        yield supervisor


@pytest.fixture
def run(supervisor, tmp_path):
    def run(*operators, shape=(2, 16), engine="custom_engine", **settings):
        path = write_model(tmp_path / "m.onnx", *operators, shape=shape)
        return supervisor.run(job_for(path, engine, **settings))

    return run


def test_an_engine_times_itself_and_tells_its_version_hash_and_kernels(run):
    result = run("Abs", "Tanh", precision="fp16")
    assert (result.status, result.hardware) == ("pass", "Abacus")
    assert (result.toolchain, result.program_size) == ("custom_engine 2.5", 1000)
    assert result.code_hash.startswith("fp16 [('Abs'"), "it gets the model as it is, unconverted"
    assert (result.latency_ms, result.batch, result.throughput) == (2, 2, 1000)
    assert [(k.name, k.ms, k.nodes) for k in result.kernel_times] == [
        ("abs", 1, ("t0",)),
        ("tanh", 1, ("y",)),
    ]


def test_our_compiler_names_the_nodes_behind_each_kernel(run):
    (kernel,) = run("Abs", "Tanh", engine="compiler").kernel_times
    assert kernel.ms > 0
    assert {node.split()[0] for node in kernel.nodes} == {"Abs", "Tanh"}


def test_a_job_passes_tune_to_our_compiler_and_its_row_says_so(run):
    result = run("Abs", engine="compiler", tune=True)
    assert (result.tuned, result.category) == (True, "device")
    assert "cannot tune for 'cpu'" in result.message


def test_a_plain_job_asks_only_for_options_that_the_first_release_has(tmp_path, monkeypatch):
    """A check or a bisection may drive a compiler as old as that."""
    released = ["cache", "threads", "verify", "skip_passes", "on_stage"]
    monkeypatch.setattr(compiler, "Options", make_dataclass("Options", released))
    asked = []
    monkeypatch.setattr(compiler, "compile", lambda *_, options: asked.append(options))
    monkeypatch.setattr(own, "CompiledProgram", lambda _: SimpleNamespace(facts=dict))
    job = job_for(write_model(tmp_path / "m.onnx"), "compiler")
    zoo = model_zoo.Settings(cache=tmp_path / "cache")
    steps = Steps(job, zoo, Device(target="cpu", hardware="h"), cores=1)
    with steps.model() as model:
        steps.compile(model, lambda **_: None)
    assert [options.threads for options in asked] == [1]


@pytest.mark.slow
def test_openvino_is_an_engine(run):
    need(importlib.util.find_spec("openvino"), "OpenVINO")
    result = run("Abs", "Tanh", shape=("N", 16), engine="openvino")
    assert (result.status, result.toolchain.split()[0]) == ("pass", "openvino")
    refused = run("Det", engine="openvino")
    assert (refused.category, refused.message) == (
        "unsupported_operator",
        "unsupported operators: Det",
    )
    assert refused.fixed_batch  # `--last-status` needs it of a job that fails early, too.


def test_an_open_batch_takes_the_size_and_a_fixed_one_runs_once(run):
    result = run(shape=("N", 16), batch=16, first_batch=False)
    assert (result.status, result.shapes) == ("pass", {"x": (16, 16)})
    assert (result.batch, result.series_batch, result.throughput) == (16, 16, 16_000)

    fixed = run(batch=16)
    assert (fixed.batch, fixed.series_batch, fixed.fixed_batch) == (2, 1, True)
    assert isinstance(run(batch=64, first_batch=False), Duplicate)


@pytest.mark.parametrize(
    ("fault", "operators", "found"),
    [
        ({"wrong": "Tanh"}, ["Neg", "Tanh", "Neg"], ("inaccurate", "Tanh", "t1")),
        ({"crashes": "Abs"}, ["Neg", "Abs"], ("crash", "Abs", "y")),
        ({"wrong": "*"}, ["Neg", "Tanh"], ("inaccurate", None, None)),
        pytest.param(
            {"wrong": "Abs"},
            ["Neg"] * 40 + ["Abs", "Neg"],
            ("inaccurate", "Abs", "t40"),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_first_wrong_node_is_found_unless_every_model_fails(run, fault, operators, found):
    result = run(*operators, engine_options=fault, locate_s=300)
    assert (result.status, result.operator, result.node) == found


def test_a_search_that_runs_out_of_time_leaves_the_verdict(run):
    result = run("Tanh", engine_options={"wrong": "Tanh"}, locate_s=0.001)
    assert (result.status, result.operator) == ("inaccurate", None)


def test_task_accuracy_on_labelled_items(run, tmp_path):
    # The model negates, so an item's least value wins: class 0, then 1, and so on.
    items = np.tile(np.arange(16.0), (5, 1))
    np.savez(tmp_path / "items.npz", images=items, labels=[0, 0, 1, 4, 5])
    result = run("Neg", dataset=str(tmp_path / "items.npz"))
    assert (result.status, result.top1, result.top5, result.agreement) == ("pass", 0.4, 0.8, 1)


@pytest.mark.parametrize(
    ("arrays", "complaint"),
    [
        ({"x": np.ones((3, 16))}, "needs an array 'labels'"),
        ({"x": np.ones((3, 9)), "labels": [0, 1, 2]}, "the shape (3, 9)"),
        ({"x": np.ones((3, 16)), "labels": [0, 1, 16]}, "labels run from 0 to 16"),
    ],
)
def test_a_dataset_that_does_not_fit_is_named(run, tmp_path, arrays, complaint):
    np.savez(tmp_path / "items.npz", **arrays)
    result = run("Neg", dataset=str(tmp_path / "items.npz"))
    assert result.status == "bad_reference"
    assert complaint in result.message

import itertools
import shutil

import numpy as np
import pytest

from farm.engines.own import CompiledProgram
from farm.store.queries import COLUMNS
from tests.environment import need
from tests.model_zoo.samples import X, save, save_data, weights

NET = "(float[N, 16] x) => (float[N, 8] y) { [dense] h = MatMul(x, w) [act] y = Tanh(h) }"
W = weights(16, 8) / 4
JSON = ("--format", "json")
REF = ("--target", "ref")


@pytest.fixture
def net(tmp_path):
    return save(tmp_path / "net.onnx", NET, w=W)


@pytest.fixture
def saved(farm, net):
    need(shutil.which("cc"), "a C compiler")
    assert farm("compile", net, "--target", "cpu", "-o", "net.prog").code == 0
    return "net.prog"


def test_read_describes_a_model(farm, net):
    facts = farm("read", net, *JSON).json
    assert facts["operators"] == {"MatMul": 1, "Tanh": 1}
    assert facts["inputs"][0]["shape"] == ["N", 16]
    assert farm("read", net, "--input-dim", "x=3x16", *JSON).json["outputs"][0]["shape"] == [3, 8]
    assert "Imported graph" in farm("read", net, "--graph").out


def test_run_takes_and_saves_tensors(farm, net):
    np.save("x.npy", x := weights(5, 16))
    outcome = farm("run", net, *REF, "--input", "x=x.npy", "-o", "out.npz")
    assert "5x8" in outcome.out
    np.testing.assert_allclose(np.load("out.npz")["y"], np.tanh(x @ W), atol=1e-5)


def test_run_prints_nans_as_valid_json(farm, tmp_path):
    model = save(tmp_path / "log.onnx", "(float[2] x) => (float[2] y) { y = Log(x) }")
    (y,) = farm("run", model, *REF, "--input", "x=[-1,1]", *JSON).json["outputs"]
    assert (y["first"], y["non_finite"], y["max"]) == (["nan", 0], 1, 0)


def test_verify_runs_a_dynamic_model_at_several_shapes_or_at_those_given(farm, net):
    facts = farm("verify", net, *REF, *JSON).json
    assert (facts["status"], facts["reference"]) == ("pass", "onnxruntime")
    assert (len(facts["checked_shapes"]), len(facts["checks"])) == (3, 4)
    dims = ("--input-dim", "x=7x16", "--input-dim", "x=9x16")
    assert farm("verify", net, *REF, *dims, *JSON).json["checked_shapes"] == [
        {"x": [7, 16]},
        {"x": [9, 16]},
    ]


def test_verify_prints_the_fields_of_a_sweeps_row(farm, net):
    facts = farm("verify", net, *REF, "--precision", "FP16", *JSON).json
    assert facts.keys() == {*COLUMNS, "checks"}
    assert facts["rules_version"] == 8
    assert (facts["precision"], facts["stage"], facts["weak_reference"]) == ("fp16", None, False)
    assert facts["outputs"] == [{"name": "y", "passed": True, "rel_error": facts["rel_error"]}]


def test_verify_prints_a_whole_row_under_supervision_and_after_a_refusal(farm, net, tmp_path):
    supervised = farm("verify", net, *REF, "--timeout", "5m", *JSON).json
    assert supervised["checks"] == farm("verify", net, *REF, *JSON).json["checks"]
    model = save(tmp_path / "odd.onnx", "(float[2] x) => (float[2] y) { y = Imagined(x) }")
    refused = farm("verify", model, *REF, *JSON).json
    assert supervised.keys() == refused.keys() == {*COLUMNS, "checks"}
    assert (refused["status"], refused["operator"]) == ("error", "Imagined")


def test_an_input_that_has_a_default_can_be_given(farm, tmp_path):
    graph = "(float[2] x, float k) => (float[2] y) { y = Mul(x, k) }"
    model = save(tmp_path / "scaled.onnx", graph, k=np.float32(2))
    run = ("run", model, *REF, "--input", "x=[1,2]", *JSON)
    assert farm(*run).json["outputs"][0]["first"] == [2, 4]
    assert farm(*run, "--input", "k=5").json["outputs"][0]["first"] == [5, 10]
    assert farm("verify", model, *REF, "--input", "k=5").code == 0


def test_verify_obeys_the_tolerance_of_the_flag_and_of_the_file(farm, net, tmp_path):
    half = ("verify", net, *REF, "--precision", "fp16")
    assert farm(*half).code == 0
    strict = farm(*half, "--tolerance", "1e-7")
    assert (strict.code, "inaccurate" in strict.err) == (1, True)
    (tmp_path / "farm.toml").write_text("[models.net]\ntolerance = 1e-7\n")
    assert (farm(*half).code, farm(*half, "--tolerance", "0.1").code) == (1, 0)


def test_verify_finds_a_fault_that_shows_only_in_a_sweeps_timed_calls(farm, net, monkeypatch):
    run_timed, calls = CompiledProgram.run_timed, itertools.count()

    def wrong_after_ten_calls(self, feed):
        (y,), _ = run_timed(self, feed)
        return [y + (next(calls) >= 10)], 1.0

    monkeypatch.setattr(CompiledProgram, "run_timed", wrong_after_ten_calls)
    assert "in a timed call" in farm("verify", net, *REF, *JSON).json["message"]


def test_verify_makes_timed_calls_under_supervision_too(farm, net):
    assert farm("verify", net, *REF, "--timeout", "5m", *JSON).json["latency_samples_ms"]


def test_verify_fails_on_stale_test_data(farm, tmp_path):
    save_data(save(tmp_path / "relu/model.onnx").with_name("test_data_set_0"), [X], [X])
    outcome = farm("verify", "relu", *REF, "--input-dim", "x=2x3", *JSON)
    assert (outcome.code, outcome.json["status"]) == (1, "bad_reference")


def test_a_saved_program_is_run_verified_and_timed_at_any_shape(farm, saved):
    dims = ("--input-dim", "x=33x16", *JSON)
    assert farm("run", saved, *dims).json["outputs"][0]["shape"] == [33, 8]
    assert farm("verify", saved, *dims).json["status"] == "pass"
    facts = farm("perf", saved, "--repeats", "3", *dims).json
    assert len(facts["latency_samples_ms"]) == 3
    assert any("dense" in origin for kernel in facts["kernels"] for origin in kernel["origins"])
    totals = [sum(row["ms"] for row in facts[key]) for key in ("kernels", "kinds")]
    assert totals[0] == pytest.approx(totals[1])
    assert facts["missed_fast_paths"] == []
    assert "Totals by kind" in farm("perf", saved).out
    assert "1 kernel" in farm("read", saved).out


def test_a_pinned_program_is_fed_its_own_shape_and_keeps_its_precision(farm, net):
    farm("compile", net, *REF, "--precision", "fp16", "--input-dim", "x=6x16", "-o", "six.prog")
    facts = farm("verify", "six.prog", *JSON).json
    assert (facts["status"], facts["precision"], facts["shapes"]) == (
        "pass",
        "fp16",
        {"x": [6, 16]},
    )
    assert "axis 0 of input 'x'" in farm("run", "six.prog", "--input-dim", "x=7x16").err
    assert "compiled for ref at fp16" in farm("run", "six.prog", "--precision", "fp32").err


def test_a_saved_program_outlives_its_model(farm, net, saved):
    net.rename("moved.onnx")
    assert farm("run", saved).code == 0
    assert "--model" in farm("verify", saved).err
    assert farm("verify", saved, "--model", "moved.onnx").code == 0
    save(net, NET, w=-W)
    assert "has changed" in farm("verify", saved).err
    assert farm("verify", saved, "--model", net).code == 1


def test_a_damaged_program_is_refused(farm, saved, tmp_path):
    (tmp_path / saved).write_bytes((tmp_path / saved).read_bytes()[:-99])
    outcome = farm("run", saved)
    assert (outcome.code, outcome.err.count("\n")) == (2, 1)


def test_dump_writes_graphs_source_and_plan(farm, net, tmp_path):
    need(shutil.which("cc"), "a C compiler")
    assert (
        farm("compile", net, "--target", "cpu", "--input-dim", "x=2x16", "--dump", "out").code == 0
    )
    assert {".c", ".json"} <= {path.suffix for path in (tmp_path / "out").rglob("*")}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("run absent.onnx", "does not exist"),
        ("run starter", "is 9 models"),
        ("run net.onnx --target tpu", "tpu"),
        ("run net.onnx --precision int8", "fp32, fp16 or bf16"),
        ("run net.onnx --input-dim x=1xN", "NAME=1x3x416x416"),
        ("run net.onnx --input-dim z=1x16", "farm: net has no input 'z'; its inputs are 'x'"),
        ("run net.onnx --input-dim x=1x17", "cannot be (1, 17)"),
        ("perf net.onnx --input-dim x=1x16 --input-dim x=2x16", "twice"),
        ("run net.onnx --input x=null", "neither a .npy"),
        ("run net.onnx --input x=absent.npy", "absent.npy"),
        ("run net.onnx --input x=net.onnx", "neither a .npy"),
        ("run net.onnx --skip-pass polish", "choose from"),
        ("verify net.onnx --tolerance -1", "above 0"),
        ("verify net.onnx --model net.onnx", "saved program"),
        ("compile net.onnx -o net.onnx", "would overwrite"),
        ("compile net.onnx -o absent/net.prog", "cannot write"),
        ("ops Imagined", "no supported operator"),
    ],
)
def test_wrong_usage_is_one_line_and_exit_2(farm, net, arguments, cause):
    outcome = farm(*arguments.split())
    assert (outcome.code, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err


def test_a_refusal_is_classified(farm, tmp_path):
    model = save(tmp_path / "odd.onnx", "(float[2] x) => (float[2] y) { y = Imagined(x) }")
    outcome = farm("compile", model, *REF, *JSON)
    assert (outcome.code, outcome.json["category"]) == (1, "unsupported_operator")


def test_ops_lists_the_registry(farm):
    (conv,) = farm("ops", "conv", *JSON).json
    assert (conv["domain"], conv["name"], conv["versions"][:2]) == ("ai.onnx", "Conv", [1, 11])
    assert "Softmax" in farm("ops").out

import gc
import json
import weakref

import numpy as np
import onnx.parser
import pytest

import compiler
from compiler import codegen, pipeline
from compiler.schedule import schedule_graph
from tests.compiler.runtime import models

X = np.arange(12, dtype=np.float32).reshape(4, 3)


@pytest.fixture(scope="module", params=["ref", "cpu"])
def program(request):
    return compiler.compile(models.layer(), request.param)


def test_a_program_runs_every_batch_without_compiling(program):
    count = program.compile_count
    for rows in (4, 0, 1):
        np.testing.assert_allclose(program.run({"x": X[:rows]})[0], models.layer_oracle(X[:rows]))
    assert program.compile_count == count == len(program.kernels)
    assert list(program.stage_seconds) == ["parse", "optimize", "codegen"]
    assert (program.peak_device_bytes, program.host_reads, program.host_operators) == (None, 0, ())


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        ({}, "input 'x' is missing"),
        ({"x": X, "z": X}, "no input 'z'"),
        ({"x": X.astype(np.float64)}, "input 'x' must be float32, not float64"),
        ({"x": X[0]}, "input 'x' must have 2 axes"),
        ({"x": X.T}, "axis 1 of input 'x' must be 3, not 4"),
        ([X], "by name"),
    ],
)
def test_a_wrong_input_is_named(program, feed, message):
    with pytest.raises(compiler.Error, match=message) as caught:
        program.run(feed)
    assert caught.value.stage == "run"


def test_read_describes_a_model():
    summary = compiler.read(models.layer())
    assert [(port.name, port.shape) for port in summary.inputs] == [("x", ("N", 3))]
    assert summary.operators == {"MatMul": 1, "Add": 1, "Relu": 1}
    assert "MatMul" in summary.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "tpu"}, "unknown target 'tpu'"),
        ({"precision": "int4"}, "unknown precision 'int4'"),
        ({"options": compiler.Options(threads=0)}, "threads must be at least 1"),
        ({"options": compiler.Options(skip_passes=frozenset({"x"}))}, "unknown pass 'x'"),
    ],
)
def test_a_wrong_setting_is_refused_before_the_model_is_read(settings, message):
    with pytest.raises(ValueError, match=message):
        compiler.compile("absent.onnx", **settings)


@pytest.mark.parametrize(("raised", "category"), [(KeyError, "internal"), (MemoryError, "oom")])
def test_an_exception_is_classified_with_its_stage(raised, category, monkeypatch):
    def fail(*_):
        raise raised("planted")

    monkeypatch.setattr(codegen, "lower", fail)
    seen = []
    with pytest.raises(compiler.Error, match="planted") as caught:
        compiler.compile(models.layer(), options=compiler.Options(on_stage=seen.append))
    assert (caught.value.stage, caught.value.category) == ("codegen", category)
    assert isinstance(caught.value.__cause__, raised)
    assert seen == ["parse", "optimize", "codegen"]


def test_the_code_hash_follows_the_code():
    settings = [{}, {"options": compiler.Options(threads=1)}, {"shapes": {"x": (4, 3)}}]
    hashes = [compiler.compile(models.layer(), **each).code_hash for each in settings]
    assert hashes[0] == hashes[1] != hashes[2]


def test_a_dump_has_the_graphs_the_source_the_code_and_the_launches(tmp_path):
    options = compiler.Options(dump=tmp_path / "dump")
    program = compiler.compile(models.layer(), shapes={"x": (4, 3)}, options=options)
    assert "MatMul" in (options.dump / "00-import.txt").read_text()
    assert len(list(options.dump.glob("*.txt"))) > len(compiler.PASSES)
    plan = json.loads((options.dump / "plan.json").read_text())
    assert all((options.dump / name).read_bytes()[:4] == b"\x7fELF" for name in plan["code"])
    launches = [launch for step in plan["steps"] for launch in step.get("launches", [])]
    assert {launch["kernel"] for launch in launches} == {each.name for each in program.kernels}
    for launch in launches:
        assert launch["kernel"] in (options.dump / f"kernels/{launch['kernel']}.c").read_text()
        assert launch["grid"][0] > 0
    assert {"buffer": plan["outputs"][0], "written": True} in launches[-1]["arguments"]
    assert plan["buffers"][plan["inputs"][0]]["bytes"] == 48
    assert any(buffer["place"] == "weights" for buffer in plan["buffers"])


def test_a_host_read_does_not_keep_the_imported_weights_alive(monkeypatch):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        sized (float[3] x) => (int64[N] y) <float[3] w = {1, 2, 3}, int64 one = {1}> {
          product = MatMul(x, w)
          limit = Cast <to = 7> (product)
          y = Range(one, limit, one)
        }""")
    arrays = []

    def watch(graph, architecture):
        constants = [node.op.array for node in graph.nodes if hasattr(node.op, "array")]
        arrays.extend(weakref.ref(array) for array in constants if array.dtype == np.float32)
        return schedule_graph(graph, architecture)

    monkeypatch.setattr(pipeline, "schedule_graph", watch)
    program = compiler.compile(model)
    gc.collect()
    assert [array() for array in arrays] == [None]
    assert program.run({"x": np.array([0, 0, 1], np.float32)})[0].tolist() == [1, 2]
    assert program.host_reads == 1

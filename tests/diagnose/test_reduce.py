from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from farm.diagnose.cutting import ModelGraph
from farm.diagnose.inlining import inlinings
from farm.diagnose.search import minimize, shortest

ENGINES = "--engine tests.diagnose.engines"


@pytest.mark.parametrize("needed", [{0}, {999}, {499, 500}, {3, 4, 700}, {0, 333, 666, 999}])
def test_minimize_keeps_exactly_what_is_needed(needed):
    assert set(minimize(range(1000), lambda items: needed <= set(items))) == needed


def test_a_local_fault_costs_a_few_times_the_whole():
    sizes = []
    minimize(range(1000), lambda items: sizes.append(len(items)) or {611, 612} <= set(items))
    assert sum(sizes) < 3000


@pytest.mark.parametrize("first", [1, 2, 37, 99, 100])
def test_shortest_finds_the_boundary(first):
    assert shortest(100, lambda length: length >= first) == first


@pytest.mark.parametrize(
    ("engine", "status", "operators"),
    [
        ("wrong_fusion", "inaccurate", ["Neg", "Tanh"]),
        ("crash", "crash", ["Neg", "Tanh"]),
        ("two_faults", "error", ["Tanh"]),
        ("hang --timeout 5", "timeout", ["Tanh"]),
    ],
)
@pytest.mark.slow
def test_each_kind_of_failure_is_reduced(farm, engine, status, operators):
    reduced = farm(f"reduce chain.onnx {ENGINES}:{engine}")
    assert (reduced["status"], reduced["operators"]) == (status, operators)
    model = onnx.load("chain-reduced/model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert [node.op_type for node in model.graph.node] == operators
    assert farm(reduced["reproduce"].removeprefix("farm"), code=1)["status"] == status


def test_the_case_holds_the_real_values_and_reproduces(farm):
    x = np.linspace(-2, 2, 8, dtype=np.float32).reshape(2, 4)
    Path("zoo/test_data_set_0").mkdir(parents=True)
    Path("chain.onnx").rename("zoo/model.onnx")
    onnx.save_tensor(numpy_helper.from_array(x, "x"), "zoo/test_data_set_0/input_0.pb")

    reduced = farm(f"reduce zoo {ENGINES}:wrong_kernel -o case")
    given, expected = (
        numpy_helper.to_array(onnx.load_tensor(f"case/test_data_set_0/{kind}_0.pb"))
        for kind in ("input", "output")
    )
    np.testing.assert_allclose(given, -np.abs(np.sin(x * [1, -2, 4, 6]) + x), atol=1e-5)
    np.testing.assert_allclose(expected, np.tanh(given), atol=1e-5)
    assert farm(reduced["reproduce"].removeprefix("farm"), code=1)["status"] == "inaccurate"
    assert farm(f"verify case {ENGINES}:sound")["status"] == "pass"


@pytest.mark.slow
def test_an_operator_that_no_reference_knows_is_reduced_too(farm):
    model = onnx.load("chain.onnx")
    model.opset_import.add(domain="custom", version=1)
    model.graph.node[4].domain, model.graph.node[4].op_type = "custom", "Mystery"
    onnx.save(model, "chain.onnx")
    assert farm("reduce chain.onnx --engine onnxruntime")["operators"] == ["Mystery"]


@pytest.mark.slow
def test_a_model_that_passes_is_left_alone(farm):
    assert "does not fail" in farm(f"reduce chain.onnx {ENGINES}:sound", code=1)
    assert not Path("chain-reduced").exists()


def test_no_other_folder_is_overwritten(farm):
    Path("mine").mkdir()
    Path("chain.onnx").rename("mine/model.onnx")
    assert "in the way" in farm(f"reduce mine {ENGINES}:crash -o mine", code=2)


def test_a_missing_model_is_wrong_usage(farm):
    assert "gone.onnx" in farm(f"reduce gone.onnx {ENGINES}:crash", code=2)


def test_a_cut_keeps_constants_constant_and_feeds_what_a_branch_captures():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float[2] x, bool go) => (float[2] y) {
            outer = Relu(x)
            size = Shape(x)
            y = If(go) <
                then_branch = a () => (float[2] r) { r = Reshape(outer, size) },
                else_branch = b () => (float[2] s) { s = Neg(outer) }
            >
        }
    """)
    ones = np.ones(2, np.float32)
    values = {"x": ones, "go": np.array(True), "outer": ones, "size": np.array([2]), "y": ones}
    submodel = ModelGraph(model, model).cut([2], values)
    onnx.checker.check_model(submodel.model, full_check=True)
    assert list(submodel.feed) == ["go", "outer"]
    assert [tensor.name for tensor in submodel.model.graph.initializer] == ["size"]


NESTED = """
<ir_version: 8, opset_import: ["" : 17, "local" : 1]>
nested (float[4] x) => (float[4] y) <int64 trips = {2}, bool yes = {1}> {
    y = Loop(trips, yes, x) <body = each (int64 i, bool go, float[4] v) => (bool on, float[4] w) {
        on = Identity(go)
        w = If(go) <
            then_branch = a () => (float[4] r) { e = Exp(v) r = local.squash(e) },
            else_branch = b () => (float[4] s) { s = Neg(x) }
        >
    }>
}
<domain: "local", opset_import: ["" : 17]>
squash (p) => (q) { t = Tanh(p) q = Abs(t) }
"""


def test_a_loop_a_branch_and_a_function_are_opened():
    model = onnx.parser.parse_model(NESTED)
    flat = next(inlinings(next(inlinings(next(inlinings(model))))))
    x = np.array([-1, 0, 1, 2], np.float32)
    (y,) = ReferenceEvaluator(flat).run(None, {"x": x})
    np.testing.assert_allclose(y, np.tanh(np.exp(x)), rtol=1e-6)
    assert not list(inlinings(flat))


@pytest.mark.slow
def test_a_fault_inside_a_loop_is_reduced_to_its_node(farm):
    onnx.save(onnx.parser.parse_model(NESTED), "nested.onnx")
    reduced = farm(f"reduce nested.onnx {ENGINES}:wrong_anywhere")
    assert (reduced["status"], reduced["operators"]) == ("inaccurate", ["Tanh"])
    onnx.checker.check_model("nested-reduced/model.onnx", full_check=True)

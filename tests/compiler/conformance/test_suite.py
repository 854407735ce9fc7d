import numpy as np
import pytest
from onnx import helper

import compiler
from tests.compiler.cases.graphs import F32, Graph
from tests.compiler.conformance.suite import Verdict, judge, model_tests, operator_tests

pytestmark = pytest.mark.usefixtures("reused_kernels")

SHARDS = 8


def failures(cases, target):
    outcomes = [judge(case, target) for case in cases]
    assert outcomes
    return [f"{each.name}: {each.detail}" for each in outcomes if each.verdict is Verdict.FAIL]


@pytest.mark.parametrize("target", ["ref", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("shard", range(SHARDS))
def test_each_operator_test_passes_or_is_a_listed_refusal(shard, target):
    assert failures(operator_tests()[shard::SHARDS], target) == []


@pytest.mark.parametrize("target", ["ref", pytest.param("cpu", marks=pytest.mark.slow)])
def test_each_model_test_passes_or_is_a_listed_refusal(target):
    assert failures(model_tests(), target) == []


def test_a_prepared_model_takes_a_list_a_dict_or_one_array():
    g = Graph()
    g.result(g.Mul(g.input("x", F32, ["n"]), g.input(g.const([2.0], "gain"), F32, [1]), out=["y"]))
    prepared, x = compiler.backend.prepare(g.model(), target="ref"), F32([1, 2])
    for inputs in (x, [x], {"x": x}):
        assert prepared.run(inputs)["y"].tolist() == [2, 4]
    assert prepared.run([x, F32([3])])[0].tolist() == [3, 6]
    with pytest.raises(compiler.Error, match="3 inputs were given"):
        prepared.run([x, x, x])


def test_one_node_runs_in_the_opset_asked_for():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), F32)
    assert compiler.backend.run_node(node, [x], target="ref")[0].max() == 0.5
    assert compiler.backend.run_node(node, [x], target="ref", opset_version=11)[0].max() == 0.25


def test_devices_are_named_as_onnx_names_them():
    assert compiler.backend.supports_device("CPU")
    assert not compiler.backend.supports_device("TPU")

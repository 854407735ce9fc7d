"""What exporters write because ONNX Runtime takes it, though the standard says otherwise."""

import numpy as np
import pytest

from tests.compiler.cases.graphs import F32, Graph
from tests.compiler.frontend.models import assert_matches_runtime, assert_same, build
from tests.compiler.operators.nodes import OneNode, floats, stored, symbolic


@pytest.mark.parametrize("length", [3, "n"])
def test_unbind_drops_its_axis_beside_a_split_of_one(length):
    g = Graph()
    parts = g.SplitToSequence(g.input("x", F32, [2, length, 4]), 1, axis=1, keepdims=0)
    assert_matches_runtime(g.result(parts), {"x": floats(2, 3, 4)})


def test_a_real_signal_needs_no_last_axis():
    OneNode("STFT", symbolic(floats(2, 20)), stored(4), stored(floats(8))).matches_runtime()


def test_the_mean_of_nothing_is_zero():
    OneNode("ReduceMean", symbolic(floats(0, 3)), stored([0])).matches_runtime()


@pytest.mark.parametrize("shape", [(0,), (1, 0, 5), (3, 0)])
def test_concat_leaves_out_an_empty_tensor_of_any_shape(shape):
    x = floats(2, 4)
    g = Graph()
    g.result(g.Concat(np.zeros(shape, F32), g.input("x", F32, ["n", 4]), axis=0))
    assert_same(build(g).run({"x": x}), [x])


def test_dynamic_slice_is_the_later_slice():
    x, bounds = floats(3, 5), (np.array([n]) for n in (1, -1, 1))
    OneNode("DynamicSlice", x, *bounds, opset=9).gives(x[:, 1:-1])

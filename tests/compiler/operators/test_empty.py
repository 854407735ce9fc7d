"""Sums of nothing, whose results are not empty, and empty results of open shape."""

import numpy as np
import pytest

import compiler
from tests.compiler.network import Network
from tests.compiler.operators.nodes import OneNode, floats, stored, symbolic


@pytest.mark.parametrize("target", ["cpu", "sim:gfx942"])
def test_a_reduction_over_several_axes_of_which_one_is_empty(target):
    node = OneNode("ReduceSum", floats(3, 2, 0), stored([1, 2]))
    node.gives(np.zeros((3, 1, 1), np.float32), target=target)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int32])
def test_a_product_without_depth_forgets_the_run_before(dtype):
    x, w = np.ones((2, 9, 5), dtype), np.ones((2, 5, 6), dtype)
    program = compiler.compile(OneNode("MatMul", symbolic(x, 2), symbolic(w, 1)).model, "cpu")
    for depth in (5, 0):
        (y,) = program.run({"x0": x[:, :, :depth], "x1": w[:, :depth]})
        np.testing.assert_array_equal(y, np.full((2, 9, 6), depth, dtype))


def test_an_empty_product_that_is_reshaped_at_run_time_stores_nothing():
    net = Network()
    product = net.Conv(net.input("x", [0, 1032, "h", 2]), net.weights(3, 1032, 2, 2), pads=[1] * 4)
    model = net.model(net.Reshape(product, net.input("shape", [4], np.int64), allowzero=1))
    program = compiler.compile(model, "sim:gfx942")
    (y,) = program.run(
        {"x": np.zeros((0, 1032, 4, 2), np.float32), "shape": np.array([0, 3, 5, 3])}
    )
    assert y.shape == (0, 3, 5, 3)

"""The mean and the variance of a few long rows, in one pass over the image."""

import math

import numpy as np
import pytest

import compiler
from tests.compiler.checks import VERIFY, assert_right, kernel_counts, launches, noise
from tests.compiler.network import Network


def group_norm(shape, groups):
    net = Network()
    x = net.input("x", shape)
    ones, zeros = np.ones(groups, np.float32), np.zeros(groups, np.float32)
    y = net.InstanceNormalization(net.Reshape(x, [0, groups, -1]), ones, zeros)
    return net.model(net.Reshape(y, net.Shape(x)))


@pytest.mark.parametrize(
    ("shape", "groups", "reductions"),
    [((2, 320, 128, 128), 32, 2), ((1, 32, 128, 128, 128), 32, 3)],
)
def test_the_statistics_read_the_image_once(shape, groups, reductions):
    *statistics, last = launches(group_norm(shape, groups), "fp32")
    assert [each.kernel.kind for each in statistics] == ["reduce"] * reductions
    sizes = [math.prod(buffer.shape) for each in statistics for buffer in each.buffers]
    assert sizes.count(math.prod(shape)) == 1
    assert last.kernel.kind == "map"


@pytest.mark.parametrize(
    ("shape", "groups"), [(("N", 6, 104, 120), 2), ((1, 2, 512, 384), 2), ((1, 4, 191, 193), 1)]
)
def test_the_variance_survives_a_large_mean_and_a_gradient(shape, groups):
    program = compiler.compile(group_norm(shape, groups), "sim:gfx942", options=VERIFY)
    x = noise(2 if shape[0] == "N" else 1, *shape[1:]) + np.float32(3000)
    x += np.linspace(0, 3, x.size, dtype=np.float32).reshape(x.shape)
    rows = x.reshape(len(x), groups, -1).astype(np.float64)
    expected = (rows - rows.mean(-1, keepdims=True)) / rows.std(-1, keepdims=True)
    (actual,) = program.run({"x": x})
    # The mean itself is rounded to fp32, whose steps at 3,000 are 2.4e-4.
    np.testing.assert_allclose(actual.reshape(rows.shape), expected, atol=5e-4)


@pytest.mark.parametrize("target", ["cpu", "sim:gfx942"])
def test_statistics_of_the_same_rows_are_one_kernel(target):
    net = Network()
    x, results = net.input("x", [6, "N", 40]), []
    for axis in (0, 1, 2):
        mean = net.ReduceMean(x, axes=[axis])
        results += [mean, net.ReduceMax(net.Abs(x - mean), axes=[axis])]
    model = net.model(*results)
    assert kernel_counts(model, "fp32") == {"reduce": 3}
    assert_right(model, target, "fp32", *({"x": noise(6, n, 40)} for n in (1, 77)))

"""The error of a sum does not grow with its length. Equal terms are the worst case."""

import numpy as np
import pytest

import compiler
from tests.compiler.checks import VERIFY, launches
from tests.compiler.network import Network

LENGTH = 70_001
"""A serial fp32 sum of this many terms is off by 6e-4."""
TERM = np.float32(0.1)
SIZES = [pytest.param(False, id="known"), pytest.param(True, id="open", marks=pytest.mark.slow)]


def run(target, x, *layers, precision="fp32", is_open=False):
    net = Network()
    tensor = net.input("x", [None] * x.ndim if is_open else x.shape, x.dtype)
    model = net.model(*(layer(net, tensor) for layer in layers), opset=18)
    return compiler.compile(model, target, precision, options=VERIFY).run({"x": x})


@pytest.mark.parametrize("is_open", SIZES)
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions_and_scans_along_either_axis(target, axis, is_open):
    x = np.full((3, LENGTH) if axis else (LENGTH, 3), TERM)
    total, running, shares = run(
        target,
        x,
        lambda net, t: net.ReduceSum(t, [axis]),
        lambda net, t: net.CumSum(t, axis),
        lambda net, t: net.Softmax(net.Pad(t, [1, 0], None, [axis]), axis=axis),
        is_open=is_open,
    )
    np.testing.assert_allclose(total, LENGTH * float(TERM), rtol=2e-6)
    np.testing.assert_allclose(running, x.cumsum(axis, np.float64), rtol=2e-6)
    np.testing.assert_allclose(shares.sum(axis, np.float64), 1, rtol=2e-6)


def test_a_sum_over_axes_that_lie_apart_in_memory(target):
    x = np.full((40, 2, 1367), TERM)
    (total,) = run(target, x, lambda net, t: net.ReduceSum(t, [0, 2]), is_open=True)
    np.testing.assert_allclose(total, 40 * 1367 * float(TERM), rtol=2e-6)


@pytest.mark.parametrize("length", [1000, 5003])
def test_a_sum_whose_loop_a_c_compiler_does_not_vectorise(length):
    """One calls libm, and the other gathers. Added one by one, 1,000 terms are off by 9e-6."""
    order = np.arange(length) * 7 % length
    sines, gathered = run(
        "cpu",
        np.full((3, length), TERM),
        lambda net, t: net.ReduceSum(net.Sin(t), [1]),
        lambda net, t: net.ReduceSum(net.Gather(t, order, axis=1), [1]),
    )
    np.testing.assert_allclose(sines, length * np.sin(float(TERM)), rtol=1e-6)
    np.testing.assert_allclose(gathered, length * float(TERM), rtol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_cpu_adds_each_term_once_at_any_length(dtype):
    net = Network()
    x = net.input("x", [3, None], dtype)
    model = net.model(net.ReduceSum(x, [1]), net.ReduceSum(x * x, [1]), opset=18)
    program = compiler.compile(model, "cpu")
    for length in (*range(100), 1023, 1024, 1025, 2100):
        values = np.random.default_rng(length).integers(1, 9, (3, length)).astype(dtype)
        expected = [each.sum(1, keepdims=True) for each in (values, values * values)]
        np.testing.assert_array_equal(program.run({"x": values}), expected)


def test_windows_as_large_as_the_image(target):
    x = np.full((1, 2, 300, 301), TERM)
    means = run(
        target,
        x,
        lambda net, t: net.AveragePool(t, kernel_shape=[300, 300]),
        lambda net, t: net.Conv(t, np.full((2, 1, 300, 300), 1 / 9e4, np.float32), group=2),
    )
    np.testing.assert_allclose(means, TERM, rtol=1e-5)


@pytest.mark.parametrize("is_open", SIZES)
def test_a_matmul_with_a_very_long_k(target, is_open):
    x = np.full((3, LENGTH), TERM)
    gram, weighted = run(
        target,
        x,
        lambda net, t: net.MatMul(t, net.Transpose(t)),
        lambda net, t: net.MatMul(t, np.full((LENGTH, 3), TERM)),
        is_open=is_open,
    )
    np.testing.assert_allclose([gram, weighted], LENGTH * float(TERM) ** 2, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_parts_of_a_long_k_are_not_rounded_to_fp16(target, dtype):
    """The two halves of K cancel, and the sum of any part of either overflows."""
    x = np.full((2, 3, 1 << 14), 256, dtype)
    weights = np.repeat([1, -1], 1 << 13)[:, None] * np.ones(8) + np.eye(1 << 14, 8)

    def layers(net, t):
        return net.MatMul(net.MatMul(t, weights.astype(dtype)), np.eye(8, dtype=dtype))

    (y,) = run(target, x, layers, precision="fp16")
    np.testing.assert_array_equal(y, np.full((2, 3, 8), 256, dtype), strict=True)


def test_infinities_and_nan_survive_the_compensation(target):
    x = np.ones((4, 20_000), np.float32)
    x[0, 5], x[1, 5], x[2, [5, 9000]], x[3] = np.inf, np.nan, [np.inf, -np.inf], -3e38
    sums = run(
        target,
        x,
        lambda net, t: net.ReduceSum(t, [1]),
        lambda net, t: net.cut(net.CumSum(t, 1), -1, 20_000),
        lambda net, t: net.MatMul(t, np.ones((20_000, 1), np.float32)),
    )
    for each in sums:
        np.testing.assert_array_equal(each.ravel(), [np.inf, np.nan, np.nan, -np.inf])


@pytest.mark.parametrize(("length", "is_carried"), [(768, False), (1 << 20, True)])
def test_only_a_long_row_pays_for_compensation(length, is_carried):
    net = Network()
    model = net.model(net.Softmax(net.input("x", [512, length])))
    assert any("CARRY_SUM" in each.kernel.source for each in launches(model)) == is_carried

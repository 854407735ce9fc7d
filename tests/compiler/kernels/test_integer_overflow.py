"""ONNX's integers wrap around on every target, although signed overflow is undefined in C."""

import numpy as np
import pytest

import compiler
from tests.compiler.network import Network


def extremes(dtype, shape):
    limits = np.iinfo(dtype)
    numbers = [limits.min, limits.min + 1, limits.max, limits.max - 2, limits.max // 3, 3]
    return np.random.default_rng(0).choice(np.array(numbers, dtype), shape)


def assert_wraps(target, x, cases):
    """`cases` pairs a function that adds nodes with the result in NumPy, whose integers wrap."""
    net = Network()
    tensor = net.input("x", x.shape, x.dtype)
    program = compiler.compile(
        net.model(*(build(net, tensor) for build, _ in cases), opset=18), target
    )
    for result, (_, expected) in zip(program.run({"x": x}), cases, strict=True):
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_elementwise_arithmetic_wraps(target, dtype):
    x = extremes(dtype, (8, 8))
    cases = [(lambda net, t: t * t + t - net.Transpose(t), x * x + x - x.T)]
    if dtype != np.uint16:
        cases.append((lambda net, t: net.Neg(t) + net.Abs(t) + t / dtype(-1), -x + abs(x) - x))
    assert_wraps(target, x, cases)


def test_sums_and_products_wrap(target):
    x, rows = extremes(np.int32, (40, 40)), np.zeros((40, 40), np.int64)
    scattered = np.vstack([x[0] + x.sum(0, x.dtype), x[1:]])
    cases = [
        (lambda net, t: net.ReduceSum(t, [1], keepdims=0), x.sum(1, x.dtype)),
        (lambda net, t: net.ReduceProd(t, [0], keepdims=0), x.prod(0, x.dtype)),
        (lambda net, t: net.CumSum(t, 1), x.cumsum(1, x.dtype)),
        (lambda net, t: net.MatMul(t, t), x @ x),
        (lambda net, t: net.MatMul(t, x[0]), x @ x[0]),
        (lambda net, t: net.ScatterElements(t, rows, t, reduction="add"), scattered),
    ]
    assert_wraps(target, x, cases)

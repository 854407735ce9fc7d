"""The kernels in which the data decides what goes where, at sizes that reach each path."""

import numpy as np
import pytest

import compiler
from tests.compiler.network import END, Network
from tests.compiler.references import open_session


def random(*seed):
    return np.random.default_rng(seed)


def top_k(target, dtype, largest=1):
    net = Network()
    x, k = net.input("x", ["rows", "length"], dtype), net.input("k", [1], np.int64)
    program = compiler.compile(net.model(net.TopK(x, k, largest=largest, outputs=2)[1]), target)
    return lambda x, k: program.run({"x": x.astype(dtype), "k": np.int64([k])})[0]


def test_top_k_takes_any_k_and_prefers_the_earlier_of_equals(target):
    run = top_k(target, np.float32)
    short = [(1, 1, 1), (0, 5, 2), (2, 0, 0), (3, 7, 0), (700, 5, 2), (3, 2048, 2048)]
    selected = [(2, 2049, 2048), (2, 3000, 10), (2, 16385, 50), (1, 40000, 2100)]
    merged = [(2, 5000, 5000), (1, 4097, 3000)]
    for rows, length, k in short + selected + merged:
        x = random(length).normal(size=(rows, length)).round(2).astype(np.float32)
        np.testing.assert_array_equal(run(x, k), np.argsort(-x, stable=True)[:, :k])
    np.testing.assert_array_equal(run(np.ones((1, 9000)), 5), [range(5)])


@pytest.mark.slow
def test_a_sort_merges_more_than_once(target):
    x = random(0).integers(0, 1000, (1, 66000))
    np.testing.assert_array_equal(top_k(target, np.float32)(x, x.size), np.argsort(-x, stable=True))


def test_top_k_puts_nan_above_infinity_and_the_zeros_together(target):
    x = np.float32([[0.0, -np.nan, -np.inf, -0.0, np.inf, np.nan, 0.0]])
    np.testing.assert_array_equal(top_k(target, np.float32)(x, 7), [[1, 5, 4, 0, 3, 6, 2]])


@pytest.mark.parametrize(
    "dtype",
    ["i8", *(pytest.param(each, marks=pytest.mark.slow) for each in ("i1", "u4", "f2", "f8"))],
)
def test_top_k_orders_the_whole_range_of_a_type(target, dtype):
    x = random(1).integers(0, 256, (2, 2500 * np.dtype(dtype).itemsize), np.uint8).view(dtype)
    x = np.where(x == x, x, 1)
    run = top_k(target, dtype, largest=0)
    for k in (30, 2500):
        np.testing.assert_array_equal(run(x, k), np.argsort(x, stable=True)[:, :k])


def test_suppression_keeps_what_onnx_runtime_keeps(target):
    net = Network()
    boxes, scores = net.input("boxes", ["B", "N", 4]), net.input("scores", ["B", "C", "N"])
    limits = net.input("most", [1], np.int64), [0.3], net.input("floor", [1])
    model = net.model(net.NonMaxSuppression(boxes, scores, *limits))
    program, reference = compiler.compile(model, target), open_session(model)
    few = [
        (1, 1, 1, END, 0),
        (1, 2, 0, 5, 0),
        (2, 3, 70, 0, 0),
        (1, 2, 70, 9, 2),
        (2, 3, 200, 7, 0),
    ]
    many = [(1, 1, 250, END, 0), (2, 2, 400, END, 0.4), (1, 1, 2100, 300, 0.7)]
    for images, classes, count, most, floor in few + many:
        numbers = random(count)
        corners = numbers.integers(0, 60, (images, count, 2))
        # Some are empty, and some have their corners the other way round.
        opposite = corners + numbers.integers(-4, 14, corners.shape) * 1.01
        feed = {
            "boxes": np.concatenate([corners, opposite], 2).astype(np.float32),
            "scores": numbers.random((images, classes, count), np.float32).round(2),
            "most": np.int64([most]),
            "floor": np.float32([floor]),
        }
        np.testing.assert_array_equal(program.run(feed)[0], reference.run(None, feed)[0])


@pytest.mark.parametrize("width", [1, 8])
def test_nonzero_finds_every_position_with_one_read(target, width):
    net = Network()
    found = net.NonZero(net.Less(net.input("x", ["length", width]), net.input("share", [])))
    program = compiler.compile(net.model(found), target)
    for count, share in ((0, 1), (8, 0), (40, 1), (16384, 0.5), (50000, 1e-4), (33000, 0.9)):
        x = random(count).random((count // width, width), np.float32)
        (result,) = program.run({"x": x, "share": np.array(share, np.float32)})
        np.testing.assert_array_equal(result, np.nonzero(x < share))
        assert program.host_reads <= 1


def test_running_sums_carry_across_segments(target):
    net = Network()
    x = net.input("x", ["rows", "length"], np.int64)
    program = compiler.compile(net.model(net.CumSum(x, 1)), target)
    for shape in ((0, 40), (3, 0), (200, 32), (3, 33), (2, 4096), (2, 13000)):
        x = random(*shape).integers(-(2**40), 2**40, shape)
        np.testing.assert_array_equal(program.run({"x": x})[0], x.cumsum(1))


@pytest.mark.parametrize(("shape", "axes"), [(["N"], [0]), ([2, "H", "W"], [1, 2])])
def test_a_long_reduction_takes_two_kernels_on_a_gpu(target, shape, axes):
    net = Network()
    program = compiler.compile(net.model(net.ReduceMax(net.input("x", shape), axes=axes)), target)
    for sizes in ((40001,), (3,)) if len(shape) == 1 else ((2, 30, 200), (2, 2, 2)):
        x = random(*sizes).normal(-9, 1, sizes).astype(np.float32)
        np.testing.assert_array_equal(program.run({"x": x})[0], x.max(tuple(axes), keepdims=True))
    assert len(program.profile({"x": x})) == (1 if target == "cpu" else 2)

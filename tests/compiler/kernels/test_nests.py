import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import compiler
from compiler.codegen.gpu import windows
from compiler.ir.types import replaced
from tests.compiler.cases.graphs import Graph
from tests.compiler.checks import assert_right, noise
from tests.compiler.network import Network
from tests.marks import quick_then_slow

EDGES = [0, -0.0, 1e-30, 1e-6, 0.29, 0.31, 0.49, 0.51, 20, 86, 88.7, 89, 1e30, np.inf, np.nan]


def test_functions_keep_their_digits_and_their_limits(target):
    net = Network()
    x = net.input("x", ["n"])
    model = net.model(net.Exp(x), net.Tanh(x), net.Erf(x), net.Sigmoid(x))
    values = np.float32([*EDGES, *np.negative(EDGES), *np.linspace(-9, 9, 1001)])
    exact = compiler.compile(model, "ref").run({"x": values})
    for actual, expected in zip(
        compiler.compile(model, target).run({"x": values}), exact, strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-37)


@pytest.mark.parametrize(
    "name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]
)
def test_small_floats_round_to_the_nearest_even(target, name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    codes = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(all="ignore"):
        every = np.sort(codes.astype(np.float32))
        halves = every[:-1] / 2 + every[1:] / 2
        values = np.concatenate([every, halves, np.nextafter(halves, np.inf), every * 1.5])
        expected = values.astype(dtype).astype(np.float32)
    net = Network()
    settings = {"saturate": 0} if dtype.itemsize == 1 else {}
    narrow = net.Cast(net.input("x", ["n"]), to=helper.np_dtype_to_tensor_dtype(dtype), **settings)
    model = net.model(narrow, net.to_float(narrow))
    model.opset_import[0].version = 21
    for output in compiler.compile(model, target).run({"x": values}):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(output.astype(np.float32), expected)


def test_reductions_along_and_across_memory_at_any_length(target):
    net = Network()
    x = net.input("x", ["a", "b", 8])
    flat = net.Reshape(x, [0, -1])
    outputs = net.Softmax(flat), net.Softmax(x, axis=1), net.ReduceMin(x, axes=[0, 2])
    feeds = [{"x": noise(*shape, 8)} for shape in [(1, 1), (5, 7), (2, 1100)]]
    assert_right(net.model(*outputs), target, "fp32", *feeds)


@pytest.mark.parametrize("side", [12, 17, 35])
def test_many_reductions_across_memory_share_blocks(target, side):
    """There are not a whole number of blocks, and the last size has more than a team can take."""
    net = Network()
    x = net.input("x", [3, side * side, 4 * 407])
    model = net.model(net.ReduceMax(x, axes=[1]), x - net.ReduceMean(x, axes=[1]))
    assert_right(model, target, "fp32", {"x": noise(3, side * side, 4 * 407)})


@pytest.mark.parametrize(
    ("precision", "width"),
    quick_then_slow([("fp32", 7), ("fp16", 11), ("fp16", 3), ("fp32", 11)], 2),
)
def test_neighbouring_pixels_share_their_windows(target, precision, width, monkeypatch):
    monkeypatch.setattr(windows, "_LARGE_TENSOR", 0)
    net = Network()
    x = net.conv(net.input("x", [2, 8, 5, width], width=8), 24, 1)
    window = {"kernel_shape": [3, 3], "pads": [1] * 4}
    outputs = [
        net.Transpose(net.Relu(net.conv(x, 24, 7, groups=24) + x), perm=[0, 2, 3, 1]),
        net.conv(x, 48, 5, 2, groups=24),
        net.MaxPool(x - 9.0, **window),
        net.AveragePool(x, **window),
    ]
    feed = {"x": noise(2, 8, 5, width)}
    assert_right(net.model(*outputs), target, precision, feed)


def test_a_maximum_keeps_a_nan(target):
    net = Network()
    x = net.input("x", [3, 100])
    values = noise(3, 100)
    values[1, 41] = np.nan
    model = net.model(
        net.ReduceMax(x, axes=[1], keepdims=0), net.ReduceMin(x, axes=[0], keepdims=0)
    )
    largest, least = compiler.compile(model, target).run({"x": values})
    np.testing.assert_array_equal(largest, values.max(1))
    np.testing.assert_array_equal(least, values.min(0))


def test_an_index_out_of_range_is_an_error_that_names_its_node(target):
    net = Network()
    model = net.model(net.Gather(net.weights(5, 8), net.input("ids", ["n"], np.int64)))
    model.graph.node[0].name = "lookup"
    program = compiler.compile(model, target)
    with pytest.raises(compiler.Error, match=r"Gather.*lookup") as refusal:
        program.run({"ids": np.array([1, 5])})
    assert refusal.value.category == "shape"
    assert program.run({"ids": np.array([-5, 4])})[0].shape == (2, 8)


def test_long_chains_and_repeated_neighbours_stay_small(target):
    net = Network()
    x = net.input("x", [64])
    for _ in range(40):
        x = net.Tanh(net.cut(x, 1, 99) + net.cut(x, 0, -1))
    for _ in range(400):
        x = x * 0.999 + 0.001
    program = assert_right(net.model(x), target, "fp32", {"x": noise(64)})
    assert program.compile_count < 50


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 2), (np.float32, 3), (np.int64, 2)])
def test_short_rows_are_padded_and_joined_inside_a_vector(dtype, width):
    g, rows = Graph(), np.arange(1, 1 + 37 * width, dtype=dtype).reshape(37, width)
    x, first = g.input("x", dtype, ["n", width]), g.input("first", dtype, [6, width])
    g.result(g.Pad(x, [5, 0, 3, 0]), g.Concat(first, x, axis=0))
    assert_right(g.model(), "cpu", "fp32", {"x": rows, "first": -rows[:6]})


def test_a_statistic_that_is_both_reduced_again_and_applied_to_its_rows(target):
    """This is the global response normalisation of ConvNeXt V2."""
    net = Network()
    x = net.input("x", [1, 8, 6, 6])
    norms = net.ReduceL2(x, axes=[2, 3])
    model = net.model(x * (norms / (net.ReduceMean(norms, axes=[1]) + 1e-6)))
    assert_right(model, target, "fp32", {"x": noise(1, 8, 6, 6)})


@pytest.mark.parametrize(
    ("axis", "lengths"), [(2, (8, 24, 8, 16)), (2, (3, 1, 5)), (1, (2, 1, 7)), (0, (1, 1, 1))]
)
def test_a_concatenation_of_many_inputs_is_read_from_the_right_part(target, axis, lengths):
    net = Network()
    shapes = {f"x{i}": replaced((2, 3, 8), axis, n) for i, n in enumerate(lengths)}
    joined = net.join(*(net.input(*each) for each in shapes.items()), axis=axis)
    model = net.model(net.Relu(joined), net.Pad(net.Neg(joined), [1, 2, 8, 2, 1, 8]))
    feed = {name: noise(*shape, seed=int(name[1:])) for name, shape in shapes.items()}
    assert_right(model, target, "fp32", feed)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
def test_a_concatenation_of_whole_vectors_is_read_from_the_right_part(target, dtype):
    net = Network()
    feed = {f"x{i}": (9 * noise(3, 16 << i % 3, seed=i)).astype(dtype) for i in range(9)}
    joined = net.join(*(net.input(name, x.shape, dtype) for name, x in feed.items()))
    assert_right(net.model(net.to_float(joined) * 2.0), target, "fp32", feed)

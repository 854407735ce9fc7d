"""What ONNX's own suite leaves out: symbolic sizes, old opsets and the corners of attributes."""

import itertools

import numpy as np
import pytest

import compiler
from compiler.frontend import import_model
from tests.compiler.cases.graphs import F32, I32, I64, INT64_MAX, INT64_MIN, Graph
from tests.compiler.frontend.models import assert_matches_runtime, assert_same, build
from tests.compiler.operators.nodes import OneNode, floats, stored, symbolic

BOUNDS = [INT64_MIN, -7, -2, 0, 1, 4, 7, INT64_MAX]


def test_slices_agree_with_python_for_constant_bounds():
    g, steps = Graph(), [-3, -1, 1, 2]
    # A start before the front is clamped to the first element even when going backwards.
    cases = [c for c in itertools.product(BOUNDS, BOUNDS, steps) if c[0] >= 0 or c[2] > 0]
    x = g.input("x", F32, ["n"])
    program = build(g.result(*(g.Slice(x, [a], [b], [0], [step]) for a, b, step in cases)))
    for x in map(floats, [0, 1, 4, 9]):
        assert_same(program.run({"x": x}), [x[slice(*case)] for case in cases])


def test_a_slice_takes_everything_from_the_run(target):
    g = Graph()
    operands = [g.input(name, I64, [1]) for name in ("start", "end", "axis", "step")]
    g.result(g.Slice(g.input("x", F32, ["a", "b"]), *operands))
    rows = itertools.product(BOUNDS, BOUNDS[:-1], [0, -1], [-2, 1, 3])
    feeds = [
        {"x": floats(3, 5), **dict(zip(operands, I64(row)[:, None], strict=True))} for row in rows
    ]
    assert_matches_runtime(g, *feeds, target=target)


def test_shape_arithmetic_stays_simple():
    g = Graph()
    x = g.input("x", F32, ["n", "s", 12])
    heads = g.Reshape(g.Slice(x, [0], [INT64_MAX], [1]), g.Concat(g.dim(x, 0), [-1, 3, 4], axis=0))
    graph = import_model(g.result(g.Reshape(heads, [0, 0, -1])).model()).graph
    assert graph.nodes == () and graph.results == graph.params


@pytest.mark.parametrize("operator", ["ReduceMean", "ReduceMax", "ReduceLogSumExp"])
@pytest.mark.parametrize("keep", [0, 1])
def test_reduced_axes_may_come_from_the_run(operator, keep, target):
    g = Graph()
    x, axes = g.input("x", F32, ["a", 3, "b"]), g.input("axes", I64, [2])
    g.result(getattr(g, operator)(x, axes, keepdims=keep))
    feeds = [{"x": floats(2, 3, 4), "axes": I64(axes)} for axes in ([0, 1], [-1, 0], [2, -2])]
    assert_matches_runtime(g.model(18), *feeds, target=target)


def test_squeezed_axes_may_come_from_the_run(target):
    g = Graph()
    x, axes = g.input("x", F32, ["a", "b"]), g.input("axes", I64, [2])
    wider = g.Unsqueeze(x, axes)
    g.result(wider, g.Squeeze(wider, axes))
    feeds = [{"x": floats(n, 3), "axes": I64(axes)} for n in (0, 2) for axes in ([0, 3], [-2, 1])]
    assert_matches_runtime(g, *feeds, target=target)
    with pytest.raises(compiler.Error, match="named twice"):
        build(g, target).run({"x": floats(2, 3), "axes": I64([1, -3])})


WINDOWS = [
    {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 2, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 2], "strides": [3, 2], "pads": [1, 1, 1, 1], "ceil_mode": 1},
    {"kernel_shape": [2, 3], "dilations": [2, 1], "pads": [1, 1, 0, 2]},
    {"kernel_shape": [3, 4], "strides": [2, 2], "auto_pad": "SAME_UPPER"},
    {"kernel_shape": [2, 3], "strides": [1, 3], "auto_pad": "SAME_LOWER"},
    {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "VALID"},
]
POOLS = [
    ("MaxPool", {"out": 2}),
    ("MaxPool", {"out": 2, "storage_order": 1}),
    ("AveragePool", {}),
    ("AveragePool", {"count_include_pad": 1}),
    ("LpPool", {"p": 3}),
]


@pytest.mark.parametrize("window", WINDOWS)
def test_pooling_at_symbolic_sizes(window, target):
    g = Graph()
    x = g.input("x", F32, ["n", 2, "h", "w"])
    for operator, attributes in POOLS:
        y = getattr(g, operator)(x, **window, **attributes)
        g.result(*y if isinstance(y, list) else [y])
    feeds = [{"x": floats(2, 2, h, w)} for h, w in [(4, 5), (5, 6), (6, 7), (9, 4)]]
    assert_matches_runtime(g.model(19), *feeds, target=target)


@pytest.mark.parametrize("window", WINDOWS[2:])
def test_grouped_convolution_at_symbolic_sizes(window, target):
    w = stored(floats(6, 2, *window["kernel_shape"]))
    node = OneNode("Conv", symbolic(floats(2, 4, 7, 8)), w, stored(floats(6)), group=2, **window)
    node.matches_runtime(target)


def test_an_image_smaller_than_the_kernel_is_named():
    node = OneNode("Conv", symbolic(floats(1, 1, 2, 5)), stored(floats(1, 1, 3, 3)))
    node.is_refused("kernel is larger than the padded input.*axis 2 of input 'x0' is 2")


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_longer_than_the_axis_repeat_as_numpys_do(mode, target):
    x = floats(3, 4)
    node = OneNode("Pad", symbolic(x), I64([5, -1, 7, 4]), mode=mode)
    node.gives(np.pad(x[:, 1:], [(5, 7), (0, 4)], mode), target=target)


@pytest.mark.parametrize(
    ("operator", "operands", "attributes"),
    [
        ("Gather", [I64([0, 3])], {"axis": 1}),
        ("GatherElements", [I64([[3], [0]])], {"axis": 1}),
        ("GatherElements", [I64([[0], [-4]])], {"axis": 1}),
        ("GatherND", [I64([[0, 3]])], {}),
        ("ScatterElements", [I64([[3]]), floats(1, 1)], {"axis": 1}),
        ("ScatterND", [I64([[0, 4]]), floats(1)], {}),
    ],
)
def test_an_index_outside_its_axis_is_an_error(operator, operands, attributes, target):
    with pytest.raises(compiler.Error, match=r"outside|out of range"):
        OneNode(operator, floats(2, 3), *operands, **attributes).run(target)


@pytest.mark.parametrize(
    ("operator", "operands", "attributes"),
    [
        ("GatherElements", [floats(3, 4), I32([[-1, 0], [2, 3]])], {"axis": -1}),
        ("GatherND", [floats(2, 3, 4), I64([[[-1], [0]], [[2], [1]]])], {"batch_dims": 1}),
        ("ScatterND", [floats(3, 2), I64([[1], [-2]]), floats(2, 2)], {"reduction": "add"}),
        ("NonZero", [np.maximum(floats(2, 3, 4), 0)], {}),
        ("Compress", [floats(3, 4), np.array([False, True, True])], {"axis": 1}),
        ("Tile", [floats(2, 3), I64([0, 2])], {}),
        ("Expand", [floats(3, 1), I64([2, 1, 4])], {}),
        ("DepthToSpace", [floats(1, 8, 2, 3)], {"blocksize": 2, "mode": "CRD"}),
        ("SpaceToDepth", [floats(1, 2, 4, 6)], {"blocksize": 2}),
        ("Split", [floats(7, 2)], {"num_outputs": 3, "outputs": 3}),
        ("Hardmax", [np.round(floats(3, 5))], {"axis": 0}),
        ("ArgMin", [np.round(floats(3, 5))], {"axis": 1, "select_last_index": 1}),
        ("LRN", [floats(2, 5, 3, 2)], {"size": 3, "alpha": 0.5}),
        ("Gemm", [floats(3, 2), floats(3, 4), floats(1, 4)], {"transA": 1, "beta": 0.5}),
        ("MatMul", [floats(2, 1, 3, 4), floats(5, 4, 2)], {}),
        ("BatchNormalization", [floats(2, 3, 4), *[floats(3, low=0.5)] * 4], {}),
        ("LayerNormalization", [floats(2, 3, 4), floats(3, 4)], {"axis": 1, "outputs": 3}),
        ("Pow", [I64([2, -3, 1]), I64([40, 3, 0])], {}),
        ("ReduceMean", [I32([[2**30, 2**30], [-3, 0]]), None], {}),
    ],
)
def test_every_size_may_be_symbolic(operator, operands, attributes, target):
    operands = [x if x is None else symbolic(x) for x in operands]
    OneNode(operator, *operands, **attributes).matches_runtime(target)


X, CHANNELS = floats(2, 3, 4, 5), floats(3, low=0.5)
ALONG = CHANNELS[:, None, None]
POWERS = np.exp(X)


@pytest.mark.parametrize(
    ("opset", "operator", "operands", "attributes", "expected"),
    [
        (1, "Add", [X, CHANNELS], {"broadcast": 1, "axis": 1}, X + ALONG),
        (6, "Div", [X, POWERS[0, 0]], {"broadcast": 1}, X / POWERS[0, 0]),
        (1, "Greater", [X, CHANNELS], {"broadcast": 1, "axis": 1}, X > ALONG),
        (1, "Pow", [POWERS, CHANNELS], {"broadcast": 1, "axis": 1}, POWERS**ALONG),
        (6, "PRelu", [X, CHANNELS], {}, np.where(X < 0, X * ALONG, X)),
        (1, "Cast", [X * 9], {"to": "INT32"}, (X * 9).astype(I32)),
        (1, "Clip", [X], {"min": 0.25}, np.maximum(X, 0.25)),
        (1, "Concat", [X, X], {}, np.concatenate([X, X], 1)),
        (1, "Reshape", [X], {"shape": [0, -1]}, X.reshape(2, -1)),
        (1, "Slice", [X], {"starts": [1, -2], "ends": [9, 3]}, X[1:, -2:]),
        (1, "Tile", [X, F32(2), F32(1)], {}, np.tile(X, (1, 2, 1, 1))),
        (1, "Pad", [X[0, 0]], {"paddings": [1, 0, 0, 2]}, np.pad(X[0, 0], [(1, 0), (0, 2)])),
        (2, "Pad", [X[0, 0, 0]], {"pads": [1, 2], "value": 1.0}, F32([1, *X[0, 0, 0], 1, 1])),
        (1, "Softmax", [X], {"axis": 2}, POWERS / POWERS.sum((2, 3), keepdims=True)),
        (1, "Squeeze", [X[:1]], {"axes": [0]}, X[0]),
        (1, "ReduceSum", [X], {"axes": [1, 3], "keepdims": 0}, X.sum((1, 3))),
        (1, "GlobalLpPool", [X], {"p": 1.0}, np.abs(X).sum((2, 3), keepdims=True)),
        (6, "Dropout", [X], {"ratio": 0.5}, X),
        (
            7,
            "BatchNormalization",
            [X, X[0], X[1], X[0], POWERS[1]],
            {"spatial": 0, "epsilon": 0.5},
            (X - X[0]) / np.sqrt(POWERS[1] + 0.5) * X[0] + X[1],
        ),
    ],
)
def test_old_opsets_against_numpy(opset, operator, operands, attributes, expected, target):
    OneNode(operator, *operands, opset=opset, **attributes).gives(expected, target=target)


def test_numbers_and_strings_convert_both_ways(target):
    texts = np.array(["1.5", "-2", "INF", "NaN"], object)
    OneNode("Cast", F32([1.5, -2, np.inf, np.nan]), to=8).gives(texts, target=target)
    OneNode("Cast", texts, to=1).gives(F32([1.5, -2, np.inf, np.nan]), target=target)
    (exact,) = OneNode("Cast", np.array([str(2**62 + 1), "-7"], object), to=7).run(target)
    assert exact.tolist() == [2**62 + 1, -7]
    OneNode("Cast", np.array(["seven"], object), to=1).is_refused("cannot cast 'seven'")


def test_training_dropout_drops_its_share_and_scales_the_rest(target):
    node = OneNode("Dropout", np.ones(4000, F32), F32(0.75), np.True_, outputs=2, seed=1)
    y, mask = node.run(target)
    assert abs(mask.mean() - 0.25) < 0.03
    np.testing.assert_array_equal(y, mask * 4)

"""The edges of the CPU's blocks and vectors, on every instruction set and with both compilers."""

import itertools
import shutil

import numpy as np
import pytest
from onnx import TensorProto

import compiler
from compiler.hardware import processors
from tests.compiler.checks import assert_right, noise
from tests.compiler.network import Network
from tests.environment import need

BEST, *LOWER = (level.name for level in processors.available_levels())
OTHERS = [("clang", BEST), *((cc, level) for cc in ("gcc", "clang") for level in LOWER[-2:])]
BUILDS = [("gcc", BEST), *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)]
PRECISIONS = pytest.mark.parametrize(
    "precision", ["fp32", "fp16", pytest.param("bf16", marks=pytest.mark.slow)]
)


@pytest.fixture(params=BUILDS, ids="-".join)
def cpu(request, monkeypatch):
    command, level = request.param
    need(shutil.which(command), command)
    monkeypatch.setenv("CC", command)
    return f"cpu:{level}"


@PRECISIONS
def test_products_that_end_inside_a_tile_a_slab_and_a_vector(cpu, precision):
    net = Network()
    x = net.input("x", ["rows", 19], width=19)
    for width in (257, 1030, 3, 40, 9):
        x = net.Tanh(net.linear(x, width))
    feeds = [{"x": noise(rows, 19)} for rows in (0, 1, 2, 7, 8, 9, 331)]
    assert_right(net.model(x), cpu, precision, *feeds)


@PRECISIONS
def test_shuffled_and_joined_channels_that_fill_no_vector(cpu, precision):
    net = Network()
    x = net.max_pool(net.conv(net.input("x", [2, 3, 13, 17], width=3), 10), 3, 2, 1)
    x = net.join(net.conv(x, 29, 1), net.conv(x, 29))
    x = net.Transpose(net.Reshape(x, [2, 2, 29, 7, 9]), perm=[0, 2, 1, 3, 4])
    x = net.conv(net.Reshape(x, [2, 58, 7, 9]), 58, 5, groups=58)
    x = net.deconv(net.join(net.conv(x, 5, 1), x, net.conv(x, 18, 1)), 24)
    model = net.model(net.Softmax(net.conv(net.Relu(x), 2, 1), axis=1))
    assert_right(model, cpu, precision, {"x": noise(2, 3, 13, 17)})


@PRECISIONS
def test_half_of_a_shuffle_joined_to_another_branch(cpu, precision):
    net = Network()
    x = net.conv(net.input("x", [1, 4, 5, 6], width=4), 76, 1)
    x = net.Transpose(net.Reshape(x, [1, 2, 38, 5, 6]), perm=[0, 2, 1, 3, 4])
    x = net.Reshape(net.Relu(x), [1, 76, 5, 6])
    joined = net.join(net.cut(x, 0, 38, 1).wide(38), net.conv(net.cut(x, 38, 76, 1).wide(38), 38))
    assert_right(net.model(net.conv(joined, 8, 1)), cpu, precision, {"x": noise(1, 4, 5, 6)})


def test_shuffled_short_integers_keep_their_signs_and_places(cpu):
    net, feed, outputs, expected = Network(), {}, [], []
    rng = np.random.default_rng(0)
    for dtype, ways, count in itertools.product(("u1", "i1", "i2"), (2, 3, 4), (3, 4, 8, 29)):
        name, limits = f"x{len(feed)}", np.iinfo(dtype)
        x = feed[name] = rng.integers(limits.min, limits.max + 1, (5, ways, count)).astype(dtype)
        turned = net.Transpose(net.input(name, x.shape, dtype), perm=[0, 2, 1])
        outputs.append(net.Reshape(turned, [5, ways * count]))
        expected.append(x.transpose(0, 2, 1).reshape(5, -1))
    actual = compiler.compile(net.model(*outputs), cpu).run(feed)
    for ours, due in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, due, strict=True)


def test_a_token_mask_is_converted_once_and_not_for_each_score():
    net = Network()
    scores = net.MatMul(net.input("q", [4, 9, 8]), net.input("k", [4, 8, 9]))
    mask = net.Cast(net.input("mask", [9], np.int64), to=TensorProto.FLOAT)
    model = net.model(net.Add(scores, net.Mul(net.Sub(1.0, mask), -1e4)))
    feed = {"q": noise(4, 9, 8), "k": noise(4, 8, 9), "mask": np.arange(9) % 2}
    program = assert_right(model, "cpu", "fp32", feed)
    assert [kernel.kind for kernel in program.kernels] == ["map", "matmul"]


def test_a_slab_may_end_inside_a_tap(cpu):
    net = Network()
    x = net.input("x", [1, 70, "height", "width"], width=70)
    model = net.model(net.conv(net.conv(x, 66, 3, dilation=2), 4, (5, 3), 2))
    assert_right(model, cpu, "fp32", {"x": noise(1, 70, 5, 9)}, {"x": noise(1, 70, 1, 1)})


@PRECISIONS
def test_winograd_patches_at_odd_sizes_and_across_images(cpu, precision):
    net = Network()
    x = net.input("x", ["n", 20, "height", "width"], width=20)
    model = net.model(net.conv(net.Relu(net.conv(x, 131)), 17, pad=False))
    shapes = [(1, 20, 3, 3), (3, 20, 13, 37), (2, 20, 12, 4), (0, 20, 5, 5)]
    assert_right(model, cpu, precision, *({"x": noise(*shape)} for shape in shapes))


def test_a_nan_reaches_only_the_windows_that_hold_it():
    net, x = Network(), noise(1, 16, 12, 12)
    x[0, 5, 4, 7] = np.nan
    model = net.model(net.conv(net.input("x", x.shape, width=16), 16))
    expected = np.zeros(x.shape, bool)
    expected[..., 3:6, 6:9] = True
    (y,) = compiler.compile(model, "cpu").run({"x": x})
    np.testing.assert_array_equal(np.isnan(y), expected)


def test_quantised_products_are_exact_at_the_ends_of_their_range(cpu):
    rng, net = np.random.default_rng(0), Network()
    x = rng.choice(np.array([0, 1, 255], np.uint8), (1, 5, 6, 7))
    w = rng.choice(np.array([-128, 127], np.int8), (21, 5, 3, 3))
    y = net.ConvInteger(net.input("x", x.shape, x.dtype), w, np.uint8(255), np.int8(127))
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(int) - 255, (3, 3), (2, 3))
    expected = np.einsum("nchwij,fcij->nfhw", windows, w.astype(int) - 127)
    np.testing.assert_array_equal(compiler.compile(net.model(y), cpu).run({"x": x})[0], expected)


def test_integers_too_large_for_pairs_are_not_taken_in_pairs():
    net, x = Network(), np.full((3, 4), -(2**15), np.int16)
    doubled = net.Cast(net.input("x", x.shape, x.dtype), to=6) + np.int32(-1)
    model = net.model(net.MatMul(doubled, np.ones((4, 2), np.int32)))
    assert (compiler.compile(model, "cpu").run({"x": x})[0] == 4 * (-(2**15) - 1)).all()


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.float16, np.bool_])
def test_narrow_types_are_loaded_and_stored_whole(cpu, dtype):
    net, values = Network(), np.arange(-100 * (np.dtype(dtype).kind in "if"), 101)
    x = values.astype(dtype)
    wide = net.to_float(net.input("x", x.shape, dtype))
    narrow = net.CastLike(net.input("y", x.shape), x)
    outputs = compiler.compile(net.model(wide, narrow), cpu).run({"x": x, "y": values.astype("f")})
    np.testing.assert_array_equal(outputs[0], x.astype(np.float32))
    np.testing.assert_array_equal(outputs[1], x)


def test_pooling_keeps_a_nan_and_ignores_padding(cpu):
    net, x = Network(), -1 - np.abs(noise(1, 20, 4, 20))
    x[0, 3, 0, 0] = np.nan
    model = net.model(net.max_pool(net.input("x", x.shape), 3, 1, 1))
    (y,) = compiler.compile(model, cpu).run({"x": x})
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 3, i, j] for i in (0, 1) for j in (0, 1)]
    assert np.nanmax(y) <= -1


def test_layers_of_different_sizes_and_scales_share_their_kernels():
    def kernels(*widths):
        net = Network()
        x = net.conv(net.input("x", [1, 3, 9, 9], width=3), 64)
        for width in widths:
            x = net.Relu(net.conv(x, width)) * (width / 100)
        return {kernel.name for kernel in compiler.compile(net.model(x), "cpu").kernels}

    assert kernels(128, 192, 256, 320, 64) == kernels(128, 192, 64)

"""Rewrites keep what a model relies on: the guards of its range, and where NaN does not reach."""

import numpy as np
import pytest

import compiler
from tests.compiler.checks import VERIFY, noise
from tests.compiler.network import Network
from tests.compiler.passes.test_range import TARGETS, assert_near_fp32, features


@pytest.mark.parametrize("view", ["Flatten", "Transpose"])
@pytest.mark.parametrize("right", ["weights", "input"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_scale_that_brings_an_input_into_range_stays_before_the_matmul(target, right, view):
    net = Network()
    guarded = getattr(net, view)(net.input("x", [16, 16])) * 0.02
    feed = {"x": noise(16, 16) * 2e5, **({"w": noise(16, 8)} if right == "input" else {})}
    w = net.input("w", [16, 8]) if right == "input" else noise(16, 8)
    assert_near_fp32(net.model(net.MatMul(guarded, w)), feed, target)


@pytest.mark.parametrize("target", TARGETS)
def test_a_scale_that_brings_a_layer_into_range_stays_before_the_next(target):
    net = Network()
    guarded = net.Reshape(features(net, 3e4), [48, 16]) / 64.0
    model = net.model(net.MatMul(guarded, noise(16, 8)))
    assert_near_fp32(model, {"x": noise(24, 32) * 3}, target)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_an_fp16_product_is_not_rounded_before_its_scale(target, precision):
    net = Network()
    x = net.input("x", [8, 64], np.float16)
    model = net.model(net.MatMul(x, net.Transpose(x) * np.float16(1 / 64)))
    assert_near_fp32(model, {"x": np.float16(noise(8, 64) * 100)}, target, precision)


def test_a_scale_that_keeps_a_product_of_inputs_in_fp32s_range_stays_before_it():
    net = Network()
    x = net.Transpose(net.input("x", [16, 16])) / 64.0
    model = net.model(net.MatMul(x, net.Transpose(x)) * 1e-30)
    assert_near_fp32(model, {"x": noise(16, 16) * np.float32(2e19)}, "ref", "fp32")


def test_tiny_weights_are_not_merged_with_their_siblings():
    net = Network()
    x = features(net)
    halves = [net.Reshape(net.MatMul(x, net.weights(32, 8, scale=s)), [-1]) for s in (1, 1e-8)]
    assert_near_fp32(net.model(*halves), {"x": noise(24, 32)}, "cpu")


def test_a_scale_is_not_folded_into_weights_that_it_would_overflow():
    net = Network()
    model = net.model(net.MatMul(net.input("x", [4, 8]), net.weights(8, 8, scale=1e4)) * 1e36)
    assert_near_fp32(model, {"x": noise(4, 8) * np.float32(1e-30)}, "cpu", "fp32")


@pytest.mark.parametrize("exponent", [0.5, -0.5, 0.75, -0.75, -1])
def test_powers_keep_their_special_values(exponent):
    net = Network()
    model = net.model(net.Pow(net.input("x", [7]), np.float32(exponent)))
    x = np.float32([-np.inf, -4, -0.0, 0, 16, np.inf, np.nan])
    (y,) = compiler.compile(model, "cpu").run({"x": x})
    with np.errstate(all="ignore"):
        expected = [np.power(each, np.float32([exponent] * 2))[0] for each in x]
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("target", TARGETS)
def test_a_nan_stays_in_its_group_of_an_input(target):
    net = Network()
    model = net.model(net.conv(net.input("x", [1, 8, 5, 5], width=8), 8, groups=4))
    x = noise(1, 8, 5, 5)
    x[:, :2] = np.nan
    (y,) = compiler.compile(model, target, options=VERIFY).run({"x": x})
    assert np.isnan(y).any((0, 2, 3)).tolist() == [True] * 2 + [False] * 6


@pytest.mark.parametrize("guard", ["Slice", "IsNaN"])
def test_a_nan_stays_under_the_windows_of_a_strided_convolution(guard):
    net = Network()
    image = net.input("x", [1, 3, 8, 8], width=3)
    y = net.Relu(net.conv(image, 8, 3, 2, pad=False))
    outputs = [net.cut(y, 0, 2)] if guard == "Slice" else [y, net.IsNaN(image)]
    x = noise(1, 3, 8, 8)
    x[..., 5:] = np.nan
    result, *_ = compiler.compile(net.model(*outputs), "sim:sm_90").run({"x": x})
    assert np.isfinite(result[..., :2]).all()


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_sample_outside_the_image_is_zero_whatever_is_at_its_edge(mode):
    net = Network()
    model = net.model(
        net.GridSample(net.input("x", [1, 1, 4, 4]), np.full((1, 1, 2, 2), 3, "f"), mode=mode)
    )
    (y,) = compiler.compile(model, "cpu").run({"x": np.full((1, 1, 4, 4), np.nan, "f")})
    assert y.ravel().tolist() == [0, 0]


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_survives_a_large_mean(training):
    net = Network()
    x = np.float32(1e5 + np.tile([-0.25, 0.25], 8).reshape(4, 1, 4))
    statistics = np.float32([[1.1], [0.3], [1e5], [0.0625]])
    outputs = net.BatchNormalization(
        net.input("x", x.shape),
        *statistics,
        epsilon=0.0,
        training_mode=training,
        outputs=3 if training else 1,
    )
    (y,) = compiler.compile(net.model(outputs[0] if training else outputs), "cpu").run({"x": x})
    np.testing.assert_allclose(y, np.sign(x - 1e5) * 1.1 + 0.3, atol=1e-5)

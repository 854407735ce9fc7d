"""Models whose values outgrow fp16 get the right answer, and ordinary ones stay in fp16."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import compiler
from compiler.ir import primitives as p
from compiler.ir.types import F16
from tests.compiler import blocks
from tests.compiler.checks import VERIFY, launches, noise, optimized
from tests.compiler.network import Network
from tests.compiler.passes.test_widening import retyped
from tests.compiler.references import open_session

# `ref` rounds only operands, a CPU mostly what it stores, and a GPU both.
TARGETS = ["ref", "cpu", pytest.param("sim:gfx942", marks=pytest.mark.slow)]


def features(net, scale=1.0, dtype=np.float32):
    """The input `x`, and an activation of about that scale which is computed from it."""
    x = net.input("x", [24, 32], dtype, width=32)
    return net.MatMul(x, net.weights(32, 32, scale=scale / 32**0.5).astype(dtype))


def rms_norm(net, x):
    return x * net.Reciprocal(net.Sqrt(net.ReduceMean(x * x, axes=[-1]) + 1e-3))


def l2_norm(net, x):
    return x / net.Pow(net.ReduceSum(net.Pow(x, 2.0), [-1]), 0.5)


def norm_by_moments(net, x):
    mean = net.ReduceMean(x, axes=[-1])
    return (x - mean) / net.Sqrt(net.ReduceMean(x * x, axes=[-1]) - mean * mean)


def norm_over_both_axes(net, x):
    squares = net.Transpose(x * x)
    return x / net.Sqrt(net.Transpose(net.ReduceMean(squares, axes=[0])) + net.ReduceMean(squares))


def mean_by_hand(net, x):
    return net.ReduceSum(net.Abs(x), [0, 1]) / 768.0 / 2000.0 + net.Tanh(x / 2000.0)


def gram_matrix(net, x):
    return net.MatMul(net.Transpose(x), x) / 3e4 / 3e4


def linear_attention(net, x):
    positive = net.Relu(x)
    weighted = net.MatMul(positive, net.MatMul(net.Transpose(positive), net.Tanh(x)))
    return weighted / net.MatMul(positive, net.Transpose(net.ReduceSum(positive * 4.0, [0])))


def norm_by_a_matmul(net, x):
    return x / net.Sqrt(net.MatMul(x * x, np.full((32, 1), 1 / 32, np.float32)))


def attention(net, x):
    scores = net.MatMul(x, net.Transpose(x + 1.0))
    return net.MatMul(net.Softmax(scores * 0.125), net.Tanh(x))


def attention_by_einsum(net, x):
    scores = net.Einsum(x, x + 1.0, equation="id,jd->ij")
    powers = net.Exp(scores - net.ReduceMax(scores, axes=[-1]))
    return net.MatMul(powers / net.ReduceSum(powers, [-1]), net.Tanh(x))


def assert_near_fp32(model, feed, target, precision="fp16"):
    """Compares with ONNX Runtime, which gets the model with all its floats in fp32."""
    wide = {name: x.astype(np.float32) if x.dtype == F16 else x for name, x in feed.items()}
    is_fp16 = any(x.dtype == F16 for x in feed.values())
    expected = open_session(retyped(model, np.float32) if is_fp16 else model).run(None, wide)
    results = compiler.compile(model, target, precision, options=VERIFY).run(feed)
    for result, exact in zip(results, expected, strict=True):
        assert np.isfinite(exact).all()
        assert np.linalg.norm(result - exact) < 5e-3 * np.linalg.norm(exact)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("target", TARGETS)
def test_what_grows_faster_than_activations_does_not_overflow(target, dtype):
    net = Network()
    x = features(net, 2000)
    spellings = [blocks.spelled_layer_norm, rms_norm, l2_norm, norm_by_moments, norm_over_both_axes]
    spellings += [mean_by_hand, gram_matrix, attention, attention_by_einsum]
    spellings += [linear_attention, norm_by_a_matmul]
    model = retyped(net.model(*(net.linear(each(net, x).wide(32), 8) for each in spellings)), dtype)
    assert_near_fp32(model, {"x": noise(24, 32).astype(dtype)}, target)


def covariance(net, x):
    other = net.linear(x.wide(32), 32)
    return net.layer_norm(net.ReduceMean(x * other, axes=[0]).wide(32))


def sum_by_a_matmul(net, x):
    return net.layer_norm(net.MatMul(np.ones((8, 192), "f"), net.Tile(net.Relu(x), [8, 1])))


def inverse_distance_weights(net, x):
    weights = net.Reciprocal(net.Relu(x) + 1e-8)
    return net.MatMul(weights, net.weights(32, 32)) / net.ReduceSum(weights, [1])


def shares_of_two_gates(net, x):
    first, second = (net.Relu(net.linear(x.wide(32), 32)) for _ in range(2))
    return net.Transpose(net.Transpose(first) / net.Transpose(first + second + 1e-9))


@pytest.mark.parametrize("target", TARGETS)
def test_sums_and_epsilons_survive_in_other_spellings(target):
    net = Network()
    x = features(net, 2000)
    spellings = [covariance, sum_by_a_matmul, inverse_distance_weights, shares_of_two_gates]
    model = net.model(*(net.linear(each(net, x).wide(32), 8) for each in spellings))
    assert_near_fp32(model, {"x": noise(24, 32)}, target)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("target", TARGETS)
def test_linear_attention_on_inputs_does_not_overflow(target, batch, dtype):
    net = Network()
    q, k, v = (net.input(name, [batch, 64, 8]) for name in "qkv")
    q, k = net.Relu(q), net.Transpose(net.Relu(k), perm=[0, 2, 1])
    y = net.MatMul(q, net.MatMul(k, v)) / net.MatMul(q, net.ReduceSum(k, [2]))
    feed = dict(zip("qkv", (60 + 20 * noise(3, batch, 64, 8)).astype(dtype), strict=True))
    assert_near_fp32(retyped(net.model(y), dtype), feed, target)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("target", TARGETS)
def test_the_terms_of_a_squared_distance_cancel_in_fp32(target, dtype):
    net = Network()
    x, centres = net.input("x", [24, 32]), np.float16(20 + noise(16, 32, seed=1)).astype("f")
    norms = net.ReduceSum(x * x, [1])
    to_centres = norms - net.MatMul(x, centres.T.copy()) * 2.0 + (centres**2).sum(1)
    to_each_other = net.MatMul(x, net.Transpose(x)) * -2.0 + net.Transpose(norms) + norms
    model = retyped(net.model(to_centres, to_each_other), dtype)
    assert_near_fp32(model, {"x": (20 + noise(24, 32)).astype(dtype)}, target)


@pytest.mark.parametrize("target", TARGETS)
def test_an_fp16_model_takes_ratios_in_fp32(target):
    net = Network()
    x = features(net, 300)
    y, share = net.linear(x.wide(32), 32), net.Sigmoid(x / 100.0)
    ratios = [x * y / (x * x + y * y), net.Log(share / (net.Neg(share) + 1.0))]
    model = retyped(net.model(*(net.linear(each.wide(32), 8) for each in ratios)), np.float16)
    assert_near_fp32(model, {"x": noise(24, 32).astype(np.float16)}, target)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("target", TARGETS)
def test_scores_of_fp16_inputs_are_not_rounded(target, precision):
    net = Network()
    q, k = (net.input(name, [3, 20, 136], np.float16) for name in "qk")
    weights = net.Softmax(net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])) / np.float16(12))
    feed = {name: np.float16(300 * noise(3, 20, 136, seed=i)) for i, name in enumerate("qk")}
    assert_near_fp32(net.model(weights), feed, target, precision)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("target", TARGETS)
def test_a_variance_survives_a_large_mean_between_two_layers(target, dtype):
    net = Network()
    shifted = net.conv(net.input("x", [1, 8, 12, 12], width=8), 8, bias=2000)
    normalised = net.InstanceNormalization(shifted, np.ones(8, "f"), np.zeros(8, "f"))
    model = retyped(net.model(net.conv(normalised, 8)), dtype)
    assert_near_fp32(model, {"x": noise(1, 8, 12, 12).astype(dtype)}, target)


def spectrum(net, signal):
    turns = np.outer(np.arange(33), np.arange(64)) * (2 * np.pi / 64)
    basis = np.concatenate([np.cos(turns), np.sin(turns)]) * np.hanning(64)
    bins = net.Conv(signal, np.float32(basis[:, None]), strides=[32])
    return net.Split(net.Transpose(bins, perm=[0, 2, 1]), axis=2, outputs=2)


def power(net, real, imaginary):
    return real * real + imaginary * imaginary


def amplitude(net, real, imaginary):
    return net.Sqrt(net.Pow(real, 2.0) + net.Pow(imaginary, 2.0))


FILTER_BANK = np.float32(np.maximum(0, 1 - abs(np.arange(33)[:, None] / 2 - np.arange(16))))


@pytest.mark.parametrize("is_input", [False, True])
def test_a_filter_bank_may_be_an_input_or_slightly_negative(is_input):
    net = Network()
    bank = net.input("bank", FILTER_BANK.shape) if is_input else FILTER_BANK - 1e-20
    bands = net.MatMul(power(net, *spectrum(net, net.input("x", [1, 1, 1024]))), bank)
    model = net.model(net.linear(net.Log(bands).wide(16), 8))
    assert rounded_contractions(model) == [False, False, True]


@pytest.mark.parametrize("energy", [power, amplitude])
@pytest.mark.parametrize(("dtype", "loudness"), [(np.float32, 0.9), (np.int16, 3e4)])
@pytest.mark.parametrize("target", TARGETS)
def test_the_quiet_bins_of_a_spectrum_reach_the_logarithm(target, dtype, loudness, energy):
    net = Network()
    signal = net.to_float(net.input("x", [1, 1, 1024], dtype))
    emphasised = net.Conv(signal, np.float32([[[-0.97, 1]]]))
    bands = net.MatMul(energy(net, *spectrum(net, emphasised)), FILTER_BANK)
    model = net.model(net.linear(net.Log(net.Max(bands, 1e-12)).wide(16), 8))
    tone = loudness * (np.sin(np.arange(1024) * 0.4) + 1e-4 * noise(1, 1, 1024))
    assert_near_fp32(model, {"x": tone.astype(dtype)}, target)


@pytest.mark.parametrize(("dtype", "top"), [(np.uint16, 65535), (np.int32, 900_000)])
@pytest.mark.parametrize("target", TARGETS)
def test_raw_integers_stay_fp32_until_they_are_normalised(target, dtype, top):
    net = Network()
    x = net.to_float(net.input("x", [1, 8, 8, 8], dtype, width=8))
    deep = net.conv(net.Relu(net.conv(x, 8)), 8)
    model = net.model(net.conv(net.InstanceNormalization(deep, *net.weights(2, 8)), 8))
    image = np.minimum(abs(noise(1, 8, 8, 8)) * top, top).astype(dtype)
    assert_near_fp32(model, {"x": image}, target)
    assert rounded_contractions(model) == [False, False, True]


@pytest.mark.parametrize(
    "spelling", ["regressor", "imputer", "binarizer", "batch norm", "weights to match"]
)
@pytest.mark.parametrize("target", TARGETS)
def test_features_in_their_own_units_are_not_rounded(target, spelling):
    net = Network()
    x, w = net.input("x", [9, 8]), net.weights(8, 1)
    units = np.float32([1, 1, 3e5, 1, 1, 1, 1, 1])
    if spelling == "regressor":
        y = net.LinearRegressor(x, coefficients=w.ravel().tolist(), domain="ai.onnx.ml")
    elif spelling == "imputer":
        y = net.MatMul(net.Imputer(x, imputed_value_floats=[0.0], domain="ai.onnx.ml"), w)
    elif spelling == "binarizer":
        y = net.MatMul(x, w)
        y = y * net.Binarizer(y, domain="ai.onnx.ml")
    elif spelling == "batch norm":
        y = net.BatchNormalization(net.MatMul(x, w), *np.float32([[1], [0.5], [1e3], [1e10]]))
    else:
        y = net.MatMul(x, w / units[:, None])
    model = net.model(y)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    assert_near_fp32(model, {"x": noise(9, 8) * units}, target)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_layer_that_the_model_scales_back_is_not_stored_before_that(dtype):
    net = Network()
    large = net.Relu(
        net.conv(net.conv(net.input("x", [1, 8, 8, 8], width=8), 8) * 300.0, 8) * 300.0
    )
    model = retyped(net.model(net.conv(net.max_pool(large) / 3e4, 8)), dtype)
    assert_near_fp32(model, {"x": noise(1, 8, 8, 8).astype(dtype)}, "cpu")


@pytest.mark.parametrize("target", TARGETS)
def test_a_cast_to_fp32_is_obeyed(target):
    net = Network()
    gate, up = (net.to_float(net.MatMul(x, w)) for x, w in upcast_operands(net))
    hidden = net.MatMul(net.Relu(gate) * up, net.weights(32, 32))
    hidden = net.MatMul(net.Relu(hidden), net.weights(32, 32))
    rounded = net.Cast(rms_norm(net, hidden), to=TensorProto.FLOAT16)
    model = net.model(net.MatMul(rounded, np.float16(net.weights(32, 8))))
    assert_near_fp32(model, {"x": np.float16(noise(24, 32))}, target)
    assert rounded_contractions(model) == [True, True, False, False, True]


def upcast_operands(net):
    x = net.input("x", [24, 32], np.float16)
    return [(x, np.float16(net.weights(32, 32, scale=100))) for _ in range(2)]


def test_a_cast_is_obeyed_where_an_importer_has_made_the_same_one():
    net = Network()
    h = features(net, dtype=np.float16)
    activated = net.Softplus(h)
    model = net.model(activated, net.MatMul(net.to_float(h) * 3.0, net.weights(32, 8)))
    assert rounded_contractions(model) == [True, False]


@pytest.mark.parametrize("through", [TensorProto.BFLOAT16, TensorProto.DOUBLE])
def test_a_cast_is_obeyed_by_way_of_another_type(through):
    net = Network()
    wide = net.to_float(net.Cast(features(net, dtype=np.float16), to=through))
    assert rounded_contractions(net.model(net.MatMul(wide, net.weights(32, 8)))) == [True, False]


def test_a_cast_is_obeyed_inside_a_branch():
    net = Network()
    wide = net.to_float(features(net, dtype=np.float16))
    then, otherwise = (net.subgraph(lambda: [net.MatMul(wide, net.weights(32, 8))]) for _ in "12")
    model = net.model(net.If(net.input("c", [], bool), then_branch=then, else_branch=otherwise))
    assert rounded_contractions(model) == [True, False, False]


def rounded_contractions(model):
    nodes = [node for node in optimized(model).walk() if isinstance(node.op, p.Contraction)]
    return [node.op.multiplied_as(node.inputs[0].dtype) == F16 for node in nodes]


def masked_by_integers(net, x):
    return x * net.to_float(net.input("mask", [24, 1], np.int64))


def averaged_under_a_mask(net, x):
    mask = net.to_float(net.input("mask", [24, 1], np.int64))
    return net.ReduceSum(x * mask, [0]) / net.Max(net.ReduceSum(mask, [0]), 1e-9)


def resized_to_an_open_size(net, x):
    like = net.input("like", [1, 1, "h", "w"])
    resized = net.resize_like(net.Reshape(x * 255.0, [1, 32, 4, 6]), like, "linear")
    return net.Transpose(resized, perm=[0, 2, 3, 1])


def sampled(net, x, mode):
    grid = net.input("grid", [1, 4, 6, 2])
    image = net.Tile(net.Reshape(x, [1, 32, 4, 6]), [1, 1, 100, 100])
    return net.Transpose(net.GridSample(image, grid, mode=mode), perm=[0, 2, 3, 1])


def quantised_and_back(net, x):
    return net.DequantizeLinear(net.QuantizeLinear(x, 1e-3, np.int16(0)), 1e-3, np.int16(0))


@pytest.mark.parametrize(
    "layer",
    [
        blocks.gelu,
        blocks.tanh_gelu,
        blocks.spelled_layer_norm,
        rms_norm,
        l2_norm,
        attention,
        masked_by_integers,
        averaged_under_a_mask,
        quantised_and_back,
        resized_to_an_open_size,
        lambda net, x: sampled(net, x, "bilinear"),
        lambda net, x: sampled(net, x, "bicubic"),
        lambda net, x: net.Elu(x),
        lambda net, x: net.Selu(x),
        lambda net, x: net.Softplus(x),
        lambda net, x: net.Clip(x, np.finfo("f").min, np.finfo("f").max),
        lambda net, x: x * net.Sigmoid(x) * net.linear(x, 32),
        lambda net, x: x / (net.Exp(net.Neg(x)) + 1.0),
        lambda net, x: x + net.linear(x, 32) * net.weights(32, scale=1e-6),
    ],
)
def test_ordinary_layers_keep_their_contractions_in_fp16(layer):
    net = Network()
    y = net.linear(net.Relu(net.linear(layer(net, net.linear(features(net), 32)).wide(32), 32)), 8)
    assert all(rounded_contractions(net.model(y, opset=21 if layer is quantised_and_back else 17)))


@pytest.mark.parametrize("norm", [None, blocks.spelled_layer_norm, rms_norm])
def test_an_fp16_transformer_keeps_fp16_contractions_and_activations(norm):
    net = Network()
    x = net.input("x", [2, 37, 64], width=64)
    for _ in range(2):
        spelled = norm and (lambda y: norm(net, y).wide(64))
        x = blocks.encoder_layer(
            net, x, np.arange(37) < 30, activation=blocks.tanh_gelu, norm=spelled
        )
    model = retyped(net.model(x), np.float16)
    assert all(rounded_contractions(model))
    assert {buffer.dtype for launch in launches(model) for buffer in launch.written} == {F16}

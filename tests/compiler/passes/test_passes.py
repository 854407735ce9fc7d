import numpy as np
import pytest

import compiler
from compiler.ir import primitives as p
from tests.compiler import blocks
from tests.compiler.checks import assert_right, launches, noise, optimized
from tests.compiler.network import Network


def operations(graph):
    """What computes, without the weights and the checks."""
    ops = [node.op for node in graph.nodes if not isinstance(node.op, p.Constant | p.Require)]
    return [op.op if isinstance(op, p.Elementwise) else type(op).__name__ for op in ops]


def test_batch_norm_and_padding_go_into_the_convolution():
    net = Network()
    x = net.Pad(net.input("x", [1, 8, 6, 6], width=8), [0, 0, 1, 0, 0, 0, 0, 2])
    model = net.model(net.batch_norm(net.conv(x, 8)) * net.weights(8, 1, 1))
    assert operations(optimized(model)) == ["Conv", "add"]
    assert_right(model, "ref", "fp32", {"x": noise(1, 8, 6, 6)})


def test_a_product_with_a_second_user_is_not_computed_twice():
    net = Network()
    y = net.conv(net.input("x", [1, 8, 6, 6], width=8), 8)
    assert operations(optimized(net.model(y * net.weights(8, 1, 1), y))).count("Conv") == 1


def test_only_casts_that_lose_nothing_cancel():
    net = Network()
    x = net.input("x", [4])
    through_double, through_half = (net.Cast(net.Cast(x, to=to), to=1) for to in (11, 10))
    assert operations(optimized(net.model(net.Neg(through_double)))) == ["neg"]
    assert operations(optimized(net.model(through_half))) == ["Cast", "Cast"]


@pytest.mark.parametrize("skipped", compiler.PASSES)
def test_every_optional_pass_can_be_left_out(skipped):
    net = Network()
    x = net.input("x", [1, 5, 16], width=16)
    model, feed = net.model(blocks.encoder_layer(net, x, np.ones(5, bool))), {"x": noise(1, 5, 16)}
    options = compiler.Options(skip_passes=frozenset({skipped}), verify=True)
    (without,) = compiler.compile(model, "ref", options=options).run(feed)
    np.testing.assert_allclose(without, compiler.compile(model, "ref").run(feed)[0], atol=1e-4)


@pytest.mark.parametrize("skipped", ["transpose_turned_matmuls", "carry_rounded_states"])
def test_the_passes_after_one_that_is_left_out_still_run(skipped, tmp_path):
    net = Network()
    options = compiler.Options(skip_passes=frozenset({skipped}), dump=tmp_path)
    compiler.compile(net.model(net.Neg(net.input("x", [4]))), "ref", options=options)
    dumped = {file.stem[3:] for file in tmp_path.iterdir()}
    assert {*compiler.PASSES, *compiler.REQUIRED_PASSES} - dumped == {skipped}


def operand_types(model):
    nodes = [node for node in optimized(model).walk() if isinstance(node.op, p.Contraction)]
    return [node.op.multiplied_as(node.inputs[0].dtype).name for node in nodes]


def stored_types(model):
    return [each.written[-1].dtype.name for each in launches(model)]


def test_activations_between_products_are_stored_as_fp16():
    net = Network()
    x = net.input("x", [4, 16], width=16)
    model = net.model(net.linear(net.Relu(net.linear(x, 16)), 16))
    assert stored_types(model) == ["float16", "float16", "float32"]


def test_what_follows_the_last_product_stays_fp32():
    net = Network()
    boxes = net.linear(net.input("x", [4, 16], width=16), 4) * 800.0
    model = net.model(net.Softmax(boxes), net.ReduceMax(boxes, axes=[0]))
    assert stored_types(model)[1:] == ["float32"] * 3


def test_weights_outside_fp16_s_range_keep_their_product_in_fp32():
    net = Network()
    x = net.input("x", [4, 16])
    model = net.model(*(net.Relu(net.MatMul(x, net.weights(16, 8, scale=s))) for s in (1e6, 1e-7)))
    assert operand_types(model) == ["float32"] * 2


def test_a_layer_scale_does_not_keep_its_convolution_in_fp32():
    net = Network()
    stem = net.conv(net.input("x", [1, 8, 6, 6], width=8), 8)
    model = net.model(net.conv(stem, 8) * net.weights(8, 1, 1, scale=1e-5))
    assert operand_types(model) == ["float16"] * 2
    assert_right(model, "cpu", "fp16", {"x": noise(1, 8, 6, 6)})


def test_large_squares_and_masks_do_not_overflow_at_fp16(target):
    net = Network()
    y = net.linear(net.input("x", [3, 32], width=32), 32) * 1000.0
    squares = y * y
    normalised = y / net.Sqrt(net.ReduceMean(squares, axes=[1]) + net.ReduceMax(squares, axes=[0]))
    masked = net.Softmax(normalised + np.float32([0, -1e9] * 16))
    assert_right(net.model(net.linear(masked, 8)), target, "fp16", {"x": noise(3, 32)})


def test_a_cpu_takes_a_wide_maximum_along_one_axis_at_a_time():
    net = Network()
    window = {"kernel_shape": [9, 7], "pads": [4, 0, 2, 3], "strides": [1, 2]}
    model = net.model(net.MaxPool(net.input("x", [1, 4, "h", "w"]), **window))
    assert len(compiler.compile(model, "cpu").kernels) == 2
    assert_right(model, "cpu", "fp32", {"x": noise(1, 4, 6, 11)})


def rotary_angles(net, x):
    positions = net.Slice(x * 4000.0, [0], [1], [1])
    return net.Sin(net.MatMul(positions, net.weights(1, 16, scale=1)))


def spelled_log_softmax(net, x):
    chances = net.Softmax(net.MatMul(x, net.weights(16, 16, scale=4)))
    return net.Log(chances) + net.MatMul(chances, net.weights(16, 16))


def fully_masked_rows(net, x):
    scores = net.MatMul(x, net.weights(16, 16)) + net.Abs(x) * -2e4 * 2e4
    return net.Softmax(scores)


@pytest.mark.parametrize(
    "features",
    [
        rotary_angles,
        spelled_log_softmax,
        fully_masked_rows,
        lambda net, x: net.Cos(net.MatMul(x, net.weights(16, 16, scale=300))),
        lambda net, x: net.Tanh(net.MatMul(x, net.weights(16, 16))) * 1e-8,
    ],
)
def test_what_fp16_cannot_hold_stays_fp32_on_its_way_into_a_product(features):
    net = Network()
    y = features(net, net.input("x", [5, 16], width=16))
    assert_right(net.model(net.MatMul(y, net.weights(16, 8))), "cpu", "fp16", {"x": noise(5, 16)})


def test_products_of_points_exponentials_and_squares_do_not_round_their_operands():
    net = Network()
    x, points = net.input("x", [4, 16]), net.input("points", [9, 3])
    spread = (net.MatMul(y, net.weights(16, 8)) for y in (net.Exp(x), x * x + net.Exp(x)))
    model = net.model(*spread, net.MatMul(points, net.Transpose(points)))
    assert operand_types(model) == ["float32"] * 3

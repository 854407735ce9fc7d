"""What speed rests on: how many kernels a block becomes."""

import functools
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from compiler import frontend, passes
from compiler.hardware.architectures import GPUS
from tests.compiler import blocks
from tests.compiler.checks import VERIFY, assert_right, kernel_counts, launches, noise, plan_of
from tests.compiler.network import Network
from tests.environment import need


def added_by_a_block(build):
    """The kernels that a third block adds to two, so that inputs and outputs do not count."""
    two, three = (Counter(kernel_counts(build(count))) for count in (2, 3))
    return dict(three - two)


@pytest.mark.parametrize("shape", [[2, 32, 14, 14], ["N", 32, "H", "W"]], ids=["pinned", "open"])
@pytest.mark.parametrize(
    ("block", "expected"),
    [(blocks.bottleneck, {"conv": 3}), (blocks.inverted_residual, {"conv": 2, "direct": 1})],
)
def test_a_convolution_takes_its_norm_activation_and_residual(shape, block, expected):
    def build(count):
        net = Network()
        x = net.input("x", shape, width=32)
        return net.model(functools.reduce(lambda y, _: block(net, y), range(count), x))

    assert added_by_a_block(build) == expected


@pytest.mark.parametrize("sizes", [[2, 37], ["batch", "length"]], ids=["pinned", "open"])
@pytest.mark.parametrize("spelling", blocks.ATTENTIONS)
@pytest.mark.parametrize("spelled_out", [False, True])
def test_a_transformer_layer_is_seven_kernels_however_it_is_spelled(sizes, spelling, spelled_out):
    def build(count):
        net = Network()
        x = net.input("x", [*sizes, 64], width=64)
        keep = net.Unsqueeze(net.Greater(net.cut(x, 0, 1), -1.0), [1])
        keep = net.Transpose(keep, perm=[0, 1, 3, 2])
        norm = functools.partial(blocks.spelled_layer_norm, net) if spelled_out else None
        activation = blocks.tanh_gelu if spelled_out else blocks.gelu
        for _ in range(count):
            x = blocks.encoder_layer(net, x, keep, spelling, activation, norm)
        return net.model(x)

    assert added_by_a_block(build) == {"matmul": 4, "attention": 1, "reduce": 2}


@pytest.mark.parametrize("stretched", [False, True])
def test_reshape_cast_and_matmul_with_a_constant_weight_is_one_gemm(stretched):
    net = Network()
    x = net.Cast(net.Reshape(net.input("x", [4, 6 * 5 * 64]), [4, 6, 5, 64]), to=1)
    weights = net.Cast(net.weights(64, 48).astype(np.float16), to=1)
    weights = net.Expand(weights, [4, 6, 64, 48]) if stretched else weights
    (launch,) = launches(net.model(net.Reshape(net.MatMul(x, weights), [120, 48])), "fp32")
    assert launch.kernel.kind == "matmul"
    assert [each.contents.size for each in launch.buffers if each.contents is not None] == [64 * 48]


def test_heads_of_any_width_get_the_fused_attention():
    net = Network()
    x = net.input("x", [2, 37, 60], width=60)
    model = net.model(blocks.encoder_layer(net, x, np.ones(37, bool)))
    assert kernel_counts(model)["attention"] == 1
    assert_right(model, "sim:sm_80", "fp16", {"x": noise(2, 37, 60)})


@pytest.mark.parametrize("shape", [[2, 32, 6, 5], ["N", 32, "H", "W"]], ids=["pinned", "open"])
def test_an_exported_group_norm_keeps_the_channels_last(shape):
    net = Network()
    x = net.conv(net.input("x", shape, width=32), 32)
    ones, zeros = np.ones(4, np.float32), np.zeros(4, np.float32)
    grouped = net.InstanceNormalization(net.Reshape(x, [0, 4, -1]), ones * 2, zeros + 1)
    model = net.model(net.conv(net.Reshape(grouped, net.Shape(x)) * net.weights(32, 1, 1), 32))
    stored = [each.written[-1].shape for each in launches(model) if each.kernel.kind != "conv"]
    assert all(len(each) > 3 for each in stored)
    assert_right(model, "cpu", "fp32", {"x": noise(2, 32, 6, 5)})


def test_a_product_stores_along_its_columns_whatever_is_added_to_it():
    net = Network()
    turned = net.Transpose(net.input("x", [2, 16, 24]), perm=[0, 2, 1]).wide(16)
    model = net.model(net.linear(net.layer_norm(turned + net.linear(turned, 16)), 8))
    first = next(each for each in launches(model) if each.kernel.kind == "matmul")
    assert first.written[-1].shape == (2, 24, 16)


def test_shape_arithmetic_launches_nothing():
    net = Network()
    x = net.input("x", ["rows", "columns"])
    half = net.Cast(net.Floor(net.to_float(net.cut(net.Shape(x), 1, 2)) * 0.5), to=7)
    assert kernel_counts(net.model(net.Relu(net.Slice(x, [0], half, [1])))) == {"map": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "most"),
    [("resnet50", 58), ("mobilenet-v2", 56), ("vit-base", 89), ("bert-base", 87), ("gpt2", 88)],
)
def test_whole_models_keep_their_launch_counts(name, most):
    path = Path(os.environ.get("FARM_REPLICAS", "replicas"), name, "model.onnx")
    need(path.exists(), "the replicas, in the folder that FARM_REPLICAS names")
    shape = (1, 128) if name in ("bert-base", "gpt2") else (1, 3, 224, 224)
    graph = frontend.import_model(path, {"input": shape}).graph
    plan = plan_of(passes.optimize(graph, "fp16", GPUS["sm_90"], VERIFY))
    # Split-K gives a GEMM a second launch, and is chosen only where it saves time.
    launches = [each for each in plan.main.launches() if "sums.reduce" not in each.kernel.source]
    assert len(launches) <= most

"""Kinds of layer in the zoo that were once slower than eager PyTorch on a GPU."""

import numpy as np
import pytest

from compiler import codegen, frontend, passes
from compiler.hardware.architectures import GPUS
from compiler.ir.missed import MissedFastPaths
from compiler.ir.primitives import Loop, MatMul
from compiler.plan import HostLoop
from compiler.schedule import schedule_graph
from tests.compiler.checks import (
    VERIFY,
    assert_right,
    kernel_counts,
    launches,
    noise,
    optimized,
    plan_of,
)
from tests.compiler.network import Network


def token_mixer(batch, follower):
    net = Network()
    x = net.linear(net.input("x", [batch, 20, 8], width=8), 64)
    mixed = net.linear(net.Transpose(x, perm=[0, 2, 1]).wide(20), 20)
    return net.model(follower(net, x + net.Transpose(mixed, perm=[0, 2, 1])))


@pytest.mark.parametrize("batch", [1, 3, "N"])
@pytest.mark.parametrize("follower", [Network.layer_norm, lambda net, x: net.linear(x, 8)])
def test_a_layer_that_mixes_tokens_has_the_channels_as_its_columns(batch, follower):
    model = token_mixer(batch, follower)
    gemms = [each for each in launches(model) if each.kernel.kind == "matmul"]
    mixing = [x for x in gemms if any(origin.operator == "Transpose" for origin in x.origins)]
    assert {each.written[-1].shape[-2:] for each in mixing} == {(20, 64)}


@pytest.mark.parametrize("batch", [1, "N"])
@pytest.mark.slow
def test_mixed_tokens_are_right(batch):
    feed = {"x": noise(1 if batch == 1 else 3, 20, 8)}
    assert_right(token_mixer(batch, Network.layer_norm), "sim:sm_80", "fp16", feed)


def test_heads_are_mixed_without_a_gemm_or_a_transposed_copy():
    net = Network()
    scores = net.Transpose(net.input("x", [1, 4, 64, 64]), perm=[0, 2, 3, 1]).wide(4)
    model = net.model(net.Transpose(net.linear(scores, 3), perm=[0, 3, 1, 2]))
    assert kernel_counts(model) == {"map": 1}
    assert_right(model, "sim:sm_80", "fp32", {"x": noise(1, 4, 64, 64)})


@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_recurrent_step_at_fp16_is_a_gemm_and_a_cell(operator, gates):
    net = Network()
    weights = (net.weights(2, gates * 16, 16, scale=0.25) for _ in "WR")
    options = {"linear_before_reset": 1} if operator == "GRU" else {}
    x = net.linear(net.input("x", [5, 3, 16], width=16), 16)
    layer = getattr(net, operator)(
        x, *weights, hidden_size=16, direction="bidirectional", **options
    )
    model = net.model(layer)
    (loop,) = (x for x in plan_of(optimized(model)).main.steps if isinstance(x, HostLoop))
    assert [each.kernel.kind for each in loop.body.launches()] == ["matmul", "map"]
    assert_right(model, "sim:sm_80", "fp16", {"x": noise(5, 3, 16)})


@pytest.mark.parametrize(("rows", "threads"), [(100, 128), (4000, 512)])
def test_many_light_threads_come_in_large_blocks(rows, threads):
    net = Network()
    x, edges = net.input("x", [rows, 301]), net.input("edges", [rows], np.int64)
    summed = net.ScatterND(x, net.Unsqueeze(edges, [1]), net.Gather(x, edges), reduction="add")
    model = net.model(summed, net.Gather(x, edges) + 1.0, x * 2.0)
    assert {each.kernel.threads for each in launches(model)} == {threads}


@pytest.mark.parametrize(
    ("shape", "order"),
    [([2, 48, 20], [0, 2, 1]), ([17, 3, 19], [2, 1, 0]), (["N", 24, 2, 16], [0, 3, 2, 1])],
)
@pytest.mark.slow
def test_a_transpose_whose_threads_follow_its_input_is_right(shape, order):
    net = Network()
    x = net.input("x", shape)
    model = net.model(net.Transpose(x, perm=order) + 1.0, x * 2.0)
    feed = {"x": noise(*(3 if size == "N" else size for size in shape))}
    assert_right(model, "sim:sm_80", "fp32", feed)


def test_a_large_gemm_that_stores_transposed_is_noted():
    net = Network()
    product = net.linear(net.input("x", [2048, 512], width=512), 512)
    schedule = schedule_graph(optimized(net.model(net.Transpose(product))), GPUS["sm_90"])
    codegen.note_missed_fast_paths(schedule, GPUS["sm_90"], missed := MissedFastPaths())
    (note,) = missed.sentences()
    assert "stores one element at a time" in note


@pytest.mark.parametrize("is_normalised", [True, False])
def test_tiny_weights_multiply_in_fp16_only_after_a_norm(is_normalised):
    net = Network()
    x = net.linear(net.input("x", [20, 32], width=32), 32)
    gate = net.MatMul(net.layer_norm(x) if is_normalised else x, net.weights(32, 16, scale=1e-6))
    model = net.model(gate)
    *_, last = (node.op for node in optimized(model).nodes if isinstance(node.op, MatMul))
    assert (last.operand_type == np.float16) == is_normalised
    assert_right(model, "sim:sm_80", "fp16", {"x": noise(20, 32)})


def test_a_recurrent_layer_projects_its_input_before_the_steps_move_to_the_front():
    net = Network()
    x = net.linear(net.input("x", [2, 5, 3, 16], width=16), 16)
    columns = net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3]), [6, 5, 16])
    weights = (net.weights(1, 64, 16, scale=0.25) for _ in "WR")
    model = net.model(net.LSTM(net.Transpose(columns, perm=[1, 0, 2]), *weights, hidden_size=16))
    *_, projection = (node for node in optimized(model).nodes if isinstance(node.op, MatMul))
    assert projection.outputs[0].shape == (2, 5, 3, 64)
    assert_right(model, "cpu", "fp32", {"x": noise(2, 5, 3, 16)})


def test_a_large_gemm_that_stays_in_fp32_is_noted():
    net = Network()
    model = net.model(net.MatMul(net.input("x", [2048, 256]), net.weights(256, 256, scale=1e-6)))
    graph, missed = frontend.import_model(model, None).graph, MissedFastPaths()
    passes.optimize(graph, "fp16", GPUS["sm_90"], VERIFY, missed)
    (note,) = missed.sentences()
    assert note.startswith("a large GEMM multiplies in fp32, because its operands may not fit fp16")


@pytest.mark.slow
def test_a_computed_bias_of_attention_is_stored_along_the_keys():
    net = Network()
    q, k, v = (net.linear(net.input(name, [2, 24, 16], width=16), 16) for name in "qkv")
    bias = net.Transpose(net.Relu(net.input("bias", [24, 2, 24])), perm=[1, 2, 0])
    scores = net.MatMul(q, net.Transpose(k, perm=[0, 2, 1])) * 0.25 + bias
    model = net.model(net.MatMul(net.Softmax(scores), v))
    attention = next(each for each in launches(model) if each.kernel.kind == "attention")
    assert (2, 24, 24) in [each.shape for each in attention.buffers]
    feed = {name: noise(2, 24, 16, seed=seed) for seed, name in enumerate("qkv")}
    assert_right(model, "sim:sm_80", "fp16", feed | {"bias": noise(24, 2, 24)})


def test_a_gru_that_resets_its_state_first_verifies_with_a_rounded_state():
    """Two of the three products in its loop read the state. The third stays as it was."""
    net = Network()
    weights = noise(2, 120, 16) / 4, noise(2, 120, 40) / 6
    y = net.GRU(net.input("x", ["t", "b", 16]), *weights, hidden_size=40, direction="bidirectional")
    (loop,) = (node.op for node in optimized(net.model(y)).nodes if isinstance(node.op, Loop))
    assert [x.dtype.name for x in loop.body.params[: loop.carried]] == ["float32", "float16"]


def test_a_cpu_takes_the_logarithm_of_relative_positions_once_for_all_heads():
    net = Network()
    x = net.input("x", [4, "length", 8], width=8)
    length = net.Squeeze(net.Shape(x, start=1, end=2))
    steps = net.Cast(net.Range(np.int64(0), length, np.int64(1)), to=1)
    bias = net.Log(net.Abs(net.Sub(net.Unsqueeze(steps, [1]), steps)) + 1.0)
    model = net.model(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])) + bias)
    feed = {"x": noise(4, 9, 8)}
    timings = assert_right(model, "cpu", "fp32", feed).profile(feed)
    assert [x.kind for x in timings if any("Log" in origin for origin in x.origins)] == ["map"]

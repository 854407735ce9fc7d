"""At bf16, activations have fp32's range and take half its memory."""

import ml_dtypes
import numpy as np
import pytest

import compiler
from compiler.ir import primitives as p
from compiler.ir.types import BF16
from tests.compiler import blocks
from tests.compiler.checks import VERIFY, assert_right, launches, noise, optimized
from tests.compiler.gpus.matrix import inspect
from tests.compiler.gpus.toolchains import real_toolchain
from tests.compiler.network import Network
from tests.compiler.passes.test_range import rms_norm
from tests.compiler.passes.test_widening import retyped
from tests.compiler.references import open_session


def outgrowing_fp16():
    net = Network()
    x = net.input("x", ["n", 32])
    hidden = net.Relu(net.MatMul(x, net.weights(32, 64, scale=300)))
    hidden = net.Relu(net.MatMul(hidden, net.weights(64, 32, scale=300)))
    return net.model(net.linear(rms_norm(net, net.MatMul(hidden, noise(32, 32))).wide(32), 8))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_model_of_any_type_may_outgrow_fp16(dtype):
    model, x = outgrowing_fp16(), noise(9, 32)
    program = compiler.compile(retyped(model, dtype), "cpu", "bf16", options=VERIFY)
    (result,), (exact,) = (
        program.run({"x": x.astype(dtype)}),
        open_session(model).run(None, {"x": x}),
    )
    assert result.dtype == dtype
    assert np.linalg.norm(np.float32(result) - exact) < 2e-2 * np.linalg.norm(exact)


def test_convolutions_and_attention_are_right(target):
    net = Network()
    x = net.unit(net.unit(net.input("x", [1, 3, 24, 24], width=3), 16, 3, 2), 32)
    x = net.max_pool(net.unit(x, 32, groups=32))
    tokens = net.Transpose(net.Reshape(x, [1, 32, 36]), perm=[0, 2, 1])
    model = net.model(blocks.encoder_layer(net, tokens, np.arange(36) < 30))
    assert_right(model, target, "bf16", {"x": noise(1, 3, 24, 24)})


def layer_with_attention():
    net = Network()
    x = net.input("x", [1, 136, 128], width=128)
    return net.model(blocks.self_attention(net, x, np.arange(136) < 130, blocks.scaled_scores))


@pytest.mark.slow
@pytest.mark.parametrize("card", ["sm_80", "sm_90", "gfx90a", "gfx1100", "gfx1201"])
def test_each_cards_matrix_instructions_compile_and_are_right(card):
    real_toolchain(card)
    found = inspect(layer_with_attention(), card, "bf16")
    assert (found.problems, found.on_matrix_cores) == ([], 3)
    assert_right(layer_with_attention(), f"sim:{card}", "bf16", {"x": noise(1, 136, 128)})


def test_operands_and_stored_activations_are_bf16():
    model = outgrowing_fp16()
    nodes = [x for x in optimized(model, "bf16").walk() if isinstance(x.op, p.Contraction)]
    assert [x.op.operand_type for x in nodes] == [BF16] * 4
    written = [buffer.dtype for launch in launches(model, "bf16") for buffer in launch.written]
    assert written.count(BF16) >= 4


def test_rounding_is_to_the_nearest_even_and_keeps_nan(target):
    bits = np.uint32([0x3F808000, 0x3F818000, 0x3F808001, 0x7F7FFFFF, 0x7FFFFFFF, 0xFF800000, 1, 0])
    x = np.tile(bits.view(np.float32), 4)
    net = Network()
    model = net.model(net.Cast(net.input("x", x.shape), to=16))
    (result,) = compiler.compile(model, target).run({"x": x})
    np.testing.assert_array_equal(np.float32(result), np.float32(x.astype(BF16)))

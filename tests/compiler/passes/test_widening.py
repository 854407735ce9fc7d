"""Models whose own floats are 16 bits wide."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import compiler
from tests.compiler import blocks
from tests.compiler.checks import VERIFY, kernel_counts, launches, noise
from tests.compiler.network import Network


def retyped(model, dtype):
    """With `dtype` wherever `model` has floats."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    floats = (TensorProto.FLOAT, TensorProto.FLOAT16)
    code = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    for tensor in model.graph.initializer:
        if tensor.data_type in floats:
            array = numpy_helper.to_array(tensor).clip(-6e4, 6e4).astype(dtype)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    for each in model.graph.input:
        if each.type.tensor_type.elem_type in floats:
            each.type.tensor_type.elem_type = code
    for attribute in (each for node in model.graph.node for each in node.attribute):
        if attribute.name == "to" and attribute.i in floats:
            attribute.i = code
    return model


def encoder(layers, *spelling):
    net = Network()
    x = net.input("x", [2, 37, 64], width=64)
    for _ in range(layers):
        x = blocks.encoder_layer(net, x, np.arange(37) < 30, *spelling)
    return retyped(net.model(x), np.float16)


@pytest.mark.parametrize(
    ("target", "precision", "most"),
    [
        ("ref", "fp32", 4e-4),
        ("cpu", "fp32", 4e-4),
        ("sim:sm_80", "fp32", 1e-3),
        ("sim:sm_80", "fp16", 3e-3),
    ],
)
def test_an_fp16_model_stays_near_its_exact_result(target, precision, most):
    model, x = encoder(3), noise(2, 37, 64).astype(np.float16)
    (exact,) = compiler.compile(retyped(model, np.float64), "ref").run({"x": x.astype(np.float64)})
    (y,) = compiler.compile(model, target, precision, options=VERIFY).run({"x": x})
    assert y.dtype == np.float16
    assert np.linalg.norm(y - exact) < most * np.linalg.norm(exact)


@pytest.mark.parametrize("target", ["ref", "cpu"])
def test_only_a_cast_rounds_between_two_nodes(target):
    net = Network()
    x = net.input("x", [1], np.float16)
    total = net.Reshape(x + np.float16(2048), [1, 1])
    rounded = net.Cast(net.to_float(x) + 2048.0, to=TensorProto.FLOAT16)
    model = net.model(total - np.float16(2048), rounded - np.float16(2048), total)
    outputs = compiler.compile(model, target).run({"x": np.float16([0.5])})
    assert [y.item() for y in outputs] == [0.5, 0, 2048]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("target", ["ref", "cpu", "sim:sm_80"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_isinf_finds_what_overflows_the_models_type(dtype, target, precision):
    net = Network()
    total = net.input("x", [5], dtype) + net.input("y", [5], dtype)
    tests = (
        net.IsInf(total, **side) for side in ({}, {"detect_negative": 0}, {"detect_positive": 0})
    )
    model = net.model(*tests)
    model.opset_import[0].version = 20
    limits = ml_dtypes.finfo(dtype)
    most, half_step = float(limits.max), 2.0 ** (limits.maxexp - limits.nmant - 2)
    x = np.array([most, most, -most, -most, np.nan], dtype)
    y = np.array([half_step / 2, half_step, -half_step / 2, -half_step, 0], dtype)
    found = compiler.compile(model, target, precision).run({"x": x, "y": y})
    assert [np.flatnonzero(each).tolist() for each in found] == [[1, 3], [1], [3]]


def test_fp16_weights_are_not_doubled_at_fp32():
    buffers = [each for launch in launches(encoder(2), "fp32") for each in launch.buffers]
    matrices = [each for each in buffers if each.contents is not None and each.contents.size > 4096]
    assert {(each.dtype.name, each.contents.dtype.name) for each in matrices} == {("float16",) * 2}


@pytest.mark.parametrize("spelling", blocks.ATTENTIONS)
def test_an_fp16_model_gets_the_fused_attention(spelling):
    counts = kernel_counts(encoder(2, spelling))
    assert (counts["attention"], counts["matmul"]) == (2, 8)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_bf16_product_is_tiled(precision):
    net = Network()
    model = retyped(
        net.model(net.linear(net.input("x", [8, 64], width=64), 64)), ml_dtypes.bfloat16
    )
    assert kernel_counts(model, precision)["matmul"] == 1

"""With a single row, a norm and the two products of a gated MLP are one launch on a GPU."""

import os

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from compiler.ir import dims
from tests.compiler.checks import assert_right, launches
from tests.compiler.operators.nodes import floats, integers

NAMED = os.environ.get("FARM_TEST_TARGET")
K, N = 1056, 1032

HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
RMS_NORM = "h = SimplifiedLayerNormalization(x, gamma)"
LAYER_NORM = "h = LayerNormalization(x, gamma, gamma)"
GATED = "a = {a} s = Sigmoid(a) b = {b} y = Mul(s, b)"


def layer(nodes, rows, is_packed=False, outputs="float[] y"):
    """`{a}` and `{b}` in `nodes` are products of `h` with weights of their own."""
    weights, products = {"gamma": floats(K, low=0.5)}, {}
    for seed, name in enumerate("ab"):
        if is_packed:
            weights[f"w{name}"] = integers(N + seed, K // 32, 16)[:N]
            weights[f"s{name}"] = floats(N + seed, K // 32)[:N] / 128
            sizes = f"K = {K}, N = {N}, block_size = 32"
            products[name] = f"com.microsoft.MatMulNBits<{sizes}>(h, w{name}, s{name})"
        else:
            weights[f"w{name}"] = floats(K + seed, N)[:K] / 16
            products[name] = f"MatMul(h, w{name})"
    body = nodes.format(**products)
    model = onnx.parser.parse_model(
        f"{HEADER} g (float[{rows}, {K}] x) => ({outputs}) {{ {body} }}"
    )
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def kinds(model, rows=1):
    """Of the launches that run for that many rows."""
    return [
        each.kernel.kind
        for each in launches(model)
        if dims.substitute(each.blocks, dict.fromkeys(dims.symbols_of(each.blocks), rows))
    ]


@pytest.mark.parametrize("is_packed", [False, True])
def test_one_row_takes_one_launch_and_more_rows_the_ordinary_ones(is_packed):
    model = layer(f"{LAYER_NORM} {GATED}", "rows", is_packed)
    assert kinds(model) == ["matmul"]
    assert kinds(model, 2)[:3] == ["reduce", "matmul", "matmul"]


def test_a_norm_that_something_else_reads_keeps_its_own_kernel():
    model = layer(f"{RMS_NORM} {GATED}", 1, outputs="float[] y, float[] h")
    assert (kinds(model)[0], kinds(model).count("matmul")) == ("reduce", 1)


def test_a_product_that_reads_other_columns_of_the_one_before_is_launched_after_it():
    nodes = "a = {a} r = Gather<axis = 1>(a, order) b = {b} y = Mul(r, b)"
    model = layer(f"{RMS_NORM} {nodes}", 1)
    model.graph.initializer.append(numpy_helper.from_array(np.arange(N) * 7 % N, "order"))
    assert kinds(model) == ["matmul", "matmul"]


@pytest.mark.parametrize(
    ("card", "precision", "norm", "is_packed"),
    [
        ("sm_90", "fp16", RMS_NORM, True),
        pytest.param("sm_80", "bf16", LAYER_NORM, True, marks=pytest.mark.slow),
        pytest.param("gfx942", "fp32", LAYER_NORM, False, marks=pytest.mark.slow),
        pytest.param("gfx1100", "fp16", RMS_NORM, True, marks=pytest.mark.slow),
    ],
)
def test_the_fused_kernel_is_right(card, precision, norm, is_packed):
    model = layer(f"{norm} {GATED}", 1, is_packed)
    program = assert_right(model, NAMED or f"sim:{card}", precision, {"x": floats(1, K) + 0.3})
    assert len(program.kernels) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "nodes"),
    [
        pytest.param(64, "a = {product}(h, w, s) y = Add(a, h)", id="as the residual too"),
        pytest.param(35, "a = {product}(other, w, s) y = Add(a, h)", id="as the residual alone"),
        pytest.param(96, "a = Slice(h, start, end, axis) y = {product}(a, w, s)", id="in part"),
    ],
)
def test_a_fused_gemv_may_read_its_norm_in_any_way(length, nodes):
    body = nodes.format(product=f"com.microsoft.MatMulNBits<K = 64, N = {length}, block_size = 32>")
    model = onnx.parser.parse_model(
        f"""{HEADER} g (float16[1, {length}] x, float16[1, 64] other) => (float16[] y)
        <int64[1] start = {{32}}, int64[1] end = {{96}}, int64[1] axis = {{1}}>
        {{ {RMS_NORM} {body} }}"""
    )
    weights = {
        "gamma": floats(length, low=0.5).astype(np.float16),
        "w": integers(length, 2, 16),
        "s": floats(length, 2).astype(np.float16) / 32,
    }
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    feed = {"x": floats(1, length).astype(np.float16), "other": floats(1, 64).astype(np.float16)}
    assert len(assert_right(model, NAMED or "sim:sm_80", "fp16", feed).kernels) == 1


@pytest.mark.slow
def test_one_program_serves_any_number_of_rows():
    feeds = [{"x": floats(rows, K)} for rows in (1, 0, 2, 1)]
    assert_right(layer(f"{RMS_NORM} {GATED}", "rows"), NAMED or "sim:sm_80", "fp16", *feeds)

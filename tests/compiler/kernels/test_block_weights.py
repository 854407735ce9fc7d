"""Quantised weights stay packed, and the kernels that read them decode them."""

import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import compiler
from compiler.codegen.family import Variant, by_cost
from compiler.codegen.gpu import block_multistage
from compiler.codegen.gpu.block_gemm import FAMILY, DecodeFirst, DecodingLoader
from compiler.codegen.gpu.block_gemv import MmaPackedRows, PackedRows
from compiler.codegen.gpu.block_multistage import DecodingMma
from compiler.hardware.processors import available_levels
from tests.compiler.checks import assert_right, every_candidate
from tests.compiler.gpus.matrix import inspect
from tests.compiler.gpus.toolchains import real_toolchain
from tests.compiler.operators.nodes import MICROSOFT, OneNode, floats, integers, stored, symbolic

SLOW = pytest.mark.slow
NAMED = os.environ.get("FARM_TEST_TARGET")
TARGETS = [NAMED] if NAMED else ["cpu", pytest.param("sim:gfx942", marks=SLOW)]


def product(k, n, bits=4, block=32, zeros=None, dtype=np.float32):
    blocks = -(-k // block)
    codes, scales = integers(n, blocks, block * bits // 8), floats(n, blocks) / 2**bits
    zeros = {
        None: None,
        "packed": stored(integers(n, -(-blocks * bits // 8))),
        "float": stored(floats(n, blocks, low=0, high=2**bits), dtype),
    }[zeros]
    x, bias = symbolic(floats(1, k).astype(dtype), 0), stored(floats(n), dtype)
    operands = x, stored(codes), stored(scales, dtype), zeros, None, bias
    return OneNode("MatMulNBits", *operands, K=k, N=n, bits=bits, block_size=block, **MICROSOFT)


def feeds(k, dtype=np.float32):
    """Rows that are multiplied with the packed words, rows that fill tiles, and none."""
    return [{"x0": floats(rows, k).astype(dtype)} for rows in (1, 3, 4, 13, 0)]


@pytest.mark.parametrize(
    ("k", "n", "options"),
    [
        (64, 128, {}),
        (1112, 67, {"zeros": "packed", "block": 128}),
        (37, 5, {"bits": 8, "block": 16, "zeros": "packed"}),
        (80, 90, {"bits": 2, "block": 16}),
        (96, 64, {"zeros": "float"}),
    ],
)
def test_each_format_at_any_number_of_rows(k, n, options):
    assert_right(product(k, n, **options).model, "cpu", "fp32", *feeds(k))


@SLOW
@pytest.mark.parametrize("level", available_levels()[1:], ids=lambda level: level.name)
def test_narrower_vectors_decode_them_too(level):
    model = product(600, 67, zeros="packed").model
    assert_right(model, f"cpu:{level.name}", "fp32", *feeds(600))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_packed_weights_at_fp16(dtype, target):
    assert_right(
        product(96, 70, zeros="packed", dtype=dtype).model, target, "fp16", *feeds(96, dtype)
    )


@pytest.mark.parametrize("target", ["cpu", pytest.param("sim:sm_80", marks=SLOW)])
def test_packed_weights_at_bf16(target):
    assert_right(product(96, 70).model, target, "bf16", *feeds(96))


@SLOW
def test_every_microkernel_reads_decoded_panels():
    assert_right(product(600, 80).model, "cpu", "fp32", *feeds(600), choose=every_candidate)


def cheapest(is_wanted):
    def choose(family, spec, architecture):
        if family is not FAMILY:
            return by_cost(family, spec, architecture)
        return [Variant(next(filter(is_wanted, family.ranked(spec, architecture))))]

    return choose


@SLOW
@pytest.mark.parametrize(
    ("card", "precision", "bits"),
    [("sm_90", "fp16", 8), ("gfx942", "fp32", 2), ("gfx1100", "fp16", 4)],
)
@pytest.mark.parametrize(
    "way", [PackedRows, DecodingLoader | DecodingMma, DecodeFirst], ids=["rows", "tiles", "first"]
)
def test_each_way_in_which_a_gpu_reads_them(way, card, precision, bits):
    choose = cheapest(lambda config: isinstance(config, way))
    model = product(1112, 70, bits=bits, zeros=None if bits == 2 else "packed").model
    assert_right(model, NAMED or f"sim:{card}", precision, *feeds(1112)[1:], choose=choose)


@SLOW
@pytest.mark.parametrize(
    ("precision", "k", "options", "config"),
    [
        ("fp16", 3360, {"zeros": "packed"}, MmaPackedRows(8, 16, 256)),
        ("bf16", 160, {"zeros": "float", "block": 64}, MmaPackedRows(8, 32, 256)),
        ("fp16", 96, {}, MmaPackedRows(1, 16, 256)),
        ("fp16", 14432, {"zeros": "packed", "block": 128}, MmaPackedRows(1, 16, 256)),
    ],
)
def test_tensor_cores_multiply_a_few_rows_with_4_bit_codes(precision, k, options, config):
    model, choose = product(k, 70, **options).model, cheapest(lambda each: each == config)
    assert_right(model, NAMED or "sim:sm_80", precision, *feeds(k), choose=choose)


def codebook(k, n):
    operands = symbolic(floats(1, k), 0), stored(integers(n * k // 2)), stored(floats(n * k // 64))
    return OneNode("MatMulBnb4", *operands, K=k, N=n, block_size=64, quant_type=1, **MICROSOFT)


FORMATS = [
    ("fp16", np.float16, lambda: product(2136, 200, dtype=np.float16)),
    ("fp16", np.float16, lambda: product(1112, 200, block=256, zeros="packed", dtype=np.float16)),
    ("bf16", np.float32, lambda: product(1112, 200, bits=8, block=16, zeros="packed")),
    ("fp16", np.float32, lambda: product(208, 70, bits=2, block=64)),
    ("bf16", np.float32, lambda: product(96, 70, block=128, zeros="float")),
    ("fp16", np.float32, lambda: codebook(640, 70)),
]


@SLOW
@pytest.mark.parametrize("number", range(len(block_multistage._CONFIGS)))
def test_tensor_cores_decode_the_tiles_of_each_configuration(number):
    """The formats take turns. K and N end inside a tile, and K outlasts the ring of stages."""
    (precision, dtype, build), wanted = (
        FORMATS[number % len(FORMATS)],
        block_multistage._CONFIGS[number],
    )
    model, choose = build().model, cheapest(lambda config: str(config) == str(wanted))
    k = model.graph.input[0].type.tensor_type.shape.dim[1].dim_value
    rows = [{"x0": floats(count, k).astype(dtype)} for count in (wanted.tile_m + 3, 1)]
    assert_right(model, NAMED or "sim:sm_90", precision, *rows, choose=choose)


@SLOW
@pytest.mark.parametrize(("block", "is_tiled_on_tensor_cores"), [(48, False), (304, True)])
def test_blocks_of_any_length_are_right_on_tensor_cores_or_apart(block, is_tiled_on_tensor_cores):
    """Blocks of 48 straddle the stages. A block that holds all of K has the same scale in each."""
    text = f"""(float[rows, 304] x) => (float[] y) {{
        real = DequantizeLinear<axis = 0, block_size = {block}>(w, s) y = MatMul(x, real) }}"""
    model = graph(text, w=integers(304, 72, dtype=np.int8), s=floats(-(-304 // block), 72) / 99)
    way = DecodingMma if is_tiled_on_tensor_cores else DecodingLoader
    choose = cheapest(lambda config: isinstance(config, way))
    assert_right(model, NAMED or "sim:sm_80", "fp16", {"x": floats(40, 304)}, choose=choose)


@SLOW
@pytest.mark.parametrize("card", ["sm_90", "gfx942"])
def test_a_cards_own_compiler_builds_them_without_spills(card):
    real_toolchain(card)
    assert inspect(product(2048, 2048, zeros="packed").model, card, "fp16").problems == []


@SLOW
def test_a_narrow_layer_with_a_long_k_is_not_decoded_apart():
    program = assert_right(
        product(16384, 24).model, NAMED or "sim:sm_80", "fp32", *feeds(16384)[::3]
    )
    assert {kernel.kind for kernel in program.kernels} == {"matmul"}


def graph(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


K, N = 512, 2048
CODES, SCALES = integers(N, K // 2), floats(N, K // 32) / 16
SIZES = f"K = {K}, N = {N}, block_size = 32"
MODELS = {
    "tied to an embedding": lambda: graph(
        f"""(int64[rows] x) => (float[] y) {{
        row = com.microsoft.GatherBlockQuantized<block_size = 32>(w, x, s)
        blocks = Reshape(w, shape)
        y = com.microsoft.MatMulNBits<{SIZES}>(row, blocks, s) }}""",
        w=CODES,
        s=SCALES,
        shape=np.array([N, -1, 16]),
    ),
    "in activation order": lambda: graph(
        f"""(float[rows, {K}] x) => (float[] y) {{
        y = com.microsoft.MatMulNBits<{SIZES}>(x, w, s, , g) }}""",
        w=CODES.reshape(N, -1, 16),
        s=SCALES,
        g=np.arange(K, dtype=np.int32) * 7 % K // 32,
    ),
    "from bitsandbytes": lambda: graph(
        f"""(float[rows, {K}] x) => (float[] y) {{
        y = com.microsoft.MatMulBnb4<{SIZES}, quant_type = 1>(x, w, s) }}""",
        w=CODES.ravel(),
        s=SCALES.ravel(),
    ),
    "dequantised by blocks": lambda: graph(
        f"""(float[rows, {K}] x) => (float[] y) {{
        real = DequantizeLinear<axis = 0, block_size = 32>(w, s, z) y = MatMul(x, real) }}""",
        w=(integers(K, N, dtype=np.int8) // 16).astype(ml_dtypes.int4),
        s=SCALES.T,
        z=(integers(K // 32, N, dtype=np.int8) // 16).astype(ml_dtypes.int4),
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", MODELS)
def test_weights_stay_packed_in_a_saved_program(name, target, tmp_path):
    model = MODELS[name]()
    x = np.array([N - 1, 3]) if "embedding" in name else floats(2, K)
    assert_right(model, target, "fp32", {"x": x}).save(tmp_path / "program")
    # Half as much again leaves room for the code. A byte for each weight would be 1.8 times.
    assert (tmp_path / "program").stat().st_size < 1.5 * (CODES.nbytes + SCALES.nbytes)
    assert compiler.load(tmp_path / "program").run({"x": x})[0].shape == (2, N)


def test_a_matrix_of_only_a_few_unsigned_bytes():
    text = """(float[rows, 64] x) => (float[] y) {
        real = DequantizeLinear<axis = 0, block_size = 32>(w, s) y = MatMul(x, real) }"""
    assert_right(
        graph(text, w=integers(64, 3), s=floats(2, 3)), "cpu", "fp32", {"x": floats(2, 64)}
    )


@pytest.mark.parametrize(("axis", "missed"), [(0, 0), (1, 1)])
def test_weights_whose_blocks_run_along_n_are_decoded_apart_with_a_note(axis, missed):
    text = f"""(float[rows, 64] x) => (float[] y) {{
        real = DequantizeLinear<axis = {axis}, block_size = 32>(w, s) y = MatMul(x, real) }}"""
    model = graph(text, w=integers(64, 64, dtype=np.int8), s=floats(2, 64).swapaxes(0, axis))
    assert len(assert_right(model, "cpu", "fp32", {"x": floats(2, 64)}).missed_fast_paths) == missed

"""Small models that between them use every kernel template but one.

Hopper's warp-specialised attention is chosen only at sizes that take the simulator too long.
Their sizes are not multiples of any tile size, and are large enough to need several blocks.
"""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from model_zoo import Array


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    feed: dict[str, Array]


def make_case(
    body: str, feed: dict[str, Array], outputs: str, weights: dict[str, Array] | None = None
) -> Case:
    """`body` is in ONNX's text syntax."""
    results = ", ".join(outputs.split())
    header = '<ir_version: 11, opset_import: ["": 23]>'
    model = onnx.parser.parse_model(f"{header} case () => ({results}) {{ {body} }}")
    for name, array in feed.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
    for name, array in (weights or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return Case(model, feed)


def _noise(*shape: int, scale: float = 1) -> Array:
    """Exact in fp16, so that both precisions see the same order and the same ties."""
    values = np.random.default_rng(shape).standard_normal(shape) * scale
    return values.astype(np.float16).astype(np.float32)


def _integers(*values: int) -> Array:
    return np.array(values, np.int64)


def elementwise() -> Case:
    return make_case(
        """
        sum = Add(x, row)
        erf = Erf(sum)
        smooth = Tanh(erf)
        gate = Sigmoid(x)
        gated = Mul(smooth, gate)
        turned = Transpose<perm = [2, 0, 1]>(x)
        picked = Gather<axis = 1>(x, indices)
        """,
        {"x": _noise(3, 70, 52), "row": _noise(52), "indices": _integers(5, -1, 0, 33)},
        "gated turned picked",
    )


def reductions() -> Case:
    return make_case(
        """
        short = Softmax(x)
        long = LayerNormalization(wide, scale)
        columns = ReduceSum(x, first)
        total = ReduceL2(wide)
        best = ArgMax<axis = 1>(wide)
        running = CumSum(wide, last)
        pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(image)
        """,
        {"x": _noise(150, 77), "wide": _noise(5, 9001), "image": _noise(1, 12, 15, 17)},
        "short long columns total best running pooled",
        {"scale": _noise(9001), "first": _integers(0), "last": np.array(1)},
    )


def matmul() -> Case:
    return make_case(
        """
        dense = Gemm(x, weight, bias)
        active = Relu(dense)
        batched = MatMul(left, right)
        single = MatMul(vector, weight)
        """,
        {
            "x": _noise(150, 200),
            "left": _noise(3, 37, 45),
            "right": _noise(3, 45, 29),
            "vector": _noise(1, 200),
        },
        "active batched single",
        {"weight": _noise(200, 136, scale=0.1), "bias": _noise(136)},
    )


def large_gemms() -> Case:
    """Enough work to fill a card, which makes the compiler choose its larger tiles."""
    return make_case(
        """
        dense = MatMul(x, weight)
        summed = Conv<pads = [1, 1, 1, 1]>(image, filters, bias)
        active = Relu(summed)
        """,
        {"x": _noise(2100, 136), "image": _noise(1, 16, 90, 94)},
        "dense active",
        {
            "weight": _noise(136, 520, scale=0.1),
            "filters": _noise(72, 16, 3, 3, scale=0.1),
            "bias": _noise(72),
        },
    )


def quantised() -> Case:
    """Integer sums up to 2**24, which fp32 accumulators hold exactly, and larger ones."""
    draw = np.random.default_rng(0).integers
    return make_case(
        """
        near = MatMulInteger(x, weight)
        deep = MatMulInteger(long, tall)
        """,
        {"x": draw(250, 256, (150, 512), np.uint8), "long": draw(0, 256, (37, 4100), np.uint8)},
        "near deep",
        {
            "weight": draw(120, 128, (512, 136), np.int8),
            "tall": draw(100, 128, (4100, 29), np.int8),
        },
    )


def packed_weights() -> Case:
    """Weights that are scaled by blocks, times one row, times several and times many."""
    codes = np.random.default_rng(0).integers(-128, 128, (256, 1096), np.int8)
    return make_case(
        """
        weight = DequantizeLinear<axis = 0, block_size = 32>(codes, scales)
        single = MatMul(vector, weight)
        several = MatMul(x, weight)
        narrow = DequantizeLinear<axis = 0, block_size = 32>(nibbles, scales)
        decoded = MatMul(vector, narrow)
        many = MatMul(tall, narrow)
        """,
        {"vector": _noise(1, 256), "x": _noise(70, 256), "tall": _noise(200, 256)},
        "single several decoded many",
        {
            "codes": codes,
            "nibbles": (codes >> 4).astype(ml_dtypes.int4),
            "scales": _noise(8, 1096, scale=0.002),
        },
    )


def convolution() -> Case:
    return make_case(
        """
        stem = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, first, bias)
        active = Relu(stem)
        depthwise = Conv<group = 40, pads = [1, 1, 1, 1]>(active, each)
        grouped = Conv<group = 2, dilations = [2, 2]>(depthwise, halves)
        larger = ConvTranspose<strides = [2, 2]>(grouped, up)
        """,
        {"image": _noise(2, 3, 29, 31)},
        "larger",
        {
            "first": _noise(40, 3, 3, 3, scale=0.2),
            "bias": _noise(40),
            "each": _noise(40, 1, 3, 3, scale=0.3),
            "halves": _noise(48, 20, 3, 3, scale=0.1),
            "up": _noise(48, 24, 3, 3, scale=0.1),
        },
    )


def attention() -> Case:
    return make_case(
        """
        turned = Transpose<perm = [0, 1, 3, 2]>(keys)
        scores = MatMul(queries, turned)
        scaled = Mul(scores, scale)
        masked = Add(scaled, mask)
        weights = Softmax(masked)
        mixed = MatMul(weights, values)
        """,
        {
            "queries": _noise(1, 2, 70, 64),
            "keys": _noise(1, 2, 150, 64),
            "values": _noise(1, 2, 150, 64)[:, ::-1].copy(),
            "mask": np.where(_noise(1, 1, 70, 150) > 1, np.float32(-1e4), np.float32(0)),
        },
        "mixed",
        {"scale": np.array(0.125, np.float32)},
    )


def attention_in_bytes() -> Case:
    """Its weights are quantised too. None is near enough to a tie for rounding errors to matter."""
    draw = np.random.default_rng(0).integers
    return make_case(
        """
        queries = DequantizeLinear(q, scale)
        keys = DequantizeLinear(k, scale)
        values = DequantizeLinear(v, scale)
        scores = MatMul(queries, keys)
        weights = Softmax(scores)
        steps = QuantizeLinear(weights, step)
        rounded = DequantizeLinear(steps, step)
        mixed = MatMul(rounded, values)
        """,
        {
            "q": draw(-64, 64, (1, 2, 19, 32), np.int8),
            "k": draw(-64, 64, (1, 2, 32, 70), np.int8),
            "v": draw(-64, 64, (1, 2, 70, 32), np.int8),
        },
        "mixed",
        {"scale": np.array(1 / 64, np.float32), "step": np.array(1 / 256, np.float32)},
    )


def selection() -> Case:
    corners = np.abs(_noise(1, 300, 2, scale=40)).round()
    return make_case(
        """
        largest, places = TopK(x, k)
        positive = Greater(x, zero)
        where = NonZero(positive)
        kept = NonMaxSuppression(boxes, scores, k, overlap)
        tally = ScatterElements<reduction = "add">(counts, bins, amounts)
        crops = RoiAlign<output_height = 3, output_width = 5>(image, regions, images)
        """,
        {
            "x": _noise(3, 5000),
            "boxes": np.concatenate([corners, corners + 15], axis=2),
            "scores": _noise(1, 2, 300),
            "counts": _noise(50),
            "bins": np.arange(700) * 7 % 50,
            "amounts": _noise(700),
            "image": _noise(2, 12, 41, 43),
            "regions": np.concatenate([corners[0, :30] / 4, corners[0, :30] / 2 + 3], axis=1),
            "images": np.arange(30) % 2,
        },
        "largest places where kept tally crops",
        {
            "k": _integers(100),
            "zero": np.array(0, np.float32),
            "overlap": np.array([0.31], np.float32),
        },
    )


CASES = (
    elementwise,
    reductions,
    matmul,
    convolution,
    large_gemms,
    quantised,
    packed_weights,
    attention,
    attention_in_bytes,
    selection,
)

"""The layers on which large models spend their time, each as a model of its own.

They have the sizes of a language model with 1 billion weights, a diffusion UNet, a speech encoder,
a recurrent network and a 3-D UNet. Each also has a small form, which the simulator can run.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import ml_dtypes
import numpy as np

from farm.doctor.cases import Case, make_case
from model_zoo import Array

_TYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16}
_PATTERN_ELEMENTS = 99_991
"""Random values repeat with this period. It is prime, so that no two rows of a matrix are alike."""
_BLOCK = 32


class Workload(NamedTuple):
    case: Case
    products: int
    """The multiply-adds that its result needs."""


class _Tensors:
    """Gives each tensor different random values."""

    def __init__(self, precision: str) -> None:
        self._dtype, self._random = _TYPES[precision], np.random.default_rng(0)

    def floats(self, *shape: int, scale: float = 1) -> Array:
        pattern = self._random.normal(0, scale, _PATTERN_ELEMENTS)
        return np.resize(pattern.astype(self._dtype), shape)

    def integers(self, dtype: type, *shape: int) -> Array:
        """The cast wraps around, which gives each value of a type of up to 8 bits."""
        pattern = self._random.integers(0, 256, _PATTERN_ELEMENTS)
        return np.resize(pattern.astype(dtype), shape)


@dataclass(frozen=True)
class Layer:
    name: str
    precision: str
    build: Callable[..., Workload]
    sizes: tuple[int, ...]
    small_sizes: tuple[int, ...]

    def workload(self, small: bool = False) -> Workload:
        return self.build(_Tensors(self.precision), *(self.small_sizes if small else self.sizes))


def _gemm(draw: _Tensors, m: int, n: int, k: int) -> Workload:
    weights = {"w": draw.floats(k, n, scale=k**-0.5), "bias": draw.floats(n)}
    case = make_case("y = Gemm(x, w, bias)", {"x": draw.floats(m, k)}, "y", weights)
    return Workload(case, m * n * k)


def _gated(draw: _Tensors, m: int, n: int, k: int) -> Workload:
    body = """
        gate = MatMul(x, w)
        opening = Sigmoid(gate)
        active = Mul(gate, opening)
        y = Mul(active, up)
    """
    feed = {"x": draw.floats(m, k), "up": draw.floats(m, n)}
    return Workload(make_case(body, feed, "y", {"w": draw.floats(k, n, scale=k**-0.5)}), m * n * k)


def _int8_gemm(draw: _Tensors, m: int, n: int, k: int) -> Workload:
    feed, weights = {"x": draw.integers(np.uint8, m, k)}, {"w": draw.integers(np.int8, k, n)}
    return Workload(make_case("y = MatMulInteger(x, w)", feed, "y", weights), m * n * k)


def _int4_weights(draw: _Tensors, m: int, n: int, k: int) -> Workload:
    body = f"""
        w = DequantizeLinear<axis = 0, block_size = {_BLOCK}>(codes, scales)
        y = MatMul(x, w)
    """
    weights = {
        "codes": draw.integers(ml_dtypes.int4, k, n),
        "scales": draw.floats(k // _BLOCK, n, scale=0.2 * k**-0.5),
    }
    return Workload(make_case(body, {"x": draw.floats(m, k)}, "y", weights), m * n * k)


def _convolved(operator: str, x: Array, w: Array) -> Workload:
    """The input and the result have their channels last, as between the layers of a network."""
    axes = list(range(1, x.ndim - 1))
    body = f"""
        image = Transpose<perm = {[0, x.ndim - 1, *axes]}>(x)
        features = {operator}<pads = {[1, 1] * len(axes)}>(image, w)
        y = Transpose<perm = {[0, *(axis + 1 for axis in axes), 1]}>(features)
    """
    return Workload(make_case(body, {"x": x}, "y", {"w": w}), math.prod(x.shape[:-1]) * w.size)


def _convolution(draw: _Tensors, batch: int, filters: int, channels: int, *sides: int) -> Workload:
    w = draw.floats(
        filters, channels, *[3] * len(sides), scale=(channels * 3 ** len(sides)) ** -0.5
    )
    return _convolved("Conv", draw.floats(batch, *sides, channels), w)


def _int8_convolution(draw: _Tensors, batch: int, channels: int, side: int) -> Workload:
    x = draw.integers(np.uint8, batch, side, side, channels)
    return _convolved("ConvInteger", x, draw.integers(np.int8, channels, channels, 3, 3))


def _attention(*, causal: bool = False, masked: bool = False) -> Callable[..., Workload]:
    def build(
        draw: _Tensors, batch: int, heads: int, shared: int, queries: int, keys: int, size: int
    ) -> Workload:
        feed = {"q": draw.floats(batch, heads, queries, size)}
        feed |= {name: draw.floats(batch, shared, keys, size) for name in "kv"}
        if masked:
            feed["mask"] = draw.floats(batch, 1, queries, keys)
        body = f"y = Attention<is_causal = {int(causal)}>({', '.join(feed)})"
        scores = queries * (queries + 1) // 2 if causal else queries * keys
        return Workload(make_case(body, feed, "y"), batch * heads * scores * 2 * size)

    return build


def _recurrent(operator: str, gates: int) -> Callable[..., Workload]:
    def build(draw: _Tensors, steps: int, width: int) -> Workload:
        weights = {name: draw.floats(1, gates * width, width, scale=width**-0.5) for name in "wr"}
        body = f"y = {operator}<hidden_size = {width}>(x, w, r)"
        case = make_case(body, {"x": draw.floats(steps, 1, width)}, "y", weights)
        return Workload(case, steps * 2 * gates * width * width)

    return build


_PLAIN, _CAUSAL, _MASKED = _attention(), _attention(causal=True), _attention(masked=True)

LAYERS = (
    Layer("gemm", "fp16", _gemm, (4096, 4096, 4096), (270, 136, 200)),
    Layer("gemm", "bf16", _gemm, (4096, 4096, 4096), (270, 136, 200)),
    Layer("gemm", "fp32", _gemm, (2048, 2048, 2048), (270, 136, 200)),
    Layer("gemm-int8", "fp16", _int8_gemm, (4096, 4096, 4096), (270, 136, 400)),
    Layer("mlp-prefill", "fp16", _gated, (2048, 5632, 2048), (150, 264, 136)),
    Layer("mlp-decode", "fp16", _gated, (1, 5632, 2048), (1, 264, 520)),
    Layer("int4-prefill", "fp16", _int4_weights, (128, 5632, 2048), (70, 1096, 256)),
    Layer("int4-decode", "fp16", _int4_weights, (1, 5632, 2048), (1, 1096, 256)),
    Layer("conv-1d", "fp16", _convolution, (4, 768, 80, 3000), (2, 136, 80, 150)),
    Layer("conv-2d", "fp16", _convolution, (2, 640, 640, 64, 64), (2, 136, 24, 11, 13)),
    Layer("conv-2d", "bf16", _convolution, (2, 640, 640, 64, 64), (2, 136, 24, 11, 13)),
    Layer("conv-3d", "fp16", _convolution, (1, 32, 32, 64, 64, 64), (1, 32, 16, 5, 7, 9)),
    Layer("conv-int8", "fp16", _int8_convolution, (32, 256, 14), (2, 48, 11)),
    Layer("attention-64", "fp16", _PLAIN, (4, 12, 12, 1500, 1500, 64), (1, 2, 2, 150, 150, 64)),
    Layer("attention-128", "fp16", _PLAIN, (2, 16, 16, 2048, 2048, 128), (1, 1, 1, 150, 96, 128)),
    Layer("causal", "fp16", _CAUSAL, (1, 32, 8, 2048, 2048, 128), (1, 2, 1, 90, 90, 128)),
    Layer("causal", "bf16", _CAUSAL, (1, 32, 8, 2048, 2048, 128), (1, 2, 1, 90, 90, 128)),
    Layer("masked", "fp16", _MASKED, (2, 16, 16, 2048, 2048, 128), (1, 2, 2, 70, 148, 128)),
    Layer("decoding", "fp16", _PLAIN, (1, 32, 4, 1, 2048, 64), (1, 8, 2, 1, 600, 64)),
    Layer("lstm", "fp16", _recurrent("LSTM", 4), (128, 650), (5, 40)),
    Layer("gru", "fp16", _recurrent("GRU", 3), (128, 650), (5, 40)),
)

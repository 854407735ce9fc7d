"""Layers of the kinds that today's models have, each as a model of its own."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# M, N, K and the epilogue.
_LINEAR = [
    # Encoders with 768 channels, at batch 1 and at batch 32.
    *(
        (rows, n, k, epilogue)
        for rows in (128, 197, 4096, 6304)
        for n, k, epilogue in (
            (2304, 768, "bias"),
            (768, 768, "residual"),
            (3072, 768, "gelu"),
            (768, 3072, "residual"),
        )
    ),
    # A decoder with 2,048 channels: decoding, a batch of it, a short prompt and a long one.
    *(
        (rows, n, k, epilogue)
        for rows in (1, 16, 256, 2048)
        for n, k, epilogue in ((2560, 2048, "none"), (5632, 2048, "gate"), (2048, 5632, "residual"))
    ),
    (1, 2048, 2048, "residual"),
    (1, 32000, 2048, "none"),
    (4, 4096, 4096, "none"),
    # A diffusion model's transformer blocks.
    (8192, 640, 640, "residual"),
    (8192, 2560, 640, "gate"),
    (2048, 1280, 1280, "residual"),
    (2048, 5120, 1280, "gelu"),
    (2048, 1280, 5120, "residual"),
    # Classifiers, a long reduction, and large squares.
    (32, 1000, 2048, "bias"),
    (64, 64, 65536, "none"),
    (4096, 4096, 4096, "none"),
    (8192, 8192, 8192, "bias"),
]

# The same for weights in 4-bit blocks: decoders with 576, 2,048 and 4,096 channels.
_PACKED = [
    (rows, n, k, epilogue)
    for rows in (16, 64, 256, 1024)
    for n, k, epilogue in (
        (576, 1536, "residual"),
        (2560, 2048, "none"),
        (5632, 2048, "gate"),
        (2048, 5632, "residual"),
        (4096, 4096, "residual"),
        (14336, 4096, "gate"),
    )
]
_BLOCK = 32

# The input's shape, the filters, the window's size, the stride and the epilogue.
_CONVOLUTIONS = [
    # A residual network, at batch 1 and at batch 32.
    *(
        ((batch, channels, side, side), *rest)
        for batch in (1, 32)
        for channels, side, *rest in (
            (3, 224, 64, 7, 2, "relu"),
            (64, 56, 64, 3, 1, "relu"),
            (64, 56, 256, 1, 1, "residual"),
            (256, 56, 64, 1, 1, "relu"),
            (128, 28, 128, 3, 1, "relu"),
            (128, 28, 512, 1, 1, "residual"),
            (256, 14, 256, 3, 1, "relu"),
            (1024, 14, 256, 1, 1, "relu"),
            (512, 7, 512, 3, 1, "relu"),
            (512, 7, 2048, 1, 1, "residual"),
        )
    ),
    # Inverted residuals.
    ((32, 16, 112, 112), 96, 1, 1, "relu"),
    ((32, 24, 56, 56), 144, 1, 1, "relu"),
    ((32, 144, 56, 56), 24, 1, 1, "residual"),
    ((32, 96, 14, 14), 576, 1, 1, "relu"),
    # A diffusion model's UNet.
    ((2, 320, 128, 128), 320, 3, 1, "bias"),
    ((2, 640, 64, 64), 640, 3, 1, "residual"),
    ((2, 1280, 32, 32), 1280, 3, 1, "residual"),
    # Volumes and sound.
    ((1, 1, 128, 128, 128), 32, 3, 1, "bias"),
    ((1, 32, 128, 128, 128), 32, 3, 1, "bias"),
    ((1, 32, 128, 128, 128), 64, 3, 2, "bias"),
    ((1, 64, 64, 64, 64), 64, 3, 1, "bias"),
    ((4, 80, 3000), 768, 3, 1, "gelu"),
]


class _Builder:
    def __init__(self, precision: str) -> None:
        self.dtype = np.dtype(np.float16 if precision == "fp16" else np.float32)
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.weights: list[TensorProto] = []

    def node(self, operator: str, *inputs: str, **attributes: object) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def activation(self, *shape: int) -> str:
        code = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.inputs.append(helper.make_tensor_value_info(f"x{len(self.inputs)}", code, shape))
        return self.inputs[-1].name

    def weight(self, *shape: int) -> str:
        return self.constant(np.resize(np.linspace(-0.01, 0.01, 101, dtype=self.dtype), shape))

    def constant(self, values: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(values, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def epilogue(self, y: str, kind: str, other: Callable[[], str]) -> str:
        if kind in ("residual", "gate"):
            return self.node("Add" if kind == "residual" else "Mul", y, other())
        return self.node(kind.title(), y) if kind in ("relu", "gelu") else y

    def model(self, y: str) -> onnx.ModelProto:
        output = helper.make_empty_tensor_value_info(y)
        graph = helper.make_graph(self.nodes, "layer", self.inputs, [output], self.weights)
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def linear(m: int, n: int, k: int, epilogue: str, precision: str) -> onnx.ModelProto:
    b = _Builder(precision)
    y = b.node("MatMul", b.activation(m, k), b.weight(k, n))
    if epilogue not in ("none", "gate"):
        y = b.node("Add", y, b.weight(n))
    return b.model(b.epilogue(y, epilogue, lambda: b.activation(m, n)))


def packed(m: int, n: int, k: int, epilogue: str, precision: str) -> onnx.ModelProto:
    b = _Builder(precision)
    codes = b.constant(np.resize(np.arange(251, dtype=np.uint8), (n, k // _BLOCK, _BLOCK // 2)))
    operands = b.activation(m, k), codes, b.weight(n, k // _BLOCK)
    y = b.node("MatMulNBits", *operands, K=k, N=n, block_size=_BLOCK, domain="com.microsoft")
    return b.model(b.epilogue(y, epilogue, lambda: b.activation(m, n)))


def convolution(
    shape: tuple[int, ...], filters: int, size: int, stride: int, epilogue: str, precision: str
) -> onnx.ModelProto:
    """Its tensors have their channels last, as they do between the layers of a network."""
    b, (batch, channels, *sides) = _Builder(precision), shape

    def image(width: int, step: int) -> str:
        x = b.activation(batch, *(math.ceil(side / step) for side in sides), width)
        return b.node("Transpose", x, perm=[0, len(sides) + 1, *range(1, len(sides) + 1)])

    weights = b.weight(filters, channels, *[size] * len(sides)), b.weight(filters)
    window = {"strides": [stride] * len(sides), "pads": [size // 2] * 2 * len(sides)}
    y = b.node("Conv", image(channels, 1), *weights, **window)
    y = b.epilogue(y, epilogue, lambda: image(filters, stride))
    return b.model(b.node("Transpose", y, perm=[0, *range(2, len(sides) + 2), 1]))


def layers(precision: str) -> Iterator[tuple[str, Callable[[], onnx.ModelProto]]]:
    """Each layer's name, and a function that builds it."""
    for m, n, k, epilogue in _LINEAR:
        yield f"linear {m}x{n}x{k} {epilogue}", partial(linear, m, n, k, epilogue, precision)
    for m, n, k, epilogue in _PACKED if precision == "fp16" else ():
        yield f"packed {m}x{n}x{k} {epilogue}", partial(packed, m, n, k, epilogue, precision)
    for layer in _CONVOLUTIONS:
        shape, filters, size, stride, epilogue = layer
        name = f"conv {'x'.join(map(str, shape))} to {filters} by {size}/{stride} {epilogue}"
        yield name, partial(convolution, *layer, precision)

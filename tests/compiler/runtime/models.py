"""Small ONNX models for the tests of the public interface."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

from tests.compiler.network import Network


def layer():
    return onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        layer (float[N, 3] x) => (float[N, 2] y)
        <float[3, 2] w = {1, 2, 3, 4, 5, 6}, float[2] b = {-10, 0.5}> {
          product = MatMul(x, w)
          shifted = Add(product, b)
          y = Relu(shifted)
        }""")


def layer_oracle(x):
    return np.maximum(x @ np.arange(1, 7).reshape(3, 2) + [-10, 0.5], 0)


def control():
    """A loop, a branch, a size that depends on data, and strings."""
    return onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        control (float[N] x, int64 trips, bool flag, string[M] words)
            => (float[T, N] sums, float[K] chosen, int64[1, C] found, string[L] more)
        <bool yes = {1}, string[1] last = {"naïve"}> {
          total, sums = Loop(trips, yes, x) <body = step (int64 i, bool go, float[N] sum)
              => (bool again, float[N] next, float[N] row) {
            again = Identity(go)
            next = Add(sum, x)
            row = Identity(next)
          }>
          chosen = If(flag) <
            then_branch = twice () => (float[A] both) { both = Concat <axis = 0> (x, total) },
            else_branch = once () => (float[B] negated) { negated = Neg(x) }>
          found = NonZero(x)
          more = Concat <axis = 0> (words, last)
        }""")


def control_feed(flag):
    x = np.array([1, 0, 3], np.float32)
    return {"x": x, "trips": np.array(2), "flag": np.array(flag), "words": np.array(["a"], object)}


def control_oracle(flag):
    chosen = [1, 0, 3, 3, 0, 9] if flag else [-1, 0, -3]
    return [[[2, 0, 6], [3, 0, 9]], chosen, [[0, 2]], ["a", "naïve"]]


def product():
    """At fp16, a GPU multiplies it with its matrix instructions."""
    net = Network()
    return net.model(net.MatMul(net.input("a", [256, 128]), net.input("b", [128, 256])))


def contractions():
    """A convolution, attention, and products with 4-bit weights and of bytes, side by side."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>
        contractions (float[8, 64, 16, 16] image, float[1, 2, 64, 64] heads, float[1, 512] row,
                      uint8[128, 128] bytes)
            => (float[] features, float[] attended, float[] projected, int32[] sums) {
          features = Conv <pads = [1, 1, 1, 1]> (image, filters)
          attended = Attention <is_causal = 1> (heads, heads, heads)
          projected = com.microsoft.MatMulNBits <K = 512, N = 64, block_size = 32>
            (row, codes, scales)
          sums = MatMulInteger(bytes, signed)
        }""")
    weights = {
        "filters": _pattern(np.float32, 64, 64, 3, 3) / 512,
        "codes": _pattern(np.uint8, 64, 16, 16),
        "scales": _pattern(np.float32, 64, 16) / 512,
        "signed": _pattern(np.int8, 128, 128),
    }
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def contractions_feed():
    return {
        "image": _pattern(np.float32, 8, 64, 16, 16) / 64,
        "heads": _pattern(np.float32, 1, 2, 64, 64) / 64,
        "row": _pattern(np.float32, 1, 512) / 64,
        "bytes": _pattern(np.uint8, 128, 128),
    }


def _pattern(dtype, *shape):
    """Saved samples hold these numbers, so they must not depend on NumPy's random generator."""
    return (np.arange(np.prod(shape)) ** 2 % 251 - 125).astype(dtype).reshape(shape)

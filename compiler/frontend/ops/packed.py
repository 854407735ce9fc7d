"""DequantizePacked: the block formats of GGUF whose layout needs no large codebook."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from compiler.frontend.node import Node, invalid
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import F16, F32, I8, I32, U32, DType

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


@dataclass(frozen=True)
class _Blocks:
    """Reads fields from bytes [block, byte]. Each field is [block, element]."""

    b: Builder
    data: Value

    def bits(self, start: int, size: int, width: int, run: int | None = None) -> Value:
        """The fields of `width` bits in `size` bytes, as int32. Of each `run` of bytes, the lowest
        fields all come first, then the next higher ones."""
        b, count, run = self.b, self.data.shape[0], run or size
        raw = b.reshape(
            b.cast(b.slice(self.data, 1, start, size), I32), (count, size // run, 1, run)
        )
        shifted = b.apply(Op.SHR, raw, b.constant(np.arange(0, 8, width)[:, None], I32))
        return b.reshape(b.apply(Op.AND, shifted, 2**width - 1), (count, size * 8 // width))

    def signed(self, start: int, size: int) -> Value:
        return self.b.cast(self.b.cast(self.b.slice(self.data, 1, start, size), I8), I32)

    def number(self, start: int, dtype: DType = F16) -> Value:
        b, whole = self.b, np.dtype(f"u{dtype.itemsize}")
        raw = b.cast(b.slice(self.data, 1, start, dtype.itemsize), U32)
        raw = b.reduce(Op.ADD, b.mul(raw, b.constant(256 ** np.arange(dtype.itemsize), U32)), [1])
        return b.cast(b.emit(p.Bitcast(dtype), b.cast(raw, whole)), F32)

    def joined(self, low: Value, high: Value, width: int, offset: int = 0) -> Value:
        """Integers from their low `width` bits and the rest, less `offset`."""
        return self.b.sub(self.b.add(low, self.b.mul(high, 2**width)), offset)

    def looked_up(self, table: tuple[int, ...], codes: Value) -> Value:
        return self.b.take(self.b.constant(table, I32), codes)

    def scaled(self, scales: Value, codes: Value, offsets: Value | None = None) -> Value:
        """Each scale and offset serves an equal run of the codes."""
        b, (count, runs) = self.b, scales.shape
        grouped = b.reshape(b.cast(codes, F32), (count, runs, codes.shape[1] // runs))
        y = b.mul(b.unsqueeze(scales, 2), grouped)
        return b.reshape(y if offsets is None else b.add(y, b.unsqueeze(offsets, 2)), codes.shape)

    def negated(self, start: int) -> Value:
        return self.b.apply(Op.NEG, self.number(start))


def _q4_0(x: _Blocks) -> Value:
    return x.scaled(x.number(0), x.b.sub(x.bits(2, 16, 4), 8))


def _q4_1(x: _Blocks) -> Value:
    return x.scaled(x.number(0), x.bits(4, 16, 4), x.number(2))


def _q5_0(x: _Blocks) -> Value:
    return x.scaled(x.number(0), x.joined(x.bits(6, 16, 4), x.bits(2, 4, 1, 1), 4, 16))


def _q5_1(x: _Blocks) -> Value:
    return x.scaled(x.number(0), x.joined(x.bits(8, 16, 4), x.bits(4, 4, 1, 1), 4), x.number(2))


def _q2_k(x: _Blocks) -> Value:
    both = x.bits(0, 16, 4)
    scales = x.scaled(x.number(80), x.b.slice(both, 1, 0, 16))
    offsets = x.scaled(x.negated(82), x.b.slice(both, 1, 16, 16))
    return x.scaled(scales, x.bits(16, 64, 2, 32), offsets)


def _q3_k(x: _Blocks) -> Value:
    scales = x.scaled(x.number(108), x.joined(x.bits(96, 8, 4), x.bits(104, 4, 2), 4, 32))
    return x.scaled(scales, x.joined(x.bits(32, 64, 2, 32), x.bits(0, 32, 1), 2, 4))


def _with_six_bit_scales(x: _Blocks, codes: Value) -> Value:
    b, factors = x.b, []
    for index, unit in enumerate((x.number(0), x.negated(2))):
        raw, nibbles = x.bits(4 + 4 * index, 4, 8), b.slice(x.bits(12, 4, 4), 1, 4 * index, 4)
        halves = [b.apply(Op.AND, raw, 63), x.joined(nibbles, b.apply(Op.SHR, raw, 6), 4)]
        factors.append(x.scaled(unit, b.concat(halves, 1)))
    return x.scaled(factors[0], codes, factors[1])


def _q5_k(x: _Blocks) -> Value:
    return _with_six_bit_scales(x, x.joined(x.bits(48, 128, 4, 32), x.bits(16, 32, 1), 4))


def _q6_k(x: _Blocks) -> Value:
    codes = x.joined(x.bits(0, 128, 4, 64), x.bits(128, 64, 2, 32), 4, 32)
    return x.scaled(x.scaled(x.number(208), x.signed(192, 16)), codes)


def _iq4_xs(x: _Blocks) -> Value:
    scales = x.scaled(x.number(0), x.joined(x.bits(4, 4, 4, 1), x.bits(2, 2, 2, 1), 4, 32))
    return x.scaled(scales, x.looked_up(_NON_LINEAR, x.bits(8, 128, 4, 16)))


def _mxfp4(x: _Blocks) -> Value:
    halved = x.b.take(x.b.constant(2.0 ** (np.arange(256) - 128), F32), x.bits(0, 1, 8))
    return x.scaled(halved, x.looked_up(_DOUBLED_FP4, x.bits(1, 16, 4)))


FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Value]]] = {
    "gguf:q4_0": (32, 18, _q4_0),
    "gguf:q4_1": (32, 20, _q4_1),
    "gguf:q5_0": (32, 22, _q5_0),
    "gguf:q5_1": (32, 24, _q5_1),
    "gguf:q8_0": (32, 34, lambda x: x.scaled(x.number(0), x.signed(2, 32))),
    "gguf:q8_1": (32, 36, lambda x: x.scaled(x.number(0), x.signed(4, 32))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda x: _with_six_bit_scales(x, x.bits(16, 128, 4, 32))),
    "gguf:q5_k": (256, 176, _q5_k),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda x: x.scaled(x.number(0, F32), x.signed(4, 256))),
    "gguf:iq4_nl": (
        32,
        18,
        lambda x: x.scaled(x.number(0), x.looked_up(_NON_LINEAR, x.bits(2, 16, 4))),
    ),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq2_0": (256, 66, lambda x: x.scaled(x.number(64), x.b.sub(x.bits(0, 64, 2, 32), 1))),
    "gguf:mxfp4": (32, 17, _mxfp4),
}
"""The elements and the bytes of a block, and how to decode it."""


@operator("DequantizePacked", since=29)
def dequantize_packed(b: Builder, node: Node) -> Value:
    (elements, size, decode), shape = node.choice("format", FORMATS), node.integers("shape")
    if not shape or min(shape) < 0 or shape[-1] % elements:
        raise invalid(f"the shape {list(shape)} does not end in whole blocks of {elements}")
    count = dims.product(shape) // elements
    data = b.match(node.input(0), [count * size], "the bytes do not fit the shape")
    y = decode(_Blocks(b, b.reshape(data, (count, size))))
    return b.cast(b.reshape(y, shape), node.dtype("output_dtype", F32))

"""Weights of a few bits each, with a scale for each block of them."""

from dataclasses import dataclass, replace

import numpy as np

from compiler.files.memory_map import release_copied
from compiler.frontend.idioms import require_size, stack
from compiler.frontend.node import unsupported
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.folding import array_of
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.primitives.block_weights import in_panels
from compiler.ir.types import (
    F16,
    F32,
    I8,
    I16,
    I32,
    U8,
    Array,
    DType,
    is_integer,
    replaced,
    value_range,
)

_WIDTHS = (2, 4, 8)


def unpacked(b: Builder, x: Value, bits: int) -> Value:
    """The fields of the bytes on the last axis, lowest first."""
    if bits not in _WIDTHS:
        raise unsupported(f"the weights have {bits} bits, not 2, 4 or 8")
    fields = [b.apply(Op.AND, b.apply(Op.SHR, x, at), 2**bits - 1) for at in range(0, 8, bits)]
    return b.reshape(stack(b, fields, -1), (*x.shape[:-1], x.shape[-1] * len(fields)))


def _packed(codes: Array, bits: int) -> Array:
    """The inverse of `unpacked`, for a matrix."""
    count = 8 // bits
    codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % count)])
    packed = np.zeros((len(codes), codes.shape[1] // count), U8)
    for at in range(count):
        packed |= codes[:, at::count] << at * bits
    return packed


def _as_loadable(array: Array) -> Array:
    """In one of the types in which kernels read scales and zero points."""
    return array if array.dtype in (U8, F16, F32) else array.astype(F32)


def for_each_element(b: Builder, x: Value, axis: int, block: int, length: Dim) -> Value:
    """From one number for each block along `axis` to one for each of `length` elements."""
    count = dims.ceil_div(length, block)
    repeated = b.broadcast(b.unsqueeze(x, axis + 1), replaced(x.shape, axis, count, block))
    return b.slice(b.reshape(repeated, replaced(x.shape, axis, count * block)), axis, 0, length)


@dataclass(frozen=True)
class BlockWeights:
    """The matrix [K, N] of `(code - zero point) * scale`, whose blocks run along K."""

    codes: Value
    """[N, bytes]: each column's codes, lowest bits first. Bytes may follow the last code."""
    scales: Value
    """[N, blocks]"""
    zeros: Value | None
    """[N, blocks], or None for the middle of the codes' range."""
    bits: int
    block: int
    k: int
    codebook: tuple[float, ...] = ()
    """If given, what each code stands for. There is then no zero point."""

    @classmethod
    def from_inputs(
        cls,
        b: Builder,
        codes: Value,
        scales: Value,
        zeros: Value | None,
        *,
        bits: int,
        block: int,
        k: int,
        n: Dim,
    ) -> "BlockWeights":
        """From tensors of any shape. Zero points in uint8 are packed as the codes are."""
        blocks = -(-k // block)
        require_size(
            b, codes.size, n * blocks * block * bits // 8, "the weights have the wrong size"
        )
        require_size(b, scales.size, n * blocks, "the weights need a scale for each block")
        if zeros is not None:
            is_packed = zeros.dtype == U8
            width = -(-blocks * bits // 8) if is_packed else blocks
            require_size(b, zeros.size, n * width, "the weights need a zero point for each block")
            zeros = b.reshape(zeros, (n, width))
            zeros = b.slice(unpacked(b, zeros, bits), 1, 0, blocks) if is_packed else zeros
        codes = b.reshape(codes, (n, blocks * block * bits // 8))
        return cls(codes, b.reshape(scales, (n, blocks)), zeros, bits, block, k)

    @classmethod
    def from_integers(
        cls, b: Builder, integers: Value, scales: Value, zeros: Value | None, block: int
    ) -> "BlockWeights | None":
        """From a constant [N, K] of 2, 4 or 8 bits, or None for anything else. Zero points
        have the same type, and are 0 by default."""
        array = array_of(integers)
        if array is None or array.ndim != 2 or not is_integer(integers.dtype) or not array.size:
            return None
        low, high = map(int, value_range(integers.dtype))
        if (bits := (high - low).bit_length()) not in _WIDTHS:
            return None
        shape = (len(array), -(-array.shape[1] // block))
        scales = b.match(scales, shape, "needs a scale for each block")
        zeros = (
            b.broadcast(b.cast(zeros, I16), shape) if zeros else b.constant(np.zeros(shape, I16))
        )
        # Signed codes become unsigned, and their zero points move with them.
        codes = _packed(array.astype(I8 if low else U8).view(U8) + np.uint8(-low), bits)
        release_copied([array])
        zeros = b.cast(b.sub(zeros, low), U8)
        return cls(b.constant(codes), scales, zeros, bits, block, array.shape[1])

    def reordered(self, b: Builder, order: Array) -> "BlockWeights":
        """Constant codes with their rows in another order. The scales stay where they are."""
        array = array_of(self.codes)
        assert array is not None
        shifts = (order * self.bits % 8).astype(U8)
        codes = array[:, order * self.bits // 8] >> shifts & (2**self.bits - 1)
        return replace(self, codes=b.constant(_packed(codes, self.bits)))

    def decoded(self, b: Builder, dtype: DType) -> Value:
        """The matrix, which stays packed in memory if it is constant."""
        codes, scales = array_of(self.codes), array_of(self.scales)
        zeros = array_of(self.zeros) if self.zeros else np.array(2 ** (self.bits - 1))
        has_whole_words = self.bits in _WIDTHS and self.block % max(32 // self.bits, 8) == 0
        if (
            codes is None
            or scales is None
            or zeros is None
            or not has_whole_words
            or not codes.size
        ):
            return self.expanded(b, dtype)
        width = -(-self.k * self.bits // 32) * 4
        padded = np.pad(codes[:, :width], [(0, 0), (0, max(width - codes.shape[1], 0))])
        words = np.ascontiguousarray(padded).view("<u4")
        op = p.BlockDecode(self.k, len(codes), self.bits, self.block)
        arrays = [in_panels(words), in_panels(_as_loadable(scales))]
        if self.codebook:
            op = replace(op, has_codebook=True)
            arrays.append(np.array(self.codebook, F32))
        elif zeros.dtype.kind in "iu" and zeros.min() == zeros.max():
            op = replace(op, zero=int(zeros.min()))
        else:
            arrays.append(in_panels(_as_loadable(zeros)))
        release_copied([codes, scales])
        return b.cast(b.emit(op, *map(b.constant, arrays)), dtype)

    def expanded(self, b: Builder, dtype: DType, block_of: Value | None = None) -> Value:
        """The matrix from elementwise operations. `block_of` may give each row any block."""

        def spread(x: Value) -> Value:
            x = b.cast(x, F32)
            if block_of is None:
                return for_each_element(b, x, 1, self.block, self.k)
            return b.take(x, block_of, 1)

        codes = b.slice(unpacked(b, self.codes, self.bits), 1, 0, self.k)
        if self.codebook:
            steps = b.take(b.constant(self.codebook, F32), b.cast(codes, I32))
        else:
            zeros = 2 ** (self.bits - 1) if self.zeros is None else spread(self.zeros)
            steps = b.sub(b.cast(codes, F32), zeros)
        return b.transpose(b.cast(b.mul(steps, spread(self.scales)), dtype), (1, 0))

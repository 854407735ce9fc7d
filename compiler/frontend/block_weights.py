"""Weights of a few bits each, with a scale for each block of them."""

from dataclasses import dataclass

from compiler.frontend.idioms import require_size, stack
from compiler.frontend.node import unsupported
from compiler.ir import dims
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import F32, I32, U8, DType, replaced


def unpacked(b: Builder, x: Value, bits: int) -> Value:
    """The fields of the bytes on the last axis, lowest first."""
    if bits not in (2, 4, 8):
        raise unsupported(f"the weights have {bits} bits, not 2, 4 or 8")
    fields = [b.apply(Op.AND, b.apply(Op.SHR, x, at), 2**bits - 1) for at in range(0, 8, bits)]
    return b.reshape(stack(b, fields, -1), (*x.shape[:-1], x.shape[-1] * len(fields)))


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

    def decoded(self, b: Builder, dtype: DType) -> Value:
        return self.expanded(b, dtype)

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

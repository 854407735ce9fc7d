"""Weights that ONNX Runtime's quantiser packs into a few bits, with a scale for each block.

A constant weight is expanded while the model compiles, so its product is an ordinary one.
"""

from compiler.frontend.domains import MICROSOFT
from compiler.frontend.idioms import stack
from compiler.frontend.node import Node, invalid, unsupported
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import F32, U8, replaced


def _bits(node: Node) -> int:
    bits = node.integer("bits", 4)
    if bits not in (2, 4, 8):
        raise unsupported(f"bits is {bits}, not 2, 4 or 8")
    return bits


def _unpacked(b: Builder, x: Value, bits: int) -> Value:
    """The fields of the bytes on the last axis, lowest first."""
    fields = [b.apply(Op.AND, b.apply(Op.SHR, x, at), 2**bits - 1) for at in range(0, 8, bits)]
    return b.reshape(stack(b, fields, -1), (*x.shape[:-1], x.shape[-1] * len(fields)))


def _expanded(
    b: Builder, x: Value, scales: Value, zeros: Value, axis: int, block: int, length: Dim
) -> Value:
    """The first `length` elements along `axis` in fp32. Each block has a scale and a zero point."""
    if block < 1:
        raise invalid("block_size must be positive")
    count, none = dims.ceil_div(length, block), (0,) * x.rank
    x = b.pad(b.cast(x, F32), none, replaced(none, axis, count * block - x.shape[axis]))
    each = replaced(x.shape, axis, count, 1)
    if zeros.rank:
        zeros = b.reshape(b.slice(zeros, axis, 0, dims.minimum(count, zeros.shape[axis])), each)
    steps = b.sub(b.reshape(x, replaced(x.shape, axis, count, block)), b.cast(zeros, F32))
    y = b.mul(steps, b.reshape(b.cast(scales, F32), each))
    return b.slice(b.reshape(y, x.shape), axis, 0, length)


@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(b: Builder, node: Node) -> Value:
    if node.optional(4) or node.flag("weight_prepacked"):
        raise unsupported("g_idx and prepacked weights are not supported")
    x, packed, scales = node.inputs(3)
    bits, columns = _bits(node), node.integer("N")
    if packed.dtype != U8 or columns < 1:
        raise invalid(f"needs uint8 weights and a positive N, not {packed.type} and {columns}")
    zeros = b.scalar(2 ** (bits - 1), F32)
    if given := node.optional(3):
        zeros = b.reshape(given, (columns, given.size // columns))
        zeros = _unpacked(b, zeros, bits) if given.dtype == U8 else zeros
    steps = _unpacked(b, b.reshape(packed, (columns, packed.size // columns)), bits)
    w = _expanded(b, steps, scales, zeros, 1, node.integer("block_size"), node.integer("K"))
    y = b.matmul(x, b.transpose(b.cast(w, x.dtype), (1, 0)))
    bias = node.optional(5)
    return b.add(y, bias) if bias else y


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(b: Builder, node: Node) -> Value:
    table, indices, scales = node.inputs(3)
    zeros, middle = node.optional(3), 0
    if table.dtype == U8:
        bits = _bits(node)
        table, middle = _unpacked(b, table, bits), 2 ** (bits - 1)
        zeros = _unpacked(b, zeros, bits) if zeros else None
    axis = normal_axis(node.integer("quantize_axis", 1), table.rank)
    block, length = node.integer("block_size", 128), table.shape[axis]
    whole = _expanded(b, table, scales, zeros or b.scalar(middle, F32), axis, block, length)
    return b.take(b.cast(whole, scales.dtype), indices, node.integer("gather_axis", 0))

"""Weights that ONNX Runtime's quantiser packs into a few bits, with a scale for each block.

A constant weight is expanded while the model compiles, so its product is an ordinary one.
"""

import numpy as np

from compiler.frontend.contrib import contrib
from compiler.frontend.idioms import plus, require_size, stack
from compiler.frontend.node import Node, invalid, unsupported
from compiler.ir import dims
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import F32, I64, U8, replaced

# fmt: off
_CODEBOOKS = (
    np.outer([1, -1], [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]).ravel(),
    np.array([
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ]),
)
"""What the 16 codes of bitsandbytes' types FP4 and NF4 stand for."""
# fmt: on


def _bits(node: Node) -> int:
    bits = node.integer("bits")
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


@contrib(
    """MatMulNBits(A: F; B: uint8; scales: F; zero_points?: T; g_idx?: int32; bias?: F) -> Y""",
    K=int,
    N=int,
    block_size=int,
    bits=4,
    accuracy_level=0,
    weight_prepacked=0,
)
def matmul_n_bits(b: Builder, node: Node) -> Value:
    if node.flag("weight_prepacked"):
        raise unsupported("weights that are prepacked for a CUDA kernel are not supported")
    x, packed, scales = node.inputs(3)
    bits, k, n, block = _bits(node), *map(node.positive, ("K", "N", "block_size"))
    blocks = -(-k // block)
    require_size(b, packed.size, n * blocks * block * bits // 8, "B does not fit K and N")
    require_size(b, scales.size, n * blocks, "needs a scale for each block")
    zeros = b.scalar(2 ** (bits - 1), F32)
    if given := node.optional(3):
        zeros = b.reshape(given, (n, given.size // n))
        zeros = _unpacked(b, zeros, bits) if given.dtype == U8 else zeros
    steps = _unpacked(b, b.reshape(packed, (n, packed.size // n)), bits)
    if groups := node.optional(4):
        groups = b.slice(groups, 0, 0, k)
        scales = b.take(b.reshape(scales, (n, blocks)), groups, 1)
        zeros = b.take(zeros, groups, 1) if zeros.rank else zeros
        steps, block = b.slice(steps, 1, 0, k), 1
    w = _expanded(b, steps, scales, zeros, 1, block, k)
    return plus(b, b.matmul(x, b.transpose(b.cast(w, x.dtype), (1, 0))), node.optional(5))


@contrib(
    "MatMulBnb4(A: F; B: uint8; absmax: F) -> Y",
    K=int,
    N=int,
    block_size=int,
    quant_type=int,
    transB=1,
    training_mode=0,
)
def matmul_bnb4(b: Builder, node: Node) -> Value:
    """The blocks run through the flattened weights [N, K]. The high half of a byte comes first."""
    x, packed, scales = node.inputs(3)
    k, n, block = map(node.positive, ("K", "N", "block_size"))
    if node.integer("quant_type") not in (0, 1):
        raise invalid(f"quant_type is {node.integer('quant_type')}, not 0 for FP4 or 1 for NF4")
    require_size(b, packed.size, -(-n * k // 2), "B does not fit K and N")
    require_size(b, scales.size, -(-n * k // block), "needs a scale for each block")
    halves = stack(b, [b.apply(Op.SHR, packed, 4), b.apply(Op.AND, packed, 15)], -1)
    codes = b.cast(b.slice(b.reshape(halves, [halves.size]), 0, 0, n * k), I64)
    steps = b.take(b.constant(_CODEBOOKS[node.integer("quant_type")], F32), codes)
    w = b.reshape(_expanded(b, steps, scales, b.scalar(0, F32), 0, block, n * k), (n, k))
    w = b.cast(w, x.dtype)
    return b.matmul(x, b.transpose(w, (1, 0)) if node.flag("transB") else w)


@contrib(
    "GatherBlockQuantized(data: T; indices: I; scales: F; zero_points?: T) -> output",
    gather_axis=0,
    quantize_axis=1,
    block_size=128,
    bits=4,
)
def gather_block_quantized(b: Builder, node: Node) -> Value:
    table, indices, scales = node.inputs(3)
    zeros, middle = node.optional(3), 0
    if table.dtype == U8:
        bits = _bits(node)
        table, middle = _unpacked(b, table, bits), 2 ** (bits - 1)
        zeros = _unpacked(b, zeros, bits) if zeros else None
    axis = normal_axis(node.integer("quantize_axis"), table.rank)
    block, length = node.integer("block_size"), table.shape[axis]
    whole = _expanded(b, table, scales, zeros or b.scalar(middle, F32), axis, block, length)
    return b.take(b.cast(whole, scales.dtype), indices, node.integer("gather_axis"))

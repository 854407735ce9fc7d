"""Products and look-ups with weights that ONNX Runtime's quantisers pack into a few bits."""

import numpy as np

from compiler.frontend.block_weights import BlockWeights, for_each_element, unpacked
from compiler.frontend.contrib import contrib
from compiler.frontend.idioms import of_rank, of_shape, plus, require_size
from compiler.frontend.node import Node, invalid, unsupported
from compiler.ir import dims
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.folding import array_of
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import F32, U8, is_float, replaced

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
    x, codes, scales = node.inputs(3)
    k, n, block, bits = map(node.positive, ("K", "N", "block_size", "bits"))
    require_size(b, dims.product(x.shape[-1:]), k, "the last axis of A must be K")
    sizes = {"bits": bits, "block": block, "k": k, "n": n}
    weights = BlockWeights.from_inputs(b, codes, scales, node.optional(3), **sizes)
    if groups := node.optional(4):
        b.require(k, Relation.AT_MOST, of_rank(groups, 1, "g_idx").size, "g_idx is shorter than K")
        x, w = _in_block_order(b, x, weights, b.slice(groups, 0, 0, k))
    else:
        w = weights.decoded(b, x.dtype)
    bias = node.optional(5)
    return plus(b, b.matmul(x, w), bias and of_shape(b, bias, (n,), "the bias"))


def _in_block_order(
    b: Builder, x: Value, weights: BlockWeights, groups: Value
) -> tuple[Value, Value]:
    """Both operands, where `groups` gives each row's block. If the blocks have their usual sizes,
    as in GPTQ's activation order, sorting K makes them ordinary blocks."""
    given = array_of(groups)
    if given is not None and array_of(weights.codes) is not None:
        order = np.argsort(given, stable=True)
        if np.array_equal(given[order], np.arange(weights.k) // weights.block):
            is_sorted = np.array_equal(order, np.arange(weights.k))
            x = x if is_sorted else b.take(x, b.constant(order), -1)
            return x, weights.reordered(b, order).decoded(b, x.dtype)
    return x, weights.expanded(b, x.dtype, groups)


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
    swapped = b.apply(Op.OR, b.apply(Op.SHR, packed, 4), b.apply(Op.SHL, packed, 4))
    # If a block can hold the end of one column and the start of the next, they count as one.
    columns = n if k % block == 0 and k % 2 == 0 else 1
    codes, scales = (b.reshape(each, (columns, each.size // columns)) for each in (swapped, scales))
    codebook = tuple(_CODEBOOKS[node.integer("quant_type")].astype(F32).tolist())
    w = BlockWeights(codes, scales, None, 4, block, n * k // columns, codebook).decoded(b, x.dtype)
    if columns != n:
        w = b.transpose(b.reshape(w, (n, k)), (1, 0))
    return b.matmul(x, w if node.flag("transB") else b.transpose(w, (1, 0)))


@contrib(
    "GatherBlockQuantized(data: T; indices: I; scales: F; zero_points?: T) -> output",
    gather_axis=0,
    quantize_axis=1,
    block_size=128,
    bits=4,
)
def gather_block_quantized(b: Builder, node: Node) -> Value:
    table, indices, scales = node.inputs(3)
    axis = normal_axis(node.integer("quantize_axis"), table.rank)
    rows = b.take(_table(b, node, table, scales, axis), indices, node.integer("gather_axis"))
    return b.cast(rows, scales.dtype)


def _table(b: Builder, node: Node, table: Value, scales: Value, axis: int) -> Value:
    zeros, middle = node.optional(3), 0
    if axis == 1 and table.rank == 2 and (rows := _packed_rows(b, node, table, scales, zeros)):
        return b.transpose(rows.decoded(b, F32), (1, 0))
    if table.dtype == U8:
        bits = node.integer("bits")
        table, middle = unpacked(b, table, bits), 2 ** (bits - 1)
        zeros = zeros and unpacked(b, zeros, bits)
    length = table.shape[axis]
    if is_float(table.dtype) and node.integer("block_size") == 0:
        return b.mul(b.cast(table, F32), b.broadcast(b.cast(scales, F32), table.shape))
    block = node.positive("block_size")
    shape = replaced(table.shape, axis, dims.ceil_div(length, block))

    def spread(x: Value) -> Value:
        return for_each_element(b, b.broadcast(b.cast(x, F32), shape), axis, block, length)

    if zeros:
        zeros = spread(b.slice(zeros, axis, 0, dims.minimum(shape[axis], zeros.shape[axis])))
    return b.mul(b.sub(b.cast(table, F32), zeros or middle), spread(scales))


def _packed_rows(
    b: Builder, node: Node, table: Value, scales: Value, zeros: Value | None
) -> BlockWeights | None:
    """A matrix of integers with blocks along its rows. An embedding that is tied to a MatMulNBits
    comes out as the same arrays, so the two share their memory."""
    if is_float(table.dtype) or not isinstance(width := table.shape[1], int):
        return None
    bits, block = node.positive("bits"), node.positive("block_size")
    if table.dtype != U8:
        return BlockWeights.from_integers(b, table, scales, zeros, block)
    k = width * 8 // bits
    if k % block:
        return None
    return BlockWeights.from_inputs(
        b, table, scales, zeros, bits=bits, block=block, k=k, n=table.shape[0]
    )

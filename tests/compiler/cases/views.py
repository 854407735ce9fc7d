"""Layouts and views."""

import numpy as np

from tests.compiler.cases.catalog import case
from tests.compiler.cases.graphs import (
    F16,
    F32,
    I64,
    tensor,
)
from tests.compiler.cases.oracles import conv2d, ints, normal, sigmoid, spaced


@case()
def transpose_reshape_unpacked_strides(g, rng):
    """A detection head whose Reshape merges axes that a Transpose has made non-adjacent in
    memory."""
    w = normal(rng, 12, 3, 1, 1, scale=0.5)
    head = g.Reshape(g.Conv(g.input("x", F32, [1, 3, 8, 8]), w), [1, 3, 4, 8, 8])
    g.output(
        g.Sigmoid(g.Reshape(g.Transpose(head, perm=[0, 3, 4, 1, 2]), [1, 192, 4])),
        "y",
        F32,
        [1, 192, 4],
    )

    def oracle(x):
        return [
            sigmoid(conv2d(x, w).reshape(1, 3, 4, 8, 8).transpose(0, 3, 4, 1, 2).reshape(1, 192, 4))
        ]

    return [(normal(rng, 1, 3, 8, 8),)], oracle


@case()
def topk_strided_input(g, rng):
    """TopK applied to a transposed view and to a stepped slice of the same tensor."""
    x = g.input("x", F32, [1, 3, 8, 8])
    values, indices = g.TopK(
        g.Reshape(g.Transpose(x, perm=[0, 2, 3, 1]), [1, 192]), [20], axis=1, out=2
    )
    lows, where = g.TopK(g.Slice(x, [1], [8], [3], [2]), [3], axis=2, largest=0, out=2)
    g.output(values, "values", F32, [1, 20])
    g.output(indices, "indices", I64, [1, 20])
    g.output(lows, "lows", F32, [1, 3, 3, 4])
    g.output(where, "low_indices", I64, [1, 3, 3, 4])

    def oracle(x):
        flat, odd = x.transpose(0, 2, 3, 1).reshape(1, -1), x[..., 1::2]
        top, low = np.argsort(-flat)[:, :20], np.argsort(odd, 2)[:, :, :3]
        return [np.take_along_axis(flat, top, 1), top, np.take_along_axis(odd, low, 2), low]

    return [(spaced(rng, 1, 3, 8, 8),)], oracle


@case()
def reshape_cast_matmul_constant_reshape(g, rng):
    """Reshape, Cast, MatMul with a 1 x 1 x K x N constant and Reshape back, beside the same without
    the Cast."""
    w = normal(rng, 1, 1, 16, 12, scale=0.25)
    weight = g.const(w)
    half = g.cast(g.Reshape(g.input("half", F16, [2, 24, 16]), [2, 4, 6, 16]), F32)
    single = g.Reshape(g.input("single", F32, [2, 24, 16]), [2, 3, 8, 16])
    for value, name in [(half, "from_half"), (single, "from_single")]:
        g.output(g.Reshape(g.MatMul(value, weight), [2, 24, 12]), name, F32, [2, 24, 12])
    sets = [(normal(rng, 2, 24, 16).astype(F16), normal(rng, 2, 24, 16))]
    return sets, lambda half, single: [half.astype(F32) @ w[0, 0], single @ w[0, 0]]


@case(opset=13)
def split_opset13_uneven_sizes(g, rng):
    """An opset-13 Split whose uneven sizes are an operand and whose axis does not divide
    equally."""
    parts = g.Split(g.input("x", F32, ["n", 15, 2]), [8, 4, 2, 1], axis=1, out=4)
    for k, (part, size) in enumerate(zip(parts, [8, 4, 2, 1], strict=True)):
        g.output(part, f"part{k}", F32, ["n", size, 2])
    return [(normal(rng, n, 15, 2),) for n in [1, 3]], lambda x: np.split(x, [8, 12, 14], 1)


@case(opset=13)
def split_to_sequence_then_at(g, rng):
    """SplitToSequence with uneven sizes and with a dropped axis, read by positive and negative
    SequenceAt."""
    x = g.input("x", F32, ["n", 9, 3])
    pieces, columns = (
        g.SplitToSequence(x, [5, 3, 1], axis=1),
        g.SplitToSequence(x, axis=2, keepdims=0),
    )
    g.output(g.Mul(g.SequenceAt(pieces, 1), g.SequenceAt(pieces, -1)), "product", F32, ["n", 3, 3])
    g.output(g.Sub(g.SequenceAt(columns, 2), g.SequenceAt(columns, 0)), "width", F32, ["n", 9])
    return [(normal(rng, n, 9, 3),) for n in [1, 4]], lambda x: [
        x[:, 5:8] * x[:, 8:],
        x[..., 2] - x[..., 0],
    ]


@case(opset=13)
def empty_slice_into_concat(g, rng):
    """Zero-length Slices of a shape vector and of data, each feeding a Concat."""
    x = g.input("x", F32, [6, 5])
    target = g.Concat(g.Slice(g.Shape(x), [0], [0], [0]), [-1], axis=0)
    g.output(g.Reshape(g.Sigmoid(x), target), "flat", F32, [30])
    g.output(g.Concat(g.Exp(g.Slice(x, [2], [2], [1])), x, axis=1), "same", F32, [6, 5])
    return [(normal(rng, 6, 5),)], lambda x: [sigmoid(x).ravel(), x]


@case()
def concat_odd_lengths_then_pointwise(g, rng):
    """A Concat of pieces whose lengths do not fit a vector width although their total does."""
    pieces = [g.input(name, F32, [2, n]) for name, n in [("a", 8), ("b", 3), ("c", 5)]]
    bias = normal(rng, 16)
    g.output(g.Add(g.Concat(g.Relu(pieces[0]), *pieces[1:], axis=1), bias), "y", F32, [2, 16])
    sets = [tuple(normal(rng, 2, n) for n in [8, 3, 5])]
    return sets, lambda a, b, c: [np.hstack([np.maximum(a, 0), b, c]) + bias]


@case(opset=13)
def gather_of_two_constants(g, rng):
    """Gathers whose data and indices are both constants, with scalar and matrix indices."""
    table, picks = normal(rng, 6, 3), ints([4, 0], [-1, 2])
    rows = g.Gather(g.Constant(value=tensor(table)), g.Constant(value=tensor(picks)))
    scalar = g.Gather([7, 264, 11], 1)
    g.output(g.Mul(g.input("x", F32, [2, 2, 3]), rows), "y", F32, [2, 2, 3])
    g.output(scalar, "scalar", I64, [])
    return [(normal(rng, 2, 2, 3),)], lambda x: [x * table[picks], 264]

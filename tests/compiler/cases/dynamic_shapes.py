"""Dynamic dimensions, shape arithmetic, and shapes that depend on the values of inputs."""

import numpy as np

from tests.compiler.cases.catalog import case
from tests.compiler.cases.graphs import (
    F32,
    I32,
    I64,
    tensor,
)
from tests.compiler.cases.oracles import conv2d, ints, normal, sigmoid, windows


@case(opset=18)
def embedding_two_dynamic_dims(g, rng):
    """An embedding lookup whose batch and sequence dimensions are both dynamic."""
    table = normal(rng, 32, 16)
    g.output(g.Gather(table, g.input("ids", I64, ["batch", "seq"])), "y", F32, ["batch", "seq", 16])
    return [(rng.integers(0, 32, s),) for s in [(4, 16), (3, 1), (1, 512)]], lambda ids: [
        table[ids]
    ]


@case()
def reshape_several_dynamic_dims(g, rng):
    """Reshapes that keep, merge and split several dynamic dimensions, using Shape, 0 and -1."""
    x = g.input("x", F32, ["n", 6, "h", "w"])
    heads = g.Reshape(
        g.Relu(x), g.Concat(g.dim(x, 0), [2, 3], g.Mul(g.dim(x, 2), g.dim(x, 3)), axis=0)
    )
    g.output(g.ReduceSum(heads, [2], keepdims=0), "pooled", F32, ["n", 2, "hw"])
    g.output(g.Reshape(x, [0, -1, 3]), "triples", F32, ["n", "rows", 3])

    def oracle(x):
        return [np.maximum(x, 0).reshape(len(x), 2, 3, -1).sum(2), x.reshape(len(x), -1, 3)]

    return [(normal(rng, n, 6, h, w),) for n, h, w in [(2, 3, 5), (1, 1, 7), (3, 6, 4)]], oracle


@case()
def range_expand_fill_from_shape(g, rng):
    """Range, Expand and ConstantOfShape whose sizes come from the shape of a dynamic input."""
    x = g.input("x", F32, ["batch", "seq", 4])
    table = normal(rng, 40, 4)
    grid = g.Concat(g.dim(x, 0), g.dim(x, 1), axis=0)
    positions = g.Expand(g.Range(0, g.Gather(g.Shape(x), 1), 1), grid)
    fill = g.Unsqueeze(g.ConstantOfShape(grid, value=tensor([0.75])), [2])
    g.output(
        g.Concat(g.Add(x, g.Gather(table, positions)), fill, axis=2), "y", F32, ["batch", "seq", 5]
    )
    g.output(positions, "positions", I64, ["batch", "seq"])

    def oracle(x):
        b, s, _ = x.shape
        return [
            np.concatenate([x + table[:s], np.full((b, s, 1), 0.75)], 2),
            np.tile(np.arange(s), (b, 1)),
        ]

    return [(normal(rng, b, s, 4),) for b, s in [(2, 7), (1, 1), (3, 33)]], oracle


@case()
def slice_pad_tile_from_shape(g, rng):
    """Slice bounds, Pad amounts and Tile repeats computed from the shape of a dynamic input."""
    x = g.input("x", F32, ["rows", "cols"])
    rows, cols, token = g.dim(x, 0), g.dim(x, 1), normal(rng, 1, 3)
    g.output(g.Slice(x, g.Div(cols, [2]), cols, [1]), "second_half", F32, ["rows", "half"])
    extra = g.Mod(g.Sub([4], g.Mod(cols, [4])), [4])
    g.output(g.Pad(x, g.Concat([0, 0, 0], extra, axis=0), -1.5), "aligned", F32, ["rows", "padded"])
    tiled = g.Tile(token, g.Concat(rows, [2], axis=0))
    g.output(g.Concat(tiled, x, axis=1), "prefixed", F32, ["rows", "longer"])

    def oracle(x):
        r, c = x.shape
        aligned = np.pad(x, [(0, 0), (0, -c % 4)], constant_values=-1.5)
        return [x[:, c // 2 :], aligned, np.hstack([np.tile(token, (r, 2)), x])]

    return [(normal(rng, *s),) for s in [(3, 7), (1, 8), (5, 13)]], oracle


@case()
def resize_to_shape_of_other_input(g, rng):
    """A bilinear Resize to the dynamic height and width of a second input, which is then added."""
    coarse, fine = (
        g.input("coarse", F32, ["n", 2, "h", "w"]),
        g.input("fine", F32, ["n", 2, "H", "W"]),
    )
    sizes = g.Concat(g.Slice(g.Shape(coarse), [0], [2]), g.Slice(g.Shape(fine), [2], [4]), axis=0)
    g.output(
        g.Add(g.Resize(coarse, "", "", sizes, mode="linear"), fine), "y", F32, ["n", 2, "H", "W"]
    )
    shapes = [(1, 4, 4, 8, 8), (2, 3, 5, 7, 9), (1, 1, 2, 4, 11)]
    return [(normal(rng, n, 2, a, b), normal(rng, n, 2, c, d)) for n, a, b, c, d in shapes], None


@case()
def concat_dynamic_dims(g, rng):
    """Concat of inputs with anonymous dynamic dimensions both on and off the joined axis."""
    a, b = g.input("a", F32, [None, None, 3]), g.input("b", F32, [None, None, 3])
    g.output(g.Concat(a, g.Tanh(b), a, axis=1), "y", F32, [None, None, 3])
    sets = [
        (normal(rng, n, p, 3), normal(rng, n, q, 3))
        for n, p, q in [(2, 5, 3), (1, 1, 9), (4, 6, 1)]
    ]
    return sets, lambda a, b: [np.concatenate([a, np.tanh(b), a], 1)]


@case()
def conv_net_dynamic_image_size(g, rng):
    """A strided Conv, pooling and a classifier with dynamic batch, height and width."""
    w, bias, fc = normal(rng, 6, 3, 3, 3, scale=0.3), normal(rng, 6), normal(rng, 5, 6, scale=0.5)
    x = g.Relu(g.Conv(g.input("x", F32, ["n", 3, "h", "w"]), w, bias, strides=[2, 2], pads=[1] * 4))
    x = g.Flatten(g.GlobalAveragePool(g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2])))
    g.output(g.Gemm(x, fc, transB=1), "logits", F32, ["n", 5])

    def oracle(x):
        x = np.maximum(conv2d(x, w, (2, 2), (1, 1, 1, 1)) + bias[:, None, None], 0)
        return [windows(x, (2, 2), (2, 2)).max((4, 5)).mean((2, 3)) @ fc.T]

    return [(normal(rng, n, 3, h, v),) for n, h, v in [(1, 16, 16), (2, 11, 21), (3, 4, 5)]], oracle


@case(opset=14)
def lstm_dynamic_length(g, rng):
    """A bidirectional LSTM with dynamic sequence length and batch and a shape-driven initial
    state."""
    w, r, b = (normal(rng, *s, scale=0.4) for s in [(2, 20, 4), (2, 20, 5), (2, 40)])
    x = g.input("x", F32, ["seq", "batch", 4])
    zeros = g.ConstantOfShape(g.Concat([2], g.dim(x, 1), [5], axis=0))
    y, last = g.LSTM(x, w, r, b, "", zeros, zeros, hidden_size=5, direction="bidirectional", out=2)
    g.output(y, "y", F32, ["seq", 2, "batch", 5])
    g.output(last, "last", F32, [2, "batch", 5])

    def oracle(x):
        y = np.zeros((len(x), 2, x.shape[1], 5))
        for d, steps in enumerate([range(len(x)), reversed(range(len(x)))]):
            h = c = np.zeros((x.shape[1], 5))
            for t in steps:
                i, o, f, z = np.split(x[t] @ w[d].T + h @ r[d].T + b[d, :20] + b[d, 20:], 4, 1)
                c = sigmoid(f) * c + sigmoid(i) * np.tanh(z)
                h = y[t, d] = sigmoid(o) * np.tanh(c)
        return [y, np.stack([y[-1, 0], y[0, 1]])]

    return [(normal(rng, s, n, 4),) for s, n in [(6, 2), (1, 1), (23, 3)]], oracle


@case()
def reshape_expand_tile_from_input_values(g, rng):
    """Reshape, Expand and Tile whose shape operands are graph inputs."""
    x = g.input("x", F32, [12])
    shape, target = g.input("shape", I64, [3]), g.input("target", I64, [3])
    y = g.Tile(g.Expand(g.Reshape(g.Neg(x), shape), target), g.input("repeats", I64, [3]))
    g.output(y, "y", F32, ["a", "b", "c"])

    def oracle(x, shape, target, repeats):
        return [np.tile(-x.reshape(shape) * np.ones(target), repeats)]

    values = [
        ([3, 1, 4], [3, 2, 4], [1, 1, 2]),
        ([1, -1, 2], [4, 1, 1], [1, 2, 3]),
        ([2, 6, 1], [1, 6, 5], [2, 1, 1]),
    ]
    return [(normal(rng, 12), *(ints(*v) for v in row)) for row in values], oracle


@case()
def range_fill_from_input_values(g, rng):
    """Range and ConstantOfShape whose bounds and shape are graph inputs, including an empty
    range."""
    steps = g.Range(*(g.input(name, I64, []) for name in ["start", "limit", "delta"]))
    fill = g.ConstantOfShape(g.input("shape", I64, [2]), value=tensor([1.25]))
    g.output(g.Mul(g.Unsqueeze(fill, [2]), g.cast(steps, F32)), "y", F32, ["a", "b", "steps"])

    def oracle(start, limit, delta, shape):
        return [np.full((*shape, 1), 1.25) * np.arange(start, limit, delta)]

    values = [(2, 19, 3, (2, 3)), (10, -7, -4, (5, 1)), (4, 4, 1, (1, 2))]
    return [(I64(a), I64(b), I64(c), ints(*s)) for a, b, c, s in values], oracle


@case()
def resize_pad_from_input_values(g, rng):
    """Resize and Pad whose scales and amounts are graph inputs."""
    x = g.input("x", F32, [1, 2, 4, 6])
    x = g.Resize(x, "", g.input("scales", F32, [4]), mode="linear")
    g.output(g.Pad(x, g.input("pads", I64, [8]), 0.5), "y", F32, [1, 2, "h", "w"])
    values = [((2, 2), (1, 0, 2, 3)), ((1.5, 0.5), (0, 0, 0, 0)), ((1, 3), (0, 4, 1, 0))]
    return [
        (normal(rng, 1, 2, 4, 6), F32([1, 1, *s]), ints(0, 0, *p[:2], 0, 0, *p[2:]))
        for s, p in values
    ], None


@case(opset=12)
def slice_runtime_starts_ends(g, rng):
    """A Slice without axes whose int32 starts and ends are computed from graph inputs."""
    x, begin, size = (
        g.input("x", F32, [1, 19, 9]),
        g.input("begin", I32, [2]),
        g.input("size", I32, [2]),
    )
    g.output(g.Slice(g.Squeeze(x, axes=[0]), begin, g.Add(begin, size)), "y", F32, ["rows", "cols"])

    def oracle(x, b, s):
        return [x[0, b[0] : b[0] + s[0], b[1] : b[1] + s[1]]]

    values = [((0, 0), (7, 9)), ((-6, 2), (4, 1000)), ((5, 3), (0, 4))]
    return [(normal(rng, 1, 19, 9), I32(b), I32(s)) for b, s in values], oracle

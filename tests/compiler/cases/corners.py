"""Operator corners and tempting rewrites."""

import numpy as np

from tests.compiler.cases.catalog import case
from tests.compiler.cases.graphs import (
    F32,
    I64,
    INT64_MIN,
    tensor,
)
from tests.compiler.cases.oracles import conv2d, normal, windows


@case(opset=13)
def layernorm_decomposed_large_activations(g, rng):
    """A layer normalisation spelled out in basic operators, on activations whose squares exceed
    float16."""
    gain, bias = normal(rng, 32), normal(rng, 32)
    x = g.input("x", F32, ["batch", "seq", 32])
    centred = g.Sub(x, g.ReduceMean(x, axes=[-1]))
    deviation = g.Sqrt(g.Add(g.ReduceMean(g.Pow(centred, 2.0), axes=[-1]), 1e-5))
    g.output(g.Add(g.Mul(g.Div(centred, deviation), gain), bias), "y", F32, ["batch", "seq", 32])

    def oracle(x):
        x = x.astype(np.float64)
        return [
            (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + bias
        ]

    return [(normal(rng, b, s, 32, scale=400) + 150,) for b, s in [(2, 5), (1, 13)]], oracle


@case()
def zero_pad_before_maxpool(g, rng):
    """A zero Pad before a MaxPool on mostly negative data, where the padding must win at the
    border."""
    padded = g.Pad(g.input("x", F32, [1, 2, 7, 6]), [0, 0, 1, 1, 0, 0, 1, 1])
    g.output(g.MaxPool(padded, kernel_shape=[3, 3], strides=[2, 2]), "y", F32, [1, 2, 4, 3])
    return [(normal(rng, 1, 2, 7, 6) - 2,)], lambda x: [
        windows(x, (3, 3), (2, 2), (1, 1, 1, 1)).max((4, 5))
    ]


@case(opset=19)
def averagepool_ceil_mode_counting_pads(g, rng):
    """An AveragePool with ceil_mode and count_include_pad whose last window overhangs the
    padding."""
    x = g.input("x", F32, [1, 2, 6, 8])
    y = g.AveragePool(
        x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1
    )
    g.output(y, "y", F32, [1, 2, 4, 5])

    def oracle(x):
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
        return [np.nanmean(windows(padded, (3, 3), (2, 2), (0, 0, 1, 1), np.nan), (4, 5))]

    return [(normal(rng, 1, 2, 6, 8) + 2,)], oracle


@case()
def resize_nearest_half_pixel_floor(g, rng):
    """A nearest Resize with half_pixel and floor, whose first source coordinate is negative and
    must be clamped."""
    x = g.input("x", F32, ["n", 2, "h", "w"])
    y = g.Resize(
        x,
        "",
        [1.0, 1.0, 2.0, 1.5],
        coordinate_transformation_mode="half_pixel",
        nearest_mode="floor",
    )
    g.output(y, "y", F32, ["n", 2, "H", "W"])
    return [(normal(rng, n, 2, h, w),) for n, h, w in [(1, 5, 6), (2, 3, 10)]], None


@case()
def convtranspose_auto_pad(g, rng):
    """Strided ConvTranspose with SAME_UPPER and SAME_LOWER, which crop opposite sides of the full
    result."""
    x, w = g.input("x", F32, [1, 2, 4, 5]), normal(rng, 2, 3, 3, 3, scale=0.4)
    weight = g.const(w)
    for mode in ["SAME_UPPER", "SAME_LOWER"]:
        g.output(
            g.ConvTranspose(x, weight, strides=[2, 2], auto_pad=mode),
            mode.lower(),
            F32,
            [1, 3, 8, 10],
        )

    def oracle(x):
        full = np.zeros((1, 3, 9, 11))
        for i, j in np.ndindex(3, 3):
            full[:, :, i : i + 8 : 2, j : j + 10 : 2] += np.einsum(
                "nchw,cm->nmhw", x, w[:, :, i, j]
            )
        return [full[:, :, :-1, :-1], full[:, :, 1:, 1:]]

    return [(normal(rng, 1, 2, 4, 5),)], oracle


@case()
def slice_negative_steps(g, rng):
    """Slices with negative steps, an exclusive end, an INT64_MIN end and an out-of-range start."""
    x = g.input("x", F32, ["rows", "cols"])
    g.output(g.Slice(x, [-2], [1], [1], [-1]), "inner", F32, ["rows", "a"])
    g.output(g.Slice(x, [-1, 1000], [INT64_MIN, 0], [0, 1], [-2, -3]), "stepped", F32, ["b", "c"])
    return [(normal(rng, *s),) for s in [(5, 11), (4, 7), (1, 21)]], lambda x: [
        x[:, -2:1:-1],
        x[::-2, 1000:0:-3],
    ]


@case()
def outputs_are_inputs_and_constants(g, rng):
    """Graph outputs that are an input, an initializer and a Constant node, beside a computed
    one."""
    x, other, table = g.input("x", F32, ["n", 3]), g.input("other", F32, [2]), normal(rng, 3)
    g.output(g.Mul(x, g.const(table, "table")), "y", F32, ["n", 3])
    g.output(x, "x", F32, ["n", 3])
    g.output(other, "other", F32, [2])
    g.output("table", "table", F32, [3])
    g.output(g.Constant(value=tensor(42)), "answer", I64, [])
    return [(normal(rng, n, 3), normal(rng, 2)) for n in [2, 5]], lambda x, o: [
        x * table,
        x,
        o,
        table,
        42,
    ]


@case()
def odd_tensor_names(g, rng):
    """Names with comment markers, quotes, keywords and non-ASCII letters, some equal once
    punctuation is removed."""
    shape, w = ["batch size/2", 3], normal(rng, 3)
    a, b, c = (g.input(name, F32, shape) for name in ["in:0", "in_0", "*/ x"])
    value = g.Sub(a, b, out=["float"])
    value = g.Mul(value, g.const(w, '0.weight-"a"\\'), out=["größe/输出"])
    value = g.Add(value, c, out=["{x} %s\n#y"])
    g.output(g.Tanh(value), "out /* é", F32, shape)
    g.output(g.Neg(value), "return", F32, shape)

    def oracle(a, b, c):
        value = (a - b) * w + c
        return [np.tanh(value), -value]

    return [tuple(normal(rng, n, 3) for _ in range(3)) for n in [2, 5]], oracle


@case()
def matmul_and_sum_over_empty_axis(g, rng):
    """MatMul and ReduceSum over a dynamic axis that is empty in one data set, where they must give
    zeros."""
    a, b, bias = g.input("a", F32, ["m", "k"]), g.input("b", F32, ["k", 5]), normal(rng, 5)
    g.output(g.Add(g.MatMul(a, b), bias), "product", F32, ["m", 5])
    g.output(g.ReduceSum(a, [1], keepdims=0), "sums", F32, ["m"])
    sets = [(normal(rng, m, k), normal(rng, k, 5)) for m, k in [(3, 6), (3, 0), (0, 2)]]
    return sets, lambda a, b: [a @ b + bias, a.sum(1)]


@case()
def logsumexp_softplus_large_inputs(g, rng):
    """ReduceLogSumExp and Softplus on values whose exponentials overflow or underflow float32."""
    x = g.input("x", F32, [4, 7])
    g.output(g.ReduceLogSumExp(x, axes=[1], keepdims=0), "logsumexp", F32, [4])
    g.output(g.Softplus(x), "softplus", F32, [4, 7])
    sets = [(normal(rng, 4, 7, scale=2) + F32([[0], [95], [310], [-140]]),)]
    return sets, lambda x: [
        np.logaddexp.reduce(x.astype(np.float64), 1),
        np.logaddexp(0, x.astype(np.float64)),
    ]


@case()
def repeated_operand_around_reduction(g, rng):
    """One tensor used several times by the element-wise operators before and after a reduction."""
    x, y = g.input("x", F32, ["n", 24]), g.input("y", F32, ["n", 24])
    mean = g.ReduceMean(g.Add(g.Mul(x, x), g.Mul(y, x)), axes=[1])
    g.output(g.Add(g.Mul(g.Sub(x, mean), y), x), "z", F32, ["n", 24])
    sets = [(normal(rng, n, 24), normal(rng, n, 24)) for n in [3, 8]]
    return sets, lambda x, y: [(x - (x * x + y * x).mean(1, keepdims=True)) * y + x]


@case()
def resize_after_channels_last_transpose(g, rng):
    """A nearest Resize of a Conv result whose input was transposed from channels-last."""
    w = normal(rng, 4, 3, 1, 1)
    x = g.Conv(g.Transpose(g.input("x", F32, [1, 5, 6, 3]), perm=[0, 3, 1, 2]), w)
    y = g.Resize(
        x,
        "",
        [1.0, 1.0, 2.0, 2.0],
        coordinate_transformation_mode="asymmetric",
        nearest_mode="floor",
    )
    g.output(y, "y", F32, [1, 4, 10, 12])
    return [(normal(rng, 1, 5, 6, 3),)], lambda x: [
        conv2d(x.transpose(0, 3, 1, 2), w).repeat(2, 2).repeat(2, 3)
    ]

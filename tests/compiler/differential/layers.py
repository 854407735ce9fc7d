"""Layers in several spellings, for the suites that are evaluated in float64.

Activations have the shape [batch, length, width].
"""

import math

import numpy as np


def random_width(g):
    return g.choice(5, 8, 16, 16, 24, 32, 32, 64)


def random_shape(g):
    return g.choice(1, 1, 2, 3), g.choice(1, 2, 5, 8, 17, 33), random_width(g)


def rms(x):
    """Of the finite elements that are not absurdly large."""
    values = x.value[np.abs(x.value) < 1e30]
    return math.sqrt(np.square(values, dtype=np.float64).mean()) if values.any() else 1


def linear(g, x, width=None, size=1):
    """A contraction over the last axis, whose results have an RMS of about `size`."""
    shape = (x.shape[-1], width or random_width(g))
    y = contract(g, x, g.numbers.standard_normal(shape) * size / rms(x) / math.sqrt(shape[0]))
    return g.Add(y, g.numbers.standard_normal(shape[1]) * size / 4) if g.chance(0.5) else y


def contract(g, x, weights):
    depth, width = weights.shape
    match g.choice("MatMul", "MatMul", "MatMul", "Gemm", "Conv", "Einsum"):
        case "Gemm":
            y = g.Gemm(g.Reshape(x, [-1, depth]), weights.T, transB=1)
            return g.Reshape(y, [-1, x.shape[1], width])
        case "Conv":
            y = g.Conv(g.Transpose(x, perm=[0, 2, 1]), weights.T[..., None])
            return g.Transpose(y, perm=[0, 2, 1])
        case "Einsum":
            return g.Einsum(x, weights, equation="bsk,kn->bsn")
    return g.MatMul(x, weights)


def rearranged(g, x):
    """`x` through up to two nodes that only move its elements. Rewrites look through such nodes."""
    for _ in range(g.choice(0, 0, 1, 1, 2)):
        match g.choice("Transpose", "Reshape", "Slice", "Concat", "Pad"):
            case "Transpose":
                x = g.Transpose(x, perm=[1, 0, 2])
            case "Reshape":
                x = g.Reshape(x, [1, -1, x.shape[-1]])
            case "Slice":
                x = g.Slice(x, [x.shape[-1] // 4], [x.shape[-1]], [2])
            case "Concat":
                x = g.Concat(x, x, axis=g.choice(0, 2))
            case "Pad":
                x = g.Pad(x, [0, 0, 0, 0, 0, 3])
    return x


def scaled(g, x, factor):
    match g.choice("Mul", "Div", "Div", "twice", "by channel"):
        case "Mul":
            return g.Mul(x, factor)
        case "Div":
            return g.Div(x, 1 / factor)
        case "twice":
            return g.Mul(rearranged(g, g.Div(x, factor**-0.5)), factor**0.5)
    return g.Mul(x, g.numbers.uniform(0.5, 1, x.shape[-1]) * factor)


def normalized(g, x):
    """A layer norm or an RMS norm, as one operator or spelled out."""
    gain = g.numbers.uniform(0.5, 1.5, x.shape[-1])
    if g.chance(0.2):
        return g.LayerNormalization(x, gain, gain / 4)
    if g.chance(0.6):
        x = g.Sub(x, g.ReduceMean(x, [-1]))
    match g.choice("Pow", "Pow", "Mul", "Sum", "SumSquare"):
        case "Pow":
            variance = g.ReduceMean(g.Pow(x, 2.0), [-1])
        case "Mul":
            variance = g.ReduceMean(g.Mul(x, x), [-1])
        case "Sum":
            variance = g.Div(g.ReduceSum(g.Mul(x, x), [-1]), float(x.shape[-1]))
        case _:
            variance = g.Mul(g.ReduceSumSquare(x, [-1]), 1 / x.shape[-1])
    deviation = g.Sqrt(g.Add(variance, 1e-4))
    x = g.Div(x, deviation) if g.chance(0.7) else g.Mul(x, g.Reciprocal(deviation))
    return g.Mul(x, gain) if g.chance(0.7) else x


def softmax(g, scores):
    if g.chance(0.8):
        return g.Softmax(scores, axis=-1)
    powers = g.Exp(g.Sub(scores, g.ReduceMax(scores, [-1])))
    return g.Div(powers, g.ReduceSum(powers, [-1]))


def attention(g, q, k, v, masked=lambda scores: scores):
    """Returns the result and the scores. `masked` gets scores of shape [..., queries, keys]."""
    heads = g.choice(None, 1, 2) if q.shape[-1] % 2 == 0 else None
    if heads:
        split = (g.Reshape(x, [0, 0, heads, x.shape[-1] // heads]) for x in (q, k, v))
        q, k, v = (g.Transpose(x, perm=[0, 2, 1, 3]) for x in split)
    scale, scale_first = q.shape[-1] ** -0.5, g.chance(0.3)
    k = g.Transpose(k, perm=[0, 1, 3, 2] if heads else [0, 2, 1])
    scores = g.MatMul(g.Mul(q, scale) if scale_first else q, k)
    if not scale_first:
        scores = g.Mul(scores, scale) if g.chance(0.5) else g.Div(scores, 1 / scale)
    y = g.MatMul(softmax(g, masked(scores)), v)
    if heads:
        y = g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, heads * v.shape[-1]])
    return y, scores


def ordinary_layer(g, x):
    """One whose values stay near 1."""
    match g.choice("feed-forward", "activation", "norm", "attention"):
        case "feed-forward":
            return g.Add(x, linear(g, g.Relu(linear(g, x)), x.shape[-1]))
        case "activation":
            return getattr(g, g.choice("Relu", "Tanh", "Softsign"))(linear(g, x))
        case "norm":
            return normalized(g, linear(g, x))
    width = random_width(g)
    return attention(g, *(linear(g, x, width) for _ in "qkv"))[0]

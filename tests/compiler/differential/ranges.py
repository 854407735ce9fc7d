"""Models whose values leave fp16's range, in ways that the compiler promises to get right.

An ordinary activation that outgrows fp16 is a documented limit, so no model here has one. Every
large value is a raw input, is guarded by the model's author, or is of a kind that stays fp32.
"""

import numpy as np

from tests.compiler.differential.draft import require
from tests.compiler.differential.float64 import F16, F32
from tests.compiler.differential.layers import (
    attention,
    contract,
    linear,
    normalized,
    ordinary_layer,
    random_shape,
    random_width,
    rearranged,
    scaled,
)

_FITS_FP16 = 6e4


def wide_range_model(g, precision):
    """An fp32 model."""
    guards = (_guarded, _guarded, _guarded, _barely_guarded)
    x = g.choice(_plain, *guards, _tiny, _integers, _features, _audio)(g)
    for _ in range(g.choice(0, 1, 1, 2)):
        x = g.choice(ordinary_layer, _large_scores, _guarded_product, _outliers)(g, x)
    return g.finish(linear(g, x) if g.chance(0.8) else x, precision)


def fp16_model(g, precision):
    """A model that was exported or converted at fp16. Its error is fp16's at either precision."""
    outer_type = g.choice(F16, F32)
    x = linear(g, g.cast(g.input(g.numbers.standard_normal(random_shape(g)), outer_type), F16))
    for _ in range(g.choice(1, 1, 2, 3)):
        layers = (ordinary_layer, _outliers, _guarded_product, _upcast, _upcast, _upcast_scores)
        x = g.choice(*layers)(g, x)
    return g.finish(g.cast(linear(g, x) if g.chance(0.8) else x, outer_type), "fp16")


# First layers. Each makes its own input, and returns values near 1.


def _plain(g):
    return linear(g, g.input(g.numbers.standard_normal(random_shape(g)), F32))


def _guarded(g):
    """A large input, which the model brings into range before it multiplies."""
    size, shape = g.magnitude(1e5, 1e9), random_shape(g)
    x = rearranged(g, g.input(g.numbers.uniform(g.choice(-1, 0), 1, shape) * size, F32))
    ones = np.ones(x.shape[-1])
    match g.choice("scale", "scale", "scale", "standardise", "norm", "log", "clip"):
        case "scale":
            x = scaled(g, x, g.choice(1, 300, 3e4, 3e4) / size)
        case "standardise":
            x = g.Div(g.Sub(x, ones * size / 2), ones * size / g.choice(1, 1e4))
        case "norm":
            x = normalized(g, x)
        case "log":
            x = g.Log(g.Add(g.Abs(x), 1.0))
        case "clip":
            x = g.Clip(x, -3e4, 3e4)
    return linear(g, rearranged(g, x))


def _barely_guarded(g):
    """A small factor, which a rewrite might move, is all that brings the input into range."""
    divisor = g.choice(8, 16, 32, 50, 64)
    x = g.input(g.numbers.uniform(-1, 1, random_shape(g)) * 2.5e4 * divisor, F32)
    x = g.Transpose(x, perm=[1, 0, 2]) if g.chance(0.5) else g.Reshape(x, [1, -1, x.shape[-1]])
    x = g.Div(x, float(divisor)) if g.chance(0.5) else g.Mul(x, 1 / divisor)
    # Weights of an ordinary size give no other sign that the input is large.
    return g.Div(_fitting(linear(g, x, size=1000)), 1000.0)


def _tiny(g):
    """An input that fp16 would flush to zero, and that the model scales up."""
    size = g.magnitude(1e-12, 1e-6)
    x = rearranged(g, g.input(g.numbers.standard_normal(random_shape(g)) * size, F32))
    return linear(g, rearranged(g, scaled(g, x, g.choice(1, 0.01) / size)))


def _integers(g):
    """Raw integers, such as a 16-bit image with some saturated pixels."""
    dtype, most = g.choice((np.uint16, 65535), (np.int32, 10**6), (np.int64, 10**5))
    counts = np.minimum(g.numbers.integers(0, most * 1.1, random_shape(g)), most)
    x = rearranged(g, g.cast(g.input(counts, dtype), F32))
    return linear(g, x, size=g.choice(1, 100))


def _features(g):
    """Unscaled columns of very different sizes, with coefficients to match."""
    rows, columns, width = g.choice(1, 7, 40), g.choice(5, 6, 13, 32), random_width(g)
    sizes = np.array([g.magnitude(0.1, 1e6) for _ in range(columns)])
    x = g.input(g.numbers.uniform(0, 1, (rows, columns)) * sizes, F32)
    if g.chance(0.3):
        x = g.Scaler(x, domain="ai.onnx.ml", offset=sizes / 2, scale=1 / sizes)
        sizes = np.ones(columns)
    coefficients = g.numbers.standard_normal((width, columns)) / sizes
    terms = {"coefficients": coefficients.ravel(), "intercepts": np.ones(width), "targets": width}
    return g.Unsqueeze(g.LinearRegressor(x, domain="ai.onnx.ml", **terms), [0])


def _audio(g):
    """A filter bank, the energy in each band, and its logarithm."""
    samples = g.numbers.uniform(-1, 1, random_shape(g)) * g.choice(32767, 32767, 3000)
    if g.chance(0.6):
        x = g.cast(g.input(samples, np.int16), F32)
    else:
        x = g.Mul(g.input(samples / 32768, F32), 32768.0)
    bins = g.choice(16, 33)
    real, imaginary = (contract(g, x, g.numbers.uniform(-1, 1, (x.shape[2], bins))) for _ in "ri")
    energy = g.Add(g.Mul(real, real), g.Pow(imaginary, 2.0))
    energy = g.Sqrt(energy) if g.chance(0.4) else energy
    if g.chance(0.8):
        energy = contract(g, energy, g.numbers.uniform(0, 1, (bins, random_width(g))))
    floored = g.Add(energy, 1e-6) if g.chance(0.5) else g.Max(energy, 1e-10)
    return linear(g, g.Log(floored))


# Later layers.


def _fitting(x):
    require(x.peak < _FITS_FP16)
    return x


def _large_scores(g, x, score_type=F32):
    """Attention whose queries and keys fit in fp16, and whose scores do not."""
    width = g.choice(16, 24, 32, 64)
    x = normalized(g, x)
    q = _fitting(linear(g, x, width, size=g.magnitude(100, 2000)))
    k = _fitting(linear(g, x, width, size=g.magnitude(100, 2000))) if g.chance(0.3) else q
    y, scores = attention(g, *(g.cast(each, score_type) for each in (q, k, linear(g, x, width))))
    # With scores this large the best key takes all the weight, so it must win clearly.
    ranked = np.sort(scores.value)
    margins = np.diff(ranked[..., -2:]) / np.abs(ranked).max(-1, keepdims=True)
    require((margins > 0.02).all())
    return y


def _upcast_scores(g, x):
    return g.cast(_large_scores(g, x), F16)


def _guarded_product(g, x):
    """A product of two activations that fits in fp16 only because they are scaled down first."""
    size, width = g.magnitude(200, 5000), random_width(g)
    a, b = (_fitting(linear(g, x, width, size)) for _ in "ab")
    a, b = g.Div(a, size), g.Mul(b, 1 / size)
    if g.chance(0.3):
        return linear(g, g.Mul(a, b))
    gram = g.MatMul(g.Transpose(a, perm=[0, 2, 1]), b)
    return linear(g, g.Div(gram, float(x.shape[1])))


def _outliers(g, x):
    """A norm of values that fit in fp16, but whose squares and sums do not."""
    y = linear(g, x, size=g.choice(1, 300, 5000))
    outliers = g.numbers.uniform(-1, 1, y.shape[-1]) * g.magnitude(500, 3e4)
    y = g.Add(y, outliers * (g.numbers.random(y.shape[-1]) < g.choice(0.1, 1)))
    return normalized(g, _fitting(y))


def _upcast(g, x):
    """A part that the author casts to fp32, because its values do not fit in fp16."""
    width = random_width(g)
    gate, up = (_fitting(linear(g, x, width, g.magnitude(300, 5000))) for _ in "gu")
    y = g.Mul(g.Relu(g.cast(gate, F32)), g.cast(up, F32))
    for _ in range(g.choice(0, 1, 1, 2)):
        y = rearranged(g, y)
        weights = g.numbers.standard_normal((y.shape[-1], random_width(g))) / 4
        if g.chance(0.5):
            y = g.MatMul(y, g.cast(g.constant(weights, F16), F32))
        else:
            y = contract(g, y, weights)
        y = g.Relu(y) if g.chance(0.3) else y
    y = normalized(g, y) if g.chance(0.6) else scaled(g, y, 4 / max(y.peak, 1))
    return g.cast(y, F16)

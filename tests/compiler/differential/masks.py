"""Models whose inputs hold NaN, infinity or huge numbers in places that the model hides.

Multiplying by zero does not hide such a value. So these models fail if a rewrite turns a selection
into arithmetic, or if a kernel reads padding from its neighbours and relies on zero weights.
"""

import numpy as np

from tests.compiler.differential.float64 import F16, F32
from tests.compiler.differential.layers import (
    attention,
    linear,
    normalized,
    ordinary_layer,
    random_shape,
    rearranged,
    scaled,
)


def masked_model(g, precision):
    dtype = g.choice(F32, F32, F32, F16)
    hiders = (_key_cache, _key_cache, _key_cache, _padded_rows, _unused_part, _cleaned, _undefined)
    x = g.choice(*hiders)(g, dtype)
    if g.chance(0.4):
        x = ordinary_layer(g, x)
    return g.finish(linear(g, x) if g.chance(0.7) else x, "fp16" if dtype == F16 else precision)


def _input(g, shape, dtype, valid=True, garbage=None):
    """Noise where `valid` is true, and garbage elsewhere."""
    garbage = garbage or g.choice([np.nan], [np.inf], [-np.inf], [3e38], [np.nan, np.inf, -3e38])
    noise = g.numbers.standard_normal(shape)
    return g.input(np.where(valid, noise, g.numbers.choice(garbage, shape)), dtype)


def _valid_rows(g, batch, length):
    """A [batch, length] mask. In each row, a prefix, a suffix or a random subset is true."""
    valid = np.arange(length) <= g.numbers.integers(0, length, (batch, 1))
    return g.choice(valid, valid, valid[:, ::-1], g.numbers.permuted(valid, axis=1))


def _where(g, valid, x, fill):
    """`x` where the array `valid` is true. The mask is an input or a constant, of either sense."""
    inverted = g.chance(0.4)
    mask = ~valid if inverted else valid
    match g.choice("input", "input", "integers", "constant"):
        case "input":
            mask = g.input(mask, bool)
        case "integers":
            mask = g.Greater(g.input(mask, np.int64), 0)
    return g.Where(mask, fill, x) if inverted else g.Where(mask, x, fill)


def _key_cache(g, dtype):
    """Attention over a cache whose unused slots were never written."""
    batch, queries, _ = random_shape(g)
    width, keys = g.choice(16, 32, 64), g.choice(3, 8, 20, 64, 70, 130)
    valid = _valid_rows(g, batch, keys)
    q = _input(g, (batch, queries, width), dtype)
    k = _input(g, (batch, keys, width), dtype, valid[..., None])
    if g.chance(0.6):
        v = _input(g, k.shape, dtype)
    else:
        v = _where(g, valid[..., None], _input(g, k.shape, dtype, valid[..., None]), 0.0)

    def masked(scores):
        visible = valid.reshape(batch, *[1] * (len(scores.shape) - 2), keys)
        if g.chance(0.3):
            visible = np.broadcast_to(visible, scores.shape)
        if g.chance(0.2):
            scores = g.Add(scores, g.numbers.standard_normal((queries, keys)))
        return _where(g, visible, scores, g.choice(-np.inf, -1e4, float(np.finfo(dtype).min)))

    return attention(g, q, k, v, masked)[0]


def _padded_rows(g, dtype):
    """A batch whose padding is garbage. It is hidden before or after some layers of its own."""
    shape = random_shape(g)
    valid = _valid_rows(g, *shape[:2])[..., None]
    x = _input(g, shape, dtype, valid)
    for _ in range(g.choice(0, 1, 2)):
        x = g.choice(linear, linear, normalized, lambda g, x: g.Mul(x, 0.5))(g, x)
    match g.choice("rows", "sum", "max", "conv", "gram"):
        case "sum":
            return g.ReduceSum(_where(g, valid, x, 0.0), [1])
        case "max":
            return g.ReduceMax(_where(g, valid, x, -np.inf), [1])
        case "conv":
            x = g.Transpose(_where(g, valid, x, 0.0), perm=[0, 2, 1])
            weights = g.numbers.standard_normal((8, x.shape[1], 3)) / 8
            y = g.Conv(x, weights, pads=[1, 1], strides=[g.choice(1, 2)])
            return g.Transpose(y, perm=[0, 2, 1])
        case "gram":
            x = _where(g, valid, x, 0.0)
            return g.MatMul(g.Transpose(x, perm=[0, 2, 1]), g.Div(x, float(shape[1])))
    return linear(g, rearranged(g, scaled(g, _where(g, valid, x, g.choice(0.0, 1.0)), 0.5)))


def _unused_part(g, dtype):
    """Garbage that a slice, a gather or a convolution's stride passes over."""
    shape, axis = list(random_shape(g)), g.choice(0, 1, 2, 2)
    step, start = g.choice(1, 1, 2, 3), g.choice(0, 0, 1, 8)
    kept = start + step * np.arange(shape[axis])
    shape[axis] = int(kept[-1]) + g.choice(1, 2, 4, 9)
    valid = np.isin(np.arange(shape[axis]), kept).reshape([-1] + [1] * (2 - axis))
    x = _input(g, shape, dtype, valid)
    if axis != 2 and g.chance(0.5):
        x = linear(g, x)
    if g.chance(0.3):
        return linear(g, g.Gather(x, kept, axis=axis))
    if axis == 1 and g.chance(0.6):
        x = g.Transpose(g.Slice(x, [start], [kept[-1] + step], [1]), perm=[0, 2, 1])
        y = g.Conv(x, g.numbers.standard_normal((16, x.shape[1], 1)) / 4, strides=[step])
        return g.Transpose(y, perm=[0, 2, 1])
    return linear(g, g.Slice(x, [start], [kept[-1] + 1], [axis], [step]))


def _cleaned(g, dtype):
    """Missing or infinite values, which the model finds and replaces."""
    shape, kind = random_shape(g), g.choice("IsNaN", "Equal", "IsInf", "Clip", "Tanh")
    garbage = [np.nan] if kind in ("IsNaN", "Equal") else [np.inf, -np.inf]
    x = rearranged(g, _input(g, shape, dtype, g.numbers.random(shape) < 0.8, garbage))
    match kind:
        case "Equal":
            x = g.Where(g.LessOrEqual(g.Abs(x), np.inf), x, 0.0)
        case "Clip":
            x = g.Clip(x, -3.0, 3.0) if g.chance(0.5) else g.Min(g.Max(x, -3.0), 3.0)
        case "Tanh":
            x = g.Tanh(x)
        case _:
            x = g.Where(getattr(g, kind)(x), 0.0, x)
    return linear(g, rearranged(g, x))


def _undefined(g, dtype):
    """A function that is computed everywhere, and used only where it is defined."""
    x = g.input(g.numbers.integers(-4, 9, random_shape(g)) / 2, dtype)
    y = getattr(g, g.choice("Log", "Sqrt", "Reciprocal"))(x)
    y = g.Mul(y, x) if g.chance(0.4) else y
    return linear(g, rearranged(g, g.Where(g.Greater(x, 0.0), y, 0.0)))

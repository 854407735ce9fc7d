"""Integer, boolean and quantised arithmetic."""

import numpy as np

from tests.compiler.cases.catalog import case
from tests.compiler.cases.graphs import (
    BOOL,
    F32,
    I8,
    I32,
    I64,
    U8,
)
from tests.compiler.cases.oracles import conv2d


def requantise(real, zero_point):
    return np.clip(np.rint(real) + zero_point, 0, 255)


def bytes_without_ties(rng, shape, real):
    """Random uint8 data for which no value of real(data) is close to a rounding tie."""
    while True:
        data = rng.integers(0, 256, shape).astype(U8)
        if np.abs(real(data) % 1 - 0.5).min() > 1e-3:
            return data


@case(opset=13)
def qlinear_matmul(g, rng):
    """A batched uint8 QLinearMatMul with non-zero zero points and some saturating results."""
    b, (sa, sb, sy) = rng.integers(0, 256, (16, 6)).astype(U8), F32([0.021, 0.013, 0.083])
    a = g.input("a", U8, ["batch", 4, 16])
    g.output(g.QLinearMatMul(a, sa, U8(121), b, sb, U8(133), sy, U8(117)), "y", U8, ["batch", 4, 6])

    def real(a):
        return (a - 121.0) @ (b - 133.0) * sa * sb / sy

    return [(bytes_without_ties(rng, (n, 4, 16), real),) for n in [1, 3]], lambda a: [
        requantise(real(a), 117)
    ]


@case(opset=13)
def qlinear_conv_per_channel(g, rng):
    """A padded QLinearConv with per-channel int8 weights, an int32 bias and a non-zero input zero
    point."""
    w, bias = (
        rng.integers(-63, 64, (4, 3, 3, 3)).astype(I8),
        rng.integers(-3000, 3000, 4).astype(I32),
    )
    sx, sw, sy = F32(0.019), F32([0.011, 0.023, 0.007, 0.017]), F32(0.071)
    x = g.input("x", U8, [1, 3, 6, 5])
    y = g.QLinearConv(x, sx, U8(109), w, sw, np.zeros(4, I8), sy, U8(131), bias, pads=[1] * 4)
    g.output(y, "y", U8, [1, 4, 6, 5])

    def real(x):
        return (
            (conv2d(x - 109.0, w, pads=(1, 1, 1, 1)) + bias[:, None, None])
            * sx
            * sw[:, None, None]
            / sy
        )

    return [(bytes_without_ties(rng, (1, 3, 6, 5), real),)], lambda x: [requantise(real(x), 131)]


def both_mods(g, dtype):
    a, b = g.input("a", dtype, ["n"]), g.input("b", dtype, ["n"])
    g.output(g.Mod(a, b), "floored", dtype, ["n"])
    g.output(g.Mod(a, b, fmod=1), "truncated", dtype, ["n"])
    return lambda a, b: [np.mod(a, b), np.fmod(a, b)]


def signed(rng, low, high, n):
    return rng.integers(low, high, n) * rng.choice([-1, 1], n)


@case(opset=13)
def mod_int32_mixed_signs(g, rng):
    """Both kinds of integer Mod on operands of every sign combination, including exact
    multiples."""
    sets = [(I32([-9, 9, -9, 9, -12, 12, 0]), I32([4, -4, -4, 4, 3, -3, -5]))]
    sets.append((I32(signed(rng, 0, 1000, 40)), I32(signed(rng, 2, 30, 40))))
    return sets, both_mods(g, I32)


@case(opset=13)
def mod_float_mixed_signs(g, rng):
    """Floating-point Mod with fmod=1, whose result takes the sign of the dividend, and a broadcast
    divisor."""
    divisor = F32([1.5, -2.25, 0.75, -3.5])
    g.output(g.Mod(g.input("a", F32, ["n", 4]), divisor, fmod=1), "y", F32, ["n", 4])
    sets = [
        (F32((rng.integers(-6, 6, (n, 4)) + rng.uniform(0.1, 0.9, (n, 4))) * divisor),)
        for n in [3, 10]
    ]
    return sets, lambda a: [np.fmod(a, divisor)]


@case(opset=13)
def mod_int64_beyond_float32(g, rng):
    """Both kinds of int64 Mod on values above 2^24 and above 2^31, which float32 and int32 cannot
    hold."""
    sets = [
        (signed(rng, 2**e, 2 ** (e + 4), n) | 1, signed(rng, 3, 1000, n))
        for e, n in [(24, 16), (40, 23)]
    ]
    return sets, both_mods(g, I64)


@case(opset=13)
def mod_int64_beyond_float64(g, rng):
    """Both kinds of int64 Mod on values above 2^53, which float64 cannot hold."""
    sets = [
        (signed(rng, 2**53, 2**62, n) | 1, signed(rng, 3, top, n))
        for n, top in [(16, 1000), (9, 2**55)]
    ]
    return sets, both_mods(g, I64)


def floor_divide(g, a, b):
    """Floor division as exporters spell it: truncate, then correct where the signs differ."""
    differ = g.Xor(g.cast(g.Less(a, 0), BOOL), g.cast(g.Less(b, 0), BOOL))
    quotient = g.Div(a, b)
    return g.Where(g.And(differ, g.Not(g.Equal(g.Mod(a, b), 0))), g.Sub(quotient, 1), quotient)


@case(opset=13)
def xor_on_cast_bools(g, rng):
    """Xor of booleans made by Cast, both in an integer floor division and on numbers other than 0
    and 1."""
    a, b = g.input("a", I64, ["n"]), g.input("b", I64, [])
    g.output(floor_divide(g, a, b), "quotient", I64, ["n"])
    g.output(g.Xor(g.cast(a, BOOL), g.cast(b, BOOL)), "differ", BOOL, ["n"])
    values = [(9, 7), (30, -4), (5, 256)]
    sets = [(np.append(signed(rng, 1, 900, n), [0, 256, -2 * b]), I64(b)) for n, b in values]
    return sets, lambda a, b: [a // b, (a != 0) ^ (b != 0)]


@case()
def div_int32_large_and_negative(g, rng):
    """An int32 Div that must be exact above 2^24 and truncate towards zero, by a tensor and by a
    constant."""
    a, b = g.input("a", I32, ["n"]), g.input("b", I32, ["n"])
    g.output(g.Div(a, b), "by_tensor", I32, ["n"])
    g.output(g.Div(a, I32(8)), "by_constant", I32, ["n"])
    sets = [
        (I32(signed(rng, *r, n)), I32(signed(rng, 2, 14, n)))
        for r, n in [((2**28, 2**31), 19), ((0, 50), 12)]
    ]
    return sets, lambda a, b: [np.sign(a) * np.sign(d) * (np.abs(a) // np.abs(d)) for d in (b, 8)]

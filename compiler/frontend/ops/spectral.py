"""Fourier transforms, windows and the mel scale.

Transforms are matrix products in fp64: a spectrum's small bins are differences of sums as large
as its largest one, and models take their logarithm.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from compiler.frontend.idioms import of_rank, stack, unstack
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import on_axis, read_one, scalar
from compiler.frontend.registry import operator
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.dims import MAX_SIZE, Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import F32, F64, replaced

_LONGEST_DIRECT = 512
"""A longer transform is split into two factors, where its length is known and has them."""


@dataclass(frozen=True)
class _Complex:
    real: Value
    imaginary: Value | None

    def parts(self, b: Builder) -> list[Value]:
        zeros = b.full(self.real.shape, 0, F64)
        return [self.real, zeros if self.imaginary is None else self.imaginary]

    def map(self, function: Callable[[Value], Value]) -> "_Complex":
        imaginary = None if self.imaginary is None else function(self.imaginary)
        return _Complex(function(self.real), imaginary)


def _complex(b: Builder, x: Value) -> _Complex:
    """From a last axis of real parts, or of real and imaginary parts."""
    b.require(1, Relation.AT_MOST, x.shape[-1], "the last axis must be 1 or 2")
    b.require(x.shape[-1], Relation.AT_MOST, 2, "the last axis must be 1 or 2")
    x = b.cast(x, F64)
    if x.shape[-1] == 1:
        return _Complex(b.squeeze(x, -1), None)
    return _Complex(*unstack(b, _with_length(b, x, 2), -1))


def _with_length(b: Builder, x: Value, length: Dim) -> Value:
    """The last axis cut, or filled up with zeros."""
    none = (0,) * x.rank
    return b.pad(x, none, replaced(none, x.rank - 1, length - x.shape[-1]))


def _roots(b: Builder, rows: Dim, columns: Dim, period: Dim, sign: int) -> tuple[Value, Value]:
    """The cosine and the sine of `sign * tau * row * column / period`."""
    turns = b.apply(Op.REM, b.mul(b.iota(rows, 0, 2), b.iota(columns, 1, 2)), period)
    angles = b.div(b.mul(b.cast(b.iota(period), F64), sign * math.tau), period)
    return b.take(b.apply(Op.COS, angles), turns), b.take(b.apply(Op.SIN, angles), turns)


def _times(
    b: Builder, multiply: Callable[[Value, Value], Value], x: _Complex, cos: Value, sin: Value
) -> _Complex:
    real, imaginary = multiply(x.real, cos), multiply(x.real, sin)
    if x.imaginary is not None:
        real = b.sub(real, multiply(x.imaginary, sin))
        imaginary = b.add(imaginary, multiply(x.imaginary, cos))
    return _Complex(real, imaginary)


def _transform(b: Builder, x: _Complex, bins: Dim, sign: int) -> _Complex:
    """The first `bins` of the unscaled transform along the last axis."""
    *batch, length = x.real.shape
    rows = _factor(length)
    if rows == 1:
        return _times(b, b.matmul, x, *_roots(b, length, bins, length, sign))

    def flipped(part: Value) -> Value:
        return b.move_axis(part, -1, -2)

    # Cooley-Tukey: transform the columns, multiply by the twiddle factors, and transform the rows.
    columns = length // rows
    x = x.map(lambda part: flipped(b.reshape(part, (*batch, rows, columns))))
    x = _transform(b, x, rows, sign).map(flipped)
    x = _transform(b, _times(b, b.mul, x, *_roots(b, rows, columns, length, sign)), columns, sign)
    return x.map(lambda part: b.slice(b.reshape(flipped(part), (*batch, length)), -1, 0, bins))


def _factor(length: Dim) -> int:
    if not isinstance(length, int) or length <= _LONGEST_DIRECT:
        return 1
    return next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)


@operator("DFT", since=17)
def dft(b: Builder, node: Node) -> Value:
    x, inverse, onesided = node.input(0), node.flag("inverse"), node.flag("onesided")
    if (named := node.optional(2)) is None:
        axis = normal_axis(node.integer("axis", -2), x.rank)
    else:
        axis = on_axis(b, node, named, x.rank)
    if axis == x.rank - 1:
        raise invalid("the last axis holds real and imaginary parts, not a signal")
    signal = _complex(b, b.move_axis(x, axis, -2))
    to_real = inverse and onesided
    if (given := node.optional(1)) is not None:
        length = read_one(b, given, 1, MAX_SIZE)
    else:
        length = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    b.require(1, Relation.AT_MOST, length, "a transform's length must be positive")
    signal = signal.map(lambda part: _with_length(b, part, length))
    if to_real:
        # Each bin also stands for its mirror image, except the bins that are their own mirror
        # images.
        twice = b.mul(b.iota(length), 2)
        alone = b.apply(Op.OR, b.equal(twice, 0), b.equal(twice, length))
        counts = b.cast(b.where(alone, 1, b.where(b.less(twice, length), 2, 0)), F64)
        signal = signal.map(lambda part: b.mul(part, counts))
    bins = length // 2 + 1 if onesided and not inverse else length
    parts = _transform(b, signal, bins, 1 if inverse else -1).parts(b)
    y = stack(b, parts[:1] if to_real else parts, -1)
    return b.cast(b.move_axis(b.div(y, length) if inverse else y, -2, axis), x.dtype)


@operator("STFT", since=17)
def stft(b: Builder, node: Node) -> Value:
    x, window, given = node.input(0), node.optional(2), node.optional(3)
    # PyTorch leaves out the last axis of a real signal.
    x = b.unsqueeze(x, 2) if x.rank == 2 else of_rank(x, 3, "the signal")
    step, samples = read_one(b, node.input(1), 1, MAX_SIZE), x.shape[1]
    if window is not None:
        length = of_rank(window, 1, "the window").size
    else:
        length = samples if given is None else read_one(b, given, 1, MAX_SIZE)
    b.require(length, Relation.AT_MOST, samples, "a frame is longer than the signal")
    starts = b.mul(b.iota((samples - length) // step + 1, 0, 2), step)
    frames = _complex(b, b.take(x, b.add(starts, b.iota(length, 1, 2)), 1))
    if window is not None:
        weights = b.cast(window, F64)
        frames = frames.map(lambda part: b.mul(part, weights))
    bins = length // 2 + 1 if node.flag("onesided") else length
    return b.cast(stack(b, _transform(b, frames, bins, -1).parts(b), -1), x.dtype)


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(b: Builder, node: Node) -> Value:
    bands, length = (read_one(b, node.input(index), 0, MAX_SIZE) for index in (0, 1))
    rate, *edges = (b.cast(scalar(b, node.input(index)), F64) for index in (2, 3, 4))
    # The mel scale is a multiple of this logarithm, and the factor cancels.
    low, high = (b.apply(Op.LOG1P, b.div(hertz, 700)) for hertz in edges)
    pitches = b.add(b.mul(b.cast(b.iota(bands + 2), F64), b.div(b.sub(high, low), bands + 2)), low)
    hertz = b.mul(b.apply(Op.EXPM1, pitches), 700)
    corners = b.apply(Op.FLOOR, b.div(b.mul(hertz, length + 1), rate))
    left, peak, right = (b.slice(corners, 0, start, bands) for start in range(3))
    place = b.cast(b.iota(length // 2 + 1, 0, 2), F64)
    rising = b.div(b.sub(place, left), b.maximum(b.sub(peak, left), 1))
    falling = b.div(b.sub(right, place), b.maximum(b.sub(right, peak), 1))
    slope = b.maximum(b.where(b.less(place, peak), rising, falling), 0)
    return b.cast(b.where(b.equal(place, peak), 1, slope), node.dtype("output_datatype", F32))

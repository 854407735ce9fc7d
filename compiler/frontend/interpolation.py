"""Reading an image between its elements."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.frontend.idioms import clip
from compiler.ir import dims
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import I64


@dataclass(frozen=True)
class Tap:
    """One of the elements that a sample draws on, along one axis."""

    index: Value
    weight: Value
    inside: Value | None = None
    """Where this is false, the tap lies outside the image and counts as zero."""


def cubic_weight(b: Builder, distance: Value, a: float) -> Value:
    """Keys' cubic convolution kernel."""
    near = b.add(b.mul(b.mul(b.sub(b.mul(distance, a + 2), a + 3), distance), distance), 1)
    far = b.mul(b.sub(b.mul(b.add(b.mul(b.sub(distance, 5), distance), 8), distance), 4), a)
    return b.where(b.less(distance, 1), near, b.where(b.less(distance, 2), far, 0))


def linear_taps(b: Builder, place: Value) -> list[Tap]:
    below = b.apply(Op.FLOOR, place)
    index, share = b.cast(below, I64), b.sub(place, below)
    return [Tap(index, b.sub(1, share)), Tap(b.add(index, 1), share)]


def cubic_taps(b: Builder, place: Value) -> list[Tap]:
    near = [b.add(b.apply(Op.FLOOR, place), offset) for offset in (-1, 0, 1, 2)]
    distances = [b.apply(Op.ABS, b.sub(place, each)) for each in near]
    return [
        Tap(b.cast(each, I64), cubic_weight(b, distance, -0.75))
        for each, distance in zip(near, distances, strict=True)
    ]


def edge_outside(b: Builder, taps: Sequence[Tap], size: Dim) -> list[Tap]:
    return [Tap(clip(b, tap.index, 0, size - 1), tap.weight) for tap in taps]


def zero_outside(b: Builder, taps: Sequence[Tap], size: Dim) -> list[Tap]:
    return [
        Tap(clamped.index, tap.weight, b.equal(clamped.index, tap.index))
        for tap, clamped in zip(taps, edge_outside(b, taps, size), strict=True)
    ]


def sample(b: Builder, images: Value, image: Value, taps: Sequence[Sequence[Tap]]) -> Value:
    """Samples [..., channels] of images [N, channels, ...], given the taps of each spatial axis.

    `image` says which image a sample is from; it and the taps broadcast to the samples' shape.
    Channels come last so that they share the index arithmetic and lie together in memory.
    """
    count, channels, *spatial = images.shape
    pixels = b.reshape(b.move_axis(images, 1, -1), [count * dims.product(spatial), channels])
    terms = []
    for corner in itertools.product(*taps):
        pixel = image
        for tap, size in zip(corner, spatial, strict=True):
            pixel = b.add(b.mul(pixel, size), tap.index)
        weight = functools.reduce(b.mul, [tap.weight for tap in corner])
        term = b.mul(b.take(pixels, pixel), b.unsqueeze(b.cast(weight, images.dtype), -1))
        # A weight of zero would let through a NaN at the edge, which is read in the tap's place.
        if tests := [tap.inside for tap in corner if tap.inside is not None]:
            inside = functools.reduce(functools.partial(b.apply, Op.AND), tests)
            term = b.where(b.unsqueeze(inside, -1), term, 0)
        terms.append(term)
    return functools.reduce(b.add, terms)

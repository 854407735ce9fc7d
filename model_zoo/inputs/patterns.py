"""Structured values. Trained networks ignore plain noise, or amplify rounding errors on it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from model_zoo.model import Array
from model_zoo.refs import Shape

Pattern = Callable[[Generator, int, int, int], Array]
"""Makes values from 0 to 1, of shape channels x height x width."""


def _grid(height: int, width: int) -> tuple[Array, Array]:
    return np.linspace(0, 1, height)[:, None], np.linspace(0, 1, width)[None, :]


def _cells(rng: Generator, channels: int, height: int, width: int, cell: int) -> Array:
    coarse = rng.random((channels, -(-height // cell), -(-width // cell)), np.float32)
    return coarse[:, np.arange(height) // cell][:, :, np.arange(width) // cell]


def patches(rng: Generator, channels: int, height: int, width: int) -> Array:
    """Patches at every scale, with the falling spectrum of a photograph."""
    cells = [2**octave for octave in range(max(height, width, 2).bit_length() - 1)]
    total = sum(cell**0.5 * _cells(rng, channels, height, width, cell) for cell in cells)
    return np.asarray((total - np.min(total)) / (np.ptp(total) or 1))


def waves(rng: Generator, channels: int, height: int, width: int) -> Array:
    """A grating in each channel; along one axis, a tone."""
    fy, fx, phase = rng.uniform(0.05, 0.8, (3, channels, 1, 1))
    rows, columns = np.arange(height)[:, None], np.arange(width)[None, :]
    return np.asarray(0.5 + 0.5 * np.sin(fy * rows + fx * columns + 8 * phase))


def figures(rng: Generator, channels: int, height: int, width: int) -> Array:
    """Light ovals with two dark spots over a bar, on a dark ground. Detectors respond to them."""
    y, x = _grid(height, width)
    image = np.broadcast_to(0.3 * rng.random((channels, 1, 1)), (channels, height, width)).copy()
    for _ in range(3):
        cy, cx, radius = *rng.uniform(0.25, 0.75, 2), rng.uniform(0.15, 0.3)
        v, u = (y - cy) / radius, (x - cx) / radius * 1.3 * width / max(height, 1)
        tone = np.linspace(0.9, 0.6, channels) * rng.uniform(0.85, 1.1)
        image[:, v**2 + u**2 < 1] = tone[:, None]
        image[:, ((v + 0.2) / 0.08) ** 2 + ((abs(u) - 0.4) / 0.18) ** 2 < 1] = 0.1
        image[:, ((v - 0.5) / 0.07) ** 2 + (u / 0.35) ** 2 < 1] = 0.3
    return image


def writing(rng: Generator, channels: int, height: int, width: int) -> Array:
    """Lines of dark marks on a light page."""
    ink = (_cells(rng, 1, height, width, 2) < 0.4) & (np.arange(height)[:, None] % 32 < 14)
    return np.repeat(1.0 - np.roll(ink, rng.integers(16), axis=1), channels, axis=0)


def noise(rng: Generator, channels: int, height: int, width: int) -> Array:
    return rng.random((channels, height, width), np.float32)


@dataclass(frozen=True)
class Style:
    pattern: Pattern
    low: float
    high: float


# The usual normalisations first: they are the ones that fp16 is meant for.
STYLES = (
    Style(patches, -2, 2),
    Style(waves, -1, 1),
    Style(figures, -1, 1),
    Style(writing, -1, 1),
    Style(figures, 0, 1),
    Style(patches, 0, 1),
    Style(writing, 0, 1),
    Style(noise, -2, 2),
    Style(figures, 0, 255),
    Style(patches, 0, 255),
    Style(waves, -128, 127),
    Style(noise, 0.5, 1),
    Style(waves, -0.1, 0.1),
)

UNIFORM = Style(noise, 0, 1)
"""A last resort. With seeded weights, a model may be stable only on what it was calibrated on."""


def draw(pattern: Pattern, shape: Shape, rng: Generator) -> Array:
    """A tensor of values between 0 and 1, with the pattern laid over its image-like axes."""
    if 0 in shape:
        return np.zeros(shape, np.float32)
    if len(shape) >= 3 and shape[-1] <= 4 < shape[-3]:
        return np.moveaxis(draw(pattern, (*shape[:-3], shape[-1], *shape[-3:-1]), rng), -3, -1)
    *leading, channels, height, width = (1, 1, 1, *shape)
    if height * width < 16:
        return rng.random(shape, np.float32)
    images = [pattern(rng, channels, height, width) for _ in range(int(np.prod(leading)))]
    # A little grain: flat areas make exact ties, and round values hide the effect of rounding.
    return np.reshape(images, shape).astype(np.float32) * 0.98 + 0.02 * rng.random(
        shape, np.float32
    )

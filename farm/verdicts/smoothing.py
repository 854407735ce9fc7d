"""Estimates each element's noise from a few samples.

A few samples can miss an element's noise by chance, so elements borrow from others like them. They
borrow no more than chance can explain, or a score would be held to the noise of a box, and a pause
in speech to that of the words.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from farm.verdicts.slices import slice_peaks
from model_zoo import Array

# One element of a large tensor may be off by at least this many times its noise.
_ELEMENT_LIMIT = 2.5

# An element has jumped if one sample alone has this share of the norm of its changes.
_ONE_SAMPLE = 0.975

_FEWEST_IN_A_BIN = 32
_MOST_BINS = 64
_MOST_SURVEYED = 1 << 20


@dataclass
class Movement:
    """How each element of a tensor has moved in the samples so far."""

    reference: Array
    samples: int = 0
    largest: Array = field(init=False)
    norm: Array = field(init=False)
    times_moved: Array = field(init=False)

    def __post_init__(self) -> None:
        self.largest, self.norm = np.zeros((2, *self.reference.shape))
        self.times_moved = np.zeros(self.reference.shape, np.uint8)

    def add(self, sample: Array) -> None:
        change = self._change_to(sample)
        self.norm = np.hypot(self.norm, change)
        self.largest = np.maximum(self.largest, change)
        self.times_moved += change > 0
        self.samples += 1

    def allow(self, other: Array) -> None:
        """Count the distance to another engine's output as noise. It is not a sample."""
        self.largest = np.maximum(self.largest, self._change_to(other))

    def _change_to(self, other: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(np.nan_to_num(np.abs(other - self.reference), posinf=0))

    def noise(self, *, quantised: bool) -> Array:
        """The most that each element moved, raised where the samples may have missed more."""
        own = self.largest
        if not own.any():
            return own
        by_magnitude = _by_magnitude(np.abs(np.nan_to_num(self.reference)), own > 0)
        typical, peaks = by_magnitude(own, np.median), slice_peaks(own)
        least = np.maximum(own, _quietest_slice(own))

        def jumps(seen: Array) -> Array:
            """A jump is open to the elements of its magnitude, in slices that have one as large."""
            return np.asarray(np.minimum(by_magnitude(seen, np.max), peaks) / _ELEMENT_LIMIT)

        # Samples say little about a value that rests on a level, or at the bound of a Relu.
        borrowed = np.maximum(typical, jumps(own))
        if not quantised:
            moving = 2 * self.times_moved > self.samples
            # Of N elements that each move n times, the quietest looks N**(1/n) times too quiet.
            typical = np.minimum(typical, own * own.size ** (1 / self.samples))
            # Jumps that one sample alone made are the sign of others that none made (Good-Turing).
            # Of two samples, one is often that much the larger by chance.
            alone = (own > _ONE_SAMPLE * self.norm) & (self.samples > 2)
            rare = np.where(moving & alone, own, 0)
            borrowed = np.where(moving, np.maximum(typical, jumps(rare)), borrowed)
        return np.asarray(np.maximum(least, borrowed))


def _quietest_slice(noise: Array) -> Array:
    """For each element, the lowest RMS of the slices along one axis that it is in."""
    peak = noise.max()
    squares, quietest = (noise / peak) ** 2, np.full(noise.shape, np.inf)
    for axis in range(noise.ndim):
        others = tuple(other for other in range(noise.ndim) if other != axis)
        quietest = np.minimum(quietest, np.sqrt(squares.mean(others, keepdims=True)) * peak)
    return quietest


def _by_magnitude(
    magnitudes: Array, among: Array
) -> Callable[[Array, Callable[[Array], Array]], Array]:
    """A function that gives each element a statistic of the `among` elements of its magnitude."""
    surveyed = np.flatnonzero(among)
    surveyed = surveyed[:: (surveyed.size // _MOST_SURVEYED) | 1]
    order = surveyed[np.argsort(magnitudes.flat[surveyed])]
    bins = np.array_split(order, np.clip(order.size // _FEWEST_IN_A_BIN, 1, _MOST_BINS))
    centres = [np.median(magnitudes.flat[members]) for members in bins]
    return lambda values, statistic: np.interp(
        magnitudes, centres, [statistic(values.flat[members]) for members in bins]
    )

"""Judges a tensor slice by slice, so that a small channel, a last row or a tail tile counts."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from farm.verdicts.comparison import Difference, rms, widened
from model_zoo import Array, Shape

_TILE = 8

# The RMS of error / noise may reach SLICE_LIMIT in a large slice. Chance goes further in a small
# slice, and in the worst of many, so `_Partition.limits` adds a multiple of _CHANCE.
SLICE_LIMIT = 1.0
_CHANCE = 0.75
# A slice's n errors have common causes, such as one rounded bias. So they count as only sqrt(n)
# independent ones, and as at most this many.
_MOST_INDEPENDENT = 16

# At fp16, engines differ in how much they keep in fp32. One that rounds every value has an overall
# error of about 0.4 of the noise. The limits shrink for those with less, but never below the noise.
_SCALE_BY_OWN_ERROR = (0.07, 0.4), (0.5, 1.0)
_NEGLIGIBLE_SQUARES = 1e-6

# A class wins clearly when its lead is this many times the noise in that lead.
_CLEAR_LEAD = 1.5

# A few samples do not find every value that lies on a rounding boundary. For each that they found,
# an engine may change this many that they did not.
UNSEEN_SHARE = 0.25
_UNSEEN_IN_A_SLICE = 3

_LARGE_SLICE = 128
_LARGEST_RATIO = 1e15


@dataclass(frozen=True)
class _Partition:
    """One way to cut a tensor into slices: blocks of the same extent along each axis."""

    shape: Shape
    block: Shape

    @property
    def is_small(self) -> bool:
        return math.prod(self.block) < _LARGE_SLICE

    def sums(self, values: Array) -> Array:
        for axis, (size, step) in enumerate(zip(self.shape, self.block, strict=True)):
            if step >= size:
                values = values.sum(axis, keepdims=True)
            elif step > 1:
                values = np.add.reduceat(values, np.arange(0, size, step), axis)
        return values

    def sizes(self) -> Array:
        """The number of elements in each slice, in a shape that broadcasts to that of `sums`."""
        extents = (
            np.minimum(step, size - np.arange(0, size, step)) if size % step else [step]
            for size, step in zip(self.shape, self.block, strict=True)
        )
        return np.asarray(math.prod(np.ix_(*extents)))

    def limits(self) -> Array:
        count = math.prod(self.shape) / math.prod(self.block)
        independent = np.minimum(np.sqrt(self.sizes()), _MOST_INDEPENDENT)
        return np.asarray(SLICE_LIMIT + _CHANCE * np.sqrt((1 + math.log(count)) / independent))

    def index(self, place: tuple[np.intp, ...]) -> tuple[slice, ...]:
        return tuple(
            slice(int(at) * step, min((int(at) + 1) * step, size))
            for at, size, step in zip(place, self.shape, self.block, strict=True)
        )


def _partitions(shape: Shape) -> Iterator[_Partition]:
    """The whole, slices along each axis, planes, rows, tiles and elements, largest first."""
    rank, ones = len(shape), (1,) * len(shape)
    blocks = [shape, *((*shape[:axis], 1, *shape[axis + 1 :]) for axis in range(rank))]
    blocks += [ones[:axis] + shape[axis:] for axis in range(1, rank)]
    blocks += [ones[:-2] + tuple(min(_TILE, size) for size in shape[-2:]), ones]
    for block in sorted(dict.fromkeys(blocks), key=math.prod, reverse=True):
        yield _Partition(shape, block)


def _worst_slice(
    shape: Shape, excess: Callable[[_Partition], Array]
) -> tuple[float, tuple[slice, ...]]:
    """The highest share of its limit that any slice uses, and that slice."""
    worst, index = -1.0, (slice(None),) * len(shape)
    for partition in _partitions(shape):
        shares = excess(partition)
        place = np.unravel_index(shares.argmax(), shares.shape)
        if shares[place] > worst:
            worst, index = float(shares[place]), partition.index(place)
    return worst, index


def slice_peaks(magnitudes: Array) -> Array:
    """For each element, the lowest of the peaks of the large slices that it is in."""
    peaks = np.full(magnitudes.shape, magnitudes.max())
    for axis, size in enumerate(magnitudes.shape):
        if magnitudes.size // size >= _LARGE_SLICE:
            others = tuple(other for other in range(magnitudes.ndim) if other != axis)
            peaks = np.minimum(peaks, magnitudes.max(others, keepdims=True))
    return peaks


def check_floats(
    actual: Array, expected: Array, noise: Array, jumps: Array | None = None, *, adapt: bool = False
) -> Difference:
    """`noise` is how far rounding may move each element. NaNs and infinities are not judged.

    In a small slice, all elements may have jumped together, so their noise is at least `jumps`.
    With `adapt`, a tensor that is far more exact than its noise has lower limits for its slices.
    """
    ours, theirs = (np.atleast_1d(widened(tensor)) for tensor in (actual, expected))
    noise = np.atleast_1d(noise)
    if not (finite := np.isfinite(theirs)).all():
        ours, theirs = np.where(finite, ours, 0), np.where(finite, theirs, 0)
    local_noise = noise if jumps is None else np.maximum(noise, jumps)
    with np.errstate(all="ignore"):
        error = np.abs(ours - theirs)
        squares = _squared_ratios(error, noise)
        local_squares = squares if jumps is None else _squared_ratios(error, local_noise)

    def share_of_limit(partition: _Partition) -> Array:
        sums = partition.sums(local_squares if partition.is_small else squares)
        limits = partition.limits()
        # Single elements have heavy tails, so they keep their limit.
        if adapt and math.prod(partition.block) > 1:
            adapted = np.maximum(limits * _adapted_scale(partition, squares), SLICE_LIMIT)
            limits = np.where(partition.sizes() > 1, adapted, limits)
        return np.asarray(np.sqrt(sums / partition.sizes()) / limits)

    used, index = _worst_slice(theirs.shape, share_of_limit)
    if used <= 1:
        return Difference(limit_used=used, problem=_lost_lead(ours.real, theirs.real, local_noise))

    size = rms(theirs[index]) or rms(ours[index])
    peak = float(np.abs(theirs[index]).max()) or float(np.abs(ours[index]).max())
    relative = rms(error[index]) / size
    element = _worst_element(index, squares[index])
    largest_limit = (
        _Partition(theirs.shape, (1,) * theirs.ndim).limits().item() * local_noise[element] / peak
    )
    return Difference(
        limit_used=used,
        problem=f"differs from the reference: relative RMS error {relative:.3g} (limit "
        f"{relative / used:.3g}), largest error {error[element] / peak:.3g} (limit "
        f"{largest_limit:.3g})",
        where=_describe(index, element, ours, theirs),
    )


def _adapted_scale(partition: _Partition, squares: Array) -> Array:
    """For each slice, the share of its limit that the engine's own error calls for.

    How far a small slice goes by chance depends on the elements that the engine rounds, and not on
    exact ones beside them, such as a Relu's zeros or a copied input. So the squared ratios of the
    other slices are weighted by themselves. For normal errors that gives three times the variance,
    however many exact elements there are.
    """
    variance = squares.mean()
    if partition.is_small:
        second, fourth = (partition.sums(moment) for moment in (squares, squares**2))
        elsewhere = (fourth.sum() - fourth) / (3 * (second.sum() - second) + _NEGLIGIBLE_SQUARES)
        variance = np.maximum(variance, elsewhere)
    return np.asarray(np.interp(np.sqrt(variance), *_SCALE_BY_OWN_ERROR))


def _squared_ratios(error: Array, noise: Array) -> Array:
    return np.where(error > 0, np.minimum(error / noise, _LARGEST_RATIO), 0) ** 2


def _lost_lead(actual: Array, expected: Array, noise: Array) -> str | None:
    """Whether the largest value along the last axis lost a lead that rounding cannot take."""
    classes = next((size for size in reversed(expected.shape) if size > 1), 1)
    ours, theirs, noise = (tensor.reshape(-1, classes) for tensor in (actual, expected, noise))
    rows, picked, due = np.arange(len(theirs)), ours.argmax(1), theirs.argmax(1)
    # Among many rows, some differ by more through chance alone.
    factor = _CLEAR_LEAD + math.sqrt(math.log(len(rows)))
    lead = theirs[rows, due] / 2 - theirs[rows, picked] / 2
    lost = np.flatnonzero(lead > factor * np.hypot(noise[rows, due], noise[rows, picked]) / 2)
    if not lost.size:
        return None
    row = lost[0]
    return (
        f"ranks class {picked[row]} first in row {row}, but in the reference class {due[row]} "
        f"clearly wins: {theirs[row, due[row]]:.4g} against {theirs[row, picked[row]]:.4g}"
    )


def check_integers(actual: Array, expected: Array, low: Array, high: Array) -> Difference:
    """Integers and booleans may differ only where rounding moves them: from `low` to `high`."""
    ours, theirs, low, high = (np.atleast_1d(widened(t)) for t in (actual, expected, low, high))
    unstable = high > low
    beyond = np.maximum(low - ours, ours - high)
    # Doubles cannot tell all 64-bit integers apart, so stable values are compared as they came.
    outside = np.where(unstable, beyond > 0, actual != expected)
    if not outside.any():
        return Difference()
    too_far = outside & (beyond > np.maximum(high - theirs, theirs - low).max())
    if too_far.any() or outside.sum() > UNSEEN_SHARE * unstable.sum():
        outside = too_far if too_far.any() else outside
        _, index = _worst_slice(theirs.shape, lambda p: p.sums(outside * 1) / np.sqrt(p.sizes()))
    else:
        used, index = _worst_slice(theirs.shape, partial(_share_of_unseen, outside, unstable))
        if used <= 1:
            return Difference()
    count = np.count_nonzero(actual != expected)
    element = _worst_element(index, outside[index])
    return Difference(
        problem=f"differs from the reference in {count} of {expected.size} exact values",
        where=_describe(index, element, np.atleast_1d(actual), np.atleast_1d(expected)),
    )


def _share_of_unseen(outside: Array, unstable: Array, partition: _Partition) -> Array:
    allowed = UNSEEN_SHARE * partition.sums(unstable * 1) + _UNSEEN_IN_A_SLICE
    return np.asarray(partition.sums(outside * 1) / allowed)


def _worst_element(index: tuple[slice, ...], badness: Array) -> tuple[int, ...]:
    inside = np.unravel_index(badness.argmax(), badness.shape)
    return tuple(part.start + int(at) for part, at in zip(index, inside, strict=True))


def _describe(
    index: tuple[slice, ...], element: tuple[int, ...], actual: Array, expected: Array
) -> str:
    """For example "slice [0, :, 4]; element [0, 17, 4] is 0, but the reference has 0.93"."""

    def extent(part: slice, size: int) -> str:
        if part.stop - part.start == 1:
            return str(part.start)
        return ":" if part.stop - part.start == size else f"{part.start}:{part.stop}"

    def number(value: np.generic) -> str:
        return f"{value:.7g}" if isinstance(value, np.inexact) else str(value)

    return (
        f"slice [{', '.join(map(extent, index, expected.shape))}]; element {list(element)} is "
        f"{number(actual[element])}, but the reference has {number(expected[element])}"
    )

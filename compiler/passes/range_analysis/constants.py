"""What the range analysis measures of a graph's constants."""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from compiler.hardware.processors import usable_cores
from compiler.ir.folding import array_of
from compiler.ir.graph import Value
from compiler.ir.types import F64, Array
from compiler.passes.range_analysis.intervals import Interval, hull

_PIECE_ELEMENTS = 1 << 19
_SAMPLE_ELEMENTS = 1 << 16


def extremes(constants: Iterable[Value]) -> dict[Value, tuple[Interval, float]]:
    """The bounds of each constant, and its largest finite magnitude.

    This reads every weight, so all cores share the work, in pieces that fit their caches. A large
    fp16 array is only sampled and gets no bounds: NumPy is slow on it, and it fits fp16 anyway.
    """
    found, pieces = {}, []
    for value in constants:
        array = array_of(value)
        assert array is not None
        if array.size <= _SAMPLE_ELEMENTS:
            found[value] = _extremes(array)
        elif array.dtype == np.float16:
            found[value] = Interval(), sampled_magnitude(array)
        else:
            as_stored = array.transpose(np.argsort(array.strides)[::-1])
            count = min(array.size // _PIECE_ELEMENTS, len(as_stored)) or 1
            pieces += [(value, piece) for piece in np.array_split(as_stored, count)]
    with ThreadPoolExecutor(usable_cores(None)) as threads:
        measured = threads.map(_extremes, (piece for _, piece in pieces))
        for (value, _), (bounds, largest) in zip(pieces, measured, strict=True):
            others = found.get(value, (bounds, largest))
            found[value] = hull([bounds, others[0]]), max(largest, others[1])
    return found


def _extremes(array: Array) -> tuple[Interval, float]:
    if not array.size:
        return Interval(0, 0), 0
    with np.errstate(invalid="ignore"):
        bounds = Interval(float(array.min()), float(array.max()))
    if math.isfinite(bounds.low) and math.isfinite(bounds.high):
        return bounds, bounds.magnitude
    return Interval() if math.isnan(bounds.low) else bounds, _extremes(array[np.isfinite(array)])[1]


def sampled_magnitude(array: Array) -> float:
    """A quick lower bound on the largest finite magnitude."""
    return _extremes(_sample(array, 1024))[1]


def mean_magnitude(array: Array, power: int = 1) -> float:
    """An estimate of the mean absolute value or, with a `power` of 2, of the root mean square."""
    sample = np.abs(_sample(array, _SAMPLE_ELEMENTS).astype(F64))
    with np.errstate(over="ignore"):
        total = float((sample[np.isfinite(sample)] ** power).sum())
    return math.pow(total / max(sample.size, 1), 1 / power)


def smallest_magnitude(array: Array) -> float:
    """The smallest absolute value other than zero, or 1 if there is none."""
    magnitudes = np.abs(array.astype(F64))
    nonzero = magnitudes[(magnitudes > 0) & np.isfinite(magnitudes)]
    return float(nonzero.min()) if nonzero.size else 1


def largest_along(array: Array, axis: int) -> Array:
    """The largest absolute value of each slice along `axis`."""
    others = tuple(each for each in range(array.ndim) if each != axis)
    return np.asarray(np.maximum(array.max(others, initial=0), -array.min(others, initial=0)))


def _sample(array: Array, count: int) -> Array:
    """Evenly spaced elements. The step is odd, so that it does not follow one row or column."""
    return array.flat[:: array.size // count | 1]

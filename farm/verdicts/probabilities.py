"""Rounding may move each probability of a softmax, but they must still add up to 1."""

import math

import numpy as np

from farm.verdicts.comparison import Difference, widened
from farm.verdicts.precisions import Precision
from model_zoo import Array

_SUM_OF_REFERENCE = 1e-4
"""How far from 1 the reference's own probabilities may add up."""


def check_sums(actual: Array, expected: Array, precision: Precision) -> Difference:
    ours, theirs = widened(actual), widened(expected)
    if (axis := class_axis(theirs)) is None:
        return Difference()
    classes, sums = theirs.shape[axis], ours.sum(axis, keepdims=True)
    limit = precision.relative * (2 + math.log2(classes)) + precision.underflow * classes
    excess = np.abs(sums - 1) - np.abs(theirs.sum(axis, keepdims=True) - 1)
    if excess.max() <= limit:
        return Difference()
    row = np.unravel_index(excess.argmax(), excess.shape)
    index = ", ".join(":" if each == axis else str(at) for each, at in enumerate(row))
    return Difference(
        problem=f"holds probabilities that add up to {sums[row]:.7g}", where=f"slice [{index}]"
    )


def class_axis(probabilities: Array) -> int | None:
    """The axis of the softmax, unless a reshape has merged it with another, or split it.

    Another axis may nearly add up to 1 too, as in a matching, so the nearest is taken.
    """
    errors = {
        axis: np.abs(probabilities.sum(axis) - 1).max()
        for axis in reversed(range(probabilities.ndim))
        if probabilities.shape[axis] > 1
    }
    axes = (axis for axis, error in errors.items() if error <= _SUM_OF_REFERENCE)
    return min(axes, key=errors.__getitem__, default=None)

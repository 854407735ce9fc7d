"""Checks that an output is one that the model can produce at all.

Rounding may move each probability of a softmax, but they still add up to 1. It may move a quantised
value to another level, but not between two levels. So these checks need no noise floor, and they
find faults that are far smaller than the noise.
"""

import math

import numpy as np

from farm.verdicts.comparison import Difference, widened
from farm.verdicts.graph_analysis import Levels
from model_zoo import Array

_SPAN = 256
"""No 8-bit value is more steps than this from zero."""

_LEAST_OFFSET = 1e-3
_SUM_OF_REFERENCE = 1e-4
"""How far from 1 the reference's own probabilities may add up."""

# A value that was never quantised lies this near a level, in steps, one time in five.
_NEAR, _NEAR_BY_CHANCE = 0.1, 0.2
_SIGMAS_ABOVE_CHANCE = 4


def check_sums(actual: Array, expected: Array, relative: float, absolute: float) -> Difference:
    """For probabilities, each of which may be off by these errors from its last rounding alone."""
    ours, theirs = widened(actual), widened(expected)
    if (axis := _class_axis(theirs)) is None:
        return Difference()
    classes, sums = theirs.shape[axis], ours.sum(axis, keepdims=True)
    limit = relative * (2 + math.log2(classes)) + absolute * classes
    excess = np.abs(sums - 1) - np.abs(theirs.sum(axis, keepdims=True) - 1)
    if excess.max() <= limit:
        return Difference()
    row = np.unravel_index(excess.argmax(), excess.shape)
    index = ", ".join(":" if each == axis else str(at) for each, at in enumerate(row))
    return Difference(
        problem=f"holds probabilities that add up to {sums[row]:.7g}", where=f"slice [{index}]"
    )


def check_levels(
    actual: Array, expected: Array, levels: Levels, relative: float, absolute: float
) -> Difference:
    """Each value must be a whole number of steps from the reference's.

    Some engines leave out a model's last quantisation, which only makes them more exact. So this is
    asked only of an output whose other values show that the engine keeps to the levels.
    """
    ours, theirs = widened(actual), widened(expected)
    with np.errstate(all="ignore"):
        if not levels.softmax:
            change = ours - theirs
            # An added constant may cancel a larger value, whose rounding error stays.
            magnitudes = np.abs(theirs) + levels.shifted * _SPAN * levels.step
            slack = 2 * relative * magnitudes + absolute * _SPAN
            witnesses = np.ones(theirs.shape, bool)
        elif (axis := _class_axis(theirs)) is not None:
            # Probabilities give the logits up to a constant, so the top class is the origin.
            top, ratios = theirs.argmax(axis, keepdims=True), np.log(ours / theirs)
            change = ratios - np.take_along_axis(ratios, top, axis)
            slack = 2 * relative * (1 + _SPAN * levels.step) + absolute / np.minimum(ours, theirs)
            witnesses = theirs < theirs.max(axis, keepdims=True)
        else:
            return Difference()
        steps = change / levels.step
        distance = np.nan_to_num(np.abs(steps - np.rint(steps)), nan=0.5)
    if not _keeps_to_levels(distance[witnesses], theirs[witnesses]):
        return Difference()
    # An engine may scale the zero point apart from the values, and round it: all levels then move.
    offset = min(2 * float(np.median(distance)), relative * _SPAN / 2) + _LEAST_OFFSET
    between = distance * ((distance - offset) * levels.step > slack)
    if not between.any():
        return Difference()
    element = np.unravel_index(between.argmax(), between.shape)
    return Difference(
        problem=f"lies between its quantisation levels in {np.count_nonzero(between)} of "
        f"{between.size} values",
        where=f"element {list(map(int, element))}, which is {ours[element]:.7g}, and "
        f"{between[element]:.2g} of a step from a level; the reference has {theirs[element]:.7g}",
    )


def _keeps_to_levels(distances: Array, values: Array) -> bool:
    """Equal values, such as a Relu's zeros, may be near a level together, so they count as one."""
    near = distances[np.unique(values, return_index=True)[1]] < _NEAR
    sigma = math.sqrt(near.size * _NEAR_BY_CHANCE * (1 - _NEAR_BY_CHANCE))
    by_chance = near.size * _NEAR_BY_CHANCE + _SIGMAS_ABOVE_CHANCE * sigma
    return bool(near.sum() > max(by_chance, near.size / 2))


def _class_axis(probabilities: Array) -> int | None:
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

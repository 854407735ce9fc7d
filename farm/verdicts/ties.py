"""Index outputs: either of two nearly equal values may win."""

import numpy as np

from farm.verdicts.comparison import is_exact, rms, widened
from model_zoo import Array


def are_near_ties(
    actual: Array, expected: Array, operand: Array, axis: int, tolerance: float, seen: Array
) -> bool:
    """Whether each index picks, from the reference's operand, about the value that it should.

    Two values are near when they differ by at most `tolerance` times the larger of them or of the
    operand's RMS. Where `seen` is true, rounding gave the reference such an index too, and that
    is enough. No index may be out of range or be picked twice.
    """
    if is_exact(operand) or not operand.size:
        return False
    shape = list(operand.shape)
    shape[axis] = -1
    ours, theirs = (indices.astype(np.int64).reshape(shape) for indices in (actual, expected))
    if ours.min() < 0 or ours.max() >= operand.shape[axis]:
        return False
    if (np.diff(np.sort(ours, axis), axis=axis) == 0).any():
        return False
    values = widened(operand)
    moved = (ours != theirs) & ~seen.reshape(shape)
    picked, due = (np.take_along_axis(values, at, axis)[moved] for at in (ours, theirs))
    if not (np.isfinite(picked).all() and np.isfinite(due).all()):
        return False
    scale = np.maximum(np.maximum(abs(picked), abs(due)), rms(values[np.isfinite(values)]))
    return bool((abs(picked - due) <= tolerance * scale).all())

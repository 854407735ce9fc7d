"""Index outputs: either of two nearly equal values may win."""

import numpy as np

from farm.verdicts.comparison import is_exact, rms, widened
from model_zoo import Array

_MASK_GAP_IN_OCTAVES = 4


def are_near_ties(
    actual: Array, expected: Array, operand: Array, axis: int, tolerance: float, seen: Array
) -> bool:
    """Whether each index picks, from the reference's operand, about the value that it should.

    Two values are near when they differ by at most `tolerance` times the larger of them or of the
    RMS of the operand's unmasked values. Where `seen` is true, rounding gave the reference such an
    index too, and that is enough. No index may be out of range or be picked twice.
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
    scale = np.maximum(np.maximum(abs(picked), abs(due)), _unmasked_rms(values))
    return bool((abs(picked - due) <= tolerance * scale).all())


def _unmasked_rms(values: Array) -> float:
    """Leaves out the values beyond the first wide gap in magnitude, such as a mask of -10,000."""
    finite = values[np.isfinite(values)]
    exponents = np.frexp(np.maximum(np.abs(finite), 1))[1]
    present = np.unique(exponents)
    before_gaps = present[:-1][np.diff(present) >= _MASK_GAP_IN_OCTAVES]
    return rms(finite[exponents <= before_gaps[0]] if len(before_gaps) else finite)

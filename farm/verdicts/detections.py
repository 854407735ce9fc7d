"""Detections as sets: rounding reorders boxes of nearly equal score, and that is not an error."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from farm.verdicts.comparison import PEAK_FACTOR, is_exact, widened
from model_zoo import Array, Shape

# Outputs up to this wide (boxes, labels, scores) identify a detection. Masks only follow along.
_NARROW = 8
_MOST_SWAPPED = 1 / 20

Tensors = Mapping[str, Array]


@dataclass(frozen=True)
class Matching:
    """The outputs that have a row for each detection, cut down to the pairs that were found."""

    actual: Tensors
    expected: Tensors
    problem: str | None


def match(actual: Tensors, expected: Tensors, tolerance: float) -> Matching | None:
    """Pair each expected detection with the nearest one of its image and label, if that is close.

    All must find a partner, but for swaps at the cut-off: up to one in twenty may be replaced by
    others, if the scores of all those are within the tolerance of the lowest score kept.
    None if the outputs have no rows to pair.
    """
    anchor = _anchor(expected)
    if anchor is None or actual[anchor].ndim != expected[anchor].ndim:
        return None
    lead, our_lead = _leading(expected[anchor]), _leading(actual[anchor])
    count, our_count = math.prod(lead), math.prod(our_lead)
    names = [
        name
        for name, tensor in expected.items()
        if tensor.shape[: len(lead)] == lead and tensor.dtype.kind != "O"
        if actual[name].shape == (*our_lead, *tensor.shape[len(lead) :])
    ]
    if anchor not in names or not count or not our_count or lead[:-1] != our_lead[:-1]:
        return None
    ours = {name: actual[name].reshape(our_count, -1) for name in names}
    theirs = {name: expected[name].reshape(count, -1) for name in names}
    ours_at, theirs_at = _pairs(ours, theirs, (our_lead[-1], lead[-1]), tolerance)
    complete = our_count == count and (
        len(ours_at) == count or _swapped_at_cut(ours, theirs, ours_at, theirs_at, tolerance)
    )
    problem = (
        f"has other detections than the reference: {len(ours_at)} of its {our_count} "
        f"match one of the reference's {count}"
    )
    return Matching(
        {name: rows[ours_at] for name, rows in ours.items()},
        {name: rows[theirs_at] for name, rows in theirs.items()},
        None if complete else problem,
    )


def _anchor(tensors: Tensors) -> str | None:
    """The output whose shape says which axes count detections: the boxes, if there are any."""

    def merit(name: str) -> tuple[bool, bool, int]:
        tensor = tensors[name]
        narrow = tensor.ndim in {2, 3} and tensor.shape[-1] <= _NARROW
        return narrow and tensor.shape[-1] >= 4 and not is_exact(tensor), narrow, tensor.ndim

    return max((name for name in tensors if tensors[name].ndim), key=merit, default=None)


def _leading(tensor: Array) -> Shape:
    return (
        tensor.shape[:-1] if tensor.ndim > 1 and tensor.shape[-1] <= _NARROW else tensor.shape[:2]
    )


def _pairs(
    ours: Tensors, theirs: Tensors, per_image: tuple[int, int], tolerance: float
) -> tuple[list[int], list[int]]:
    narrow = [name for name, rows in theirs.items() if 0 < rows.shape[1] <= _NARROW]
    narrow = narrow or list(theirs)
    a, b = (np.hstack([widened(side[name]) for name in narrow]) for side in (ours, theirs))
    reach = np.hstack([_reach(ours[name], theirs[name], tolerance) for name in narrow])
    image = np.arange(len(a)) // per_image[0]
    candidates: list[tuple[float, int, int]] = []
    for row in range(len(b)):
        gaps = np.abs(a - b[row])
        close = np.flatnonzero((gaps <= reach).all(axis=1) & (image == row // per_image[1]))
        distances = (gaps[close] / np.where(reach > 0, reach, 1)).sum(axis=1)
        # Padded outputs have thousands of equal rows: those nearest in position stand for all.
        best = np.lexsort((abs(close - row), distances))[:32]
        candidates += [(distances[i], row, int(close[i])) for i in best]
    partners: dict[int, int] = {}
    taken: set[int] = set()
    for _, row, other in sorted(candidates, key=lambda c: (c[0], abs(c[1] - c[2]))):
        if row not in partners and other not in taken:
            partners[row] = other
            taken.add(other)
    return list(partners.values()), list(partners)


def _reach(ours: Array, theirs: Array, tolerance: float) -> Array:
    """How far each column may be off. Labels, also those stored as floats, may not."""
    a, b = widened(ours), widened(theirs)
    whole = (a == np.rint(a)).all(axis=0) & (b == np.rint(b)).all(axis=0)
    peaks = np.abs(b).max(axis=0)
    # One output may hold both pixels and scores.
    scale = np.where(peaks <= 1, peaks[peaks <= 1].max(initial=0), peaks.max(initial=0))
    return np.where(whole, 0.0, PEAK_FACTOR * tolerance * scale)


def _swapped_at_cut(
    ours: Tensors, theirs: Tensors, ours_at: list[int], theirs_at: list[int], tolerance: float
) -> bool:
    for name, rows in theirs.items():
        scores = widened(rows)
        if rows.shape[1] != 1 or (scores == np.rint(scores)).all():
            continue
        missing = np.delete(scores, theirs_at)
        unpaired = np.concatenate([missing, np.delete(widened(ours[name]), ours_at)])
        at_cut = abs(unpaired - scores.min()) <= tolerance * abs(scores).max()
        return len(missing) <= _MOST_SWAPPED * len(scores) and bool(at_cut.all())
    return False

"""Finds changes in a list of detections that non-maximum suppression cannot make.

Rounding removes a detection in three ways: its score falls under the threshold, another takes its
place in a list of limited length, or an overlapping box suppresses it. It never lists one twice.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from farm.verdicts.detection_rows import Layout, Pairs, Rows
from model_zoo import Array

# Detectors suppress a box from an intersection over union of 0.3 or more.
_LEAST_SUPPRESSING_OVERLAP = 0.1


def area(corners: Array) -> Array:
    return np.asarray(np.maximum(corners[..., 2:] - corners[..., :2], 0).prod(axis=-1))


def overlap(boxes: Array, box: Array) -> Array:
    """Intersection over union. It is 0 for empty boxes."""
    shared = area(np.hstack([np.maximum(boxes, box)[:, :2], np.minimum(boxes, box)[:, 2:]]))
    return np.asarray(shared / np.where(shared > 0, area(boxes) + area(box) - shared, 1))


@dataclass(frozen=True)
class _Columns:
    """Which of a table's narrow columns hold a box's two corners, and its score."""

    corners: Array
    score: int

    @classmethod
    def of(cls, table: Rows, layout: Layout) -> Self | None:
        """None unless the values allow just one reading. Labels and indices are whole numbers."""
        anchor = np.flatnonzero(table.columns_of(layout.anchor))
        fractional = np.flatnonzero(table.scales()[: table.narrow.shape[1]])
        readings = []
        for score in fractional:
            others = np.setdiff1d(fractional, score)
            corners = anchor if len(anchor) == 4 else others
            if len(corners) == 4 and score not in corners and np.isin(others, corners).all():
                low, high = np.hsplit(table.narrow[:, corners], 2)
                if not corners[0] < score < corners[-1] and (low <= high).all():
                    readings.append(cls(corners, int(score)))
        return readings[0] if len(readings) == 1 else None


def vanished(due: Rows, ours: Rows, pairs: Pairs, reach: Array, layout: Layout) -> list[int]:
    """The rows of `due` that `ours` lacks, though none of the three ways could remove them."""
    if (columns := _Columns.of(due, layout)) is None:
        return []
    found, partners, _ = pairs
    boxes, our_boxes = (table.narrow[:, columns.corners] for table in (due, ours))
    scores, our_scores = (table.narrow[:, columns.score] for table in (due, ours))
    is_padding = (area(boxes) == 0) | (scores == 0)
    is_new = ~np.isin(np.arange(len(ours)), partners)

    def can_go(row: int) -> bool:
        least = scores[row] - 2 * reach[columns.score]
        others = scores[(due.image == due.image[row]) & ~is_padding]
        beats = our_scores >= least
        overlaps = overlap(our_boxes, boxes[row]) >= _LEAST_SUPPRESSING_OVERLAP
        # A second stage may give a new proposal for the same object a lower score.
        rivals = (is_new & beats) | (overlaps & (is_new | beats))
        return bool(others.min() >= least or rivals[ours.image == due.image[row]].any())

    lost = np.setdiff1d(np.flatnonzero(~is_padding), found)
    return [int(row) for row in lost if not can_go(row)]


def repeated(due: Rows, ours: Rows, pairs: Pairs, reach: Array, pool: Array | None) -> list[int]:
    """The rows of `ours` that are a second copy of a detection that the model computes only once.

    `pool` has the narrow columns of all candidates, where those are known.
    """
    found, partners, _ = pairs
    if not (width := due.narrow.shape[1]):
        return []
    pool = due.narrow if pool is None else pool
    # An image's last row may be its only padding, or have a twin just under the cut.
    is_last = np.append(np.diff(due.image) != 0, True)[found]
    paired = np.column_stack([ours.image, ours.narrow])[partners[~is_last]]

    def is_copy(row: int) -> bool:
        values = ours.narrow[row]
        if not (paired == [ours.image[row], *values]).all(axis=1).any():
            return False
        return bool((np.abs(pool - values) <= reach[:width]).all(axis=1).sum() == 1)

    return [int(row) for row in np.setdiff1d(np.arange(len(ours)), partners) if is_copy(row)]

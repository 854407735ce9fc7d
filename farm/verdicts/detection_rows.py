"""Reads a detector's outputs as one table, with a row for each detection, and pairs two tables."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from farm.verdicts.comparison import is_exact, widened
from model_zoo import Array, Shape

Tensors = Mapping[str, Array]

Pairs = tuple[Array, Array, Array]
"""The rows of one table that have a partner in another, those partners, and each column's gap."""

# Outputs up to this wide (boxes, labels, scores) identify a detection. Masks only follow along.
_NARROW = 8
# Without such an output, one row may hold a box with its landmarks or the scores of all classes.
WIDEST_ROW = 128
_MOST_PARTNERS = 32
# A mask that is nearly empty is measured against this share of the largest mask's mass.
_LEAST_MASS = 0.01
# A correct Sigmoid may be off by this much even where it is nearly zero.
_NEGLIGIBLE_GAP = 3e-7


@dataclass(frozen=True)
class Layout:
    """Which outputs have a row for each detection, and how their axes count detections."""

    anchor: str
    """The output that holds the boxes, if one does."""

    names: Sequence[str]
    leading_axes: int
    narrow_width: int
    """The most values that an output may have for each detection, and be no mask."""

    @classmethod
    def of(cls, tensors: Tensors) -> Self | None:
        def merit(name: str) -> tuple[bool, bool, int]:
            tensor = tensors[name]
            narrow = tensor.ndim in {2, 3} and tensor.shape[-1] <= _NARROW
            return narrow and tensor.shape[-1] >= 4 and not is_exact(tensor), narrow, tensor.ndim

        numeric = {n: t for n, t in tensors.items() if t.ndim and t.dtype.kind not in "OSUc"}
        if (anchor := max(numeric, key=merit, default=None)) is None:
            return None
        shape = numeric[anchor].shape
        width = shape[-1] if _has_long_rows(numeric[anchor]) else _NARROW
        leading = shape[:-1] if len(shape) > 1 and shape[-1] <= width else shape[:2]
        names = [name for name, t in numeric.items() if t.shape[: len(leading)] == leading]
        return cls(anchor, names, len(leading), width)

    def rows(self, tensors: Tensors, expected: Tensors) -> "Rows | None":
        """None unless `tensors` differ from `expected` in nothing but the count of detections."""
        axes = self.leading_axes
        leading: Shape = tensors[self.anchor].shape[:axes]
        if len(leading) < axes or leading[:-1] != expected[self.anchor].shape[: axes - 1]:
            return None
        columns = {}
        for name in self.names:
            tensor, trailing = tensors[name], expected[name].shape[axes:]
            if (tensor.shape, tensor.dtype) != (leading + trailing, expected[name].dtype):
                return None
            columns[name] = tensor.reshape(math.prod(leading), math.prod(trailing))
        image = np.arange(math.prod(leading)) // max(leading[-1], 1)
        return Rows(columns, image, self.narrow_width)


def _has_long_rows(tensor: Array) -> bool:
    """Whether the last axis describes one detection, and does not list one image's scores."""
    if is_exact(tensor) or tensor.ndim not in {2, 3}:
        return False
    lists_scores = tensor.shape[:-1] == (1,) and ((tensor >= 0) & (tensor <= 1)).all()
    return _NARROW < tensor.shape[-1] <= WIDEST_ROW and not lists_scores


@dataclass(frozen=True)
class Rows:
    """A table of detections. Each narrow output gives its columns, and each wide one gives two.

    Those compare two masks by the distance between them, and by their masses. A mask moves when its
    box crosses a whole pixel. That can change all of its values, but it keeps most of its mass.
    """

    outputs: Tensors
    image: Array
    narrow_width: int

    def __len__(self) -> int:
        return len(self.image)

    @cached_property
    def narrow(self) -> Array:
        tables = [widened(t) for t in self.outputs.values() if t.shape[1] <= self.narrow_width]
        return np.hstack([np.empty((len(self), 0)), *tables])

    @property
    def has_long_rows(self) -> bool:
        return self.narrow_width > _NARROW

    @property
    def wide(self) -> list[Array]:
        return [table for table in self.outputs.values() if table.shape[1] > self.narrow_width]

    @property
    def column_names(self) -> list[str]:
        widths = {name: table.shape[1] for name, table in self.outputs.items()}
        most = self.narrow_width
        narrow = [name for name, width in widths.items() if width <= most for _ in range(width)]
        return narrow + [name for name, width in widths.items() if width > most for _ in (0, 1)]

    def without_wide(self) -> "Rows":
        narrow = {n: t for n, t in self.outputs.items() if t.shape[1] <= self.narrow_width}
        return replace(self, outputs=narrow)

    def is_padding(self, due: "Rows") -> Array:
        """Which rows equal one with which `due` fills up an image's list, by repeating it."""
        ends = np.flatnonzero(np.diff(due.image, append=-1))
        ends = ends[ends > 0]
        repeats = (due.narrow[ends] == due.narrow[ends - 1]).all(axis=1)
        fillers = due.narrow[ends[repeats & (due.image[ends] == due.image[ends - 1])]]
        is_filler = (self.narrow[:, None] == fillers).all(axis=2).any(axis=1)
        return np.asarray(is_filler & bool(self.narrow.size))

    def columns_of(self, output: str) -> Array:
        """Which of the narrow columns belong to this output."""
        return np.array([name == output for name in self.without_wide().column_names], bool)

    def scales(self) -> Array:
        """The largest value of each column, or 0 for labels and indices, which must be equal.

        The gaps between masks are relative already, so their scale is 1.
        """
        narrow = np.nan_to_num(self.narrow)
        whole = (narrow == np.rint(narrow)).all(axis=0)
        peaks = np.where(whole, 0, np.abs(narrow).max(axis=0, initial=0))
        return np.append(peaks, np.ones(2 * len(self.wide)))

    def pairs(self, other: "Rows", reach: Array) -> Pairs:
        """Pairs the nearest rows first. Partners are within `reach` in every narrow column."""
        ours, theirs = self.narrow, other.narrow
        narrow_reach = reach[: ours.shape[1]]
        offers: list[tuple[float, int, int, int]] = []
        for row in range(len(self)):
            gaps = np.abs(theirs - ours[row])
            close = np.flatnonzero((gaps <= narrow_reach).all(1) & (other.image == self.image[row]))
            distances = (gaps[close] / np.where(narrow_reach > 0, narrow_reach, 1)).sum(axis=1)
            # Padded outputs have thousands of equal rows: those nearest in position stand for all.
            best = np.lexsort((abs(close - row), distances))[:_MOST_PARTNERS]
            offers += [(distances[i], abs(close[i] - row), row, close[i]) for i in best]
        partners: dict[int, int] = {}
        taken: set[int] = set()
        for _, _, row, partner in sorted(offers):
            if row not in partners and partner not in taken:
                partners[row] = partner
                taken.add(partner)
        here, there = np.array(list(partners), int), np.array(list(partners.values()), int)
        wide = [_mask_gaps(a, b, partners) for a, b in zip(self.wide, other.wide, strict=True)]
        return here, there, np.hstack([np.abs(ours[here] - theirs[there]), *wide])


def _mask_gaps(ours: Array, theirs: Array, partners: Mapping[int, int]) -> Array:
    """For each pair of rows, their L1 distance and their difference in mass, as shares of mass."""
    norms = np.zeros((len(partners), 3))
    for pair, (row, partner) in enumerate(partners.items()):
        first, second = widened(ours[row]), widened(theirs[partner])
        gaps = np.maximum(np.abs(first - second) - _NEGLIGIBLE_GAP, 0)
        norms[pair] = [np.abs(each).sum() for each in (gaps, first, second)]
    distances, masses = norms[:, 0], norms[:, 1:]
    scales = np.maximum(masses.max(axis=1), _LEAST_MASS * masses.min(axis=1).max(initial=0))
    changes = np.column_stack([distances, np.minimum(np.ptp(masses, axis=1), distances)])
    return changes / np.where(scales, scales, 1)[:, None]

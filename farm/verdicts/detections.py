"""Detections as sets: rounding reorders boxes of nearly equal score, and that is not an error.

Rounding also decides which of two overlapping boxes is suppressed, and whether a score near the
threshold is kept. The reference's rounded samples show which detections can come and go.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from farm.verdicts import comparison
from farm.verdicts.comparison import Difference, is_exact, widened
from farm.verdicts.slices import UNSEEN_SHARE
from model_zoo import Array, Shape

Tensors = Mapping[str, Array]

# Outputs up to this wide (boxes, labels, scores) identify a detection. Masks only follow along.
_NARROW = 8
_CANDIDATES = 32

# To measure the noise, rows are first paired if they are within this share of a column's scale.
_LOOSE_REACH = 0.05
# A column's noise is this quantile of its changes, which leaves out rows that were paired wrongly.
_NOISE_QUANTILE = 0.9
# One detection may be off by this many times a column's noise, and the column's median by one.
_REACH = 5


@dataclass(frozen=True)
class _Layout:
    """Which outputs have a row for each detection, and how their axes count detections."""

    anchor: str
    names: Sequence[str]
    leading_axes: int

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
        leading = shape[:-1] if len(shape) > 1 and shape[-1] <= _NARROW else shape[:2]
        names = [name for name, t in numeric.items() if t.shape[: len(leading)] == leading]
        return cls(anchor, names, len(leading))

    def rows(self, tensors: Tensors, expected: Tensors) -> "_Rows | None":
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
        return _Rows(columns, np.arange(math.prod(leading)) // max(leading[-1], 1))


@dataclass(frozen=True)
class _Rows:
    """A table of detections. Each narrow output gives its columns; each wide one counts as one."""

    outputs: Tensors
    image: Array

    def __len__(self) -> int:
        return len(self.image)

    @property
    def narrow(self) -> Array:
        tables = [widened(t) for t in self.outputs.values() if t.shape[1] <= _NARROW]
        return np.hstack([np.empty((len(self), 0)), *tables])

    @property
    def wide(self) -> list[Array]:
        return [table for table in self.outputs.values() if table.shape[1] > _NARROW]

    @property
    def column_names(self) -> list[str]:
        widths = {name: table.shape[1] for name, table in self.outputs.items()}
        narrow = [name for name, width in widths.items() if width <= _NARROW for _ in range(width)]
        return narrow + [name for name, width in widths.items() if width > _NARROW]

    def scales(self) -> Array:
        """The largest value of each column, or 0 for labels and indices, which must be equal."""
        narrow = np.nan_to_num(self.narrow)
        whole = (narrow == np.rint(narrow)).all(axis=0)
        peaks = np.where(whole, 0, np.abs(narrow).max(axis=0, initial=0))
        return np.append(peaks, [np.abs(widened(t)).max(initial=0) for t in self.wide])

    def pairs(self, other: "_Rows", reach: Array) -> tuple[Array, Array, Array]:
        """The rows that have a partner in `other`, those partners, and the gap in each column."""
        ours, theirs = self.narrow, other.narrow
        narrow_reach = reach[: ours.shape[1]]
        candidates: list[tuple[float, int, int, int]] = []
        for row in range(len(self)):
            gaps = np.abs(theirs - ours[row])
            close = np.flatnonzero((gaps <= narrow_reach).all(1) & (other.image == self.image[row]))
            distances = (gaps[close] / np.where(narrow_reach > 0, narrow_reach, 1)).sum(axis=1)
            # Padded outputs have thousands of equal rows: those nearest in position stand for all.
            best = np.lexsort((abs(close - row), distances))[:_CANDIDATES]
            candidates += [(distances[i], abs(close[i] - row), row, close[i]) for i in best]
        partners: dict[int, int] = {}
        taken: set[int] = set()
        for _, _, row, partner in sorted(candidates):
            if row not in partners and partner not in taken:
                partners[row] = partner
                taken.add(partner)
        here, there = np.array(list(partners), int), np.array(list(partners.values()), int)
        wide = [
            [np.abs(widened(a[i]) - widened(b[j])).mean() for i, j in partners.items()]
            for a, b in zip(self.wide, other.wide, strict=True)
        ]
        gaps = np.column_stack([np.abs(ours[here] - theirs[there]), *wide])
        paired = (gaps <= reach).all(axis=1)
        return here[paired], there[paired], gaps[paired]


@dataclass(frozen=True)
class DetectionNoise:
    columns: Array
    """How far rounding moves each column of a detection that stays."""

    unstable: Array
    """For each of the reference's detections, whether some sample lacked it."""

    most_changed: int
    """The most detections that one sample lacked or added."""


def measure(expected: Tensors, samples: Sequence[Tensors], floor: float) -> DetectionNoise | None:
    """`floor` is the least noise, as a share of each column's scale."""
    if (layout := _Layout.of(expected)) is None:
        return None
    due = layout.rows(expected, expected)
    assert due is not None
    tables = [rows for sample in samples if (rows := layout.rows(sample, expected)) is not None]
    scales = due.scales()
    gaps = [np.zeros((1, len(scales))), *(due.pairs(t, _LOOSE_REACH * scales)[2] for t in tables)]
    columns = np.maximum(np.quantile(np.vstack(gaps), _NOISE_QUANTILE, axis=0), floor * scales)
    unstable, most_changed = np.zeros(len(due), bool), 0
    for table in tables:
        found = due.pairs(table, _REACH * columns)[0]
        unstable |= ~np.isin(np.arange(len(due)), found)
        most_changed = max(most_changed, max(len(due), len(table)) - len(found))
    return DetectionNoise(columns, unstable, most_changed)


def compare(
    actual: Tensors, expected: Tensors, noise: DetectionNoise, tolerance: float
) -> dict[str, Difference]:
    """Pairs each detection with the nearest of its image and label, for the outputs with rows."""
    if (layout := _Layout.of(expected)) is None:
        return {}
    due, ours = layout.rows(expected, expected), layout.rows(actual, expected)
    if due is None or ours is None or len(noise.columns) != len(due.column_names):
        return {}
    limits = np.maximum(noise.columns, tolerance * due.scales())
    found, partners, gaps = due.pairs(ours, _REACH * limits)
    differences = {
        name: replace(
            comparison.compare(ours.outputs[name][partners], rows[found], 0), problem=None
        )
        for name, rows in due.outputs.items()
    }
    # Stored test data may list a few detections more or fewer than the reference that was sampled.
    unstable = np.resize(noise.unstable, len(due))
    missing = np.setdiff1d(np.arange(len(due)), found)
    unexplained = missing[~unstable[missing]]
    changed = max(len(due), len(ours)) - len(found)
    unseen = math.ceil(UNSEEN_SHARE * unstable.sum())
    if changed > 2 * noise.most_changed or len(unexplained) > unseen:
        problem = (
            f"has other detections than the reference: {len(found)} of its {len(ours)} "
            f"match one of the reference's {len(due)}"
        )
        where = None
        if lacking := [*unexplained, *missing]:
            values = ", ".join(f"{value:.5g}" for value in due.narrow[lacking[0]])
            where = f"the reference's detection {lacking[0]} ({values}), which has no match"
        return {name: replace(d, problem=problem, where=where) for name, d in differences.items()}
    if len(found):
        typical = np.median(gaps, axis=0)
        for column in np.flatnonzero(typical > limits * (1 + _REACH / math.sqrt(len(found)))):
            name = due.column_names[column]
            differences[name] = replace(
                differences[name],
                problem=f"differs from the reference by {typical[column]:.3g} in most detections",
                where=f"column {column - due.column_names.index(name)}",
            )
    return differences

"""The series that are analysed together, as matrices with a row for each series."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]
Mask = NDArray[np.bool_]

MAD_TO_SIGMA = 1.4826

LEAST_NOISE = 0.005
"""No measurement is taken to be steadier than this, however calm its history."""

LARGE = math.log(1.7)
"""A step that is reported at once if it comes with new code. A doubling may measure as this."""

MUCH_LARGER = 1.5
"""A move that is so much larger than another has a cause that the other need not share."""

CERTAIN = 4.5
"""The size, in standard errors, that chance does not reach even among thousands of series."""

RUNS_TO_BE_SURE = 3
"""A level that has lasted so long is no spike."""

FEWEST_TO_POOL = 8
"""The number of series from which they can say something about each other."""


class Context(IntEnum):
    """What changed between a value and the one before it, by rising odds of a real change."""

    NOTHING = 0
    """The commit and the generated code are both the same."""
    SAME_CODE = 1
    SAME_COMMIT = 2
    """The engine reports no hash of its code."""
    UNKNOWN = 3
    """The engine reports no hash of its code, and the commit is new or not known."""
    NEW_CODE = 4
    NEW_ENVIRONMENT = 5


@dataclass(frozen=True, kw_only=True)
class Panel:
    """Rows are aligned at their newest value, and padded on the left. Higher values are worse."""

    values: Floats
    """Logarithms, padded with NaN."""
    runs: Integers
    """The position in time of each value's run, padded with -1."""
    contexts: Integers
    reruns: Mask
    """The values that were measured in order to check the one before."""
    busy: Mask
    """The values that were measured while other work slowed the machine."""
    assumed_noise: Floats
    """For each series, the standard deviation to assume until the history shows the real one."""
    least_noise: Floats
    """For each series, a lower bound on the standard deviation."""
    threshold: float
    """The smallest difference that is worth reporting."""
    timing: bool
    """Whether the machine's state affects the values."""
    sampled: bool = False
    """Whether the values come from samples, and so are largely corrected for a busy machine."""
    of_generated_code: bool = True
    """If not, a commit can change the values and leave the code as it was, as a slow pass does."""
    is_common_level: bool = False
    """Whether the one series is the level that many share, which a lone spike does not move."""

    @property
    def sizeable(self) -> float:
        """Differences below this matter little, so they get less benefit of the doubt."""
        return 2 * self.threshold

    @cached_property
    def lengths(self) -> Integers:
        return np.asarray(np.isfinite(self.values).sum(axis=1))

    @cached_property
    def starts(self) -> Integers:
        """The column of each series' first value."""
        return np.asarray(self.values.shape[1] - self.lengths)

    @cached_property
    def explained(self) -> Mask:
        """Where new code or a new environment is rare enough to be the likely cause of a step."""
        caused = self.contexts >= Context.NEW_CODE
        return np.asarray(caused & (caused.sum(axis=1) <= (self.lengths + 1) / 3)[:, None])


def cancel(first: Floats, second: Floats) -> Mask:
    """Whether two moves are opposite, and neither is twice the size of the other."""
    return np.asarray(np.abs(first + second) < np.abs(first - second) / 3)


def forward_filled(values: Floats) -> Floats:
    """With each NaN replaced by the latest number before it in its row."""
    latest = np.maximum.accumulate(np.isfinite(values) * np.arange(values.shape[1]), axis=1)
    return np.take_along_axis(values, latest, axis=1)


def since_last_value(values: Floats) -> Floats:
    """Each value's difference from the latest number before it in its row, or NaN if none is."""
    differences = np.full(values.shape, np.nan)
    differences[:, 1:] = values[:, 1:] - forward_filled(values)[:, :-1]
    return differences


def median(values: Floats) -> Floats:
    """Along the last axis, ignoring NaNs. On short rows it is far quicker than `np.nanmedian`."""
    ordered = np.sort(values, axis=-1)
    count = np.isfinite(values).sum(axis=-1, keepdims=True)
    lower = np.take_along_axis(ordered, np.maximum(count - 1, 0) // 2, axis=-1)
    upper = np.take_along_axis(ordered, count // 2, axis=-1)
    return np.asarray((lower + upper)[..., 0] / 2)

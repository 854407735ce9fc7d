"""Every rise and fall in a panel's history: its steps, and the sides of its spikes and dips."""

from dataclasses import dataclass

import numpy as np

from reports.detection.panel import Context, Floats, Integers, Mask, Panel, cancel
from reports.detection.segmentation import Segmentation

_DIP_SIGMAS = 5
"""Chance does not make a run this much faster, so such a dip is a short stay at a higher speed."""


@dataclass(frozen=True)
class Edges:
    """Parallel arrays, with an element for each rise or fall."""

    row: Integers
    run: Integers
    size: Floats
    stay: Integers
    """The number of values at the level that a step ends, or in a spike or dip."""
    context: Integers
    busy: Mask
    """The value on its slower side was measured on a busy machine."""
    undone: Mask
    """It is one side of a spike or dip, or a neighbouring step cancels it."""
    is_noise: Mask
    """The generated code did not change, or it was undone and has no known cause."""

    def sized(self, direction: float, least: float, greatest: float) -> Mask:
        """Those that have the sign of `direction`, and lie between two sizes."""
        sizes = np.sign(direction) * self.size
        return np.asarray((least <= sizes) & (sizes <= greatest))


def find_edges(panel: Panel, fit: Segmentation) -> Edges:
    rows, columns = np.nonzero(fit.steps)
    sizes = fit.scan.size[rows, columns]
    follows_step = np.diff(rows, prepend=-1) == 0
    level_starts = np.where(follows_step, np.roll(columns, 1), panel.starts[rows])
    parts = [(rows, columns, sizes, columns - level_starts, _is_undone(sizes, follows_step))]

    for away in (fit.spikes > 0, fit.spikes < -_DIP_SIGMAS * fit.noise[:, None]):
        turns = np.diff(away, axis=1, prepend=False, append=False)
        rows, starts = np.nonzero(turns[:, :-1] & away)
        ends = np.nonzero(turns[:, 1:] & away)[1] + 1
        sizes = (fit.spikes[rows, starts] + fit.spikes[rows, ends - 1]) / 2
        undone = np.ones(len(rows), bool)
        parts += [(rows, starts, sizes, ends - starts, undone)]
        parts += [(rows, ends, -sizes, ends - starts, undone)]

    row, column, size, stay, undone = map(np.concatenate, zip(*parts, strict=True))
    context = panel.contexts[row, column]
    is_noise = (undone & ~panel.explained[row, column]) | (context <= Context.SAME_CODE)
    busy = panel.busy[row, column - (size < 0)] & panel.timing
    return Edges(row, panel.runs[row, column], size, stay, context, busy, undone, is_noise)


def _is_undone(sizes: Floats, follows_step: Mask) -> Mask:
    """Whether the previous or the next step of the same series cancels each step."""
    cancels_previous = follows_step & cancel(sizes, np.roll(sizes, 1))
    return np.asarray(cancels_previous | np.roll(cancels_previous, -1))

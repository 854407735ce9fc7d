"""How often noise takes a series away from its level, and for how long.

Noise looks the same with time reversed: every spike, and every stay at a machine's slower speed,
ends in a fall that mirrors its rise. So the falls in the history show how often noise makes a rise
of some size. Each size is modelled as a Markov chain of two states, with a chance of leaving the
level and a chance of staying away for one more run. Spikes seldom stay, and a slower speed does.
"""

import math

import numpy as np

from reports.detection.edges import find_edges
from reports.detection.panel import (
    FEWEST_TO_POOL,
    MUCH_LARGER,
    RUNS_TO_BE_SURE,
    Context,
    Floats,
    Integers,
    Mask,
    Panel,
)
from reports.detection.segmentation import Segmentation
from reports.detection.step import Step


class Excursions:
    def __init__(self, panel: Panel, fit: Segmentation) -> None:
        self._panel, self._fit = panel, fit
        self._edges = find_edges(panel, fit)
        # The number of runs in which a series could have risen or fallen.
        self._runs = len(np.unique(panel.runs[:, 1:][panel.runs[:, :-1] >= 0]))
        self._has_controls = (panel.contexts <= Context.SAME_CODE).sum() >= FEWEST_TO_POOL
        # Element k counts the places at which a stay of more than k values could have ended.
        stays = np.arange(1, panel.values.shape[1] + 1)
        self._places = np.maximum(panel.lengths - stays[:, None], 0).sum(axis=1).clip(min=1)
        self._spike_rate = np.count_nonzero(fit.spikes > 0) / self._places[0]

    def expected(self, step: Step, least: float | None = None) -> float:
        """How many like rises noise begins in the step's run, and keeps up for as long.

        `least` is the smallest rise to count, in place of the smallest that resembles the step.
        """
        smallest, greatest = self._like_sizes(step)
        panel, edges = self._panel, self._edges
        returns = self._returns(step, least or smallest, greatest)
        if not returns.any():
            return 0

        # A series that is often away would not have stayed calm for as long as this one did, and
        # says little about it. Each return is weighed by the others of its series (Good-Turing).
        counts = np.bincount(edges.row, returns, len(panel.values))
        chances = np.maximum(panel.lengths - 1, 1)
        calm = 0 if counts[step.row] else step.column - panel.starts[step.row] - 1
        away = np.bincount(edges.row, returns * edges.stay, len(panel.values))
        stays_calm = np.exp(-calm * np.maximum(counts - 1, 0) / np.maximum(panel.lengths - away, 1))
        begins = max(counts @ stays_calm / chances.sum(), counts[step.row] / chances[step.row])

        # The length of a stay is geometric. Long ones are seldom seen whole, so runs after the
        # third count half. A spike also goes on when another follows it by chance.
        runs = min(step.stay, (step.stay + RUNS_TO_BE_SURE) // 2)
        reaching = (edges.stay > np.arange(runs)[:, None]) @ returns / self._places[:runs]
        goes_on = reaching[1:].sum() / reaching[:-1].sum() if runs > 1 else 1
        lasts = np.clip(goes_on, self._spike_rate, 1) ** (runs - 1)
        return float(self._fit.exposure[step.place] * begins * lasts)

    def company(self, step: Step) -> Floats:
        """The sizes of the like steps that others took and kept, in the same run and context."""
        edges, (least, greatest) = self._edges, self._like_sizes(step)
        together = (edges.run == self._panel.runs[step.place]) & (edges.row != step.row)
        together &= (edges.context == self._panel.contexts[step.place]) & ~edges.undone
        alike = edges.sized(step.size, least, min(greatest, MUCH_LARGER * abs(step.size)))
        return np.asarray(np.abs(edges.size[together & alike]))

    def own_stays(self, step: Step) -> Integers:
        """The lengths of the like excursions from which the step's series has returned before."""
        edges = self._edges
        earlier = (edges.row == step.row) & (edges.run < self._panel.runs[step.place])
        falls = edges.sized(-step.size, *self._like_sizes(step))
        return np.asarray(edges.stay[earlier & falls & edges.is_noise & self._comparable(step)])

    def seen_under_load(self, step: Step) -> bool:
        """Whether a series has fallen by the step's size when the machine stopped being busy."""
        falls = self._edges.sized(-abs(step.size), *self._like_sizes(step))
        return bool((falls & self._edges.busy).any())

    def _comparable(self, step: Step) -> Mask:
        """What other work did to a busy machine does not excuse a rise on an idle one."""
        return ~self._edges.busy | (step.size < 0) | self._panel.busy[step.row, step.column :].any()

    def _returns(self, step: Step, least: float, greatest: float) -> Floats:
        """How far each edge counts, from 0 to 1, as the end of an excursion between those sizes."""
        edges, run, runs = self._edges, self._panel.runs[step.place], self._runs
        others = edges.row != step.row
        falls = edges.sized(-step.size, least, greatest) & (others | (edges.run < run))
        falls &= self._comparable(step)
        if self._has_controls:  # Unchanged code shows the noise, so a gain from new code is real.
            falls &= edges.is_noise | (edges.context < Context.NEW_CODE)

        # A fall that follows no rise is a gain, or ends an excursion that the history began in.
        # Noise rises as often as it falls, so such falls count as far as other rises match them.
        rises = edges.sized(step.size, least, greatest) & others
        matched = rises.sum() if runs == 1 else (rises & (edges.run != run)).sum() / (1 - 1 / runs)
        known = falls & edges.is_noise
        share = np.clip((matched - known.sum()) / max((falls & ~known).sum(), 1), 0, 1)
        returns = np.where(known, 1, falls * share)
        if runs == 1:
            return returns

        # Noise recurs, whereas one fix makes many series fall in the same run. So no run counts for
        # more than the next. A single event excuses only a step that is both young and modest.
        by_run = np.bincount(edges.run, returns, minlength=2)
        most = max(np.sort(by_run)[-2], 0 if step.is_large or step.has_lasted else 1)
        return np.asarray(returns * (np.minimum(by_run, most) / by_run.clip(min=1e-9))[edges.run])

    def _like_sizes(self, step: Step) -> tuple[float, float]:
        """The least and the greatest size of a move that resembles the step."""
        size = abs(step.size)
        if step.stay >= RUNS_TO_BE_SURE:
            return 0.8 * size, max(1.2 * size, size + 2 * step.error)
        # A young step may be a spike of any height, and one with no cause may well set a record.
        return 0.8 * size if self._panel.explained[step.place] else size / MUCH_LARGER, math.inf

"""Decides from interleaved timings whether a candidate is slower than its base.

There are two kinds of noise. A busy machine disturbs single calls, and interleaving cancels most of
that. And each process has a speed of its own, from where its code and data happen to lie in memory,
which no number of calls averages out. So the unit of evidence is the round: a fresh process for
each side, taking turns. The rounds' ratios are the independent samples.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

Turns = Sequence[tuple[float, float]]
"""One round: the base's and the candidate's milliseconds, in turns that followed each other."""

FEWEST_ROUNDS = 3
FEWEST_TURNS = 4

_QUIET_SHARE = 1 / 3
"""Only the quickest turns count. Both sides' times rank a turn, so this favours neither."""

_SIGMAS = 3.0
_PRIOR_NOISE, _PRIOR_ROUNDS = 0.02, 2
"""The rounds' noise is estimated as if two more had shown 2%. Three alone can agree by chance."""

_NEGLIGIBLE_MS = 0.005
_UNMISTAKABLE = math.log(1.5)
"""A change that every round shows to be this large is settled, however much they differ."""

_PRECISE_ROUND = 0.005


class Speed(StrEnum):
    SLOWER = "slower"
    FASTER = "faster"
    SAME = "same"
    UNSETTLED = "unsettled"


@dataclass(frozen=True, kw_only=True)
class Timing:
    speed: Speed
    base_ms: float
    ratio: float
    """The candidate's time over the base's."""
    low: float
    high: float
    """The ratios between which the true one lies, by three standard errors."""
    rounds: int
    turns: int

    @property
    def candidate_ms(self) -> float:
        return float(f"{self.base_ms * self.ratio:.5g}")

    @classmethod
    def of(cls, rounds: Sequence[Turns], threshold: float) -> Self:
        """`threshold` is the smallest ratio that matters, such as 1.05."""
        quiet = [_quiet(turns) for turns in rounds]
        ratios = [statistics.median(_log_ratios(turns)) for turns in quiet]
        base_ms = statistics.median(statistics.median(a for a, _ in turns) for turns in quiet)
        centre, margin = statistics.median(ratios), _SIGMAS * _standard_error(ratios)
        least = max(math.log(threshold), math.log1p(_NEGLIGIBLE_MS / max(base_ms, 1e-9)))
        size = abs(centre)
        unmistakable = all(each * math.copysign(1, centre) > _UNMISTAKABLE for each in ratios)
        if len(rounds) < FEWEST_ROUNDS:
            speed = Speed.UNSETTLED
        elif size > least and (size - margin > least / 2 or unmistakable):
            speed = Speed.SLOWER if centre > 0 else Speed.FASTER
        else:
            speed = Speed.SAME if size + margin < least else Speed.UNSETTLED
        return cls(
            speed=speed,
            base_ms=float(f"{base_ms:.5g}"),
            ratio=math.exp(centre),
            low=math.exp(centre - margin),
            high=math.exp(centre + margin),
            rounds=len(rounds),
            turns=sum(map(len, rounds)),
        )


def is_precise(turns: Turns) -> bool:
    """Whether more turns of these two processes would add little."""
    ratios = _log_ratios(_quiet(turns))
    return len(ratios) >= 5 and _spread(ratios) / math.sqrt(len(ratios)) < _PRECISE_ROUND


def _quiet(turns: Turns) -> Turns:
    count = max(math.ceil(len(turns) * _QUIET_SHARE), 2)
    return sorted(turns, key=math.prod)[:count]


def _log_ratios(turns: Turns) -> list[float]:
    return [math.log(max(b, 1e-9) / max(a, 1e-9)) for a, b in turns]


def _spread(values: Sequence[float]) -> float:
    """A standard deviation that one wild value moves little: from the mean absolute deviation."""
    centre = statistics.median(values)
    deviations = sum(abs(value - centre) for value in values)
    return math.sqrt(math.pi / 2) * deviations / max(len(values) - 1, 1)


def _standard_error(ratios: Sequence[float]) -> float:
    """Of their median, which is noisier than a mean by the square root of pi / 2."""
    freedom = len(ratios) - 1
    pooled = _PRIOR_ROUNDS * _PRIOR_NOISE**2 + freedom * _spread(ratios) ** 2
    return math.sqrt(math.pi / 2 * pooled / (_PRIOR_ROUNDS + freedom) / len(ratios))

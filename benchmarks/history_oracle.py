"""The best that any test could do on the hardest histories of `history.py`.

python benchmarks/history_oracle.py

The oracle is told the distribution of the noise, and the size and the run of the step. Only each
series' level is unknown to it. By the Neyman-Pearson lemma, no test of a series finds more steps
than its likelihood ratio does at the same rate of false alarms.
"""

import math
from dataclasses import dataclass

import numpy as np

from benchmarks.history import NOISES, SIGMA

SAMPLES = 10_000
LEVELS = np.arange(-0.8, 0.3, 0.005)
ERRORS = np.arange(-1.5, 2.5, 0.001)
"""The distances from the level, in logarithms, at which the noise's density is tabulated."""


def normal(mean: float, sigma: float) -> np.ndarray:
    return np.exp(-(((ERRORS - mean) / sigma) ** 2) / 2) / (sigma * math.sqrt(2 * math.pi))


_SPIKE = np.mean([normal(math.log(ratio), SIGMA) for ratio in np.linspace(1.2, 2, 200)], axis=0)
DENSITIES = {
    "independent": [normal(0, SIGMA)],
    "two_speed": [normal(0, 0.01), normal(0.06, 0.01)],
    "spiky": [0.98 * normal(0, SIGMA) + 0.02 * _SPIKE],
}
"""For each kind of noise, its density in each of the states between which it switches."""
SWITCH = 0.2


@dataclass(frozen=True)
class Case:
    noise: str
    runs: int
    calm: int
    """The series that did not change, and that no hash of their code clears."""
    ratio: float = 1.15
    age: int = 3


CASES = [
    *(Case(noise, 5, calm) for noise in DENSITIES for calm in (4, 30, 299)),
    *(Case("two_speed", 15, calm) for calm in (500, 4999)),
    *(Case("spiky", runs, 500, ratio=2, age=1) for runs in (2, 15)),
]


def likelihood(logs: np.ndarray, noise: str) -> np.ndarray:
    """Of each row as noise around an unknown level, by the forward algorithm."""
    forward = np.ones((len(DENSITIES[noise]), len(logs), len(LEVELS)))
    for values in logs.T:
        densities = [np.interp(values[:, None] - LEVELS, ERRORS, each) for each in DENSITIES[noise]]
        forward = ((1 - SWITCH) * forward + SWITCH * forward[::-1]) * densities
    return np.asarray(forward.sum(axis=(0, 2)))


def risks(case: Case) -> np.ndarray:
    """The chance of two or more false alarms in a history, by the number of steps found."""
    noise = NOISES[case.noise](np.random.default_rng(0), (SAMPLES, case.runs))
    step = math.log(case.ratio) * (np.arange(case.runs) >= case.runs - case.age)
    odds_against = likelihood(noise + step, case.noise) / likelihood(noise, case.noise)
    # Importance sampling: series that have a step, weighted so, stand for those that have none.
    rate = np.minimum(np.sort(odds_against).cumsum() / SAMPLES, 1)
    return np.asarray(1 - (1 - rate) ** (case.calm - 1) * (1 + (case.calm - 1) * rate))


def main() -> None:
    table = [["noise", "runs", "calm series", "step", "found at 1% risk", "risk at 95% found"]]
    for case in CASES:
        risk = risks(case)
        figures = f"{np.mean(risk <= 0.01):.1%}", f"{risk[int(0.95 * SAMPLES)]:.1%}"
        table.append([case.noise, str(case.runs), str(case.calm), f"{case.ratio}x", *figures])
    for row in table:
        print("".join(f"{cell:<18}" for cell in row).rstrip())
    print("The risk is the share of histories that have more than one false alarm.")


if __name__ == "__main__":
    main()

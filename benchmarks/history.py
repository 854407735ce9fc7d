"""The regression gate as a detector: its misses and false alarms on simulated histories.

python benchmarks/history.py [--seeds 1] [--first-seed 0] [--noise KIND] [--largest 5000]
    [--longest 200] [--jobs 1] [--verbose]

Each history goes through the detector of `farm report`, with its last seven runs as the window.
`history_oracle.py` gives the best that any test could do, `history_cost.py` measures the time that
reports take, and `real_timings.py` uses real timings.
"""

import argparse
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from reports.detection.panel import LEAST_NOISE, Context, Panel
from reports.detection.shifts import Detector
from reports.metrics import METRICS, Kind

Shape = tuple[int, int]
SIGMA = 0.03
WINDOW = 7


def independent(random: np.random.Generator, shape: Shape) -> np.ndarray:
    return random.normal(0, SIGMA, shape)


def wandering(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """Each run's noise is correlated 0.9 with that of the run before."""
    logs = independent(random, shape)
    for run in range(1, shape[1]):
        logs[:, run] = 0.9 * logs[:, run - 1] + math.sqrt(1 - 0.9**2) * logs[:, run]
    return logs


def two_speed(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """Every series switches between two speeds that are 6% apart, in a fifth of its runs."""
    return random.normal(0, 0.01, shape) + 0.06 * _switching(random, shape)


def far_speeds(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """A fifth of the series switch between two speeds that are 30% apart."""
    switches = random.random((shape[0], 1)) < 0.2
    return random.normal(0, 0.02, shape) + switches * math.log(1.3) * _switching(random, shape)


def spiky(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """One value in fifty is 1.2 to 2 times too slow."""
    spikes = (random.random(shape) < 0.02) * np.log(random.uniform(1.2, 2, shape))
    return independent(random, shape) + spikes


def shared(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """Half of the variance is the machine's, which wanders and affects all series alike."""
    return (independent(random, shape) + wandering(random, (1, shape[1]))) / math.sqrt(2)


def mixed(random: np.random.Generator, shape: Shape) -> np.ndarray:
    """Each series has one of the other kinds of noise, at its own scale."""
    kinds = np.array([kind(random, shape) for kind in (independent, wandering, two_speed, spiky)])
    chosen = kinds[random.integers(len(kinds), size=shape[0]), np.arange(shape[0])]
    return chosen * random.uniform(0.4, 1.1, (shape[0], 1))


def _switching(random: np.random.Generator, shape: Shape) -> np.ndarray:
    start = random.integers(2, size=(shape[0], 1))
    return (start + np.cumsum(random.random(shape) < 0.2, axis=1)) % 2


NOISES: dict[str, Callable[[np.random.Generator, Shape], np.ndarray]] = {
    kind.__name__: kind
    for kind in (independent, wandering, two_speed, far_speeds, spiky, shared, mixed)
}
SHARES = {"none": 0.0, "one": 1e-9, "some": 0.1, "all": 1.0}
"""The share of the series that change, rounded up."""

CODE = ("exact", "churning", "unhashed")
"""The generated code changes only with a step; also in a tenth of all runs; or has no hash."""


@dataclass(frozen=True, kw_only=True)
class Scenario:
    noise: str
    series: int
    runs: int
    changed: str = "none"
    ratio: float = 1.15
    age: int = 3
    """The number of runs since the step, its first included."""
    code: str = "exact"
    seed: int = 0


@dataclass(frozen=True)
class Outcome:
    planted: int
    found: int
    false_alarms: int


@dataclass(frozen=True)
class History:
    """Matrices with a row for each series and a column for each run."""

    latency_ms: np.ndarray
    new_code: np.ndarray | None
    """None for an engine that reports no hash of its code."""
    slowed: set[int]

    def outcome(self, regressed: set[int]) -> Outcome:
        return Outcome(len(self.slowed), len(regressed & self.slowed), len(regressed - self.slowed))


def simulate(scenario: Scenario) -> History:
    random = np.random.default_rng(list(repr(scenario).encode()))
    shape = series, runs = scenario.series, scenario.runs
    slowed = random.permutation(series)[: math.ceil(SHARES[scenario.changed] * series)]
    step = np.zeros(shape, bool)
    step[slowed, max(runs - scenario.age, 0)] = True
    logs = random.normal(2, 1, (series, 1)) + NOISES[scenario.noise](random, shape)
    logs += math.log(scenario.ratio) * step.cumsum(axis=1)
    new_code = step | (random.random(shape) < 0.1 * (scenario.code == "churning"))
    hashed = scenario.code != "unhashed"
    return History(np.exp(logs), new_code if hashed else None, set(slowed.tolist()))


def as_panel(history: History) -> Panel:
    """As a report lays the history out, where every run has a commit of its own."""
    metric, shape = METRICS[Kind.LATENCY], history.latency_ms.shape
    contexts = np.full(shape, Context.UNKNOWN)
    if history.new_code is not None:
        contexts = np.where(history.new_code, Context.NEW_CODE, Context.SAME_CODE)
    return Panel(
        values=np.log(history.latency_ms),
        runs=np.tile(np.arange(shape[1]), (shape[0], 1)),
        contexts=contexts,
        reruns=np.zeros(shape, bool),
        busy=np.zeros(shape, bool),
        assumed_noise=np.full(shape[0], metric.noise.relative),
        least_noise=np.full(shape[0], LEAST_NOISE),
        threshold=math.log(metric.threshold),
        timing=True,
    )


def evaluate(scenario: Scenario) -> Outcome:
    history = simulate(scenario)
    opens = np.full(scenario.series, max(scenario.runs - WINDOW, 1))
    shifts = Detector(as_panel(history)).shifts(opens)
    return history.outcome({row for row, s in shifts.items() if s.size > 0 and not s.doubt})


def scenarios(noises: list[str], largest: int, longest: int, seeds: range) -> Iterator[Scenario]:
    sizes = [(1, 2), (1, 10), (1, 200), (5, 5), (5, 40), (40, 2), (40, 10), (40, 200)]
    sizes += [(300, 5), (300, 40), (5000, 2), (5000, 15)]
    for noise, (series, runs), code, seed in itertools.product(noises, sizes, CODE, seeds):
        if series > largest or runs > longest:
            continue
        calm = Scenario(noise=noise, series=series, runs=runs, code=code, seed=seed)
        yield calm
        for changed in ("one", "some", "all") if series > 5 else ("one", "all"):
            if runs >= 5:
                yield replace(calm, changed=changed)
            if code != "unhashed":
                yield replace(calm, changed=changed, ratio=2, age=1)


def _found(outcomes: list[tuple[Scenario, Outcome]], ratio: float, short: bool | None) -> str:
    """The share of steps found, averaged over histories so that a large one counts no more."""
    shares = [
        outcome.found / outcome.planted
        for scenario, outcome in outcomes
        if outcome.planted and scenario.ratio == ratio and short in (None, scenario.runs < 10)
    ]
    return f"{np.mean(shares):.1%}" if shares else "-"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--noise", action="append", choices=NOISES)
    parser.add_argument("--largest", type=int, default=5000, help="The most series in a history.")
    parser.add_argument("--longest", type=int, default=200, help="The most runs in a history.")
    parser.add_argument("--jobs", type=int, default=1, help="The number of processes.")
    parser.add_argument("--verbose", action="store_true", help="List the histories that go wrong.")
    options = parser.parse_args()

    groups: dict[tuple[str, bool], list[tuple[Scenario, Outcome]]] = defaultdict(list)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    every = list(scenarios(options.noise or list(NOISES), options.largest, options.longest, seeds))
    with ProcessPoolExecutor(options.jobs) as pool:
        evaluated = list(zip(every, pool.map(evaluate, every), strict=True))
    for scenario, outcome in evaluated:
        groups[scenario.noise, scenario.code != "unhashed"].append((scenario, outcome))
        if options.verbose and (outcome.false_alarms > 1 or outcome.found < 0.95 * outcome.planted):
            print(*vars(scenario).values(), outcome, flush=True)

    header = ["noise", "hashes", "histories", "15%, 10+ runs", "15%, 5 runs", "2x at once"]
    table = [[*header, "1 false alarm", "more"]]
    rows = {(noise, "yes" if hashed else "no"): each for (noise, hashed), each in groups.items()}
    for labels, outcomes in (rows | {("all", "both"): evaluated}).items():
        alarms = [min(outcome.false_alarms, 2) for _, outcome in outcomes]
        found = [_found(outcomes, *each) for each in ((1.15, False), (1.15, True), (2, None))]
        counts = [alarms.count(1), alarms.count(2)]
        table.append([*labels, len(outcomes), *found, *counts])
    for row in table:
        print("".join(f"{cell:<15}" for cell in row).rstrip())


if __name__ == "__main__":
    main()

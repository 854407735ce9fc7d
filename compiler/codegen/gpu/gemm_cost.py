"""Estimates how long a GEMM takes with a configuration, and picks a few to cover open sizes."""

import dataclasses
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from compiler.codegen.family import Variant
from compiler.codegen.gpu.gemm_configs import GemmConfig
from compiler.hardware.architectures import Architecture, MmaKind
from compiler.ir import dims
from compiler.ir.dims import Bindings, Dim
from compiler.ir.gemm import Gemm
from compiler.ir.types import DType

_MOST_VARIANTS = 3
_ROWS_TRIED = [1 << n for n in range(4, 19)]
_TYPICAL_SIZE = 128
"""Stands for each open size. A wrong guess costs only time."""


@dataclass(frozen=True)
class Problem:
    """All that a GEMM's cost depends on, with a guess for each open size."""

    dtype: DType
    batches: int
    m: int
    n: int
    k: int

    @classmethod
    def of(cls, gemm: Gemm) -> Self:
        batches, m, n, k = map(_guess, (gemm.batches, gemm.m, gemm.n, gemm.k))
        return cls(gemm.dtype, batches, m, n, k)


def _guess(dim: Dim) -> int:
    sizes = Bindings()
    for symbol in dims.symbols_of(dim):
        sizes.bind(symbol, _TYPICAL_SIZE)
    return max(sizes(dim), 1)


def cycles(problem: Problem, config: GemmConfig, architecture: Architecture) -> float:
    """The time of one multiprocessor: the work of its blocks adds up, and their stalls overlap.

    The rates come from the hardware table. They and the constants here are a least-squares fit to
    `benchmarks/tilings.py` on an H100.
    """
    c, mma = config, architecture.mma_of(config.mma, problem.dtype.name)
    blocks = problem.batches * -(-problem.m // c.tile_m) * -(-problem.n // c.tile_n)
    waves, k_tiles = -(-blocks // architecture.multiprocessors), c.k_tiles(problem.k, problem.dtype)
    area, threads = c.tile_m * c.tile_n, c.threads(architecture)

    loading = c.stage_bytes / architecture.load_bytes_per_cycle
    fragment_bytes = (c.tile_m * c.warps_n + c.tile_n * c.warps_m) * c.tile_k_bytes
    products = area * c.tile_k_bytes // problem.dtype.itemsize
    multiplying = products / mma.products_per_cycle + fragment_bytes / mma.shared_bytes_per_cycle
    epilogue = 0.08 * area * c.warps_k
    work = k_tiles * (math.hypot(loading, multiplying) + 0.4 * threads) + epilogue + 60

    stall = 85 * (1 - c.mma_in_flight) + 256 / (c.stages - 1 - c.mma_in_flight)
    stalls = k_tiles * stall + 22 * area / threads
    resident = min(_occupancy(problem.dtype, c, architecture), waves)
    return waves * work + -(-waves // resident) * stalls / math.sqrt(resident) + 2500


def _occupancy(dtype: DType, config: GemmConfig, architecture: Architecture) -> int:
    """The blocks that a multiprocessor holds at once."""
    threads = config.threads(architecture)
    accumulators = config.accumulators_per_thread(architecture)
    registers = min(accumulators * (2 if config.mma is MmaKind.SIMT else 1) + 56, 255)
    limits = (
        architecture.shared_bytes // (config.shared_bytes(dtype) + 1024),
        architecture.resident_threads // threads,
        architecture.registers // (threads * registers),
    )
    return max(min(limits), 1)


def variants_by_rows(
    gemm: Gemm, configs: tuple[GemmConfig, ...], architecture: Architecture
) -> list[Variant[GemmConfig]]:
    """The cheapest configuration or, if the number of rows is open, one for each range of it."""
    problem = Problem.of(gemm)
    if isinstance(gemm.m * gemm.batches, int):
        return [Variant(_winners((problem,), configs, architecture)[0])]
    if gemm.batch_shape and not isinstance(gemm.batches, int):
        rows = gemm.batches * gemm.m
        cases = [dataclasses.replace(problem, batches=max(n // problem.m, 1)) for n in _ROWS_TRIED]
    else:
        rows, cases = gemm.m, [dataclasses.replace(problem, m=n) for n in _ROWS_TRIED]
    ranked = tuple(sorted(configs, key=lambda config: cycles(problem, config, architecture)))
    winners = _winners(tuple(cases), ranked, architecture)
    flags: dict[GemmConfig, Dim] = {}
    reached: Dim = 1
    for i, config in enumerate(winners):
        if i + 1 == len(winners) or winners[i + 1] != config:
            beyond = dims.if_less(_ROWS_TRIED[i] * 3 // 2, rows) if i + 1 < len(winners) else 0
            flags[config], reached = flags.get(config, 0) + reached - beyond, beyond
    return [Variant(config, flag) for config, flag in flags.items() if flag != 0]


@lru_cache
def _winners(
    cases: tuple[Problem, ...], configs: tuple[GemmConfig, ...], architecture: Architecture
) -> tuple[GemmConfig, ...]:
    """For each case, the quickest of the few configurations that are worth building."""
    costs = {c: [cycles(case, c, architecture) for case in cases] for c in configs}
    kept = _best_few(costs)
    return tuple(min(kept, key=lambda c: costs[c][i]) for i in range(len(cases)))


def _best_few(costs: dict[GemmConfig, list[float]]) -> list[GemmConfig]:
    """Adds configurations one by one, while each makes the choice clearly better over all cases."""
    logs = {config: [math.log(each) for each in row] for config, row in costs.items()}
    kept = [min(logs, key=lambda config: sum(logs[config]))]
    least = logs[kept[0]]
    while len(kept) < _MOST_VARIANTS:
        totals = {config: sum(map(min, least, row)) for config, row in logs.items()}
        best = min(totals, key=totals.__getitem__)
        if sum(least) - totals[best] < 0.5:
            break
        kept.append(best)
        least = list(map(min, least, logs[best]))
    return kept

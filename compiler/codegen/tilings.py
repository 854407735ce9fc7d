"""Chooses the tile of a GPU's matrix product, from its shape and the card."""

import dataclasses
import math
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir.dims import Bindings, Dim
from compiler.ir.gemm import Gemm
from compiler.ir.types import F16, F32, DType, arithmetic_type

_MOST_VARIANTS = 3
_ROWS_TRIED = [1 << n for n in range(4, 19)]
_TYPICAL_SIZE = 128


class Sums(StrEnum):
    """The classes in `kernels/gpu/` that multiply tiles."""

    PLAIN = "PlainSums"
    MATRIX = "MatrixSums"
    GROUP = "GroupSums"


@dataclass(frozen=True)
class Tiling:
    """The arguments of `Tiling` in `kernels/gpu/gemm.h`."""

    sums: Sums
    rows: int
    columns: int
    down: int
    across: int
    deep: int
    row_bytes: int
    stages: int
    lag: int = 0

    def threads(self, architecture: Architecture) -> int:
        team = architecture.warp_size * (4 if self.sums is Sums.GROUP else 1)
        return self.down * self.across * self.deep * team

    def sums_per_thread(self, architecture: Architecture) -> int:
        return self.rows * self.columns * self.deep // self.threads(architecture)

    def shared_bytes(self, dtype: DType) -> int:
        pipeline = self.stages * (self.rows + self.columns) * self.row_bytes
        sums = self.deep * self.rows * (self.columns + 8)
        return max(pipeline, sums * arithmetic_type(dtype).itemsize)

    def __str__(self) -> str:
        return f"Tiling<{', '.join(map(str, dataclasses.astuple(self)))}>"


@dataclass(frozen=True)
class _Sizes:
    """All that a choice depends on, so that a model's like layers share one. Open sizes are
    guessed."""

    dtype: DType
    batches: int
    rows: int
    columns: int
    depth: int
    is_depth_known: bool

    @classmethod
    def of(cls, gemm: Gemm) -> "_Sizes":
        sizes = gemm.batches, gemm.m, gemm.n, gemm.k
        batches, rows, columns, depth = map(_guess, sizes)
        return cls(gemm.dtype, batches, rows, columns, depth, isinstance(gemm.k, int))

    def steps(self, tiling: Tiling) -> int:
        return -(-self.depth * self.dtype.itemsize // tiling.row_bytes)


_RATES = {Sums.PLAIN: (104, 81), Sums.MATRIX: (2700, 168), Sums.GROUP: (6100, 114)}
"""Products, and bytes of shared memory, in a cycle."""

_TILINGS = (
    Tiling(Sums.GROUP, 128, 256, 2, 1, 1, 128, 4, 1),
    Tiling(Sums.GROUP, 128, 192, 2, 1, 1, 128, 5, 1),
    Tiling(Sums.GROUP, 192, 192, 3, 1, 1, 128, 4, 1),
    Tiling(Sums.GROUP, 192, 128, 3, 1, 1, 128, 5, 1),
    Tiling(Sums.GROUP, 128, 128, 2, 1, 1, 128, 6, 1),
    Tiling(Sums.GROUP, 128, 128, 2, 1, 1, 128, 3),
    Tiling(Sums.GROUP, 128, 64, 2, 1, 1, 128, 8, 1),
    Tiling(Sums.GROUP, 64, 64, 1, 1, 2, 128, 6, 1),
    Tiling(Sums.GROUP, 64, 64, 1, 1, 1, 128, 3),
    Tiling(Sums.GROUP, 128, 96, 2, 1, 1, 128, 4),
    Tiling(Sums.GROUP, 128, 64, 2, 1, 1, 128, 4),
    Tiling(Sums.GROUP, 128, 32, 2, 1, 1, 128, 4),
    Tiling(Sums.GROUP, 64, 128, 1, 1, 1, 128, 4),
    Tiling(Sums.GROUP, 64, 96, 1, 1, 1, 128, 5),
    Tiling(Sums.GROUP, 64, 64, 1, 1, 1, 128, 6),
    Tiling(Sums.GROUP, 64, 32, 1, 1, 1, 128, 8),
    Tiling(Sums.MATRIX, 128, 128, 2, 4, 1, 128, 3),
    Tiling(Sums.MATRIX, 128, 64, 2, 2, 1, 128, 3),
    Tiling(Sums.MATRIX, 128, 32, 4, 1, 1, 128, 3),
    Tiling(Sums.MATRIX, 128, 16, 4, 1, 1, 128, 3),
    Tiling(Sums.MATRIX, 64, 64, 2, 2, 1, 128, 4),
    Tiling(Sums.MATRIX, 64, 48, 2, 1, 4, 256, 4),
    Tiling(Sums.MATRIX, 64, 32, 2, 1, 4, 256, 4),
    Tiling(Sums.MATRIX, 32, 48, 1, 1, 8, 512, 4),
    Tiling(Sums.MATRIX, 32, 32, 2, 2, 1, 128, 6),
    Tiling(Sums.MATRIX, 32, 32, 1, 1, 4, 256, 6),
    Tiling(Sums.MATRIX, 32, 32, 1, 1, 8, 512, 3),
    Tiling(Sums.MATRIX, 16, 32, 1, 1, 8, 512, 4),
    Tiling(Sums.MATRIX, 16, 16, 1, 1, 8, 512, 6),
    Tiling(Sums.PLAIN, 128, 192, 2, 4, 1, 128, 3),
    Tiling(Sums.PLAIN, 128, 128, 2, 2, 1, 128, 3),
    Tiling(Sums.PLAIN, 128, 96, 4, 2, 1, 128, 3),
    Tiling(Sums.PLAIN, 128, 64, 4, 1, 1, 128, 3),
    Tiling(Sums.PLAIN, 128, 32, 4, 1, 1, 128, 3),
    Tiling(Sums.PLAIN, 64, 64, 2, 1, 4, 256, 3),
    Tiling(Sums.PLAIN, 64, 64, 2, 2, 1, 128, 3),
    Tiling(Sums.PLAIN, 64, 48, 2, 1, 4, 256, 3),
    Tiling(Sums.PLAIN, 64, 32, 2, 1, 4, 256, 3),
    Tiling(Sums.PLAIN, 32, 48, 1, 1, 8, 256, 4),
    Tiling(Sums.PLAIN, 32, 32, 1, 1, 8, 256, 4),
    Tiling(Sums.PLAIN, 32, 24, 1, 1, 8, 256, 4),
    Tiling(Sums.PLAIN, 16, 32, 1, 1, 8, 512, 3),
    Tiling(Sums.PLAIN, 16, 16, 1, 1, 8, 512, 3),
)


def on_offer(architecture: Architecture, dtype: DType) -> list[Tiling]:
    """The tilings that use the card's quickest way to multiply this type."""
    if dtype == F16 and architecture.matrix_cores:
        usable = [Sums.MATRIX, *[Sums.GROUP] * architecture.warpgroups]
    else:
        usable = [Sums.MATRIX if dtype == F32 and architecture.fp32_matrix_cores else Sums.PLAIN]
    return [tiling for tiling in _TILINGS if tiling.sums in usable]


def choose_tilings(architecture: Architecture, gemm: Gemm, lanes: int) -> list[tuple[Tiling, Dim]]:
    """Each tiling with a flag that is 1 for the sizes at which it is the one to launch."""
    sizes = _Sizes.of(gemm)
    options = _ranked(architecture, sizes, lanes)
    if isinstance(gemm.m * gemm.batches, int):
        return [(options[0], 1)]
    if gemm.batch_shape and not isinstance(gemm.batches, int):
        measure = gemm.batches * gemm.m
        cases = [dataclasses.replace(sizes, batches=max(n // sizes.rows, 1)) for n in _ROWS_TRIED]
    else:
        measure, cases = gemm.m, [dataclasses.replace(sizes, rows=n) for n in _ROWS_TRIED]
    winners = _winners(architecture, options, tuple(cases))
    flags: dict[Tiling, Dim] = {}
    reached: Dim = 1
    for i, tiling in enumerate(winners):
        if i + 1 == len(winners) or winners[i + 1] != tiling:
            beyond = dims.if_less(_ROWS_TRIED[i] * 3 // 2, measure) if i + 1 < len(winners) else 0
            flags[tiling], reached = flags.get(tiling, 0) + reached - beyond, beyond
    return [(tiling, flag) for tiling, flag in flags.items() if flag != 0]


def ranked(architecture: Architecture, gemm: Gemm, lanes: int) -> tuple[Tiling, ...]:
    """The tilings that fit, the quickest first."""
    return _ranked(architecture, _Sizes.of(gemm), lanes)


@lru_cache
def _ranked(architecture: Architecture, sizes: _Sizes, lanes: int) -> tuple[Tiling, ...]:
    options = _options(architecture, sizes, lanes)
    return tuple(sorted(options, key=lambda t: _cycles(architecture, sizes, t)))


@lru_cache
def _winners(
    architecture: Architecture, options: tuple[Tiling, ...], cases: tuple[_Sizes, ...]
) -> tuple[Tiling, ...]:
    """For each case, the quickest of the few tilings that are worth building."""
    costs = {t: [_cycles(architecture, case, t) for case in cases] for t in options}
    kept = _best_few(costs)
    return tuple(min(kept, key=lambda t: costs[t][i]) for i in range(len(cases)))


def _best_few(costs: dict[Tiling, list[float]]) -> list[Tiling]:
    """Add tilings one by one, while each makes the choice clearly better over all sizes."""

    def total(tilings: list[Tiling]) -> float:
        return sum(math.log(min(each)) for each in zip(*(costs[t] for t in tilings), strict=True))

    kept = [min(costs, key=lambda t: total([t]))]
    while len(kept) < _MOST_VARIANTS:
        best = min(costs, key=lambda t: total([*kept, t]))
        if total(kept) - total([*kept, best]) < 0.5:
            break
        kept.append(best)
    return kept


def _guess(dim: Dim) -> int:
    sizes = Bindings()
    for symbol in dims.symbols_of(dim):
        sizes.bind(symbol, _TYPICAL_SIZE)
    return max(sizes(dim), 1)


def _options(architecture: Architecture, sizes: _Sizes, lanes: int) -> list[Tiling]:
    """The tilings that fit the card, each with no more stages than it can hold and use."""
    options = []
    for tiling in on_offer(architecture, sizes.dtype):
        stages, fewest = tiling.stages, 2 + tiling.lag
        if sizes.is_depth_known:
            stages = min(stages, sizes.steps(tiling) + 1 + tiling.lag)
        fitting = architecture.shared_bytes // ((tiling.rows + tiling.columns) * tiling.row_bytes)
        tiling = dataclasses.replace(tiling, stages=max(min(stages, fitting), fewest))
        step_bytes = 16 * (1 if tiling.sums is Sums.PLAIN else sizes.dtype.itemsize)
        if (
            tiling.shared_bytes(sizes.dtype) <= architecture.shared_bytes
            and tiling.row_bytes // tiling.deep >= step_bytes
            and tiling.columns // lanes <= tiling.threads(architecture)
        ):
            options.append(tiling)
    return options


def _cycles(architecture: Architecture, sizes: _Sizes, tiling: Tiling) -> float:
    """A multiprocessor's time: its blocks' work adds up, and their waiting overlaps.

    The constants are a least-squares fit to `benchmarks/tilings.py` on an H100. Other cards share
    them, and differ only in how many multiprocessors and how much shared memory they have.
    """
    blocks = sizes.batches * -(-sizes.rows // tiling.rows) * -(-sizes.columns // tiling.columns)
    turns, steps = -(-blocks // architecture.multiprocessors), sizes.steps(tiling)
    area, threads = tiling.rows * tiling.columns, tiling.threads(architecture)
    products_a_cycle, bytes_a_cycle = _RATES[tiling.sums]

    fetching = (tiling.rows + tiling.columns) * tiling.row_bytes / 90
    reread = (tiling.rows * tiling.across + tiling.columns * tiling.down) * tiling.row_bytes
    products = area * tiling.row_bytes // sizes.dtype.itemsize
    step = math.hypot(fetching, products / products_a_cycle + reread / bytes_a_cycle)
    work = steps * (step + 0.4 * threads) + 0.08 * area * tiling.deep + 60

    stall = 85 * (1 - tiling.lag) + 256 / (tiling.stages - 1 - tiling.lag)
    waiting = steps * stall + 22 * area / threads
    together = min(_resident_blocks(architecture, sizes.dtype, tiling), turns)
    return turns * work + -(-turns // together) * waiting / math.sqrt(together) + 2500


def _resident_blocks(architecture: Architecture, dtype: DType, tiling: Tiling) -> int:
    threads, sums = tiling.threads(architecture), tiling.sums_per_thread(architecture)
    registers = min(sums * (2 if tiling.sums is Sums.PLAIN else 1) + 56, 255)
    by_memory = architecture.shared_bytes // (tiling.shared_bytes(dtype) + 1024)
    return max(min(by_memory, 2048 // threads, 65536 // (threads * registers)), 1)

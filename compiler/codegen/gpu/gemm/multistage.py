"""The tiled GEMM of cards with asynchronous copies, which are NVIDIA's.

Its main loop is `Multistage` in `kernels/gpu/gemm/main_loop.h`.
"""

import math
from dataclasses import dataclass

from compiler.codegen.family import varied
from compiler.codegen.gpu.gemm.problem import Problem
from compiler.codegen.gpu.gemm.tiled import TiledConfig, accumulator_words
from compiler.hardware.architectures import CHUNK_BYTES, Architecture, Mma, MmaKind
from compiler.ir.types import DType

_MOST_HELD_REGISTERS = 176
"""Multiply-adds need the rest of 255 for their operands. Tests hold this to no spills."""
_RESERVED_BYTES = 1024
"""The shared memory that CUDA takes for itself in each block."""


@dataclass(frozen=True)
class MultistageConfig(TiledConfig):
    mma_in_flight: int = 0

    @property
    def main_loop(self) -> str:
        return f"Multistage<{self.stages}, {self.mma_in_flight}>"

    def fits(self, problem: Problem, architecture: Architecture, mma: Mma) -> bool:
        """Also whether a thread's accumulators and its chunks' places leave it any registers."""
        if self.mma is MmaKind.SIMT:
            chunks = self.stage_bytes // (CHUNK_BYTES * self.threads(architecture))
            places = chunks * (1 + problem.has_open_sizes + problem.padded_axes)
            words = accumulator_words(problem.dtype)
            if words * self.accumulators_per_thread(architecture) + places > _MOST_HELD_REGISTERS:
                return False
        return super().fits(problem, architecture, mma)

    def spreading(self, dtype: DType, architecture: Architecture) -> tuple[tuple[int, int], ...]:
        """A grid that needs only one block or two on each multiprocessor has room for no more.

        Short blocks are left alone, since they gain more from starting beside the previous kernel.
        """
        if self.mma is not MmaKind.SIMT and self.k_splits == 1:
            return ()
        tiers = []
        for resident in (1, 2):
            too_much_for_more = architecture.shared_bytes // (resident + 1) + _RESERVED_BYTES
            size = max(self.shared_bytes(dtype), too_much_for_more)
            tiers.append((resident * architecture.multiprocessors, size))
        return tuple(tiers)

    def _main_kernel_cycles(self, problem: Problem, architecture: Architecture) -> float:
        """The work of the blocks adds up, and their stalls overlap.

        The rates come from the hardware table. They and the constants here are a least-squares fit
        to `benchmarks/tilings.py` on an H200.
        """
        dtype, mma = problem.dtype, architecture.mma_of(self.mma, problem.dtype_name)
        area, threads = self.tile_m * self.tile_n, self.threads(architecture)
        average, k_tiles = self.average_blocks(problem, architecture), self.k_tiles(problem)
        blocks = math.ceil(average)

        # The fewer multiprocessors are busy, the more of L2's bandwidth each gets.
        loading = self.stage_bytes / architecture.load_bytes_per_cycle
        loading *= 0.1 + 0.9 * average / blocks
        multiplying = area * self.tile_k_bytes // dtype.itemsize / mma.products_per_cycle
        multiplying += self.fragment_bytes / mma.shared_bytes_per_cycle
        epilogue = area * (0.045 * self.warps_k + problem.epilogue.cycles)
        work = k_tiles * (math.hypot(loading, multiplying) + 0.37 * threads) + epilogue + 54

        stall = 72 * (1 - self.mma_in_flight) + 314 / (self.stages - 1 - self.mma_in_flight)
        stalls = k_tiles * stall + (29 + 15 * problem.epilogue.matrix_bytes) * area / threads
        resident = min(self._occupancy(dtype, architecture), blocks)
        # The blocks of a last, partial round may crowd on a few multiprocessors.
        crowding = 0.15 * (-blocks % resident)
        return (
            2230
            + (blocks + crowding) * work
            + -(-blocks // resident) * stalls / math.sqrt(resident)
        )

    def _occupancy(self, dtype: DType, architecture: Architecture) -> int:
        """The blocks that a multiprocessor holds at once."""
        threads = self.threads(architecture)
        accumulators = self.accumulators_per_thread(architecture)
        registers = min(accumulators * (2 if self.mma is MmaKind.SIMT else 1) + 56, 255)
        limits = (
            architecture.shared_bytes // (self.shared_bytes(dtype) + _RESERVED_BYTES),
            architecture.resident_threads // threads,
            architecture.registers // (threads * registers),
        )
        return max(min(limits), 1)


_CONFIGS = (
    MultistageConfig(MmaKind.WARPGROUP, 128, 256, 2, 1, 1, 128, 4, 1),
    MultistageConfig(MmaKind.WARPGROUP, 128, 192, 2, 1, 1, 128, 5, 1),
    MultistageConfig(MmaKind.WARPGROUP, 192, 192, 3, 1, 1, 128, 4, 1),
    MultistageConfig(MmaKind.WARPGROUP, 192, 128, 3, 1, 1, 128, 5, 1),
    MultistageConfig(MmaKind.WARPGROUP, 128, 128, 2, 1, 1, 128, 6, 1),
    MultistageConfig(MmaKind.WARPGROUP, 128, 128, 2, 1, 1, 128, 3),
    MultistageConfig(MmaKind.WARPGROUP, 128, 64, 2, 1, 1, 128, 8, 1),
    MultistageConfig(MmaKind.WARPGROUP, 64, 64, 1, 1, 2, 128, 6, 1),
    MultistageConfig(MmaKind.WARPGROUP, 64, 64, 1, 1, 1, 128, 3),
    MultistageConfig(MmaKind.WARPGROUP, 128, 96, 2, 1, 1, 128, 4),
    MultistageConfig(MmaKind.WARPGROUP, 128, 64, 2, 1, 1, 128, 4),
    MultistageConfig(MmaKind.WARPGROUP, 128, 32, 2, 1, 1, 128, 4),
    MultistageConfig(MmaKind.WARPGROUP, 64, 128, 1, 1, 1, 128, 4),
    MultistageConfig(MmaKind.WARPGROUP, 64, 96, 1, 1, 1, 128, 5),
    MultistageConfig(MmaKind.WARPGROUP, 64, 64, 1, 1, 1, 128, 6),
    MultistageConfig(MmaKind.WARPGROUP, 64, 32, 1, 1, 1, 128, 8),
    MultistageConfig(MmaKind.WARP, 128, 128, 2, 4, 1, 128, 3),
    MultistageConfig(MmaKind.WARP, 128, 64, 2, 2, 1, 128, 3),
    MultistageConfig(MmaKind.WARP, 128, 32, 4, 1, 1, 128, 3),
    MultistageConfig(MmaKind.WARP, 128, 16, 4, 1, 1, 128, 3),
    MultistageConfig(MmaKind.WARP, 64, 64, 2, 2, 1, 128, 4),
    MultistageConfig(MmaKind.WARP, 64, 48, 2, 1, 4, 256, 4),
    MultistageConfig(MmaKind.WARP, 64, 32, 2, 1, 4, 256, 4),
    MultistageConfig(MmaKind.WARP, 32, 48, 1, 1, 8, 512, 4),
    MultistageConfig(MmaKind.WARP, 32, 32, 2, 2, 1, 128, 6),
    MultistageConfig(MmaKind.WARP, 32, 32, 1, 1, 4, 256, 6),
    MultistageConfig(MmaKind.WARP, 32, 32, 1, 1, 8, 512, 3),
    MultistageConfig(MmaKind.WARP, 16, 32, 1, 1, 8, 512, 4),
    MultistageConfig(MmaKind.WARP, 16, 16, 1, 1, 8, 512, 6),
    MultistageConfig(MmaKind.SIMT, 192, 96, 4, 1, 1, 128, 3),
    MultistageConfig(MmaKind.SIMT, 128, 96, 4, 1, 1, 128, 3),
    MultistageConfig(MmaKind.SIMT, 128, 256, 2, 4, 1, 128, 3),
    MultistageConfig(MmaKind.SIMT, 128, 192, 2, 4, 1, 128, 3),
    MultistageConfig(MmaKind.SIMT, 128, 128, 2, 2, 1, 128, 3),
    MultistageConfig(MmaKind.SIMT, 128, 96, 4, 2, 1, 128, 3),
    MultistageConfig(MmaKind.SIMT, 128, 64, 4, 1, 1, 128, 3),
    MultistageConfig(MmaKind.SIMT, 128, 32, 4, 1, 1, 128, 3),
    MultistageConfig(MmaKind.SIMT, 64, 64, 2, 1, 4, 256, 3),
    MultistageConfig(MmaKind.SIMT, 64, 64, 2, 2, 1, 128, 3),
    MultistageConfig(MmaKind.SIMT, 64, 48, 2, 1, 4, 256, 3),
    MultistageConfig(MmaKind.SIMT, 64, 32, 2, 1, 4, 256, 3),
    MultistageConfig(MmaKind.SIMT, 32, 48, 1, 1, 8, 256, 4),
    MultistageConfig(MmaKind.SIMT, 32, 32, 1, 1, 8, 256, 4),
    MultistageConfig(MmaKind.SIMT, 32, 24, 1, 1, 8, 256, 4),
    MultistageConfig(MmaKind.SIMT, 16, 32, 1, 1, 8, 512, 3),
    MultistageConfig(MmaKind.SIMT, 16, 16, 1, 1, 8, 512, 3),
)


def candidates(problem: Problem, architecture: Architecture) -> list[MultistageConfig]:
    """The configurations that fit the card and use its quickest instructions for the type."""
    if not architecture.has_async_copy:
        return []
    instructions = {each.kind: each for each in architecture.mma_for(problem.dtype_name)}
    configs = []
    for whole in _CONFIGS:
        if mma := instructions.get(whole.mma):
            for k_splits in whole.useful_k_splits(problem, architecture):
                stages = _useful_stages(whole, k_splits, problem, architecture)
                config = varied(whole, k_splits=k_splits, stages=stages)
                if config.fits(problem, architecture, mma):
                    configs.append(config)
    return list(dict.fromkeys(configs))


def _useful_stages(
    whole: MultistageConfig, k_splits: int, problem: Problem, architecture: Architecture
) -> int:
    """No more than shared memory can hold and than a block's share of K, if known, can fill."""
    stages = min(whole.stages, architecture.shared_bytes // whole.stage_bytes)
    if problem.is_k_known:
        stages = min(stages, -(-whole.k_tiles(problem) // k_splits) + 1 + whole.mma_in_flight)
    return max(stages, 2 + whole.mma_in_flight)

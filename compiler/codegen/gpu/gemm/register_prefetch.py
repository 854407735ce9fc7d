"""The tiled GEMM of cards without asynchronous copies, which are AMD's.

Its main loop is `RegisterPrefetch` in `kernels/gpu/gemm/main_loop.h`.
"""

import math
from dataclasses import dataclass

from compiler.codegen.family import varied
from compiler.codegen.gpu.gemm.problem import Problem, overlapped
from compiler.codegen.gpu.gemm.tiled import TiledConfig, accumulator_words
from compiler.hardware.architectures import CHUNK_BYTES, Architecture, MmaKind, Vendor
from compiler.ir.types import DType

_MOST_REGISTERS = 256
_SIMDS = 4
_ATOM_ROWS = 16
_SIMT_LANES_N = 8
# These three are estimates, in cycles. No AMD card has been timed.
_LAUNCH = 4000
_LOAD_LATENCY = 800
_BARRIER = 50
_PARTIAL_SUM = 0.4
"""What AMD adds for a split's partial sum. The L2 caches are small and each serves one die, so it
is written to the Infinity Cache and read back: 8 bytes, at some 20 a cycle for a compute unit."""


@dataclass(frozen=True)
class RegisterPrefetchConfig(TiledConfig):
    @property
    def main_loop(self) -> str:
        return f"RegisterPrefetch<{self.stages}>"

    def registers(self, problem: Problem, architecture: Architecture) -> int:
        """An estimate of what a thread needs in the main loop. Tests hold it to no spills."""
        words = accumulator_words(problem.dtype)
        chunks = -(-self.stage_bytes // (CHUNK_BYTES * self.threads(architecture)))
        # A chunk has its data, its row's offset, and that row's place on the padded axes.
        for_chunk = 4 + (3 if problem.has_open_sizes else 1) + min(problem.padded_axes, 1)
        atom_n = _SIMT_LANES_N if self.mma is MmaKind.SIMT else _ATOM_ROWS
        fragments = 8 * (self.tile_n // self.warps_n // atom_n + 1)
        accumulators = words * self.accumulators_per_thread(architecture)
        return accumulators + chunks * for_chunk + fragments + 20

    def occupancy(self, problem: Problem, architecture: Architecture) -> int:
        """The blocks that a compute unit holds at once."""
        threads = self.threads(architecture)
        return min(
            architecture.shared_bytes // self.shared_bytes(problem.dtype),
            architecture.resident_threads // threads,
            architecture.registers // (threads * self.registers(problem, architecture)),
        )

    def stated_occupancy(self, problem: Problem, architecture: Architecture) -> int:
        """Up to two waves for each SIMD, so that one multiplies while the other waits."""
        enough = -(-2 * _SIMDS * architecture.warp_size // self.threads(architecture))
        return min(self.occupancy(problem, architecture), enough)

    def _read_bytes(self, architecture: Architecture) -> int:
        """From the LDS in one step. It takes as long to give several lanes the same bytes."""
        if self.mma is not MmaKind.SIMT:
            return self.fragment_bytes
        lanes_m = architecture.warp_size // _SIMT_LANES_N
        rows = self.tile_m * self.warps_n * _SIMT_LANES_N + self.tile_n * self.warps_m * lanes_m
        return rows * self.tile_k_bytes

    def _main_kernel_cycles(self, problem: Problem, architecture: Architecture) -> float:
        """A block stores a tile and then multiplies it. Only other blocks fill the gaps."""
        mma, area = architecture.mma_of(self.mma, problem.dtype_name), self.tile_m * self.tile_n
        multiplying = area * self.tile_k_bytes / problem.dtype.itemsize / mma.products_per_cycle
        reading = self._read_bytes(architecture) / mma.shared_bytes_per_cycle
        storing = self.stage_bytes / mma.shared_bytes_per_cycle
        loading = self.stage_bytes / architecture.load_bytes_per_cycle
        alone = overlapped(multiplying, reading) + storing + _BARRIER * (3 - self.stages)
        together = math.hypot(multiplying, reading + storing, loading)

        blocks = math.ceil(self.average_blocks(problem, architecture))
        resident = min(self.occupancy(problem, architecture), blocks)
        step = overlapped(max(alone, _LOAD_LATENCY), resident * together)
        epilogue = area * (0.08 * self.warps_k + problem.epilogue.cycles)
        if self.k_splits > 1 and architecture.vendor is Vendor.AMD:
            epilogue += area * _PARTIAL_SUM
        ends = _LOAD_LATENCY + 2 * _BARRIER * self.epilogue_slices
        return (
            _LAUNCH + blocks / resident * (self.k_tiles(problem) * step + ends) + blocks * epilogue
        )


_CONFIGS = (
    RegisterPrefetchConfig(MmaKind.WARP, 256, 128, 2, 2, 1, 64, 1),
    RegisterPrefetchConfig(MmaKind.WARP, 256, 128, 4, 2, 1, 128, 1),
    RegisterPrefetchConfig(MmaKind.WARP, 128, 128, 2, 2, 1, 128, 1),
    RegisterPrefetchConfig(MmaKind.WARP, 128, 128, 2, 4, 1, 128, 1),
    RegisterPrefetchConfig(MmaKind.WARP, 128, 64, 2, 2, 1, 128, 1),
    RegisterPrefetchConfig(MmaKind.WARP, 128, 32, 4, 1, 1, 128, 1),
    RegisterPrefetchConfig(MmaKind.WARP, 128, 16, 4, 1, 1, 128, 1),
    RegisterPrefetchConfig(MmaKind.WARP, 64, 64, 2, 2, 1, 128, 2),
    RegisterPrefetchConfig(MmaKind.WARP, 64, 32, 2, 1, 2, 256, 1),
    RegisterPrefetchConfig(MmaKind.WARP, 32, 32, 1, 1, 8, 512, 1),
    RegisterPrefetchConfig(MmaKind.WARP, 16, 16, 1, 1, 8, 512, 2),
    RegisterPrefetchConfig(MmaKind.SIMT, 128, 128, 4, 2, 1, 128, 1),
    RegisterPrefetchConfig(MmaKind.SIMT, 128, 32, 4, 1, 1, 128, 1),
    RegisterPrefetchConfig(MmaKind.SIMT, 64, 64, 2, 2, 1, 128, 2),
    RegisterPrefetchConfig(MmaKind.SIMT, 32, 32, 1, 1, 8, 256, 2),
    RegisterPrefetchConfig(MmaKind.SIMT, 16, 16, 1, 1, 8, 512, 2),
)


def candidates(problem: Problem, architecture: Architecture) -> list[RegisterPrefetchConfig]:
    return [] if architecture.has_async_copy else fitting(problem, architecture)


def fitting(problem: Problem, architecture: Architecture) -> list[RegisterPrefetchConfig]:
    """Those that fit the card's LDS and registers, and use its quickest instructions."""
    instructions = {each.kind: each for each in architecture.mma_for(problem.dtype_name)}
    configs = []
    for config in _CONFIGS:
        if (mma := instructions.get(config.mma)) is None:
            continue
        config = _with_epilogue_slices(config, problem.dtype)
        if (
            config.fits(problem, architecture, mma)
            and config.registers(problem, architecture) <= _MOST_REGISTERS
            and config.occupancy(problem, architecture) > 0
        ):
            counts = config.useful_k_splits(problem, architecture)
            configs += [varied(config, k_splits=count) for count in counts]
    return configs


def _with_epilogue_slices(config: RegisterPrefetchConfig, dtype: DType) -> RegisterPrefetchConfig:
    """With so many that the epilogue needs no more LDS than the main loop, if its rows allow."""
    while (
        config.shared_bytes(dtype) > config.stages * config.stage_bytes
        and config.tile_m // config.warps_m // config.epilogue_slices > _ATOM_ROWS
    ):
        config = varied(config, epilogue_slices=2 * config.epilogue_slices)
    return config

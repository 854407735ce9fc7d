"""What the kernels of `kernels/gpu/gemm/gemm.h` have in common, whichever their main loop."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.function import Function
from compiler.codegen.expressions.scalars import computed_as
from compiler.codegen.gpu.gemm.problem import Problem
from compiler.codegen.gpu.gemm_hooks import GemmHooks, accumulator_type
from compiler.codegen.rendered import RenderedLaunch, Scratch
from compiler.hardware.architectures import CHUNK_BYTES, Architecture, Mma, MmaKind
from compiler.ir import dims
from compiler.ir.types import DType
from compiler.locks import cached_property

STAGING_PAD = 8
"""The elements by which the epilogue pads a row of accumulators in shared memory."""

_MMA_CLASSES = {MmaKind.SIMT: "SimtMma", MmaKind.WARP: "WarpMma", MmaKind.WARPGROUP: "WarpgroupMma"}
_BAND_ROWS = 1024
_REDUCE_THREADS = 128
_FEWEST_K_TILES_OF_A_SPLIT = 2
_SHORTEST_SPLIT_BYTES = 2048
"""Splitting a shorter K saves less than the launch that adds the partial sums costs."""
_EVEN_WAVES = 3
"""With this many blocks for each multiprocessor, evening them out gains less than it costs."""


def accumulator_words(dtype: DType) -> int:
    """The registers that one sum of operands of that type takes."""
    return 2 if dtype.itemsize == 8 else 1


@dataclass(frozen=True)
class TiledConfig(ABC):
    """The arguments of `GemmConfig` in the template, which explains them."""

    mma: MmaKind
    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    warps_k: int
    tile_k_bytes: int
    stages: int
    _: KW_ONLY
    epilogue_slices: int = 1
    k_splits: int = 1

    @property
    @abstractmethod
    def main_loop(self) -> str:
        """Its class in `main_loop.h`."""

    @abstractmethod
    def _main_kernel_cycles(self, problem: Problem, architecture: Architecture) -> float:
        """The time of the multiprocessor that has the most blocks."""

    @property
    def mma_class(self) -> str:
        return _MMA_CLASSES[self.mma]

    def mma_headers(self, hooks: GemmHooks) -> list[str]:
        """Those that its MMA layer needs beside `gemm.h`."""
        is_warpgroup = self.mma is MmaKind.WARPGROUP
        return [*hooks.warpgroup_headers, "gpu/gemm/warpgroup_mma.h"] if is_warpgroup else []

    def spreading(self, dtype: DType, architecture: Architecture) -> tuple[tuple[int, int], ...]:
        """For `Kernel.spreading`."""
        return ()

    def stated_occupancy(self, problem: Problem, architecture: Architecture) -> int | None:
        """The blocks for which the compiler must leave registers on a multiprocessor, if any."""
        return None

    def threads(self, architecture: Architecture) -> int:
        return self._warps * architecture.warp_size

    @cached_property
    def _warps(self) -> int:
        groups = self.warps_m * self.warps_n * self.warps_k
        return groups * (4 if self.mma is MmaKind.WARPGROUP else 1)

    def accumulators_per_thread(self, architecture: Architecture) -> int:
        return self.tile_m * self.tile_n * self.warps_k // self.threads(architecture)

    @cached_property
    def stage_bytes(self) -> int:
        return (self.tile_m + self.tile_n) * self.tile_k_bytes

    @cached_property
    def fragment_bytes(self) -> int:
        """What the block's warps read from shared memory in one step."""
        return (self.tile_m * self.warps_n + self.tile_n * self.warps_m) * self.tile_k_bytes

    def shared_bytes(self, dtype: DType) -> int:
        """The epilogue stages the accumulators in the memory that the main loop has left."""
        rows = self.warps_k * self.tile_m // self.epilogue_slices
        staged = rows * (self.tile_n + STAGING_PAD) * 4 * accumulator_words(dtype)
        return max(self.stages * self.stage_bytes, staged)

    def tiles(self, problem: Problem) -> int:
        return problem.batches * -(-problem.m // self.tile_m) * -(-problem.n // self.tile_n)

    def average_blocks(self, problem: Problem, architecture: Architecture) -> float:
        """For each multiprocessor."""
        return self.tiles(problem) * self.k_splits / architecture.multiprocessors

    def k_tiles(self, problem: Problem) -> int:
        """The steps of one block."""
        return -(-problem.k * problem.dtype.itemsize // (self.tile_k_bytes * self.k_splits))

    def fits(self, problem: Problem, architecture: Architecture, mma: Mma) -> bool:
        dtype = problem.dtype
        return (
            self.shared_bytes(dtype) <= architecture.shared_bytes
            and self.tile_k_bytes // self.warps_k >= max(mma.k * dtype.itemsize, CHUNK_BYTES)
            and self.tile_n // problem.epilogue.lanes <= self.threads(architecture)
        )

    def useful_k_splits(self, problem: Problem, architecture: Architecture) -> list[int]:
        """1, and larger counts if there are too few blocks to load the multiprocessors evenly.

        Those need known sizes, since the partial sums take memory for each split.
        """
        if problem.has_open_sizes or problem.k * problem.dtype.itemsize < _SHORTEST_SPLIT_BYTES:
            return [1]
        tiles, k_tiles = self.tiles(problem), self.k_tiles(problem)
        multiprocessors = architecture.multiprocessors
        counts = {1}
        if tiles < _EVEN_WAVES * multiprocessors:
            for wanted in (2, 3, multiprocessors // tiles, 2 * multiprocessors // tiles):
                steps = max(-(-k_tiles // max(wanted, 1)), _FEWEST_K_TILES_OF_A_SPLIT)
                counts.add(-(-k_tiles // steps))
        return sorted(counts)

    def __str__(self) -> str:
        shape = self.tile_m, self.tile_n, self.warps_m, self.warps_n, self.warps_k
        arguments = *shape, self.tile_k_bytes, self.main_loop, self.epilogue_slices, self.k_splits
        return f"GemmConfig<{self.mma_class}, {', '.join(map(str, arguments))}>"

    def cycles(self, problem: Problem, architecture: Architecture) -> float:
        cycles = self._main_kernel_cycles(problem, architecture)
        if self.k_splits > 1:
            sums = self.k_splits * problem.batches * problem.m * problem.n
            cycles += 2200 + 0.13 * sums / architecture.multiprocessors + 115 * self.k_splits
        return cycles

    def render(self, context: KernelContext, problem: Problem) -> list[RenderedLaunch]:
        hooks = GemmHooks(context)
        if self.k_splits == 1:
            epilogue = hooks.two_stage_epilogue(hooks.gemm.n, problem.epilogue.lanes)
            return [self._multiply(hooks, problem, epilogue)]
        shape = problem.batches, self.k_splits, problem.m, problem.n
        sums = Scratch(hooks.gemm.accumulator_type, shape)
        store = f"  auto epilogue = {self._partial_sums(hooks.function, problem, sums)};\n"
        return [
            self._multiply(hooks, problem, store),
            self._reduce(GemmHooks(context), problem, sums),
        ]

    def _multiply(self, hooks: GemmHooks, problem: Problem, epilogue: str) -> RenderedLaunch:
        gemm, function, architecture = hooks.gemm, hooks.function, hooks.context.architecture
        shared_bytes = self.shared_bytes(gemm.dtype)
        band = _BAND_ROWS // self.tile_m if problem.outgrows_l2 else 1
        scheduler = f"TileScheduler<{band}, {architecture.dies}>"
        settings = self, scheduler, problem.epilogue.lanes, hooks.b_is_weight, shared_bytes
        text = hooks.operands("a", "b") + epilogue
        text += f"  gemm<{', '.join(map(str, settings))}>(a, b, {hooks.sizes()}, epilogue);\n"
        tiles = dims.ceil_div(gemm.m, self.tile_m) * dims.ceil_div(gemm.n, self.tile_n)
        headers = ["gpu/gemm/gemm.h", *self.mma_headers(hooks)]
        headers += ["gpu/gemm/split_k.h"] * (self.k_splits > 1)
        headers += ["gpu/gemm/block_operand.h"] * bool(gemm.block_weights)
        return function.launch(
            hooks.kind,
            text,
            gemm.batches * self.k_splits * tiles,
            threads=self.threads(architecture),
            shared_bytes=shared_bytes,
            headers=headers,
            syncs_itself=True,
            is_template=True,
            # Each of a thread's accumulators has its own instructions.
            effort=3 + self.accumulators_per_thread(architecture) // 16,
            spreading=self.spreading(gemm.dtype, architecture),
            resident=self.stated_occupancy(problem, architecture),
        )

    def _reduce(self, hooks: GemmHooks, problem: Problem, sums: Scratch) -> RenderedLaunch:
        lanes = problem.epilogue.lanes
        text = f"  auto sums = {self._partial_sums(hooks.function, problem, sums)};\n"
        text += hooks.two_stage_epilogue(problem.n, lanes)
        return hooks.function.launch(
            "reduce",
            f"{text}  sums.reduce<{_REDUCE_THREADS}>(epilogue);\n",
            -(-problem.batches * problem.m * problem.n // (lanes * _REDUCE_THREADS)),
            threads=_REDUCE_THREADS,
            headers=["gpu/gemm/split_k.h"],
            is_template=True,
        )

    def _partial_sums(self, function: Function, problem: Problem, sums: Scratch) -> str:
        ctype = accumulator_type(computed_as(sums.dtype))
        settings = f"{self.k_splits}, {problem.epilogue.lanes}, {ctype}"
        data = f"({ctype}*){function.buffer(sums, written=True)}"
        return f"PartialSums<{settings}>{{{data}, {problem.batches}, {problem.m}, {problem.n}}}"

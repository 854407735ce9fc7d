"""Hopper's persistent, warp-specialised GEMM: `kernels/gpu/gemm/warp_specialized.h`."""

import dataclasses
import itertools
from dataclasses import dataclass
from functools import lru_cache

from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.function import Function
from compiler.codegen.expressions.scalars import stored_as
from compiler.codegen.family import varied
from compiler.codegen.gpu.gemm.problem import Epilogue, Problem, overlapped
from compiler.codegen.gpu.gemm.tma_operands import TILE_K, Images, Matrix, tma_operands
from compiler.codegen.gpu.gemm_hooks import GemmHooks, cpp_bool
from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.locks import cached_property

_WARPGROUP = 128
_ROW_BYTES = 2 * TILE_K
_BARRIER_BYTES = 256
_FEWEST_STAGES = 3
_MOST_STAGES = 10
_LANES_IN_A_ROW = 4
_BOX_COLUMNS = 8 * _LANES_IN_A_ROW
"""Of this many columns, a thread has eight."""
_MOST_UNROLLED_INSTRUCTIONS = 2400
"""A longer epilogue is a loop. Unrolled it would run a little faster, but take twice as long to
build."""


@dataclass(frozen=True)
class KStep:
    """What one step of the main loop multiplies: `KStep` in `kernels/gpu/gemm/halo.h`."""

    channels: int = TILE_K
    taps: int = 1
    dilation: int = 1

    @cached_property
    def halo(self) -> int:
        return (self.taps - 1) * self.dilation

    @cached_property
    def b_tiles(self) -> int:
        return -(-self.taps * self.channels // TILE_K)

    def __str__(self) -> str:
        return f"KStep<{self.channels}, {self.taps}, {self.dilation}>"


@dataclass(frozen=True)
class WarpSpecializedConfig:
    """The arguments of `WarpSpecializedConfig` in the template, which explains them."""

    tile_m: int
    tile_n: int
    consumers: int
    ping_pong: bool = False
    stages: int = _MOST_STAGES
    cluster_m: int = 1
    cluster_n: int = 1
    run_n: int = 8
    pass_n: int = _BOX_COLUMNS
    unroll_passes: bool = True
    step: KStep = KStep()

    @cached_property
    def cluster(self) -> int:
        return self.cluster_m * self.cluster_n

    @cached_property
    def consumer_m(self) -> int:
        """The rows of a tile that one warpgroup computes."""
        return self.tile_m if self.ping_pong else self.tile_m // self.consumers

    @cached_property
    def accumulators_per_thread(self) -> int:
        return self.consumer_m * self.tile_n // _WARPGROUP

    @cached_property
    def consumer_registers(self) -> int:
        """What each of a consumer's threads may use."""
        return {1: 255, 2: 232 if self.step.halo else 240, 3: 160}[self.consumers]

    @cached_property
    def runs_per_pass(self) -> int:
        """The runs of eight columns that a thread has in one pass of the epilogue."""
        return self.consumer_m * self.pass_n // (8 * _WARPGROUP)

    @cached_property
    def stage_bytes(self) -> int:
        a_bytes = (self.tile_m + self.step.halo) * 2 * self.step.channels
        return -(-a_bytes // 1024) * 1024 + self.step.b_tiles * self.tile_n * _ROW_BYTES

    def __str__(self) -> str:
        numbers = (str(int(each)) for each in dataclasses.astuple(self)[:-1])
        return f"WarpSpecializedConfig<{', '.join(numbers)}, {self.step}>"

    def cycles(self, problem: Problem, architecture: Architecture) -> float:
        """The time of the block that has the most tiles.

        The rates come from the hardware table. They and the constants here are a least-squares fit
        to `benchmarks/tilings.py` on an H200, with a median error of 5%.
        """
        assert problem.tma is not None
        rows = problem.m + problem.m // problem.tma.width * self.step.halo
        tiles = problem.batches * self.cluster
        tiles *= -(-rows // (self.tile_m * self.cluster_m))
        tiles *= -(-problem.n // (self.tile_n * self.cluster_n))
        blocks = architecture.multiprocessors // self.cluster * self.cluster
        waves = -(-tiles // blocks)
        main_loop = self._main_loop_cycles(problem, architecture, busy=tiles / (waves * blocks))
        epilogue = self.tile_m * self.tile_n * (0.07 + problem.epilogue.cycles)
        epilogue = epilogue * (1 if self.unroll_passes else 1.25) + 106 * self.tile_n / self.pass_n
        tile = main_loop + epilogue
        # In ping-pong one warpgroup does the epilogue of two, beside the other's main loop.
        later_tile = overlapped(main_loop, 1.87 * epilogue, tile / 2) if self.ping_pong else tile
        launch = 2230 + 1810 * (self.cluster > 1)
        return launch + tile + (waves - 1) * later_tile

    def _main_loop_cycles(self, problem: Problem, architecture: Architecture, busy: float) -> float:
        """For one tile, when a share `busy` of the multiprocessors compete for L2."""
        assert architecture.tma is not None and problem.tma is not None
        rates, channels, step = architecture.tma, problem.tma.channels, self.step
        k, k_tiles = problem.k * problem.dtype.itemsize // 2, -(-channels // TILE_K)
        steps, step_k = k // (channels * step.taps) * k_tiles, step.taps * step.channels

        rows = self.tile_m + step.b_tiles * self.tile_n
        zero_rows: float = max(self.tile_m - problem.m, 0)
        zero_rows += step.b_tiles * max(self.tile_n - problem.n, 0)
        zero_rows += self.tile_m / k_tiles if channels % step.channels else 0
        zero_rows += self.tile_n / steps if k % TILE_K else 0
        shared_rows = self.tile_m * (self.cluster_n > 1) + self.tile_n * (self.cluster_m > 1)
        from_l2 = self.stage_bytes - shared_rows * _ROW_BYTES // 2
        loading = rows * rates.row_cycles + zero_rows * rates.zero_row_cycles
        loading += busy * from_l2 / rates.contended_bytes_per_cycle

        multiplying = self.tile_m * self.tile_n * step_k / rates.products_per_cycle
        # Each instruction reads its 64 rows of A, and all of B.
        reading = self.tile_m // 64 * (64 + self.tile_n) * 2 * step_k / rates.shared_bytes_per_cycle
        waiting = rates.step_latency, rates.load_latency / (self.stages - 1)
        return steps * overlapped(multiplying, reading, loading, *waiting) + 290

    def render(self, context: KernelContext, problem: Problem) -> list[RenderedLaunch]:
        hooks = GemmHooks(context)
        gemm, function = hooks.gemm, hooks.function
        operands = tma_operands(context.layouts, gemm)
        lanes = problem.epilogue.lanes if self.run_n == 8 else self.run_n
        assert operands is not None
        a, b, rows, epilogue = operands.a, operands.b, gemm.m, "epilogue"
        if self.step.halo:
            assert isinstance(a, Images)
            a, (*lines, width) = a.with_halo(), gemm.m_shape
            rows = dims.product(lines) * (width + self.step.halo)
            epilogue = f"skipping_halo<{self.step.halo}>(epilogue, {function.size(width)})"
            function.limit(rows + self.tile_m)
        buffer_a, buffer_b = (function.buffer_number(context.buffer(x.source)) for x in (a, b))
        box_rows = self.tile_m // self.cluster_n + self.step.halo
        map_a = function.tensor_map(a.tensor_map(buffer_a, box_rows))
        map_b = function.tensor_map(b.permuted_tensor_map(buffer_b, self.run_n))
        sizes = gemm.batches, rows, gemm.n, operands.taps // self.step.taps, operands.channels
        shape = ", ".join(f"(i32){function.size(size)}" for size in sizes)
        text = hooks.two_stage_epilogue(gemm.n, lanes) + (
            f"  auto a = {_loader(a, map_a, function)};\n"
            f"  auto b = PermutedLoader<{self.run_n}>{{&{map_b}, {cpp_bool(b.is_batched)}}};\n"
            f"  warp_specialized_gemm<{stored_as(gemm.dtype)}, {self}, {lanes}>"
            f"(a, b, {{{shape}}}, {epilogue});\n"
        )
        work = gemm.batches * dims.ceil_div(rows, self.tile_m * self.cluster_m)
        work *= dims.ceil_div(gemm.n, self.tile_n * self.cluster_n)
        function.limit(work + 2 * context.architecture.multiprocessors)
        threads = _WARPGROUP * self.consumers + (_WARPGROUP if self.consumers > 1 else 32)
        shared_bytes = self.stages * self.stage_bytes + _BARRIER_BYTES
        function.require(f"{self}::THREADS == {threads}")
        if self.consumers > 1:
            function.require(f"{self}::CONSUMER_REGISTERS == {self.consumer_registers}")
        function.require(f"sizeof({self}::SharedStorage) <= {shared_bytes}")
        launch = function.launch(
            hooks.kind,
            text,
            self.cluster * dims.minimum(work, context.architecture.multiprocessors // self.cluster),
            threads=threads,
            shared_bytes=shared_bytes,
            headers=[*hooks.warpgroup_headers, "gpu/gemm/warp_specialized.h"],
            syncs_itself=True,
            is_template=True,
            effort=4 + self.accumulators_per_thread // 14,
            cluster=self.cluster,
        )
        return [launch]


def _loader(a: Matrix | Images, tensor_map: str, function: Function) -> str:
    if isinstance(a, Matrix):
        return f"MatrixLoader{{&{tensor_map}, {cpp_bool(a.is_batched)}}}"
    axes = ", ".join(
        f"{{(u32){function.size(x.outputs)}, {x.taps}, {x.stride}, {x.dilation}, {x.before}}}"
        for x in a.window
    )
    return f"Im2colLoader<{len(a.window)}>{{&{tensor_map}, {a.group_channels}, {{{axes}}}}}"


_CONFIGS = (
    *(WarpSpecializedConfig(128, n, 2, ping_pong=True) for n in (192, 160, 128, 96, 64)),
    *(WarpSpecializedConfig(64, n, 2, ping_pong=True) for n in (256, 192, 128)),
    *(WarpSpecializedConfig(256, n, 2, ping_pong=True) for n in (64, 32)),
    *(WarpSpecializedConfig(256, n, 2) for n in (160, 128, 64, 32)),
    *(WarpSpecializedConfig(192, n, 3) for n in (192, 128)),
    *(WarpSpecializedConfig(128, n, 2) for n in (256, 192, 160, 128, 96, 64)),
    *(WarpSpecializedConfig(64, n, 1) for n in (96, 64, 32)),
    # Multicast pays only in the largest GEMMs. The blocks share the longer side of their tile.
    WarpSpecializedConfig(128, 192, 2, ping_pong=True, cluster_m=2),
    WarpSpecializedConfig(128, 256, 2, cluster_m=2),
    WarpSpecializedConfig(256, 128, 2, cluster_n=2),
    WarpSpecializedConfig(256, 160, 2, cluster_n=2),
)


def candidates(problem: Problem, architecture: Architecture) -> list[WarpSpecializedConfig]:
    """Those whose epilogue fits the registers, each with as many stages as shared memory holds."""
    if architecture.tma is None or (tma := problem.tma) is None:
        return []
    steps = [KStep(tma.step_channels)]
    if tma.shared_taps > 1:
        steps.append(KStep(tma.step_channels, tma.shared_taps, tma.dilation))
    configs = []
    for step, config in itertools.product(steps, _CONFIGS):
        if config.cluster > 1 and (step != KStep() or architecture.multiprocessors == 1):
            continue
        config = varied(config, step=step)
        stages = (architecture.shared_bytes - _BARRIER_BYTES) // config.stage_bytes
        if stages >= _FEWEST_STAGES and step.halo <= config.tile_m:
            config = varied(config, stages=min(stages, _MOST_STAGES))
            if fitted := _with_epilogue_passes(config, problem.epilogue, problem.has_open_sizes):
                configs.append(fitted)
    return configs


@lru_cache(maxsize=1024)
def _with_epilogue_passes(
    config: WarpSpecializedConfig, epilogue: Epilogue, has_open_sizes: bool
) -> WarpSpecializedConfig | None:
    """With the widest pass that fits, since a pass's loads are all in flight together."""
    instructions = config.accumulators_per_thread * (epilogue.instructions + 4)
    unroll = instructions <= _MOST_UNROLLED_INSTRUCTIONS
    for pass_n in range(config.tile_n, 0, -_BOX_COLUMNS):
        if config.tile_n % pass_n == 0:
            fitted = dataclasses.replace(config, pass_n=pass_n, unroll_passes=unroll)
            is_short = fitted.runs_per_pass <= (10 if unroll else 4)
            registers = _registers(fitted, epilogue, has_open_sizes)
            if is_short and registers <= config.consumer_registers:
                has_long_runs = epilogue.may_take_16_lanes and pass_n % (16 * _LANES_IN_A_ROW) == 0
                return varied(fitted, run_n=16) if has_long_runs else fitted
    return None


def _registers(config: WarpSpecializedConfig, epilogue: Epilogue, has_open_sizes: bool) -> int:
    """An estimate of what a consumer's thread needs in the epilogue. Tests hold it to no spills."""
    # With open sizes an index takes two registers, and the sizes themselves take some.
    index = 2 if has_open_sizes else 1
    copies = 0 if config.unroll_passes else 8
    for_residual = 2 * epilogue.matrix_bytes
    if epilogue.matrix_bytes and has_open_sizes:
        for_residual += 7
    for_runs = config.runs_per_pass * (for_residual + index * epilogue.outputs + copies)
    for_columns = config.pass_n // _BOX_COLUMNS * 3 * epilogue.vector_bytes
    is_long = epilogue.instructions > 8 or epilogue.vector_bytes > 8
    temporaries = 12 * index + 16 * is_long
    return config.accumulators_per_thread + for_runs + for_columns + temporaries

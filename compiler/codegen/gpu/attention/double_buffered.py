"""The portable kernel, `kernels/gpu/attention/double_buffered.h`, and the merge of its splits."""

import dataclasses
import math
from dataclasses import dataclass

from compiler.codegen.common.builder import THREADS
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.gpu.attention.hooks import OUTPUT_RUN, AttentionHooks
from compiler.codegen.gpu.attention.problem import Problem, Sizes
from compiler.codegen.gpu.attention.tiling import AttentionMma, Tiling
from compiler.codegen.gpu.gemm_hooks import cpp_bool
from compiler.codegen.rendered import RenderedLaunch, Scratch
from compiler.hardware.architectures import Architecture, Vendor
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.types import F32

_MOST_SPLITS = 64
_MOST_KEYS_UNSPLIT = 256
"""So few keys take less time than the launch that would merge their parts."""
_KEYS_FOR_EACH_PARTIAL_ROW = 8
"""A split must read this many keys for each row of partial results that it stores."""
_MERGING_LANES = 8
_MOST_REGISTERS = 255
_MOST_LOADS_IN_FLIGHT = 63
"""An AMD wave counts its outstanding loads in six bits, and stalls if it issues more."""
_MOST_RESIDENT = 4
_RESERVED_SHARED_BYTES = 1024
"""What NVIDIA's driver takes for each block."""


@dataclass(frozen=True)
class DoubleBufferedConfig:
    tiling: Tiling
    resident: int
    """The blocks that a multiprocessor holds at once."""
    splits_keys: bool = False
    """Whether blocks share the keys, at the sizes at which they are too few to fill the card."""

    def splits(self, batches: Dim, queries: Dim, keys: Dim, architecture: Architecture) -> Dim:
        """The blocks that share the keys of one tile of queries."""
        if not self.splits_keys:
            return 1
        tile_m, tile_n = self.tiling.tile_m, self.tiling.tile_n
        blocks = dims.maximum(batches * dims.ceil_div(queries, tile_m), 1)
        to_fill_the_card = architecture.multiprocessors * min(self.resident, 2) // blocks
        share = dims.maximum(dims.minimum(queries, tile_m) * _KEYS_FOR_EACH_PARTIAL_ROW, tile_n)
        worthwhile = keys // share * dims.if_less(_MOST_KEYS_UNSPLIT, keys)
        return dims.maximum(dims.minimum(to_fill_the_card, worthwhile, _MOST_SPLITS), 1)

    def is_filled(self, batches: Dim, queries: Dim, keys: Dim, architecture: Architecture) -> Dim:
        return self.tiling.fills(architecture.multiprocessors * self.resident, batches, queries)

    def cycles(self, problem: Problem, sizes: Sizes, architecture: Architecture) -> float:
        """The work of a multiprocessor's blocks adds up, and their latencies overlap.

        The constants were fitted together with `tiling.Rates`.
        """
        tiling, splits = self.tiling, self.splits(*sizes, architecture)
        assert isinstance(splits, int)
        mean, most = (
            n / splits for n in problem.tiles_per_block(sizes, tiling.tile_m, tiling.tile_n)
        )
        blocks = sizes.batches * -(-sizes.queries // tiling.tile_m) * splits
        in_turn = -(-blocks // architecture.multiprocessors)
        # A block of fewer than four warps leaves some of the multiprocessor's schedulers idle.
        slowdown = max(4 * architecture.warp_size / tiling.threads(architecture), 1)

        computing = tiling.product_cycles(problem) + tiling.softmax_cycles(problem)
        loading, rows = tiling.stage_bytes(problem) * 0.0071, tiling.row_cycles(problem)
        rounds = -(-in_turn // self.resident)
        work = in_turn * (mean * (computing + loading) + rows)
        step = (computing + loading) * slowdown + tiling.stall_cycles
        latency = max(rounds * mean, most) * step + rounds * (rows * slowdown + 400)
        merging = 1600 + sizes.batches * sizes.queries * splits * problem.v_size * 0.0059
        return math.pow(work**3 + latency**3, 1 / 3) + 2300 + merging * (splits > 1)

    def render(self, context: KernelContext, problem: Problem) -> list[RenderedLaunch]:
        architecture, tiling, hooks = context.architecture, self.tiling, AttentionHooks(context)
        function = hooks.function
        splits = self.splits(problem.batches, problem.queries, problem.keys, architecture)
        is_split = dims.if_less(1, splits)
        rows = problem.batches * problem.queries * is_split
        partials = Scratch(F32, (rows, splits, problem.v_size + OUTPUT_RUN))

        text = hooks.operands("q", "k", "v") + hooks.problem(tiling.mma.key_run)
        # A kernel that never stores the result must not count as writing it.
        text += "  auto epilogue = [](auto...) {};\n" if is_split == 1 else hooks.result_epilogue()
        pointer = "nullptr" if is_split == 0 else function.buffer(partials, written=True)
        shared_bytes = _shared_bytes(tiling, problem, architecture)
        loader = "AsyncCopyLoader" if architecture.has_async_copy else "RegisterLoader"
        settings = f"{tiling.text(problem)}, attention::{loader}, {shared_bytes}"
        text += (
            f"  attention::double_buffered<{settings}>(\n"
            f"    problem, q, k, v, {function.size(splits)}, {pointer}, epilogue);\n"
        )
        launch = function.launch(
            "attention",
            text,
            problem.batches * dims.ceil_div(problem.queries, tiling.tile_m) * splits,
            threads=tiling.threads(architecture),
            shared_bytes=shared_bytes,
            headers=["gpu/attention/double_buffered.h", tiling.mma.header],
            syncs_itself=True,
            is_template=True,
            resident=self.resident,
            effort=7,
        )
        return [launch] if is_split == 0 else [launch, _merge(context, problem, partials)]


def _merge(context: KernelContext, problem: Problem, partials: Scratch) -> RenderedLaunch:
    hooks, (rows, splits, _) = AttentionHooks(context), partials.shape
    function, text = hooks.function, hooks.result_epilogue()
    lanes = next((n for n in (1, 2, 4) if dims.is_at_most(splits, 2 * n)), _MERGING_LANES)
    arguments = (
        function.buffer(partials),
        *map(function.size, (splits, problem.batches, problem.queries)),
        *(hooks.scale, cpp_bool(hooks.op.zero_if_masked), "epilogue"),
    )
    settings = f"{problem.v_size}, {THREADS}, {lanes}"
    return function.launch(
        "attention_merge",
        f"{text}  attention::merge_partials<{settings}>({', '.join(arguments)});\n",
        dims.ceil_div(rows * (problem.v_size // OUTPUT_RUN) * lanes, THREADS),
        threads=THREADS,
        headers=["gpu/attention/split_kv.h"],
        syncs_itself=True,
        is_template=True,
    )


def _shared_bytes(tiling: Tiling, problem: Problem, architecture: Architecture) -> int:
    """As `DoubleBufferedLoop` lays it out, which checks this figure."""
    stages, q = 2 * tiling.stage_bytes(problem), tiling.q_bytes(problem)
    if not tiling.q_in_registers:
        return stages + q
    last_stage = stages - tiling.tile_n * problem.v_row_bytes
    return max(stages, q + last_stage * architecture.has_async_copy)


_TILINGS = (
    Tiling(AttentionMma.WARPGROUP, 2, 64, 64),
    Tiling(AttentionMma.WARPGROUP, 1, 64, 128),
    Tiling(AttentionMma.WARPGROUP, 1, 64, 64, speculative=True),
    Tiling(AttentionMma.WARP, 4, 32, 64),
    Tiling(AttentionMma.WARP, 4, 16, 64, q_in_registers=True),
    Tiling(AttentionMma.WARP, 4, 16, 32),
    Tiling(AttentionMma.WARP, 2, 16, 64, q_in_registers=True),
    Tiling(AttentionMma.TRANSPOSED, 8, 32, 64, q_in_registers=True),
    Tiling(AttentionMma.TRANSPOSED, 4, 32, 32, q_in_registers=True),
    Tiling(AttentionMma.TRANSPOSED, 8, 16, 32, q_in_registers=True),
    Tiling(AttentionMma.TRANSPOSED, 4, 16, 32, q_in_registers=True),
    Tiling(AttentionMma.TRANSPOSED, 8, 16, 32),
    Tiling(AttentionMma.TRANSPOSED, 4, 16, 32),
    Tiling(AttentionMma.SIMT, 4, 32, 32),
    Tiling(AttentionMma.SIMT, 4, 16, 32),
    Tiling(AttentionMma.SIMT, 4, 8, 64),
)
_LAST_RESORTS = (
    Tiling(AttentionMma.WARP, 4, 16, 16),
    Tiling(AttentionMma.TRANSPOSED, 4, 16, 16),
    Tiling(AttentionMma.SIMT, 4, 8, 16),
    Tiling(AttentionMma.SIMT, 2, 8, 8),
)
"""For heads so large that no other tiling fits the card."""


def candidates(problem: Problem, architecture: Architecture) -> list[DoubleBufferedConfig]:
    """Those that use the card's quickest instructions, and fit its registers and shared memory."""
    available = AttentionMma.available(problem, architecture)
    tilings = [each for each in _TILINGS if each.mma in available]
    if AttentionMma.WARPGROUP in available:
        # mma.sync is of use beside it only for fewer rows than a warpgroup takes.
        tilings = [x for x in tilings if x.mma is AttentionMma.WARPGROUP or x.tile_m < 64]
    usual = [(tiling, _resident(tiling, problem, architecture)) for tiling in tilings]
    fitting = [DoubleBufferedConfig(tiling, resident) for tiling, resident in usual if resident]
    configs = fitting or [DoubleBufferedConfig(_last_resort(problem, architecture), 1)]
    if problem.quantises_weights:
        return configs
    splitting = (dataclasses.replace(config, splits_keys=True) for config in configs)
    sizes = problem.batches, problem.queries, problem.keys
    return [*configs, *(x for x in splitting if x.splits(*sizes, architecture) != 1)]


def _last_resort(problem: Problem, architecture: Architecture) -> Tiling:
    """It fits shared memory for every head size that is fused, but it may spill registers."""
    return next(
        tiling
        for tiling in _LAST_RESORTS
        if tiling.mma in AttentionMma.available(problem, architecture)
        and _shared_bytes(tiling, problem, architecture) <= architecture.shared_bytes
    )


def _resident(tiling: Tiling, problem: Problem, architecture: Architecture) -> int:
    """The blocks that a multiprocessor can hold, which is 0 if not even one fits."""
    threads, registers = tiling.threads(architecture), tiling.registers(problem, architecture)
    shared_bytes = _shared_bytes(tiling, problem, architecture)
    if not architecture.has_async_copy:
        registers += tiling.stage_bytes(problem) // (4 * threads)
        if tiling.loads_in_a_step(problem, architecture) > _MOST_LOADS_IN_FLIGHT:
            return 0
    if registers > _MOST_REGISTERS or shared_bytes > architecture.shared_bytes:
        return 0
    reserved = _RESERVED_SHARED_BYTES if architecture.vendor is Vendor.NVIDIA else 0
    return min(
        (architecture.shared_bytes + reserved) // (shared_bytes + reserved),
        max(architecture.registers // (threads * -(-registers // 8) * 8), 1),
        _MOST_RESIDENT,
    )

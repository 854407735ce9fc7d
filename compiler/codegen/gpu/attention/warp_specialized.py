"""Hopper's persistent kernel, `kernels/gpu/attention/warp_specialized.h`."""

import math
from dataclasses import dataclass

from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.gpu.attention.hooks import AttentionHooks
from compiler.codegen.gpu.attention.problem import Problem, Sizes
from compiler.codegen.gpu.attention.tiling import AttentionMma, Tiling
from compiler.codegen.gpu.attention.tma_heads import Heads, tma_heads
from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir.dims import Dim

_BARRIER_BYTES = 256
_LARGEST_ESTIMATE = {2: 232, 3: 176}
"""Of `Tiling.registers`, by the number of consumers. Three have 160 registers each, but the
estimate includes the addresses of K and V, which they do not need."""
_STAGES = ((2, 4), (2, 3), (2, 2), (1, 2))
"""The stages of Q, and those of K and V, in order of preference."""
_TILINGS = tuple(
    Tiling(AttentionMma.WARPGROUP, groups, 64, tile_n, speculative=True)
    for groups, tile_n in ((3, 128), (2, 128), (2, 96), (2, 64))
)
_FEWEST_TILES = 4
"""Over fewer tiles of keys, filling and draining the pipeline costs more than it saves."""


@dataclass(frozen=True)
class WarpSpecializedConfig:
    tiling: Tiling
    q_stages: int
    stages: int
    """Of K, and as many of V."""

    def shared_bytes(self, problem: Problem) -> int:
        tiles = self.q_stages * self.tiling.q_bytes(problem)
        return tiles + self.stages * self.tiling.stage_bytes(problem) + _BARRIER_BYTES

    def is_filled(self, batches: Dim, queries: Dim, keys: Dim, architecture: Architecture) -> Dim:
        is_long = dims.if_less(_FEWEST_TILES * self.tiling.tile_n, keys)
        return is_long * self.tiling.fills(architecture.multiprocessors, batches, queries)

    def cycles(self, problem: Problem, sizes: Sizes, architecture: Architecture) -> float:
        """The constants were fitted together with `tiling.Rates`."""
        tiling = self.tiling
        mean, most = problem.tiles_per_block(sizes, tiling.tile_m, tiling.tile_n)
        rounds = sizes.batches * -(-sizes.queries // tiling.tile_m) / architecture.multiprocessors
        products, softmax = tiling.product_cycles(problem), tiling.softmax_cycles(problem)
        # A step is bound by the tensor cores, or by the latency of one consumer's softmax.
        chain = 5.8 * softmax / tiling.groups + tiling.stall_cycles
        step = math.pow((products * 1.4) ** 4 + chain**4, 1 / 4)
        # Work of unequal lengths evens out over the blocks, and equal work comes in whole rounds.
        tiles = math.ceil(rounds) * mean if mean == most else max(rounds * mean, most)
        return tiles * step + math.ceil(rounds) * (tiling.row_cycles(problem) * 0.7 + 560) + 4800

    def render(self, context: KernelContext, problem: Problem) -> list[RenderedLaunch]:
        architecture, tiling, hooks = context.architecture, self.tiling, AttentionHooks(context)
        k, v = (self._loader(hooks, each) for each in tma_heads(context.layouts, hooks.gemm) or ())
        text = hooks.queries() + hooks.problem(tiling.mma.key_run) + hooks.result_epilogue()
        shared_bytes = self.shared_bytes(problem)
        settings = f"{tiling.text(problem)}, {self.q_stages}, {self.stages}, {shared_bytes}"
        text += f"  attention::warp_specialized<{settings}>(problem, q, {k}, {v}, epilogue);\n"
        work = problem.batches * dims.ceil_div(problem.queries, tiling.tile_m)
        hooks.function.limit(work + architecture.multiprocessors)
        launch = hooks.function.launch(
            "attention",
            text,
            dims.minimum(work, architecture.multiprocessors),
            threads=tiling.threads(architecture) + tiling.group_threads(architecture),
            shared_bytes=shared_bytes,
            headers=["gpu/attention/warp_specialized.h"],
            syncs_itself=True,
            is_template=True,
            resident=1,
            effort=9,
        )
        return [launch]

    def _loader(self, hooks: AttentionHooks, heads: Heads) -> str:
        function = hooks.function
        buffer = function.buffer_number(hooks.context.buffer(heads.source))
        name = function.tensor_map(heads.tensor_map(buffer, self.tiling.tile_n))
        inner, middle = (function.size(size) for size, _ in heads.axes[1:3])
        return f"attention::TmaHeads{{&{name}, (u32){inner}, (u32){middle}}}"


def candidates(problem: Problem, architecture: Architecture) -> list[WarpSpecializedConfig]:
    """Those that fit the registers, each with as many stages as shared memory holds."""
    if AttentionMma.WARPGROUP not in AttentionMma.available(problem, architecture):
        return []
    configs = []
    for tiling in _TILINGS if problem.fits_tma and not problem.quantises_weights else ():
        if tiling.registers(problem, architecture) > _LARGEST_ESTIMATE[tiling.groups]:
            continue
        deepest = (WarpSpecializedConfig(tiling, *stages) for stages in _STAGES)
        configs += [x for x in deepest if x.shared_bytes(problem) <= architecture.shared_bytes][:1]
    return configs

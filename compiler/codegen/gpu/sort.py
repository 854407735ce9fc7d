"""TopK on a GPU, by the templates in `kernels/gpu/sort.h`."""

from compiler.codegen.common.ranking import Ranking, ranking_of_top_k
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.family import fixed_family
from compiler.codegen.gpu.scan import SCAN_BYTES
from compiler.codegen.gpu.template_call import TemplateCall
from compiler.codegen.rendered import BufferRef, RenderedLaunch, Scratch
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.types import U64
from compiler.schedule.spec import KernelSpec

_HEADER = "gpu/sort.h"
_THREADS = 1024
_SELECT_BYTES = SCAN_BYTES + 4 * (2048 + 3)
_TILE = 2048
"""The entries that a block sorts in shared memory."""
_MERGE_THREADS = 128
_WAYS = 32
_MERGES = 4
"""Enough for the longest row."""
_SHORTEST_SEGMENT = 8192
_MOST_SEGMENTS = 128
_THINNING = 16
"""A segment is at least this many times k, or selecting from it would remove too little."""


def render(spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
    context, root = KernelContext(spec, architecture), spec.graph.root
    return rank_rows(context, ranking_of_top_k(root), context.buffer(root), "topk")


FAMILY = fixed_family("top k", render)


def rank_rows(
    context: KernelContext, ranking: Ranking, best: BufferRef, kind: str
) -> list[RenderedLaunch]:
    """Writes the indices to `best`. A launch that a run's sizes do not need has no blocks."""
    stages = _GpuRanking(context, ranking, best, kind)
    return [stages.select_in_segments(), stages.select_in_rows(), stages.sort(), *stages.merges()]


class _GpuRanking:
    """A long row is first cut down to its k best: each segment by one block, and then what the
    segments leave by another. What is left, or a whole row where that would gain little, is sorted.
    """

    def __init__(
        self, context: KernelContext, ranking: Ranking, best: BufferRef, kind: str
    ) -> None:
        self._context, self._ranking = context, ranking
        self._best, self._kind = best, kind
        self._key = f"u{8 * ranking.key_bytes}"
        self._entry = f"Entry<{self._key}>"
        length, k = ranking.length, ranking.k
        self._rows = ranking.rows * dims.if_less(0, k)
        few = dims.if_less(k, dims.maximum(_TILE, length // _THINNING) + 1)
        self._selects = 0 if k == length else dims.minimum(dims.if_less(_TILE, length), few)
        self._each = dims.maximum(
            _SHORTEST_SEGMENT, dims.minimum(k * _THINNING, length), length // _MOST_SEGMENTS + 1
        )
        whole = length // self._each
        self._stride = whole * k + dims.minimum(k, length - whole * self._each)
        self._candidates = self._scratch(self._stride * self._selects)
        self._sorted = dims.select(self._selects, k, length)
        self._longest = _TILE if dims.is_at_most(k, _TILE) else dims.bounds(length)[1]
        merged = self._sorted * dims.if_less(_TILE, self._sorted) if self._longest > _TILE else 0
        self._runs = self._scratch(merged), self._scratch(merged)

    def select_in_segments(self) -> RenderedLaunch:
        call, ranking = self._keyed_call(), self._ranking
        text = (
            f"select_in_segments<{_THREADS}>(key, "
            f"{call.sizes(ranking.length, self._each, ranking.k)}, "
            f"{call.memory(self._candidates, self._entry)}, {call.sizes(self._stride)})"
        )
        call.function.require(f"SELECT_BYTES == {_SELECT_BYTES}")
        blocks = self._rows * dims.ceil_div(ranking.length, self._each) * self._selects
        return call.launch(self._kind, _HEADER, text, blocks, _THREADS, _SELECT_BYTES)

    def select_in_rows(self) -> RenderedLaunch:
        call = TemplateCall(self._context)
        rows = call.memory(self._candidates, self._entry)
        text = f"select_in_rows<{_THREADS}>({rows}, {call.sizes(self._stride, self._ranking.k)})"
        blocks = self._rows * self._selects * dims.if_less(self._each, self._ranking.length)
        return call.launch(self._kind, _HEADER, text, blocks, _THREADS, _SELECT_BYTES)

    def sort(self) -> RenderedLaunch:
        call, length = self._keyed_call(), self._sorted
        entry = f"{self._entry}{{key(row, at), (i32)at}}"
        if self._selects != 0:
            candidates = call.memory(self._candidates, self._entry)
            candidate = f"({candidates})[row * {call.sizes(self._stride)} + at]"
            entry = f"{call.sizes(self._selects)} ? {candidate} : {entry}"
        call.define("load", f"[=](ix row, ix at) {{ return {entry}; }}")
        # A run is padded to a power of two, which is under twice its length.
        width = 1 << (length - 1).bit_length() if isinstance(length, int) else 2 * length - 1
        each = dims.maximum(_TILE // dims.maximum(width, 1), 1)
        text = (
            f"sort_runs<{_THREADS}, {_TILE}>(load, {call.sizes(self._ranking.rows, each)}, "
            f"{self._destination(call, 0)})"
        )
        runs = self._rows * (dims.ceil_div(length, _TILE) if self._longest > _TILE else 1)
        shared = _TILE * 2 * self._ranking.key_bytes
        return call.launch(self._kind, _HEADER, text, dims.ceil_div(runs, each), _THREADS, shared)

    def merges(self) -> list[RenderedLaunch]:
        launches = []
        blocks = dims.ceil_div(self._rows * self._sorted, _MERGE_THREADS)
        for number in range(_MERGES):
            if (run := _TILE * _WAYS**number) >= self._longest:
                break
            call = TemplateCall(self._context)
            text = (
                f"merge_runs<{_MERGE_THREADS}, {_WAYS}>("
                f"{call.memory(self._runs[number % 2], self._entry)}, "
                f"{call.sizes(self._ranking.rows, run)}, {self._destination(call, number + 1)})"
            )
            needed = dims.if_less(run, self._sorted)
            launches.append(call.launch(self._kind, _HEADER, text, blocks * needed, _MERGE_THREADS))
        return launches

    def _scratch(self, length: Dim) -> Scratch:
        return Scratch(U64, (self._ranking.rows, length, self._ranking.key_bytes // 4))

    def _keyed_call(self) -> TemplateCall:
        call = TemplateCall(self._context)
        with call.hook("key", self._ranking.rows, self._ranking.length) as hook:
            hook.result = self._ranking.key(hook.elements, *hook.index).text
        return call

    def _destination(self, call: TemplateCall, stage: int) -> str:
        runs, best = call.memory(self._runs[stage % 2], self._entry), call.memory(self._best, "i64")
        return f"Sorted<{self._key}>{{{runs}, {best}, {call.sizes(self._sorted, self._ranking.k)}}}"

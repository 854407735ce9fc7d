"""TopK: a heap for each row on a CPU, and `kernels/gpu/sort.h` on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass

from compiler.codegen.body import Scope, Term
from compiler.codegen.context import Context
from compiler.codegen.drafts import Call, Flat
from compiler.codegen.elements import Elements
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.indexing import unflatten
from compiler.ir.types import U64, DType, arithmetic_type
from compiler.plan import Buffer, Launch
from compiler.schedule.fusion import Group

SCAN_BYTES = 256
"""As in `kernels/gpu/scan.h`."""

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


@dataclass(frozen=True)
class Ranking:
    """The `k` lowest keys in each of `rows` rows."""

    rows: Dim
    length: Dim
    k: Dim
    key: Callable[[Elements, Dim, Dim], Term]
    """Of an element of a row."""
    key_bytes: int = 4


def key_of(elements: Elements, element: Term, dtype: DType, largest: bool) -> Term:
    """An unsigned integer that is lower the better the element is."""
    computed = arithmetic_type(dtype)
    bits = 8 * _key_bytes(dtype)
    template = f"key_of_f{bits}({{}})" if computed.kind == "f" else f"(u{bits}){{}}"
    if computed.kind == "i":
        template = f"({template} ^ (u{bits})1 << {bits - 1})"
    return elements.body.let(f"u{bits}", "~" * largest + template, element)


def _key_bytes(dtype: DType) -> int:
    return max(dtype.itemsize, 4)


def generate_top_k(context: Context, group: Group) -> list[Launch]:
    root, op = group.root, group.root.op
    assert isinstance(op, p.TopK)
    (x,) = root.inputs

    def key(elements: Elements, row: Dim, at: Dim) -> Term:
        element = elements.at(x, (*unflatten(row, x.shape[:-1]), at))
        return key_of(elements, element, x.dtype, op.largest)

    ranking = Ranking(dims.product(x.shape[:-1]), x.shape[-1], op.k, key, _key_bytes(x.dtype))
    if context.architecture.is_gpu:
        return rank_on_gpu(context, group, ranking, context.buffer(root), "topk")
    flat = Flat(context, group, ranking.rows, ranking.length)
    with flat.unit() as (scope, row):
        rank_on_cpu(flat, scope, row, ranking)
        best = flat.function.buffer(context.buffer(root), written=True)
        with flat.body.loop(scope, op.k) as (inner, rank):
            place = flat.body.index(row * op.k + rank)
            flat.body.write(f"{best}[{{}}] = best.entries[{rank}].index;", place, scope=inner)
    return [flat.launch("topk", "cpu/ranking.h", enabled=dims.if_less(0, op.k))]


def rank_on_cpu(
    flat: Flat,
    scope: Scope,
    row: Dim,
    ranking: Ranking,
    admits: Callable[[Elements, Dim, Dim], Term] | None = None,
) -> None:
    """Declare `best` in `scope`, with the entries of a row in order."""
    body, k = flat.body, ranking.k
    memory = flat.function.buffer(Buffer(U64, (ranking.rows, k, 2)), written=True)
    declaration = f"Ranking best = {{{{(Entry*){memory} + {{}}, {{}}, 0}}}};"
    body.write(declaration, body.index(row * k), body.index(k), scope=scope)
    with body.loop(scope, ranking.length) as (inner, at):
        wanted = admits(flat.elements, row, at) if admits else body.fixed("1", "i32")
        key = ranking.key(flat.elements, row, at)
        body.write(f"if ({{}}) offer(&best, {{}}, {at});", wanted, key, scope=inner)
    body.write("settle(&best);", scope=scope)


def rank_on_gpu(
    context: Context, group: Group, ranking: Ranking, best: Buffer, kind: str
) -> list[Launch]:
    """Write the indices to `best`. The launches that a run's sizes do not need have no blocks."""
    stages = _GpuRanking(context, group, ranking, best, kind)
    return [stages.select_in_segments(), stages.select_in_rows(), stages.sort(), *stages.merges()]


class _GpuRanking:
    """A long row is first cut down to its k best: each segment by one block, and then what the
    segments leave by another. What is left, or a whole row where that would gain little, is sorted.
    """

    def __init__(
        self, context: Context, group: Group, ranking: Ranking, best: Buffer, kind: str
    ) -> None:
        self._context, self._group, self._ranking = context, group, ranking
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

    def select_in_segments(self) -> Launch:
        call, ranking = self._keyed_call(), self._ranking
        text = (
            f"select_in_segments<{_THREADS}>(key, "
            f"{call.sizes(ranking.length, self._each, ranking.k)}, "
            f"{call.memory(self._candidates, self._entry)}, {call.sizes(self._stride)})"
        )
        blocks = self._rows * dims.ceil_div(ranking.length, self._each) * self._selects
        return call.launch(self._kind, _HEADER, text, blocks, _THREADS, _SELECT_BYTES)

    def select_in_rows(self) -> Launch:
        call = Call(self._context, self._group)
        rows = call.memory(self._candidates, self._entry)
        text = f"select_in_rows<{_THREADS}>({rows}, {call.sizes(self._stride, self._ranking.k)})"
        blocks = self._rows * self._selects * dims.if_less(self._each, self._ranking.length)
        return call.launch(self._kind, _HEADER, text, blocks, _THREADS, _SELECT_BYTES)

    def sort(self) -> Launch:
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

    def merges(self) -> list[Launch]:
        launches = []
        blocks = dims.ceil_div(self._rows * self._sorted, _MERGE_THREADS)
        for number in range(_MERGES):
            if (run := _TILE * _WAYS**number) >= self._longest:
                break
            call = Call(self._context, self._group)
            text = (
                f"merge_runs<{_MERGE_THREADS}, {_WAYS}>("
                f"{call.memory(self._runs[number % 2], self._entry)}, "
                f"{call.sizes(self._ranking.rows, run)}, {self._destination(call, number + 1)})"
            )
            needed = dims.if_less(run, self._sorted)
            launches.append(call.launch(self._kind, _HEADER, text, blocks * needed, _MERGE_THREADS))
        return launches

    def _scratch(self, length: Dim) -> Buffer:
        return Buffer(U64, (self._ranking.rows, length, self._ranking.key_bytes // 4))

    def _keyed_call(self) -> Call:
        call = Call(self._context, self._group)
        with call.hook("key", self._ranking.rows, self._ranking.length) as hook:
            hook.result = self._ranking.key(hook.elements, *hook.index).text
        return call

    def _destination(self, call: Call, stage: int) -> str:
        runs, best = call.memory(self._runs[stage % 2], self._entry), call.memory(self._best, "i64")
        return f"Sorted<{self._key}>{{{runs}, {best}, {call.sizes(self._sorted, self._ranking.k)}}}"

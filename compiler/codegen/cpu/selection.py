"""The kernels that go along a row in order on a CPU: scans, compaction, TopK and NMS."""

from collections.abc import Callable

from compiler.codegen.common.builder import KernelBuilder
from compiler.codegen.common.ranking import NmsProblems, Ranking, ranking_of_top_k
from compiler.codegen.common.scan import serial_scan
from compiler.codegen.expressions.body import Scope, Term
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.elements import Elements
from compiler.codegen.family import fixed_family
from compiler.codegen.rendered import RenderedLaunch, Scratch
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.types import F32, U64
from compiler.schedule.spec import KernelSpec


def render_scan(spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
    return [serial_scan(KernelContext(spec, architecture))]


def render_compact(spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
    context = KernelContext(spec, architecture)
    mask, counts = context.graph.root.inputs
    kernel = KernelBuilder(context, counts.size, p.Compact.TILE)
    body, elements = kernel.body, kernel.elements
    positions = kernel.function.buffer(context.buffer(context.graph.root), written=True)
    body.write("ix place = 0;", scope=body.top)
    with body.block(body.top, "for (ix tile = 0; tile < first; tile++)") as scope:
        tile = body.variable(Term("tile", "ix", scope), counts.size)
        body.write("place += {};", elements.at(counts, (tile,)), scope=scope)
    with kernel.unit() as (scope, unit):
        body.write("ix stop = place + {};", elements.at(counts, (unit,)), scope=scope)
        # Each position is stored, and kept only if it is true: a branch would be mispredicted.
        header = f"for (ix at = unit * {p.Compact.TILE}; place < stop; at++)"
        with body.block(scope, header) as inner:
            element = elements.at(mask, (body.variable(Term("at", "ix", inner), mask.size),))
            body.write(f"{positions}[place] = at, place += {{}};", element, scope=inner)
    return [kernel.launch("nonzero")]


def render_top_k(spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
    context, root = KernelContext(spec, architecture), spec.graph.root
    ranking = ranking_of_top_k(root)
    kernel = KernelBuilder(context, ranking.rows, ranking.length)
    with kernel.unit() as (scope, row):
        _rank_row(kernel, scope, row, ranking)
        best = kernel.function.buffer(context.buffer(root), written=True)
        with kernel.body.loop(scope, ranking.k) as (inner, rank):
            place = kernel.body.index(row * ranking.k + rank)
            kernel.body.write(f"{best}[{{}}] = best.entries[{rank}].index;", place, scope=inner)
    return [kernel.launch("topk", "cpu/ranking.h", enabled=dims.if_less(0, ranking.k))]


def render_nms(spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
    context, problems = KernelContext(spec, architecture), NmsProblems(spec.graph.root)
    kernel = KernelBuilder(context, problems.count, problems.length)
    body, elements = kernel.body, kernel.elements
    sides = kernel.function.buffer(Scratch(F32, (problems.count, 4, problems.limit)), written=True)
    result = kernel.function.buffer(context.buffer(context.graph.root), written=True)
    with kernel.unit() as (scope, problem):
        _rank_row(kernel, scope, problem, problems.ranking, problems.passes)
        start, limit = body.index(problem * problems.limit), body.index(problems.limit)
        body.write(f"Kept kept = {{{{{sides} + 4 * {{}}, {{}}, 0}}}};", start, limit, scope=scope)
        body.write(f"i32* chosen = {result} + {{}};", start, scope=scope)
        header = "for (ix rank = 0; rank < best.count && kept.count < kept.capacity; rank++)"
        with body.block(scope, header) as inner:
            index = Term("best.entries[rank].index", "ix", inner)
            at = body.variable(body.let("ix", "(ix){}", index), problems.length)
            box, threshold = problems.box(elements, problem, at), problems.threshold(elements)
            keep = "if (try_to_keep(&kept, {}, {})) chosen[kept.count - 1] = (i32){};"
            body.write(keep, box, threshold, index, scope=inner)
        body.write("for (ix i = kept.count; i < kept.capacity; i++) chosen[i] = -1;", scope=scope)
    return [kernel.launch("nms", "cpu/ranking.h", enabled=dims.if_less(0, problems.limit))]


def _rank_row(
    kernel: KernelBuilder,
    scope: Scope,
    row: Dim,
    ranking: Ranking,
    admits: Callable[[Elements, Dim, Dim], Term] | None = None,
) -> None:
    """Declares `best` in `scope`, and fills it by way of a heap with a row's entries in order."""
    body, k = kernel.body, ranking.k
    memory = kernel.function.buffer(Scratch(U64, (ranking.rows, k, 2)), written=True)
    declaration = f"Ranking best = {{{{(Entry*){memory} + {{}}, {{}}, 0}}}};"
    body.write(declaration, body.index(row * k), body.index(k), scope=scope)
    with body.loop(scope, ranking.length) as (inner, at):
        wanted = admits(kernel.elements, row, at) if admits else body.fixed("1", "i32")
        key = ranking.key(kernel.elements, row, at)
        body.write(f"if ({{}}) offer(&best, {{}}, {at});", wanted, key, scope=inner)
    body.write("settle(&best);", scope=scope)


SCAN = fixed_family("scan", render_scan)
COMPACT = fixed_family("compact", render_compact)
TOP_K = fixed_family("top k", render_top_k)
NMS = fixed_family("nms", render_nms)

"""Non-maximum suppression: rank each class's boxes by score, then go through them in that order."""

from compiler.codegen.body import Term
from compiler.codegen.context import Context
from compiler.codegen.drafts import Call, Flat
from compiler.codegen.elements import Elements
from compiler.codegen.sorting import SCAN_BYTES, Ranking, key_of, rank_on_cpu, rank_on_gpu
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.indexing import unflatten
from compiler.ir.types import F32, I64, U64
from compiler.plan import Buffer, Launch
from compiler.schedule.fusion import Group

_KIND = "nms"
_HEADER = "gpu/suppress.h"
_WORD = 64
_THREADS = 1024
_BOX_BYTES = 16
_FEW_KEPT = 256
"""One block tests each box against this many in less time than a table of overlaps takes."""
_TABLE_WORDS = 8 << 20
_WIDEST_TABLE = 384
"""In words. A table within `_TABLE_WORDS` is narrower."""
_SWEEP_BYTES = SCAN_BYTES + _WORD * (_BOX_BYTES + 8) + 8 * _WIDEST_TABLE


class _Problems:
    """A problem is one class of one image."""

    def __init__(self, group: Group) -> None:
        self._boxes, self._scores, self._threshold, self._floor = group.root.inputs
        self.count = dims.product(self._scores.shape[:2])
        self.length = self._scores.shape[2]
        self.limit = group.root.shape[2]
        self.ranking = Ranking(self.count, self.length, self.length, self._key)

    def threshold(self, elements: Elements) -> Term:
        return elements.at(self._threshold, ())

    def box(self, elements: Elements, problem: Dim, at: Dim) -> Term:
        image, _ = unflatten(problem, self._scores.shape[:2])
        corners = (elements.at(self._boxes, (image, at, i)) for i in range(4))
        return elements.body.let("Box", "box_between({}, {}, {}, {})", *corners)

    def passes(self, elements: Elements, problem: Dim, at: Dim) -> Term:
        score, floor = self._score(elements, problem, at), elements.at(self._floor, ())
        return elements.body.let("i32", "{} > {}", score, floor)

    def _score(self, elements: Elements, problem: Dim, at: Dim) -> Term:
        return elements.at(self._scores, (*unflatten(problem, self._scores.shape[:2]), at))

    def _key(self, elements: Elements, problem: Dim, at: Dim) -> Term:
        """Boxes that do not pass come last, those with a score of NaN too."""
        key = key_of(elements, self._score(elements, problem, at), F32, largest=True)
        return elements.body.let("u32", "{} ? {} : ~0u", self.passes(elements, problem, at), key)


def generate_suppression(context: Context, group: Group) -> list[Launch]:
    generator = _on_gpu if context.architecture.is_gpu else _on_cpu
    return generator(context, group, _Problems(group))


def _on_cpu(context: Context, group: Group, problems: _Problems) -> list[Launch]:
    flat = Flat(context, group, problems.count, problems.length)
    body, elements = flat.body, flat.elements
    sides = flat.function.buffer(Buffer(F32, (problems.count, 4, problems.limit)), written=True)
    result = flat.function.buffer(context.buffer(group.root), written=True)
    with flat.unit() as (scope, problem):
        rank_on_cpu(flat, scope, problem, problems.ranking, problems.passes)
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
    return [flat.launch(_KIND, "cpu/ranking.h", enabled=dims.if_less(0, problems.limit))]


def _on_gpu(context: Context, group: Group, problems: _Problems) -> list[Launch]:
    """Where many boxes may be kept, the whole GPU first finds which boxes overlap which."""
    count, length, limit = problems.count, problems.length, problems.limit
    words = dims.ceil_div(length, _WORD)
    tabulated = dims.minimum(
        dims.if_less(_FEW_KEPT, limit), dims.if_less(count * length * words, _TABLE_WORDS)
    )
    order = Buffer(I64, (count, length))
    table = Buffer(U64, (count, length, words * tabulated))
    kept_boxes = Buffer(F32, (count, limit, 4))

    call, common = _call(context, group, problems, order)
    text = f"tabulate_overlaps({common}, {call.memory(table, 'u64')})"
    blocks = count * words * words * tabulated
    tabulate = call.launch(_KIND, _HEADER, text, blocks, _WORD, _WORD * _BOX_BYTES)

    call, common = _call(context, group, problems, order)
    text = (
        f"sweep<{_THREADS}>({common}, "
        f"{call.function.size(tabulated)} ? {call.memory(table, 'u64')} : nullptr, "
        f"{call.memory(kept_boxes, 'Box')}, {call.sizes(limit)}, "
        f"{call.memory(context.buffer(group.root), 'i32')})"
    )
    blocks = count * dims.if_less(0, limit)
    sweep = call.launch(_KIND, _HEADER, text, blocks, _THREADS, _SWEEP_BYTES)
    return [*rank_on_gpu(context, group, problems.ranking, order, _KIND), tabulate, sweep]


def _call(context: Context, group: Group, problems: _Problems, order: Buffer) -> tuple[Call, str]:
    """With the arguments that both templates start with."""
    call = Call(context, group)
    for name, element in (("box", problems.box), ("passes", problems.passes)):
        with call.hook(name, problems.count, problems.length) as hook:
            hook.result = element(hook.elements, *hook.index).text
    with call.hook("threshold") as hook:
        hook.result = problems.threshold(hook.elements).text
    ranked = f"{call.memory(order, 'i64')}, {call.sizes(problems.length)}"
    return call, f"box, passes, threshold(), {ranked}"

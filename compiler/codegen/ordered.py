"""Kernels in which elements depend on one another: scatters, running sums and compaction."""

from compiler.codegen import scalars
from compiler.codegen.accumulators import Accumulator
from compiler.codegen.body import Term
from compiler.codegen.context import Context
from compiler.codegen.drafts import Call, Flat, lane_width
from compiler.codegen.memory import store
from compiler.codegen.nests import gpu_width
from compiler.codegen.sorting import SCAN_BYTES
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.indexing import unflatten
from compiler.ir.primitives import Op
from compiler.ir.types import BOOL, F32, I32, DType, arithmetic_type
from compiler.plan import Buffer, Launch
from compiler.schedule.fusion import Group

_HEADER = "gpu/scan.h"
_SCAN_THREADS = 256
_SHORT_ROW = 32
"""Up to this length, one thread accumulates a row."""
_SHORTEST_SEGMENT = 4096
_MOST_SEGMENTS = 2048


def generate_scatter(context: Context, group: Group) -> list[Launch]:
    """Copy the data, then put the updates in: atomically on a GPU, in order on a CPU."""
    root = group.root
    assert isinstance(root.op, p.Scatter)
    data, indices, updates = root.inputs
    buffer, order = context.buffer(root), context.layouts.orders[root]
    # Lanes stay within a row, since two updates of different rows may go to one place.
    width = lane_width(context, group, root.shape[order[-1]]) if root.rank > 1 else 1

    copy = Flat(context, group, root.size // width, width)
    with copy.run(root.shape, order, width) as (scope, index):
        store(copy.body, scope, buffer, context.offset(root, index), copy.elements.at(data, index))

    put = Flat(context, group, updates.size // width, work=None)
    body = put.body
    with put.run(updates.shape, order, width) as (scope, index):
        at = put.elements.position(root, indices, index[:1], 0, True)
        place, update = context.offset(root, (at, *index[1:])), put.elements.at(updates, index)
        with body.block(scope, f"if ({body.index(root.shape[0]).text} > 0)") as inner:
            if root.op.op is None:
                store(body, inner, buffer, place, update)
            else:
                target = f"{put.function.buffer(buffer, written=True)}[{{0}}]"
                statement = _update(root.op.op, buffer.dtype, target, body.gpu)
                body.write(f"{statement};", body.offset(place, root.size), update, scope=inner)
    return [copy.launch("scatter"), put.launch("scatter")]


def _update(op: Op, dtype: DType, target: str, gpu: bool) -> str:
    if gpu and op is Op.ADD and dtype in (F32, I32):
        return f"atomic_add(&{target}, {{1}})"
    old = scalars.decode(dtype).format("old" if gpu else target)
    new = scalars.encode(dtype).format(f"({scalars.operation(op, dtype).format(old, '{1}')})")
    if not gpu:
        return f"{target} = {new}"
    stored = scalars.stored_as(dtype)
    return f"atomic_change(&{target}, [&]({stored} old) -> {stored} {{{{ return {new}; }}}})"


def generate_cumulative(context: Context, group: Group) -> list[Launch]:
    if not context.architecture.is_gpu:
        return [_accumulate_rows(context, group, 1)]
    long = dims.if_less(_SHORT_ROW, group.root.shape[-1])
    return [_accumulate_rows(context, group, 1 - long), *_scan_segments(context, group, long)]


def _accumulate_rows(context: Context, group: Group, enabled: Dim) -> Launch:
    root = group.root
    assert isinstance(root.op, p.Cumulative)
    rows = Flat(context, group, dims.product(root.shape[:-1]), root.shape[-1])
    with rows.unit() as (scope, unit):
        total = Accumulator(rows.body, scope, root.op.op, root.dtype)
        with rows.body.loop(scope, root.shape[-1]) as (inner, at):
            index = (*unflatten(unit, root.shape[:-1]), at)
            total.add(inner, rows.elements.at(root.inputs[0], index))
            place = context.offset(root, index)
            store(rows.body, inner, context.buffer(root), place, total.so_far(inner))
    return rows.launch("scan", enabled=enabled)


def _scan_segments(context: Context, group: Group, enabled: Dim) -> list[Launch]:
    """A block for each segment of a row. It starts from the totals of those before it."""
    root, op = group.root, group.root.op
    assert isinstance(op, p.Cumulative)
    *outer, length = root.shape
    rows, ctype = dims.product(outer), scalars.computed_as(root.dtype)
    each = dims.maximum(_SHORTEST_SEGMENT, length // _MOST_SEGMENTS + 1)
    segments = dims.ceil_div(length, each)
    totals = Buffer(I32 if root.dtype == BOOL else arithmetic_type(root.dtype), (rows, segments))
    combined = scalars.operation(op.op, root.dtype).format("a", "b")
    nothing = scalars.literal(p.identity(op.op, root.dtype), root.dtype)

    def start() -> tuple[Call, str]:
        call = Call(context, group)
        with call.hook("load", rows, length) as hook:
            row, at = hook.index
            hook.result = hook.elements.at(root.inputs[0], (*unflatten(row, outer), at)).text
        call.define("combine", f"[]({ctype} a, {ctype} b) -> {ctype} {{ return {combined}; }}")
        arguments = f"{nothing}, {call.sizes(length, each)}, {call.memory(totals, ctype)}"
        return call, f"<{_SCAN_THREADS}, {ctype}>(load, combine, {arguments}"

    def launch(call: Call, text: str, needed: Dim) -> Launch:
        blocks = rows * segments * needed
        return call.launch("scan", _HEADER, text, blocks, _SCAN_THREADS, SCAN_BYTES)

    call, common = start()
    first = launch(call, f"total_segments{common})", dims.if_less(_SHORTEST_SEGMENT, length))
    call, common = start()
    with call.hook("store", rows, length, more=f", {ctype} x") as hook:
        row, at = hook.index
        top = hook.body.top
        store(hook.body, top, context.buffer(root), row * length + at, Term("x", ctype, top))
    return [first, launch(call, f"scan_segments{common}, store)", enabled)]


def generate_compact(context: Context, group: Group) -> list[Launch]:
    generator = _compact_on_gpu if context.architecture.is_gpu else _compact_on_cpu
    return [generator(context, group)]


def _compact_on_gpu(context: Context, group: Group) -> Launch:
    (mask, counts), call = group.root.inputs, Call(context, group)
    lanes, threads = gpu_width(group, mask.size), p.Compact.TILE // 32
    with call.hook("bits", mask.size // lanes) as hook:
        body, hook.result = hook.body, "word"
        body.write("u32 word = 0;", scope=body.top)
        with body.block(body.top) as scope:
            lane = body.add_lanes(scope, lanes)
            element = hook.elements.at(mask, (hook.index[0] * lanes + lane,))
            body.write("word |= (u32){} << {};", element, body.index(lane), scope=scope)
    with call.hook("count", counts.size) as hook:
        hook.result = hook.elements.at(counts, hook.index).text
    positions = call.memory(context.buffer(group.root), "i64")
    text = (
        f"compact<{threads}, {lanes}>(bits, count, {call.sizes(mask.size // lanes)}, {positions})"
    )
    return call.launch("nonzero", _HEADER, text, counts.size, threads, SCAN_BYTES)


def _compact_on_cpu(context: Context, group: Group) -> Launch:
    mask, counts = group.root.inputs
    flat = Flat(context, group, counts.size, p.Compact.TILE)
    body, elements = flat.body, flat.elements
    positions = flat.function.buffer(context.buffer(group.root), written=True)
    body.write("ix place = 0;", scope=body.top)
    with body.block(body.top, "for (ix tile = 0; tile < first; tile++)") as scope:
        tile = body.variable(Term("tile", "ix", scope), counts.size)
        body.write("place += {};", elements.at(counts, (tile,)), scope=scope)
    with flat.unit() as (scope, unit):
        body.write("ix stop = place + {};", elements.at(counts, (unit,)), scope=scope)
        # Each position is stored, and kept only if it is true: a branch would be mispredicted.
        header = f"for (ix at = unit * {p.Compact.TILE}; place < stop; at++)"
        with body.block(scope, header) as inner:
            element = elements.at(mask, (body.variable(Term("at", "ix", inner), mask.size),))
            body.write(f"{positions}[place] = at, place += {{}};", element, scope=inner)
    return flat.launch("nonzero")

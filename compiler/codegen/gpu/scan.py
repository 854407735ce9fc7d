"""Running reductions on a GPU, and the positions at which a mask is true."""

from compiler.codegen.common.builder import gpu_vector_width
from compiler.codegen.common.scan import serial_scan
from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.body import Term
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.memory import store
from compiler.codegen.family import fixed_family
from compiler.codegen.gpu.template_call import TemplateCall
from compiler.codegen.rendered import RenderedLaunch, Scratch
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.indexing import unflatten
from compiler.ir.types import BOOL, I32, arithmetic_type
from compiler.schedule.spec import KernelSpec

SCAN_BYTES = 256
"""The shared memory of `block_scan`."""

_HEADER = "gpu/scan.h"
_SCAN_THREADS = 256
_SHORT_ROW = 32
"""Up to this length, one thread accumulates a row."""
_SHORTEST_SEGMENT = 4096
_MOST_SEGMENTS = 2048


def render_scan(spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
    context = KernelContext(spec, architecture)
    is_long = dims.if_less(_SHORT_ROW, context.graph.root.shape[-1])
    return [serial_scan(context, 1 - is_long), *_scan_segments(context, is_long)]


def _scan_segments(context: KernelContext, enabled: Dim) -> list[RenderedLaunch]:
    """A block for each segment of a row. It starts from the totals of those before it."""
    root, op = context.graph.root, context.graph.root.op
    assert isinstance(op, p.Cumulative)
    *outer, length = root.shape
    rows, ctype = dims.product(outer), scalars.computed_as(root.dtype)
    each = dims.maximum(_SHORTEST_SEGMENT, length // _MOST_SEGMENTS + 1)
    segments = dims.ceil_div(length, each)
    totals = Scratch(I32 if root.dtype == BOOL else arithmetic_type(root.dtype), (rows, segments))
    combined = scalars.operation(op.op, root.dtype).format("a", "b")
    nothing = scalars.literal(p.identity(op.op, root.dtype), root.dtype)

    def start() -> tuple[TemplateCall, str]:
        call = TemplateCall(context, has_flat_indices=False)
        with call.hook("load", rows, length) as hook:
            row, at = hook.index
            hook.result = hook.elements.at(root.inputs[0], (*unflatten(row, outer), at)).text
        call.define("combine", f"[]({ctype} a, {ctype} b) -> {ctype} {{ return {combined}; }}")
        arguments = f"{nothing}, {call.sizes(length, each)}, {call.memory(totals, ctype)}"
        return call, f"<{_SCAN_THREADS}, {ctype}>(load, combine, {arguments}"

    def launch(call: TemplateCall, text: str, needed: Dim) -> RenderedLaunch:
        blocks = rows * segments * needed
        call.function.require(f"SCAN_BYTES == {SCAN_BYTES}")
        return call.launch("scan", _HEADER, text, blocks, _SCAN_THREADS, SCAN_BYTES)

    call, common = start()
    first = launch(call, f"total_segments{common})", dims.if_less(_SHORTEST_SEGMENT, length))
    call, common = start()
    with call.hook("store", rows, length, more=f", {ctype} x") as hook:
        row, at = hook.index
        top = hook.body.top
        store(hook.body, top, context.buffer(root), row * length + at, Term("x", ctype, top))
    return [first, launch(call, f"scan_segments{common}, store)", enabled)]


def render_compact(spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
    context = KernelContext(spec, architecture)
    (mask, counts), call = context.graph.root.inputs, TemplateCall(context)
    lanes, threads = gpu_vector_width(context.graph, mask.size), p.Compact.TILE // 32
    with call.hook("bits", mask.size // lanes) as hook:
        body, hook.result = hook.body, "word"
        body.write("u32 word = 0;", scope=body.top)
        with body.block(body.top) as scope:
            lane = body.add_lanes(scope, lanes)
            element = hook.elements.at(mask, (hook.index[0] * lanes + lane,))
            body.write("word |= (u32){} << {};", element, body.index(lane), scope=scope)
    with call.hook("count", counts.size) as hook:
        hook.result = hook.elements.at(counts, hook.index).text
    positions = call.memory(context.buffer(context.graph.root), "i64")
    text = (
        f"compact<{threads}, {lanes}>(bits, count, {call.sizes(mask.size // lanes)}, {positions})"
    )
    call.function.require(f"SCAN_BYTES == {SCAN_BYTES}")
    return [call.launch("nonzero", _HEADER, text, counts.size, threads, SCAN_BYTES)]


SCAN = fixed_family("scan", render_scan)
COMPACT = fixed_family("compact", render_compact)

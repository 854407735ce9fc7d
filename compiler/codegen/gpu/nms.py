"""Non-maximum suppression on a GPU, by the templates in `kernels/gpu/suppress.h`."""

from compiler.codegen.common.ranking import NmsProblems
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.family import fixed_family
from compiler.codegen.gpu.scan import SCAN_BYTES
from compiler.codegen.gpu.sort import rank_rows
from compiler.codegen.gpu.template_call import TemplateCall
from compiler.codegen.rendered import BufferRef, RenderedLaunch, Scratch
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir.types import F32, I64, U64
from compiler.schedule.spec import KernelSpec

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


def render(spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
    """Where many boxes may be kept, the whole GPU first finds which boxes overlap which."""
    context, problems = KernelContext(spec, architecture), NmsProblems(spec.graph.root)
    count, length, limit = problems.count, problems.length, problems.limit
    words = dims.ceil_div(length, _WORD)
    tabulated = dims.minimum(
        dims.if_less(_FEW_KEPT, limit), dims.if_less(count * length * words, _TABLE_WORDS)
    )
    order = Scratch(I64, (count, length))
    table = Scratch(U64, (count, length, words * tabulated))
    kept_boxes = Scratch(F32, (count, limit, 4))

    call, common = _call(context, problems, order)
    text = f"tabulate_overlaps({common}, {call.memory(table, 'u64')})"
    blocks = count * words * words * tabulated
    tabulate = call.launch(_KIND, _HEADER, text, blocks, _WORD, _WORD * _BOX_BYTES)

    call, common = _call(context, problems, order)
    text = (
        f"sweep<{_THREADS}>({common}, "
        f"{call.function.size(tabulated)} ? {call.memory(table, 'u64')} : nullptr, "
        f"{call.memory(kept_boxes, 'Box')}, {call.sizes(limit)}, "
        f"{call.memory(context.buffer(context.graph.root), 'i32')})"
    )
    call.function.require(f"WORD == {_WORD} && sizeof(Box) == {_BOX_BYTES}")
    call.function.require(f"sizeof(SweepMemory) + 8 * {_WIDEST_TABLE - 1} <= {_SWEEP_BYTES}")
    blocks = count * dims.if_less(0, limit)
    sweep = call.launch(_KIND, _HEADER, text, blocks, _THREADS, _SWEEP_BYTES)
    return [*rank_rows(context, problems.ranking, order, _KIND), tabulate, sweep]


def _call(
    context: KernelContext, problems: NmsProblems, order: BufferRef
) -> tuple[TemplateCall, str]:
    """A call with the hooks and the arguments that both templates start with."""
    call = TemplateCall(context)
    for name, element in (("box", problems.box), ("passes", problems.passes)):
        with call.hook(name, problems.count, problems.length) as hook:
            hook.result = element(hook.elements, *hook.index).text
    with call.hook("threshold") as hook:
        hook.result = problems.threshold(hook.elements).text
    ranked = f"{call.memory(order, 'i64')}, {call.sizes(problems.length)}"
    return call, f"box, passes, threshold(), {ranked}"


FAMILY = fixed_family("nms", render)

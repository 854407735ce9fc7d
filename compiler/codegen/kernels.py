"""Which generator writes the kernels of which group."""

from collections.abc import Callable

from compiler.codegen.context import Context
from compiler.codegen.cpu_gemm import generate_cpu_gemm
from compiler.codegen.cpu_nests import generate_cpu_nest
from compiler.codegen.gpu_gemm import generate_attention, generate_gpu_gemm
from compiler.codegen.nests import generate_gpu_nest
from compiler.codegen.ordered import generate_compact, generate_cumulative, generate_scatter
from compiler.codegen.sampling import generate_roi_align
from compiler.codegen.sorting import generate_top_k
from compiler.codegen.strips import generate_strips, strip_pixels
from compiler.codegen.suppression import generate_suppression
from compiler.errors import Error
from compiler.ir import primitives as p
from compiler.ir.gemm import is_tiled
from compiler.plan import Launch
from compiler.schedule.fusion import Group

Generator = Callable[[Context, Group], list[Launch]]

_TEMPLATES: dict[type, Generator] = {
    p.Attention: generate_attention,
    p.Scatter: generate_scatter,
    p.Cumulative: generate_cumulative,
    p.Compact: generate_compact,
    p.RoiAlign: generate_roi_align,
    p.TopK: generate_top_k,
    p.Suppress: generate_suppression,
}


def generate(context: Context, group: Group) -> list[Launch]:
    if 0 in group.root.shape:
        return []
    try:
        return [each for each in _generator(context, group)(context, group) if each.blocks != 0]
    except Error as error:
        node = group.anchor or group.root.node
        if node and node.origin and not error.operator:
            error.operator, error.node = node.origin.operator, node.origin.name
        raise


def _generator(context: Context, group: Group) -> Generator:
    nest = generate_gpu_nest if context.architecture.is_gpu else generate_cpu_nest
    if group.anchor is None:
        return nest
    op = group.anchor.op
    if isinstance(op, p.Conv | p.MatMul) and is_tiled(op, *group.anchor.inputs):
        return generate_gpu_gemm if context.architecture.is_gpu else generate_cpu_gemm
    if strip_pixels(context, group) > 1:
        return generate_strips
    return _TEMPLATES.get(type(op), nest)

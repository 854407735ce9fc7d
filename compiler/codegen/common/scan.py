"""Running sums and products, one element after another."""

from compiler.codegen.common.builder import KernelBuilder
from compiler.codegen.expressions.accumulators import Accumulator
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.memory import store
from compiler.codegen.rendered import RenderedLaunch
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.indexing import unflatten


def serial_scan(context: KernelContext, enabled: Dim = 1) -> RenderedLaunch:
    """One thread, or one iteration, goes along each row."""
    root = context.graph.root
    assert isinstance(root.op, p.Cumulative)
    rows = KernelBuilder(context, dims.product(root.shape[:-1]), root.shape[-1])
    with rows.unit() as (scope, unit):
        total = Accumulator(rows.body, scope, root.op.op, root.dtype)
        with rows.body.loop(scope, root.shape[-1], total.strips(root.shape[-1])) as (inner, at):
            index = (*unflatten(unit, root.shape[:-1]), at)
            total.add(inner, rows.elements.at(root.inputs[0], index))
            place = context.layouts.offset(root, index)
            store(rows.body, inner, context.buffer(root), place, total.so_far(inner))
    return rows.launch("scan", enabled=enabled)

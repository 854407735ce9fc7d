"""Scatter: a copy of a tensor in which some rows are replaced or combined with updates."""

from compiler.codegen.common.builder import KernelBuilder, gpu_block_size, vector_width
from compiler.codegen.expressions import scalars
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.memory import store
from compiler.codegen.family import fixed_family
from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import Architecture
from compiler.ir import primitives as p
from compiler.ir.primitives import Op
from compiler.ir.types import F32, I32, DType
from compiler.schedule.spec import KernelSpec


def render(spec: KernelSpec, architecture: Architecture) -> list[RenderedLaunch]:
    """Copies the data, unless the output aliases it, and then puts the updates in.

    A GPU combines an update with its element atomically, and a CPU applies the updates in order.
    """
    context = KernelContext(spec, architecture)
    root = context.graph.root
    assert isinstance(root.op, p.Scatter)
    data, indices, updates = root.inputs
    buffer, order = context.buffer(root), context.layouts.orders[root]
    # Lanes stay within a row, since two updates of different rows may go to one place.
    width = vector_width(context, root.shape[order[-1]]) if root.rank > 1 else 1

    copy = KernelBuilder(context, root.size // width, width, gpu_block_size(root.size // width))
    with copy.vector(root.shape, order, width) as (scope, index):
        store(
            copy.body,
            scope,
            buffer,
            context.layouts.offset(root, index),
            copy.elements.at(data, index),
        )

    put = KernelBuilder(context, updates.size // width, None, gpu_block_size(updates.size // width))
    body = put.body
    with put.vector(updates.shape, order, width) as (scope, index):
        at = put.elements.position(root, indices, index[:1], 0, True)
        place, update = (
            context.layouts.offset(root, (at, *index[1:])),
            put.elements.at(updates, index),
        )
        with body.block(scope, f"if ({body.index(root.shape[0]).text} > 0)") as inner:
            if root.op.op is None:
                store(body, inner, buffer, place, update)
            else:
                target = f"{put.function.buffer(buffer, written=True)}[{{0}}]"
                statement = _update(root.op.op, buffer.dtype, target, body.gpu)
                body.write(f"{statement};", body.offset(place, root.size), update, scope=inner)
    is_in_place = root in context.graph.aliases
    return [copy.launch("scatter", enabled=int(not is_in_place)), put.launch("scatter")]


def _update(op: Op, dtype: DType, target: str, gpu: bool) -> str:
    if gpu and op is Op.ADD and dtype in (F32, I32):
        return f"atomic_add(&{target}, {{1}})"
    old = scalars.decode(dtype).format("old" if gpu else target)
    new = scalars.encode(dtype).format(f"({scalars.operation(op, dtype).format(old, '{1}')})")
    if not gpu:
        return f"{target} = {new}"
    stored = scalars.stored_as(dtype)
    return f"atomic_change(&{target}, [&]({stored} old) -> {stored} {{{{ return {new}; }}}})"


FAMILY = fixed_family("scatter", render)

"""Large depthwise convolutions and poolings on a GPU.

Their time goes to loading and converting each element once for every window that holds it. So a
thread takes a strip of neighbouring pixels, whose windows overlap.
"""

from compiler.codegen.context import Context
from compiler.codegen.drafts import Flat
from compiler.codegen.nests import gpu_width
from compiler.codegen.windows import Sweep, is_by_channel
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.types import replaced
from compiler.plan import Launch
from compiler.schedule.fusion import Group
from compiler.schedule.layouts import with_innermost

_PIXELS = 4
_MOST_LANES = 8
_WIDEST_WINDOW = 13
_LEAST_ELEMENTS = 1 << 20
"""A smaller tensor needs threads more than it needs fewer loads."""


def gains_from_strips(context: Context, group: Group) -> bool:
    if not context.architecture.is_gpu or group.anchor is None:
        return False
    (value,), op = group.anchor.outputs, group.anchor.op
    if not isinstance(op, p.Conv | p.WindowReduce) or not is_by_channel(value):
        return False
    taps, stride, dilation = op.window.size[-1], op.window.strides[-1], op.window.dilations[-1]
    return bool(
        context.layouts.orders[value] == with_innermost(value.rank, 1)
        and isinstance(taps, int)
        and dilation == 1
        and stride < taps <= _WIDEST_WINDOW
        and dims.is_at_most(_PIXELS, value.shape[-1])
        and dims.is_at_most(_LEAST_ELEMENTS, value.size)
    )


def generate_strips(context: Context, group: Group) -> list[Launch]:
    assert group.anchor is not None
    (value,) = group.anchor.outputs
    width, last = min(gpu_width(group, value.shape[1]), _MOST_LANES), value.shape[-1]
    strips = replaced(value.shape, value.rank - 1, dims.ceil_div(last, _PIXELS))
    kernel = Flat(context, group, dims.product(strips) // width)
    with kernel.run(strips, context.layouts.orders[value], width) as (scope, (*outer, strip)):
        # The last strip of a row may overlap the one before it.
        first = dims.minimum(strip * _PIXELS, last - _PIXELS)
        indices = [(*outer, first + pixel) for pixel in range(_PIXELS)]
        for index, term in zip(indices, Sweep(kernel.elements, value).strip(indices), strict=True):
            kernel.elements.finish(scope, index, term)
    return [kernel.launch("direct" if isinstance(value.op, p.Conv) else "pool")]

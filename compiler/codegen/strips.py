"""Depthwise convolutions and poolings on a GPU, where their windows overlap.

Their time goes to loading and converting each element once for every window that holds it. So a
thread takes a strip of neighbouring pixels. The sizes here were timed on an H100.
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

_LONG_STRIPS = (8, 7, 6, 5, 4)
_MOST_SUMS = 32
_LARGE_TENSOR = 1 << 20
"""A smaller one needs threads more than it needs fewer loads."""
_WIDE_WINDOW = 5
_WIDEST_WINDOW = 13


def strip_pixels(context: Context, group: Group) -> int:
    """How many pixels a thread takes. With 1, the kernel is an ordinary nest."""
    if not context.architecture.is_gpu or group.anchor is None:
        return 1
    (value,), op = group.anchor.outputs, group.anchor.op
    if not isinstance(op, p.Conv | p.WindowReduce) or not is_by_channel(value):
        return 1
    window, row = op.window, value.shape[-1]
    taps, has_channels_last = window.size[-1], context.layouts.orders[value][-1] == 1
    if not isinstance(taps, int) or not isinstance(row, int) or not has_channels_last:
        return 1
    if window.dilations[-1] != 1 or not 2 * window.strides[-1] < taps <= _WIDEST_WINDOW:
        return 1
    fitting = [pixels for pixels in _LONG_STRIPS if pixels <= row]
    if fitting and dims.is_at_most(_LARGE_TENSOR, value.size):
        return min(fitting, key=lambda pixels: -(-row // pixels) * (pixels + taps))
    return min(row, 2) if taps >= _WIDE_WINDOW else 1


def generate_strips(context: Context, group: Group) -> list[Launch]:
    assert group.anchor is not None
    (value,), pixels = group.anchor.outputs, strip_pixels(context, group)
    width, row = gpu_width(group, value.shape[1]), value.shape[-1]
    while width * pixels > _MOST_SUMS:
        width //= 2
    strips = replaced(value.shape, value.rank - 1, dims.ceil_div(row, pixels))
    kernel = Flat(context, group, dims.product(strips) // width)
    with kernel.run(strips, with_innermost(value.rank, 1), width) as (scope, (*outer, strip)):
        # The last strip of a row may overlap the one before it.
        first = dims.minimum(strip * pixels, row - pixels)
        indices = [(*outer, first + pixel) for pixel in range(pixels)]
        for index, term in zip(indices, Sweep(kernel.elements, value).strip(indices), strict=True):
            kernel.elements.finish(scope, index, term)
    return [kernel.launch("direct" if isinstance(value.op, p.Conv) else "pool")]

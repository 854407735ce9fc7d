"""Depthwise convolutions and poolings on a GPU, with thread coarsening.

Where windows overlap, the time goes to loading and converting each element once for every window
that holds it. So a thread computes several neighbouring pixels of a row, which share their loads.
The thresholds here were timed on an H100.
"""

from dataclasses import dataclass

from compiler.codegen.common.builder import KernelBuilder, gpu_vector_width
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.windows import WindowLoop, is_by_channel
from compiler.codegen.family import Family
from compiler.codegen.rendered import RenderedLaunch
from compiler.hardware.architectures import Architecture
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.gemm import SERIAL_PRODUCTS
from compiler.ir.graph import Value
from compiler.ir.types import replaced
from compiler.schedule.addressing import with_innermost
from compiler.schedule.spec import KernelSpec

_PIXELS = (8, 7, 6, 5, 4, 2)
_MOST_ACCUMULATORS = 32
_LARGE_TENSOR = 1 << 20
"""A smaller tensor needs many threads more than it needs fewer loads."""
_WIDE_WINDOW = 5
_WIDEST_WINDOW = 13


@dataclass(frozen=True)
class Coarsening:
    pixels: int
    """The neighbouring pixels that one thread computes."""


def gains_from_coarsening(spec: KernelSpec) -> bool:
    anchor = spec.graph.anchor
    assert anchor is not None
    (value,), op = anchor.outputs, anchor.op
    if not isinstance(op, p.Conv | p.WindowReduce) or not is_by_channel(value):
        return False
    window, row = op.window, value.shape[-1]
    taps, has_channels_last = window.size[-1], spec.graph.layouts.orders[value][-1] == 1
    if not isinstance(taps, int) or not isinstance(row, int) or not has_channels_last:
        return False
    if window.dilations[-1] != 1 or not 2 * window.strides[-1] < taps <= _WIDEST_WINDOW:
        return False
    if not dims.is_at_most(dims.product(window.size), SERIAL_PRODUCTS):
        return False
    return _takes_many_pixels(value) or (taps >= _WIDE_WINDOW and row > 1)


def _takes_many_pixels(value: Value) -> bool:
    return bool(dims.is_at_most(4, value.shape[-1]) and dims.is_at_most(_LARGE_TENSOR, value.size))


def _window_of(spec: KernelSpec) -> tuple[Value, int, int]:
    """The window's result, the length of its rows, and the window's width."""
    anchor = spec.graph.anchor
    assert anchor is not None
    assert isinstance(anchor.op, p.Conv | p.WindowReduce)
    (value,), taps = anchor.outputs, anchor.op.window.size[-1]
    row = value.shape[-1]
    assert isinstance(row, int)
    assert isinstance(taps, int)
    return value, row, taps


def candidates(spec: KernelSpec, architecture: Architecture) -> list[Coarsening]:
    _, row, _ = _window_of(spec)
    return [Coarsening(pixels) for pixels in _PIXELS if pixels <= row]


def cost(spec: KernelSpec, config: Coarsening, architecture: Architecture) -> float:
    """For a large tensor, the loads that a row takes. A small one wants the most threads."""
    value, row, taps = _window_of(spec)
    if not _takes_many_pixels(value):
        return config.pixels
    return -(-row // config.pixels) * (config.pixels + taps)


def render(
    spec: KernelSpec, config: Coarsening, architecture: Architecture
) -> list[RenderedLaunch]:
    (value, row, _), pixels = _window_of(spec), config.pixels
    width = gpu_vector_width(spec.graph, value.shape[1])
    while width * pixels > _MOST_ACCUMULATORS:
        width //= 2
    shape = replaced(value.shape, value.rank - 1, dims.ceil_div(row, pixels))
    kernel = KernelBuilder(KernelContext(spec, architecture), dims.product(shape) // width)
    with kernel.vector(shape, with_innermost(value.rank, 1), width) as (scope, (*outer, part)):
        # The last thread of a row may repeat some pixels of the one before it.
        first = dims.minimum(part * pixels, row - pixels)
        indices = [(*outer, first + pixel) for pixel in range(pixels)]
        results = WindowLoop(kernel.elements, value).neighbours(indices)
        for index, result in zip(indices, results, strict=True):
            kernel.elements.epilogue(scope, index, result)
    return [kernel.launch("direct" if isinstance(value.op, p.Conv) else "pool")]


FAMILY = Family("coarsened window", candidates, cost, render)

"""The convolutions that `kernels/cpu/winograd.h` computes."""

import numpy as np

from compiler.codegen.cpu.microkernels import Microkernel, Work, block_columns, format_of, panels_of
from compiler.codegen.expressions.context import KernelContext, is_weight
from compiler.codegen.rendered import PackedWeight
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.types import F32, Array, arithmetic_type, static
from compiler.schedule.addressing import with_innermost
from compiler.schedule.spec import Subgraph, Weight

_METHOD = 1
_POINTS = 16
_MOST_BAND = 64
_MOST_STRIP = 8

_WINDOW = p.Window((3, 3), (1, 1), (1, 1), (0, 0), (0, 0))
_CHANNELS = range(16, 1025)
_FEWEST_FILTERS = 16
_FEWEST_PIXELS = 100
"""With fewer, the time goes to reading the weights, which the transform makes 16/9 as large."""
_BLOCK_COLUMNS = 64


def suits_winograd(graph: Subgraph) -> bool:
    """Whether the anchor is a convolution that Winograd's method can compute, and more quickly."""
    gemm = graph.gemm
    op, (x, w) = gemm.node.op, gemm.node.inputs
    if not isinstance(op, p.Conv) or (op.window, op.groups) != (_WINDOW, 1):
        return False
    # A transformed weight is a sum of weights, which must not overflow.
    if not isinstance(w.op, Weight) or not w.op.has_headroom or arithmetic_type(x.dtype) != F32:
        return False
    _, height, width = gemm.m_shape
    is_dense = x in graph.inputs and not is_weight(x)
    is_dense = is_dense and graph.layouts.orders[x] == with_innermost(4, 1)
    is_thin = 1 in (height, width) or dims.is_less(height * width, _FEWEST_PIXELS)
    is_wide = w.shape[1] in _CHANNELS and dims.is_at_most(_FEWEST_FILTERS, w.shape[0])
    return bool(is_dense and is_wide and not is_thin)


def winograd_work(context: KernelContext, microkernel: Microkernel) -> Work:
    gemm = context.graph.gemm
    (x, w), (images, height, width) = gemm.node.inputs, gemm.m_shape
    filters, channels = static(w.shape[:2]) or ()
    columns = block_columns(filters, _BLOCK_COLUMNS, microkernel)
    patches = images * dims.ceil_div(height, 2) * dims.ceil_div(width, 2)
    bands = dims.ceil_div(patches, _MOST_BAND // microkernel.rows * microkernel.rows)
    floats = _POINTS * (_MOST_BAND + 1) * (channels + columns) + 4 * _MOST_STRIP * columns

    def pack(weights: Array) -> Array:
        return panels_of(_points(weights)[np.newaxis], microkernel)

    return Work(
        a=context.buffer(x),
        b=PackedWeight(microkernel.weights, w.shape, context.graph.numbers[w], pack),
        struct="WinogradConv",
        fields={
            "method": _METHOD,
            "images": images,
            "height": height,
            "width": width,
            "channels": channels,
            "columns": filters,
            "bands": bands,
            "block_columns": columns,
            "left_format": format_of(x.storage),
        },
        tail=(),
        constants={
            "WINOGRAD": _METHOD,
            "POINTS": _POINTS,
            "MOST_BAND": _MOST_BAND,
            "MOST_STRIP": _MOST_STRIP,
        },
        tasks=bands * dims.ceil_div(filters, columns),
        workspace_bytes=floats * F32.itemsize,
    )


def _points(weights: Array) -> Array:
    """Transforms weights of [filter, channel, 3, 3] into points of [filter, point, channel]."""
    points = np.empty((len(weights), 4, 4, weights.shape[1]), F32)
    # The taps that stay as they are go to the corners, and the middle ones beside them.
    for row, column in np.ndindex(3, 3):
        points[:, (0, 1, 3)[row], (0, 1, 3)[column]] = weights[..., row, column]
    # Along each of the three rows, and then down all the columns.
    for line in (*(points[:, row] for row in (0, 1, 3)), points):
        ends, middle = (line[:, 0] + line[:, 3]) / 2, line[:, 1] / 2
        np.add(ends, middle, out=line[:, 1])
        np.subtract(ends, middle, out=line[:, 2])
    return points.reshape(len(weights), _POINTS, -1)

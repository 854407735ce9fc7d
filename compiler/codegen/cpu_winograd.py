"""The convolutions that `kernels/cpu/winograd.h` computes."""

import numpy as np

from compiler.codegen.context import Context, weight_of
from compiler.codegen.cpu_tiles import Tile, Work, block_columns, panels_of
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.gemm import Gemm
from compiler.ir.types import F16, F32, Array
from compiler.schedule.layouts import with_innermost

# As in `kernels/cpu/winograd.h`.
_METHOD = 1
_POINTS = 16
_MOST_BAND = 64
_MOST_STRIP = 8

_WINDOW = p.Window((3, 3), (1, 1), (1, 1), (0, 0), (0, 0))
_CHANNELS = range(16, 1025)
_FEWEST_FILTERS = 16
_FEWEST_PIXELS = 100
"""With fewer, the time goes to reading the weights, of which there are 16 for every 9."""
_BLOCK_COLUMNS = 64


def by_winograd(context: Context, gemm: Gemm, tile: Tile) -> Work | None:
    """None where a direct sum is quicker, or the only way."""
    op, (x, w) = gemm.node.op, gemm.node.inputs
    weights = weight_of(w) if gemm.has_weights else None
    if not isinstance(op, p.Conv) or (op.window, op.groups) != (_WINDOW, 1) or weights is None:
        return None
    filters, channels = weights.shape[:2]
    images, height, width = gemm.m_shape
    is_dense = x in context.layouts.stored and context.layouts.orders[x] == with_innermost(4, 1)
    is_thin = 1 in (height, width) or dims.is_less(height * width, _FEWEST_PIXELS)
    is_wide = channels in _CHANNELS and filters >= _FEWEST_FILTERS
    if tile.sums != F32 or not is_dense or is_thin or not is_wide:
        return None
    # A point is a sum of weights, which must not overflow.
    largest = max(-float(weights.min()), float(weights.max()))
    if not largest <= float(np.finfo(tile.weights).max) / 4:
        return None

    columns = block_columns(filters, _BLOCK_COLUMNS, tile)
    patches = images * dims.ceil_div(height, 2) * dims.ceil_div(width, 2)
    bands = dims.ceil_div(patches, _MOST_BAND // tile.rows * tile.rows)
    left = context.buffer(x)
    floats = _POINTS * (_MOST_BAND + 1) * (channels + columns) + 4 * _MOST_STRIP * columns
    return Work(
        left,
        panels_of(_points(weights)[np.newaxis], tile),
        (_METHOD, images, height, width, channels, filters, bands, columns, int(left.dtype == F16)),
        bands * dims.ceil_div(filters, columns),
        floats * F32.itemsize,
    )


def _points(weights: Array) -> Array:
    """[filter, channel, 3, 3] as [filter, point, channel]."""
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

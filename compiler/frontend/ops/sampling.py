"""Operators that read an image at computed coordinates."""

from compiler.frontend import interpolation
from compiler.frontend.contrib import contrib
from compiler.frontend.idioms import clip, of_rank, unstack
from compiler.frontend.interpolation import Tap
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import read_shape, widen
from compiler.frontend.ops.convolution import per_channel
from compiler.frontend.registry import operator
from compiler.frontend.windows import spatial_shape, window_of
from compiler.ir import dims
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import F32, I64, arithmetic_type, is_float

_FAR = 2.0**40
"""Coordinates are clamped to this. It lies outside every image, and still fits int64."""


@operator("GridSample", since=16)
@contrib("GridSample(X, Grid: F) -> Y", mode="bilinear", padding_mode="zeros", align_corners=0)
def grid_sample(b: Builder, node: Node) -> Value:
    x, grid = node.inputs(2)
    spatial, count = spatial_shape(x), x.shape[0]
    grid = of_rank(widen(b, grid), x.rank, "the grid")
    grid = b.match(
        grid, (count, *grid.shape[1:-1], len(spatial)), "the grid does not fit the input"
    )
    mode = node.one_of("mode", "nearest", "linear", "bilinear", "cubic", "bicubic")
    places = unstack(b, grid, -1)[::-1]
    taps = [_grid_taps(b, node, mode, *axis) for axis in zip(places, spatial, strict=True)]
    images = widen(b, x) if is_float(x.dtype) else x if mode == "nearest" else b.cast(x, F32)
    y = interpolation.sample(b, images, b.iota(count, 0, x.rank - 1), taps)
    return b.cast(b.move_axis(y, -1, 1), x.dtype)


def _grid_taps(b: Builder, node: Node, mode: str, place: Value, size: Dim) -> list[Tap]:
    padding = node.one_of("padding_mode", "zeros", "border", "reflection")
    corners = node.flag("align_corners")
    if corners:
        place = b.mul(b.mul(b.add(place, 1), 0.5), size - 1)
    else:
        place = b.mul(b.sub(b.mul(b.add(place, 1), size), 1), 0.5)
    place = clip(b, place, -_FAR, _FAR)
    if mode == "nearest":
        taps = [Tap(b.cast(b.apply(Op.ROUND, place), I64), b.scalar(1, place.dtype))]
    else:
        spread = interpolation.cubic_taps if "cubic" in mode else interpolation.linear_taps
        taps = spread(b, place)
    if padding == "reflection":
        mirrored = (_reflected(b, b.cast(t.index, place.dtype), size, corners) for t in taps)
        taps = [Tap(b.cast(m, I64), t.weight) for m, t in zip(mirrored, taps, strict=True)]
    outside = interpolation.zero_outside if padding == "zeros" else interpolation.edge_outside
    return outside(b, taps, size)


def _reflected(b: Builder, place: Value, size: Dim, corners: bool) -> Value:
    """The mirrors stand at the centres of the edge elements, or at their outer sides."""
    margin, span = (0, dims.maximum(size - 1, 1)) if corners else (0.5, size)
    phase = b.apply(Op.REM, b.apply(Op.ABS, b.add(place, margin)), 2 * span)
    return b.sub(b.minimum(phase, b.sub(2 * span, phase)), margin)


@operator("AffineGrid", since=20)
def affine_grid(b: Builder, node: Node) -> Value:
    theta = node.input(0)
    shape = read_shape(b, node, node.input(1))
    if len(shape) not in (4, 5):
        raise invalid(f"size has {len(shape)} elements, not 4 or 5")
    count, _, *spatial = shape
    rank, dtype = len(spatial), arithmetic_type(theta.dtype)
    matrices = b.match(widen(b, theta), (count, rank, rank + 1), "theta does not fit the size")
    *columns, grid = unstack(b, b.unsqueeze(matrices, *range(1, rank + 1)), -1)
    for axis, (size, column) in enumerate(zip(spatial, columns[::-1], strict=True), 1):
        twice = b.cast(b.mul(b.iota(size, axis, rank + 2), 2), dtype)
        if node.flag("align_corners"):
            place = b.div(twice, dims.maximum(size - 1, 1))
        else:
            place = b.div(b.add(twice, 1), size)
        grid = b.add(grid, b.mul(column, b.sub(place, 1)))
    return b.cast(grid, theta.dtype)


@operator("DeformConv", since=19)
def deform_conv(b: Builder, node: Node) -> Value:
    """The input is sampled into columns, which one matrix product then weighs."""
    x, w, offsets = (widen(b, each) for each in node.inputs(3))
    groups, fields = node.integer("group"), node.integer("offset_group")
    if min(groups, fields) < 1:
        raise invalid("group and offset_group must be positive")
    spatial, (count, channels) = spatial_shape(x), x.shape[:2]
    window = window_of(node, spatial, of_rank(w, x.rank, "the weight").shape[2:])
    out, rank = window.positions(spatial), len(spatial)
    samples = (count * fields, *window.size, *out)
    offsets = b.reshape(offsets, (count * fields, *window.size, rank, *out))
    taps = []
    for axis, offset in enumerate(unstack(b, offsets, 1 + rank)):
        within = b.mul(b.iota(window.size[axis], 1 + axis, len(samples)), window.dilations[axis])
        start = b.mul(b.iota(out[axis], 1 + rank + axis, len(samples)), window.strides[axis])
        place = b.add(b.cast(b.sub(b.add(start, within), window.before[axis]), x.dtype), offset)
        taps.append(
            interpolation.zero_outside(b, interpolation.linear_taps(b, place), spatial[axis])
        )
    images = b.reshape(x, (count * fields, channels // fields, *spatial))
    columns = interpolation.sample(b, images, b.iota(count * fields, 0, len(samples)), taps)
    if (mask := node.optional(4)) is not None:
        columns = b.mul(columns, b.reshape(widen(b, mask), (*samples, 1)))
    depth = channels // groups * dims.product(window.size)
    columns = b.reshape(b.move_axis(columns, -1, 1), (count, groups, depth, dims.product(out)))
    y = b.matmul(b.reshape(w, (groups, w.shape[0] // groups, depth)), columns)
    y = b.reshape(y, (count, w.shape[0], *out))
    if (bias := node.optional(3)) is not None:
        y = b.add(y, per_channel(b, widen(b, bias), y.rank))
    return b.cast(y, node.input(0).dtype)

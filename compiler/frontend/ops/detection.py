"""Selecting boxes, and pooling features over them."""

import math

from compiler.frontend.idioms import of_rank, unstack
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import read_one, scalar, widen
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.dims import MAX_SIZE, Dim, Symbol
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import F32, I64


@operator("NonMaxSuppression", since=10)
def non_max_suppression(b: Builder, node: Node) -> Value:
    scores = of_rank(node.input(1), 3, "scores")
    batch, _, count = scores.shape
    boxes = b.match(node.input(0), (batch, count, 4), "the boxes do not go with the scores")
    if node.flag("center_point_box"):
        # A box of negative size overlaps nothing, although its swapped corners would describe a
        # valid box.
        centres, sizes = b.slice(boxes, 2, 0, 2), b.maximum(b.slice(boxes, 2, 2, 2), 0)
        halves = b.mul(sizes, 0.5)
        boxes = b.concat([b.sub(centres, halves), b.add(centres, halves)], 2)
    limit, overlap, floor = (node.optional(index) for index in (2, 3, 4))
    per_class = 0 if limit is None else dims.clamp(read_one(b, limit), 0, MAX_SIZE)
    overlap = b.scalar(0, F32) if overlap is None else scalar(b, overlap)
    floor = b.scalar(-math.inf, F32) if floor is None else scalar(b, floor)
    most = dims.bounds(batch * scores.shape[1] * dims.minimum(per_class, count))[1]
    kept = Symbol(f"the number of boxes that {b.origin} keeps", 0, min(most, MAX_SIZE))
    return b.emit(p.NonMaxSuppression(per_class, kept), boxes, scores, overlap, floor)


@operator("RoiAlign", since=10)
def roi_align(b: Builder, node: Node) -> Value:
    x = of_rank(node.input(0), 4, "the input")
    image = of_rank(node.input(2), 1, "batch_indices")
    boxes = b.match(widen(b, node.input(1)), (image.size, 4), "rois needs a row for each index")
    bins = node.integer("output_height"), node.integer("output_width")
    ratio = node.integer("sampling_ratio")
    if min(bins) < 1 or ratio < 0:
        raise invalid("the output's size must be positive, and sampling_ratio not negative")
    op = p.RoiAlign(node.choice("mode", {"avg": Op.ADD, "max": Op.MAX}), bins, ratio)
    return b.cast(b.emit(op, widen(b, x), _spans(b, node, boxes), image), x.dtype)


def _spans(b: Builder, node: Node, boxes: Value) -> Value:
    """The boxes' starts and extents on the feature map, each as (vertical, horizontal)."""
    modes = {"half_pixel": True, "output_half_pixel": False}
    centred = node.choice("coordinate_transformation_mode", modes, "output_half_pixel")
    boxes = b.sub(b.mul(boxes, node.number("spatial_scale")), 0.5 if centred else 0)
    starts, ends = (b.slice(boxes, 1, at, 2, -1) for at in (1, 3))
    extents = b.sub(ends, starts)
    return b.cast(b.concat([starts, extents if centred else b.maximum(extents, 1)], 1), F32)


@operator("MaxRoiPool")
def max_roi_pool(b: Builder, node: Node) -> Value:
    x, rois = of_rank(node.input(0), 4, "the input"), of_rank(node.input(1), 2, "rois")
    bins = node.integers("pooled_shape")
    if len(bins) != 2 or min(bins) < 1:
        raise invalid("pooled_shape needs two positive sizes")
    rois = b.match(widen(b, rois), (rois.shape[0], 5), "a roi is an image and two corners")
    image, *corners = unstack(b, rois, 1)
    scaled = (b.mul(corner, node.number("spatial_scale")) for corner in corners)
    left, top, right, bottom = (_round_away(b, corner) for corner in scaled)
    y = b.take(x, b.cast(image, I64))
    for axis, first, last in ((2, top, bottom), (3, left, right)):
        inside = _bins(b, first, last, bins[axis - 2], x.shape[axis])
        spread = b.unsqueeze(b.move_axis(y, axis, 3), 3)
        masked = b.where(b.unsqueeze(inside, 1, 2), spread, -math.inf)
        y = b.move_axis(b.reduce(Op.MAX, masked, [4], keep=False), 3, axis)
    return b.where(b.equal(y, -math.inf), 0, y)


def _round_away(b: Builder, x: Value) -> Value:
    magnitude = b.apply(Op.FLOOR, b.add(b.apply(Op.ABS, x), 0.5))
    return b.where(b.less(x, 0), b.apply(Op.NEG, magnitude), magnitude)


def _bins(b: Builder, first: Value, last: Value, count: int, size: Dim) -> Value:
    """[box, bin, element]: whether the element lies in the bin."""
    first, last = b.unsqueeze(first, 1, 2), b.unsqueeze(last, 1, 2)
    step = b.div(b.maximum(b.add(b.sub(last, first), 1), 1), count)
    number = b.cast(b.iota(count, 1, 3), first.dtype)
    place = b.sub(b.cast(b.iota(size, 2, 3), first.dtype), first)
    start = b.apply(Op.FLOOR, b.mul(number, step))
    end = b.apply(Op.CEIL, b.mul(b.add(number, 1), step))
    return b.apply(Op.AND, b.apply(Op.LE, start, place), b.less(place, end))

"""Resize and Upsample. Every mode is separable, so the axes are resized one after the other.

Coordinates are computed in fp32, in the order of the standard's formulas: which neighbour is the
nearest depends on how they round. Interpolated integers are the exception; see `_real_type`.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from compiler.frontend.idioms import clip, elements, saturated, stack
from compiler.frontend.interpolation import cubic_weight
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import read_shape, widen
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.dims import MAX_SIZE, Dim
from compiler.ir.folding import scalar_of
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import F32, F64, I64, DType, is_float, is_integer, replaced

_CENTRED = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")
_TRANSFORMS = (
    *_CENTRED,
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_RADII = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2}
_TIE = 1e-6
"""A coordinate this close to halfway between two elements counts as a tie."""


@dataclass(frozen=True)
class _Method:
    """The defaults are those of Upsample."""

    radius: int
    """How far the filter reaches, in source elements. With 0 the nearest one is taken."""
    transform: str = "asymmetric"
    rounding: str | None = None
    """Before opset 11 it is down when enlarging and up when shrinking."""
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    extrapolation: float = 0.0


@dataclass(frozen=True)
class _Axis:
    index: int
    size: Dim
    length: Dim
    """The size after resizing."""
    scale: Value


@operator("Upsample")
@operator("Resize", since=10)
def upsample(b: Builder, node: Node) -> Value:
    x = node.input(0)
    if node.opset < 7 and not node.has("scales"):
        scales = b.constant([1, 1, node.number("height_scale"), node.number("width_scale")], F32)
    else:
        scales = b.constant(node.numbers("scales"), F32) if node.opset < 9 else node.input(1)
    axes = _by_scales(b, node, list(range(x.rank)), scales)
    return _resize(b, x, axes, _Method(node.choice("mode", _RADII)), None)


@operator("Resize", since=11)
def resize(b: Builder, node: Node) -> Value:
    x = node.input(0)
    method = _Method(
        node.choice("mode", _RADII),
        node.one_of("coordinate_transformation_mode", *_TRANSFORMS),
        node.one_of("nearest_mode", *_ROUNDINGS),
        node.number("cubic_coeff_a"),
        node.flag("antialias"),
        node.flag("exclude_outside"),
        node.number("extrapolation_value"),
    )
    indices = [normal_axis(axis, x.rank) for axis in node.integers("axes", range(x.rank))]
    if len(set(indices)) < len(indices):
        raise invalid("an axis is named twice")
    roi, scales, sizes = (_unless_empty(node.optional(index)) for index in (1, 2, 3))
    if sizes is not None:
        axes = _by_sizes(b, node, indices, sizes)
    elif scales is not None:
        axes = _by_scales(b, node, indices, scales)
    else:
        raise invalid("needs scales or sizes")
    if method.transform != "tf_crop_and_resize":
        return _resize(b, x, axes, method, None)
    roi = b.cast(roi or b.constant([0] * len(axes) + [1] * len(axes)), _real_type(node))
    ends = elements(b, b.match(roi, [2 * len(axes)], "roi needs a start and an end for each axis"))
    return _resize(b, x, axes, method, list(zip(ends, ends[len(axes) :], strict=False)))


def _real_type(node: Node) -> DType:
    """The type of scales and coordinates.

    Integers are rounded after they are interpolated. With fp32 coordinates, a few in a thousand
    pixels of a photograph would round the other way.
    """
    return F64 if is_integer(node.input(0).dtype) and node.choice("mode", _RADII) else F32


def _unless_empty(x: Value | None) -> Value | None:
    return None if x is None or x.size == 0 else x


# The result's size.


def _by_scales(b: Builder, node: Node, indices: list[int], scales: Value) -> list[_Axis]:
    factors = elements(b, b.match(scales, [len(indices)], "needs one scale for each axis"))
    sizes = [node.input(0).shape[index] for index in indices]
    known = [_scaled(n, scalar_of(scale)) for n, scale in zip(sizes, factors, strict=True)]
    products = [
        b.cast(b.mul(scale, size), I64)
        for size, scale, length in zip(sizes, factors, known, strict=True)
        if length is None
    ]
    read = iter(b.read(stack(b, products), 0, MAX_SIZE) if products else [])
    lengths = [next(read) if length is None else length for length in known]
    factors = [b.cast(scale, _real_type(node)) for scale in factors]
    return [_Axis(*fields) for fields in zip(indices, sizes, lengths, factors, strict=True)]


def _scaled(size: Dim, scale: float | None) -> Dim | None:
    """`floor(size * scale)` in fp32, where dimension arithmetic can say it."""
    if scale is None:
        return None
    if not 0 < scale <= MAX_SIZE:
        raise invalid(f"a scale is {scale}; it must be positive and finite")
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    # 0.7 is stored a little low, yet 10 times it rounds to 7: the scale acts as the fraction that
    # it stands for, unless it is low by more than the product's rounding makes up for.
    ratio = Fraction(scale).limit_denominator(1024)
    if ratio and -(2**-25) <= scale / ratio - 1 <= 2**-24:
        return size * ratio.numerator // ratio.denominator
    return None


def _by_sizes(b: Builder, node: Node, indices: list[int], given: Value) -> list[_Axis]:
    policies = ("stretch", "not_larger", "not_smaller")
    policy = node.one_of("keep_aspect_ratio_policy", *policies, default="stretch")
    lengths = list(
        read_shape(b, node, b.match(given, [len(indices)], "needs a size for each axis"))
    )
    sizes = [node.input(0).shape[index] for index in indices]
    ratios = list(zip(lengths, sizes, strict=True))
    if policy != "stretch":
        top, bottom = ratios[0]
        for length, size in ratios[1:]:
            excess = length * bottom - top * size
            better = dims.if_less(excess if policy == "not_larger" else -excess, 0)
            top, bottom = dims.select(better, length, top), dims.select(better, size, bottom)
        lengths = [(2 * top * size + bottom) // (2 * bottom) for size in sizes]
        ratios = [(top, bottom)] * len(sizes)
    scales = [_quotient(b, *ratio, _real_type(node)) for ratio in ratios]
    return [_Axis(*fields) for fields in zip(indices, sizes, lengths, scales, strict=True)]


def _quotient(b: Builder, top: Dim, bottom: Dim, dtype: DType) -> Value:
    whole = 1 if top == bottom else dims.exact_div(top, bottom)
    return b.div(b.scalar(top, dtype), bottom) if whole is None else b.scalar(whole, dtype)


# Resampling.


def _resize(
    b: Builder,
    x: Value,
    axes: list[_Axis],
    method: _Method,
    crops: list[tuple[Value, Value]] | None,
) -> Value:
    y, outside = x, []
    for number, axis in reversed(list(enumerate(axes))):
        crop = crops[number] if crops else None
        is_whole = crop is None or (scalar_of(crop[0]), scalar_of(crop[1])) == (0, 1)
        if is_whole and axis.length == axis.size and scalar_of(axis.scale) == 1:
            continue
        if factor := _repeats(axis, method):
            spread = replaced(y.shape, axis.index, axis.size, factor)
            repeated = b.broadcast(b.unsqueeze(y, axis.index + 1), spread)
            y = b.reshape(repeated, replaced(y.shape, axis.index, axis.length))
            continue
        b.require(dims.minimum(axis.length, 1), Relation.AT_MOST, axis.size, "an axis is empty")
        source = _sources(b, axis, method.transform, crop)
        if method.radius:
            y = _filtered(
                b, widen(b, y) if is_float(y.dtype) else b.cast(y, F64), axis, source, method
            )
        else:
            y = _take(b, y, axis, _nearest(b, source, axis.scale, method.rounding))
        if crop:
            beyond = b.apply(Op.OR, b.less(source, 0), b.less(axis.size - 1, source))
            outside.append(_along(b, beyond, axis, x.rank))
    for beyond in outside:
        y = b.where(beyond, b.cast(b.scalar(method.extrapolation, F32), y.dtype), y)
    if is_integer(x.dtype) and is_float(y.dtype):
        return saturated(b, b.apply(Op.ROUND, y), x.dtype)
    return b.cast(y, x.dtype)


def _repeats(axis: _Axis, method: _Method) -> int:
    """How many times each element is repeated, if that is all that happens; else 0."""
    scale = scalar_of(axis.scale)
    if method.radius or scale is None or not math.isfinite(scale):
        return 0
    if scale != int(scale) or axis.length != axis.size * int(scale):
        return 0
    if method.rounding in (None, "floor"):
        repeats = method.transform in ("asymmetric", "tf_half_pixel_for_nn")
    else:
        repeats = method.transform in _CENTRED and method.rounding != "ceil"
    return int(scale) if repeats else 0


def _sources(b: Builder, axis: _Axis, transform: str, crop: tuple[Value, Value] | None) -> Value:
    """Where in the input each element of the result lies."""
    places = b.cast(b.iota(axis.length), axis.scale.dtype)
    last, gaps = axis.size - 1, dims.maximum(axis.length - 1, 1)
    is_single = b.equal(axis.length, 1)
    if crop:
        start, end = crop
        spread = b.div(b.mul(b.mul(places, b.sub(end, start)), last), gaps)
        middle = b.mul(b.mul(b.add(start, end), 0.5), last)
        return b.where(is_single, middle, b.add(b.mul(start, last), spread))
    if transform == "align_corners":
        return b.div(b.mul(places, last), gaps)
    if transform == "asymmetric":
        return b.div(places, axis.scale)
    centres = b.div(b.add(places, 0.5), axis.scale)
    if transform == "tf_half_pixel_for_nn":
        return centres
    if transform == "half_pixel_symmetric":
        kept = b.div(axis.length, b.mul(axis.scale, axis.size))
        centres = b.add(b.mul(b.mul(b.sub(1, kept), axis.size), 0.5), centres)
    sources = b.sub(centres, 0.5)
    return b.where(is_single, 0, sources) if transform == "pytorch_half_pixel" else sources


def _nearest(b: Builder, source: Value, scale: Value, rounding: str | None) -> Value:
    down, up = b.apply(Op.FLOOR, source), b.apply(Op.CEIL, source)
    match rounding:
        case "floor":
            return down
        case "ceil":
            return up
        case "round_prefer_floor":
            return b.where(b.less(_TIE, b.sub(b.sub(source, down), 0.5)), up, down)
        case "round_prefer_ceil":
            return b.where(b.less(b.sub(b.sub(source, down), 0.5), -_TIE), down, up)
    return b.where(b.less(scale, 1), up, down)


def _filtered(b: Builder, x: Value, axis: _Axis, source: Value, method: _Method) -> Value:
    below = b.apply(Op.FLOOR, source)
    if method.radius == 1 and not method.antialias:
        # Two taps are cheap enough to spell out, and then all axes fuse into one kernel.
        share = b.cast(_along(b, b.sub(source, below), axis, x.rank), x.dtype)
        first, second = _take(b, x, axis, below), _take(b, x, axis, b.add(below, 1))
        return b.add(b.mul(first, b.sub(1, share)), b.mul(second, share))
    sharpness = b.minimum(axis.scale, 1) if method.antialias else b.scalar(1, source.dtype)
    (reach,) = b.read(b.cast(b.apply(Op.CEIL, b.div(method.radius, sharpness)), I64), 1, MAX_SIZE)
    taps = b.add(b.unsqueeze(below, 1), b.cast(b.sub(b.iota(2 * reach), reach - 1), source.dtype))
    distance = b.mul(b.apply(Op.ABS, b.sub(taps, b.unsqueeze(source, 1))), sharpness)
    weights = _weights(b, distance, method)
    if method.exclude_outside:
        weights = b.where(b.equal(taps, clip(b, taps, 0, axis.size - 1)), weights, 0)
    if method.exclude_outside or method.antialias:
        total = b.reduce(Op.ADD, weights, [1])
        weights = b.div(weights, b.where(b.equal(total, 0), 1, total))
    terms = b.mul(_take(b, x, axis, taps), b.cast(_along(b, weights, axis, x.rank), x.dtype))
    return b.reduce(Op.ADD, terms, [axis.index + 1], keep=False)


def _weights(b: Builder, distance: Value, method: _Method) -> Value:
    if method.radius == 1:
        return b.maximum(b.sub(1, distance), 0)
    return cubic_weight(b, distance, method.cubic_a)


def _take(b: Builder, x: Value, axis: _Axis, places: Value) -> Value:
    """Gathers along the axis. A position outside the input reads the nearest edge element."""
    return b.take(x, clip(b, b.cast(places, I64), 0, axis.size - 1), axis.index)


def _along(b: Builder, x: Value, axis: _Axis, rank: int) -> Value:
    return b.reshape(x, replaced((1,) * rank, axis.index, *x.shape))

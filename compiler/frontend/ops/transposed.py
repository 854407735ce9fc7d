"""The transposes of operators that slide a window: ConvTranspose, Col2Im and MaxUnpool."""

from dataclasses import dataclass

from compiler.frontend.idioms import clip, of_rank
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import read_shape, widen
from compiler.frontend.ops.convolution import per_channel
from compiler.frontend.registry import operator
from compiler.frontend.windows import per_axis, window_of
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation, Window
from compiler.ir.types import replaced


@dataclass(frozen=True)
class _Axis:
    """Input element `i` and tap `t` meet at `i * stride + t * dilation - cropped` of the result."""

    stride: int
    dilation: int
    cropped: Dim
    length: Dim


@operator("ConvTranspose")
def conv_transpose(b: Builder, node: Node) -> Value:
    x, groups = node.input(0), node.integer("group")
    if x.rank < 3 or groups < 1:
        raise invalid("needs an input with a spatial axis, and a positive group")
    w = of_rank(node.input(1), x.rank, "the weight")
    if node.has("kernel_shape"):
        w = b.match(w, (*w.shape[:2], *node.integers("kernel_shape")), "kernel_shape is wrong")
    x = b.match(x, replaced(x.shape, 1, w.shape[0]), "the weight is for another channel count")
    y = _convolve_by_phase(b, x, w, groups, _axes(b, node, x, w))
    bias = node.optional(2)
    return y if bias is None else b.add(y, per_channel(b, bias, y.rank))


def _axes(b: Builder, node: Node, x: Value, w: Value) -> list[_Axis]:
    rank = x.rank - 2
    strides, dilations = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    pads, extra = per_axis(node, "pads", 2 * rank, 0), per_axis(node, "output_padding", rank, 0)
    auto = node.one_of("auto_pad", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")
    wanted = node.integers("output_shape", ())
    if len(wanted) not in (0, rank, rank + 2):
        raise invalid(f"output_shape has {len(wanted)} sizes for {rank} spatial axes")
    axes = []
    for i, (size, taps) in enumerate(zip(x.shape[2:], w.shape[2:], strict=True)):
        full = strides[i] * (size - 1) + (taps - 1) * dilations[i] + 1 + extra[i]
        cropped: Dim
        if wanted or auto.startswith("SAME"):
            length = wanted[i - rank] if wanted else size * strides[i]
            cropped = (dims.maximum(full - length, 0) + (auto != "SAME_UPPER")) // 2
        else:
            cropped, length = pads[i], full - pads[i] - pads[rank + i]
        b.require(0, Relation.AT_MOST, length, "the padding crops more than there is")
        axes.append(_Axis(strides[i], dilations[i], cropped, length))
    return axes


def _convolve_by_phase(b: Builder, x: Value, w: Value, groups: int, axes: list[_Axis]) -> Value:
    """A transposed convolution as an ordinary one of stride 1.

    Elements of the result that are a stride apart use the same taps, and form a phase. Each phase
    has its own filters, and the phases' results are interleaved. So no zeros are inserted in the
    input.

    Precondition for infinities and NaN: the stride divides the kernel's size, and there is no
    dilation. Otherwise some phases get taps of weight zero, and such an element reaches the results
    under them.
    """
    rank, strides = len(axes), [axis.stride for axis in axes]
    filters = w.shape[1] * groups
    w = _phase_weights(b, w, groups, axes)
    dilations = tuple(axis.dilation if axis.stride == 1 else 1 for axis in axes)
    skipped, before, after = [], [], []
    for axis, size, taps, gap in zip(axes, x.shape[2:], w.shape[2:], dilations, strict=True):
        skipped.append(dims.minimum(axis.cropped // axis.stride, (taps - 1) * gap))
        before.append((taps - 1) * gap - skipped[-1])
        after.append(dims.maximum(dims.ceil_div(axis.cropped + axis.length, axis.stride) - size, 0))
    window = Window(w.shape[2:], (1,) * rank, dilations, tuple(before), tuple(after))
    x = b.match(x, replaced(x.shape, 1, w.shape[1] * groups), "group does not divide the channels")
    y = b.emit(p.Conv(window, groups), x, w)
    count, _, *steps = y.shape
    y = b.reshape(y, (count, groups, *strides, filters // groups, *steps))
    interleaved = [each for i in range(rank) for each in (3 + rank + i, 2 + i)]
    y = b.transpose(y, (0, 1, 2 + rank, *interleaved))
    y = b.reshape(y, (count, filters, *(n * s for n, s in zip(steps, strides, strict=True))))
    for i, axis in enumerate(axes):
        y = b.slice(y, 2 + i, axis.cropped - skipped[i] * axis.stride, axis.length)
    return y


def _phase_weights(b: Builder, w: Value, groups: int, axes: list[_Axis]) -> Value:
    """[channel, filter, ...taps] as [(group, phases, filter), channel, ...reversed taps]."""
    channels, filters, rank = w.shape[0] // groups, w.shape[1], len(axes)
    w = b.reshape(w, (groups, channels, *w.shape[1:]))
    for at, axis in reversed(list(enumerate(axes, 3))):
        taps = w.shape[at]
        if axis.stride > 1 and axis.dilation > 1:
            w = _pad_end(b, b.unsqueeze(w, at + 1), at + 1, axis.dilation)
            w = b.reshape(w, (*w.shape[:at], taps * axis.dilation, *w.shape[at + 2 :]))
            taps = (taps - 1) * axis.dilation + 1
        taps = dims.ceil_div(taps, axis.stride)
        w = _pad_end(b, w, at, taps * axis.stride)
        w = b.slice(b.reshape(w, replaced(w.shape, at, taps, axis.stride)), at, taps - 1, taps, -1)
    taps_at, phases_at = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    w = b.transpose(w, (0, *phases_at, 2, 1, *taps_at))
    phases = dims.product(axis.stride for axis in axes)
    return b.reshape(w, (groups * phases * filters, channels, *w.shape[-rank:]))


def _pad_end(b: Builder, x: Value, axis: int, length: Dim) -> Value:
    none = (0,) * x.rank
    return b.pad(x, none, replaced(none, axis, length - x.shape[axis]))


@operator("Col2Im", since=18)
def col2im(b: Builder, node: Node) -> Value:
    """Each element sums what covers it, an axis at a time, so nothing is added atomically."""
    x = of_rank(node.input(0), 3, "the input")
    rank = node.case(node.input(1).size, range(1, 4), "the number of spatial axes")
    message = "needs a size for each spatial axis"
    image, block = (read_shape(b, node, b.match(node.input(i), [rank], message)) for i in (1, 2))
    window = window_of(node, image, block)
    counts = window.positions(image)
    channels = x.shape[1] // dims.product(window.size)
    y = b.reshape(widen(b, x), (x.shape[0], channels, *window.size, *counts))
    for axis in reversed(range(rank)):
        taps, count, stride = window.size[axis], counts[axis], window.strides[axis]
        y = b.move_axis(b.move_axis(y, 2 + 2 * axis + 1, -1), 2 + axis, -2)
        tap = b.iota(taps, 1, 2)
        start = b.add(b.iota(image[axis], 0, 2), window.before[axis])
        start = b.sub(start, b.mul(tap, window.dilations[axis]))
        number = clip(b, b.div(start, stride), 0, count - 1)
        flat = b.reshape(y, (*y.shape[:-2], taps * count))
        terms = b.take(flat, b.add(b.mul(tap, count), number), -1)
        y = b.reduce(Op.ADD, b.where(b.equal(b.mul(number, stride), start), terms, 0), [-1], False)
    return b.cast(b.transpose(y, (0, 1, *range(rank + 1, 1, -1))), x.dtype)


@operator("MaxUnpool", since=9)
def max_unpool(b: Builder, node: Node) -> Value:
    x = node.input(0)
    indices = b.match(node.input(1), x.shape, "the indices and the input differ in shape")
    if (given := node.optional(2)) is not None:
        shape = list(read_shape(b, node, b.match(given, [x.rank], "output_shape needs every axis")))
    else:
        window = window_of(node, x.shape[2:], node.integers("kernel_shape"))
        shape = list(x.shape)
        for i, size in enumerate(x.shape[2:]):
            cropped = window.before[i] + window.after[i]
            shape[2 + i] = (size - 1) * window.strides[i] + window.size[i] - cropped
            b.require(0, Relation.AT_MOST, shape[2 + i], "the padding crops more than there is")
    zeros = b.full([dims.product(shape)], 0, x.dtype)
    y = b.emit(p.Scatter(None), zeros, b.reshape(indices, [x.size]), b.reshape(x, [x.size]))
    return b.reshape(y, shape)

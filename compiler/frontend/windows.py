"""The attributes that convolution and pooling share."""

from compiler.frontend.node import Node, invalid
from compiler.ir import dims
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Window
from compiler.ir.types import Shape


def spatial_shape(x: Value) -> Shape:
    if x.rank < 3:
        raise invalid(f"the input needs a batch, a channel and a spatial axis, but is {x.type}")
    return x.shape[2:]


def per_axis(node: Node, name: str, count: int, least: int) -> tuple[int, ...]:
    """An attribute of `count` integers, each of which is `least` by default."""
    values = node.integers(name, ()) or (least,) * count
    if len(values) != count or not all(least <= value <= dims.MAX_SIZE for value in values):
        raise invalid(f"{name} must be {count} integers from {least} up, not {list(values)}")
    return values


def window_of(node: Node, spatial: Shape, kernel: Shape, *, ceil: bool = True) -> Window:
    """How `kernel` slides over `spatial`. `ceil_mode` becomes more padding at the end, unless
    `ceil` is false."""
    rank = len(spatial)
    if len(kernel) != rank or any(isinstance(size, int) and size < 1 for size in kernel):
        raise invalid(f"a kernel of {list(kernel)} does not fit {rank} spatial axes")
    strides, dilations = per_axis(node, "strides", rank, 1), per_axis(node, "dilations", rank, 1)
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    mode = node.text("auto_pad", "") and node.one_of("auto_pad", *_AUTO_PADS)
    pads: Shape = (0,) * 2 * rank if mode == "VALID" else per_axis(node, "pads", 2 * rank, 0)
    before, after = pads[:rank], pads[rank:]
    if mode.startswith("SAME"):
        totals = list(map(_same_padding, spatial, spans, strides))
        before = tuple((total + (mode == "SAME_LOWER")) // 2 for total in totals)
        after = tuple(total - first for total, first in zip(totals, before, strict=True))
    elif ceil and node.flag("ceil_mode"):
        # Room for one more window, as long as it does not start in the padding.
        limits = zip(after, strides, spans, strict=True)
        after = tuple(dims.minimum(pad + stride - 1, span - 1) for pad, stride, span in limits)
    return Window(tuple(kernel), strides, dilations, before, after)


_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def _same_padding(size: Dim, span: Dim, stride: int) -> Dim:
    return dims.maximum((dims.ceil_div(size, stride) - 1) * stride + span - size, 0)

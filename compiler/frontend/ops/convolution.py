"""Conv."""

from compiler.frontend.node import Node, invalid
from compiler.frontend.registry import operator
from compiler.frontend.windows import spatial_shape, window_of
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.graph import Value
from compiler.ir.primitives import Relation
from compiler.ir.types import replaced

WINDOW_ATTRIBUTES = {
    "auto_pad": "NOTSET",
    **dict.fromkeys(("kernel_shape", "strides", "pads", "dilations"), list[int]),
}
"""For the schemas of contrib operators that slide a window."""
CONV_ATTRIBUTES = {**WINDOW_ATTRIBUTES, "group": 1}


def per_channel(b: Builder, vector: Value, rank: int) -> Value:
    """`vector`, laid along axis 1 of `rank` axes."""
    return b.reshape(vector, (1, vector.size, *(1,) * (rank - 2)))


def convolve(b: Builder, node: Node, x: Value, w: Value) -> Value:
    """The convolution that the node's attributes describe, without a bias."""
    spatial, groups = spatial_shape(x), node.integer("group", 1)
    if w.rank != x.rank or groups < 1:
        raise invalid(f"cannot convolve {x.type} with {w.type} in {groups} groups")
    filters, channels = w.shape[0] // groups * groups, w.shape[1]
    if isinstance(x.shape[1], int) and not isinstance(channels, int):
        channels = x.shape[1] // groups
    kernel = node.integers("kernel_shape", ()) or w.shape[2:]
    w = b.match(w, (filters, channels, *kernel), "the weights do not fit the input and attributes")
    message = "the input's channels do not fit the weights"
    x = b.match(x, replaced(x.shape, 1, channels * groups), message)
    window = window_of(node, spatial, kernel)
    for axis, size in enumerate(spatial):
        short = window.span(axis) - window.before[axis] - window.after[axis]
        if not node.text("auto_pad", "").startswith("SAME") and not dims.is_at_most(short, 1):
            b.require(short, Relation.AT_MOST, size, "the kernel is larger than the padded input")
    return b.emit(p.Conv(window, groups), x, w)


@operator("Conv")
def conv(b: Builder, node: Node) -> Value:
    y = convolve(b, node, *node.inputs(2))
    if bias := node.optional(2):
        bias = b.match(bias, y.shape[1:2], "the bias does not fit the filters")
        return b.add(y, per_channel(b, bias, y.rank))
    return y

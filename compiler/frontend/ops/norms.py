"""The normalisations other than batch and layer norm."""

from collections.abc import Sequence

from compiler.frontend.idioms import require_size
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import widen
from compiler.frontend.ops.convolution import per_channel
from compiler.frontend.ops.reductions import mean
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op


def root_mean_square(b: Builder, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return b.apply(Op.SQRT, b.add(mean(b, b.mul(x, x), axes), epsilon))


def _standardised_groups(b: Builder, node: Node, x: Value, groups: Dim | None) -> Value:
    """[batch, group, ...]. Without `groups`, each channel is one."""
    x = widen(b, x)
    if x.rank < 2:
        raise invalid(f"{x.type} has no channel axis")
    if groups is not None:
        message = f"the channels do not divide into {groups} groups"
        require_size(b, x.shape[1], x.shape[1] // groups * groups, message)
        x = b.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    axes = range(2, x.rank)
    centred = b.sub(x, mean(b, x, axes))
    return b.div(centred, root_mean_square(b, centred, axes, node.number("epsilon")))


def _scaled_and_shifted(b: Builder, node: Node, x: Value) -> Value:
    message = "scale and bias need one value for each channel"
    scale, bias = (b.match(widen(b, node.input(i)), [x.shape[1]], message) for i in (1, 2))
    y = b.add(b.mul(x, per_channel(b, scale, x.rank)), per_channel(b, bias, x.rank))
    return b.cast(b.reshape(y, node.input(0).shape), node.input(0).dtype)


@operator("InstanceNormalization")
def instance_normalization(b: Builder, node: Node) -> Value:
    x, groups = node.input(0), None
    if isinstance(x.op, p.Reshape) and _is_grouping(x.inputs[0], x):
        # This is an exported group norm. Without the reshape, a kernel can read it channels last.
        # Each group has the same elements either way, so no value changes.
        x, groups = x.inputs[0], x.shape[1]
    return _scaled_and_shifted(b, node, _standardised_groups(b, node, x, groups))


def _is_grouping(image: Value, x: Value) -> bool:
    if min(image.rank, x.rank) < 3 or image.shape[0] != x.shape[0]:
        return False
    channels, groups = image.shape[1], x.shape[1]
    return isinstance(groups, int) and groups > 0 and dims.is_multiple(channels, groups)


@operator("GroupNormalization", since=18)
def group_normalization(b: Builder, node: Node) -> Value:
    groups = node.positive("num_groups")
    if node.opset >= 21:
        return group_norm(b, node, groups)
    # Opset 18 has a scale for each group.
    return _scaled_and_shifted(b, node, _standardised_groups(b, node, node.input(0), groups))


def group_norm(b: Builder, node: Node, groups: int) -> Value:
    """With a scale and a bias for each channel."""
    x = node.input(0)
    return _scaled_and_shifted(
        b, node, b.reshape(_standardised_groups(b, node, x, groups), x.shape)
    )


@operator("RMSNormalization", since=23)
def rms_normalization(b: Builder, node: Node) -> Value:
    x, scale = widen(b, node.input(0)), node.input(1)
    axes = range(normal_axis(node.integer("axis"), x.rank), x.rank)
    y = b.div(x, root_mean_square(b, x, axes, node.number("epsilon")))
    return b.mul(b.cast(y, scale.dtype), b.broadcast(scale, y.shape))


@operator("MeanVarianceNormalization")
def mean_variance_normalization(b: Builder, node: Node) -> Value:
    x = widen(b, node.input(0))
    default = [axis for axis in range(x.rank) if axis != 1 or node.flag("across_channels")]
    axes = [normal_axis(axis, x.rank) for axis in node.integers("axes", default) or range(x.rank)]
    y = b.sub(x, mean(b, x, axes))
    if node.flag("normalize_variance", True):
        y = b.div(y, b.add(root_mean_square(b, y, axes, 0), node.number("epsilon", 1e-9)))
    return b.cast(y, node.input(0).dtype)


@operator("LpNormalization")
def lp_normalization(b: Builder, node: Node) -> Value:
    x, order = node.input(0), node.integer("p")
    if order not in (1, 2):
        raise invalid(f"p is {order}, not 1 or 2")
    return b.cast(unit_length(b, widen(b, x), node.integer("axis"), order), x.dtype)


def unit_length(b: Builder, x: Value, axis: int, order: int) -> Value:
    """Zero vectors stay zero. Dividing by the largest element first keeps the squares finite."""
    largest = b.reduce(Op.MAX, b.apply(Op.ABS, x), [axis])
    x = b.div(x, b.where(b.equal(largest, 0), 1, largest))
    if order == 1:
        norm = b.reduce(Op.ADD, b.apply(Op.ABS, x), [axis])
    else:
        norm = b.apply(Op.SQRT, b.reduce(Op.ADD, b.mul(x, x), [axis]))
    return b.div(x, b.maximum(norm, 1))

"""Batch, layer and local response normalisation, and Dropout."""

from collections.abc import Sequence

from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import scalar, widen, widened
from compiler.frontend.ops.randomness import uniform
from compiler.frontend.ops.reductions import mean
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder, normal_axis
from compiler.ir.folding import array_of, scalar_of
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation, Window
from compiler.ir.types import BOOL, F32

_LARGEST_FOLDED_MEAN = 1024
"""In standard deviations. It costs fp32 10 of its 24 bits."""


def moments(b: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the variance, which is computed from the deviations. The mean of the squares
    less the squared mean would cancel where the mean is large.
    """
    center = mean(b, x, axes)
    deviation = b.sub(x, center)
    return center, mean(b, b.mul(deviation, deviation), axes)


@operator("BatchNormalization")
def batch_normalization(b: Builder, node: Node) -> list[Value]:
    x = widen(b, node.input(0))
    if x.rank == 0:
        raise invalid("cannot normalise a scalar")
    covered = x.shape[1:2] if node.flag("spatial", True) or node.input(1).rank == 1 else x.shape[1:]
    given = [b.cast(v, x.dtype) for v in node.inputs(5)[1:]]
    for v in given:
        b.require(
            v.size, Relation.EQUAL, dims.product(covered), "a parameter does not fit the input"
        )
    if len(covered) == 1:
        covered = (given[0].size,)
    shape = (1, *covered, *(1,) * (x.rank - 1 - len(covered)))
    x = b.match(x, (x.shape[0], *covered, *x.shape[1 + len(covered) :]))
    scale, bias, center, variance = (b.reshape(v, shape) for v in given)
    statistics = []
    if node.flag("training_mode") or any(node.outputs[1:]):
        stored, momentum = (center, variance), node.number("momentum")
        center, variance = moments(b, x, [0, *range(1 + len(covered), x.rank)])
        pairs = zip(stored, (center, variance), strict=True)
        running = [b.add(b.mul(old, momentum), b.mul(new, 1 - momentum)) for old, new in pairs]
        like = node.input(3)
        statistics = [
            b.cast(b.reshape(v, like.shape), like.dtype) for v in (*running, center, variance)
        ]
    factor = b.div(scale, b.apply(Op.SQRT, b.add(variance, node.number("epsilon"))))
    y = _scaled_around(b, x, center, factor, bias)
    return [b.cast(y, node.input(0).dtype), *statistics]


def _scaled_around(b: Builder, x: Value, center: Value, factor: Value, bias: Value) -> Value:
    """`(x - center) * factor + bias`, where possible as one scale and one shift that can be folded.

    Precondition of that form: the mean is known not to be large beside the standard deviation.
    Otherwise `x * factor` would be rounded before the two large terms cancel.
    """
    shift = b.mul(center, factor)
    known = array_of(shift)
    if known is not None and (abs(known) <= _LARGEST_FOLDED_MEAN).all():
        return b.add(b.mul(x, factor), b.sub(bias, shift))
    return b.add(b.mul(b.sub(x, center), factor), bias)


@operator("LayerNormalization")
def layer_normalization(b: Builder, node: Node) -> list[Value]:
    x, bias = widen(b, node.input(0)), node.optional(2)
    axes = range(normal_axis(node.integer("axis"), x.rank), x.rank)
    center, variance = moments(b, x, axes)
    inverse = b.div(1, b.apply(Op.SQRT, b.add(variance, node.number("epsilon"))))
    y = b.mul(b.mul(b.sub(x, center), inverse), b.cast(node.input(1), x.dtype))
    if bias:
        y = b.add(y, b.cast(bias, x.dtype))
    stash = node.dtype("stash_type", F32)
    return [b.cast(y, node.input(0).dtype), b.cast(center, stash), b.cast(inverse, stash)]


@operator("LRN")
@widened
def local_response_normalization(b: Builder, node: Node, x: Value) -> Value:
    size = node.integer("size")
    if x.rank < 2 or size < 1:
        raise invalid(f"needs channels and a positive size, not {x.type} and {size}")
    # Channels become the first spatial axis of a window that is one element wide on the others.
    ones, zeros = (1,) * (x.rank - 2), (0,) * (x.rank - 2)
    window = Window(
        (size, *ones), (1, *ones), (1, *ones), ((size - 1) // 2, *zeros), (size // 2, *zeros)
    )
    squares = b.squeeze(b.emit(p.WindowReduce(Op.ADD, window), b.unsqueeze(b.mul(x, x), 1)), 1)
    energy = b.add(b.mul(squares, node.number("alpha") / size), node.number("bias"))
    return b.mul(x, b.apply(Op.POW, energy, -node.number("beta")))


@operator("Dropout")
def dropout(b: Builder, node: Node) -> list[Value]:
    """In training mode its mask is seeded, as the random operators are."""
    x, ratio, training = node.input(0), node.optional(1), node.optional(2)
    if training is None or scalar_of(training) == 0:
        return [x, b.full(x.shape, 1, BOOL if node.opset >= 10 else x.dtype)]
    wide = widen(b, x)
    ratio = b.cast(scalar(b, ratio), wide.dtype) if ratio else b.scalar(0.5, wide.dtype)
    ratio = b.where(scalar(b, training), ratio, 0)
    kept = b.apply(Op.LE, ratio, uniform(b, node, x.shape, wide.dtype))
    return [b.cast(b.where(kept, b.div(wide, b.sub(1, ratio)), 0), x.dtype), kept]

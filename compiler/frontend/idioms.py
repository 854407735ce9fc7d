"""Array functions that several importers build from primitives."""

from collections.abc import Sequence

from compiler.frontend.node import invalid
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder, Operand
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import F64, DType, Shape, static, value_range


def of_rank(x: Value, rank: int, name: str) -> Value:
    if x.rank != rank:
        raise invalid(f"{name} must have {rank} axes, but is {x.type}")
    return x


def require_size(b: Builder, actual: Dim, wanted: Dim, message: str) -> None:
    """For a size that a node's attributes or weights dictate. If it is known to be wrong, the node
    is malformed, whatever the shapes of the model's inputs."""
    if dims.is_equal(actual, wanted) is False:
        raise invalid(f"{message}: {actual} is not {wanted}")
    b.require(actual, Relation.EQUAL, wanted, message)


def of_shape(b: Builder, x: Value, shape: Shape, name: str) -> Value:
    """A weight of the node, with the shape that it must have."""
    for actual, wanted in zip(of_rank(x, len(shape), name).shape, shape, strict=True):
        require_size(b, actual, wanted, f"{name} has the wrong size")
    return b.match(x, shape)


def clip(b: Builder, x: Value, low: Operand, high: Operand) -> Value:
    return b.minimum(b.maximum(x, low), high)


def saturated(b: Builder, x: Value, dtype: DType) -> Value:
    """Converts whole floats to integers. One that is out of range becomes the nearest that fits."""
    wide = b.cast(x, F64) if dtype.itemsize > 2 else x
    return b.cast(clip(b, wide, *value_range(dtype)), dtype)


def stack(b: Builder, parts: Sequence[Value], axis: int = 0) -> Value:
    return b.concat([b.unsqueeze(part, axis) for part in parts], axis)


def unstack(b: Builder, x: Value, axis: int = 0) -> list[Value]:
    """The slices along an axis whose size is known, each without that axis."""
    count = x.shape[axis]
    assert isinstance(count, int)
    return [b.squeeze(b.slice(x, axis, index, 1), axis) for index in range(count)]


def split(
    b: Builder, x: Value, axis: int, sizes: Sequence[Dim], message: str = "the parts do not add up"
) -> list[Value]:
    """Consecutive slices, which must cover the axis."""
    if any(dims.is_less(size, 0) for size in sizes):
        raise invalid(f"{message}: a size is negative")
    require_size(b, sum(sizes), x.shape[axis], message)
    return [b.slice(x, axis, sum(sizes[:at]), size) for at, size in enumerate(sizes)]


def plus(b: Builder, x: Value, addend: Value | None) -> Value:
    return x if addend is None else b.add(x, addend)


def silu(b: Builder, x: Value) -> Value:
    return b.mul(x, b.apply(Op.SIGMOID, x))


def elements(b: Builder, vector: Value) -> list[Value]:
    """A vector's scalars. If it concatenates constants and computed values, the constants' elements
    are returned as constants."""
    if isinstance(vector.op, p.Concat) and static(part.size for part in vector.inputs):
        return [element for part in vector.inputs for element in elements(b, part)]
    return unstack(b, vector)


def softplus_of(b: Builder, x: Value) -> Value:
    """`log(1 + exp(x))` in a form that cannot overflow. It holds for infinities and NaN too."""
    small = b.apply(Op.EXP, b.apply(Op.NEG, b.apply(Op.ABS, x)))
    return b.add(b.maximum(x, 0), b.apply(Op.LOG1P, small))

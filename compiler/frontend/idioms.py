"""Array functions that take a few of the builder's steps."""

from collections.abc import Sequence

from compiler.frontend.node import invalid
from compiler.ir import primitives as p
from compiler.ir.builder import Builder, Operand
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import F64, DType, static, value_range


def of_rank(x: Value, rank: int, name: str) -> Value:
    if x.rank != rank:
        raise invalid(f"{name} must have {rank} axes, but is {x.type}")
    return x


def clip(b: Builder, x: Value, low: Operand, high: Operand) -> Value:
    return b.minimum(b.maximum(x, low), high)


def saturated(b: Builder, x: Value, dtype: DType) -> Value:
    """Whole floats as integers, those out of range as the nearest that there is."""
    wide = b.cast(x, F64) if dtype.itemsize > 2 else x
    return b.cast(clip(b, wide, *value_range(dtype)), dtype)


def stack(b: Builder, parts: Sequence[Value], axis: int = 0) -> Value:
    return b.concat([b.unsqueeze(part, axis) for part in parts], axis)


def unstack(b: Builder, x: Value, axis: int = 0) -> list[Value]:
    """The slices along an axis whose size is known, each without that axis."""
    count = x.shape[axis]
    assert isinstance(count, int)
    return [b.squeeze(b.slice(x, axis, index, 1), axis) for index in range(count)]


def elements(b: Builder, vector: Value) -> list[Value]:
    """A vector's scalars. Where it joins constants and computed values, the constants stay so."""
    if isinstance(vector.op, p.Concat) and static(part.size for part in vector.inputs):
        return [element for part in vector.inputs for element in elements(b, part)]
    return unstack(b, vector)


def softplus_of(b: Builder, x: Value) -> Value:
    """`log(1 + exp(x))`, in a form that does not overflow."""
    small = b.apply(Op.EXP, b.apply(Op.NEG, b.apply(Op.ABS, x)))
    return b.add(b.maximum(x, 0), b.apply(Op.LOG1P, small))

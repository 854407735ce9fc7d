"""Finds the nodes of a QuantizeLinear in a kernel, so that a GPU can use `kernels/gpu/bytes.h`."""

from dataclasses import dataclass

from compiler.codegen.expressions.context import scalar_weight
from compiler.ir import primitives as p
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import BYTES, F32, I32, DType, value_range


@dataclass(frozen=True)
class Quantiser:
    """`round(steps) + zero`, saturated to the 8-bit `dtype`."""

    steps: Value
    zero: int
    dtype: DType


def quantiser_of(value: Value) -> Quantiser | None:
    """The quantiser whose result is `value`, if it is one and its zero point is known."""
    if not isinstance(value.op, p.Cast) or value.dtype not in BYTES or value.inputs[0].dtype != F32:
        return None
    x, high = _without(value.inputs[0], Op.MIN)
    x, low = _without(x, Op.MAX)
    x, zero = _without(x, Op.ADD)
    if (low, high) != value_range(value.dtype) or x.op != p.Elementwise(Op.ROUND):
        return None
    is_whole = float(zero).is_integer() and low <= zero <= high
    return Quantiser(x.inputs[0], int(zero), value.dtype) if is_whole else None


def undone_quantiser(value: Value) -> Quantiser | None:
    """The quantiser whose result, less its zero point and as a float, is `value`."""
    if value.op != p.Cast(F32):
        return None
    x, zero = _without(value.inputs[0], Op.SUB)
    found = quantiser_of(x.inputs[0] if x.op == p.Cast(I32) else x)
    return found if found and found.zero == zero else None


def _without(x: Value, op: Op) -> tuple[Value, float]:
    """If `x` is `op` of a value and a constant number, those two. Otherwise `x` and 0."""
    if x.op == p.Elementwise(op) and x.inputs[0].shape == x.shape:
        number = scalar_weight(x.inputs[1])
        if number is not None:
            return x.inputs[0], number.item()
    return x, 0

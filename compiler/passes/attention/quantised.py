"""The quantisers that a QDQ model has on an attention's operands, scores and weights.

The kernel holds their steps as floats, which is exact. As in `passes.quantiser_scales`, a division
by a scale becomes a multiplication, so a value within a rounding error of a tie may go either way.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.folding import scalar_of
from compiler.ir.graph import Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import BYTES, F32, I32, DType, replaced, static, value_range
from compiler.passes.quantiser_scales import is_moderate_scale
from compiler.passes.requantisation import unsaturated, without
from compiler.passes.rewriting import is_op

_ROUNDING_BIAS = 3 << 22
"""Adding it to a small fp32 number rounds that to a whole one, more quickly than `ROUND` does."""


@dataclass(frozen=True)
class Steps:
    """`views(round(clip(source * factor, low, high)))`: 8-bit integers less their zero point."""

    source: Value
    factor: float
    low: float
    high: float
    views: tuple[Primitive, ...]

    @classmethod
    def of(cls, x: Value) -> Steps | None:
        """`x` holds them as int32 or as fp32."""
        views: list[Primitive] = []

        def behind_views(value: Value) -> Value:
            while value.op and isinstance(value.op, p.VIEWS):
                views.insert(0, value.op)
                (value,) = value.inputs
            return value

        x = behind_views(x)
        x, zero = without(behind_views(x.inputs[0]) if x.op == p.Cast(F32) else x, Op.SUB)
        if (q := behind_views(x.inputs[0]) if x.op == p.Cast(I32) else x).dtype not in BYTES:
            return None
        whole = unsaturated(q.inputs[0], q.dtype) if isinstance(q.op, p.Cast) else None
        if whole is None or whole.dtype != F32:
            return None
        rounded, added = without(whole, Op.ADD)
        if not is_op(rounded.op, Op.ROUND) or (added or 0) != (zero or 0):
            return None
        low, high = (end - (zero or 0) for end in value_range(q.dtype))
        source, factor = without_factor(rounded.inputs[0])
        return cls(source, factor, low, high, tuple(views))

    def viewed(self, b: Builder, x: Value) -> Value:
        for view in self.views:
            x = b.emit(view, x)
        return x


def without_factor(x: Value) -> tuple[Value, float]:
    """A value and a positive constant whose product is `x`."""
    if is_op(x.op, Op.MUL, Op.DIV) and x.inputs[0].shape == x.shape and x.dtype == F32:
        number = scalar_of(x.inputs[1])
        if number and is_moderate_scale(number):
            return x.inputs[0], number if is_op(x.op, Op.MUL) else 1 / number
    return x, 1


def with_float_quantisers(b: Builder, scores: Value, depth: int) -> Value:
    """The same scores, with each quantiser in the last `depth` nodes spelt without integers."""
    rebuilt: dict[Value, Value] = {}

    def rebuild(x: Value, depth: int) -> Value:
        if x in rebuilt or not depth or x.op is None:
            return rebuilt.get(x, x)
        if x.op == p.Cast(F32) and (steps := Steps.of(x)):
            scaled = b.mul(rebuild(steps.source, depth - 1), steps.factor)
            clipped = b.minimum(b.maximum(scaled, steps.low), steps.high)
            rebuilt[x] = steps.viewed(b, b.sub(b.add(clipped, _ROUNDING_BIAS), _ROUNDING_BIAS))
        elif isinstance(x.op, p.Elementwise | p.Reshape | p.Broadcast):
            rebuilt[x] = b.emit(x.op, *(rebuild(each, depth - 1) for each in x.inputs))
        return rebuilt.get(x, x)

    return rebuild(scores, depth)


def quantised_together(b: Builder, operands: Sequence[Value], dtype: DType) -> Sequence[Value]:
    """Q, K and V, with one quantiser before the slices if they are slices of one tensor.

    That quantiser is then the epilogue of the GEMM that computes them all, and stores `dtype`.
    """
    parts = [part for x in operands if (part := _from_slice(x))]
    if len(parts) < len(operands) or len({part.source for part in parts}) > 1:
        return operands
    whole = parts[0].source
    cuts = [part.views[0] for part in parts if isinstance(part.views[0], p.Slice)]
    axes = {i for cut in cuts for i, n in enumerate(cut.shape) if n != whole.shape[i]}
    if len(axes) != 1 or any(set(cut.steps) != {1} for cut in cuts):
        return operands
    (axis,), spans = axes, []
    for cut in cuts:
        if not (known := static([cut.starts[axis], cut.shape[axis]])):
            return operands
        spans.append((known[0], sum(known)))
    size = whole.shape[axis]
    if not isinstance(size, int) or any(a[1] > z[0] for a, z in itertools.pairwise(sorted(spans))):
        return operands
    parameters = np.zeros((3, size), F32)
    for part, (start, end) in zip(parts, spans, strict=True):
        parameters[:, start:end] = [[part.factor], [part.low], [part.high]]
    shape = replaced((1,) * whole.rank, axis, size)
    factor, low, high = (b.reshape(b.constant(row), shape) for row in parameters)
    steps = b.apply(Op.ROUND, b.minimum(b.maximum(b.mul(whole, factor), low), high))
    return [part.viewed(b, b.stored_as(steps, dtype)) for part in parts]


def _from_slice(x: Value) -> Steps | None:
    """The steps that `x` is, traced back through views and scales as far as a slice."""
    steps = Steps.of(x)
    while steps and not (steps.views and isinstance(steps.views[0], p.Slice)):
        source, factor = without_factor(steps.source)
        if source is not steps.source:
            steps = dataclasses.replace(steps, source=source, factor=steps.factor * factor)
        elif source.op and isinstance(source.op, p.VIEWS):
            views = (source.op, *steps.views)
            steps = dataclasses.replace(steps, source=source.inputs[0], views=views)
        else:
            return None
    return steps

"""Primitives that combine many elements with ADD, MUL, MIN or MAX."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.ir.dims import Bindings, Dim, maximum
from compiler.ir.graph import Arrays, Primitive, Types, expect
from compiler.ir.primitives.elementwise import Op, numpy_function, widened
from compiler.ir.types import F32, F64, Array, DType, Shape, value_range


def identity(op: Op, dtype: DType) -> float:
    """The result of reducing nothing."""
    if op in (Op.ADD, Op.MUL):
        return int(op is Op.MUL)
    return value_range(dtype)[op is Op.MIN]


def _accumulator_type(op: Op, x: Array) -> DType:
    """NumPy adds pairwise only along a contiguous axis, so a long fp32 sum would drift."""
    return F64 if x.dtype == F32 and op is Op.ADD else x.dtype


@dataclass(frozen=True)
class Reduce(Primitive):
    """The reduced axes, which are sorted, stay with size 1."""

    op: Op
    axes: tuple[int, ...]

    def infer(self, inputs: Types) -> Types:
        (x,) = inputs
        return [x.with_shape(1 if axis in self.axes else n for axis, n in enumerate(x.shape))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        x = widened(inputs[0])
        dtype, start = _accumulator_type(self.op, x), identity(self.op, x.dtype)
        return [numpy_function(self.op).reduce(x, self.axes, dtype, keepdims=True, initial=start)]


@dataclass(frozen=True)
class Cumulative(Primitive):
    """The running reduction along the last axis, each element's own value included."""

    op: Op

    def infer(self, inputs: Types) -> Types:
        expect(inputs[0].rank > 0, "a scalar has no axis to accumulate along")
        return [inputs[0].with_shape(inputs[0].shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        x = widened(inputs[0])
        return [numpy_function(self.op).accumulate(x, -1, _accumulator_type(self.op, x))]


@dataclass(frozen=True)
class Window:
    """How a window slides over the axes after batch and channel. Padding is never negative."""

    size: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    def positions(self, spatial: Shape) -> Shape:
        """How many windows fit on each axis."""
        expect(len(spatial) == len(self.size), "the window and the input differ in rank")
        return tuple(
            maximum((self.before[i] + n + self.after[i] - self.span(i)) // self.strides[i] + 1, 0)
            for i, n in enumerate(spatial)
        )

    def span(self, axis: int) -> Dim:
        return (self.size[axis] - 1) * self.dilations[axis] + 1

    def taps(
        self, x: Array, fill: float, sizes: Bindings
    ) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Each place in the window, with the element that every window has there."""
        counts = sizes.each(self.positions(x.shape[2:]))
        widths = zip(sizes.each(self.before), sizes.each(self.after), strict=True)
        padded = np.pad(x, [(0, 0), (0, 0), *widths], constant_values=np.array(fill, x.dtype))
        for tap in itertools.product(*map(range, sizes.each(self.size))):
            steps = zip(tap, self.dilations, self.strides, counts, strict=True)
            ranges: list[Any] = [slice(t * d, t * d + n * s, s) for t, d, s, n in steps]
            yield tap, padded[(..., *ranges)]


@dataclass(frozen=True)
class WindowReduce(Primitive):
    """Pooling over [batch, channel, ...]. Padding takes no part in the result."""

    op: Op
    window: Window

    def infer(self, inputs: Types) -> Types:
        (x,) = inputs
        return [x.with_shape((*x.shape[:2], *self.window.positions(x.shape[2:])))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        x = widened(inputs[0])
        start = identity(self.op, x.dtype)
        result = np.array(start, _accumulator_type(self.op, x))
        for _, elements in self.window.taps(x, start, sizes):
            result = numpy_function(self.op)(result, elements)
        return [result]

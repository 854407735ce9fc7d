"""Primitives that move elements and compute nothing. Kernels compose them into their loads."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.errors import Category, Error
from compiler.ir.dims import Bindings, total
from compiler.ir.graph import Arrays, Primitive, Types, expect
from compiler.ir.types import Array, Shape, is_integer, replaced, static


@dataclass(frozen=True)
class Reshape(Primitive):
    shape: Shape

    def infer(self, inputs: Types) -> Types:
        (x,), result = inputs, inputs[0].with_shape(self.shape)
        # Two reshapes that each may hold can merge into one that cannot.
        if static(x.shape + self.shape) and x.size != result.size:
            raise Error(Category.SHAPE, f"a reshape changes the size of {x} to {list(self.shape)}")
        return [result]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return [inputs[0].reshape(sizes.each(self.shape))]


@dataclass(frozen=True)
class Transpose(Primitive):
    order: tuple[int, ...]

    def infer(self, inputs: Types) -> Types:
        (x,) = inputs
        is_permutation = sorted(self.order) == list(range(x.rank))
        expect(is_permutation, f"{list(self.order)} does not permute {x.rank} axes")
        return [x.with_shape(x.shape[axis] for axis in self.order)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return [inputs[0].transpose(self.order)]


@dataclass(frozen=True)
class Broadcast(Primitive):
    """Keeps the rank. When the program runs, each axis has the new size or size 1."""

    shape: Shape

    def infer(self, inputs: Types) -> Types:
        expect(inputs[0].rank == len(self.shape), "a broadcast keeps the rank")
        return [inputs[0].with_shape(self.shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return [np.broadcast_to(inputs[0], sizes.each(self.shape))]


@dataclass(frozen=True)
class Slice(Primitive):
    """Element `i` of an axis is element `start + i * step` of the input, which must exist."""

    starts: Shape
    steps: Shape
    shape: Shape

    def infer(self, inputs: Types) -> Types:
        return [inputs[0].with_shape(self.shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        ranges = []
        for dims in zip(self.starts, self.steps, self.shape, strict=True):
            start, step, count = sizes.each(dims)
            stop = start + step * count
            ranges.append(slice(start, stop if stop >= 0 else None, step) if count else slice(0))
        return [inputs[0][(*ranges, ...)]]


@dataclass(frozen=True)
class Pad(Primitive):
    """Surrounds its first input with its second, a scalar. A negative amount crops."""

    before: Shape
    after: Shape

    def infer(self, inputs: Types) -> Types:
        x, fill = inputs
        expect(fill == x.with_shape(()), "padding is a scalar of the tensor's type")
        sizes = zip(self.before, x.shape, self.after, strict=True)
        return [x.with_shape(before + size + after for before, size, after in sizes)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        x, fill = inputs
        shape, source, place = [], [], []
        amounts = zip(sizes.each(self.before), x.shape, sizes.each(self.after), strict=True)
        for before, size, after in amounts:
            first = max(-before, 0)
            end = max(size + min(after, 0), first)
            shape.append(before + size + after)
            source.append(slice(first, end))
            place.append(slice(first + before, end + before))
        padded = np.full(shape, fill, x.dtype)
        padded[tuple(place)] = x[tuple(source)]
        return [padded]


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int

    def infer(self, inputs: Types) -> Types:
        first, length = inputs[0], total(each.shape[self.axis] for each in inputs)
        for each in inputs:
            if each.dtype != first.dtype:
                expect(False, f"cannot join {first} and {each}", Category.INVALID_MODEL)
            if replaced(each.shape, self.axis) != replaced(first.shape, self.axis):
                expect(False, f"cannot join {first} and {each} on axis {self.axis}")
        return [first.with_shape(replaced(first.shape, self.axis, length))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return [np.concatenate(inputs, self.axis)]


@dataclass(frozen=True)
class Take(Primitive):
    """`numpy.take`: the indices' axes replace `axis`, and a negative index counts from the end.

    An index out of range is an error.
    """

    axis: int

    def infer(self, inputs: Types) -> Types:
        x, indices = inputs
        expect(is_integer(indices.dtype), "indices must be integers", Category.INVALID_MODEL)
        return [x.with_shape(replaced(x.shape, self.axis, *indices.shape))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        x, indices = inputs
        check_indices(indices, x.shape[self.axis])
        where: Any = (*[slice(None)] * self.axis, indices.astype(np.int64), ...)
        return [x[where]]


def check_indices(indices: Array, length: int) -> None:
    outside = indices[(indices < -length) | (indices >= length)]
    if outside.size:
        raise Error(Category.SHAPE, f"index {outside[0]} is outside an axis of size {length}")

"""Writing a step's new positions into a cache, such as a decoder's keys or values."""

from dataclasses import dataclass

import numpy as np

from compiler.ir.dims import Bindings, Dim, Symbol
from compiler.ir.graph import Arrays, Primitive, Types, expect
from compiler.ir.types import I64, replaced


@dataclass(frozen=True)
class UpdateSlice(Primitive):
    """Its first input, in which the first `count` positions of `updates` stand from `start` on.

    The inputs are the data, the updates, `start` and `count`. The last two are int64, have size 1
    on `axis`, and broadcast as the operands of `Elementwise` do, so each sequence of a batch may
    have its own. An update whose position is outside the data is dropped.
    """

    axis: int
    clears_rest: bool = False
    """Whether the positions after the updates become zero."""

    def infer(self, inputs: Types) -> Types:
        data, updates, start, count = inputs
        fits = (data.dtype, data.rank) == (updates.dtype, updates.rank)
        expect(fits and start.dtype == count.dtype == I64, f"cannot write {updates} into {data}")
        return [data.with_shape(data.shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        data, updates, start, count = inputs
        axis, length = self.axis, updates.shape[self.axis]
        positions = np.arange(data.shape[axis]).reshape(-1, *[1] * (data.ndim - 1 - axis))
        offsets = np.broadcast_to(positions - start, data.shape)
        kept = np.where(offsets < 0, data, np.zeros((), data.dtype)) if self.clears_rest else data
        if not length:
            return [kept]
        new = np.take_along_axis(updates, offsets.clip(0, length - 1), axis)
        return [np.where((offsets >= 0) & (offsets < np.minimum(count, length)), new, kept)]


@dataclass(frozen=True)
class Reserve(Primitive):
    """The buffer that holds a graph's parameter, with room for `length` positions on `axis`.

    That is the caller's own memory if it has the room. What follows the parameter's positions is
    zero in a new buffer, and otherwise whatever the caller left there.
    """

    axis: int
    length: Dim
    capacity: Symbol
    """The buffer's size on `axis`."""

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.capacity,)

    def infer(self, inputs: Types) -> Types:
        return [inputs[0].with_shape(replaced(inputs[0].shape, self.axis, self.capacity))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        (x,) = inputs
        amounts = [(0, 0)] * x.ndim
        amounts[self.axis] = (0, sizes(self.length) - x.shape[self.axis])
        return [np.pad(x, amounts)]


@dataclass(frozen=True)
class UpdateInPlace(UpdateSlice):
    """An `UpdateSlice` that is the only user of a `Reserve`, and writes into that buffer.

    It is a result of the graph. The caller is given its first `Reserve.length` positions.
    """

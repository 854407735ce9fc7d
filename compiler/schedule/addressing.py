"""Where an element is in memory, given the order of each tensor's axes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, TypeAlias

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim, Symbol
from compiler.ir.gemm import Gemm
from compiler.ir.graph import Value
from compiler.ir.indexing import Index, Order, offset, through_view
from compiler.ir.types import Shape

Axes: TypeAlias = tuple[tuple[Dim, Dim], ...]
"""Sizes and strides, outermost first. Axes of size 1 are left out, and contiguous ones merged."""


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def with_innermost(rank: int, axis: int) -> Order:
    return (*(other for other in range(rank) if other != axis), axis)


def any_index(shape: Shape) -> Index:
    """A symbolic index that stands for every element of `shape`."""
    return tuple(0 if size == 1 else Symbol.below("at", size) for size in shape)


@dataclass(frozen=True)
class Strided:
    """An operand of a GEMM as a CPU reads it: a first element, and a stride for each axis."""

    source: Value
    """The stored value that holds the elements."""
    start: Dim
    batches: Axes
    rows: Axes
    k: Axes

    @classmethod
    def of(cls, source: Value, offset: Dim, indices: Sequence[Sequence[Symbol]]) -> Self | None:
        """None unless `offset` is linear in the indices of the batch, of the row and of K."""
        every = {symbol for index in indices for symbol in index}
        parts: list[Axes] = []
        for index in indices:
            axes: list[tuple[Dim, Dim]] = []
            for symbol in index:
                stride, offset = dims.split_linear(offset, symbol)
                if not every.isdisjoint(dims.symbols_of(stride)):
                    return None
                assert symbol.extent is not None
                continues = bool(axes) and axes[-1][1] == symbol.extent * stride
                axes.append((symbol.extent * (axes.pop()[0] if continues else 1), stride))
            parts.append(tuple(axes))
        return cls(source, offset, *parts) if every.isdisjoint(dims.symbols_of(offset)) else None


@dataclass(frozen=True)
class Addressing:
    orders: dict[Value, Order] = field(default_factory=dict)
    """The order in which each value's axes lie in memory, if it is stored."""
    stored: set[Value] = field(default_factory=set)

    def offset(self, value: Value, index: Index) -> Dim:
        return offset(index, value.shape, self.orders[value])

    def innermost(self, value: Value) -> int | None:
        """The last axis in the value's order that is longer than 1."""
        return next((axis for axis in self.orders[value][::-1] if value.shape[axis] != 1), None)

    def source(self, value: Value) -> Value:
        """The value that is behind any views of `value`."""
        while isinstance(value.op, p.VIEWS) and value not in self.stored:
            value = value.inputs[0]
        return value

    def address(self, value: Value, index: Index) -> tuple[Value, Dim]:
        """The `source` of `value`, and the element's offset in it."""
        while isinstance(value.op, p.VIEWS) and value not in self.stored:
            value, index = value.inputs[0], through_view(value, index)
        return value, self.offset(value, index)

    def strided(self, gemm: Gemm, is_a: bool) -> Strided | None:
        """Where the elements of A or of B are, if each of its axes has one stride."""
        rows = gemm.m_shape if is_a else (gemm.n,)
        indices = [any_index(each) for each in (gemm.batch_shape, rows, gemm.k_shape)]
        index = (gemm.index_in_a if is_a else gemm.index_in_b)(*indices)
        moving = [[at for at in each if isinstance(at, Symbol)] for each in indices]
        return Strided.of(*self.address(gemm.node.inputs[0 if is_a else 1], index), moving)

"""An operand of a product as a CPU reads it: a start, and a stride for each axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

from compiler.ir import dims
from compiler.ir.dims import Dim, Symbol
from compiler.ir.graph import Value

Axes: TypeAlias = tuple[tuple[Dim, Dim], ...]
"""Sizes and strides, outermost first. None has size 1, and none continues the next."""


@dataclass(frozen=True)
class Strided:
    source: Value
    """The stored value in which the elements are."""
    start: Dim
    batches: Axes
    rows: Axes
    depth: Axes

    @classmethod
    def of(cls, source: Value, offset: Dim, indices: Sequence[Sequence[Symbol]]) -> Self | None:
        """If `offset` is linear in the indices of the batch, the row and the depth."""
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

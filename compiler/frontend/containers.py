"""Sequences, optionals and maps. Only the frontend knows them: the graph holds their tensors."""

from dataclasses import dataclass
from typing import TypeAlias

from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.types import DType


@dataclass(frozen=True)
class Listed:
    """A sequence whose length is known while importing."""

    dtype: DType
    elements: tuple[Value, ...]


@dataclass(frozen=True)
class Packed:
    """A sequence of any length: all of its elements in one vector, and a table of their shapes.

    A row of the table is a rank, then the sizes, filled up with ones to `signature.MAX_RANK`.
    """

    data: Value
    table: Value
    ranks: frozenset[int]
    """The ranks that an element may have."""

    @property
    def dtype(self) -> DType:
        return self.data.dtype


@dataclass(frozen=True)
class Maps:
    """A map, if `values` is a vector. If it is a matrix, a sequence of maps with the same keys."""

    keys: Value
    values: Value

    @property
    def dtype(self) -> DType:
        return self.values.dtype


@dataclass(frozen=True)
class Maybe:
    """An optional. Where `present` is 0, only the type of `content` has a meaning."""

    present: Dim
    content: Value | Listed | Packed | Maps


Item: TypeAlias = Value | Listed | Packed | Maybe | Maps
"""What a name in an ONNX graph stands for."""


def describe(item: Item) -> str:
    if isinstance(item, Value):
        return str(item.type)
    if isinstance(item, Maybe):
        return f"an optional of {describe(item.content)}"
    if isinstance(item, Maps):
        return "a map" if item.values.rank == 1 else "a sequence of maps"
    return f"a sequence of {item.dtype.name}"

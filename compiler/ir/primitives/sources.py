"""Primitives without inputs."""

from dataclasses import dataclass

import numpy as np

from compiler.ir.dims import Bindings, Dim
from compiler.ir.graph import Arrays, Primitive, Types
from compiler.ir.types import I64, STRING, Array, DType, TensorType
from compiler.locks import cached_property

_COMPARED_BY_VALUE = 256


@dataclass(frozen=True, eq=False)
class Constant(Primitive):
    """The array may be any view, or a mapped file. Nothing ever writes to it."""

    array: Array
    wider: DType | None = None
    """Its type, where a large array holds the same numbers in a narrower one to save a copy."""

    def infer(self, inputs: Types) -> Types:
        dtype = self.array.dtype if self.wider is None else self.wider
        return [TensorType(dtype, self.array.shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return [self.array]

    @cached_property
    def _key(self) -> object:
        array = self.array
        if array.size > _COMPARED_BY_VALUE or array.dtype == STRING:
            return id(array), self.wider
        return array.dtype, array.shape, array.tobytes()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"Constant({self.array.tolist() if self.array.size <= 8 else '...'})"


@dataclass(frozen=True)
class Sizes(Primitive):
    """A small integer or boolean tensor of dimensions, which the host computes."""

    values: tuple[Dim, ...]
    shape: tuple[int, ...]
    dtype: DType

    def infer(self, inputs: Types) -> Types:
        return [TensorType(self.dtype, self.shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        wrapped = [value % 2**64 for value in sizes.each(self.values)]
        return [np.array(wrapped, np.uint64).view(I64).reshape(self.shape)]


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, ... as int64."""

    length: Dim

    def infer(self, inputs: Types) -> Types:
        return [TensorType(I64, (self.length,))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return [np.arange(sizes(self.length), dtype=I64)]

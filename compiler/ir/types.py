"""Element types and tensor types.

An element type is a NumPy dtype, with ml_dtypes for those that NumPy lacks. Types of under eight
bits take one byte an element. Strings are object arrays and live on the host.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from compiler.ir.dims import Dim, product

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, Any]
Shape: TypeAlias = tuple[Dim, ...]

BOOL: DType = np.dtype(np.bool_)
I8: DType = np.dtype(np.int8)
I16: DType = np.dtype(np.int16)
I32: DType = np.dtype(np.int32)
I64: DType = np.dtype(np.int64)
U8: DType = np.dtype(np.uint8)
BYTES = (I8, U8)
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F16: DType = np.dtype(np.float16)
SHORT_FLOATS = (F16, BF16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)
STRING: DType = np.dtype(object)


@cache
def is_float(dtype: DType) -> bool:
    return "float" in dtype.name


@cache
def is_integer(dtype: DType) -> bool:
    return "int" in dtype.name


@cache
def arithmetic_type(dtype: DType) -> DType:
    """The type in which elements of `dtype` are computed."""
    if is_float(dtype):
        return F64 if dtype == F64 else F32
    if is_integer(dtype) and dtype.kind not in "iu":
        return U8 if dtype.name.startswith("u") else I8
    return dtype


def value_range(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of `dtype`. For floats they are infinite."""
    if dtype == BOOL:
        return False, True
    if is_float(dtype):
        return -np.inf, np.inf
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


@dataclass(frozen=True, slots=True)
class TensorType:
    """An element type, a shape and a storage type. It does not say in which order elements lie."""

    dtype: DType
    shape: Shape
    narrowed: DType | None = None
    """The storage type, where that is narrower than `dtype`. Set it with `stored_as`."""

    @property
    def storage(self) -> DType:
        """The type of the elements in memory. A value that stays in registers is not rounded."""
        return self.dtype if self.narrowed is None else self.narrowed

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def stored_as(self, storage: DType) -> "TensorType":
        return TensorType(self.dtype, self.shape, None if storage == self.dtype else storage)

    def with_shape(self, shape: Iterable[Dim]) -> "TensorType":
        """The type of another value with the same element type. Storage is not inherited."""
        return TensorType(self.dtype, tuple(shape))

    def __str__(self) -> str:
        stored = "" if self.narrowed is None else f" stored as {self.narrowed.name}"
        return f"{self.dtype.name}{list(self.shape)}{stored}"


def static(dims: Iterable[Dim]) -> tuple[int, ...] | None:
    """`dims` if all are integers."""
    listed = tuple(dims)
    known = tuple(dim for dim in listed if isinstance(dim, int))
    return known if len(known) == len(listed) else None


def replaced(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """`shape` with `dims` in place of one axis."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])

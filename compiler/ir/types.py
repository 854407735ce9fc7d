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
U32: DType = np.dtype(np.uint32)
U64: DType = np.dtype(np.uint64)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F16: DType = np.dtype(np.float16)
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


def halved(dtype: DType) -> DType:
    """The 16-bit type that stands for a 32-bit one where that is allowed."""
    return I16 if dtype == I32 else F16


def value_range(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value in which `dtype` is computed; infinite for floats."""
    if dtype == BOOL:
        return False, True
    if is_float(dtype):
        return -np.inf, np.inf
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


@dataclass(frozen=True, slots=True)
class TensorType:
    """An element type and a shape. It says nothing of how the elements lie in memory."""

    dtype: DType
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    def with_shape(self, shape: Iterable[Dim]) -> "TensorType":
        return TensorType(self.dtype, tuple(shape))

    def __str__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"


def static(dims: Iterable[Dim]) -> tuple[int, ...] | None:
    """`dims` if all are integers."""
    listed = tuple(dims)
    known = tuple(dim for dim in listed if isinstance(dim, int))
    return known if len(known) == len(listed) else None


def replaced(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """`shape` with `dims` in place of one axis."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])

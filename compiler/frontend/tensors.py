"""Element types and stored tensors."""

import math
from functools import cache

import numpy as np
import onnx
from onnx import SparseTensorProto, TensorProto

from compiler.errors import Category, Error
from compiler.files.memory_map import release_copied
from compiler.frontend.external import ExternalData
from compiler.frontend.limits import check_shape
from compiler.ir.dims import MAX_SIZE
from compiler.ir.graph import expect
from compiler.ir.types import STRING, Array, DType

_COMPLEX = (TensorProto.COMPLEX64, TensorProto.COMPLEX128)


@cache
def dtype_of(code: int) -> DType:
    """The element type that ONNX numbers `code`."""
    if code in _COMPLEX:
        raise Error(Category.UNSUPPORTED_TYPE, "complex numbers are not supported")
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        category = Category.UNSUPPORTED_TYPE if code > 0 else Category.INVALID_MODEL
        raise Error(category, f"{code} is not a known element type") from None


@cache
def code_of(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


def decode(tensor: TensorProto, external: ExternalData) -> Array:
    """The tensor's contents. Raw bytes are used in place, aligned or not."""
    dtype, shape = dtype_of(tensor.data_type), _shape(tensor)
    stored: bytes | memoryview | None = external.read(tensor)
    if stored is None and tensor.HasField("raw_data") and dtype != STRING:
        stored = tensor.raw_data
    try:
        if stored is None:
            return _from_fields(tensor, dtype, shape)
        if _is_packed(dtype):
            whole = TensorProto(data_type=tensor.data_type, dims=shape, raw_data=bytes(stored))
            release_copied([stored])
            return onnx.numpy_helper.to_array(whole)
        return np.frombuffer(stored, dtype).reshape(shape)
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        message = f"the data of tensor {tensor.name!r} is not {dtype.name}{list(shape)}: {error}"
        raise Error(Category.INVALID_MODEL, message) from None


def decode_sparse(sparse: SparseTensorProto, external: ExternalData) -> Array:
    values, indices = decode(sparse.values, external), decode(sparse.indices, external)
    name, shape = sparse.values.name, _shape(sparse)
    expect(math.prod(shape) <= MAX_SIZE, f"sparse tensor {name!r} is too large", Category.LIMIT)
    dense = np.full(shape, "", STRING) if values.dtype == STRING else np.zeros(shape, values.dtype)
    try:
        if indices.ndim == 2:
            dense[tuple(indices.T)] = values
        else:
            dense.reshape(-1)[indices] = values
    except (ValueError, IndexError) as error:
        message = f"the indices of sparse tensor {name!r} do not fit it: {error}"
        raise Error(Category.INVALID_MODEL, message) from None
    return dense


def _shape(tensor: TensorProto | SparseTensorProto) -> tuple[int, ...]:
    shape = tuple(tensor.dims)
    expect(min(shape, default=0) >= 0, f"a tensor has shape {list(shape)}", Category.INVALID_MODEL)
    check_shape(shape, "a tensor")
    return shape


@cache
def _is_packed(dtype: DType) -> bool:
    """Whether ONNX stores an element in less than a byte."""
    return dtype.name.startswith(("int4", "uint4", "int2", "uint2", "float4", "float6_"))


def _from_fields(tensor: TensorProto, dtype: DType, shape: tuple[int, ...]) -> Array:
    if dtype == STRING:
        return np.array([text.decode() for text in tensor.string_data], STRING).reshape(shape)
    return onnx.numpy_helper.to_array(tensor)

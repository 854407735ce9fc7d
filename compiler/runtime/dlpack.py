"""Arrays in a GPU's memory, exchanged with other libraries by DLPack."""

import ctypes
import math
import struct
from functools import cache, lru_cache
from typing import Any

import numpy as np

from compiler.errors import Category, Error
from compiler.ir.types import BF16, BOOL, Array, DType
from compiler.runtime.device import Tensor, view
from compiler.runtime.gpu import Gpu

_DLPACK_CPU = 1
_INT, _UINT, _FLOAT, _BFLOAT, _BOOL = 0, 1, 2, 4, 6
_DTYPES: dict[tuple[int, int], DType] = {
    **{(_INT, bits): np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{(_UINT, bits): np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{(_FLOAT, bits): np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    (_BFLOAT, 16): BF16,
    (_BOOL, 8): BOOL,
    (10, 8): np.dtype("float8_e4m3fn"),
    (11, 8): np.dtype("float8_e4m3fnuz"),
    (12, 8): np.dtype("float8_e5m2"),
    (13, 8): np.dtype("float8_e5m2fnuz"),
    (14, 8): np.dtype("float8_e8m0fnu"),
}
_CODES = {dtype: code for (code, _), dtype in _DTYPES.items()}


class _DLTensor(ctypes.Structure):
    """The first member of the `DLManagedTensor` in a capsule."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_scalar_fields = struct.Struct("PiiiBBH16xQ").unpack_from
"""Reads a `_DLTensor` but for its two arrays, several times as quickly as its attributes do."""

_Describe = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(_DLTensor))
_CurrentStream = ctypes.PYFUNCTYPE(
    ctypes.c_int, ctypes.c_int32, ctypes.c_int32, ctypes.POINTER(ctypes.c_void_p)
)


class _ExchangeApi(ctypes.Structure):
    """`DLPackExchangeAPI`, a table of C functions that a library may offer, as PyTorch does.

    It takes a fraction of the time of `__dlpack__`. A function that fails raises an exception.
    """

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("unused", ctypes.c_void_p * 4),
        ("describe", _Describe),
        ("current_stream", _CurrentStream),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _contents(capsule: object) -> _DLTensor:
    return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


@cache
def _exchange_api(kind: type) -> _ExchangeApi | None:
    if (capsule := getattr(kind, "__dlpack_c_exchange_api__", None)) is None:
        return None
    api = _ExchangeApi.from_address(_capsule_pointer(capsule, b"dlpack_exchange_api"))
    return api if api.major == 1 and api.describe else None


class DeviceArray:
    """An array on a GPU. `torch.from_dlpack` and its kin take it without a copy.

    It is dense, unless it is a cache that a program updates in place.
    """

    __slots__ = ("_gpu", "_tensor", "dtype", "shape")

    def __init__(self, gpu: Gpu, tensor: Tensor) -> None:
        """`tensor` has no array and is not fresh. Nothing may change it from now on."""
        self.dtype = tensor.dtype
        self.shape = tensor.shape
        self._gpu = gpu
        self._tensor = tensor

    def numpy(self) -> Array:
        """A copy on the host."""
        with self._gpu.current:
            if self._gpu.is_shared:
                self._gpu.driver.synchronize_device()
            return self._gpu.read([self._tensor])[0]

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("an array on a GPU cannot be read without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._gpu.driver.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """A run has finished when it returns, so `stream` has nothing to wait for."""
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError("DLPack exports this array only where it is; `numpy()` copies it")
        if self.dtype not in _CODES:
            raise BufferError(f"DLPack has no type for {self.dtype.name}")
        self._gpu.is_shared = True
        # NumPy makes the capsule without touching the data. Its deleter is native code, which
        # unlike a callback is safe on any thread and while the interpreter shuts down.
        raw = tensor_of(self)
        raw.dtype = np.dtype(f"u{self.dtype.itemsize}")
        capsule = view(raw).__dlpack__()
        described = _contents(capsule)
        described.device_type, described.device_id = device
        described.code = _CODES[self.dtype]
        return capsule

    def __repr__(self) -> str:
        return f"DeviceArray({self.dtype.name}{list(self.shape)})"


def tensor_of(array: DeviceArray) -> Tensor:
    return array._tensor.alias()


class Importer:
    """Takes the inputs of one run without a copy, and orders the run after what computes them."""

    def __init__(self, gpu: Gpu | None, target_name: str) -> None:
        self._gpu, self._target_name = gpu, target_name
        self._device = gpu.driver.dlpack_device if gpu else None
        self._awaited: set[type] = set()

    def adopt(self, name: str, given: Any) -> Tensor | None:
        """None for anything but an array in a GPU's memory."""
        kind: type = type(given)
        if isinstance(given, DeviceArray) and given._gpu is self._gpu:
            return given._tensor
        try:
            if api := _exchange_api(kind):
                described = _DLTensor()
                api.describe(given, described)
                tensor = self._tensor(name, described, given)
                if tensor and kind not in self._awaited:
                    self._await_stream(kind, api)
                return tensor
            return self._exported(name, given) if hasattr(given, "__dlpack_device__") else None
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Error(Category.DEVICE, f"input {name!r} cannot be shared: {error}") from error

    def _exported(self, name: str, given: Any) -> Tensor | None:
        if not (gpu := self._gpu_of(name, *given.__dlpack_device__())):
            return None
        if isinstance(given, DeviceArray):
            return given._tensor
        # The capsule is kept, and frees the array in the end.
        capsule = given.__dlpack__(stream=gpu.driver.stream)
        return self._tensor(name, _contents(capsule), capsule)

    def _await_stream(self, kind: type, api: _ExchangeApi) -> None:
        assert self._gpu is not None
        self._awaited.add(kind)
        stream, driver = ctypes.c_void_p(), self._gpu.driver
        api.current_stream(*driver.dlpack_device, stream)
        with driver:
            driver.synchronize_stream(stream.value or 0)

    def _gpu_of(self, name: str, device_type: int, number: int) -> Gpu | None:
        if device_type == _DLPACK_CPU:
            return None
        if (device_type, number) != self._device:
            where = f"DLPack device {int(device_type)}, number {number}"
            message = f"input {name!r} is on {where}, which {self._target_name} cannot read"
            raise Error(Category.DEVICE, message)
        return self._gpu

    def _tensor(self, name: str, described: _DLTensor, owner: object) -> Tensor | None:
        data, device_type, number, rank, code, bits, lanes, offset = _scalar_fields(described)
        if (device_type, number) != self._device and not self._gpu_of(name, device_type, number):
            return None
        dtype = _DTYPES.get((code, bits))
        if dtype is None or lanes != 1:
            raise Error(Category.UNSUPPORTED_TYPE, f"input {name!r} has an unknown element type")
        shape = tuple(described.shape[:rank]) if rank else ()
        if (strides := described.strides) and strides[:rank] != _dense_strides(shape):
            _check_contiguous(name, shape, strides[:rank])
        return Tensor(dtype, shape, data + offset, owner)


@lru_cache
def _dense_strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _check_contiguous(name: str, shape: tuple[int, ...], strides: list[int]) -> None:
    """An axis of size 1 may have any stride, and so may every axis of an empty array."""
    dense = _dense_strides(shape)
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1 and strides[axis] != dense[axis] and all(shape):
            message = f"input {name!r} must be contiguous, and is not on axis {axis}"
            raise Error(Category.SHAPE, message)

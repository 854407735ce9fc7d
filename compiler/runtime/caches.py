"""Finds room for the inputs that a program updates in place. See `primitives.Reserve`.

A decoder has dozens of caches, and the GPU stands idle while they are checked in each step. They
stay where they are for many steps, so what depends only on their places is worked out once.
"""

import math
import operator
import weakref
from bisect import bisect, bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from compiler.errors import Category, Error
from compiler.ir.types import Array
from compiler.plan import ALIGNMENT
from compiler.runtime.device import INPUT_ALIGNMENT, Device, Tensor, prefix
from compiler.runtime.memory import Memory

_Shape: TypeAlias = tuple[int, ...]

_own_buffers = weakref.WeakValueDictionary[int, Array]()
"""By `id`. A caller's array may be a view too, but what lies beyond that is not ours to write."""


class _Places(NamedTuple):
    """Where the buffers of some caches lie on the device. It keeps none of them alive."""

    addresses: list[int | None]
    shapes: list[_Shape]

    @classmethod
    def of(cls, caches: Sequence[Tensor]) -> "_Places":
        return cls([x.address for x in caches], [x.buffer_shape or x.shape for x in caches])


class CacheBuffers:
    """Gives each cache a buffer that kernels can write, with room on its axis for a new length."""

    def __init__(self, device: Device, memory: Memory, axes: Sequence[int]) -> None:
        self.capacities: list[int] = []
        """The lengths of the buffers that `reserve` gave last."""
        self._device, self._memory, self._axes = device, memory, axes
        self._places: _Places | None = None
        self._present_shapes: list[_Shape] = []

    def reserve(self, pasts: list[Tensor], lengths: Sequence[int]) -> list[Tensor]:
        """For each cache, a tensor at its buffer's address. Only `presents` may read the rest."""
        if self._are_unmoved(pasts) and all(map(operator.le, lengths, self.capacities)):
            return pasts
        buffers = list(map(self._buffer, pasts, self._axes, lengths))
        require_apart(buffers)
        self._places = _Places.of(buffers)
        self.capacities = list(map(operator.getitem, self._places.shapes, self._axes))
        self._present_shapes = []
        return buffers

    def presents(self, buffers: Sequence[Tensor], lengths: Sequence[int]) -> list[Tensor]:
        """The first positions of each buffer that `reserve` gave."""
        presents = []
        for buffer, axis, length in zip(buffers, self._axes, lengths, strict=True):
            whole = buffer.buffer_shape or buffer.shape
            shape = _resized(whole, axis, length)
            present = Tensor(buffer.dtype, shape, buffer.address, buffer.owner, False, whole)
            if self._device.uses_host_memory:
                assert buffer.array is not None
                present.array = prefix(buffer.array, shape)
            presents.append(present)
        self._present_shapes = [present.shape for present in presents]
        return presents

    def _are_unmoved(self, pasts: Sequence[Tensor]) -> bool:
        """Whether they are the last run's buffers, given whole or handed back."""
        places, shapes = _Places.of(pasts), [past.shape for past in pasts]
        return places == self._places and shapes in (self._present_shapes, places.shapes)

    def _buffer(self, past: Tensor, axis: int, length: int) -> Tensor:
        """A buffer that is too short is replaced by one of twice the length that is needed, so a
        sequence of any length moves only a few times."""
        whole = past.buffer_shape or past.shape
        if past.array is not None:
            buffer = _borrowed(self._device, past, axis)
            if buffer and buffer.shape[axis] >= length:
                return buffer
        elif _differs_only_on(axis, whole, past.shape) and whole[axis] >= length:
            is_aligned = past.address and past.address % INPUT_ALIGNMENT == 0
            return past if is_aligned else self._memory.duplicate(past)
        return _moved(self._device, self._memory, past, axis, 2 * length)


def require_apart(buffers: Sequence[Tensor]) -> None:
    starts, ends = _spans(buffers)
    if any(map(operator.lt, starts[1:], ends)):
        message = "two inputs that are updated in place are the same array, or overlap"
        raise Error(Category.SHAPE, message)


@lru_cache
def _resized(shape: _Shape, axis: int, length: int) -> _Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


class InputGuard:
    """Keeps the updates of a program's caches from changing its ordinary inputs."""

    def __init__(self, memory: Memory, is_ordinary: Sequence[bool]) -> None:
        self._memory = memory
        self._ordinary = [i for i, flag in enumerate(is_ordinary) if flag]
        self._caches = [i for i, flag in enumerate(is_ordinary) if not flag]
        self._places: _Places | None = None

    def copy_exposed(self, inputs: list[Tensor]) -> None:
        """Replaces each ordinary input that shares a cache's memory with a copy."""
        caches = [inputs[i] for i in self._caches]
        if (places := _Places.of(caches)) != self._places:
            self._places, self._spans = places, _spans(caches)
        starts, ends = self._spans
        arrays = [x.array for x in caches if x.array is not None]
        arrays = [_own_buffers.get(id(array.base), array) for array in arrays]
        for i in self._ordinary:
            x = inputs[i]
            if x.array is not None:
                if any(np.may_share_memory(x.array, array) for array in arrays):
                    inputs[i] = Tensor.on_host(x.array.copy())
            elif x.address and bisect_left(starts, x.address + x.bytes) > bisect(ends, x.address):
                # More caches start before its end than end before it.
                inputs[i] = self._memory.duplicate(x)


def _spans(caches: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    """The addresses at which their buffers on the device start, and end. Each list is sorted."""
    spans = [
        (x.address, x.address + size)
        for x in caches
        if x.address and (size := math.prod(x.buffer_shape or x.shape) * x.dtype.itemsize)
    ]
    return sorted(start for start, _ in spans), sorted(end for _, end in spans)


def _borrowed(device: Device, past: Tensor, axis: int) -> Tensor | None:
    """The dense array that `past` is the start of, if the device can write it where it is."""
    if past.array is None or not past.array.flags.writeable:
        return None
    array = _array_behind(past.array, axis)
    buffer = Tensor.on_host(array)
    buffer.address = device.borrow(array)
    return buffer if buffer.address else None


def _array_behind(array: Array, axis: int) -> Array:
    """Our own buffer whose first positions on `axis` are `array`, or else `array` itself."""
    base = _own_buffers.get(id(array.base))
    if base is None or not _differs_only_on(axis, base.shape, array.shape):
        return array
    is_alike = (base.dtype, base.strides) == (array.dtype, array.strides)
    return base if is_alike and base.ctypes.data == array.ctypes.data else array


def _differs_only_on(axis: int, a: _Shape, b: _Shape) -> bool:
    return len(a) == len(b) and a[:axis] == b[:axis] and a[axis + 1 :] == b[axis + 1 :]


def _moved(device: Device, memory: Memory, past: Tensor, axis: int, capacity: int) -> Tensor:
    """A new buffer that starts with `past`. The rest is zero, since attention may read and mask it.

    Its size is a multiple of `ALIGNMENT`, so that a CPU can always borrow it.
    """
    capacity += -capacity % ALIGNMENT
    array = np.zeros((*past.shape[:axis], capacity, *past.shape[axis + 1 :]), past.dtype)
    prefix(array, past.shape)[...] = device.read([past])[0] if past.array is None else past.array
    _own_buffers[id(array)] = array
    buffer = Tensor.on_host(array)
    memory.address_of(buffer)
    return buffer

"""Finds room for the inputs that a program updates in place. See `primitives.Reserve`.

A decoder has dozens of caches, and the GPU stands idle while they are checked in each step.
"""

import itertools
import math
import operator
import weakref
from bisect import bisect, bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from compiler.ir.types import Array, DType
from compiler.plan import ALIGNMENT
from compiler.runtime.device import Device, Tensor, prefix
from compiler.runtime.memory import Memory

_Shape: TypeAlias = tuple[int, ...]

_own_buffers = weakref.WeakValueDictionary[int, Array]()
"""By `id`. A caller's array may be a view too, but what lies beyond that is not ours to write."""


def reserve(device: Device, memory: Memory, past: Tensor, axis: int, length: int) -> Tensor:
    """`past`, lengthened to `length` on `axis`, as a view of a buffer that kernels can write.

    A buffer that is too short is replaced by one of twice the length that is needed, so a
    sequence of any length moves only a few times.
    """
    whole = past.buffer_shape or past.shape
    shape, fits = _lengthened(past.shape, whole, axis, length)
    if fits and past.array is None:
        return Tensor(past.dtype, shape, past.address, past.owner, False, whole)
    buffer = _borrowed(device, past, axis)
    if buffer is None or buffer.shape[axis] < length:
        buffer = _moved(device, memory, past, axis, 2 * length)
    present = Tensor(past.dtype, shape, buffer.address, buffer.owner, False, buffer.shape)
    if device.uses_host_memory:
        assert buffer.array is not None
        present.array = prefix(buffer.array, shape)
    return present


@lru_cache
def _lengthened(shape: _Shape, whole: _Shape, axis: int, length: int) -> tuple[_Shape, bool]:
    """The new shape, and whether a buffer of the shape `whole` has room for it."""
    fits = _differs_only_on(axis, whole, shape) and whole[axis] >= length
    return (*shape[:axis], length, *shape[axis + 1 :]), fits


def any_overlap(buffers: Iterable[Tensor]) -> bool:
    """Whether two results of `reserve` share memory."""
    starts, ends = _spans(buffers)
    return any(map(operator.lt, starts[1:], ends))


def apart_from_caches(
    memory: Memory, inputs: Sequence[Tensor], is_ordinary: Sequence[bool]
) -> list[Tensor]:
    """The inputs, with a copy of each ordinary one that an update of a cache might overwrite."""
    caches = list(itertools.compress(inputs, map(operator.not_, is_ordinary)))
    arrays = [_own_buffers.get(id(x.array.base), x.array) for x in caches if x.array is not None]
    ordinary = list(itertools.compress(range(len(inputs)), is_ordinary))
    starts, ends = _spans(caches if any(inputs[i].address for i in ordinary) else ())
    apart = list(inputs)
    for i in ordinary:
        x = inputs[i]
        if x.array is not None:
            if any(np.may_share_memory(x.array, array) for array in arrays):
                apart[i] = Tensor.on_host(x.array.copy())
        elif x.address and bisect_left(starts, x.address + x.bytes) > bisect(ends, x.address):
            apart[i] = memory.duplicate(x)  # More caches start before its end than end before it.
    return apart


def _spans(tensors: Iterable[Tensor]) -> tuple[list[int], list[int]]:
    """The addresses at which their buffers on the device start, and end. Each list is sorted."""
    return _spans_of(*[(x.address, x.buffer_shape or x.shape, x.dtype) for x in tensors])


@lru_cache(8)
def _spans_of(*buffers: tuple[int | None, _Shape, DType]) -> tuple[list[int], list[int]]:
    """A decoder's buffers stay where they are for many steps."""
    spans = [(at, at + math.prod(shape) * dtype.itemsize) for at, shape, dtype in buffers if at]
    return sorted(a for a, z in spans if a < z), sorted(z for a, z in spans if a < z)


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

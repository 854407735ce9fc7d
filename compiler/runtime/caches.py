"""Finds room for the inputs that a program updates in place. See `primitives.Reserve`."""

import itertools
import math
import weakref
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from compiler.ir.types import Array
from compiler.plan import ALIGNMENT
from compiler.runtime.device import Device, Tensor, prefix
from compiler.runtime.memory import Memory

_own_buffers = weakref.WeakValueDictionary[int, Array]()
"""By `id`. A caller's array may be a view too, but what lies beyond that is not ours to write."""


def reserve(device: Device, memory: Memory, past: Tensor, axis: int, length: int) -> Tensor:
    """`past`, lengthened to `length` on `axis`, as a view of a buffer that kernels can write.

    A buffer that is too short is replaced by one of twice the length that is needed, so a
    sequence of any length moves only a few times.
    """
    shape = past.shape
    if length != shape[axis]:
        shape = (*shape[:axis], length, *shape[axis + 1 :])
    # A decoder has dozens of caches, so the usual case of a GPU takes the shortest way.
    whole = past.buffer_shape or past.shape
    if past.array is None and whole[axis] >= length and _differs_only_on(axis, whole, shape):
        return Tensor(past.dtype, shape, past.address, past.owner, False, whole)
    buffer = _borrowed(device, past, axis)
    if buffer is None or buffer.shape[axis] < length:
        buffer = _moved(device, memory, past, axis, 2 * length)
    present = Tensor(past.dtype, shape, buffer.address, buffer.owner, False, buffer.shape)
    if device.uses_host_memory:
        assert buffer.array is not None
        present.array = prefix(buffer.array, shape)
    return present


def any_overlap(buffers: Iterable[Tensor]) -> bool:
    """Whether two results of `reserve` share memory."""
    spans = sorted((start, end) for start, end in map(_span, buffers) if start < end)
    return any(first[1] > second[0] for first, second in itertools.pairwise(spans))


def apart_from_caches(
    memory: Memory, inputs: Sequence[Tensor], is_ordinary: Sequence[bool]
) -> list[Tensor]:
    """The inputs, with a copy of each ordinary one that an update of a cache might overwrite."""
    caches = [x for x, flag in zip(inputs, is_ordinary, strict=True) if not flag]
    arrays = [_own_buffers.get(id(x.array.base), x.array) for x in caches if x.array is not None]
    has_spans = any(x.array is None for x in itertools.compress(inputs, is_ordinary))
    spans = [_span(x) for x in caches if x.array is None] if has_spans else []

    def apart(x: Tensor) -> Tensor:
        if x.array is not None:
            is_shared = any(np.may_share_memory(x.array, array) for array in arrays)
            return Tensor.on_host(x.array.copy()) if is_shared else x
        start, end = _span(x)
        return memory.duplicate(x) if any(a < end and start < z for a, z in spans) else x

    return [apart(x) if flag else x for x, flag in zip(inputs, is_ordinary, strict=True)]


def _span(tensor: Tensor) -> tuple[int, int]:
    """The addresses at which its buffer on the device starts and ends."""
    start = tensor.address or 0
    return start, start + math.prod(tensor.buffer_shape or tensor.shape) * tensor.dtype.itemsize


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


@lru_cache
def _differs_only_on(axis: int, a: tuple[int, ...], b: tuple[int, ...]) -> bool:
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

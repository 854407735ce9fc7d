"""What the executor needs of a processor: memory, and a way to run launches."""

import math
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from compiler.ir.types import Array, DType
from compiler.plan import ALIGNMENT, Kernel, Launch, LaunchSequence
from compiler.toolchains.toolchain import CodeObject

INPUT_ALIGNMENT = 16
"""In bytes. Kernels assume it of every buffer that they are given."""

Words: TypeAlias = "array[int]"
"""For each launch of a launch sequence: its number of blocks, then its arguments."""


def word_offsets(launches: Sequence[Launch]) -> list[int]:
    """Where each launch's words start, and last, how many there are in all."""
    offsets = [0]
    for launch in launches:
        offsets.append(offsets[-1] + 1 + len(launch.buffers) + len(launch.sizes))
    return offsets


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


@dataclass(eq=False)
class Allocation:
    """Memory that is freed when the last reference to this goes."""

    address: int
    size: int
    owner: object = None


class Tensor:
    """A value during a run: in the device's memory, in a NumPy array, or in both."""

    __slots__ = ("address", "array", "buffer_shape", "dtype", "is_fresh", "owner", "shape")

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        address: int | None = None,
        owner: object = None,
        is_fresh: bool = False,
        buffer_shape: tuple[int, ...] | None = None,
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.address = address
        self.owner = owner
        """Keeps `address` valid."""
        self.is_fresh = is_fresh
        """Whether this run made it and has not given it away, so that the caller may have it."""
        self.array: Array | None = None
        self.buffer_shape = buffer_shape
        """For a cache that is updated in place: the shape of the dense memory at `address`, of
        which the tensor is the start on each axis."""

    @classmethod
    def on_host(cls, array: Array) -> "Tensor":
        tensor = cls(array.dtype, array.shape)
        tensor.array = array
        return tensor

    def alias(self) -> "Tensor":
        """The same memory on the device, without what a run has learnt about it."""
        return Tensor(self.dtype, self.shape, self.address, self.owner, False, self.buffer_shape)

    @property
    def bytes(self) -> int:
        size = self.dtype.itemsize
        for length in self.shape:
            size *= length
        return size


class _Memory:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }


def view(tensor: Tensor) -> Array:
    """An array at the tensor's address, which keeps the memory alive."""
    assert tensor.address is not None
    shape = tensor.buffer_shape or tensor.shape
    size = math.prod(shape) * tensor.dtype.itemsize
    dense = np.asarray(_Memory(tensor.address, size, tensor.owner)).view(tensor.dtype)
    return prefix(dense.reshape(shape), tensor.shape)


def prefix(array: Array, shape: tuple[int, ...]) -> Array:
    """A view of the start of each axis."""
    return array if array.shape == shape else array[tuple(map(slice, shape))]


class Launcher(NamedTuple):
    """The launches of a routine, with their words."""

    start: Callable[[], object]
    prepare: Callable[[], object] | None = None
    """Does beforehand what it can of the next `start`, which need not come. Only a device that
    works beside the host has it."""


class Routine(ABC):
    """The launches of one launch sequence."""

    @abstractmethod
    def bind(self, words: Words) -> Launcher:
        """The words may be several sets, one after another. The launches then run once for each."""

    @abstractmethod
    def time(self, words: Words) -> list[float]:
        """Runs the launches, and returns the milliseconds of each."""


class Device(ABC):
    """Holds one program's code and memory. Its methods are called inside `with device.current`."""

    current: AbstractContextManager[object]
    status: Array
    """`plan.STATUS`, which the host can see after `synchronize`."""
    max_blocks: int
    uses_host_memory: bool

    @abstractmethod
    def load(self, code: Sequence[CodeObject], kernels: Sequence[Kernel]) -> None: ...

    @abstractmethod
    def routine(self, launches: Sequence[Launch]) -> Routine: ...

    @abstractmethod
    def allocate(self, size: int) -> Allocation:
        """`size` is a positive multiple of `ALIGNMENT`."""

    @abstractmethod
    def write(self, address: int, source: Array, dtype: DType) -> None:
        """Stores `source`, densely, as `dtype`. Several threads may call this at once."""

    @abstractmethod
    def read(self, tensors: Sequence[Tensor]) -> list[Array]:
        """Waits once for all of them. The arrays may be views of the device's memory."""

    @abstractmethod
    def copy(self, destination: int, source: int, size: int) -> None: ...

    def prepare(self, sequence: LaunchSequence) -> LaunchSequence:
        """The sequence as this device wants it launched."""
        return sequence

    def borrow(self, array: Array) -> int | None:
        """The array's own address, if kernels can read it where it is."""
        return None

    @abstractmethod
    def synchronize(self) -> None: ...

"""A program's working memory: an arena for launch sequences, and a pool for what outlives them."""

import heapq
import itertools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.errors import Category, Error
from compiler.ir.types import DType
from compiler.plan import ALIGNMENT
from compiler.runtime.device import Allocation, Device, Tensor, aligned

IDLE_LIMIT_BYTES = 64 << 20
"""The most that the pool keeps of what recent runs have had no use for."""

# A caller that holds one result while asking for the next makes two blocks take turns.
_RECENT_RUNS = 2
_MOST_BYTES = 2**48


@dataclass(slots=True)
class PooledBlock:
    serial: int
    allocation: Allocation
    last_run: int = 0


class _Lease:
    """Hands its block back when the last tensor or array that uses it goes, on any thread."""

    __slots__ = ("_block", "_returned")

    def __init__(self, block: PooledBlock, returned: deque[PooledBlock]) -> None:
        self._block = block
        self._returned = returned

    def __del__(self) -> None:
        self._returned.append(self._block)


def size_class(size: int) -> int:
    """Four to an octave, so that varying shapes meet few sizes and waste at most a fifth."""
    step = max(ALIGNMENT, 1 << max(size.bit_length() - 3, 0))
    return size + -size % step or ALIGNMENT


class Memory:
    """The device works in order, so a block can be reused while its last readers are queued."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._arena = Allocation(0, 0)
        # Heaps: taking the oldest block makes equal runs repeat their addresses, as graphs need.
        self._idle: dict[int, list[tuple[int, PooledBlock]]] = {}
        self._idle_bytes = 0
        self._returned: deque[PooledBlock] = deque()
        self._serials = itertools.count()
        self._run = 0

    def start_run(self) -> None:
        self._run += 1
        self._collect()
        if self._idle_bytes > IDLE_LIMIT_BYTES:
            self._trim(self._run - _RECENT_RUNS, IDLE_LIMIT_BYTES)

    def arena(self, size: int) -> int:
        """The address of at least `size` bytes, whose contents last for one launch sequence."""
        if size > self._arena.size:
            is_first = not self._arena.size
            self._arena = Allocation(0, 0)  # Freed first, so that the two never add up.
            self._arena = self._allocate(aligned(size) if is_first else size_class(size))
        return self._arena.address

    def tensor(self, dtype: DType, shape: tuple[int, ...], size: int) -> Tensor:
        (block,) = self.take([size_class(size)])
        return self.lend(block, dtype, shape)

    def take(self, sizes: Sequence[int]) -> list[PooledBlock]:
        """A block of each of these size classes. One that is never lent is freed."""
        if self._returned:
            self._collect()
        blocks = []
        for size in sizes:
            if idle := self._idle.get(size):
                blocks.append(heapq.heappop(idle)[1])
                self._idle_bytes -= size
            else:
                blocks.append(PooledBlock(next(self._serials), self._allocate(size)))
        return blocks

    def lend(self, block: PooledBlock, dtype: DType, shape: tuple[int, ...]) -> Tensor:
        block.last_run = self._run
        return Tensor(dtype, shape, block.allocation.address, _Lease(block, self._returned), True)

    def address_of(self, tensor: Tensor) -> int:
        """Puts the tensor on the device, if it is only on the host."""
        if tensor.address is None:
            assert tensor.array is not None
            tensor.address = self._device.borrow(tensor.array)
            if tensor.address is None:
                place = self.tensor(tensor.dtype, tensor.shape, tensor.array.nbytes)
                self._device.write(self.address_of(place), tensor.array, tensor.dtype)
                tensor.address, tensor.owner = self.address_of(place), place.owner
        return tensor.address

    def duplicate(self, tensor: Tensor) -> Tensor:
        copy = self.tensor(tensor.dtype, tensor.shape, tensor.bytes)
        self._device.copy(self.address_of(copy), self.address_of(tensor), tensor.bytes)
        return copy

    def _allocate(self, size: int) -> Allocation:
        if size > _MOST_BYTES:
            raise Error(Category.OOM, f"cannot allocate {size} bytes")
        try:
            return self._device.allocate(size)
        except Error as error:
            if error.category is not Category.OOM:
                raise
        self._collect()
        self._trim(self._run + 1, 0)
        return self._device.allocate(size)

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            size = block.allocation.size
            heapq.heappush(self._idle.setdefault(size, []), (block.serial, block))
            self._idle_bytes += size

    def _trim(self, before_run: int, limit: int) -> None:
        """Frees blocks last used before that run, the oldest first, down to `limit` bytes."""
        blocks = [block for idle in self._idle.values() for _, block in idle]
        self._idle, self._idle_bytes = {}, 0
        for block in sorted(blocks, key=lambda block: -block.last_run):
            if block.last_run < before_run:
                limit -= block.allocation.size
            if block.last_run >= before_run or limit >= 0:
                self._returned.append(block)
        self._collect()

"""Times the candidate configurations of one kernel on a GPU, apart from any program."""

import math
from array import array
from collections.abc import Sequence

import numpy as np

from compiler.codegen.rendered import BufferRef, PackedWeight, RenderedLaunch, TensorRef
from compiler.ir.dims import Dim
from compiler.ir.types import Array, DType
from compiler.plan import Buffer, Launch
from compiler.runtime.device import Allocation, Tensor, aligned
from compiler.runtime.driver import Call
from compiler.runtime.gpu import Gpu

_REPLAYS = 8
_SAMPLES = 3
_CACHE_BYTES = 128 << 20
"""More than the L2 cache of any card in the hardware table."""
_PATTERN_ELEMENTS = 99_991
"""Random values repeat with this period. It is prime, so that no two rows of a matrix are alike."""


class KernelTimer:
    """Holds random tensors for one kernel spec, whose sizes must all be known.

    As in a model, a kernel finds its activations in the cache if they fit, and never its weights.
    Each replay therefore has a copy of the weights to itself. Use it inside `with gpu.current`.
    """

    def __init__(self, gpu: Gpu, scale: float = 0.25) -> None:
        """Floats are normally distributed with the deviation `scale`. Integers are zero, which is
        a valid index."""
        self._gpu, self._scale = gpu, scale
        self._memory: dict[object, Allocation] = {}
        self._evictor = gpu.allocate(_CACHE_BYTES)

    def microseconds(self, launches: Sequence[RenderedLaunch]) -> float:
        """The least time of `launches`, whose kernels the GPU must have loaded."""
        driver, bound = self._gpu.driver, [_unbound(each) for each in launches]
        routines = [self._gpu.routine(bound) for _ in range(_REPLAYS)]
        calls: list[tuple[Call, int]] = []
        for replay, routine in enumerate(routines):
            words = [word for each in launches for word in self._words(each, replay)]
            calls += routine.launches(array("q", words))
        graph, half = driver.record(calls), _CACHE_BYTES // 2
        events = []
        try:
            for _ in range(_SAMPLES):
                self._gpu.copy(self._evictor.address, self._evictor.address + half, half)
                events.append(driver.mark())
                driver.replay(graph)
                events.append(driver.mark())
            driver.synchronize()
            return min(map(driver.elapsed_ms, events[::2], events[1::2])) * 1e3 / _REPLAYS
        finally:
            self._gpu.release(driver.destroy_graph, graph)
            for event in events:
                driver.destroy_event(event)

    def take_ends(self, buffer: BufferRef, count: int) -> Array:
        """The first and the last `count` elements of an output, which are then overwritten.

        So a candidate that stores nothing cannot pass off the results of the one before it.
        """
        size, address = _elements(buffer), self._address(buffer, 0)
        count = min(count, size)
        ends = address, address + (size - count) * buffer.dtype.itemsize
        values = np.concatenate(self._gpu.read([Tensor(buffer.dtype, (count,), x) for x in ends]))
        for end in ends:
            self._gpu.write(end, np.full(count, 100), buffer.dtype)
        return values

    def _words(self, launch: RenderedLaunch, replay: int) -> list[int]:
        addresses = [self._address(buffer, replay) for buffer in launch.buffers]
        return [_known(launch.blocks), *addresses, *_sizes(launch)]

    def _address(self, buffer: BufferRef, replay: int) -> int:
        size = aligned(max(_elements(buffer) * buffer.dtype.itemsize, 1))
        if isinstance(buffer, TensorRef):
            key: object = buffer.node
            is_weight = buffer.is_weight
        else:
            key, is_weight = buffer, isinstance(buffer, PackedWeight)
        copies = _REPLAYS if is_weight and size < _CACHE_BYTES else 1
        if key not in self._memory:
            self._memory[key] = self._random(buffer.dtype, size, copies)
        return self._memory[key].address + replay % copies * size

    def _random(self, dtype: DType, size: int, copies: int) -> Allocation:
        memory = self._gpu.allocate(size * copies)
        count = min(size // dtype.itemsize, _PATTERN_ELEMENTS)
        values = np.random.default_rng(len(self._memory)).normal(0, self._scale, count)
        self._gpu.write(memory.address, values * (dtype.kind not in "biu"), dtype)
        filled = count * dtype.itemsize
        for end in (size, size * copies):
            while filled < end:
                more = min(filled, end - filled)
                self._gpu.copy(memory.address + filled, memory.address, more)
                filled += more
        return memory


def _known(size: Dim) -> int:
    assert isinstance(size, int), "only a kernel without open sizes can be timed"
    return size


def _elements(buffer: BufferRef) -> int:
    return math.prod(map(_known, buffer.shape))


def _sizes(launch: RenderedLaunch) -> tuple[int, ...]:
    """A check of an index has no entry in a plan's faults here, and never fails."""
    return tuple(size if isinstance(size, int) else 0 for size in launch.sizes)


def _unbound(launch: RenderedLaunch) -> Launch:
    buffers = tuple(Buffer(each.dtype, each.shape) for each in launch.buffers)
    return Launch(
        launch.kernel, buffers, (), _sizes(launch), launch.blocks, (), None, launch.tensor_maps
    )

"""The device of every GPU target, on top of its driver."""

import ctypes
import dataclasses
import itertools
import math
import time
import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from compiler.errors import Error
from compiler.ir.types import I32, Array, DType
from compiler.locks import ProcessLock
from compiler.plan import ALIGNMENT, Kernel, Launch
from compiler.runtime.device import (
    Allocation,
    Device,
    Routine,
    Tensor,
    Words,
    aligned,
    view,
    word_offsets,
)
from compiler.runtime.driver import Call, Driver, Handle
from compiler.runtime.tensor_maps import TensorMapParameter
from compiler.toolchains.toolchain import CodeObject

_STAGING_BYTES = 64 << 10
# What the host may take to queue a launch and an event, and the most replays that hide it.
_QUEUEING_SECONDS = 20e-6
_MOST_REPLAYS_AHEAD = 32


class Gpu(Device):
    max_blocks = 2**31 - 1
    uses_host_memory = False

    def __init__(self, driver: Driver) -> None:
        self.current = self.driver = driver
        self.held_bytes = 0
        self.peak_bytes = 0
        self.is_shared = False
        """Whether another library has had any of its memory, and so may have work queued on it."""
        self._functions: dict[str, Handle] = {}
        self._modules: list[Handle] = []
        self._copying = ProcessLock()
        with driver:
            self._staging = driver.allocate_pinned(_STAGING_BYTES + ALIGNMENT)
        weakref.finalize(self, _close, driver, self._modules, self._staging).atexit = False
        self.status = view(Tensor(I32, (1,), self._staging + _STAGING_BYTES))

    def load(self, code: Sequence[CodeObject], kernels: Sequence[Kernel]) -> None:
        most_shared = {kernel.name: kernel.launched_shared_bytes(1) for kernel in kernels}
        for each in code:
            module = self.driver.load(each.image)
            self._modules.append(module)
            for name in each.kernels:
                self._functions[name] = self.driver.function(module, name, most_shared[name])

    def routine(self, launches: Sequence[Launch]) -> "GpuRoutine":
        return GpuRoutine(self, launches, [self._functions[each.kernel.name] for each in launches])

    def allocate(self, size: int) -> Allocation:
        allocation = Allocation(self.driver.allocate(size), size)
        self.held_bytes += size
        self.peak_bytes = max(self.peak_bytes, self.held_bytes)
        weakref.finalize(allocation, self._free, allocation.address, size).atexit = False
        return allocation

    def _free(self, address: int, size: int) -> None:
        self.held_bytes -= size
        self.release(self.driver.free, address)

    def release(self, method: Callable[[Handle], None], handle: Handle) -> None:
        """For finalizers, which have nobody to report to: after a fault every call fails."""
        with suppress(Error), self.driver:
            with suppress(Error):
                self.driver.synchronize()
            method(handle)

    def write(self, address: int, source: Array, dtype: DType) -> None:
        if source.size:
            dense = source.astype(dtype, order="C", copy=False)
            with self._copying.current:
                self.driver.upload(address, dense.ctypes.data, dense.nbytes)

    def read(self, tensors: Sequence[Tensor]) -> list[Array]:
        """Small tensors go through pinned memory, since each copy to other memory blocks."""
        arrays = [np.empty(tensor.shape, tensor.dtype) for tensor in tensors]
        staged: list[tuple[int, int, int]] = []
        with self._copying.current:
            free, end = self._staging, self._staging + _STAGING_BYTES
            for tensor, result in zip(tensors, arrays, strict=True):
                assert tensor.address is not None
                host, size = result.ctypes.data, result.nbytes
                if 0 < size <= end - free:
                    staged.append((host, free, size))
                    host, free = free, free + aligned(size)
                if size:
                    self.driver.download(host, tensor.address, size)
            self.driver.synchronize()
            for destination, source, size in staged:
                ctypes.memmove(destination, source, size)
        return arrays

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self.driver.copy(destination, source, size)

    def synchronize(self) -> None:
        self.driver.synchronize()


def _close(driver: Driver, modules: Sequence[Handle], pinned: int) -> None:
    with suppress(Error):
        with driver:
            for module in modules:
                driver.unload(module)
            driver.free_pinned(pinned)
        driver.close()


class GpuRoutine(Routine):
    """The driver copies arguments as it launches, so all sets of words pass through one array."""

    def __init__(self, gpu: Gpu, launches: Sequence[Launch], functions: Sequence[Handle]) -> None:
        self.gpu = gpu
        offsets = word_offsets(launches)
        self._words = array("q", [0]) * offsets[-1]
        first = self._words.buffer_info()[0]
        self._pointers: list[array[int]] = []
        self._tensor_maps: list[TensorMapParameter] = []
        self._calls: list[tuple[Call, Kernel, int]] = []
        for launch, function, (start, end) in zip(
            launches, functions, itertools.pairwise(offsets), strict=True
        ):
            maps = [TensorMapParameter(gpu.driver, launch, m, start) for m in launch.tensor_maps]
            pointers = array("q", [each.address for each in maps])
            pointers.extend(range(first + 8 * (start + 1), first + 8 * end, 8))
            self._tensor_maps += maps
            self._pointers.append(pointers)
            threads, shared_bytes = launch.kernel.threads, launch.kernel.shared_bytes
            call = Call(function, threads, shared_bytes, *pointers.buffer_info(), len(maps))
            self._calls.append((call, launch.kernel, start))

    def launches(self, words: Words) -> list[tuple[Call, int]]:
        """Those that have any blocks. They are valid until the next call of this."""
        memoryview(self._words)[:] = memoryview(words)
        for tensor_map in self._tensor_maps:
            tensor_map.update(words)
        return [
            (_spread(call, kernel, words[at]), words[at])
            for call, kernel, at in self._calls
            if words[at] > 0
        ]

    def each_launch(self, words: Words) -> Iterator[tuple[Call, int]]:
        """The same for several sets of words. Each is valid until the next is asked for."""
        count = len(self._words)
        for start in range(0, len(words), count or 1):
            yield from self.launches(words[start : start + count])

    def bind(self, words: Words) -> Callable[[], object]:
        return _Bound(self, words).start

    def time(self, words: Words) -> list[float]:
        driver, launches = self.gpu.driver, self.launches(words)
        if not launches:
            return [0.0] * len(self._calls)
        graph = driver.record(launches)
        events: list[Handle] = []
        try:
            self._get_ahead(graph, len(launches))
            events.append(driver.mark())
            for call, blocks in launches:
                driver.launch(call, blocks)
                events.append(driver.mark())
            driver.synchronize()
            times = itertools.starmap(driver.elapsed_ms, itertools.pairwise(events))
            return [next(times) if words[at] > 0 else 0.0 for *_, at in self._calls]
        finally:
            self.gpu.release(driver.destroy_graph, graph)
            for event in events:
                driver.destroy_event(event)

    def _get_ahead(self, graph: Handle, count: int) -> None:
        """Keeps the GPU busy while launches are queued, or events would time the host instead.

        A launch sequence writes nothing that it is given, so running it again changes nothing.
        """
        driver = self.gpu.driver
        for _ in range(2):
            started = time.perf_counter()
            driver.replay(graph)
            driver.synchronize()
        replays = math.ceil(count * _QUEUEING_SECONDS / (time.perf_counter() - started))
        for _ in range(min(replays, _MOST_REPLAYS_AHEAD)):
            driver.replay(graph)


def _spread(call: Call, kernel: Kernel, blocks: int) -> Call:
    if not kernel.spreading:
        return call
    return dataclasses.replace(call, shared_bytes=kernel.launched_shared_bytes(blocks))


class _Bound:
    """Launches one by one at first. A graph costs more than that to make, so it waits for reuse."""

    def __init__(self, routine: GpuRoutine, words: Words) -> None:
        self._routine = routine
        self._driver = routine.gpu.driver
        self._words = words
        self._launched = 0
        self._graph: Handle | None = None

    def start(self) -> None:
        if self._graph is None:
            launches = self._routine.each_launch(self._words)
            if self._launched < 2:
                self._launched = 0
                for call, blocks in launches:
                    self._driver.launch(call, blocks)
                    self._launched += 1
                return
            self._graph = self._driver.record(launches)
            release, destroy = self._routine.gpu.release, self._driver.destroy_graph
            weakref.finalize(self, release, destroy, self._graph).atexit = False
        self._driver.replay(self._graph)

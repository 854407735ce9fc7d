"""The device of every GPU target, on top of its driver."""

import ctypes
import itertools
import math
import time
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from compiler.errors import Error
from compiler.ir.types import I32, I64, Array, DType
from compiler.locks import ProcessLock
from compiler.plan import ALIGNMENT, Kernel, Launch
from compiler.runtime.device import (
    Allocation,
    Device,
    Launcher,
    Routine,
    Tensor,
    Words,
    aligned,
    prefix,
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
_UPDATE_COST = 2
"""In launches. Unlike launches, the updates of a graph do not overlap the GPU's work."""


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
        arrays = [np.empty(each.buffer_shape or each.shape, each.dtype) for each in tensors]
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
        return [prefix(result, each.shape) for each, result in zip(tensors, arrays, strict=True)]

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
        self._tensor_maps: list[list[TensorMapParameter]] = []
        self._calls: list[tuple[Call, Kernel, int]] = []
        for launch, function, (start, end) in zip(
            launches, functions, itertools.pairwise(offsets), strict=True
        ):
            maps = [TensorMapParameter(gpu.driver, launch, m, start) for m in launch.tensor_maps]
            pointers = array("q", [each.address for each in maps])
            pointers.extend(range(first + 8 * (start + 1), first + 8 * end, 8))
            self._tensor_maps.append(maps)
            self._pointers.append(pointers)
            kernel = launch.kernel
            sizes = kernel.threads, kernel.shared_bytes
            call = Call(function, *sizes, *pointers.buffer_info(), len(maps), kernel.stages_weights)
            self._calls.append((call, kernel, start))
        self._starts = np.array(offsets[:-1], I64)
        self._launch_of_word = np.repeat(np.arange(len(launches)), np.diff(offsets))
        self._previous: Words | None = None
        self._updated: _UpdatedGraph | None = None

    def _prepared(self, number: int, words: Words) -> tuple[Call, int]:
        """One launch and its blocks, once `words` have been copied to where it reads them."""
        call, kernel, at = self._calls[number]
        for tensor_map in self._tensor_maps[number]:
            tensor_map.update(words)
        return _spread(call, kernel, words[at]) if kernel.spreading else call, words[at]

    def _running(self, words: Words) -> Array:
        """For each launch, whether it has any blocks."""
        return np.frombuffer(words, I64).take(self._starts) > 0

    def launches(self, words: Words) -> list[tuple[Call, int]]:
        """Those that have any blocks. They are valid until the next call of this."""
        memoryview(self._words)[:] = memoryview(words)
        return [self._prepared(number, words) for number in _numbers(self._running(words))]

    def start_unseen(self, words: Words) -> int:
        """Starts the launches with words that they have not had lately. Returns their number.

        New input tensors, or a cache that has grown by a token, change the words of only some of
        the launches. Then those are updated in one graph, which costs less than launching all.
        """
        driver, graph = self.gpu.driver, self.graph_holding(words)
        self._previous = words
        if graph:
            driver.replay(graph.handle)
            return len(graph.places)
        count = 0
        for call, blocks in self.each_launch(words):
            driver.launch(call, blocks)
            count += 1
        return count

    def graph_holding(self, words: Words) -> "_UpdatedGraph | None":
        """The one graph, given these words. None if launching the kernels is likely to cost less.

        That is judged by the graph's own words and by the previous ones, since a graph that has
        fallen behind is worth one costly update if the later ones will be cheap.
        """
        if self._updated and self._updated.words is words:
            return self._updated
        previous, is_one_set = self._previous, len(words) == len(self._words)
        if not (self.gpu.driver.can_update_graphs and is_one_set and previous):
            return None
        # An update that fails leaves no graph behind that holds a mixture of words.
        graph, self._updated = self._updated, None
        running = self._running(words)
        is_usable = graph is not None and graph.running.tobytes() == running.tobytes()
        changed = self._changes(graph.words if graph and is_usable else None, words, running)
        count = np.count_nonzero(running)
        most = count // _UPDATE_COST
        if not count or (
            len(changed) > most and len(self._changes(previous, words, running)) > most
        ):
            self._updated = graph
            return None
        if graph and is_usable:
            memoryview(self._words)[:] = memoryview(words)
            for number in changed:
                call, blocks = self._prepared(number, words)
                self.gpu.driver.update(graph.handle, graph.places[number], call, blocks)
            graph.words = words
        else:
            graph = _UpdatedGraph(self.gpu, self.launches(words), running, words)
        self._updated = graph
        return graph

    def _changes(self, old: "Words | None", new: Words, running: Array) -> list[int]:
        """The numbers of the `running` launches whose words differ."""
        if old is None or len(old) != len(new):
            return _numbers(running)
        differing = (np.frombuffer(old, I64) != np.frombuffer(new, I64)).nonzero()[0]
        is_changed = np.zeros_like(running)
        is_changed[self._launch_of_word[differing]] = True
        return _numbers(is_changed & running)

    def each_launch(self, words: Words) -> Iterator[tuple[Call, int]]:
        """The same for several sets of words. Each is valid until the next is asked for."""
        count = len(self._words)
        for start in range(0, len(words), count or 1):
            yield from self.launches(words[start : start + count])

    def bind(self, words: Words) -> Launcher:
        bound = _Bound(self, words)
        return Launcher(bound.start, bound.prepare)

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

        Running a launch sequence again changes nothing: it writes the same positions of a cache.
        """
        driver = self.gpu.driver
        for _ in range(2):
            started = time.perf_counter()
            driver.replay(graph)
            driver.synchronize()
        replays = math.ceil(count * _QUEUEING_SECONDS / (time.perf_counter() - started))
        for _ in range(min(replays, _MOST_REPLAYS_AHEAD)):
            driver.replay(graph)


def _numbers(flags: Array) -> list[int]:
    numbers: list[int] = flags.nonzero()[0].tolist()
    return numbers


def _spread(call: Call, kernel: Kernel, blocks: int) -> Call:
    shared = kernel.launched_shared_bytes(blocks)
    parameters = call.parameters, call.count, call.tensor_maps
    return Call(call.function, call.threads, shared, *parameters, call.stages_weights)


class _Graph:
    def __init__(self, gpu: Gpu, launches: Iterable[tuple[Call, int]]) -> None:
        self.handle = gpu.driver.record(launches)
        weakref.finalize(self, gpu.release, gpu.driver.destroy_graph, self.handle).atexit = False


class _UpdatedGraph(_Graph):
    """A graph whose launches are given new arguments between replays."""

    def __init__(
        self, gpu: Gpu, launches: Iterable[tuple[Call, int]], running: Array, words: Words
    ) -> None:
        super().__init__(gpu, launches)
        self.running = running
        """For each of the routine's launches, whether it has any blocks."""
        self.places = {number: place for place, number in enumerate(_numbers(running))}
        self.words = words
        """Those that it holds now."""


class _Bound:
    """Gets a graph of its own when it is used again, since a graph costs more than its launches."""

    def __init__(self, routine: GpuRoutine, words: Words) -> None:
        self._routine = routine
        self._driver = routine.gpu.driver
        self._words = words
        self._launched = 0
        self._graph: _Graph | None = None

    def prepare(self) -> None:
        if not self._launched:
            self._routine.graph_holding(self._words)

    def start(self) -> None:
        if self._graph is None:
            if not self._launched:
                self._launched = self._routine.start_unseen(self._words)
                return
            self._graph = _Graph(self._routine.gpu, self._routine.each_launch(self._words))
        self._driver.replay(self._graph.handle)

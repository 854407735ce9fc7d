"""The `cpu` target's device. A launch sequence is one call into `kernels/cpu/pool.c`."""

import ctypes
import mmap
import weakref
from array import array
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial

import numpy as np

from compiler.ir.types import I32, Array, DType
from compiler.locks import ProcessLock
from compiler.plan import ALIGNMENT, Kernel, Launch
from compiler.runtime.device import (
    INPUT_ALIGNMENT,
    Allocation,
    Device,
    Launcher,
    Routine,
    Tensor,
    Words,
    aligned,
    view,
    word_offsets,
)
from compiler.runtime.library import function_address, load_library, unload_library
from compiler.toolchains.build import build, fingerprint
from compiler.toolchains.toolchain import CodeObject, Toolchain

THREAD_POOL = Kernel("farm_run", "runtime", '#include "cpu/pool.c"\n')
GEMM_DRIVER = Kernel("farm_product", "runtime", '#include "cpu/gemm.c"\n')
_GEMM_POINTER = "run_product"
"""The variable through which a library of kernels calls `GEMM_DRIVER`."""

_built: dict[str, tuple[CodeObject, ...]] = {}
_building = ProcessLock()


def runtime_parts(kernels: Sequence[Kernel]) -> list[Kernel]:
    """The code that `kernels` need and that is the same for every model."""
    multiplies = any(f"{_GEMM_POINTER}(" in kernel.source for kernel in kernels)
    return [THREAD_POOL] * bool(kernels) + [GEMM_DRIVER] * multiplies


def build_runtime(toolchain: Toolchain, part: Kernel, use_cache: bool) -> tuple[CodeObject, ...]:
    """A process builds each part at most once."""
    key = fingerprint(toolchain, [part])
    with _building.current:
        if key not in _built:
            _built[key] = build(toolchain, [part], 1, use_cache)
        return _built[key]


@cache
def _thread_pool(image: bytes) -> Callable[..., None]:
    """Programs share it, and it is never unloaded: its threads outlive them."""
    run = load_library(image)[THREAD_POOL.name]
    pointer, integer = ctypes.c_void_p, ctypes.c_int64
    run.argtypes = [pointer, integer, pointer, integer, pointer, integer, pointer]
    run.restype = None
    return run


class Cpu(Device):
    max_blocks = 2**48
    uses_host_memory = True

    def __init__(self, threads: int) -> None:
        self.current = nullcontext()
        self.status = np.zeros(ALIGNMENT, I32)[:1]
        self._threads = threads
        self._functions: dict[str, int] = {}

    def load(self, code: Sequence[CodeObject], kernels: Sequence[Kernel]) -> None:
        libraries = []
        for each in code:
            if THREAD_POOL.name in each.kernels:
                self._run = _thread_pool(each.image)
                continue
            library = load_library(each.image)
            weakref.finalize(self, unload_library, library).atexit = False
            self._functions |= {name: function_address(library, name) for name in each.kernels}
            libraries.append(library)
        for library in libraries:
            if hasattr(library, _GEMM_POINTER):
                pointer = ctypes.c_void_p.in_dll(library, _GEMM_POINTER)
                pointer.value = self._functions[GEMM_DRIVER.name]
        self._workspace_bytes = aligned(max([1, *(kernel.shared_bytes for kernel in kernels)]))
        self._workspace = self.allocate(self._threads * self._workspace_bytes)

    def routine(self, launches: Sequence[Launch]) -> Routine:
        table = array("q")
        for launch, offset in zip(launches, word_offsets(launches), strict=False):
            table.extend((self._functions[launch.kernel.name], offset))
        return _CpuRoutine(self, table, word_offsets(launches)[-1])

    def run(self, table: Words, words: Words, elapsed_ns: int | None = None) -> None:
        if not table:
            return
        self._run(
            table.buffer_info()[0],
            len(table) // 2,
            words.buffer_info()[0],
            self._threads,
            self._workspace.address,
            self._workspace_bytes,
            elapsed_ns,
        )

    def allocate(self, size: int) -> Allocation:
        memory = np.empty(size + ALIGNMENT, np.uint8)
        return Allocation(aligned(memory.ctypes.data), size, memory)

    def write(self, address: int, source: Array, dtype: DType) -> None:
        np.copyto(view(Tensor(dtype, source.shape, address)), source, casting="unsafe")

    def read(self, tensors: Sequence[Tensor]) -> list[Array]:
        return [view(tensor) for tensor in tensors]

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(destination, source, size)

    def borrow(self, array: Array) -> int | None:
        if not array.flags.c_contiguous or not array.size:
            return None
        address: int = array.ctypes.data
        # Kernels may read a little past the end, which must not reach another page.
        last, last_read = address + array.nbytes - 1, address + aligned(array.nbytes) - 1
        is_safe = last // mmap.PAGESIZE == last_read // mmap.PAGESIZE
        return address if is_safe and address % INPUT_ALIGNMENT == 0 else None

    def synchronize(self) -> None:
        """A launch sequence has finished when its call returns."""


class _CpuRoutine(Routine):
    def __init__(self, cpu: Cpu, table: Words, word_count: int) -> None:
        self._cpu = cpu
        self._table = table
        self._word_count = word_count

    def bind(self, words: Words) -> Launcher:
        table = self._table
        if len(words) > self._word_count:
            repeated = np.tile(np.reshape(table, (-1, 2)), (len(words) // self._word_count, 1, 1))
            repeated[:, :, 1] += np.arange(0, len(words), self._word_count)[:, None]
            table = array("q", repeated.tobytes())
        return Launcher(partial(self._cpu.run, table, words))

    def time(self, words: Words) -> list[float]:
        elapsed_ns = array("q", [0]) * (len(self._table) // 2)
        self._cpu.run(self._table, words, elapsed_ns.buffer_info()[0])
        return [each / 1e6 for each in elapsed_ns]

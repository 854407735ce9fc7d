"""The driver of a simulated GPU. Work is done as it is queued, so a fault is raised at once."""

import ctypes
import os
import struct
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache

from compiler.errors import Category, Error
from compiler.hardware.architectures import Architecture
from compiler.plan import STATUS, Im2col, Launch, LaunchSequence, TensorMap
from compiler.runtime.driver import TENSOR_MAP_BYTES, Call, Driver, Handle
from compiler.runtime.gpu import Gpu
from compiler.runtime.library import function_address, load_library, unload_library
from compiler.toolchains.simulator import runtime_image

_DLPACK_EXTENSION_DEVICE = 12
_CORNER_LIMITS = {3: 1 << 15, 4: 1 << 7, 5: 1 << 4}
"""For an im2col tensor map of each rank."""

# The library's state is global: all simulated cards share one memory and take turns.
_LOCK = threading.RLock()
# A fork waits for the call in progress, so that the child's copy of that state is consistent.
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


@cache
def _runtime() -> ctypes.CDLL:
    library = load_library(runtime_image(), ctypes.RTLD_GLOBAL)
    address, size, number = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int
    library.farm_sim_allocate.argtypes = [size]
    library.farm_sim_allocate.restype = address
    library.farm_sim_free.argtypes = [address]
    library.farm_sim_is_allocated.argtypes = [address, size]
    library.farm_sim_free.restype = library.farm_sim_is_allocated.restype = ctypes.c_bool
    library.farm_sim_launch.argtypes = [address, number, number, number, address, number, number]
    library.farm_sim_launch.restype = ctypes.c_char_p
    return library


@contextmanager
def sampling_blocks() -> Iterator[None]:
    """Inside it, a launch runs only six of its blocks. That tests the indices of huge tensors."""
    with _LOCK:
        _runtime().farm_sim_sample_blocks(True)
        try:
            yield
        finally:
            _runtime().farm_sim_sample_blocks(False)


class LdsCycles(ctypes.Structure):
    """The cycles that an AMD card's LDS instructions need at best, and those lost beyond that."""

    _fields_ = (("needed", ctypes.c_uint64), ("lost_to_conflicts", ctypes.c_uint64))


@contextmanager
def counting_bank_conflicts() -> Iterator[LdsCycles]:
    """Counts the launches inside it, by the rules in `kernels/sim/runtime/banks.h`."""
    cycles = LdsCycles()
    with _LOCK:
        _runtime().farm_sim_count_lds_cycles(ctypes.byref(cycles))
        try:
            yield cycles
        finally:
            _runtime().farm_sim_count_lds_cycles(None)


@dataclass(frozen=True)
class _Function:
    name: str
    entry: int


@dataclass(frozen=True)
class _Launch:
    call: Call
    blocks: int
    arguments: bytes

    @classmethod
    def capture(cls, call: Call, blocks: int) -> "_Launch":
        pointers = (ctypes.c_size_t * call.count).from_address(call.parameters)
        sizes = [TENSOR_MAP_BYTES if i < call.tensor_maps else 8 for i in range(call.count)]
        return cls(call, blocks, b"".join(map(ctypes.string_at, pointers, sizes)))


class SimDriver(Driver):
    can_update_graphs = True

    dlpack_device = (_DLPACK_EXTENSION_DEVICE, 0)
    stream = None

    def __init__(self, architecture: Architecture, *, with_extents: bool = False) -> None:
        """`with_extents`: each launch ends in the words that `SimulatedGpu.prepare` adds."""
        self._architecture = architecture
        self._with_extents = with_extents
        with _LOCK:
            self._runtime = _runtime()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass

    def close(self) -> None:
        pass

    def allocate(self, size: int) -> int:
        with _LOCK:
            address: int | None = self._runtime.farm_sim_allocate(size)
        if address is None:
            raise Error(Category.OOM, f"cannot allocate {size:,} bytes on the simulated GPU")
        return address

    def free(self, address: int) -> None:
        with _LOCK:
            if not self._runtime.farm_sim_free(address):
                raise Error(Category.DEVICE, f"cannot free {address:#x}, which is no allocation")

    def allocate_pinned(self, size: int) -> int:
        address = self.allocate(size)
        ctypes.memset(address, 0, size)
        return address

    def free_pinned(self, address: int) -> None:
        self.free(address)

    def holds(self, address: int, size: int) -> bool:
        """Whether those bytes lie within one allocation."""
        with _LOCK:
            return bool(self._runtime.farm_sim_is_allocated(address, size))

    def upload(self, address: int, host: int, size: int) -> None:
        ctypes.memmove(self._checked(address, size), host, size)

    def download(self, host: int, address: int, size: int) -> None:
        ctypes.memmove(host, self._checked(address, size), size)

    def copy(self, destination: int, source: int, size: int) -> None:
        ctypes.memmove(self._checked(destination, size), self._checked(source, size), size)

    def _checked(self, address: int, size: int) -> int:
        if not self.holds(address, size):
            raise Error(Category.DEVICE, f"a copy of {size} bytes at {address:#x} is out of bounds")
        return address

    def synchronize(self) -> None:
        pass

    def synchronize_stream(self, stream: int) -> None:
        pass

    def synchronize_device(self) -> None:
        pass

    def load(self, image: bytes) -> Handle:
        return load_library(image)

    def unload(self, module: Handle) -> None:
        unload_library(module)

    def function(self, module: Handle, name: str, shared_bytes: int) -> Handle:
        if shared_bytes > self._architecture.shared_bytes:
            raise Error(
                Category.DEVICE,
                f"kernel {name} needs {shared_bytes} bytes of shared memory, "
                f"and {self._architecture.name} has {self._architecture.shared_bytes}",
            )
        return _Function(name, function_address(module, f"{name}_entry"))

    def encode_tensor_map(
        self, tensor_map: TensorMap, address: int, sizes: Sequence[int], strides: Sequence[int]
    ) -> bytes:
        """As `TensorMap` in `kernels/sim/interface.h`, within the limits of NVIDIA's driver."""
        windows = tensor_map.im2col or Im2col((), (), ())
        corners = (*windows.lower_corner, *windows.upper_corner)
        requirements = {
            "a size is not positive": min(sizes) > 0,
            "it is not aligned to 16 bytes": all(n % 16 == 0 for n in (address, *strides)),
            "a stride is out of range": all(0 <= stride < 2**40 for stride in strides),
            "its box is out of range": tensor_map.box[0] in (16, 32, 64)
            and max(tensor_map.box) <= (1024 if tensor_map.im2col else 256),
            "a window's stride is over 8": all(stride <= 8 for stride in windows.strides),
            "a corner is out of range": all(
                -_CORNER_LIMITS[len(sizes)] <= at < _CORNER_LIMITS[len(sizes)] for at in corners
            ),
        }
        for problem, is_met in requirements.items():
            if not is_met:
                raise Error(Category.DEVICE, f"cannot encode a tensor map: {problem}")

        def padded(values: Sequence[int], count: int) -> list[int]:
            return [*values, *[0] * (count - len(values))]

        return struct.pack(
            "5Q21i4x",
            *padded([address, *strides], 5),
            *(len(sizes), tensor_map.im2col is not None),
            *padded(sizes, 5),
            *padded(tensor_map.box, 5),
            *padded(windows.lower_corner, 3),
            *padded(windows.upper_corner, 3),
            *padded(windows.strides, 3),
        )

    def launch(self, call: Call, blocks: int) -> None:
        self._run(_Launch.capture(call, blocks))

    def _run(self, launch: _Launch) -> None:
        call = launch.call
        sizes = (launch.blocks, call.threads, call.shared_bytes)
        count, extents = len(launch.arguments) // 8, 0
        if self._with_extents:
            extents = memoryview(launch.arguments).cast("q")[-1]
            count -= 2 * extents + 1
        with _LOCK:
            fault = self._runtime.farm_sim_launch(
                call.function.entry, *sizes, launch.arguments, count, extents
            )
        if fault:
            raise Error(
                Category.DEVICE,
                f"kernel {call.function.name} faulted on simulated {self._architecture.name}: "
                + fault.decode(errors="replace"),
            )

    def record(self, launches: Iterable[tuple[Call, int]]) -> Handle:
        return [_Launch.capture(call, blocks) for call, blocks in launches]

    def update(self, graph: Handle, index: int, call: Call, blocks: int) -> None:
        graph[index] = _Launch.capture(call, blocks)

    def replay(self, graph: Handle) -> None:
        for launch in graph:
            self._run(launch)

    def destroy_graph(self, graph: Handle) -> None:
        pass

    def mark(self) -> Handle:
        return time.perf_counter()

    def elapsed_ms(self, start: Handle, end: Handle) -> float:
        return float(end - start) * 1000

    def destroy_event(self, event: Handle) -> None:
        pass


class SimulatedGpu(Gpu):
    """Holds each kernel to its own buffers. A stray access might land unseen in the arena."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(SimDriver(architecture, with_extents=True))

    def prepare(self, sequence: LaunchSequence) -> LaunchSequence:
        return replace(sequence, launches=tuple(map(_with_extents, sequence.launches)))


def _with_extents(launch: Launch) -> Launch:
    """Adds each buffer's bytes and whether it is written, and then the number of buffers."""
    extents = (
        word
        for buffer in launch.buffers
        for word in (buffer.bytes, int(buffer is STATUS or buffer in launch.written))
    )
    return replace(launch, sizes=(*launch.sizes, *extents, len(launch.buffers)))

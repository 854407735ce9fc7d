"""The driver for AMD GPUs, on hip-python."""

import ctypes
import importlib.util
import os
import sys
import tempfile
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from compiler.errors import Category, Error
from compiler.runtime.driver import Call, Card, Driver, Handle
from compiler.toolchains.hiprtc import INSTALL_ROCM, loaded_library, loader_complaint

_DEVICE = 0
_DLPACK_ROCM = 10
_MAX_THREADS_IN_GRID = 2**32 - 1
_KERNEL_DRIVER = Path("/dev/kfd")
_RUNTIME = "libamdhip64.so"
_EVENT_DISABLE_SYSTEM_FENCE = 0x2000_0000  # hip-python does not export this flag.


def _runtime_to_share() -> Path | None:
    """The HIP runtime that this process has loaded already, or that PyTorch would load.

    PyTorch's ROCm wheel brings a runtime of its own. With two in one process, neither knows the
    other's pointers and streams, so tensors could not be exchanged through DLPack.
    """
    if loaded := loaded_library(_RUNTIME):
        return loaded
    torch = importlib.util.find_spec("torch")  # This does not import it.
    bundled = Path(torch.origin).parent / "lib" / _RUNTIME if torch and torch.origin else None
    return bundled if bundled and bundled.exists() else None


@contextmanager
def _setting(mapping: MutableMapping[str, Any], key: str, value: object) -> Iterator[None]:
    before = {key: mapping[key]} if key in mapping else {}
    mapping[key] = value
    try:
        yield
    finally:
        del mapping[key]
        mapping.update(before)


@contextmanager
def _loading_from(library: Path | None) -> Iterator[None]:
    """Makes hip-python load that library, whatever its folder and its version's suffix.

    hip-python asks pip's `rocm_sdk` package first, and then looks in `$ROCM_PATH/lib`.
    """
    if library is None:
        yield
        return
    ctypes.CDLL(str(library))  # By its own path, beside which its dependencies lie.
    with (
        tempfile.TemporaryDirectory() as root,
        _setting(os.environ, "ROCM_PATH", root),
        _setting(sys.modules, "rocm_sdk", None),
    ):
        Path(root, "lib").mkdir()
        Path(root, "lib", _RUNTIME).symlink_to(library)
        yield


@cache
def _bindings() -> Any:
    try:
        hip: Any = importlib.import_module("rocm.bindings.hip")
        with _loading_from(_runtime_to_share()):
            hip.hipRuntimeGetVersion()  # The first call loads the library.
    except ImportError as error:
        message = "AMD GPUs need the hip-python package, which exists for Linux on x86-64"
        raise Error(Category.DEVICE, message) from error
    except (OSError, RuntimeError) as error:
        complaint = loader_complaint(error)
        # NumPy has loaded the system's C++ library by now, and there can be only one.
        remedy = (
            "start Python with LD_PRELOAD=$ROCM_PATH/lib/libstdc++.so.6"
            if "libstdc++" in complaint
            else INSTALL_ROCM
        )
        message = f"cannot load the HIP runtime ({complaint}): {remedy}"
        raise Error(Category.DEVICE, message) from error
    return hip


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """What a HIP function returns besides its status."""
    status, *results = function(*arguments)
    if status:
        hip = _bindings()
        # Until it is read, the error would also be reported to other libraries on this thread.
        hip.hipGetLastError()
        out_of_memory = status == hip.hipError_t.hipErrorOutOfMemory
        reason = hip.hipGetErrorString(status)[1]
        raise Error(
            Category.OOM if out_of_memory else Category.DEVICE,
            f"{function.__name__} failed: {reason!s} ({status.name})",
        )
    return results[0] if results else None


def _count_cards() -> int:
    hip = _bindings()
    try:
        return int(_call(hip.hipGetDeviceCount))
    except Error as error:
        if hip.hipError_t.hipErrorNoDevice.name in error.message:
            return 0
        raise


def find_card() -> Card:
    hip = _bindings()
    if not _count_cards():
        raise Error(Category.DEVICE, f"HIP finds no AMD GPU: {_why_no_card()}")
    properties = _call(hip.hipGetDeviceProperties, _DEVICE)
    architecture = properties.gcnArchName.partition(":")[0]
    version = _call(hip.hipRuntimeGetVersion)
    units = properties.multiProcessorCount * (2 if _counts_pairs(architecture) else 1)
    # The name comes from a table in libdrm, which containers often lack. It does not identify a
    # card either: several are just "AMD Radeon Graphics", and a partition has its card's name.
    name = properties.name.strip() or f"AMD {architecture}"
    return Card(
        name=f"{name} ({architecture}, {units} CUs)",
        architecture=architecture,
        multiprocessors=units,
        driver_version=f"HIP {version // 10**7}.{version // 10**5 % 100}.{version % 10**5}",
    )


def _counts_pairs(architecture: str) -> bool:
    """On RDNA, HIP counts workgroup processors, which are pairs of compute units."""
    wgp_mode = os.environ.get("GPU_ENABLE_WGP_MODE", "true") not in ("0", "false", "")
    return wgp_mode and architecture.startswith(("gfx10", "gfx11", "gfx120"))


def _check_grid(call: Call, blocks: int) -> None:
    if blocks * call.threads > _MAX_THREADS_IN_GRID:
        raise Error(
            Category.LIMIT,
            f"a launch of {blocks:,} blocks of {call.threads} is over HIP's 2^32 threads",
        )


def _why_no_card() -> str:
    if not _KERNEL_DRIVER.exists():
        return (
            f"{_KERNEL_DRIVER} is missing. Load the amdgpu driver, "
            "or give the container /dev/kfd and /dev/dri"
        )
    if not os.access(_KERNEL_DRIVER, os.R_OK | os.W_OK):
        return f"this user may not open {_KERNEL_DRIVER}. Join the groups render and video"
    return "check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES, and what rocminfo lists"


@dataclass(frozen=True)
class _Module:
    handle: Any
    image: bytes
    """HIP does not promise to copy it."""


class _Callers(threading.local):
    def __init__(self) -> None:
        self.devices: list[int] = []
        """The device that was current at each `with` that this thread is in."""


class HipDriver(Driver):
    dlpack_device = (_DLPACK_ROCM, _DEVICE)

    def __init__(self) -> None:
        self._hip = _bindings()
        self._callers = _Callers()
        with self:
            flags = self._hip.hipStreamNonBlocking
            self._stream = _call(self._hip.hipStreamCreateWithFlags, flags)
        self.stream = int(self._stream)

    def __enter__(self) -> None:
        previous = _call(self._hip.hipGetDevice)
        if previous != _DEVICE:
            _call(self._hip.hipSetDevice, _DEVICE)
        self._callers.devices.append(previous)

    def __exit__(self, *exception: object) -> None:
        if (previous := self._callers.devices.pop()) != _DEVICE:
            _call(self._hip.hipSetDevice, previous)

    def close(self) -> None:
        _call(self._hip.hipStreamDestroy, self._stream)

    def allocate(self, size: int) -> int:
        try:
            return int(_call(self._hip.hipMalloc, size))
        except Error as error:
            error.message = f"cannot allocate {size:,} bytes on the GPU: {error.message}"
            raise

    def free(self, address: int) -> None:
        _call(self._hip.hipFree, address)

    def allocate_pinned(self, size: int) -> int:
        flags = self._hip.hipHostMallocMapped | self._hip.hipHostMallocCoherent
        return int(_call(self._hip.hipHostMalloc, size, flags))

    def free_pinned(self, address: int) -> None:
        _call(self._hip.hipHostFree, address)

    def upload(self, address: int, host: int, size: int) -> None:
        # Unlike hipMemcpyAsync, this has finished with the source even if someone has pinned it.
        kind = self._hip.hipMemcpyKind.hipMemcpyHostToDevice
        _call(self._hip.hipMemcpyWithStream, address, host, size, kind, self._stream)

    def download(self, host: int, address: int, size: int) -> None:
        kind = self._hip.hipMemcpyKind.hipMemcpyDeviceToHost
        _call(self._hip.hipMemcpyAsync, host, address, size, kind, self._stream)

    def copy(self, destination: int, source: int, size: int) -> None:
        kind = self._hip.hipMemcpyKind.hipMemcpyDeviceToDevice
        _call(self._hip.hipMemcpyAsync, destination, source, size, kind, self._stream)

    def synchronize(self) -> None:
        _call(self._hip.hipStreamSynchronize, self._stream)

    def synchronize_stream(self, stream: int) -> None:
        _call(self._hip.hipStreamSynchronize, stream)

    def synchronize_device(self) -> None:
        _call(self._hip.hipDeviceSynchronize)

    def load(self, image: bytes) -> Handle:
        return _Module(_call(self._hip.hipModuleLoadData, image), image)

    def unload(self, module: Handle) -> None:
        _call(self._hip.hipModuleUnload, module.handle)

    def function(self, module: Handle, name: str, shared_bytes: int) -> Handle:
        # All of the LDS is there without asking.
        return _call(self._hip.hipModuleGetFunction, module.handle, name.encode())

    def launch(self, call: Call, blocks: int) -> None:
        _check_grid(call, blocks)
        grid, block = (blocks, 1, 1), (call.threads, 1, 1)
        _call(
            self._hip.hipModuleLaunchKernel,
            *(call.function, *grid, *block, call.shared_bytes, self._stream, call.parameters, None),
        )

    def record(self, launches: Iterable[tuple[Call, int]]) -> Handle:
        """Adds kernel nodes, because a synchronising call on any thread would break a capture."""
        hip = self._hip
        graph = _call(hip.hipGraphCreate, 0)
        try:
            previous: list[int] = []
            for call, blocks in launches:
                _check_grid(call, blocks)
                node = hip.hipKernelNodeParams(
                    func=int(call.function),
                    kernelParams=call.parameters,
                    sharedMemBytes=call.shared_bytes,
                )
                for size, x in ((node.gridDim, blocks), (node.blockDim, call.threads)):
                    size.x, size.y, size.z = x, 1, 1
                dependencies = array("Q", previous) or None
                added = _call(hip.hipGraphAddKernelNode, graph, dependencies, len(previous), node)
                previous = [int(added)]
            return _call(hip.hipGraphInstantiateWithFlags, graph, 0)
        finally:
            _call(hip.hipGraphDestroy, graph)

    def replay(self, graph: Handle) -> None:
        _call(self._hip.hipGraphLaunch, graph, self._stream)

    def destroy_graph(self, graph: Handle) -> None:
        _call(self._hip.hipGraphExecDestroy, graph)

    def mark(self) -> Handle:
        # By default an event flushes the caches to system scope, and the flush would be timed.
        event = _call(self._hip.hipEventCreateWithFlags, _EVENT_DISABLE_SYSTEM_FENCE)
        _call(self._hip.hipEventRecord, event, self._stream)
        return event

    def elapsed_ms(self, start: Handle, end: Handle) -> float:
        return float(_call(self._hip.hipEventElapsedTime, start, end))

    def destroy_event(self, event: Handle) -> None:
        _call(self._hip.hipEventDestroy, event)

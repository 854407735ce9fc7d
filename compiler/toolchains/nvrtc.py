"""NVRTC, which builds cubins without a GPU."""

import re
import threading
from collections.abc import Sequence
from functools import cache

from compiler.errors import Category, Error
from compiler.hardware.architectures import Architecture
from compiler.plan import Kernel
from compiler.toolchains import nvrtc_call
from compiler.toolchains.sources import KERNELS
from compiler.toolchains.subprocesses import run_script
from compiler.toolchains.toolchain import CodeObject, Resources, Toolchain

_REGISTER_BYTES = 4
# Hopper's warpgroup instructions exist only in its architecture-specific variant.
_VARIANTS = {"sm_90": "sm_90a"}
# NVRTC is under three times faster on 16 threads than on one, so other threads get a process each.
_IN_THIS_PROCESS = threading.Semaphore(2)


@cache
def _library() -> nvrtc_call.Library:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return nvrtc_call.Library(load_nvidia_dynamic_lib("nvrtc").abs_path)
    except (ImportError, RuntimeError, OSError) as error:
        message = "NVRTC is missing: install onnx-zoo-farm with its `cuda` extra"
        raise Error(Category.TOOLCHAIN, message) from error


def check_driver(driver_version: str) -> None:
    """A driver, such as `CUDA 12.8`, loads cubins of its own major version or of an older one."""
    major, minor = _library().version()
    if int(driver_version.removeprefix("CUDA ").partition(".")[0]) < major:
        message = (
            f"the NVIDIA driver supports only {driver_version}, which is too old for NVRTC "
            f"{major}.{minor}: install a driver for CUDA {major} (see `nvidia-smi`)"
        )
        raise Error(Category.TOOLCHAIN, message)


class Nvrtc(Toolchain):
    source_suffix = ".cu"
    image_suffix = ".cubin"

    def __init__(self, architecture: Architecture) -> None:
        major, minor = _library().version()
        self.architecture = architecture
        self.description = f"NVRTC {major}.{minor}"
        if architecture.name not in _library().architectures():
            message = f"{self.description} cannot build for {architecture.name}"
            raise Error(Category.TOOLCHAIN, message)
        self.flags = (
            f"--gpu-architecture={_VARIANTS.get(architecture.name, architecture.name)}",
            "--std=c++17",
            "--device-as-default-execution-space",
            # Otherwise a file in the working folder could stand in for one of the headers.
            "--no-source-include",
            "--ptxas-options=--verbose",
            # Leaves the CUDA runtime's declarations unparsed.
            *(["--minimal"] if (major, minor) >= (12, 4) else []),
            # A hit in the driver's own cache would skip the assembler, and so its report.
            *(["--no-cache"] if (major, minor) >= (12, 9) else []),
        )

    def build(self, kernels: Sequence[Kernel]) -> CodeObject:
        image, log = self._compile(self.source(kernels).encode(), [*self.flags, f"-I{KERNELS}"])
        reported = _resources(log)
        return CodeObject(image, {kernel.name: reported.get(kernel.name) for kernel in kernels})

    def _compile(self, source: bytes, options: Sequence[str]) -> tuple[bytes, str]:
        if not _IN_THIS_PROCESS.acquire(blocking=False):
            done = run_script(nvrtc_call.__file__, [_library().path, *options], source)
            if not done.returncode:
                return done.stdout, done.stderr.decode(errors="replace")
            # The child may have been killed for memory. A fault in the source will recur.
            _IN_THIS_PROCESS.acquire()
        try:
            return _library().compile_source(source, options)
        except nvrtc_call.CompileError as error:
            raise self.failure(str(error)) from None
        finally:
            _IN_THIS_PROCESS.release()


def _resources(log: str) -> dict[str, Resources]:
    """From the assembler's report on each kernel."""

    def number(pattern: str, report: str) -> int:
        found = re.search(pattern, report)
        return int(found[1]) if found else 0

    parts = re.split(r"Compiling entry function '(\w+)'", log)
    return {
        name: Resources(
            registers=number(r"Used (\d+) registers", report),
            spills=number(r"(\d+) bytes spill stores", report) // _REGISTER_BYTES,
            shared_bytes=number(r"(\d+) bytes smem", report),
        )
        for name, report in zip(parts[1::2], parts[2::2], strict=True)
    }

"""AMD code objects, from hipRTC. It needs no GPU."""

import ctypes
import hashlib
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from compiler.errors import Category, Error
from compiler.hardware.architectures import Architecture
from compiler.plan import Kernel
from compiler.toolchains import hiprtc_call
from compiler.toolchains.hsaco import read_kernels
from compiler.toolchains.sources import KERNELS
from compiler.toolchains.subprocesses import run_script
from compiler.toolchains.toolchain import CodeObject, Resources, Toolchain

INSTALL_ROCM = "install ROCm 6.3 or later, and set ROCM_PATH if it is not in /opt/rocm"

_IN_THIS_PROCESS = threading.Lock()


@dataclass(frozen=True)
class Installation:
    library: Path
    version: str
    architectures: frozenset[str]


@cache
def find_hiprtc() -> Installation:
    # ROCm 6.4 and later keep a cache of their own, which would make a cold compile a warm one.
    os.environ.setdefault("AMD_COMGR_CACHE", "0")
    try:
        hiprtc_call.bindings().hiprtcVersion()  # The first call loads the library.
    except ImportError as error:
        message = "AMD targets need the hip-python package, which exists for Linux on x86-64"
        raise Error(Category.TOOLCHAIN, message) from error
    except RuntimeError as error:
        message = f"cannot load hipRTC ({loader_complaint(error)}): {INSTALL_ROCM}"
        raise Error(Category.TOOLCHAIN, message) from error
    library = loaded_library("libhiprtc.so")
    assert library is not None
    return Installation(library, version_of(library), _known_architectures(library.parent))


def version_of(library: Path) -> str:
    """Tells builds of hipRTC apart, since it is part of the kernel cache's key.

    hiprtcVersion says 9.0 in every release. A system package's file is named after its build, but
    pip's is just `libhiprtc.so.7`. That gets a digest of itself and of its compiler's size.
    """
    version = library.name.partition(".so.")[2]
    if version.count(".") >= 2:
        return version
    sizes = sorted({file.stat().st_size for file in library.parent.glob("libamd_comgr.so*")})
    digest = hashlib.sha256(library.read_bytes() + repr(sizes).encode()).hexdigest()
    return f"{version} (build {digest[:12]})".lstrip()


def loader_complaint(error: Exception) -> str:
    """The dynamic loader's own words, out of hip-python's message about a library."""
    return str(error).rpartition("': ")[2].removeprefix("b").strip("'\"")


def loaded_library(stem: str) -> Path | None:
    """The file of a shared library that this process has loaded."""
    mappings = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    paths = (Path(line.split(maxsplit=5)[-1]) for line in mappings)
    return next((path for path in paths if path.name.startswith(stem)), None)


def _known_architectures(folder: Path) -> frozenset[str]:
    """Asks the compiler behind hipRTC, since hipRTC itself answers by ending the process."""
    try:
        comgr = ctypes.CDLL(str(min(folder.glob("libamd_comgr.so*"), default="libamd_comgr.so")))
    except OSError as error:
        message = f"cannot load hipRTC's compiler ({error}): {INSTALL_ROCM}"
        raise Error(Category.TOOLCHAIN, message) from error
    count, name = ctypes.c_size_t(), ctypes.c_char_p()
    comgr.amd_comgr_get_isa_count(ctypes.byref(count))
    names = set()
    for index in range(count.value):
        comgr.amd_comgr_get_isa_name(ctypes.c_size_t(index), ctypes.byref(name))
        names.add((name.value or b"").decode().removeprefix("amdgcn-amd-amdhsa--"))
    return frozenset(names)


class Hiprtc(Toolchain):
    source_suffix = ".hip"
    image_suffix = ".hsaco"

    def __init__(self, architecture: Architecture) -> None:
        installation = find_hiprtc()
        self.architecture = architecture
        self.description = f"hipRTC {installation.version}"
        if architecture.name not in installation.architectures:
            raise Error(
                Category.TOOLCHAIN,
                f"{self.description} does not know {architecture.name}: "
                "point ROCM_PATH at a newer ROCm",
            )
        self.flags = (
            f"--offload-arch={architecture.name}",
            "-std=c++17",
            "-O3",
            "-fno-strict-aliasing",
            "--hiprtc-no-builtin-header",
            "-nogpuinc",
            # It moves WMMA past barriers and branches, away from its operands, which then spill.
            *("-mllvm", "-disable-machine-sink"),
        )

    def build(self, kernels: Sequence[Kernel]) -> CodeObject:
        image = self._compile(self.source(kernels).encode())
        metadata = read_kernels(image)
        for kernel in metadata:
            if kernel.warp_size != self.architecture.warp_size:
                raise Error(
                    Category.TOOLCHAIN,
                    f"{self.description} built {kernel.name} for waves of {kernel.warp_size}, "
                    f"not of {self.architecture.warp_size}: check HIPRTC_COMPILE_OPTIONS_APPEND",
                )
        return CodeObject(
            image,
            {k.name: Resources(k.registers, k.spills, k.shared_bytes) for k in metadata},
        )

    def _compile(self, source: bytes) -> bytes:
        """hipRTC builds one unit at a time in a process, so other threads get a process each."""
        options = [*self.flags, f"-I{KERNELS}"]
        if not _IN_THIS_PROCESS.acquire(blocking=False):
            return self._compile_in_subprocess(source, options)
        try:
            return hiprtc_call.compile_source(source, options)
        except hiprtc_call.CompileError as error:
            raise self.failure(str(error)) from None
        finally:
            _IN_THIS_PROCESS.release()

    def _compile_in_subprocess(self, source: bytes, options: Sequence[str]) -> bytes:
        done = run_script(hiprtc_call.__file__, options, source)
        if done.returncode:
            log = done.stderr.decode(errors="replace")
            raise self.failure(log or f"exit status {done.returncode}")
        return done.stdout

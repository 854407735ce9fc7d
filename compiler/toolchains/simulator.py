"""Builds GPU kernels for the simulator in `kernels/sim/`, with the machine's g++."""

from collections.abc import Sequence

from compiler.errors import Category, Error
from compiler.hardware.architectures import Architecture, Vendor, cpu
from compiler.hardware.processors import LEVELS, available_levels
from compiler.plan import Kernel
from compiler.toolchains.build import build
from compiler.toolchains.c import build_library, find_compiler
from compiler.toolchains.toolchain import CodeObject, Toolchain

_COMMON_FLAGS = (
    "-std=c++17",
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    # Neither a shadow stack nor a checked longjmp lets a fiber change stacks.
    "-fcf-protection=none",
    "-U_FORTIFY_SOURCE",
    "-Wno-psabi",
)
_KERNEL_FLAGS = (
    "-O1",
    "-DFARM_SIMULATOR",
    # Signed overflow is undefined on a real GPU, so here it is a fault.
    "-fsanitize=signed-integer-overflow",
    "-fsanitize-undefined-trap-on-error",
    "-fno-exceptions",
    "-fno-asynchronous-unwind-tables",
    "-fno-stack-protector",
    "-fno-plt",
    # For the hooks before each access: see sim/device.h.
    "-fsanitize=thread",
    "--param=tsan-instrument-func-entry-exit=0",
    "-nostdlib",
    "-s",
)
RUNTIME = Kernel("simulator", "runtime", '#include "sim/runtime/runtime.cpp"\n')


class _Gxx(Toolchain):
    source_suffix = ".cpp"
    image_suffix = ".so"

    def __init__(self, architecture: Architecture, flags: Sequence[str]) -> None:
        self._command = find_compiler("CXX", ("g++",))
        if "clang" in self._command.version:
            message = f"the simulator needs g++, not {self._command.version}: name one in CXX"
            raise Error(Category.TOOLCHAIN, message)
        level = LEVELS["avx2"] if LEVELS["avx2"].is_available else available_levels()[-1]
        self.architecture = architecture
        self.description = self._command.version
        self.flags = (*_COMMON_FLAGS, *level.flags.split(), *flags)

    def build(self, kernels: Sequence[Kernel]) -> CodeObject:
        image = build_library(self, self._command, self.source(kernels))
        return CodeObject(image, {kernel.name: None for kernel in kernels})


class Simulator(_Gxx):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture, (*_KERNEL_FLAGS, *_predefined(architecture)))

    def source(self, kernels: Sequence[Kernel]) -> str:
        entries = "".join(f"FARM_ENTRY({kernel.name})\n" for kernel in kernels)
        return f"{super().source(kernels)}\n{entries}"


def _predefined(architecture: Architecture) -> list[str]:
    """The macros by which the card's real compiler tells its architecture."""
    name = architecture.name
    if architecture.vendor is Vendor.AMD:
        return [f"-D__{name}__", f"-D__{name[:-2].upper()}__"]
    return [f"-D__CUDA_ARCH__={name.removeprefix('sm_')}0"]


def runtime_toolchain() -> Toolchain:
    return _Gxx(cpu("simulator", 16, 16), ("-O2", "-ftree-vectorize", "-pthread"))


def runtime_image() -> bytes:
    """The library that runs kernels. It is no part of any program, so it is always cached."""
    (code,) = build(runtime_toolchain(), [RUNTIME], cores=1, use_cache=True)
    return code.image

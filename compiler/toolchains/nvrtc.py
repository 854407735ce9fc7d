"""NVRTC, which builds cubins without a GPU."""

import re
from collections.abc import Sequence
from typing import Any

from compiler.architectures import Architecture
from compiler.errors import Category, Error
from compiler.plan import Kernel
from compiler.toolchains.sources import included_files
from compiler.toolchains.toolchain import CodeObject, Resources, Toolchain

_REGISTER_BYTES = 4
# Hopper's warpgroup instructions exist only in its architecture-specific variant.
_VARIANTS = {"sm_90": "sm_90a"}


class Nvrtc(Toolchain):
    source_suffix = ".cu"
    image_suffix = ".cubin"

    def __init__(self, architecture: Architecture) -> None:
        try:
            from cuda.bindings import nvrtc

            self._api = nvrtc
            major, minor = self._check(nvrtc.nvrtcVersion())
        except (ImportError, RuntimeError) as error:
            message = "NVRTC is missing: install onnx-zoo-farm with its `cuda` extra"
            raise Error(Category.TOOLCHAIN, message) from error
        self.architecture = architecture
        self.description = f"NVRTC {major}.{minor}"
        (supported,) = self._check(nvrtc.nvrtcGetSupportedArchs())
        if architecture.name not in [f"sm_{number}" for number in supported]:
            message = f"{self.description} cannot build for {architecture.name}"
            raise Error(Category.TOOLCHAIN, message)
        self.flags = (
            f"--gpu-architecture={_VARIANTS.get(architecture.name, architecture.name)}",
            "--std=c++17",
            "--device-as-default-execution-space",
            "--ptxas-options=--verbose",
            # A hit in the driver's own cache would skip the assembler, and so its report.
            *(["--no-cache"] if (major, minor) >= (12, 9) else []),
        )

    def build(self, kernels: Sequence[Kernel]) -> CodeObject:
        api, source = self._api, self.source(kernels)
        headers = included_files(source)
        texts = [text.encode() for text in headers.values()]
        names = [name.encode() for name in headers]
        (program,) = self._check(
            api.nvrtcCreateProgram(source.encode(), b"kernels.cu", len(names), texts, names)
        )
        try:
            flags = [flag.encode() for flag in self.flags]
            (status,) = api.nvrtcCompileProgram(program, len(flags), flags)
            raw_log = self._fetch(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)
            log = raw_log.rstrip(b"\0").decode(errors="replace")
            if status:
                raise self.failure(log or status.name)
            image = self._fetch(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
        finally:
            api.nvrtcDestroyProgram(program)
        reported = _resources(log)
        return CodeObject(image, {kernel.name: reported.get(kernel.name) for kernel in kernels})

    def _fetch(self, program: object, get_size: Any, get_bytes: Any) -> bytes:
        (size,) = self._check(get_size(program))
        content = bytearray(size)
        self._check(get_bytes(program, content))
        return bytes(content)

    @staticmethod
    def _check(returned: tuple[Any, ...]) -> tuple[Any, ...]:
        if returned[0]:
            raise Error(Category.TOOLCHAIN, f"NVRTC failed with {returned[0].name}")
        return returned[1:]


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

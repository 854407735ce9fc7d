"""One call of NVRTC.

Run as a script, it takes the library's path and the options as arguments, turns stdin into stdout
and writes the log to stderr. A cold start waits for that script, so it imports neither the compiler
nor cuda-bindings, which takes longer to load than a small kernel takes to build.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path


class CompileError(Exception):
    """Its text is the compiler's log."""


class Library:
    def __init__(self, path: str) -> None:
        self.path = path
        self._functions = ctypes.CDLL(path)
        self._functions.nvrtcGetErrorString.restype = ctypes.c_char_p
        # NVRTC opens this by name, and the one in the 13.0 wheel does not look beside itself.
        builtins = "libnvrtc-builtins.so.{}.{}".format(*self.version())
        with suppress(OSError):
            ctypes.CDLL(str(Path(path).resolve().with_name(builtins)))

    def version(self) -> tuple[int, int]:
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        return major.value, minor.value

    def architectures(self) -> list[str]:
        count = ctypes.c_int()
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", numbers)
        return [f"sm_{number}" for number in numbers]

    def compile_source(self, source: bytes, options: Sequence[str]) -> tuple[bytes, str]:
        """The cubin and the log."""
        program = ctypes.c_void_p()
        words = (ctypes.c_char_p * len(options))(*map(os.fsencode, options))
        self._call(
            "nvrtcCreateProgram", ctypes.byref(program), source, b"kernels.cu", 0, None, None
        )
        try:
            status = self._functions.nvrtcCompileProgram(program, len(words), words)
            log = self._fetch("nvrtcGetProgramLog", program).rstrip(b"\0").decode(errors="replace")
            if status:
                raise CompileError(log or self._name(status))
            return self._fetch("nvrtcGetCUBIN", program), log
        finally:
            self._functions.nvrtcDestroyProgram(ctypes.byref(program))

    def _fetch(self, getter: str, program: ctypes.c_void_p) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"{getter}Size", program, ctypes.byref(size))
        contents = ctypes.create_string_buffer(size.value)
        self._call(getter, program, contents)
        return contents.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._functions, function)(*arguments):
            raise CompileError(self._name(status))

    def _name(self, status: int) -> str:
        return str(self._functions.nvrtcGetErrorString(status).decode())


if __name__ == "__main__":
    _, library, *arguments = sys.argv
    image, report = Library(library).compile_source(sys.stdin.buffer.read(), arguments)
    sys.stdout.buffer.write(image)
    sys.stderr.write(report)

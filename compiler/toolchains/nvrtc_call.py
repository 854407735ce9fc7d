"""One call of NVRTC.

Run as a script, it takes NVRTC's expected version and the options as arguments, turns stdin into
stdout and writes the log to stderr. It imports nothing of the compiler, so that it starts at once.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any


class CompileError(Exception):
    """Its text is the compiler's log."""


def bindings() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def version() -> tuple[int, int]:
    major, minor = _check(bindings().nvrtcVersion())
    return major, minor


def architectures() -> list[str]:
    (numbers,) = _check(bindings().nvrtcGetSupportedArchs())
    return [f"sm_{number}" for number in numbers]


def compile_source(source: bytes, options: Sequence[str]) -> tuple[bytes, str]:
    """The cubin and the log."""
    nvrtc = bindings()
    (program,) = _check(nvrtc.nvrtcCreateProgram(source, b"kernels.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        raw_log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(log or status.name)
        return _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: object, get_size: Any, get_bytes: Any) -> bytes:
    (size,) = _check(get_size(program))
    contents = bytearray(size)
    _check(get_bytes(program, contents))
    return bytes(contents)


def _check(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise CompileError(returned[0].name)
    return returned[1:]


if __name__ == "__main__":
    _, expected, *arguments = sys.argv
    if expected != str(version()):
        sys.exit(f"found NVRTC {version()}, not {expected}")
    image, report = compile_source(sys.stdin.buffer.read(), arguments)
    sys.stdout.buffer.write(image)
    sys.stderr.write(report)

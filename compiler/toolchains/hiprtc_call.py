"""One call of hipRTC. Run as a script, it takes options as arguments and turns stdin into stdout.

It imports nothing of the compiler, so that as a script it starts at once.
"""

import os
import sys
from collections.abc import Sequence
from typing import Any


class CompileError(Exception):
    """Its text is the compiler's log."""


def bindings() -> Any:
    from rocm.bindings import hiprtc

    return hiprtc


def compile_source(source: bytes, options: Sequence[str]) -> bytes:
    hiprtc = bindings()
    # hip-python keeps for ever each `bytes` and `str` that it is given, but not a buffer.
    text = bytearray(source + b"\0")
    (program,) = _check(hiprtc.hiprtcCreateProgram(text, b"kernels.hip", 0, [], []))
    try:
        (status,) = hiprtc.hiprtcCompileProgram(program, len(options), [*map(os.fsencode, options)])
        if status:
            log = _fetch(program, hiprtc.hiprtcGetProgramLogSize, hiprtc.hiprtcGetProgramLog)
            raise CompileError(log.rstrip(b"\0").decode(errors="replace") or status.name)
        return _fetch(program, hiprtc.hiprtcGetCodeSize, hiprtc.hiprtcGetCode)
    finally:
        hiprtc.hiprtcDestroyProgram(program.createRef())


def _fetch(program: object, get_size: Any, get_bytes: Any) -> bytes:
    (size,) = _check(get_size(program))
    contents = bytearray(size + 1)
    _check(get_bytes(program, contents))
    return bytes(contents[:size])


def _check(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise CompileError(returned[0].name)
    return returned[1:]


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(compile_source(sys.stdin.buffer.read(), sys.argv[1:]))
    except CompileError as error:
        sys.exit(str(error))

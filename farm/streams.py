"""Keeps a closed pipe or a full disk on stdout or stderr from changing what a command does.

The exit code must still say what the command found: `farm verify model.onnx | head` is a gate.
"""

import io
import os
import sys
from typing import TYPE_CHECKING, TextIO

from farm.errors import FarmError

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


def protect() -> None:
    """Wraps stdout and stderr, unless a program that embeds the farm has replaced them."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _reopened(sys.stdout, essential=True)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _reopened(sys.stderr, essential=False)


def _reopened(stream: TextIO | None, *, essential: bool) -> TextIO:
    descriptor = os.open(os.devnull, os.O_WRONLY) if stream is None else stream.fileno()
    return io.TextIOWrapper(
        io.BufferedWriter(_TolerantOutput(descriptor, essential)),
        encoding=stream.encoding if stream else None,
        errors="backslashreplace",  # cron's locale may be unable to encode a model's name.
        line_buffering=any(
            getattr(stream, mode, 0) for mode in ("line_buffering", "write_through")
        ),
    )


class _TolerantOutput(io.FileIO):
    """Discards output once a pipe is closed. Raises any other failure once, if `essential`."""

    def __init__(self, descriptor: int, essential: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._essential = essential

    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self._essential and not isinstance(error, BrokenPipeError):
                self._essential = False
                raise FarmError(f"cannot write the output: {error.strerror}") from None
            return memoryview(data).nbytes

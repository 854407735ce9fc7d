"""Standard output and error that may lose their reader, or their disk, at any moment.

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
    """Streams that an embedding program has replaced are left to it."""
    if sys.stdout is sys.__stdout__:
        sys.stdout = _reopened(sys.stdout, essential=True)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _reopened(sys.stderr, essential=False)


def _reopened(stream: TextIO | None, *, essential: bool) -> TextIO:
    descriptor = os.open(os.devnull, os.O_WRONLY) if stream is None else stream.fileno()
    return io.TextIOWrapper(
        io.BufferedWriter(_Outlet(descriptor, essential)),
        encoding=stream.encoding if stream else None,
        errors="backslashreplace",  # cron's locale may not have a model's letters.
        line_buffering=any(
            getattr(stream, mode, 0) for mode in ("line_buffering", "write_through")
        ),
    )


class _Outlet(io.FileIO):
    """Drops what a reader no longer wants. Any other failure is raised once, if `essential`."""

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

"""Reading the files that users give to the farm."""

import sys
from pathlib import Path

from farm.errors import UsageError
from model_zoo.text import decode


def strip_weights(model: memoryview) -> bytes:
    """For `model_zoo.Settings`: reads a model's graph without touching its weights."""
    from compiler.frontend.wire import without_tensor_data  # The compiler is slow to import.

    return without_tensor_data(model)


def read_text(path: Path) -> str:
    """A file's text, with `\\n` for every line ending. The path `-` is standard input."""
    try:
        return decode(sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None

"""Reading the files that users give to the farm."""

import sys
from pathlib import Path

from farm.errors import UsageError
from model_zoo.text import decode


def read_text(path: Path) -> str:
    """A file's text, with `\\n` for every line ending. The path `-` is standard input."""
    try:
        return decode(sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None

"""Shared libraries, loaded from bytes."""

import ctypes
import tempfile
import uuid

from compiler.errors import Category, Error

_dlclose = ctypes.CDLL(None).dlclose
_dlclose.argtypes = [ctypes.c_void_p]


def load_library(image: bytes, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL:
    # The loader knows libraries by path, so a path must never come twice.
    try:
        with tempfile.NamedTemporaryFile(prefix=f"farm-{uuid.uuid4().hex}", suffix=".so") as file:
            file.write(image)
            file.flush()
            return ctypes.CDLL(file.name, mode)
    except OSError as error:
        raise Error(
            Category.DEVICE,
            f"cannot load compiled kernels: {error} (TMPDIR must allow writing and executing)",
        ) from error


def unload_library(library: ctypes.CDLL) -> None:
    _dlclose(library._handle)


def function_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.c_void_p.from_buffer(library[name]).value or 0

"""From a path or bytes to a `ModelProto`, with the cause named where that fails."""

import os
from pathlib import Path
from typing import TypeAlias

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto

from compiler.errors import Category, Error
from compiler.files.memory_map import map_file
from compiler.frontend import wire
from compiler.frontend.external import LFS_POINTER, ExternalData

Model: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto

_OTHER_FORMATS = {
    LFS_POINTER: "a Git LFS pointer, not the model: run `git lfs pull`",
    b"/annex/objects": "a git-annex pointer, not the model: run `git annex get`",
    b"PK\x03\x04": "a zip archive (a PyTorch checkpoint?), not an ONNX model",
    b"\x1f\x8b": "a gzip archive, not an ONNX model",
    b"\x89HDF": "an HDF5 file, not an ONNX model",
    b"GGUF": "a GGUF file, not an ONNX model",
    b"<": "an HTML or XML page (a failed download?), not an ONNX model",
}


def load_model(model: Model, mapped: bool) -> tuple[ModelProto, ExternalData]:
    """Large tensors stay in the model's bytes, which with `mapped` are the file itself."""
    path, data, subject = None, memoryview(b""), "the model"
    if isinstance(model, ModelProto):
        proto = model
    elif isinstance(model, bytes | bytearray | memoryview):
        data = memoryview(bytes(model))
        proto = _parse(data, subject)
    elif isinstance(model, str | os.PathLike):
        path, subject = Path(model), "the file"
        data = _read(path, mapped)
        proto = _parse(data, subject)
    else:
        raise TypeError(f"a model is a path, bytes or a ModelProto, not {type(model).__name__}")
    if not proto.HasField("graph"):
        raise _refusal(f"{subject} has no graph: it is cut off, or is not an ONNX model")
    return proto, ExternalData(path, data)


def _read(path: Path, mapped: bool) -> memoryview:
    try:
        if not path.is_file():
            cause = "is a folder" if path.is_dir() else "is not a regular file"
            raise _refusal(f"{path} {cause if path.exists() else 'does not exist'}")
        # NumPy asks for huge pages, so it reads a large file in half the time of `read_bytes`.
        return map_file(path) if mapped else np.fromfile(path, np.uint8).data.toreadonly()
    except (OSError, ValueError) as error:
        raise _refusal(f"{path} cannot be read: {error}") from None


def _parse(data: memoryview, subject: str) -> ModelProto:
    if not data:
        raise _refusal(f"{subject} is empty")
    for magic, cause in _OTHER_FORMATS.items():
        if data[: len(magic)] == magic:
            raise _refusal(f"{subject} is {cause}")
    try:
        return ModelProto.FromString(wire.without_weights(data))
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise Error(Category.LIMIT, "graphs are nested deeper than protobuf reads") from None
        raise _refusal(f"{subject} {wire.damage(data)}") from None


def _refusal(message: str) -> Error:
    return Error(Category.INVALID_MODEL, message)

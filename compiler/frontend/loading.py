"""From a path or bytes to a `ModelProto`, with the cause named where that fails."""

import os
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError
from onnx import ModelProto

from compiler.errors import Category, Error
from compiler.frontend.external import LFS_POINTER, ExternalData

Model: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto

_LARGEST_FILE = 2**31 - 1
_OTHER_FORMATS = {
    LFS_POINTER: "a Git LFS pointer, not the model: run `git lfs pull`",
    b"/annex/objects": "a git-annex pointer, not the model: run `git annex get`",
    b"PK\x03\x04": "a zip archive (a PyTorch checkpoint?), not an ONNX model",
    b"\x1f\x8b": "a gzip archive, not an ONNX model",
    b"\x89HDF": "an HDF5 file, not an ONNX model",
    b"GGUF": "a GGUF file, not an ONNX model",
    b"<": "an HTML or XML page (a failed download?), not an ONNX model",
}
_VARINT, _LENGTH_DELIMITED = 0, 2


def load_model(model: Model) -> tuple[ModelProto, ExternalData]:
    path = None
    if isinstance(model, ModelProto):
        proto, subject = model, "the model"
    elif isinstance(model, bytes | bytearray | memoryview):
        subject = "the model's data"
        proto = _parse(bytes(model), subject)
    elif isinstance(model, str | os.PathLike):
        path, subject = Path(model), "the file"
        proto = _parse(_read(path), subject)
    else:
        raise TypeError(f"a model is a path, bytes or a ModelProto, not {type(model).__name__}")
    if not proto.HasField("graph"):
        raise _refusal(f"{subject} has no graph: it is cut off, or is not an ONNX model")
    return proto, ExternalData(path)


def _read(path: Path) -> bytes:
    try:
        if not path.is_file():
            cause = "is a folder" if path.is_dir() else "is not a regular file"
            raise _refusal(f"{path} {cause if path.exists() else 'does not exist'}")
        if path.stat().st_size > _LARGEST_FILE:
            message = "the file is over protobuf's limit of 2 GB: save it with external data"
            raise Error(Category.LIMIT, message)
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise _refusal(f"{path} cannot be read: {error}") from None


def _parse(data: bytes, subject: str) -> ModelProto:
    if not data:
        raise _refusal(f"{subject} is empty")
    for magic, cause in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise _refusal(f"{subject} is {cause}")
    try:
        return ModelProto.FromString(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise Error(Category.LIMIT, "graphs are nested deeper than protobuf reads") from None
        raise _refusal(f"{subject} {_damage(data)}") from None


def _damage(data: bytes) -> str:
    """Walks the outermost fields, to tell a cut-off model from another kind of file."""
    fields = ModelProto.DESCRIPTOR.fields_by_number
    position = 0
    while position < len(data):
        first = position == 0
        tag, position = _varint(data, position)
        field = fields.get(tag >> 3)
        wire = _VARINT if field and field.type == field.TYPE_INT64 else _LENGTH_DELIMITED
        if position <= len(data) and (
            field is None or tag & 7 != wire or (first and tag >> 3 != 1)
        ):
            return "is not an ONNX model" if first else "is damaged, or is not an ONNX model"
        length, position = _varint(data, position)
        position += length if wire == _LENGTH_DELIMITED else 0
    if position > len(data):
        return f"is cut off: it has {len(data)} bytes of at least {position}"
    return "is damaged, or nests graphs deeper than protobuf reads"


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    return value, len(data) + 1


def _refusal(message: str) -> Error:
    return Error(Category.INVALID_MODEL, message)

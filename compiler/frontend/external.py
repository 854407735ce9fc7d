"""Tensor data that protobuf has not decoded: in files beside the model, or in its own."""

import re
from pathlib import Path

from onnx import TensorProto

from compiler.errors import Category, Error
from compiler.files.memory_map import map_file

LFS_POINTER = b"version https://git-lfs"

OWN_FILE = "compiler.bytes"
"""`wire` marks a tensor as external data with this key. Its value is where the data lies in the
model's own bytes."""


class ExternalData:
    """Maps each file once, and opens none outside the model's folder."""

    def __init__(self, model: Path | None, own: memoryview) -> None:
        self._model, self._own = model, own
        self._mapped: dict[str, memoryview] = {}

    def read(self, tensor: TensorProto) -> memoryview | None:
        """None where the tensor holds its data itself."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        if tensor.data_location != TensorProto.EXTERNAL:
            span = re.fullmatch("([0-9]+) ([0-9]+)", str(entries.get(OWN_FILE)))
            return self._own[int(span[1]) : int(span[2])] if span else None
        location = entries.get("location", "")
        if location not in self._mapped:
            self._mapped[location] = self._map(location)
        data = self._mapped[location]
        try:
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", max(len(data) - offset, 0)))
        except ValueError:
            raise _refusal(location, "has an offset or a length that is no number") from None
        if offset < 0 or length < 0 or offset + length > len(data):
            wanted = f"tensor {tensor.name!r} needs bytes {offset} to {offset + length}"
            raise _refusal(location, f"is cut off: it has {len(data)} bytes, and {wanted}")
        return data[offset : offset + length]

    def _map(self, location: str) -> memoryview:
        try:
            path = self._confined(location)
            if not path.is_file():
                raise _refusal(location, "is missing")
            data = map_file(path)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise _refusal(location, f"cannot be read: {error}") from None
        if data[: len(LFS_POINTER)] == LFS_POINTER:
            raise _refusal(location, "is a Git LFS pointer: run `git lfs pull`")
        return data

    def _confined(self, location: str) -> Path:
        if self._model is None:
            raise _refusal(location, "cannot be found: give the model as a path, not in memory")
        path = (self._model.parent / location).resolve()
        if not Path(location).is_absolute():
            if path.is_relative_to(self._model.parent.resolve()):
                return path
            # In the Hugging Face cache, a model and its data are both links into one `blobs`.
            home = self._model.resolve().parent
            if home.name == "blobs" and path.parent == home and ".." not in Path(location).parts:
                return path
        raise _refusal(location, "is outside the model's folder")


def _refusal(location: str, cause: str) -> Error:
    return Error(Category.INVALID_MODEL, f"external data file {location!r} {cause}")

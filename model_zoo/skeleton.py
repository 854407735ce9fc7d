"""A model's graph without its weights, read in time and memory that do not depend on them."""

import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from model_zoo.errors import FetchError

# Protobuf field numbers: the way from a ModelProto to its weights, and the fields that hold them.
_MODEL_GRAPH, _GRAPH_INITIALIZER = 7, 5
_TENSOR_DATA = frozenset({4, 5, 6, 7, 9, 10, 11})
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5

# Smaller initializers stay: shape inference reads them.
_WEIGHT_BYTES = 4096

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"\x1f\x8b": "a gzip file; a zoo tarball's name ends in .tar.gz",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
}


class _CutOff(Exception):
    pass


def read_skeleton(path: Path) -> onnx.ModelProto:
    """The model, in which large initializers have their type and shape but no data."""
    refuse_stand_ins(path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        head = data[:256]
        try:
            route = (_MODEL_GRAPH, _GRAPH_INITIALIZER)
            model = onnx.ModelProto.FromString(_without_weights(data, 0, len(data), route))
        except _CutOff:
            # Every writer starts with field 1, the IR version.
            if not head.startswith(b"\x08"):
                raise _not_onnx(path, head) from None
            message = f"{path.name} is cut off (truncated) or damaged: its {len(data)} bytes end "
            raise FetchError(message + "in the middle of the model", stage="parse") from None
        except DecodeError:
            raise _not_onnx(path, head) from None
    if not model.HasField("graph"):
        raise _not_onnx(path, head)
    return model


def refuse_stand_ins(path: Path) -> None:
    """Name the cause if `path` is missing, unreadable, empty or a Git LFS pointer."""
    try:
        if path.exists() and not path.is_file():
            raise FetchError(f"{path} is not a regular file")
        with path.open("rb") as file:
            head = file.read(64)
    except FileNotFoundError:
        raise FetchError(f"no such file or folder: {path} does not exist") from None
    except OSError as error:
        raise FetchError(f"cannot read {path}: {error.strerror}") from None
    if not head:
        raise FetchError(f"{path.name} is empty", stage="parse")
    if b"version https://git-lfs" in head:
        message = f"{path.name} is a Git LFS pointer, not the file itself; run `git lfs pull`"
        raise FetchError(message, stage="parse")


def all_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    for graph in all_graphs(model):
        yield from graph.node
    for function in model.functions:
        yield from function.node


def all_graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    pending = [model.graph]
    while pending:
        graph = pending.pop()
        yield graph
        pending += (inner for node in graph.node for inner in subgraphs(node))


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def default_opset(model: onnx.ModelProto) -> int | None:
    return next((o.version for o in model.opset_import if o.domain in {"", "ai.onnx"}), None)


def _not_onnx(path: Path, head: bytes) -> FetchError:
    kind = next((kind for magic, kind in _OTHER_FORMATS.items() if head.startswith(magic)), None)
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        kind = "a web page, saved in place of the download"
    elif kind is None and all(byte >= 32 or byte in b"\t\r\n" for byte in head):
        kind = f"text; to sweep the models that it lists, write @{path.name}"
    cause = f"it is {kind}" if kind else "it does not parse as a ModelProto with a graph"
    return FetchError(f"{path.name} is not an ONNX model: {cause}", stage="parse")


def _without_weights(data: mmap.mmap, start: int, end: int, route: tuple[int, ...]) -> bytes:
    """Copy a message, following `route`'s fields down to tensors and leaving out their data."""
    kept = bytearray()
    while start < end:
        number, wire, body, stop = _field(data, start, end)
        if route and number == route[0] and wire == _BYTES and stop - body > _WEIGHT_BYTES:
            inner = _without_weights(data, body, stop, route[1:])
            kept += _encode_varint(number << 3 | _BYTES) + _encode_varint(len(inner)) + inner
        elif route or number not in _TENSOR_DATA:
            kept += data[start:stop]
        start = stop
    return bytes(kept)


def _field(data: mmap.mmap, start: int, end: int) -> tuple[int, int, int, int]:
    """The number and wire type of the field at `start`, and where its body starts and stops."""
    tag, body = _varint(data, start, end)
    wire = tag & 7
    if wire == _VARINT:
        stop = _varint(data, body, end)[1]
    elif wire == _BYTES:
        length, body = _varint(data, body, end)
        stop = body + length
    elif wire in {_FIXED32, _FIXED64}:
        stop = body + (4 if wire == _FIXED32 else 8)
    else:
        raise DecodeError
    if tag < 8:
        raise DecodeError
    if stop > end:
        raise _CutOff
    return tag >> 3, wire, body, stop


def _varint(data: mmap.mmap, position: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise _CutOff
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise DecodeError


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])

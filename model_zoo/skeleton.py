"""A model's skeleton: its graph without the data of its weights."""

import copy
import mmap
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from model_zoo.errors import FetchError
from model_zoo.settings import WeightStripper

_DATA_FIELDS = (
    *("raw_data", "float_data", "double_data", "string_data"),
    *("int32_data", "int64_data", "uint64_data"),
)
_LARGE = 4096
"""Data of fewer bytes, or typed values, stays: shape inference reads small tensors."""

_IR_VERSION_TAG = b"\x08"
"""Every writer of ONNX starts a file with field 1, the IR version."""

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint",
    b"\x1f\x8b": "a gzip file; a zoo tarball's name ends in .tar.gz",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
}


def read_skeleton(path: Path, strip_weights: WeightStripper = bytes) -> onnx.ModelProto:
    """The model, in which large tensors have their type and shape but no data.

    With the default `strip_weights` the whole file is in memory for a moment. See `Settings`.
    """
    refuse_stand_ins(path)
    with path.open("rb") as file:
        # The mapping closes with its last view, which an exception's traceback may still hold.
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    head = bytes(data[:256])
    try:
        model = onnx.ModelProto.FromString(strip_weights(data))
    except DecodeError:
        if not head.startswith(_IR_VERSION_TAG):
            raise _not_onnx(path, head) from None
        message = f"{path.name} is cut off (truncated) or damaged: its {len(data)} bytes do not "
        raise FetchError(message + "hold a whole model", stage="parse") from None
    if not model.HasField("graph"):
        raise _not_onnx(path, head)
    for tensor in all_tensors(model):
        _drop_large_data(tensor)
    # protobuf frees a message's memory only as a whole, so the cleared data goes with `model`.
    return copy.deepcopy(model)


def _drop_large_data(tensor: onnx.TensorProto) -> None:
    for field in _DATA_FIELDS:
        if len(getattr(tensor, field)) >= _LARGE:
            tensor.ClearField(field)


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


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Initializers, and tensors that are attributes of nodes."""
    for graph in all_graphs(model):
        yield from graph.initializer
    for node in all_nodes(model):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def values_read(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and the outer values that its subgraphs use."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {port.name for port in graph.input} | {each.name for each in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in values_read(inner)]
        yield from (name for name in [*used, *(p.name for p in graph.output)] if name not in own)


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

"""Stored test data, in each layout that the zoo has used."""

import pickle
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from model_zoo.archives import ALLOWANCE, MAX_EXPANSION
from model_zoo.errors import FetchError
from model_zoo.model import Array, Feed, Model, Value, declared_dtype, declared_shape, fits
from model_zoo.skeleton import refuse_stand_ins

_DATA_SET = re.compile(r"test_data(?:_set)?_?(\d*)(?:\.npz)?")
_DAMAGE = (DecodeError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class DataSet:
    name: str
    feed: Feed
    outputs: dict[str, Value]
    """By name, those of the model's outputs that were stored."""


def data_set_paths(folder: Path) -> list[Path]:
    found = {
        path: int(match[1] or 0)
        for path in folder.glob("test_data*")
        if (match := _DATA_SET.fullmatch(path.name)) and (path.suffix or any(path.glob("*.pb")))
    }
    return sorted(found, key=lambda path: (found[path], path))


def data_sets(model: Model) -> list[DataSet]:
    """Every stored data set, in numerical order, with its tensors bound to the model's names."""
    paths = data_set_paths(model.data_folder) if model.data_folder else []
    sets = []
    for path in paths:
        try:
            data = _read_folder(path, model) if path.is_dir() else _read_npz(path, model)
            _check_feed(data.feed, model)
        except (*_DAMAGE, pickle.UnpicklingError, OSError) as error:
            raise FetchError(f"the test data in {path.name} is unusable: {error}") from None
        sets.append(data)
    return sets


def _read_folder(folder: Path, model: Model) -> DataSet:
    graph = model.skeleton.graph
    inputs, outputs = _numbered(folder, "input"), _numbered(folder, "output")
    feed = _bind_files(inputs, _input_order(model, len(inputs)), graph.input)
    return DataSet(folder.name, feed, _bind_files(outputs, graph.output, graph.output))


def _numbered(folder: Path, kind: str) -> list[Path]:
    pattern = re.compile(rf"{kind}_?(\d*)\.pb")
    found = {
        path: int(m[1] or 0) for path in folder.iterdir() if (m := pattern.fullmatch(path.name))
    }
    return sorted(found, key=found.__getitem__)


def _input_order(model: Model, count: int) -> Sequence[onnx.ValueInfoProto]:
    """The inputs that unnamed tensors belong to. Old models also list their weights as inputs."""
    required = model.required_inputs
    return required if count <= len(required) else model.skeleton.graph.input


def _bind_files(
    paths: Sequence[Path],
    in_order: Sequence[onnx.ValueInfoProto],
    ports: Sequence[onnx.ValueInfoProto],
) -> dict[str, Value]:
    """Bind by the tensors' own names if they all name different ports, else by position."""
    if len(paths) > len(ports):
        raise ValueError(f"{paths[-1].name} is one more than the model has ({len(ports)})")
    by_name = {port.name: port for port in ports}
    contents = [_content(path) for path in paths]
    names = [_name_in(content, by_name) for content in contents]
    named = [by_name[name] for name in dict.fromkeys(names) if name is not None]
    bound = named if len(named) == len(paths) else in_order
    values = {}
    for path, content, port in zip(paths, contents, bound, strict=False):
        try:
            values[port.name] = _decode(content, port.type)
        except _DAMAGE as error:
            raise ValueError(f"{path.name} is cut off or not a tensor ({error})") from None
    return values


def _content(path: Path) -> bytes:
    if path.stat().st_size:  # An absent optional is stored as no bytes at all.
        refuse_stand_ins(path)
    return path.read_bytes()


def _name_in(content: bytes, ports: dict[str, onnx.ValueInfoProto]) -> str | None:
    for proto in (onnx.TensorProto, onnx.SequenceProto):  # An optional's name is a sequence's.
        try:
            name: str = proto.FromString(content).name
        except DecodeError:
            continue
        if name in ports:
            return name
    return None


def _decode(content: bytes, declared: onnx.TypeProto) -> Value:
    if declared.HasField("sequence_type"):
        return list(numpy_helper.to_list(onnx.SequenceProto.FromString(content)))
    if declared.HasField("optional_type"):
        present: Value = numpy_helper.to_optional(onnx.OptionalProto.FromString(content))
        return present
    tensor = onnx.TensorProto.FromString(content)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("its data is in another file")
    return numpy_helper.to_array(tensor)


def _read_npz(path: Path, model: Model) -> DataSet:
    refuse_stand_ins(path)
    with zipfile.ZipFile(path) as archive:
        limit = max(ALLOWANCE, MAX_EXPANSION * path.stat().st_size)
        if sum(member.file_size for member in archive.infolist()) > limit:
            raise FetchError(f"{path.name} expands beyond the limit for its size", "limit")
        inputs, outputs = _stacked(archive, "inputs"), _stacked(archive, "outputs")
    feed = _bind_stack(inputs, model.required_inputs)
    return DataSet(path.name, feed, _bind_stack(outputs, model.skeleton.graph.output))


class _ArraysOnly(pickle.Unpickler):
    """NumPy pickles tensors of unequal shapes. This rebuilds arrays and can call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy":
            if name == "_reconstruct":
                return lambda *_: np.empty(0, np.int8)
            if name == "ndarray":
                return None  # Only ever an argument of `_reconstruct`.
            if name == "dtype":
                return _plain_dtype
        raise pickle.UnpicklingError(f"it holds pickled code ({module}.{name}), which is not run")


def _plain_dtype(code: str, *_: object) -> np.dtype[Any]:
    if not re.fullmatch(r"[biufcOSU]\d+", code):
        raise pickle.UnpicklingError(f"it holds pickled records ({code!r}), not tensors")
    return np.dtype(code, copy=True)


def _stacked(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(f"{name}.npy") as file:
        version = np.lib.format.read_magic(file)
        if version == (1, 0):
            dtype = np.lib.format.read_array_header_1_0(file)[2]
        else:
            dtype = np.lib.format.read_array_header_2_0(file)[2]
        if dtype.hasobject:
            return np.asarray(_ArraysOnly(file, encoding="latin1").load())
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)


def _bind_stack(stack: Array, ports: Sequence[onnx.ValueInfoProto]) -> dict[str, Value]:
    """The first axis counts the tensors, unless a model's only tensor was saved as it is."""
    alone = len(ports) == 1 and len(declared_shape(ports[0].type) or ()) == stack.ndim
    tensors = [stack] if alone and stack.dtype != object else list(np.atleast_1d(stack))
    if len(tensors) > len(ports):
        raise ValueError(f"it has {len(tensors)} tensors where the model has {len(ports)}")
    # Stacking gave the tensors one common dtype.
    return {
        port.name: np.asarray(tensor, declared_dtype(port.type))
        for port, tensor in zip(ports, tensors, strict=False)
    }


def _check_feed(feed: Feed, model: Model) -> None:
    for port in model.required_inputs:
        if port.name not in feed and not port.type.HasField("optional_type"):
            raise ValueError(f"it has no tensor for input {port.name!r}")
        value = feed.get(port.name)
        if not isinstance(value, np.ndarray):
            continue
        dtype, shape = declared_dtype(port.type), declared_shape(port.type)
        if dtype is not None and value.dtype != dtype:
            raise ValueError(f"input {port.name!r} is {value.dtype}, but the model takes {dtype}")
        if not fits(value.shape, shape):
            raise ValueError(f"input {port.name!r} has shape {value.shape}, not {shape}")

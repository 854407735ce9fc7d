"""A model's inputs and outputs, and how they map to the tensors of its graph.

A tensor is one array. A sequence is two: all of its elements in one vector, and an int64 table
with a row for each, holding its rank and then its sizes, filled up with ones to `MAX_RANK`. An
optional is a boolean scalar, then its content, or a stand-in where it has none. An output tensor
whose rank only a run decides is a sequence of one. A map is a vector of keys and a vector of
values. A sequence of maps shares one vector of keys, and has a row of values for each map.
"""

import fnmatch
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, TypeAlias

import numpy as np

from compiler.errors import Category, Error, Stage
from compiler.ir.types import I64, STRING, Array, DType
from compiler.locks import cached_property

MAX_RANK = 8
"""The most axes that an element of a packed sequence has."""

Adopt: TypeAlias = Callable[[str, Any], Any]
"""Given an input's name and value, a tensor with a `dtype` and a `shape` that stands for the value
in a run. It gives None for a value that is to be read as a NumPy array."""


class Kind(StrEnum):
    TENSOR = "tensor"
    SEQUENCE = "sequence"
    OPTIONAL = "optional"
    OPTIONAL_SEQUENCE = "optional sequence"
    MAP = "map"
    MAP_SEQUENCE = "sequence of maps"

    @property
    def is_optional(self) -> bool:
        return self in (Kind.OPTIONAL, Kind.OPTIONAL_SEQUENCE)

    @property
    def is_sequence(self) -> bool:
        return self in (Kind.SEQUENCE, Kind.OPTIONAL_SEQUENCE)


@dataclass(frozen=True)
class Port:
    """An input or an output. For a sequence, `dtype` and `shape` describe its elements."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None
    """A string names a size that is not fixed. None: the rank is not known either."""
    kind: Kind = Kind.TENSOR
    required: bool = True
    """False for an input that has an initializer as its default."""
    key_dtype: DType | None = None
    """The type of a map's keys. `dtype` is that of its values."""

    @property
    def is_packed(self) -> bool:
        """Whether the graph holds it as a vector and a table."""
        return self.kind.is_sequence or self.shape is None

    @cached_property
    def is_plain(self) -> bool:
        """Whether the graph holds it as one tensor."""
        return self.kind is Kind.TENSOR and not self.is_packed

    @property
    def parts(self) -> int:
        """How many of the graph's parameters or results stand for it."""
        return self.kind.is_optional + 1 + (self.is_packed or self.key_dtype is not None)

    @cached_property
    def _fixed_axes(self) -> list[tuple[int, int]]:
        return [(axis, size) for axis, size in enumerate(self.shape or ()) if isinstance(size, int)]


@dataclass(frozen=True, eq=False)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    defaults: dict[str, Array] = field(default_factory=dict)
    frozen: tuple[str, ...] = ()
    """Weights that the file lists among its inputs, and that were compiled in."""

    def arguments(self, feed: Mapping[str, Any], adopt: Adopt) -> list[Any]:
        """One array, or one result of `adopt`, for each parameter of the graph."""
        if type(feed) is not dict or feed.keys() != self._input_names:
            self._check_names(feed)
        arrays: list[Any] = []
        for port in self.inputs:
            given = feed[port.name] if port.name in feed else self.defaults.get(port.name)
            if port.is_plain:
                arrays.append(_tensor(port, given, adopt))
                continue
            if port.key_dtype is not None:
                arrays += _entries(port, given)
                continue
            if port.kind.is_optional:
                arrays.append(np.array(given is not None))
                given = _stand_in(port) if given is None else given
            arrays += _pack(port, given) if port.kind.is_sequence else [_tensor(port, given, adopt)]
        return arrays

    def results(self, arrays: list[Any]) -> list[Any]:
        """The model's outputs, from the graph's. Only plain tensors may still be on a device."""
        if self._has_plain_outputs:
            return arrays
        rest = iter(arrays)
        return [_result(port, rest) for port in self.outputs]

    def positions(self, pattern: str) -> dict[str, int]:
        """For each required tensor that a name or a pattern matches, its parameter's number."""
        starts = itertools.accumulate((port.parts for port in self.inputs), initial=0)
        return {
            port.name: start
            for port, start in zip(self.inputs, starts, strict=False)
            if port.is_plain and port.name not in self.defaults
            if port.name == pattern or fnmatch.fnmatchcase(port.name, pattern)
        }

    @cached_property
    def _input_names(self) -> set[str]:
        return {port.name for port in self.inputs}

    @cached_property
    def _has_plain_outputs(self) -> bool:
        return all(port.is_plain for port in self.outputs)

    def _check_names(self, feed: Mapping[str, Any]) -> None:
        if not isinstance(feed, Mapping):
            raise _refusal(f"inputs are given as a dict by name, not as a {type(feed).__name__}")
        names = [port.name for port in self.inputs]
        for name in feed:
            if name in names:
                continue
            if name in self.frozen:
                raise _refusal(
                    f"{name!r} was compiled in as a weight; name it in `shapes` to feed it"
                )
            raise _refusal(f"the model has no input {name!r}; its inputs are {names}")
        for port in self.inputs:
            if port.required and not port.kind.is_optional and port.name not in feed:
                raise _refusal(f"input {port.name!r} is missing")


def _refusal(message: str, category: Category = Category.SHAPE) -> Error:
    return Error(category, message, stage=Stage.RUN)


def _tensor(port: Port, given: Any, adopt: Adopt) -> Any:
    array = given if type(given) is np.ndarray else adopt(port.name, given)
    if array is None or (array is given and (array.dtype != port.dtype or port.dtype == STRING)):
        array = _host_array(port, given)
    elif array.dtype != port.dtype:
        raise _wrong_type(port, array.dtype)
    if array.shape != port.shape:
        _check_shape(port, array.shape)
    return array


def _wrong_type(port: Port, dtype: DType) -> Error:
    message = f"input {port.name!r} must be {port.dtype.name}, not {dtype.name}"
    return _refusal(message, Category.UNSUPPORTED_TYPE)


def _host_array(port: Port, given: Any) -> Array:
    try:
        foreign = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
        array = np.from_dlpack(given) if foreign else np.asarray(given)
        if port.dtype == STRING and array.dtype.kind in "OSUT":
            texts = [t.decode() if isinstance(t, bytes) else t for t in array.ravel().tolist()]
            if not all(isinstance(text, str) for text in texts):
                raise ValueError("not every element is a string")
            return np.array(texts, STRING).reshape(array.shape)
        # Python's own numbers have no width, so they take the port's.
        if not hasattr(given, "dtype") and _is_kindred(array, port.dtype):
            return np.asarray(given, port.dtype)
    except (ValueError, TypeError, OverflowError, BufferError) as error:
        raise _refusal(
            f"input {port.name!r} is not an array of {port.dtype.name}: {error}"
        ) from None
    if array.dtype.newbyteorder("=") != port.dtype and array.dtype != port.dtype:
        raise _wrong_type(port, array.dtype)
    return array.astype(port.dtype, copy=False)


def _is_kindred(array: Array, dtype: DType) -> bool:
    kinds = "b" if dtype.kind == "b" else "iuf" if "float" in dtype.name else "iu"
    return array.size == 0 or (dtype != STRING and array.dtype.kind in kinds)


def _check_shape(port: Port, shape: tuple[int, ...]) -> None:
    if port.shape is None:
        return
    if len(shape) != len(port.shape):
        wanted = f"{len(port.shape)} axes, as in {list(port.shape)}"
        raise _refusal(f"input {port.name!r} must have {wanted}, but its shape is {list(shape)}")
    for axis, size in port._fixed_axes:
        if shape[axis] != size:
            raise _refusal(f"axis {axis} of input {port.name!r} must be {size}, not {shape[axis]}")


def _stand_in(port: Port) -> Any:
    if port.kind.is_sequence:
        return []
    shape = [size if isinstance(size, int) else 0 for size in port.shape or ()]
    return np.full(shape, "", STRING) if port.dtype == STRING else np.zeros(shape, port.dtype)


def _pack(port: Port, given: Any) -> list[Array]:
    if not isinstance(given, list | tuple):
        raise _refusal(f"input {port.name!r} must be a list of arrays")
    elements = [_host_array(port, element) for element in given]
    table = np.ones((len(elements), 1 + MAX_RANK), I64)
    for row, element in zip(table, elements, strict=True):
        _check_shape(port, element.shape)
        if element.ndim > MAX_RANK:
            message = f"an element of input {port.name!r} has over {MAX_RANK} axes"
            raise _refusal(message, Category.LIMIT)
        row[: 1 + element.ndim] = (element.ndim, *element.shape)
    return [np.concatenate([np.empty(0, port.dtype), *(e.ravel() for e in elements)]), table]


def _entries(port: Port, given: Any) -> list[Array]:
    if not isinstance(given, Mapping):
        raise _refusal(f"input {port.name!r} must be a dict")
    assert port.key_dtype is not None
    keys = _host_array(
        replace(port, dtype=port.key_dtype), list(given) or np.empty(0, port.key_dtype)
    )
    values = _host_array(port, list(given.values()) or np.empty(0, port.dtype))
    if not keys.shape == values.shape == (len(given),):
        raise _refusal(f"the keys and the values of input {port.name!r} must be scalars")
    return [keys, values]


def _result(port: Port, arrays: Iterator[Any]) -> Any:
    if port.key_dtype is not None:
        keys, rows = next(arrays).tolist(), np.atleast_2d(next(arrays)).tolist()
        maps = [dict(zip(keys, row, strict=True)) for row in rows]
        return maps[0] if port.kind is Kind.MAP else maps
    present = bool(next(arrays)) if port.kind.is_optional else True
    if not port.is_packed:
        content = next(arrays)
    else:
        elements = _unpack(next(arrays), next(arrays))
        content = elements if port.kind.is_sequence else elements[0]
    return content if present else None


def _unpack(data: Array, table: Array) -> list[Array]:
    elements, start = [], 0
    for rank, *sizes in table.tolist():
        count = math.prod(sizes)
        elements.append(data[start : start + count].reshape(sizes[:rank]))
        start += count
    return elements

"""Reading protobuf's wire format, for the two things that its decoder cannot do: leaving weights
where they lie, and saying where a file ends too soon."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from compiler.frontend.external import OWN_FILE

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_RAW_DATA = TensorProto.DESCRIPTOR.fields_by_name["raw_data"]
_DATA_FIELDS = [
    field
    for field in TensorProto.DESCRIPTOR.fields
    if field.name.endswith("_data") and not field.message_type
]
_SMALLEST_LEFT = 4096
_DEEPEST = 100


class _Field(NamedTuple):
    number: int
    wire_type: int
    start: int
    payload: int
    end: int


def _fields(data: memoryview, position: int, end: int) -> Iterator[_Field]:
    """The last one reaches past `end` where the data is cut off or makes no sense."""
    while position < end:
        start = position
        tag, position = _read_varint(data, position)
        if tag & 7 == _LENGTH_DELIMITED:
            length, position = _read_varint(data, position)
        elif tag & 7 == _VARINT:
            length = _read_varint(data, position)[1] - position
        else:
            length = _FIXED_WIDTHS.get(tag & 7, len(data))
        yield _Field(tag >> 3, tag & 7, start, position, position + length)
        position += length


def _read_varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    return value, len(data) + 1


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def without_weights(data: memoryview) -> bytes:
    """The model, in which each large tensor is external data at its place in `data`."""
    return _stripped(data, 0, len(data), ModelProto.DESCRIPTOR, _DEEPEST, {_RAW_DATA: _reference})


def without_tensor_data(data: memoryview) -> bytes:
    """The model, in which each large tensor has only its name, type and shape."""
    if any(field.number == 0 or field.end > len(data) for field in _fields(data, 0, len(data))):
        raise DecodeError  # Stripping would copy all of a file that is cut off.
    dropped = dict.fromkeys(_DATA_FIELDS, lambda _: b"")
    return _stripped(data, 0, len(data), ModelProto.DESCRIPTOR, _DEEPEST, dropped)


def _stripped(
    data: memoryview,
    start: int,
    end: int,
    message: Any,
    depth: int,
    replacements: Mapping[Any, Callable[[_Field], bytes]],
) -> bytes:
    parts: list[bytes | memoryview] = []
    for field in _fields(data, start, end):
        if field.number == 0:
            break
        large = field.wire_type == _LENGTH_DELIMITED and field.end - field.payload >= _SMALLEST_LEFT
        declared = (
            message.fields_by_number.get(field.number) if large and field.end <= end else None
        )
        if declared in replacements:
            new = replacements[declared](field)
        elif declared is not None and declared.message_type is not None and depth:
            inner = _stripped(
                data, field.payload, field.end, declared.message_type, depth - 1, replacements
            )
            new = _varint(field.number << 3 | _LENGTH_DELIMITED) + _varint(len(inner)) + inner
        else:
            continue
        parts += [data[start : field.start], new]
        start = field.end
    return b"".join([*parts, data[start:end]])


def _reference(field: _Field) -> bytes:
    tensor = TensorProto()
    tensor.external_data.add(key=OWN_FILE, value=f"{field.payload} {field.end}")
    return tensor.SerializeToString()


def damage(data: memoryview) -> str:
    """Why `data` does not decode, as far as its outermost fields tell."""
    for field in _fields(data, 0, len(data)):
        declared = ModelProto.DESCRIPTOR.fields_by_number.get(field.number)
        expected = (
            _VARINT if declared and declared.type == declared.TYPE_INT64 else _LENGTH_DELIMITED
        )
        if field.start == 0 and (field.number, field.wire_type) != (1, _VARINT):
            return "is not an ONNX model"
        if field.payload <= len(data) and (declared is None or field.wire_type != expected):
            return "is damaged, or is not an ONNX model"
        if field.end > len(data):
            return f"is cut off: it has {len(data)} bytes of at least {field.end}"
    return "is damaged, or nests graphs deeper than protobuf reads"

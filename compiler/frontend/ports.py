"""The model's inputs and outputs: from what the file declares to ports and graph parameters."""

import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from onnx import ModelProto, TypeProto, ValueInfoProto

from compiler.errors import Category, Error
from compiler.frontend import limits, packing
from compiler.frontend.containers import Item, Listed, Maps, Maybe, Packed
from compiler.frontend.node import invalid
from compiler.frontend.parser import text_of
from compiler.frontend.tensors import dtype_of
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim, Symbol
from compiler.ir.graph import Value, expect
from compiler.ir.signature import MAX_RANK, Kind, Port
from compiler.ir.types import BOOL, I64, Array, TensorType

Shapes: TypeAlias = Mapping[str, Sequence[int | str | None]]
"""Sizes by input. None, -1 or a name leaves an axis symbolic, which pins only the rank."""

UNNAMED = "?"

_FEW_DEFAULTS = 4
_SMALL_DEFAULTS = 1 << 14


@dataclass
class Inputs:
    ports: list[Port] = field(default_factory=list)
    params: list[Value] = field(default_factory=list)
    items: dict[str, Item] = field(default_factory=dict)
    defaults: dict[str, Array] = field(default_factory=dict)
    frozen: list[str] = field(default_factory=list)

    def namesakes(self) -> list[list[Symbol]]:
        """The groups of axes, from more than one input, to which the file gives one name."""
        groups: dict[str, list[tuple[str, Symbol]]] = defaultdict(list)
        for port, item in zip(self.ports, self.items.values(), strict=True):
            if isinstance(item, Value):
                for name, size in zip(port.shape or (), item.shape, strict=True):
                    if isinstance(name, str) and name != UNNAMED and isinstance(size, Symbol):
                        groups[name].append((port.name, size))
        spanning = [group for group in groups.values() if len(dict(group)) > 1]
        return [[symbol for _, symbol in group] for group in spanning]


def read_inputs(
    b: Builder, model: ModelProto, constants: Mapping[str, Array], shapes: Shapes
) -> Inputs:
    declared = model.graph.input
    names = [text_of(each.name) for each in declared]
    for name in shapes:
        expect(name in names, f"`shapes` names {name!r}, which is not one of the inputs {names}")
    overridable = _defaults_are_meant(model, constants)
    inputs = Inputs()
    for name, info in zip(names, declared, strict=True):
        default = constants.get(info.name)
        if default is not None and not overridable and name not in shapes:
            inputs.frozen.append(name)
            continue
        port = _input_port(name, info, default, shapes.get(name))
        inputs.ports.append(port)
        inputs.items[info.name] = _parameters(b, port, inputs.params)
        if default is not None:
            inputs.defaults[name] = default.copy()
    return inputs


def _defaults_are_meant(model: ModelProto, constants: Mapping[str, Array]) -> bool:
    """Whether initializers that are also inputs stay inputs.

    Before IR version 4 every weight had to be listed, and many exporters still list them all.
    Weights must be constants for a program to be fast, so only few or small ones stay inputs.
    """
    sizes = [constants[each.name].size for each in model.graph.input if each.name in constants]
    return model.ir_version >= 4 and (len(sizes) <= _FEW_DEFAULTS or sum(sizes) <= _SMALL_DEFAULTS)


def declared_port(name: str, declared: TypeProto) -> Port:
    if declared.HasField("map_type"):
        value = declared_port(name, declared.map_type.value_type)
        return Port(name, value.dtype, (), Kind.MAP, key_dtype=dtype_of(declared.map_type.key_type))
    optional = declared.HasField("optional_type")
    declared = declared.optional_type.elem_type if optional else declared
    sequence = declared.HasField("sequence_type")
    declared = declared.sequence_type.elem_type if sequence else declared
    if not declared.HasField("tensor_type"):
        if held := declared.WhichOneof("value"):
            what = held.removesuffix("_type").replace("_", " ")
            raise Error(
                Category.UNSUPPORTED_TYPE, f"{name!r} holds a {what}, which is not supported"
            )
        raise invalid(f"{name!r} has no type")
    tensor = declared.tensor_type
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else text_of(dim.dim_param) or UNNAMED
        for dim in tensor.shape.dim
    )
    try:
        dtype = dtype_of(tensor.elem_type)
    except Error as error:
        raise Error(error.category, f"the type of {name!r}: {error.message}") from None
    return Port(name, dtype, shape if tensor.HasField("shape") else None, _kind(optional, sequence))


def _kind(optional: bool, sequence: bool) -> Kind:
    return next(k for k in Kind if (k.is_optional, k.is_sequence) == (optional, sequence))


def _input_port(
    name: str, info: ValueInfoProto, default: Array | None, pins: Sequence[int | str | None] | None
) -> Port:
    port = declared_port(name, info.type)
    if default is not None:
        if default.dtype != port.dtype or port.kind is not Kind.TENSOR:
            raise invalid(f"input {name!r} and its initializer differ in type")
        shape = (UNNAMED,) * default.ndim if port.shape is None else port.shape
        fits = len(shape) == default.ndim and all(
            isinstance(a, str) or a == b for a, b in zip(shape, default.shape, strict=True)
        )
        port = replace(port, shape=shape if fits else default.shape, required=False)
    if pins is not None:
        port = replace(port, shape=_pinned(port, pins))
    message = f"the model does not give the rank of input {name!r}: give its shape in `shapes`"
    expect(port.shape is not None or port.kind.is_sequence, message)
    limits.check_shape(port.shape or (), f"input {name!r}")
    return port


def _pinned(port: Port, pins: Sequence[int | str | None]) -> tuple[int | str, ...]:
    try:
        wanted = [n if n is None or isinstance(n, str) else operator.index(n) for n in pins]
    except TypeError:
        wanted = None
    if (
        wanted is None
        or isinstance(pins, str)
        or any(isinstance(n, int) and n < -1 for n in wanted)
    ):
        raise Error(Category.SHAPE, f"{pins!r} is not a shape, for input {port.name!r}")
    declared = (UNNAMED,) * len(wanted) if port.shape is None else port.shape
    message = f"input {port.name!r} has {len(declared)} axes, and `shapes` gives it {len(wanted)}"
    expect(len(declared) == len(wanted), message)
    shape = list(declared)
    for axis, (size, pin) in enumerate(zip(declared, wanted, strict=True)):
        if isinstance(size, str):
            shape[axis] = size if pin is None or pin in (-1, "") else pin
        elif isinstance(pin, int) and pin not in (-1, size):
            message = f"axis {axis} of input {port.name!r} is {size} in the model, not {pin}"
            raise Error(Category.SHAPE, message)
    return tuple(shape)


def _parameters(b: Builder, port: Port, params: list[Value]) -> Item:
    """Adds the port's tensors to `params`, in the order of `Signature.arguments`."""
    subject = f"input {port.name!r}"
    if port.key_dtype is not None:
        entries = Symbol(f"the number of entries in {subject}")
        params += (Value(TensorType(each, (entries,))) for each in (port.key_dtype, port.dtype))
        return Maps(*params[-2:])
    content: Value | Packed
    if port.kind.is_sequence:
        data = Value(TensorType(port.dtype, (Symbol(f"the number of values in {subject}"),)))
        table = Value(TensorType(I64, (Symbol(f"the length of {subject}"), 1 + MAX_RANK)))
        ranks = range(MAX_RANK + 1) if port.shape is None else [len(port.shape)]
        content = Packed(data, table, frozenset(ranks))
    else:
        shape: list[Dim] = [
            size if isinstance(size, int) else Symbol(f"axis {axis} of {subject}")
            for axis, size in enumerate(port.shape or ())
        ]
        content = Value(TensorType(port.dtype, tuple(shape)))
    flags = [Value(TensorType(BOOL, ()))] if port.kind.is_optional else []
    params += [*flags, *packing.tensors_of(b, content)]
    return Maybe(b.read(flags[0])[0], content) if flags else content


def output_port(info: ValueInfoProto, item: Item, any_rank: bool) -> Port:
    """An output's type and sizes are the computed ones. Only the names of symbolic sizes come from
    the file."""
    content = packing.content_of(item)
    if isinstance(content, Maps):
        expect(content is item, "an optional map is not supported", Category.UNSUPPORTED_TYPE)
        kind = Kind.MAP if content.values.rank == 1 else Kind.MAP_SEQUENCE
        return Port(text_of(info.name), content.dtype, (), kind, key_dtype=content.keys.dtype)
    sequence = isinstance(content, Listed | Packed) and not any_rank
    port = Port(text_of(info.name), content.dtype, None, _kind(isinstance(item, Maybe), sequence))
    if not isinstance(content, Value):
        return port
    names = [text_of(dim.dim_param) or UNNAMED for dim in info.type.tensor_type.shape.dim]
    names = names if len(names) == content.rank else [UNNAMED] * content.rank
    pairs = zip(content.shape, names, strict=True)
    return replace(port, shape=tuple(n if isinstance(n, int) else name for n, name in pairs))

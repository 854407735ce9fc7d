"""Graphs, plans and dimensions as JSON.

Plain values stand for themselves, and a tuple is a list. Anything else is a row of one table, and
is named by `{"@": row}`. A row is a kind and its fields, and names only earlier rows, so sharing
survives and nothing nests deeply. Arrays and code are sections of the file, named by number.

A dataclass is stored under its name with its fields' names. Those names are therefore part of the
format: a new field needs a default, and a renamed one needs a new version and an entry in
`upgrades`.
"""

import dataclasses
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from compiler.frontend.registry import operators
from compiler.ir.dims import Compound, Expr, Function, Symbol, bounds, nested_compounds, terms_of
from compiler.ir.dims.expr import from_terms
from compiler.ir.graph import Node, Primitive, Value
from compiler.ir.types import STRING, Array
from compiler.plan import STATUS, Buffer, Kernel

Json: TypeAlias = Any
Section: TypeAlias = bytes | Array | Buffer
"""Code, a constant, or a weight whose contents are on a device."""

_MODULES = (
    "compiler.saved.compiled",
    "compiler.errors",
    "compiler.ir.graph",
    "compiler.ir.types",
    "compiler.plan",
    "compiler.ir.signature",
    "compiler.targets",
    "compiler.toolchains.toolchain",
)


@cache
def _classes() -> dict[str, type]:
    """All that a file can make: the dataclasses and enums of these modules and the primitives'."""

    def family(cls: type) -> Iterator[type]:
        children: list[type] = cls.__subclasses__()
        for child in children:
            yield child
            yield from family(child)

    operators()  # Loads the importers, some of which bring a primitive of their own.
    modules = {*_MODULES, *(each.__module__ for each in family(Primitive))}
    classes: dict[str, type] = {}
    for module in sorted(name for name in modules if name.startswith("compiler.")):
        for cls in vars(sys.modules[module]).values():
            is_own = isinstance(cls, type) and cls.__module__ == module
            if is_own and (dataclasses.is_dataclass(cls) or issubclass(cls, Enum)):
                first = classes.setdefault(cls.__name__, cls)
                assert first is cls, f"{first} and {cls} would be saved under one name"
    return classes


class Encoder:
    def __init__(self, weights: Collection[Buffer]) -> None:
        self.rows: list[Json] = []
        self.sections: list[Section] = []
        self._weights = weights
        # Keeping each object keeps its id from being used again.
        self._known: dict[object, tuple[object, Json]] = {}

    def encode(self, item: object) -> Json:
        if item is None or type(item) in (bool, int, float, str):
            return item
        if type(item) is tuple:
            return [self.encode(each) for each in item]
        key = (item,) if isinstance(item, Expr | np.dtype | Kernel) else id(item)
        if key not in self._known:
            self._add(key, item, self._row(item))
        return self._known[key][1]

    def _add(self, key: object, item: object, row: Json) -> None:
        self._known[key] = item, {"@": len(self.rows)}
        self.rows.append(row)

    def _section(self, section: Section) -> int:
        self.sections.append(section)
        return len(self.sections) - 1

    def _row(self, item: object) -> Json:
        encode = self.encode
        match item:
            case Symbol():
                return ["symbol", item.name, *bounds(item)]
            case Compound():
                for inner in nested_compounds(item, lambda each: (each,) in self._known):
                    encode(inner)
                return ["compound", item.function.value, encode(item.operands), *bounds(item)]
            case Expr():
                return ["sum", encode(tuple(terms_of(item)))]
            case np.dtype():
                return ["dtype", item.name]
            case np.ndarray() if item.dtype == STRING:
                return ["strings", item.shape, encode(tuple(item.ravel().tolist()))]
            case np.ndarray():
                return self._array_row(item)
            case np.generic():
                return ["scalar", encode(np.asarray(item))]
            case bytes():
                return ["code", self._section(item)]
            case dict():
                return ["dict", encode(tuple(item.items()))]
            case Buffer() if item is STATUS:
                return ["status"]
            case Buffer() if item in self._weights:
                return ["weight", encode(item.dtype), item.shape, self._section(item)]
            case Value():
                return ["value", encode(item.type)]
            case Node():
                return ["node", *encode((item.op, item.inputs, item.outputs, item.origin))]
            case Kernel():
                return self._class_row(dataclasses.replace(item, source=""))
        return self._class_row(item)

    def _array_row(self, array: Array) -> Json:
        """A broadcast constant is stored once."""
        stored = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
        return ["array", self.encode(array.dtype), stored.shape, self._section(stored), array.shape]

    def _class_row(self, item: Any) -> Json:
        name = type(item).__name__
        cls = _classes().get(name)
        if cls is not type(item):
            raise TypeError(f"a {name} cannot be saved")
        if isinstance(item, Enum):
            return ["enum", name, item.name]
        fields = (each.name for each in dataclasses.fields(cls) if each.init)
        return ["object", name, {field: self.encode(getattr(item, field)) for field in fields}]


class Decoder:
    def __init__(self, rows: Sequence[Json], section: Callable[[int], memoryview]) -> None:
        self._section = section
        self._items: list[Any] = []
        for kind, *fields in rows:
            self._items.append(self._item(kind, *map(self.decode, fields)))

    def decode(self, data: Json) -> Any:
        if isinstance(data, list):
            return tuple([self.decode(each) for each in data])
        if not isinstance(data, dict):
            return data
        if "@" in data:
            # An upgrade writes a row that it adds in place of the row's number.
            row = data["@"]
            return self._items[row] if isinstance(row, int) else self._item(*self.decode(row))
        return {name: self.decode(each) for name, each in data.items()}

    def _item(self, *row: Any) -> Any:
        match row:
            case "symbol", name, low, high:
                return Symbol(name, low, high)
            case "compound", function, operands, low, high:
                return Compound.of(Function(function), operands, low, high)
            case "sum", terms:
                return from_terms({tuple(sorted(m, key=lambda a: a.serial)): c for m, c in terms})
            case "dtype", name:
                return np.dtype(name)
            case "strings", shape, texts:
                return np.array(texts, STRING).reshape(shape)
            case "array", dtype, stored_shape, section, shape:
                stored = np.frombuffer(self._section(section), dtype).reshape(stored_shape)
                return np.broadcast_to(stored, shape)
            case "scalar", array:
                return array[()]
            case "code", section:
                return bytes(self._section(section))
            case "dict", items:
                return dict(items)
            case ("status",):
                return STATUS
            case "weight", dtype, shape, section:
                contents = np.frombuffer(self._section(section), dtype).reshape(shape)
                return Buffer(dtype, shape, contents)
            case "value", tensor_type:
                return Value(tensor_type)
            case "node", op, inputs, outputs, origin:
                node = Node(op, inputs, outputs, origin)
                for value in outputs:
                    value.node = node
                return node
            case "enum", name, member:
                return getattr(_classes()[name], "__members__")[member]  # noqa: B009
            case "object", name, fields:
                return _classes()[name](**fields)
        raise ValueError(f"unknown row {row[0]!r}")

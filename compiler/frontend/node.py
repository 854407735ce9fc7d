"""An ONNX node as its importer sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

from onnx import AttributeProto, GraphProto, TypeProto, helper
from onnx.defs import OpSchema

from compiler.errors import Category, Error
from compiler.frontend import tensors
from compiler.frontend.containers import Item, describe
from compiler.frontend.domains import MICROSOFT
from compiler.frontend.external import ExternalData
from compiler.ir import dims
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Origin, Value
from compiler.ir.types import Array, DType

_T = TypeVar("_T")


def invalid(message: str) -> Error:
    """The node breaks a rule of ONNX. The importer's caller adds which node it is."""
    return Error(Category.INVALID_MODEL, message)


def attributed(error: Error, origin: Origin | None) -> Error:
    """`error`, naming `origin` as its place unless it has one."""
    if origin and not error.operator:
        error.operator, error.node = origin.operator, origin.name
    return error


def unsupported(message: str) -> Error:
    """The node is valid, but asks for something that the compiler does not do."""
    return Error(Category.UNSUPPORTED_ATTRIBUTE, message)


@dataclass(frozen=True)
class Inline:
    """An importer returns this to say that the node's outputs are those of one of its subgraphs."""

    attribute: str


class Context(Protocol):
    """What an importer may ask of the translation that it is part of."""

    def decide(self, condition: Dim) -> bool: ...

    def require(self, value: Dim, wanted: int, message: str) -> None: ...

    def call(
        self, attribute: str, b: Builder, arguments: Sequence[Item], iteration: Dim
    ) -> list[Item]: ...

    @property
    def occasion(self) -> Sequence[Dim | str]:
        """What tells this run of the node from its others: the iteration of each loop around it,
        and the name of each call of a function."""


@dataclass(frozen=True)
class Node:
    """Where ONNX has a schema for the operator, the number and the types of the inputs and the
    attributes have been checked against it, and `attributes` includes its defaults.

    Each attribute getter takes a default for what the schema leaves open. Without one, a missing
    attribute is the model's error.
    """

    operator: str
    name: str
    opset: int
    """The model's version of this operator's domain."""
    items: Sequence[Item | None]
    """The inputs, None where one is left out."""
    outputs: Sequence[str]
    attributes: Mapping[str, AttributeProto]
    external: ExternalData
    decoded: dict[str, Array]
    context: Context
    schema: OpSchema | None

    # Inputs and outputs.

    def item(self, index: int) -> Item:
        item = self.items[index] if index < len(self.items) else None
        if item is None:
            formals = self.schema.inputs if self.schema else []
            name = f" ({formals[index].name})" if index < len(formals) else ""
            raise invalid(f"input {index}{name} is required")
        return item

    def input(self, index: int) -> Value:
        item = self.item(index)
        if not isinstance(item, Value):
            raise invalid(f"input {index} must be a tensor, not {describe(item)}")
        return item

    def optional(self, index: int) -> Value | None:
        given = index < len(self.items) and self.items[index] is not None
        return self.input(index) if given else None

    def inputs(self, count: int | None = None) -> list[Value]:
        """The first `count` inputs, or all; each is required."""
        return [self.input(index) for index in range(len(self.items) if count is None else count)]

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])

    def part(self, *inputs: Value | None, **attributes: Any) -> "Node":
        """One of the standard nodes that a fused node stands for, to hand to its importer."""
        listed = {name: helper.make_attribute(name, value) for name, value in attributes.items()}
        return replace(self, items=inputs, attributes=listed, schema=None)

    # Control flow.

    def decide(self, condition: Dim) -> bool:
        """Whether a dimension that is 0 or 1 is 1. Use it only where a rank depends on it.

        If only a run can tell, the program branches, and this node is imported once for each
        answer. So are the nodes after it, until their results agree in rank again.
        """
        return self.context.decide(condition)

    def case(self, value: Dim, candidates: Sequence[int], what: str) -> int:
        """`value` as an integer. A symbolic one is decided among `candidates`."""
        if isinstance(value, int):
            return value
        possible = [n for n in candidates if dims.is_equal(value, n) is not False]
        if not possible:
            raise Error(Category.SHAPE, f"{what} is {value}, and must be one of {list(candidates)}")
        for candidate in possible[:-1]:
            if self.decide(dims.if_equal(value, candidate)):
                return candidate
        self.context.require(value, possible[-1], f"{what} is none of {possible}")
        return possible[-1]

    def call(
        self, attribute: str, b: Builder, arguments: Sequence[Item], iteration: Dim
    ) -> list[Item]:
        """The outputs of a loop's body, built with `b`."""
        return self.context.call(attribute, b, arguments, iteration)

    # Attributes.

    def has(self, name: str) -> bool:
        return name in self.attributes

    def integer(self, name: str, default: int | None = None) -> int:
        found = self._find(name, AttributeProto.INT)
        return found.i if found else _given(name, default)

    def positive(self, name: str) -> int:
        """An integer attribute that counts something."""
        if (count := self.integer(name)) < 1:
            raise invalid(f"{name} is {count}, and must be positive")
        return count

    def flag(self, name: str, default: bool = False) -> bool:
        """ONNX Runtime's own operators disagree on what any number but 0 and 1 means."""
        value = self.integer(name, default)
        if value not in (0, 1) and self.schema and self.schema.domain == MICROSOFT:
            raise invalid(f"{name} is {value}, and must be 0 or 1")
        return bool(value)

    def number(self, name: str, default: float | None = None) -> float:
        found = self._find(name, AttributeProto.FLOAT)
        return found.f if found else _given(name, default)

    def text(self, name: str, default: str | None = None) -> str:
        found = self._find(name, AttributeProto.STRING)
        return found.s.decode(errors="replace") if found else _given(name, default)

    def choice(self, name: str, choices: Mapping[str, _T], default: str | None = None) -> _T:
        """What `choices` has for a string attribute."""
        return choices[self.one_of(name, *choices, default=default)]

    def one_of(self, name: str, *choices: str, default: str | None = None) -> str:
        text = self.text(name, default)
        if text not in choices:
            raise unsupported(f"{name} is {text!r}, not one of {', '.join(choices)}")
        return text

    def integers(self, name: str, default: Sequence[int] | None = None) -> tuple[int, ...]:
        found = self._find(name, AttributeProto.INTS)
        return tuple(found.ints if found else _given(name, default))

    def numbers(self, name: str, default: Sequence[float] | None = None) -> tuple[float, ...]:
        found = self._find(name, AttributeProto.FLOATS)
        return tuple(found.floats if found else _given(name, default))

    def texts(self, name: str, default: Sequence[str] | None = None) -> tuple[str, ...]:
        if found := self._find(name, AttributeProto.STRINGS):
            return tuple(text.decode(errors="replace") for text in found.strings)
        return tuple(_given(name, default))

    def dtype(self, name: str, default: DType | None = None) -> DType:
        """An integer attribute that numbers an element type. 0 counts as left out."""
        code = self.integer(name, 0)
        return tensors.dtype_of(code) if code else _given(name, default)

    def array(self, name: str) -> Array:
        """A tensor attribute, dense or sparse."""
        found = _given(name, self._find(name, AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR))
        if name not in self.decoded:
            self.decoded[name] = (
                tensors.decode(found.t, self.external)
                if found.type == AttributeProto.TENSOR
                else tensors.decode_sparse(found.sparse_tensor, self.external)
            )
        # Only constants may stay views of the model's file; a primitive would keep its array.
        return self.decoded[name] if self.operator == "Constant" else self.decoded[name].copy()

    def graph(self, name: str) -> GraphProto:
        """A subgraph attribute, for reading what it declares. Use `call` to build its nodes."""
        return _given(name, self._find(name, AttributeProto.GRAPH)).g

    def type_proto(self, name: str) -> TypeProto:
        return _given(name, self._find(name, AttributeProto.TYPE_PROTO)).tp

    def _find(self, name: str, *kinds: Any) -> AttributeProto | None:
        found = self.attributes.get(name)
        if found is not None and found.type not in kinds:
            wanted, given = map(AttributeProto.AttributeType.Name, (kinds[0], found.type))
            raise invalid(f"attribute {name!r} must be {wanted}, not {given}")
        return found


def _given(name: str, value: _T | None) -> _T:
    if value is None:
        raise invalid(f"attribute {name!r} is required")
    return value

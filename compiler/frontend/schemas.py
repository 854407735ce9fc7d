"""The rules that ONNX's schema of an operator sets for its nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache

import onnx.defs
from onnx import AttributeProto, NodeProto, TensorProto
from onnx.defs import OpSchema

from compiler.errors import Category, Error
from compiler.frontend.containers import Item, Maps, Maybe
from compiler.frontend.node import invalid
from compiler.frontend.tensors import code_of
from compiler.ir.graph import Value
from compiler.ir.types import DType

_EARLY = ("LayerNormalization", "ThresholdedRelu")
"""Runtimes took these before they were standard, so models use them in older opsets."""


@dataclass(frozen=True)
class _Formal:
    name: str
    variable: str | None
    """The type variable. Inputs that share one must have the same type."""
    types: frozenset[str]
    required: bool


class Schema:
    """An `OpSchema`, with what each node needs of it read out once."""

    def __init__(self, proto: OpSchema) -> None:
        self.proto = proto
        determinism = proto.node_determinism  # type: ignore[attr-defined]
        self.is_deterministic: bool = determinism == OpSchema.NodeDeterminism.Deterministic
        declared = proto.attributes
        self.defaults = {n: a.default_value for n, a in declared.items() if a.default_value.type}
        self._kinds = {name: int(each.type) for name, each in declared.items()}  # type: ignore[call-overload]
        self._required = [name for name, attribute in declared.items() if attribute.required]
        self._inputs = proto.min_input, proto.max_input
        self._outputs = proto.min_output, proto.max_output
        self._formals = [
            _Formal(
                each.name,
                each.type_str if each.is_homogeneous else None,
                frozenset(each.types),
                each.option != OpSchema.FormalParameterOption.Optional,
            )
            for each in proto.inputs
        ]

    def check_node(self, node: NodeProto, attributes: Mapping[str, AttributeProto]) -> None:
        _check_count("inputs", len(node.input), *self._inputs)
        _check_count("outputs", len(node.output), *self._outputs)
        for formal, name in zip(self._formals, node.input, strict=False):
            if formal.required and not name and self.proto.name not in ("Resize", "Loop"):
                raise invalid(f"input {formal.name!r} is required")
        for name, attribute in attributes.items():
            kind = self._kinds.get(name)
            if kind is None and not str(name).startswith("__"):
                version = f"{self.proto.name}-{self.proto.since_version}"
                raise invalid(f"{version} has no attribute {name!r}")
            if kind is not None and kind != attribute.type:
                wanted, given = map(AttributeProto.AttributeType.Name, (kind, attribute.type))
                raise invalid(f"attribute {name!r} must be {wanted}, not {given}")
        for name in self._required:
            if name not in attributes and name != "consumed_inputs":
                raise invalid(f"attribute {name!r} is required")

    def check_types(self, items: Sequence[Item | None]) -> None:
        bound: dict[str, str] = {}
        for index, item in enumerate(items):
            if item is None:
                continue
            formal, given = self._formals[min(index, len(self._formals) - 1)], _type_name(item)
            if given not in formal.types and f"optional({given})" not in formal.types:
                version = f"{self.proto.name}-{self.proto.since_version}"
                raise invalid(f"input {formal.name!r} of {version} cannot be a {given}")
            if formal.variable and bound.setdefault(formal.variable, given) != given:
                other = bound[formal.variable]
                raise invalid(f"input {formal.name!r} is a {given}, and must match a {other}")


def _check_count(what: str, count: int, least: int, most: int) -> None:
    if not least <= count <= most:
        limit = f"at least {least}" if count < least else f"at most {most}"
        raise invalid(f"the number of {what} is {count}, and must be {limit}")


def _type_name(item: Item) -> str:
    if isinstance(item, Maybe):
        return f"optional({_type_name(item.content)})"
    if isinstance(item, Maps):
        name = f"map({_element_name(item.keys.dtype)},tensor({_element_name(item.dtype)}))"
        return name if item.values.rank == 1 else f"seq({name})"
    name = f"tensor({_element_name(item.dtype)})"
    return name if isinstance(item, Value) else f"seq({name})"


@cache
def _element_name(dtype: DType) -> str:
    return TensorProto.DataType.Name(code_of(dtype)).lower()


_ADDED: dict[tuple[str, str], Schema] = {}


def add_schema(proto: OpSchema) -> None:
    """Declares an operator that ONNX does not define. ONNX's own registry is left alone."""
    _ADDED[proto.domain, proto.name] = Schema(proto)


@lru_cache(maxsize=4096)
def find_schema(domain: str, name: str, opset: int) -> Schema | None:
    """None for an operator that is neither ONNX's nor declared with `add_schema`."""
    if (domain, name) in _ADDED:
        return _ADDED[domain, name]
    if not onnx.defs.has(name, domain):
        return None
    if onnx.defs.has(name, opset, domain):
        return Schema(onnx.defs.get_schema(name, opset, domain))
    first = next(n for n in range(1, 1000) if onnx.defs.has(name, n, domain))
    if name == "MeanVarianceNormalization":
        # Its experimental forerunner had other attributes.
        return None
    if name in _EARLY:
        return find_schema(domain, name, first)
    message = f"the operator first appears in opset {first}, and the model has opset {opset}"
    raise Error(Category.INVALID_MODEL, message)

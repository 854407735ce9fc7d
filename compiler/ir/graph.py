"""Graphs in SSA form, and what every primitive must define."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self, TypeAlias

from compiler.errors import Category, Error
from compiler.ir.dims import Bindings, Dim, Expr, Symbol, symbols_of
from compiler.ir.types import Array, DType, Shape, TensorType
from compiler.locks import cached_property

Types: TypeAlias = Sequence[TensorType]
Arrays: TypeAlias = Sequence[Array]


@dataclass(frozen=True)
class Primitive:
    """An operation with its attributes. Equal primitives on the same inputs give equal results."""

    host_only: ClassVar[bool] = False
    """Whether `evaluate` is how it runs on every target. A program reports such operators."""

    def infer(self, inputs: Types) -> Types:
        """The types of the results. Raises `Error` where the inputs do not fit."""
        raise NotImplementedError

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        """The meaning, in NumPy: it is the `ref` target, and constant folding.

        Results may be of a wider type than `infer` says; the caller rounds them.
        """
        raise NotImplementedError

    @property
    def defines(self) -> tuple[Symbol, ...]:
        """The symbols that have a value only once this has run."""
        return ()

    @property
    def regions(self) -> tuple[Graph, ...]:
        return ()

    def with_regions(self, regions: Sequence[Graph]) -> Self:
        return self

    def mentioned_symbols(self) -> frozenset[Symbol]:
        """The symbols in the attributes, and anywhere in the regions."""
        return self._mentioned

    @cached_property
    def _mentioned(self) -> frozenset[Symbol]:
        return symbols_of(*_dims_in([self]))


def _dims_in(attributes: Iterable[object]) -> Iterator[Dim]:
    for attribute in attributes:
        if isinstance(attribute, Expr):
            yield attribute
        elif isinstance(attribute, tuple):
            yield from _dims_in(attribute)
        elif isinstance(attribute, Graph):
            for node in attribute.nodes:
                yield from node.symbols()
        # Most attributes are integers, and `is_dataclass` is slow to say no.
        elif not isinstance(attribute, int) and dataclasses.is_dataclass(attribute):
            yield from _dims_in(getattr(attribute, f.name) for f in dataclasses.fields(attribute))


def expect(condition: bool, message: str, category: Category = Category.SHAPE) -> None:
    """A type rule's check."""
    if not condition:
        raise Error(category, message)


@dataclass(frozen=True, slots=True)
class Origin:
    """The ONNX node that a node came from."""

    operator: str
    name: str
    domain: str = ""

    @property
    def is_cast(self) -> bool:
        """Whether a Cast from here is the model's own, rather than a step of some operator."""
        return self.operator in ("Cast", "CastLike")

    def __str__(self) -> str:
        return f"{self.operator} {self.name!r}" if self.name else self.operator


@dataclass(eq=False, slots=True)
class Value:
    type: TensorType
    node: Node | None = field(default=None, repr=False)
    """None for a parameter."""

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def storage(self) -> DType:
        """The type of its elements wherever it is in memory."""
        return self.type.storage

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def size(self) -> Dim:
        return self.type.size

    @property
    def op(self) -> Primitive | None:
        return self.node.op if self.node else None

    @property
    def origin(self) -> Origin | None:
        return self.node.origin if self.node else None

    @property
    def inputs(self) -> tuple[Value, ...]:
        """The operands of the node that computes it."""
        return self.node.inputs if self.node else ()


@dataclass(eq=False, slots=True)
class Node:
    op: Primitive
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    origin: Origin | None

    @classmethod
    def of(
        cls, op: Primitive, inputs: Sequence[Value], types: Types, origin: Origin | None
    ) -> Node:
        node = cls(op, tuple(inputs), (), origin)
        node.outputs = tuple([Value(each, node) for each in types])
        return node

    def symbols(self) -> frozenset[Symbol]:
        """The symbols that running it needs or defines."""
        shapes = [dim for value in (*self.inputs, *self.outputs) for dim in value.type.shape]
        return self.op.mentioned_symbols() | symbols_of(*shapes)


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run.

    A graph uses no value from outside: a region's captures are its last parameters. Symbols are
    scoped lexically, so a region sees those that were defined before it.
    """

    params: tuple[Value, ...]
    nodes: tuple[Node, ...]
    results: tuple[Value, ...]

    def walk(self) -> Iterator[Node]:
        """Every node, those in regions included."""
        for node in self.nodes:
            yield node
            for region in node.op.regions:
                yield from region.walk()

    def users(self) -> dict[Value, list[Node | None]]:
        """For each value that is used, an entry for each use. None stands for being a result."""
        users: dict[Value, list[Node | None]] = {}
        for node in self.nodes:
            for value in node.inputs:
                users.setdefault(value, []).append(node)
        for value in self.results:
            users.setdefault(value, []).append(None)
        return users

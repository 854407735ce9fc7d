"""What one kernel computes, as an immutable value that is all that code generation may read.

A spec names nothing outside itself. Its tensors are numbered, and of a weight it keeps only the few
facts that decide the code. So the like layers of a model have equal specs, and share one rendering.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from compiler.ir.dims import Dim, Expr, Symbol, substitute
from compiler.ir.gemm import Gemm
from compiler.ir.graph import Node, Primitive, Value
from compiler.ir.indexing import Order
from compiler.ir.primitives import UpdateInPlace
from compiler.ir.text import describe
from compiler.ir.types import TensorType
from compiler.locks import cached_property
from compiler.schedule.addressing import Addressing


@dataclass(frozen=True)
class Input(Primitive):
    """A tensor that is in memory when the kernel starts: dense, and aligned to 16 bytes."""


@dataclass(frozen=True)
class Weight(Input):
    """An input that no kernel writes, and whose contents the compiler knows."""

    scalar: bytes | None = None
    """Its one element, if it has only one. As bytes, NaN equals itself and -0.0 is not 0.0."""
    index_limit: int | None = None
    """For a tensor of indices of which none is negative: a number that is above them all."""
    has_headroom: bool = False
    """For a CPU's 3 x 3 filters: whether four of the elements can be added without overflow."""


class SpecNode(NamedTuple):
    """One value of a kernel. Other nodes name it by its place in `KernelSpec.nodes`."""

    op: Primitive
    inputs: tuple[int, ...]
    type: TensorType
    order: Order
    """The order of its axes in memory or, if it is not stored, the order in which to visit them."""


class Output(NamedTuple):
    node: int
    alias: int | None = None
    """The input whose memory it takes over, which must have the same storage type, shape and order.

    Either the kernel has no anchor and no reduction, and reads that input only at the index that it
    writes; or it is a scatter or an `UpdateInPlace`, and the input is its data.
    """


@dataclass(frozen=True)
class KernelSpec:
    nodes: tuple[SpecNode, ...]
    """Each after its inputs."""
    outputs: tuple[Output, ...]
    """The values that it stores. All have the shape of the first, which is called the root."""
    anchor: int | None = None
    """The node that needs a loop or a template of its own. What follows it is its epilogue."""
    path: tuple[int, ...] = ()
    """The reshapes and transposes between the anchor and the outputs."""
    reduced: int | None = None
    """An operand of a `Reduce`. All the kernel's reductions are over the same rows of its shape."""
    reduced_axes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for node, alias in self.outputs:
            if alias is not None:
                old, new = self.nodes[alias], self.nodes[node]
                is_alike = (old.type, old.order) == (new.type, new.order)
                assert old.op == Input() and is_alike, f"%{node} cannot overwrite %{alias}"

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.nodes, self.outputs))

    @cached_property
    def graph(self) -> "Subgraph":
        return Subgraph(self)

    def with_sizes(self, values: Mapping[Symbol, Dim]) -> "KernelSpec":
        """The spec for the runs in which these symbols have these values."""
        nodes = tuple(
            node._replace(op=_substituted(node.op, values), type=_substituted(node.type, values))
            for node in self.nodes
        )
        return dataclasses.replace(self, nodes=nodes)

    def __str__(self) -> str:
        lines = []
        for number, node in enumerate(self.nodes):
            operands = ", ".join(f"%{each}" for each in node.inputs)
            line = (
                f"%{number}: {node.type} order {list(node.order)} = {describe(node.op)} {operands}"
            )
            lines.append(line.rstrip() + "  # anchor" * (number == self.anchor))
        for output in self.outputs:
            over = "" if output.alias is None else f" over %{output.alias}"
            lines.append(f"store %{output.node}{over}")
        return "\n".join(lines)


def _substituted(item: Any, values: Mapping[Symbol, Dim]) -> Any:
    if isinstance(item, Expr):
        return substitute(item, values)
    if isinstance(item, tuple):
        return tuple(_substituted(each, values) for each in item)
    if dataclasses.is_dataclass(item) and not isinstance(item, type):
        fields = (each.name for each in dataclasses.fields(item))
        return dataclasses.replace(
            item, **{x: _substituted(getattr(item, x), values) for x in fields}
        )
    return item


class Subgraph:
    """A spec's nodes as IR values, which are easier to walk. They are its own, and never change."""

    def __init__(self, spec: KernelSpec) -> None:
        values: list[Value] = []
        nodes: list[Node] = []
        for each in spec.nodes:
            nodes.append(Node.of(each.op, [values[at] for at in each.inputs], [each.type], None))
            values += nodes[-1].outputs
        self.numbers = {value: number for number, value in enumerate(values)}
        self.inputs = tuple(value for value in values if isinstance(value.op, Input))
        self.nodes = tuple(node for node in nodes if not isinstance(node.op, Input))
        self.outputs = tuple(values[each.node] for each in spec.outputs)
        self.aliases = {
            values[x.node]: values[x.alias] for x in spec.outputs if x.alias is not None
        }
        self.root = root = self.outputs[0]
        self.stored = root.inputs[1] if isinstance(root.op, UpdateInPlace) else root
        """The value whose every element the kernel stores."""
        self.anchor = None if spec.anchor is None else nodes[spec.anchor]
        self.path = tuple(values[at] for at in spec.path)
        self.reduced = None if spec.reduced is None else values[spec.reduced]
        self.reduced_axes = spec.reduced_axes
        orders = {value: node.order for value, node in zip(values, spec.nodes, strict=True)}
        self.layouts = Addressing(orders, set(self.inputs))

    @property
    def is_empty(self) -> bool:
        """Whether it is known to have no results. A reshape to open sizes may hide that."""
        anchored = self.anchor.outputs[:1] if self.anchor and self.path else ()
        return any(0 in value.shape for value in (self.root, *anchored))

    @property
    def gemm(self) -> Gemm:
        """The anchor, which must be a contraction, as a GEMM."""
        assert self.anchor is not None
        return Gemm(self.anchor)

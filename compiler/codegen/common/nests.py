"""Kernels that are a loop nest over their outputs: maps, pooling, and reductions over rows.

The work is cut into units. A unit is a vector of lanes along the axis that is innermost in memory
or, where that axis is reduced, one row. `gpu/nests` and `cpu/nests` say who takes which units.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self

from compiler.codegen.expressions.accumulators import Accumulator
from compiler.codegen.expressions.body import Body, Scope, Term
from compiler.codegen.expressions.context import KernelContext
from compiler.codegen.expressions.elements import Elements
from compiler.codegen.expressions.function import Function
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.indexing import Index, unflatten
from compiler.ir.types import Shape
from compiler.schedule.spec import Subgraph


@dataclass(frozen=True)
class IterationSpace:
    """The axes that a nest loops over, in the order of memory and without those of size 1."""

    shape: Shape
    outer: tuple[int, ...]
    row: tuple[int, ...]
    """The axes that are reduced."""
    innermost: int | None
    """The axis along which the lanes run."""

    @classmethod
    def of(cls, graph: Subgraph) -> Self:
        leader, reduced = graph.reduced or graph.root, graph.reduced_axes
        shape = (graph.reduced or graph.stored).shape
        axes = [axis for axis in graph.layouts.orders[leader] if shape[axis] != 1]
        return cls(
            shape,
            tuple(axis for axis in axes if axis not in reduced),
            tuple(axis for axis in axes if axis in reduced),
            axes[-1] if axes else None,
        )

    def sizes(self, axes: tuple[int, ...]) -> list[Dim]:
        return [self.shape[axis] for axis in axes]

    @property
    def row_length(self) -> Dim:
        return dims.product(self.sizes(self.row))

    @property
    def inner_size(self) -> Dim:
        return 1 if self.innermost is None else self.shape[self.innermost]

    @property
    def lanes_along_row(self) -> bool:
        return self.innermost in self.row


class Nest(ABC):
    def __init__(
        self, context: KernelContext, space: IterationSpace, function: Function | None = None
    ) -> None:
        """With `function`, it is a part of that kernel, and has none of its own."""
        self.graph, self.space = context.graph, space
        architecture = context.architecture
        self.function = function or Function(architecture, any_size=not architecture.is_gpu)
        self.body = Body(self.function)
        self.elements = Elements(context, self.body)
        self.elements.reduce = self._reduce
        self._outer: Index = ()

    @property
    def kind(self) -> str:
        if self.graph.anchor:
            return "pool" if isinstance(self.graph.anchor.op, p.WindowReduce) else "direct"
        return "reduce" if self.graph.reduced else "map"

    def unit(self, scope: Scope, outer: Index) -> None:
        """Writes the code of one unit, given its index on the outer axes."""
        self.elements.scope, self._outer = scope, outer
        if self.space.row and self.graph.root.shape == self.space.shape:
            with self.along_row(scope) as (inner, at):
                self.elements.store_outputs(inner, self._index(outer, at))
        else:
            with self.once_for_row(scope) as inner:
                self.elements.store_outputs(inner, self._index(outer, 0))

    @abstractmethod
    def along_row(
        self, scope: Scope, accumulator: Accumulator | None = None
    ) -> AbstractContextManager[tuple[Scope, Dim]]:
        """A loop over the unit's row, which may add to `accumulator`, and the position in it."""

    @abstractmethod
    def once_for_row(self, scope: Scope) -> AbstractContextManager[Scope]:
        """A scope that only one of the threads that share a row enters."""

    @abstractmethod
    def row_total(self, accumulator: Accumulator) -> Term:
        """The reduction of the whole row, after a loop from `along_row`."""

    def _index(self, outer: Index, in_row: Dim) -> Index:
        space = self.space
        along = unflatten(in_row, space.sizes(space.row))
        placed = dict(zip((*space.outer, *space.row), (*outer, *along), strict=True))
        return tuple(placed.get(axis, 0) for axis in range(len(space.shape)))

    def _reduce(self, value: Value) -> Term:
        assert isinstance(value.op, p.Reduce)
        accumulator = Accumulator(self.body, self.elements.scope, value.op.op, value.dtype)
        with self.along_row(self.elements.scope, accumulator) as (inner, at):
            accumulator.add(inner, self.elements.at(value.inputs[0], self._index(self._outer, at)))
        return self.row_total(accumulator)

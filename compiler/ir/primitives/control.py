"""Primitives that the host runs: checks, reads of sizes, and control flow."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Self

import numpy as np

from compiler.errors import Category, Error
from compiler.ir.dims import Bindings, Dim, Symbol, bounds, is_at_most, is_equal, symbols_of
from compiler.ir.evaluate import bind_shape, evaluate
from compiler.ir.graph import Arrays, Graph, Primitive, Types, expect
from compiler.ir.types import Array, TensorType


class Relation(Enum):
    EQUAL = "is not"
    AT_MOST = "exceeds"
    BROADCASTS = "does not broadcast to"

    def holds(self, left: Dim, right: Dim) -> bool | None:
        if self is Relation.AT_MOST:
            return is_at_most(left, right)
        equal = is_equal(left, right)
        if self is Relation.EQUAL or equal:
            return equal
        one = is_equal(left, 1)
        return True if one else False if one is False and equal is False else None


@dataclass(frozen=True)
class Require(Primitive):
    """Stops the run unless a relation between dimensions holds. It is never dead code."""

    left: Dim
    relation: Relation
    right: Dim
    message: str = dataclasses.field(compare=False)
    category: Category = Category.SHAPE

    def infer(self, inputs: Types) -> Types:
        return []

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        if not self.relation.holds(sizes(self.left), sizes(self.right)):
            raise self.failure(sizes)
        return []

    def failure(self, sizes: Bindings) -> Error:
        text = f"{self.message}: {sizes(self.left)} {self.relation.value} {sizes(self.right)}"
        causes = sorted(symbols_of(self.left, self.right), key=lambda symbol: symbol.serial)
        if causes:
            text += " (" + ", ".join(f"{symbol} is {sizes(symbol)}" for symbol in causes) + ")"
        return Error(self.category, text)


@dataclass(frozen=True)
class Fail(Primitive):
    """Stops the run. It stands in a region that is an error only when it is reached."""

    category: Category
    message: str

    def infer(self, inputs: Types) -> Types:
        return []

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        raise Error(self.category, self.message)


@dataclass(frozen=True)
class Read(Primitive):
    """Binds a symbol to each element of an integer or boolean tensor."""

    symbols: tuple[Symbol, ...]

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return self.symbols

    def infer(self, inputs: Types) -> Types:
        expect(inputs[0].size == len(self.symbols), "needs one symbol for each element")
        return []

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        for symbol, element in zip(self.symbols, inputs[0].ravel().tolist(), strict=True):
            low, high = bounds(symbol)
            if not low <= element <= high:
                raise Error(Category.SHAPE, f"{symbol} is {element}, outside {low} to {high}")
            sizes.bind(symbol, int(element))
        return []


@dataclass(frozen=True)
class If(Primitive):
    """Runs `then` if `condition` is not zero, else `otherwise`. Both take all of the inputs.

    Where the branches' results differ on an axis, `types` has a symbol of `fresh` there.
    """

    condition: Dim
    then: Graph
    otherwise: Graph
    types: tuple[TensorType, ...]
    fresh: tuple[Symbol, ...]

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return self.fresh

    @property
    def regions(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    def with_regions(self, regions: Sequence[Graph]) -> Self:
        return dataclasses.replace(self, then=regions[0], otherwise=regions[1])

    def infer(self, inputs: Types) -> Types:
        return self.types

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return evaluate(self.then if sizes(self.condition) else self.otherwise, inputs, sizes)


@dataclass(frozen=True)
class Loop(Primitive):
    """Runs `body` at most `trips` times, with `iteration` counting from zero.

    The inputs, like the body's parameters, are `carried` values and then captures. The body
    returns whether to go on, the next carried values, and values to stack. The results are the
    last carried values and the stacks.

    An axis of a carried value that changes between iterations is a symbol of `fresh`, the same one
    in the body's parameter and in `types`. So is the length of the stacks where it is not known
    ahead, and an axis of a stacked value that the body decides; with no iteration that is 0.
    """

    trips: Dim
    iteration: Symbol
    body: Graph
    carried: int
    types: tuple[TensorType, ...]
    fresh: tuple[Symbol, ...]

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return self.fresh

    @property
    def regions(self) -> tuple[Graph, ...]:
        return (self.body,)

    def with_regions(self, regions: Sequence[Graph]) -> Self:
        return dataclasses.replace(self, body=regions[0])

    def infer(self, inputs: Types) -> Types:
        return self.types

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        state, captures = inputs[: self.carried], inputs[self.carried :]
        stacks: list[list[Array]] = [[] for _ in self.types[self.carried :]]
        for iteration in range(sizes(self.trips)):
            sizes.bind(self.iteration, iteration)
            for declared, array in zip(self.types, state, strict=False):
                bind_shape(self.fresh, declared.shape, array.shape, sizes)
            proceed, *results = evaluate(self.body, [*state, *captures], sizes)
            state = results[: self.carried]
            for stack, array in zip(stacks, results[self.carried :], strict=True):
                expect(not stack or stack[0].shape == array.shape, "a scan output changes shape")
                stack.append(array)
            if not proceed:
                break
        stacked = zip(stacks, self.types[self.carried :], strict=True)
        return [*state, *(np.stack(s) if s else self._empty(t, sizes) for s, t in stacked)]

    def _empty(self, stack: TensorType, sizes: Bindings) -> Array:
        return np.empty([0 if n in self.fresh else sizes(n) for n in stack.shape], stack.dtype)

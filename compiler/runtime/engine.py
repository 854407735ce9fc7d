"""What a `Program` runs on, and the `ref` target, which is the simplest such thing."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.errors import Category, Error
from compiler.ir.dims import Bindings, Symbol, bounds
from compiler.ir.evaluate import evaluate
from compiler.ir.graph import Graph
from compiler.ir.types import Array, Shape
from compiler.plan import Buffer, Launch
from compiler.runtime.gpu import Gpu


class Engine(ABC):
    gpu: Gpu | None = None
    host_reads = 0

    @abstractmethod
    def run(self, arguments: Sequence[Any], on_device: Sequence[bool] | None = None) -> list[Any]:
        """If an argument is on a GPU, the results that `on_device` marks stay there.

        A cache that is updated in place always stays, and does not count as such an argument.
        """

    def profile(self, arguments: Sequence[Any]) -> list[tuple[Launch, float]]:
        self.run(arguments)
        return []

    def to_device(self, array: Array) -> Any:
        return array

    def weights(self) -> Sequence[Buffer]:
        return ()

    def contents(self, weight: Buffer) -> Array:
        raise KeyError(weight)


class Parameters:
    """Binds the symbols in the shapes of a graph's parameters."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self._axes = [
            (position, axis, dim, *bounds(dim))
            for position, shape in enumerate(shapes)
            for axis, dim in enumerate(shape)
            if isinstance(dim, Symbol)
        ]

    def bind(self, arguments: Sequence[Any]) -> Bindings:
        sizes = Bindings()
        for position, axis, symbol, low, high in self._axes:
            size = arguments[position].shape[axis]
            if not low <= size <= high:
                raise Error(Category.LIMIT, f"{symbol} is {size}, outside {low} to {high}")
            sizes.values[symbol] = size
        return sizes


class Interpreter(Engine):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._parameters = Parameters([value.shape for value in graph.params])

    def run(self, arguments: Sequence[Any], on_device: Sequence[bool] | None = None) -> list[Any]:
        results = evaluate(self._graph, arguments, self._parameters.bind(arguments))
        # A result may be a view of an input, of a weight or of another result.
        return [np.array(result, order="C") for result in results]


class Unrunnable(Engine):
    """Holds the weights of a program for a card that is not there, so that it can be saved."""

    def __init__(self, target: str, contents: dict[Buffer, Array]) -> None:
        self._target = target
        self._contents = contents

    def run(self, arguments: Sequence[Any], on_device: Sequence[bool] | None = None) -> list[Any]:
        kind = self._target.partition(":")[0]
        message = f"{self._target} only compiles; to run, use the target {kind} on such a card"
        raise Error(Category.DEVICE, message)

    def weights(self) -> Sequence[Buffer]:
        return list(self._contents)

    def contents(self, weight: Buffer) -> Array:
        with np.errstate(all="ignore"):
            return self._contents[weight].astype(weight.dtype, copy=False)

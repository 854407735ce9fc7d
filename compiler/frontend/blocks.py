"""ONNX graphs and function bodies, checked and put in an order in which they can run."""

from __future__ import annotations

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnx import AttributeProto

from compiler.frontend.node import attributed, invalid
from compiler.frontend.registry import Importer
from compiler.frontend.schemas import Schema
from compiler.ir.graph import Origin
from compiler.ir.types import Array


@dataclass(eq=False)
class Operation:
    """What a node does. Nodes that differ only in their names may share one.

    With neither `importer` nor `callee`, its schema's function body defines it.
    """

    operator: str
    opsets: Mapping[str, int] = field(default_factory=dict)
    opset: int = 0
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    subgraphs: dict[str, Block] = field(default_factory=dict)
    schema: Schema | None = None
    importer: Importer | None = None
    callee: Block | None = None
    refused: bool = False
    decoded: dict[str, Array] = field(default_factory=dict)
    """Tensor attributes, so that importing the node again does not copy them again."""


@dataclass(eq=False, slots=True)
class Step:
    """A node."""

    operation: Operation
    origin: Origin | None
    """None inside the function body of a standard operator. Errors there name the calling node."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    def uses(self) -> list[str]:
        names = list(filter(None, self.inputs))
        for block in self.operation.subgraphs.values():
            names += block.free
        return names


class Block:
    def __init__(
        self,
        inputs: Sequence[str],
        constants: Mapping[str, Array],
        steps: Sequence[Step],
        outputs: Sequence[str],
    ) -> None:
        self.inputs, self.constants, self.outputs = tuple(inputs), constants, tuple(outputs)
        producers = _producers(steps, [*inputs, *constants.keys() - set(inputs)])
        self.steps = _ordered(steps, producers)
        self.last_use = {name: i for i, step in enumerate(self.steps) for name in step.uses()}
        self.last_use.update(dict.fromkeys(outputs, len(steps)))
        self.free = [name for name in self.last_use if name not in producers]
        """The names that it takes from the graphs around it."""
        operations = (step.operation for step in steps)
        inner = [b for x in operations for b in (*x.subgraphs.values(), x.callee) if b is not None]
        self.size: int = len(steps) + sum(block.size for block in inner)
        self.depth: int = 1 + max((block.depth for block in inner), default=0)

    def check_closed(self) -> None:
        """Checks a main graph or a function, which has no enclosing graph to take names from."""
        for name in self.free:
            block, user = self, None
            while step := next((step for step in block.steps if name in step.uses()), None):
                user = step.origin
                if name in step.inputs:
                    break
                block = next(x for x in step.operation.subgraphs.values() if name in x.free)
            kind = "input" if step else "output"
            raise attributed(invalid(f"{kind} {name!r} is never defined"), user)


def _producers(steps: Sequence[Step], given: Sequence[str]) -> dict[str, int]:
    """For each name, the position of the step that defines it; -1 for inputs and constants."""
    producers: dict[str, int] = {}
    for name in given:
        if name in producers:
            raise invalid(f"input {name!r} is declared twice")
        producers[name] = -1
    for position, step in enumerate(steps):
        for name in filter(None, step.outputs):
            if name in producers:
                message = f"{name!r} is defined twice; a name may be assigned only once"
                raise attributed(invalid(message), step.origin)
            producers[name] = position
    return producers


def _ordered(steps: Sequence[Step], producers: Mapping[str, int]) -> Sequence[Step]:
    """ONNX asks for sorted nodes, but runtimes sort them, so some exporters do not."""
    needs = [[producers.get(name, -1) for name in step.uses()] for step in steps]
    if all(max(earlier, default=-1) < position for position, earlier in enumerate(needs)):
        return steps
    try:
        order = graphlib.TopologicalSorter(dict(enumerate(needs))).static_order()
        return [steps[position] for position in order if position >= 0]
    except graphlib.CycleError as cycle:
        members = [steps[position] for position in cycle.args[1]]
        shown = " -> ".join(str(step.origin) for step in members[:6])
        error = invalid(f"the graph has a cycle: {shown}{' ...' if len(members) > 6 else ''}")
        raise attributed(error, members[0].origin) from None

"""The float tail of a quantised model: the nodes between its last DequantizeLinear and an output.

A classifier's tail may be empty, or a bias and a Softmax. A detector's decodes boxes. Running the
tail alone shows what a change of one level does, and which levels an output stands for.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import onnx

from farm.verdicts.comparison import widened
from farm.verdicts.engines import Run, open_rounding_nodes
from farm.verdicts.graph_analysis import MOVING, data_dependent, producer
from farm.verdicts.rounding import no_rounding
from model_zoo import Array, Feed, Model

_SHIFTS = frozenset({"Add", "Neg", "Sub"})
_MONOTONIC = _SHIFTS | {"Div", "Exp", "Log", "Mul", "Sigmoid", "Sqrt", "Tanh"}
# Each result of these depends on a few operands. A convolution, for one, is not part of a tail.
_LOCAL = MOVING | _MONOTONIC | {
    "Abs", "Clip", "HardSigmoid", "LeakyRelu", "LogSoftmax", "LpNormalization", "Max", "MaxPool",
    "Min", "Pow", "ReduceMax", "Relu", "Resize", "Softmax", "Softplus",
}  # fmt: skip

_PATTERNS = 8


@dataclass(frozen=True)
class Source:
    """The result of a DequantizeLinear that a tail reads."""

    name: str
    scale: str
    zero_point: str
    removable: bool
    """Whether it directly undoes a QuantizeLinear. Some engines remove such a pair."""

    holds_probabilities: bool
    """Whether it is the quantised result of a Softmax."""


@dataclass(frozen=True)
class Tail:
    model: Model
    output: str
    nodes: Sequence[onnx.NodeProto]
    sources: Sequence[Source]
    variable: frozenset[str]
    """The values that depend on the sources. All other operands are constants or sizes."""

    @classmethod
    def of(cls, model: Model, output: str) -> Self | None:
        """None unless the output is computed from dequantised values alone, by local operators."""
        graph, variable = model.skeleton.graph, data_dependent(model)
        needed, nodes, sources = {output} & variable, [], []
        for node in reversed(graph.node):
            if needed.isdisjoint(node.output):
                continue
            needed.difference_update(node.output)
            if node.op_type in _LOCAL:
                nodes.append(node)
                needed |= variable.intersection(node.input)
            elif source := _as_source(model, node, variable):
                sources.append(source)
            else:
                return None
        if needed or not sources:
            return None
        return cls(model, output, nodes[::-1], sources, variable)

    @property
    def inputs(self) -> set[str]:
        """The values that the reference must supply."""
        read = {name for node in self.nodes for name in node.input if name}
        read.update(name for s in self.sources for name in (s.name, s.scale, s.zero_point))
        return read - {name for node in self.nodes for name in node.output}

    @property
    def _arithmetic(self) -> list[str]:
        return [node.op_type for node in self.nodes if node.op_type not in MOVING]

    @property
    def is_plain(self) -> bool:
        """Whether the output holds the values of one source, at most rearranged."""
        joined = {name for node in self.nodes if node.op_type == "Concat" for name in node.input}
        return len(self.sources) == 1 and not self._arithmetic and joined <= self.variable

    @property
    def is_softmax(self) -> bool:
        """Whether the output is the softmax of one source, to which constants may be added."""
        unshifted = [operator for operator in self._arithmetic if operator not in _SHIFTS]
        return len(self.sources) == 1 and unshifted == self._arithmetic[-1:] == ["Softmax"]

    @property
    def is_monotonic(self) -> bool:
        """Whether two levels never give one result, as they do in a Relu or in x * sigmoid(x)."""
        products = (node for node in self.nodes if node.op_type in ("Mul", "Div"))
        return _MONOTONIC.issuperset(self._arithmetic) and not any(
            node.input[1] in self.variable
            and (node.op_type == "Div" or node.input[0] in self.variable)
            for node in products
        )


def _as_source(model: Model, node: onnx.NodeProto, variable: frozenset[str]) -> Source | None:
    settings = node.input[1:]
    if node.op_type != "DequantizeLinear" or len(settings) < 2 or not all(settings):
        return None
    quantiser, _ = producer(model, node.input[0], MOVING)
    if quantiser is None or not variable.isdisjoint(settings):
        return None
    removable = quantiser.op_type == "QuantizeLinear"
    origin = producer(model, quantiser.input[0], MOVING)[0] if removable else quantiser
    holds_probabilities = origin is not None and origin.op_type.endswith("Softmax")
    return Source(node.output[0], settings[0], settings[1], removable, holds_probabilities)


@dataclass(frozen=True)
class BoundTail:
    """A tail, with the values that the reference gave it for one case."""

    tail: Tail
    values: Mapping[str, Array]

    @classmethod
    def of(cls, tail: Tail | None, values: Mapping[str, Array]) -> Self | None:
        """None unless each source is an fp32 tensor of 8-bit values with one scale."""
        if tail is None or not tail.inputs <= values.keys():
            return None
        for source in tail.sources:
            scale, zero_point = values[source.scale], values[source.zero_point]
            if scale.size != 1 or scale.dtype != np.float32 or not values[source.name].size:
                return None
            if zero_point.dtype not in (np.int8, np.uint8):
                return None
        return cls(tail, {name: values[name] for name in tail.inputs})

    def step(self, source: Source) -> float:
        return abs(float(self.values[source.scale].item()))

    @property
    def largest_constant(self) -> float:
        floats = (t for n, t in self.values.items() if n not in self.tail.variable)
        return max(float(np.abs(t).max(initial=0)) for t in floats if t.dtype.kind == "f")

    def run(self, moves: Mapping[Source, Array], rounding: Feed | None = None) -> Array:
        """The output when each value of these sources moves by this many levels."""
        feed = dict(self.values)
        for source, move in moves.items():
            feed[source.name] = np.asarray(feed[source.name] + move * self.step(source), np.float32)
        if not self.tail.nodes:
            return widened(feed[self.tail.output])
        return widened(
            np.asarray(self._engine(feed | (rounding or no_rounding()))[self.tail.output])
        )

    def jumps(self) -> Array:
        """How far each output moves when the values behind it go up or down by one level."""
        rng, exact = np.random.default_rng(0), self.run({})
        largest, shapes = (
            np.zeros(exact.shape),
            {s: self.values[s.name].shape for s in self.tail.sources},
        )
        for _ in range(_PATTERNS):
            moved = self.run(
                {source: rng.choice([-1, 1], shape) for source, shape in shapes.items()}
            )
            with np.errstate(all="ignore"):
                largest = np.maximum(largest, np.nan_to_num(np.abs(moved - exact), posinf=0))
        return largest

    @cached_property
    def _engine(self) -> Run:
        tail = self.tail
        return open_rounding_nodes(tail.model, tail.nodes, self.values, tail.output)

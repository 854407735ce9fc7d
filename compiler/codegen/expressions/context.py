"""What the code of one kernel is generated from."""

import numpy as np

from compiler.codegen.rendered import FaultSite, TensorRef
from compiler.hardware.architectures import Architecture
from compiler.ir.graph import Value
from compiler.ir.types import BYTES, Array
from compiler.locks import cached_property
from compiler.schedule.spec import KernelSpec, Weight


class KernelContext:
    """A spec and an architecture, with one reference for each of the spec's tensors."""

    def __init__(self, spec: KernelSpec, architecture: Architecture, first_node: int = 0) -> None:
        """In a launch of several specs, their nodes are numbered on from one to the next."""
        self._first_node = first_node
        self.architecture = architecture
        self.graph = spec.graph
        self.layouts = spec.graph.layouts
        self._references: dict[Value, TensorRef] = {}

    def buffer(self, value: Value) -> TensorRef:
        """Where an input or an output is. An output that aliases an input shares its buffer."""
        value = self.graph.aliases.get(value, value)
        if value not in self._references:
            shape = tuple(value.shape[axis] for axis in self.layouts.orders[value])
            number = self._first_node + self.graph.numbers[value]
            self._references[value] = TensorRef(value.storage, shape, number, is_weight(value))
        return self._references[value]

    @cached_property
    def is_quantised(self) -> bool:
        """Whether it is a GPU kernel with bytes in it. Each layer of a quantised model has scales
        and zero points of its own, so like layers share a kernel only if those are arguments."""
        values = self.graph.numbers
        return self.architecture.is_gpu and any(x.dtype in BYTES and x.size != 1 for x in values)

    def share(self, value: Value, buffer: TensorRef) -> None:
        """Says that an input is a tensor of another spec of the launch. They get one pointer."""
        self._references[value] = buffer

    def fault_site(self, value: Value) -> FaultSite:
        return FaultSite(self._first_node + self.graph.numbers[value])


def is_weight(value: Value) -> bool:
    return isinstance(value.op, Weight)


def scalar_weight(value: Value) -> Array | None:
    """The contents of a weight that has one element."""
    if isinstance(value.op, Weight) and value.op.scalar is not None:
        return np.frombuffer(value.op.scalar, value.dtype)
    return None

"""What the generator of a kernel knows of the program around it."""

from dataclasses import dataclass, field

from compiler.codegen.function import Function
from compiler.hardware.architectures import Architecture
from compiler.ir.dims import Dim
from compiler.ir.folding import array_of
from compiler.ir.graph import Origin, Value
from compiler.ir.indexing import Index, offset
from compiler.ir.types import Array
from compiler.plan import Buffer
from compiler.schedule.fusion import Group, is_weight
from compiler.schedule.layouts import Copy, Layouts


@dataclass
class Context:
    architecture: Architecture
    layouts: Layouts
    faults: list[Origin | None]
    """`Plan.faults`, which all regions share."""
    _buffers: dict[Value, Buffer] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for value, source in self.layouts.edges.items():
            contents = weight_of(source)
            self._buffers[source] = Buffer(value.dtype, value.shape, contents)

    def buffer(self, value: Value) -> Buffer:
        """Where a stored value or a weight is."""
        if value not in self._buffers:
            order, contents = self.layouts.orders[value], weight_of(value)
            self._buffers[value] = Buffer(
                value.storage,
                tuple(value.shape[axis] for axis in order),
                None if contents is None else contents.transpose(order),
            )
        return self._buffers[value]

    def edge(self, value: Value) -> Buffer:
        """Where a value is that leaves the kernels."""
        return self.buffer(self.layouts.edges[value])

    def offset(self, value: Value, index: Index) -> Dim:
        return offset(index, value.shape, self.layouts.orders[value])

    def function(self, group: Group, any_size: bool = False) -> Function:
        origins = dict.fromkeys(node.origin for node in reversed(group.nodes) if node.origin)
        return Function(self.architecture, list(origins), any_size)

    def fault(self, origin: Origin | None) -> int:
        self.faults.append(origin)
        return len(self.faults)


def weight_of(value: Value) -> Array | None:
    if not is_weight(value):
        return None
    return array_of(value.inputs[0] if isinstance(value.op, Copy) else value)

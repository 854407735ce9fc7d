"""Turns a fused group into a `KernelSpec` and the tensors that it is applied to."""

from collections.abc import Mapping
from dataclasses import dataclass

import ml_dtypes

from compiler.hardware.architectures import Architecture
from compiler.ir import primitives as p
from compiler.ir.gemm import Gemm
from compiler.ir.graph import Origin, Value
from compiler.ir.indexing import Order
from compiler.ir.types import Array, is_float
from compiler.schedule.fusion import Group
from compiler.schedule.layouts import weight_of
from compiler.schedule.spec import Input, KernelSpec, Output, SpecNode, Weight

_INDEX_OPERANDS: Mapping[type, int] = {p.Take: 1, p.Scatter: 1, p.RoiAlign: 2}
"""Which input of a primitive holds indices that its kernel has to check."""


@dataclass(frozen=True)
class KernelCall:
    spec: KernelSpec
    values: tuple[Value, ...]
    """The graph's value for each node of the spec."""
    origins: tuple[Origin, ...]
    """The ONNX nodes that it computes."""

    @property
    def inputs(self) -> list[Value]:
        pairs = zip(self.values, self.spec.nodes, strict=True)
        return [value for value, node in pairs if isinstance(node.op, Input)]

    @property
    def origin(self) -> Origin | None:
        """The one ONNX node to name in a message about it."""
        anchor = self.spec.anchor
        return (self.outputs[0] if anchor is None else self.values[anchor]).origin

    @property
    def outputs(self) -> list[Value]:
        return [self.values[each.node] for each in self.spec.outputs]


def call_of(group: Group, orders: Mapping[Value, Order], architecture: Architecture) -> KernelCall:
    computed = group.nodes[::-1]
    numbers: dict[Value, int] = {}
    nodes: list[SpecNode] = []
    for node in computed:
        for x in node.inputs:
            if x not in numbers:
                numbers[x] = len(nodes)
                nodes.append(SpecNode(_input(x, group, architecture), (), x.type, orders[x]))
        (value,) = node.outputs
        numbers[value] = len(nodes)
        inputs = tuple(numbers[x] for x in node.inputs)
        nodes.append(SpecNode(node.op, inputs, value.type, orders[value]))
    reduction = group.reduction
    spec = KernelSpec(
        tuple(nodes),
        tuple(_output(value, numbers) for value in group.outputs),
        numbers[group.anchor.outputs[0]] if group.anchor else None,
        tuple(numbers[view] for view in group.path),
        numbers[reduction.inputs[0]] if reduction else None,
        group.rows.axes if reduction and group.rows else (),
    )
    origins = dict.fromkeys(node.origin for node in computed if node.origin)
    return KernelCall(spec, tuple(numbers), tuple(origins))


def _output(value: Value, numbers: Mapping[Value, int]) -> Output:
    is_in_place = isinstance(value.op, p.UpdateInPlace)
    return Output(numbers[value], numbers[value.inputs[0]] if is_in_place else None)


def _input(value: Value, group: Group, architecture: Architecture) -> Input:
    contents = weight_of(value)
    if contents is None:
        return Input()
    return Weight(
        scalar=contents.astype(value.dtype).tobytes() if contents.size == 1 else None,
        index_limit=_index_limit(contents) if _holds_indices(value, group) else None,
        has_headroom=not architecture.is_gpu and _is_filter_with_headroom(value, contents, group),
    )


def _holds_indices(value: Value, group: Group) -> bool:
    return not is_float(value.dtype) and any(
        type(node.op) in _INDEX_OPERANDS and node.inputs[_INDEX_OPERANDS[type(node.op)]] is value
        for node in group.nodes
    )


def _index_limit(indices: Array) -> int | None:
    if not indices.size:
        return 0
    return int(indices.max()) + 1 if indices.min() >= 0 else None


def _is_filter_with_headroom(value: Value, contents: Array, group: Group) -> bool:
    conv = group.anchor
    if conv is None or not isinstance(conv.op, p.Conv) or conv.op.window.size != (3, 3):
        return False
    dtype = Gemm(conv).dtype
    if conv.inputs[1] is not value or not is_float(dtype) or not contents.size:
        return False
    largest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    return max(-float(contents.min()), float(contents.max())) <= largest / 4

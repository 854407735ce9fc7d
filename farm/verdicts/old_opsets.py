"""Rewrites a model from before opset 7, which ONNX Runtime refuses, as the same model at opset 7.

This follows ONNX's changelog and shares no code with the compiler's importer, so that the result
can check it. ONNX's own version converter refuses or breaks many such models.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from model_zoo.skeleton import all_graphs, default_opset

OLDEST_SUPPORTED = 7

_DROPPED_ATTRIBUTES = {"broadcast", "consumed_inputs", "is_test", "output_sequence"}
_BROADCASTING = {"Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"}

Emit = Callable[..., str]
"""Adds a node with that operator, inputs and attributes, and returns the name of its output."""


def is_old(model: onnx.ModelProto) -> bool:
    return (default_opset(model) or OLDEST_SUPPORTED) < OLDEST_SUPPORTED


def upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy at opset 7. A model that is not old is returned as it is."""
    if not is_old(model):
        return model
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    # Inner graphs come first: putting nodes back into a graph copies those that they hold.
    for graph in reversed(list(all_graphs(copy))):
        nodes = [new for node in graph.node for new in _upgraded_node(node)]
        del graph.node[:], graph.value_info[:]
        graph.node.extend(nodes)
    for entry in copy.opset_import:
        if entry.domain in {"", "ai.onnx"}:
            entry.version = OLDEST_SUPPORTED
    return copy


def _upgraded_node(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    if node.domain not in {"", "ai.onnx"}:
        return [node]
    nodes: list[onnx.NodeProto] = []

    def emit(operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{node.output[0]}.upgraded.{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    operator, inputs = node.op_type, list(node.input)
    given = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    attributes = {name: value for name, value in given.items() if name not in _DROPPED_ATTRIBUTES}
    if operator in _BROADCASTING:
        axis = attributes.pop("axis", None)
        if axis is not None and given.get("broadcast"):
            _broadcast_from(axis, operator, inputs, emit)
            nodes[-1].output[:] = node.output
            return nodes
    elif operator == "PRelu":  # It has one slope for each channel.
        _broadcast_from(1, operator, [inputs[0], _reshaped(inputs[1], [-1], emit)], emit)
        nodes[-1].output[:] = node.output
        return nodes
    elif operator == "Reshape" and "shape" in attributes:
        inputs.append(_constant(attributes.pop("shape"), emit))
    elif operator == "Gemm":
        inputs[0] = emit("Flatten", inputs[0], axis=1)
    elif operator == "Concat":
        attributes.setdefault("axis", 1)
    elif operator == "Cast" and isinstance(attributes["to"], bytes):
        attributes["to"] = onnx.TensorProto.DataType.Value(attributes["to"].decode().upper())
    elif operator == "Pad" and "paddings" in attributes:
        attributes["pads"] = attributes.pop("paddings")
    elif operator == "Upsample":
        attributes["scales"] = [1.0, 1.0, *map(attributes.pop, ("height_scale", "width_scale"))]
        if attributes.get("mode") == b"bilinear":
            attributes["mode"] = "linear"
    elif operator == "Dropout" and len(node.output) == 1:
        operator, attributes = "Identity", {}
    return [*nodes, helper.make_node(operator, inputs, node.output, node.name, **attributes)]


def _broadcast_from(axis: int, operator: str, inputs: Sequence[str], emit: Emit) -> None:
    """Lines the second operand up with the first from `axis` on, whatever their ranks.

    NumPy's rule lines up the last axes, and a Transpose with no `perm` makes the first axes last.
    """
    first, second = inputs
    if axis:
        second = emit("Unsqueeze", second, axes=list(range(axis)))
    emit("Transpose", emit(operator, emit("Transpose", first), emit("Transpose", second)))


def _reshaped(name: str, shape: Sequence[int], emit: Emit) -> str:
    return emit("Reshape", name, _constant(shape, emit))


def _constant(numbers: Sequence[int], emit: Emit) -> str:
    return emit("Constant", value=numpy_helper.from_array(np.array(numbers, np.int64)))

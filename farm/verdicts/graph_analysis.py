"""Finds the operators and types in a graph that decide which rule judges an output."""

import re
from collections.abc import Set
from dataclasses import dataclass

import onnx
from onnx import numpy_helper

from farm.verdicts.detection_rows import WIDEST_ROW
from model_zoo import Model
from model_zoo.model import declared_shape
from model_zoo.skeleton import all_nodes, subgraphs

# DequantizeLinear alone and GatherBlockQuantized only unpack weights. No activation is rounded, so
# nothing is amplified.
_QUANTISING = re.compile(r"Quantize(?!d)|QLinear|Integer|^QGemm$|^QAttention$")
_RANDOM = re.compile(r"^Random|^Bernoulli$|^Multinomial$")
_RESHAPES = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_ORDER_KEEPING = _RESHAPES | {"Cast"}
_VALUE_KEEPING = _RESHAPES | {"Transpose"}

MOVING = _VALUE_KEEPING | {
    "Concat", "DepthToSpace", "Expand", "Gather", "Slice", "SpaceToDepth", "Split", "Tile",
}  # fmt: skip
"""Operators that only rearrange values."""

_FEWEST_ROWS = 20

SIZING = frozenset({"Shape", "Size"})


@dataclass(frozen=True)
class Ranking:
    """An ArgMax, ArgMin or TopK whose indices are an output."""

    operand: str
    axis: int


def is_quantised(model: Model) -> bool:
    return any(_QUANTISING.search(str(node.op_type)) for node in all_nodes(model.skeleton))


def has_bfloat16(model: Model) -> bool:
    graph = model.skeleton.graph
    types = {port.type.tensor_type.elem_type for port in (*graph.input, *graph.output)}
    types |= {tensor.data_type for tensor in graph.initializer}
    types |= {a.i for node in all_nodes(model.skeleton) for a in node.attribute if a.name == "to"}
    return onnx.TensorProto.BFLOAT16 in types


def may_be_random(model: Model) -> bool:
    return any(
        _RANDOM.search(str(node.op_type)) or (node.op_type == "Dropout" and len(node.input) > 2)
        for node in all_nodes(model.skeleton)
    )


def detection_outputs(model: Model) -> list[str]:
    """The outputs that depend on a NonMaxSuppression, or on a TopK that selects rows."""
    graph = model.skeleton.graph
    if suppressed := _outputs_after(graph, "NonMaxSuppression"):
        return [port.name for port in suppressed]
    selected = _outputs_after(graph, "TopK")
    lengths = _top_k_lengths(graph) if selected else set()
    has_rows = any(_may_hold_boxes(port) or _lists(port, lengths) for port in selected)
    return [port.name for port in selected] if has_rows else []


def _outputs_after(graph: onnx.GraphProto, operator: str) -> list[onnx.ValueInfoProto]:
    after: set[str] = set()

    def follows(node: onnx.NodeProto) -> bool:
        inner = (each for body in subgraphs(node) for each in body.node)
        return (
            node.op_type == operator or not after.isdisjoint(node.input) or any(map(follows, inner))
        )

    for node in graph.node:
        if follows(node):
            after.update(filter(None, node.output))
    return [port for port in graph.output if port.name in after]


def _may_hold_boxes(port: onnx.ValueInfoProto) -> bool:
    """Images by detections by four corners, which a score and a class may follow."""
    shape = declared_shape(port.type) or ()
    is_float = port.type.tensor_type.elem_type in {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16}
    return is_float and len(shape) == 3 and shape[-1] in {4, 6, 7}


def _top_k_lengths(graph: onnx.GraphProto) -> set[int]:
    """Each constant k that is too large to be a choice among experts or beams."""
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    given = [constants.get(n.input[-1]) for n in graph.node if n.op_type == "TopK"]
    stored = [k for k in given if k and k.dims == [1] and k.data_location != k.EXTERNAL]
    return {length for k in stored if (length := numpy_helper.to_array(k).item()) >= _FEWEST_ROWS}


def _lists(port: onnx.ValueInfoProto, lengths: Set[int]) -> bool:
    """Images by selected rows by their values, such as a keypoint, or a box with its pose."""
    shape = declared_shape(port.type) or ()
    return len(shape) == 3 and shape[1] in lengths and shape[2] in range(2, WIDEST_ROW + 1)


def producer(
    model: Model, output: str, past: Set[str] = _ORDER_KEEPING
) -> tuple[onnx.NodeProto | None, str]:
    """The node that computes a value, looking `past` some operators, and its name for the value."""
    producers = {name: node for node in model.skeleton.graph.node for name in node.output}
    name = output
    while (node := producers.pop(name, None)) and node.op_type in past:
        name = node.input[0]
    return node, name


def is_softmax(model: Model, output: str) -> bool:
    node, _ = producer(model, output, _VALUE_KEEPING)
    return node is not None and node.op_type == "Softmax"


def data_dependent(model: Model) -> frozenset[str]:
    """The values of the main graph that depend on more of the inputs than their shapes."""
    names = {port.name for port in model.required_inputs}
    for node in model.skeleton.graph.node:
        if subgraphs(node) or (node.op_type not in SIZING and names.intersection(node.input)):
            names.update(filter(None, node.output))
    return frozenset(names)


def ranking_behind(model: Model, output: str) -> Ranking | None:
    node, name = producer(model, output)
    if node is None:
        return None
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), None)
    if node.op_type in {"ArgMax", "ArgMin"}:
        return Ranking(node.input[0], axis or 0)
    if node.op_type == "TopK" and name != node.output[0]:
        return Ranking(node.input[0], -1 if axis is None else axis)
    return None

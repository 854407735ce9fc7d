"""What in a graph calls for another rule than the plain tolerance."""

import re
from dataclasses import dataclass

import onnx

from model_zoo import Model
from model_zoo.skeleton import all_nodes, subgraphs

# DequantizeLinear alone only unpacks weights: no activation is rounded, so nothing is amplified.
_QUANTISING = re.compile(r"Quantize|QLinear|Integer|^QGemm$|^QAttention$")
_RANDOM = re.compile(r"^Random|^Bernoulli$|^Multinomial$")
_ORDER_KEEPING = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}


@dataclass(frozen=True)
class Ranking:
    """An ArgMax, ArgMin or TopK whose indices are an output."""

    operand: str
    axis: int


def is_quantised(model: Model) -> bool:
    return any(_QUANTISING.search(str(node.op_type)) for node in all_nodes(model.skeleton))


def may_be_random(model: Model) -> bool:
    return any(
        _RANDOM.search(str(node.op_type)) or (node.op_type == "Dropout" and len(node.input) > 2)
        for node in all_nodes(model.skeleton)
    )


def detection_outputs(model: Model) -> list[str]:
    """The outputs that depend on a NonMaxSuppression."""
    after: set[str] = set()
    for node in model.skeleton.graph.node:
        if _follows_suppression(node, after):
            after.update(filter(None, node.output))
    return [name for name in model.output_names if name in after]


def _follows_suppression(node: onnx.NodeProto, after: set[str]) -> bool:
    return (
        node.op_type == "NonMaxSuppression"
        or not after.isdisjoint(node.input)
        or any(_follows_suppression(n, after) for graph in subgraphs(node) for n in graph.node)
    )


def ranking_behind(model: Model, output: str) -> Ranking | None:
    producers = {name: node for node in model.skeleton.graph.node for name in node.output}
    name = output
    while (node := producers.pop(name, None)) and node.op_type in _ORDER_KEEPING:
        name = node.input[0]
    if node is None:
        return None
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), None)
    if node.op_type in {"ArgMax", "ArgMin"}:
        return Ranking(node.input[0], axis or 0)
    if node.op_type == "TopK" and name != node.output[0]:
        return Ranking(node.input[0], -1 if axis is None else axis)
    return None

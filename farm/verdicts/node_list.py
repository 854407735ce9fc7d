"""Builds the nodes that take the place of one node in the rounding copy of a model."""

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import TensorProto, helper


class NodeList:
    """Each method adds a node, and returns the name of its output."""

    def __init__(self, unused_names: Iterator[str]) -> None:
        self._names = unused_names
        self._nodes: list[onnx.NodeProto] = []

    def emit(self, operator: str, *inputs: str, **attributes: Any) -> str:
        return self.add(helper.make_node(operator, inputs, [""], **attributes))

    def constant(self, value: float) -> str:
        return self.emit("Constant", value=helper.make_tensor("", TensorProto.FLOAT, (), [value]))

    def add(self, node: onnx.NodeProto) -> str:
        """The node's output gets a new name."""
        node.output[0] = output = next(self._names)
        self._nodes.append(node)
        return output

    def ending_in(self, result: str) -> list[onnx.NodeProto]:
        self._nodes[-1].output[0] = result
        return self._nodes

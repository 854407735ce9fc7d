"""Makes an interpolating Resize of 8-bit integers round its results to the nearest.

ONNX does not say how they are rounded. ONNX Runtime truncates, and `onnx.reference` rounds to the
nearest. The rounding copy does the latter, so that the difference counts as noise.
"""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import TensorProto, helper

from farm.verdicts.node_list import NodeList

# A tie goes away from zero, and so does a value that another engine could compute as a tie.
_OVER_A_HALF = 0.501


def interpolates_integers(node: onnx.NodeProto, element: int) -> bool:
    """`element` is the type of the node's first input."""
    interpolates = any(each.name == "mode" and each.s != b"nearest" for each in node.attribute)
    is_8_bit = element in (TensorProto.UINT8, TensorProto.INT8)
    return node.op_type == "Resize" and interpolates and is_8_bit


def rounded_to_nearest(
    node: onnx.NodeProto, element: int, names: Iterator[str]
) -> list[onnx.NodeProto]:
    """The nodes that replace it. `names` gives unused names for their values."""
    nodes, result = NodeList(names), node.output[0]
    emit, constant = nodes.emit, nodes.constant
    limits = np.iinfo(helper.tensor_dtype_to_np_dtype(element))
    node.input[0] = emit("Cast", node.input[0], to=TensorProto.FLOAT)
    exact = nodes.add(node)
    moved = emit("Add", exact, emit("Mul", emit("Sign", exact), constant(_OVER_A_HALF)))
    saturated = emit("Min", emit("Max", moved, constant(limits.min)), constant(limits.max))
    emit("Cast", saturated, to=element)
    return nodes.ending_in(result)

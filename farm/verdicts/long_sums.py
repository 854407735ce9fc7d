"""Rewrites operators that add up many terms, so that their sums are exact.

ONNX Runtime adds up millions of terms one after another, with an error that an engine need not
share. The rounding copy computes them exactly, so that the reference's own error counts as noise.
"""

import math
from collections.abc import Iterator

import onnx
from onnx import TensorProto, helper

from farm.verdicts.node_list import NodeList

# ONNX Runtime has an fp64 kernel for these. The numbers are the positions of their float inputs.
_WIDENED = {"LayerNormalization": (0, 1, 2), "STFT": (0, 2)} | dict.fromkeys((
    "CumSum", "DFT", "LogSoftmax", "LpNormalization", "ReduceL1", "ReduceL2", "ReduceLogSum",
    "ReduceLogSumExp", "ReduceMean", "ReduceSum", "ReduceSumSquare", "Softmax",
), (0,))  # fmt: skip

_DEFAULT_EPSILON = 1e-5
_LARGE_WINDOW = 256


def summed_exactly(node: onnx.NodeProto, names: Iterator[str]) -> list[onnx.NodeProto]:
    """The nodes that replace an fp32 node. `names` gives unused names for their values."""
    nodes = NodeList(names)
    emit, constant = nodes.emit, nodes.constant

    def channel_means(values: str) -> str:
        """There is no fp64 kernel, so a second pass averages what the first one left over."""
        rough = emit("GlobalAveragePool", values)
        return emit("Add", rough, emit("GlobalAveragePool", emit("Sub", values, rough)))

    def window_means(values: str, rounds: int) -> str:
        """Adding and subtracting a large number leaves high parts whose sums are exact."""
        if not rounds:
            return emit("AveragePool", values, **attributes)
        large = emit("Mul", emit("GlobalMaxPool", emit("Abs", values)), constant(2 * window))
        high = emit("Sub", emit("Add", values, large), large)
        low = emit("Sub", values, high)
        return emit("Add", window_means(high, 0), window_means(low, rounds - 1))

    if node.domain not in ("", "ai.onnx") or len(node.output) != 1:
        return [node]
    result = node.output[0]
    attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    window = math.prod(attributes.get("kernel_shape", ()))
    if node.op_type == "GlobalAveragePool":
        channel_means(node.input[0])
    elif node.op_type == "AveragePool" and window >= _LARGE_WINDOW:
        window_means(node.input[0], rounds=2)
    elif node.op_type == "InstanceNormalization":
        values, scale, bias = node.input
        offset = constant(attributes.get("epsilon", _DEFAULT_EPSILON))
        centred = emit("Sub", values, channel_means(values))
        variance = channel_means(emit("Mul", centred, centred))
        # The rank is not known. With their axes reversed, the statistics end in channels by images.
        deviation = emit("Transpose", emit("Sqrt", emit("Add", variance, offset)))
        gain = emit("Div", emit("Flatten", scale, axis=1), deviation)
        shift = emit("Add", emit("Flatten", bias, axis=1), emit("Sub", deviation, deviation))
        emit("Add", emit("Mul", centred, emit("Transpose", gain)), emit("Transpose", shift))
    elif node.op_type in _WIDENED:
        for position, name in enumerate(node.input):
            if name and position in _WIDENED[node.op_type]:
                node.input[position] = emit("Cast", name, to=TensorProto.DOUBLE)
        emit("Cast", nodes.add(node), to=TensorProto.FLOAT)
    else:
        return [node]
    return nodes.ending_in(result)

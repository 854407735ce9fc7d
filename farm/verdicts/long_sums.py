"""Rewrites operators that add up many terms, so that their sums are exact.

ONNX Runtime adds up millions of terms one after another, with an error that an engine need not
share. The rounding copy computes them exactly, so that the reference's own error counts as noise.
"""

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import TensorProto, helper

# ONNX Runtime has an fp64 kernel for these. The number is how many leading inputs are floats.
_WIDENED = {"LayerNormalization": 3} | dict.fromkeys((
    "CumSum", "LogSoftmax", "LpNormalization", "ReduceL1", "ReduceL2", "ReduceLogSum",
    "ReduceLogSumExp", "ReduceMean", "ReduceSum", "ReduceSumSquare", "Softmax",
), 1)  # fmt: skip

_DEFAULT_EPSILON = 1e-5


def summed_exactly(node: onnx.NodeProto, names: Iterator[str]) -> list[onnx.NodeProto]:
    """The nodes that replace an fp32 node. `names` gives unused names for their values."""
    nodes = []

    def emit(operator: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [output := next(names)], **attributes))
        return output

    def channel_means(values: str) -> str:
        """There is no fp64 kernel, so a second pass averages what the first one left over."""
        rough = emit("GlobalAveragePool", values)
        return emit("Add", rough, emit("GlobalAveragePool", emit("Sub", values, rough)))

    if node.domain not in ("", "ai.onnx") or len(node.output) != 1:
        return [node]
    result = node.output[0]
    if node.op_type == "GlobalAveragePool":
        channel_means(node.input[0])
    elif node.op_type == "InstanceNormalization":
        values, scale, bias = node.input
        epsilon = next((a.f for a in node.attribute if a.name == "epsilon"), _DEFAULT_EPSILON)
        offset = emit("Constant", value=helper.make_tensor("", TensorProto.FLOAT, (), [epsilon]))
        centred = emit("Sub", values, channel_means(values))
        variance = channel_means(emit("Mul", centred, centred))
        # The rank is not known. With their axes reversed, the statistics end in channels by images.
        deviation = emit("Transpose", emit("Sqrt", emit("Add", variance, offset)))
        gain = emit("Div", emit("Flatten", scale, axis=1), deviation)
        shift = emit("Add", emit("Flatten", bias, axis=1), emit("Sub", deviation, deviation))
        emit("Add", emit("Mul", centred, emit("Transpose", gain)), emit("Transpose", shift))
    elif node.op_type in _WIDENED:
        for position, name in enumerate(node.input[: _WIDENED[node.op_type]]):
            node.input[position] = name and emit("Cast", name, to=TensorProto.DOUBLE)
        node.output[0] = next(names)
        nodes.append(node)
        emit("Cast", node.output[0], to=TensorProto.FLOAT)
    else:
        return [node]
    nodes[-1].output[0] = result
    return nodes

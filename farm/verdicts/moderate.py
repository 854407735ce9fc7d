"""Tells which values of a model cannot be huge, like a mask's -3e38, and which weights are tiny."""

import numpy as np
import onnx
from onnx import external_data_helper, numpy_helper

from model_zoo import Array

_LARGEST_CONSTANT = 1e6
# Below this, the spacing of fp16's subnormals adds to a weight's relative rounding error.
_TINY_WEIGHT = 2.0**-12

# Their results are bounded, or no model gives them a mask.
_ALWAYS_MODERATE = frozenset({
    "BatchNormalization", "Conv", "ConvTranspose", "Erf", "Gemm", "HardSigmoid",
    "InstanceNormalization", "LayerNormalization", "MatMul", "Sigmoid", "Softmax", "Tanh",
})  # fmt: skip

# Their results are of the order of their operands, or of their operands' product.
_KEEP_MODERATE = frozenset({
    "Abs", "Add", "AveragePool", "Clip", "Concat", "Expand", "Flatten", "Gather", "Gelu",
    "GlobalAveragePool", "HardSwish", "Identity", "LeakyRelu", "MaxPool", "Mul", "Neg", "Pad",
    "PRelu", "ReduceMean", "Relu", "Reshape", "Slice", "Split", "Squeeze", "Sub", "Transpose",
    "Unsqueeze",
})  # fmt: skip


class ModerateValues:
    """Is shown each graph and then its nodes, in order. A model's input may be anything."""

    def __init__(self) -> None:
        self._known: dict[str, bool | onnx.TensorProto] = {}

    def enter(self, graph: onnx.GraphProto) -> None:
        self._known |= {port.name: False for port in graph.input}
        self._known |= {tensor.name: tensor for tensor in graph.initializer}

    def follow(self, node: onnx.NodeProto, floats: set[str]) -> None:
        """`floats` are the node's floating-point inputs."""
        result: bool | onnx.TensorProto = node.op_type in _ALWAYS_MODERATE
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            result = node.attribute[0].t
        elif node.op_type in _KEEP_MODERATE:
            result = all(name in self for name in floats)
        elif node.op_type == "Div":
            divisor = self._magnitudes(node.input[1])
            result = node.input[0] in self and bool((divisor > 1 / _LARGEST_CONSTANT).all())
        self._known |= dict.fromkeys(node.output, result)

    def __contains__(self, name: str) -> bool:
        known = self._known.get(name, False)
        if isinstance(known, bool):
            return known
        return bool((self._magnitudes(name) < _LARGEST_CONSTANT).all())

    def has_tiny_channel(self, name: str) -> bool:
        """Whether the value is a matrix or a filter, in a channel of which every weight is tiny."""
        weights = self._magnitudes(name)
        if weights.ndim < 2 or not weights.size:
            return False
        planes = weights.reshape(*weights.shape[:2], -1)
        peaks = np.concatenate([planes.max((0, 2)), planes.max((1, 2))])
        return bool(((peaks > 0) & (peaks < _TINY_WEIGHT)).any())

    def _magnitudes(self, name: str) -> Array:
        """NaN, which passes no test, unless the value is a constant that is in memory."""
        tensor = self._known.get(name, False)
        if isinstance(tensor, bool) or external_data_helper.uses_external_data(tensor):
            return np.array(np.nan)
        return np.asarray(np.abs(numpy_helper.to_array(tensor).astype(np.float32, copy=False)))

"""The nine zoo graphs in the onnx wheel, with seeded weights in place of their constant ones.

Weights are scaled from a running estimate of each activation's moments rather than from a
calibration run, and drawn from a generator's raw bit stream, which NumPy keeps stable. So every
node makes the same bytes, and the model's sha256 names one series.
"""

import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from onnx import numpy_helper

from model_zoo.refs import ModelRef, Origin, Shape
from model_zoo.skeleton import default_opset

RECIPE = 2
"""Part of the cache key: raise it with any change to the weights."""

SUFFIX = "-seeded"
_GRAPHS = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
_WEIGHTS_FILE = "weights.bin"
_BLOCK = 1 << 18
_VIEWS = {"Reshape", "Unsqueeze"}


def starter_refs() -> list[ModelRef]:
    refs = []
    for path in sorted(_GRAPHS.glob("light_*.onnx")):
        model = onnx.load(path)
        name = path.stem.removeprefix("light_") + SUFFIX
        ref = ModelRef(
            name=name,
            source=f"starter:{name}",
            origin=Origin.STARTER,
            path=path.name,
            size=sum(4 * math.prod(shape) for shape in _weight_shapes(model.graph).values()),
            opset=default_opset(model),
            tags=("starter", "seeded", "vision", "classification"),
        )
        refs.append(ref)
    return refs


def write_starter(graph_file: str, folder: Path) -> None:
    """Write `model.onnx` and its weights, as external data so that they are never all in memory."""
    model = onnx.load(_GRAPHS / graph_file)
    graph = model.graph
    shapes = _weight_shapes(graph)
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    used = {name for node in nodes for name in node.input} - shapes.keys()
    defaults = {tensor.name for tensor in graph.initializer}
    initializers = [tensor for tensor in graph.initializer if tensor.name in used]
    with (folder / _WEIGHTS_FILE).open("wb") as file:
        for name, spread in _plan(graph, shapes).items():
            seed = zlib.crc32(f"{graph_file}/{name}".encode())
            initializers.append(_write_weight(file, name, shapes[name], spread, seed))
    inputs = [port for port in graph.input if port.name not in defaults]
    seeded = onnx.helper.make_model(
        onnx.helper.make_graph(nodes, graph.name, inputs, graph.output, initializers),
        opset_imports=model.opset_import,
        ir_version=4,  # The first in which weights need not be listed as inputs.
        doc_string="A zoo architecture with seeded weights. It is not trained.",
    )
    onnx.save(seeded, folder / "model.onnx")


def _weight_shapes(graph: onnx.GraphProto) -> dict[str, Shape]:
    """Both kinds of weight: those made by ConstantOfShape, and the few small real ones."""
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    used = {name for node in graph.node for name in node.input}
    shapes = {
        name: tuple(tensor.dims)
        for name, tensor in tensors.items()
        if tensor.data_type == onnx.TensorProto.FLOAT and name in used
    }
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            shapes[node.output[0]] = tuple(numpy_helper.to_array(tensors[node.input[0]]).tolist())
    return shapes


@dataclass(frozen=True)
class _Moments:
    mean: float
    variance: float

    @property
    def power(self) -> float:
        return self.mean**2 + self.variance


_SHIFT = _Moments(0.0, 0.05**2)
_GAIN = _Moments(1.0, 0.1**2)


def _plan(graph: onnx.GraphProto, shapes: dict[str, Shape]) -> dict[str, _Moments]:
    """Each weight's distribution, such that every Conv and Gemm yields a power of about one."""
    weights = {name: (name, shape) for name, shape in shapes.items()}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    moments: dict[str, _Moments] = {}
    plan: dict[str, _Moments] = {}
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            continue
        if node.op_type in _VIEWS and node.input[0] in weights:
            origin, shape = weights[node.input[0]]
            if node.op_type == "Reshape":
                shape = tuple(numpy_helper.to_array(constants[node.input[1]]).tolist())
            weights[node.output[0]] = origin, shape
            continue
        operands = [moments.get(x, _Moments(0.0, 1.0)) for x in node.input if x not in weights]
        for slot, name in enumerate(node.input):
            if name in weights:
                origin, shape = weights[name]
                plan[origin] = _distribution(node, slot, shape, operands[0])
        moments[node.output[0]] = _propagate(node, operands)
    # Logits of unit power give a softmax so flat that it would hide errors.
    classifier = [node for node in graph.node if node.op_type in {"Conv", "Gemm"}][-1]
    last = weights[classifier.input[1]][0]
    plan[last] = _Moments(0.0, 4 * plan[last].variance)
    return plan


def _distribution(node: onnx.NodeProto, slot: int, shape: Shape, data: _Moments) -> _Moments:
    if slot == 1 and node.op_type in {"Conv", "Gemm"}:
        outputs_first = node.op_type == "Conv" or _attribute(node, "transB", 0)
        fan_in = math.prod(shape[1:]) if outputs_first else shape[0]
        return _Moments(0.0, 1 / (fan_in * data.power))
    if node.op_type == "Mul" or (node.op_type == "BatchNormalization" and slot in {1, 4}):
        return _GAIN
    return _SHIFT


def _propagate(node: onnx.NodeProto, operands: list[_Moments]) -> _Moments:
    x = operands[0]
    deviation = math.sqrt(x.variance)
    match node.op_type:
        case "Conv" | "Gemm":
            return _Moments(0.0, 1.0)
        case "Relu" if x.mean < deviation / 2:
            mean = x.mean / 2 + deviation * 0.4
            return _Moments(mean, x.power / 2 + 0.8 * x.mean * deviation - mean**2)
        case "MaxPool":
            # Neighbours are strongly correlated, so their maximum is not far above each.
            return _Moments(x.mean + 0.4 * deviation, x.variance)
        case "Sum" | "Add":
            return _Moments(sum(o.mean for o in operands), sum(o.variance for o in operands))
        case "Concat":
            mean = sum(o.mean for o in operands) / len(operands)
            return _Moments(mean, sum(o.power for o in operands) / len(operands) - mean**2)
        case "LRN":
            gain = _attribute(node, "bias", 1.0) ** -_attribute(node, "beta", 0.75)
            return _Moments(x.mean * gain, x.variance * gain**2)
    return x


def _attribute(node: onnx.NodeProto, name: str, default: float) -> float:
    values = (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return float(next(values, default))


def _write_weight(
    file: BinaryIO, name: str, shape: Shape, spread: _Moments, seed: int
) -> onnx.TensorProto:
    bits = np.random.PCG64(seed)
    step = np.float32(math.sqrt(3 * spread.variance) / 2**15)
    offset = file.seek(-file.tell() % 64, 1)
    count = math.prod(shape)
    for start in range(0, count, _BLOCK):
        size = min(_BLOCK, count - start)
        uniform = np.asarray(bits.random_raw(-(-size // 4)), "<u8").view("<i2")[:size]
        file.write((uniform * step + np.float32(spread.mean)).astype("<f4", copy=False).data)
    tensor = onnx.TensorProto(name=name, dims=shape, data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", _WEIGHTS_FILE), ("offset", offset), ("length", 4 * count)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor

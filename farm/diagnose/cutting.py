"""Extracts some nodes of a model as a submodel, fed with the values that they had in the whole."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from model_zoo import Value
from model_zoo.model import declared_dtype, declared_shape
from model_zoo.skeleton import values_read

Values = Mapping[str, Value]

PRODUCER = "farm reduce"

_LARGEST_FILE = 1_900_000_000
"""Bytes. Protobuf stops at 2 GB, so beyond this the weights go into a file of their own."""


@dataclass(frozen=True)
class Submodel:
    model: onnx.ModelProto
    feed: Values
    expected: Values
    """The reference's outputs. Empty if no reference could compute them."""

    def save(self, folder: Path) -> Path:
        """Writes the model and its test data in the zoo's layout, and returns the model's file."""
        data = folder / "test_data_set_0"
        data.mkdir(parents=True)
        for kind, values in (("input", self.feed), ("output", self.expected)):
            for number, (name, value) in enumerate(values.items()):
                (data / f"{kind}_{number}.pb").write_bytes(_serialized(name, value))
        model, path = self.model, folder / "model.onnx"
        external = sum(tensor.ByteSize() for tensor in model.graph.initializer) > _LARGEST_FILE
        if external:  # Saving takes the weights out of the model that it is given.
            model = onnx.ModelProto()
            model.CopyFrom(self.model)
        onnx.save(model, path, save_as_external_data=external, location="model.data")
        return path


class ModelGraph:
    """A model's top-level nodes in an order in which they can run, and the edges between them."""

    def __init__(self, model: onnx.ModelProto, skeleton: onnx.ModelProto) -> None:
        """`skeleton` is the same model without its weights."""
        self.model = model
        graph = model.graph
        self.nodes = _in_order(graph.node)
        self.reads = [list(dict.fromkeys(values_read(node))) for node in self.nodes]
        self.producer = {
            name: n for n, node in enumerate(self.nodes) for name in node.output if name
        }
        self.outputs = [port.name for port in graph.output]
        self._inputs = {port.name: port for port in graph.input}
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}

        used = {*self.outputs, *(name for names in self.reads for name in names)}
        self.writes = [
            [n for n in node.output if n in used] or node.output[:1] for node in self.nodes
        ]

        # Values that do not depend on the input data. Shapes count, as they are fixed in one run.
        self.constants = {*self._weights, *self._sparse}
        for node, names in zip(self.nodes, self.reads, strict=True):
            if node.op_type in ("Shape", "Size") or self.constants.issuperset(names):
                self.constants.update(node.output)

        with suppress(Exception):  # A model that is being reduced may be invalid in any way.
            skeleton = onnx.shape_inference.infer_shapes(skeleton)
        ports = [*skeleton.graph.value_info, *skeleton.graph.output]
        self._types = {port.name: port.type for port in ports}

    @property
    def is_dynamic(self) -> bool:
        shapes = [declared_shape(port.type) or () for port in self._inputs.values()]
        return any(isinstance(size, str) for shape in shapes for size in shape)

    def is_constant(self, node: int) -> bool:
        return self.constants.issuperset(self.writes[node])

    def computed(self, values: Values) -> list[str]:
        """The recorded values that nodes compute from the inputs."""
        live = (node for node in range(len(self.nodes)) if not self.is_constant(node))
        return [name for node in live for name in self.writes[node] if name in values]

    def weight(self, name: str) -> Value:
        return numpy_helper.to_array(self._weights[name]) if name in self._weights else None

    def ancestors(self, node: int) -> list[int]:
        """The node and all that it depends on, in order."""
        found = {node}
        for later in range(node, -1, -1):
            if later in found:
                found.update(self.producer.get(name, later) for name in self.reads[later])
        return sorted(found)

    def cut(
        self,
        nodes: Sequence[int],
        values: Values,
        *,
        shown: Collection[str] = (),
        symbolic: bool = False,
    ) -> Submodel:
        """A model of `nodes`. Its outputs are what none of them reads, and those in `shown`.

        An edge that comes from a node left out gets its value from `values`: as an initializer if
        it is constant, else as an input. With `symbolic`, such inputs keep their open axes.
        """
        written = [name for node in nodes for name in self.writes[node]]
        read = dict.fromkeys(name for node in nodes for name in self.reads[node])
        kept = {*self.outputs, *shown}
        outputs = [name for name in written if name not in read or name in kept] or written[-1:]
        inside = {name for node in nodes for name in self.nodes[node].output}
        outer = [name for name in read if name not in inside]

        model = self._empty_model()
        model.graph.node.extend(self.nodes[node] for node in nodes)
        feed = {}
        for name in outer:
            if self._add_outer_value(model, name, values, symbolic):
                feed[name] = values[name] if name in values else self._placeholder(name)
        model.graph.output.extend(self._port(name, values.get(name), symbolic) for name in outputs)
        needed = [*outputs, *(name for name in outer if name in self.producer or name in feed)]
        known = all(name in values for name in needed)
        return Submodel(model, feed, {name: values[name] for name in outputs} if known else {})

    def _empty_model(self) -> onnx.ModelProto:
        return onnx.ModelProto(
            ir_version=self.model.ir_version,
            opset_import=self.model.opset_import,
            functions=self.model.functions,
            producer_name=PRODUCER,
            graph=onnx.GraphProto(name="submodel"),
        )

    def _add_outer_value(
        self, model: onnx.ModelProto, name: str, values: Values, symbolic: bool
    ) -> bool:
        """Define a value that the submodel reads and does not make. True if it has to be fed."""
        graph, value = model.graph, values.get(name)
        if name in self.producer:
            constant = name in self.constants and isinstance(value, np.ndarray)
            if constant:
                graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
            if not constant or model.ir_version < 4:  # Before IR 4, initializers are inputs too.
                example = self._placeholder(name) if value is None else value
                graph.input.append(self._port(name, example, symbolic and not constant))
            return not constant
        if name in self._weights:
            graph.initializer.append(self._weights[name])
        if name in self._sparse:
            graph.sparse_initializer.append(self._sparse[name])
        if name in self._inputs:
            graph.input.append(self._inputs[name])
        return name in self._inputs and (name in values or name not in self.constants)

    def _port(self, name: str, value: Value, symbolic: bool) -> onnx.ValueInfoProto:
        inferred = self._types.get(name)
        if isinstance(value, np.ndarray):
            shape: Sequence[int | str | None] = value.shape
            open_axes = declared_shape(inferred) if inferred and symbolic else None
            if open_axes and len(open_axes) == value.ndim:
                pairs = zip(open_axes, value.shape, strict=True)
                shape = [axis or None if isinstance(axis, str) else size for axis, size in pairs]
            return helper.make_tensor_value_info(name, _element_type(value), shape)
        if value and not inferred:
            return helper.make_tensor_sequence_value_info(name, _element_type(value[0]), None)
        return onnx.ValueInfoProto(name=name, type=inferred)

    def _placeholder(self, name: str) -> Value:
        """Ones in place of a value that no reference computes, which is enough to compile."""
        declared = self._inputs[name].type if name in self._inputs else self._types.get(name)
        declared = declared or onnx.TypeProto()
        shape = declared_shape(declared)
        sizes = [1] if shape is None else [1 if isinstance(size, str) else size for size in shape]
        dtype = declared_dtype(declared) or np.dtype(np.float32)
        array = np.full(sizes, "" if dtype.kind == "O" else 1, dtype)
        return [array] if declared.HasField("sequence_type") else array


def _element_type(value: Value) -> int:
    dtype = np.asarray(value).dtype
    return (
        onnx.TensorProto.STRING if dtype.kind in "OSU" else helper.np_dtype_to_tensor_dtype(dtype)
    )


def _serialized(name: str, value: Value) -> bytes:
    if value is None:
        return b""
    if isinstance(value, list):
        return numpy_helper.from_list(value, name).SerializeToString()
    return numpy_helper.from_array(value, name).SerializeToString()


def _in_order(unordered: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """A topological order. The file's own is kept if it is one, or if the graph has a cycle."""
    nodes = list(unordered)
    producer = {name: number for number, node in enumerate(nodes) for name in node.output}
    needs = [{producer[name] for name in values_read(node) if name in producer} for node in nodes]
    if all(need < number for number, each in enumerate(needs) for need in each):
        return nodes
    try:
        return [nodes[n] for n in TopologicalSorter(dict(enumerate(needs))).static_order()]
    except CycleError:
        return nodes


def name_node(node: onnx.NodeProto) -> str:
    if node.name or not node.output:
        return f"{node.op_type} {node.name!r}"
    return f"{node.op_type} with output {node.output[0]!r}"

"""The compiler behind ONNX's standard backend interface.

    outputs = compiler.backend.prepare(model).run([array])

A device is "CPU" or "CUDA". `target`, `precision`, `shapes` and `options` mean what they do in
`compiler.compile`. Inputs stay inputs: a prepared model runs on any values that it admits.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from compiler import pipeline
from compiler.errors import Category, Error, Stage
from compiler.frontend.limits import NEWEST_OPSET
from compiler.options import Options
from compiler.program import Program
from compiler.targets import describe_target

_TARGETS = {"CPU": "cpu", "CUDA": "cuda", "CUDA:0": "cuda"}


class Prepared(base.BackendRep):
    def __init__(self, program: Program) -> None:
        self.program = program
        self._outputs = base.namedtupledict("Outputs", [port.name for port in program.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a dict, one array, or a list in the model's order. A list may leave out the
        inputs that have defaults. The outputs can be indexed by position or by name."""
        return self._outputs(*self.program.run(self._feed(inputs)))

    def _feed(self, inputs: Any) -> Mapping[str, Any]:
        if isinstance(inputs, Mapping):
            return inputs
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        ports = self.program.inputs
        if len(given) != len(ports):
            ports = tuple(port for port in ports if port.required)
        if len(given) != len(ports):
            message = f"{len(given)} inputs were given for {[port.name for port in ports]}"
            raise Error(Category.SHAPE, message, stage=Stage.RUN)
        return {port.name: value for port, value in zip(ports, given, strict=True)}


class Backend(base.Backend):
    @classmethod
    def prepare(
        cls,
        model: onnx.ModelProto,
        device: str = "CPU",
        *,
        target: str | None = None,
        precision: str = "fp32",
        shapes: Mapping[str, Sequence[int]] | None = None,
        options: Options | None = None,
        **kwargs: Any,
    ) -> Prepared:
        if target is None and device not in _TARGETS:
            raise ValueError(f"unknown device {device!r}: use CPU or CUDA, or give a `target`")
        target = target or _TARGETS[device]
        return Prepared(pipeline.compile(model, target, precision, shapes, options=options))

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """One node on tensors, in `opset_version` of its domain or else the newest."""
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=True))
        arrays = {name: np.asarray(value) for name, value in inputs.items()}
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [_declaration(name, array) for name, array in arrays.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
        opset = onnx.helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        model = onnx.helper.make_model(graph, opset_imports=[opset])
        return cls.run_model(model, arrays, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            return device in _TARGETS and describe_target(_TARGETS[device]).runnable
        except Error:
            return False


def _declaration(name: str, array: np.ndarray[Any, Any]) -> onnx.ValueInfoProto:
    code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnx.helper.make_tensor_value_info(name, code, array.shape)


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
is_compatible = Backend.is_compatible

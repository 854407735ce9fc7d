"""What a user says about a model's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from model_zoo.errors import HintError
from model_zoo.model import Model, declared_dtype, declared_shape, fits
from model_zoo.refs import Shape


@dataclass(frozen=True, kw_only=True)
class InputHints:
    shapes: Sequence[Mapping[str, Shape]] = ()
    """The model is run at each of these. Inputs that one leaves out are sized to go with it."""

    values: Mapping[str, object] = field(default_factory=dict)
    """An input's whole value as nested lists, or one number or string to fill it with."""

    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """An input's least and greatest value."""

    def __bool__(self) -> bool:
        return bool(any(self.shapes) or self.values or self.ranges)

    def ports(self, model: Model) -> dict[str, onnx.ValueInfoProto]:
        """The inputs to feed: the required ones, and those with a default that a hint names."""
        ports = {port.name: port for port in model.required_inputs}
        every = {port.name: port for port in model.skeleton.graph.input}
        named = (*self.values, *self.ranges, *(name for shapes in self.shapes for name in shapes))
        if unknown := [name for name in named if name not in every]:
            known = ", ".join(map(repr, ports)) or "none"
            raise HintError(f"{model.name} has no input {unknown[0]!r}; its inputs are {known}")
        return ports | {name: every[name] for name in named}

    def check(self, model: Model) -> None:
        ports = self.ports(model)
        for name, shape in (item for shapes in self.shapes for item in shapes.items()):
            declared = declared_shape(ports[name].type)
            if not fits(shape, declared) or any(size < 0 for size in shape):
                raise HintError(f"input {name!r} is {declared}, so it cannot be {tuple(shape)}")
        for name, (low, high) in self.ranges.items():
            if not low <= high:
                raise HintError(f"the range of input {name!r}, {low} to {high}, is empty")
            dtype = declared_dtype(ports[name].type)
            limits = np.iinfo(dtype) if dtype is not None and dtype.kind in "iu" else None
            if limits is not None and (low < limits.min or high > limits.max):
                raise HintError(f"the range of input {name!r} is beyond its type, {dtype}")

"""What a user says about a model's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from model_zoo.errors import FetchError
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

    def check(self, model: Model) -> None:
        ports = {port.name: port for port in model.required_inputs}
        for name in (*self.values, *self.ranges, *(name for s in self.shapes for name in s)):
            if name not in ports:
                known = ", ".join(map(repr, ports))
                raise FetchError(f"{model.name} has no input {name!r}; its inputs are {known}")
        for name, shape in (item for shapes in self.shapes for item in shapes.items()):
            declared = declared_shape(ports[name].type)
            if not fits(shape, declared) or any(size < 0 for size in shape):
                raise FetchError(f"input {name!r} is {declared}, so it cannot be {tuple(shape)}")
        for name, (low, high) in self.ranges.items():
            if not low <= high:
                raise FetchError(f"the range of input {name!r}, {low} to {high}, is empty")
            dtype = declared_dtype(ports[name].type)
            limits = np.iinfo(dtype) if dtype is not None and dtype.kind in "iu" else None
            if limits is not None and (low < limits.min or high > limits.max):
                raise FetchError(f"the range of input {name!r} is beyond its type, {dtype}")

"""A model on this node's disk."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from model_zoo.refs import Shape
from model_zoo.skeleton import default_opset

Array: TypeAlias = NDArray[Any]
Value: TypeAlias = "Array | list[Value] | None"
"""A tensor, a sequence, or an optional that is absent."""

Feed: TypeAlias = dict[str, Value]


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    path: Path
    sha256: str
    """Of the file; with external data, of the digests of all its files."""

    size: int
    skeleton: onnx.ModelProto = field(repr=False)
    """The model without the data of its large tensors."""

    seeded: bool = False
    data_folder: Path | None = None
    """Where its stored test data would be."""

    shapes: Mapping[str, Shape] = field(default_factory=dict)
    """Input shapes from the zoo's metadata."""

    @property
    def opset(self) -> int | None:
        return default_opset(self.skeleton)

    @property
    def required_inputs(self) -> list[onnx.ValueInfoProto]:
        """The inputs for which no initializer gives a default."""
        graph = self.skeleton.graph
        defaults = {tensor.name for tensor in graph.initializer}
        defaults |= {sparse.values.name for sparse in graph.sparse_initializer}
        return [port for port in graph.input if port.name not in defaults]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.skeleton.graph.output]


def tensor_type(declared: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    """The tensor type itself, or that of a sequence's or an optional's elements."""
    if declared.HasField("sequence_type"):
        return tensor_type(declared.sequence_type.elem_type)
    if declared.HasField("optional_type"):
        return tensor_type(declared.optional_type.elem_type)
    return declared.tensor_type


def declared_dtype(declared: onnx.TypeProto) -> np.dtype[Any] | None:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor_type(declared).elem_type))
    except KeyError:
        return None


def declared_shape(declared: onnx.TypeProto) -> tuple[int | str, ...] | None:
    """Sizes, and names ("" for none) for the open axes. None when the rank is unknown."""
    tensor = tensor_type(declared)
    if not tensor.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else str(dim.dim_param)
        for dim in tensor.shape.dim
    )


def fits(shape: Shape, declared: tuple[int | str, ...] | None) -> bool:
    return declared is None or (
        len(shape) == len(declared)
        and all(isinstance(d, str) or d == size for size, d in zip(shape, declared, strict=True))
    )

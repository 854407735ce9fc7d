"""A model's batch size: which axes of its inputs have it, and the same shapes at another."""

from collections.abc import Mapping

from model_zoo.inputs.shapes import Axis, kind_of
from model_zoo.model import Model, declared_shape
from model_zoo.refs import Shape


def open_batch_axes(model: Model) -> dict[str, list[int]]:
    """By input, the axes whose size is the batch. It is empty if the model's batch is fixed."""
    declared = _declared(model)
    found = {
        name: [n for n, dim in enumerate(dims) if isinstance(dim, str) and _is_batch(dims, n)]
        for name, dims in declared.items()
    }
    names = {str(declared[name][axis]) for name, axes in found.items() for axis in axes}
    names = {name for name in names if name.isidentifier() and name != "None"}
    for name, dims in declared.items():
        found[name] = sorted({*found[name], *(n for n, dim in enumerate(dims) if dim in names)})
    return {name: axes for name, axes in found.items() if axes}


def batch_of(model: Model, shapes: Mapping[str, Shape]) -> int:
    """How many items a call at these shapes handles. It is 1 if no axis looks like a batch."""
    for name, axes in open_batch_axes(model).items():
        if axes[0] < len(shapes.get(name, ())):
            return shapes[name][axes[0]]
    for name, dims in _declared(model).items():
        if len(dims) > 1 and name in shapes:
            return shapes[name][0] if _is_batch(dims, 0) else 1
    return 1


def with_batch(model: Model, shapes: Mapping[str, Shape], batch: int) -> dict[str, Shape]:
    axes = open_batch_axes(model)
    return {
        name: tuple(batch if n in axes.get(name, ()) else size for n, size in enumerate(shape))
        for name, shape in shapes.items()
    }


def _declared(model: Model) -> dict[str, list[int | str]]:
    return {port.name: list(declared_shape(port.type) or ()) for port in model.required_inputs}


def _is_batch(dims: list[int | str], position: int) -> bool:
    return kind_of(dims, position) is Axis.BATCH

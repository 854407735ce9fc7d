"""Further inputs made from stored test data: other values at its shape, and another shape."""

from collections.abc import Iterator, Sequence

import numpy as np

from farm.verdicts.comparison import is_exact
from farm.verdicts.graph_analysis import detection_outputs
from farm.verdicts.records import shapes_of
from model_zoo import Array, DataSet, Feed, InputGenerator, Model, open_batch_axes

# A smaller tensor may hold a shape or settings, whose order matters.
_FEWEST_TO_REARRANGE = 9
_SHRUNK = 0.75


def other_values(model: Model, data: Sequence[DataSet]) -> list[Feed]:
    """The first feed with its values rearranged or shrunk, which keeps them valid; the best first.

    The more inputs change, the fewer an engine can keep from the call before.
    """
    feed = data[0].feed
    if any(shapes_of(other.feed) == shapes_of(feed) for other in data[1:]):
        return []
    if not (tensors := _rearrangeable(model, feed)):
        return []
    largest, *others = tensors
    changes: list[dict[str, Array]] = []
    if tensors[largest].size >= _FEWEST_TO_REARRANGE:
        changes += (
            {name: rearrange(tensors[name]) for name in group}
            for group in ([[largest, *others], [largest]] if others else [[largest]])
            for rearrange in (_rolled, _flipped)
        )
    # For a few features, or for a model that ignores their order, as one of point clouds does.
    if (tensor := tensors[largest]).size > 1 and not is_exact(tensor):
        changes.append({largest: (tensor * _SHRUNK).astype(tensor.dtype)})
    return [
        {**feed, **changed}
        for changed in changes
        if not all(np.array_equal(changed[name], tensors[name]) for name in changed)
    ]


def _rearrangeable(model: Model, feed: Feed) -> dict[str, Array]:
    """The largest tensor, and then the others whose values stay valid in any order."""
    tensors = {name: value for name, value in feed.items() if isinstance(value, np.ndarray)}
    ranked = sorted(tensors, key=lambda name: (-tensors[name].size, -np.unique(tensors[name]).size))
    indices = InputGenerator(model).index_inputs(shapes_of(feed)) if len(tensors) > 1 else set()
    return {
        name: tensors[name]
        for rank, name in enumerate(ranked)
        if rank == 0
        or (name in indices and tensors[name].ndim > 1)
        or _may_take_any_order(tensors[name])
    }


def _may_take_any_order(tensor: Array) -> bool:
    """Integers may be offsets or lengths. A mask has two values, and could end up hiding a row."""
    is_long = max(tensor.shape, default=0) >= _FEWEST_TO_REARRANGE
    return is_long and not is_exact(tensor) and np.unique(tensor).size > 2


def _rolled(tensor: Array) -> Array:
    return np.roll(tensor, max(max(tensor.shape) // 3, 1), int(np.argmax(tensor.shape)))


def _flipped(tensor: Array) -> Array:
    return np.flip(tensor, int(np.argmax(tensor.shape))).copy()


def other_shapes(model: Model, data: Sequence[DataSet]) -> Iterator[Feed]:
    """Feeds that would show a dynamic model at a second shape, if its stored data does not."""
    stored = shapes_of(data[0].feed)
    # Repeating an image repeats its boxes, and exact ties decide which of those are suppressed.
    if any(shapes_of(other.feed) != stored for other in data) or detection_outputs(model):
        return
    batch_axes = {name: axes[0] for name, axes in open_batch_axes(model).items()}
    for feed in InputGenerator(model).resized(data[0].feed):
        # Where a batch holds copies of one item, an engine that ignores the batch stride is right.
        distinct = {}
        for name, tensor in _rearrangeable(model, feed).items():
            if (axis := batch_axes.get(name)) is not None and tensor.shape != stored[name]:
                items, copies = np.split(tensor, [stored[name][axis]], axis)
                distinct[name] = np.concatenate([items, _rolled(copies)], axis)
        yield from [{**feed, **distinct}, feed] if distinct else [feed]

"""Primitives in which the data decides what goes where."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from compiler.errors import Category
from compiler.ir.dims import Bindings, Dim, Symbol
from compiler.ir.graph import Arrays, Primitive, Types, expect
from compiler.ir.primitives.elementwise import Op, numpy_function, widened
from compiler.ir.primitives.index_maps import check_indices
from compiler.ir.types import BOOL, F32, I32, I64, Array, TensorType, is_integer


@dataclass(frozen=True)
class Scatter(Primitive):
    """Data [N, ...] with updates [M, ...] put at indices [M]; a negative one counts from the end.

    With `op`, an update is combined with what is there. Without, any one of the updates for a
    place may win. An index out of range is an error.
    """

    op: Op | None

    def infer(self, inputs: Types) -> Types:
        data, indices, updates = inputs
        fits = is_integer(indices.dtype) and data.dtype == updates.dtype
        expect(fits, f"cannot put {updates} into {data} at {indices}", Category.INVALID_MODEL)
        fits = indices.rank == 1 and updates.shape == (*indices.shape, *data.shape[1:])
        expect(fits, f"cannot put {updates} into {data} at {indices}")
        return [data.with_shape(data.shape)]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        data, indices, updates = map(widened, inputs)
        check_indices(indices, len(data))
        result = data.copy()
        if self.op is None:
            result[indices] = updates
        else:
            numpy_function(self.op).at(result, indices, updates)
        return [result]


@dataclass(frozen=True)
class TopK(Primitive):
    """The int64 indices of the `k` best along the last axis, best first.

    Of equal elements the earlier comes first. NaN is larger than every number.
    """

    k: Dim
    largest: bool

    def infer(self, inputs: Types) -> Types:
        return [TensorType(I64, (*inputs[0].shape[:-1], self.k))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        x = widened(inputs[0])
        if self.largest:
            order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1]
        else:
            order = np.argsort(x, stable=True)
        return [order[..., : sizes(self.k)]]


@dataclass(frozen=True)
class NonZero(Primitive):
    """The int64 positions, in order, at which a boolean vector is true."""

    count: Symbol

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.count,)

    def infer(self, inputs: Types) -> Types:
        expect(inputs[0].rank == 1 and inputs[0].dtype == BOOL, "needs a boolean vector")
        return [TensorType(I64, (self.count,))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return [np.flatnonzero(inputs[0])]


@dataclass(frozen=True)
class NonMaxSuppression(Primitive):
    """Rows of (batch, class, box), by batch, then class, then falling score.

    The inputs are fp32: boxes [B, N, 4] as two opposite corners, scores [B, C, N], the overlap
    above which a box is suppressed, and the score that a box must exceed.
    """

    per_class: Dim
    count: Symbol

    @property
    def defines(self) -> tuple[Symbol, ...]:
        return (self.count,)

    def infer(self, inputs: Types) -> Types:
        boxes, scores, *thresholds = inputs
        fits = scores.rank == 3 and boxes.shape == (scores.shape[0], scores.shape[2], 4)
        expect(fits, f"boxes {boxes} do not go with scores {scores}")
        fits = all(each.dtype == F32 for each in inputs) and all(t.rank == 0 for t in thresholds)
        expect(fits, "needs fp32 inputs and scalar thresholds", Category.INVALID_MODEL)
        return [TensorType(I64, (self.count, 3))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        boxes, scores, overlap, floor = inputs
        rows = [
            (batch, kind, box)
            for batch, kind in np.ndindex(scores.shape[:2])
            for box in _keep(
                boxes[batch], scores[batch, kind], overlap, floor, sizes(self.per_class)
            )
        ]
        return [np.array(rows, I64).reshape(-1, 3)]


@dataclass(frozen=True)
class Compact(Primitive):
    """`NonZero` once its `count` is known. The second input has how many are true in each tile."""

    TILE: ClassVar[int] = 1 << 14
    count: Dim

    def infer(self, inputs: Types) -> Types:
        return [TensorType(I64, (self.count,))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        return [np.flatnonzero(inputs[0])]


@dataclass(frozen=True)
class Suppress(Primitive):
    """The part of `NonMaxSuppression` whose size is known ahead. From the same inputs it gives, for
    each batch and class, `limit` int32s: the boxes that are kept, and then -1."""

    limit: Dim

    def infer(self, inputs: Types) -> Types:
        return [TensorType(I32, (*inputs[1].shape[:2], self.limit))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        boxes, scores, overlap, floor = inputs
        result = np.full((*scores.shape[:2], sizes(self.limit)), -1, I32)
        for batch, kind in np.ndindex(scores.shape[:2]):
            kept = _keep(boxes[batch], scores[batch, kind], overlap, floor, sizes(self.limit))
            result[batch, kind, : len(kept)] = kept
        return [result]


def _keep(boxes: Array, scores: Array, overlap: Array, floor: Array, limit: int) -> list[int]:
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas = (high - low).prod(1)
    left = np.flatnonzero(scores > floor)
    left = left[np.argsort(-scores[left], stable=True)]
    kept: list[int] = []
    while left.size and len(kept) < limit:
        best, left = left[0], left[1:]
        kept.append(best)
        sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
        shared = np.maximum(sides, 0).prod(1)
        left = left[~(shared / (areas[best] + areas[left] - shared) > overlap)]
    return kept

"""Pooling an image over boxes that the data gives."""

from dataclasses import dataclass

import numpy as np

from compiler.errors import Category
from compiler.ir.dims import Bindings
from compiler.ir.graph import Arrays, Primitive, Types, expect
from compiler.ir.primitives.elementwise import Op
from compiler.ir.primitives.index_maps import check_indices
from compiler.ir.types import F32, F64, Array, is_integer


@dataclass(frozen=True)
class RoiAlign(Primitive):
    """[box, channel, *bins] from images [N, channel, H, W], fp32 spans [box, 4], and each box's
    image. A span is the top, the left, the height and the width.

    Each bin has `ratio` bilinear samples along each axis, or with 0 about one for each element.
    ADD gives their mean, and MAX the greatest of their weighted corners.
    """

    op: Op
    bins: tuple[int, int]
    ratio: int

    def infer(self, inputs: Types) -> Types:
        x, spans, images = inputs
        fits = x.dtype in (F32, F64) and spans.dtype == F32 and is_integer(images.dtype)
        expect(fits, f"cannot pool {x} over {spans} of {images}", Category.INVALID_MODEL)
        return [x.with_shape((images.size, x.shape[1], *self.bins))]

    def evaluate(self, inputs: Arrays, sizes: Bindings) -> Arrays:
        x, spans, images = inputs
        check_indices(images, len(x))
        result = np.zeros((len(spans), x.shape[1], *self.bins), x.dtype)
        for pooled, image, (top, left, height, width) in zip(result, images, spans, strict=True):
            rows, down = self._taps(top, height, self.bins[0], x.shape[2])
            columns, across = self._taps(left, width, self.bins[1], x.shape[3])
            if rows.size and columns.size and x.size:
                taps = x[image][:, rows][..., columns] * np.multiply.outer(down, across)
                pooled[...] = taps.max((2, 4)) if self.op is Op.MAX else 4 * taps.mean((2, 4))
        return [result]

    def _taps(self, start: float, extent: float, bins: int, size: int) -> tuple[Array, Array]:
        """The indices and the weights along one axis, each [bin, tap]."""
        length = extent / bins
        count = self.ratio or (int(np.ceil(length)) if length > 0 else 0)
        starts = start + np.arange(bins, dtype=F32)[:, None] * length
        places = starts + (np.arange(count, dtype=F32) + 0.5) * length / max(count, 1)
        share, below = np.modf(np.clip(np.nan_to_num(places), 0, size - 1))
        indices = np.minimum(np.hstack([below, below + 1]).astype(int), size - 1)
        near = (places >= -1) & (places <= size)
        return indices, np.hstack([(1 - share) * near, share * near])

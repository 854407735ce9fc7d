"""K and V as tensor maps, for `TmaHeads` in `kernels/gpu/attention/warp_specialized.h`."""

from dataclasses import dataclass

from compiler.hardware.architectures import CHUNK_BYTES
from compiler.ir import dims
from compiler.ir.dims import Dim, Symbol
from compiler.ir.gemm import Gemm
from compiler.ir.graph import Value
from compiler.ir.types import F16, SHORT_FLOATS
from compiler.plan import TensorMap
from compiler.schedule.addressing import Addressing, Axes, Strided, any_index

_BATCH_AXES = 3
_PANEL_CHANNELS = 64


@dataclass(frozen=True)
class Heads:
    source: Value
    """The stored value that holds the elements."""
    start: Dim
    channels: Dim
    axes: Axes
    """The keys, and then the three batch axes from the innermost."""

    def tensor_map(self, buffer: int, tile_n: int) -> TensorMap:
        # No map can be empty. Without keys, the kernel loads no tile.
        sizes = (self.channels, *(dims.maximum(size, 1) for size, _ in self.axes))
        strides = tuple(F16.itemsize * stride for _, stride in self.axes)
        box = (_PANEL_CHANNELS, tile_n, *[1] * _BATCH_AXES)
        return TensorMap(buffer, F16.itemsize * self.start, sizes, strides, box)


def tma_heads(layouts: Addressing, attention: Gemm) -> tuple[Heads, Heads] | None:
    """K and V, if each of their axes has one stride that TMA can take."""
    if attention.dtype not in SHORT_FLOATS:
        return None
    _, k, v = attention.node.inputs[:3]
    keys, values = _heads(layouts, k, key_axis=-1), _heads(layouts, v, key_axis=-2)
    return (keys, values) if keys and values else None


def _heads(layouts: Addressing, x: Value, key_axis: int) -> Heads | None:
    index, channel_axis = any_index(x.shape), -3 - key_axis
    parts = (index[:-2], [index[key_axis]], [index[channel_axis]])
    moving = [[at for at in part if isinstance(at, Symbol)] for part in parts]
    found = Strided.of(*layouts.address(x, index), moving)
    channels = x.shape[channel_axis]
    if not found or not found.rows or found.k != ((channels, 1),):
        return None
    if len(found.batches) > _BATCH_AXES:
        return None
    unused = ((1, channels),) * (_BATCH_AXES - len(found.batches))
    axes = (*found.rows, *found.batches[::-1], *unused)
    strides = [stride for _, stride in axes]
    is_legal = 0 not in strides and all(
        dims.is_multiple(n * F16.itemsize, CHUNK_BYTES) and dims.is_at_most(0, n)
        for n in (found.start, *strides)
    )
    return Heads(found.source, found.start, channels, axes) if is_legal else None

"""A GEMM's operands as tensor maps, for the loaders in `kernels/gpu/gemm/tma_loader.h`.

A tensor map's elements have two bytes. So for 8-bit operands, K and channels are counted in pairs.
"""

import dataclasses
from dataclasses import dataclass

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim, Symbol
from compiler.ir.gemm import Gemm
from compiler.ir.graph import Value
from compiler.ir.types import Shape
from compiler.plan import Im2col, TensorMap
from compiler.schedule.addressing import Addressing, any_index

TILE_K = 64
"""The halves in a box's longest row, which has 128 bytes."""

_ALIGNMENT = 16
"""TMA needs addresses and strides that are multiples of this many bytes."""
_LARGEST_WINDOW_STRIDE = 8
_LARGEST_SPAN = {1: 1 << 15, 2: 1 << 7, 3: 1 << 4}
"""For each number of spatial axes, the widest window whose corners an im2col map can hold."""


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices whose K axis is dense. The offset and the strides are in bytes."""

    source: Value
    """The stored value that holds the elements."""
    offset: Dim
    k: Dim
    rows: Dim
    row_stride: Dim
    batches: Dim
    """It is 1 if every batch of the GEMM reads the same matrix."""
    batch_stride: Dim

    def tensor_map(self, buffer: int, box_rows: int) -> TensorMap:
        sizes, strides = (self.k, self.rows, self.batches), (self.row_stride, self.batch_stride)
        box = (_step_channels(self.k), box_rows, 1)
        return TensorMap(buffer, self.offset, sizes, strides, box)

    def permuted_tensor_map(self, buffer: int, run: int) -> TensorMap:
        """For `PermutedLoader`: row `run * t + 2j + e` is at (e, t, j)."""
        sizes = (self.k, 2, self.rows // run, run // 2, self.batches)
        strides = (self.row_stride, run * self.row_stride, 2 * self.row_stride, self.batch_stride)
        return TensorMap(buffer, self.offset, sizes, strides, (TILE_K, 2, 4, run // 2, 1))

    @property
    def is_batched(self) -> bool:
        return self.batches != 1


@dataclass(frozen=True)
class WindowAxis:
    outputs: Dim
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Images:
    """A convolution's input. Its axes are the channels, the spatial ones from the innermost, and
    the images. The offset and the strides are in bytes."""

    source: Value
    """The stored value that holds the elements."""
    offset: Dim
    sizes: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    group_channels: int
    window: tuple[WindowAxis, ...]

    @property
    def can_share_taps(self) -> bool:
        """Whether the taps of the innermost axis can read one tile, as `halo.h` explains."""
        axis, step = self.window[0], _step_channels(self.group_channels)
        return axis.stride == 1 and axis.taps > 1 and step in (TILE_K, self.group_channels)

    def with_halo(self) -> "Images":
        """With a window of one tap on the innermost axis, which then visits the padding too."""
        axis, *others = self.window
        widened = dataclasses.replace(axis, outputs=axis.outputs + axis.span - 1, taps=1)
        return dataclasses.replace(self, window=(widened, *others))

    def tensor_map(self, buffer: int, box_rows: int) -> TensorMap:
        windows = Im2col(
            tuple(-axis.before for axis in self.window),
            tuple(axis.after + 1 - axis.span for axis in self.window),
            tuple(axis.stride for axis in self.window),
        )
        box = (_step_channels(self.group_channels), box_rows)
        return TensorMap(buffer, self.offset, self.sizes, self.strides, box, windows)


@dataclass(frozen=True)
class TmaOperands:
    """K is `taps` runs of `channels`, and each run is loaded in whole K tiles."""

    a: Matrix | Images
    b: Matrix
    taps: int
    channels: Dim

    @property
    def step_channels(self) -> int:
        return _step_channels(self.channels)


def _step_channels(channels: Dim) -> int:
    """The channels in a row of A's box. Filling a longer row with zeros would be slow."""
    return next((n for n in (16, 32) if dims.is_at_most(channels, n)), TILE_K)


def tma_operands(layouts: Addressing, gemm: Gemm) -> TmaOperands | None:
    """None unless tensor maps describe both operands, and B's rows can be permuted in eights."""
    if gemm.dtype.itemsize > 2 or not dims.is_multiple(gemm.n, 8) or not dims.is_at_most(1, gemm.k):
        return None
    b = _matrix(layouts, gemm, is_a=False)
    if b and not gemm.padded_axes and (a := _matrix(layouts, gemm, is_a=True)):
        return TmaOperands(a, b, 1, a.k)
    if b and (images := _images(layouts, gemm)):
        taps = dims.product(axis.taps for axis in images.window)
        assert isinstance(taps, int)
        return TmaOperands(images, b, taps, images.group_channels)
    return None


def why_not_tma(gemm: Gemm) -> str:
    """For a GEMM of 8-bit or 16-bit operands that has no `tma_operands`."""
    if not dims.is_multiple(gemm.n, 8):
        is_known = isinstance(gemm.n, int)
        return f"its N, {gemm.n}, is not a multiple of 8" if is_known else "its N is open"
    if not dims.is_at_most(1, gemm.k):
        return "its K is open, and may be zero"
    if isinstance(gemm.node.op, p.Conv):
        return "its window, its groups or its input's layout do not suit TMA's im2col mode"
    return "an operand has more than one stride for its rows or for its batches"


def _matrix(layouts: Addressing, gemm: Gemm, is_a: bool) -> Matrix | None:
    found = layouts.strided(gemm, is_a)
    if not found or len(found.batches) > 1 or len(found.rows) > 1 or found.k != ((gemm.k, 1),):
        return None
    rows, row_stride = found.rows[0] if found.rows else (1, gemm.k)
    batches, batch_stride = found.batches[0] if found.batches else (1, 0)
    size = gemm.dtype.itemsize
    offset, row_stride, batch_stride = size * found.start, size * row_stride, size * batch_stride
    if row_stride == 0 or not _are_legal(offset, row_stride, batch_stride):
        return None
    source, batches = found.source, 1 if batch_stride == 0 else batches
    return Matrix(source, offset, size * gemm.k // 2, rows, row_stride, batches, batch_stride)


def _images(layouts: Addressing, gemm: Gemm) -> Images | None:
    op, x, size = gemm.node.op, gemm.node.inputs[0], gemm.dtype.itemsize
    channels = size * gemm.k_shape[-1] // 2
    if not isinstance(op, p.Conv) or not isinstance(channels, int):
        return None
    # Past the last channel TMA reads zeros, but past a group's last it would read the next group.
    if op.groups > 1 and channels % _step_channels(channels):
        return None
    window = _window(op.window, x.shape[2:])
    index = any_index(x.shape)
    source, offset = layouts.address(x, index)
    axes, strides = (1, *range(x.rank - 1, 1, -1), 0), []
    for axis in axes:
        at = index[axis]
        stride, offset = dims.split_linear(offset, at) if isinstance(at, Symbol) else (0, offset)
        strides.append(stride)
    is_linear = dims.symbols_of(offset, *strides).isdisjoint(index)
    offset, in_bytes = size * offset, tuple(size * n for n in strides[1:])
    if not window or not is_linear or strides[0] != 1 or not _are_legal(offset, *in_bytes):
        return None
    sizes = (size * x.shape[1] // 2, *(x.shape[axis] for axis in axes[1:]))
    return Images(source, offset, sizes, in_bytes, channels, window)


def _window(window: p.Window, inputs: Shape) -> tuple[WindowAxis, ...] | None:
    """Its axes from the innermost, if im2col mode can step through it."""
    axes, outputs = [], window.positions(inputs)
    for i in reversed(range(len(outputs))):
        taps, before, after = window.size[i], window.before[i], window.after[i]
        if not (isinstance(taps, int) and isinstance(before, int) and isinstance(after, int)):
            return None
        axis = WindowAxis(outputs[i], taps, window.strides[i], window.dilations[i], before, after)
        # With more padding an empty input would have outputs, and no tensor map can be empty.
        fits = before + after < axis.span or (isinstance(inputs[i], int) and inputs[i] != 0)
        fits &= max(axis.span, before, after + 1) <= _LARGEST_SPAN.get(len(outputs), 0)
        if not fits or axis.stride > _LARGEST_WINDOW_STRIDE:
            return None
        axes.append(axis)
    return tuple(axes)


def _are_legal(*distances: Dim) -> bool:
    return all(
        dims.is_multiple(each, _ALIGNMENT) and dims.is_at_most(0, each) for each in distances
    )

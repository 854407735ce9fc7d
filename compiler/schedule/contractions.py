"""A matmul or a convolution, seen as a batch of matrix products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.architectures import Architecture
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.graph import Node, Primitive, Value
from compiler.ir.types import F16, F32, F64, I32, DType, Shape, halved
from compiler.schedule.indexing import Index, unflatten

CHUNK_BYTES = 16
"""What a GPU thread copies into a tile at once."""

ATTENTION_ROWS = 64
"""The queries of one block."""


def is_tiled(op: Primitive, x: Value, w: Value) -> bool:
    """Whether the matrix template computes it. Otherwise it is a loop in an ordinary kernel."""
    if x.dtype not in (F16, F32, F64, I32):
        return False
    if isinstance(op, p.Conv):
        return op.groups == 1 or w.shape[1] != 1
    return isinstance(op, p.MatMul | p.Attention)


def depth_of(op: Primitive, w: Value) -> Dim:
    """The terms in each sum of a matmul or a convolution."""
    return dims.product(w.shape[1:]) if isinstance(op, p.Conv) else w.shape[-2]


def attention_keys(architecture: Architecture) -> int:
    """The keys in a tile. Cards with little shared memory are short of registers too."""
    return 64 if architecture.shared_bytes > 64 << 10 else 32


def attention_tile(architecture: Architecture, depth: Dim, width: Dim) -> int | None:
    """The shared memory that `kernels/gpu/attention.h` needs, if it takes heads of these sizes."""
    if not all(isinstance(n, int) and n % 8 == 0 and 0 < n <= 128 for n in (depth, width)):
        return None
    row_bytes = 128 if dims.is_at_most(dims.maximum(depth, width), 64) else 256
    keys = attention_keys(architecture)
    needed = (ATTENTION_ROWS + 4 * keys) * row_bytes + ATTENTION_ROWS * (keys + 4) * 4
    return needed if needed <= architecture.shared_bytes else None


@dataclass(frozen=True)
class Operand:
    """An input of a product, as rows that each run along the depth."""

    value: Value
    rows: Dim
    depth_shape: Shape
    depth_axis: int
    """The value's axis along which the depth runs fastest."""
    index: Callable[[Dim, Dim, Index], Index]
    """From a batch, a row and an index in `depth_shape`."""
    padded_axes: Sequence[int] = ()

    def chunk_index(self, batch: Dim, row: Dim, k: Dim) -> Index:
        return self.index(batch, row, unflatten(k, self.depth_shape))


@dataclass(frozen=True)
class Product:
    """`batches` products of [rows, depth] by [depth, columns].

    A convolution has a product for each group, a row for each pixel, and a depth of taps by
    channels.
    """

    node: Node

    @property
    def _conv(self) -> p.Conv | None:
        return self.node.op if isinstance(self.node.op, p.Conv) else None

    @property
    def dtype(self) -> DType:
        """In which the operands are multiplied."""
        assert isinstance(self.node.op, p.Contraction)
        dtype = self.node.inputs[0].dtype
        return halved(dtype) if self.node.op.half else dtype

    @property
    def has_weights(self) -> bool:
        """Whether the right operand is a constant that can be laid out for the kernel."""
        w = self.node.inputs[1]
        return isinstance(w.op, p.Constant) and w.size != 0

    @property
    def batch_shape(self) -> Shape:
        return (self._conv.groups,) if self._conv else self.node.inputs[1].shape[:-2]

    @property
    def row_shape(self) -> Shape:
        shape = self.node.outputs[0].shape
        return (shape[0], *shape[2:]) if self._conv else shape[len(self.batch_shape) : -1]

    @property
    def depth_shape(self) -> Shape:
        w = self.node.inputs[1]
        return (*w.shape[2:], w.shape[1]) if self._conv else (w.shape[-2],)

    @property
    def batches(self) -> Dim:
        return dims.product(self.batch_shape)

    @property
    def rows(self) -> Dim:
        return dims.product(self.row_shape)

    @property
    def depth(self) -> Dim:
        return depth_of(self.node.op, self.node.inputs[1])

    @property
    def columns(self) -> Dim:
        w = self.node.inputs[1]
        return w.shape[0] // self._conv.groups if self._conv else w.shape[-1]

    def operands(self) -> list[Operand]:
        """Left and right. Attention is the product of its scores, and V comes third."""
        x, w, *more = self.node.inputs
        axes = (1, 1) if self._conv else (x.rank - 1, w.rank - 2)
        operands = [
            Operand(x, self.rows, self.depth_shape, axes[0], self.left, self.padded_axes),
            Operand(w, self.columns, self.depth_shape, axes[1], self.right),
        ]
        for v in more[:1]:
            operands.append(Operand(v, self.columns, v.shape[-1:], v.rank - 1, self._value))
        return operands

    def _value(self, batch: Dim, key: Dim, depths: Index) -> Index:
        return (*unflatten(batch, self.batch_shape), key, *depths)

    def left(self, batch: Dim, row: Dim, depths: Index) -> Index:
        """`depths` is an index in `depth_shape`. For a convolution the result may be padding."""
        rows = unflatten(row, self.row_shape)
        return self.left_at(unflatten(batch, self.batch_shape), rows, depths)

    def left_at(self, batches: Index, rows: Index, depths: Index) -> Index:
        if not self._conv:
            return (*batches, *rows, *depths)
        channel = batches[0] * self.depth_shape[-1] + depths[-1]
        return (rows[0], channel, *under_window(self._conv.window, rows[1:], depths[:-1]))

    def right(self, batch: Dim, column: Dim, depths: Index) -> Index:
        return self.right_at(unflatten(batch, self.batch_shape), (column,), depths)

    def right_at(self, batches: Index, columns: Index, depths: Index) -> Index:
        if not self._conv:
            return (*batches, *depths, *columns)
        *taps, channel = depths
        return (batches[0] * self.columns + columns[0], channel, *taps)

    def result(self, batch: Dim, row: Dim, column: Dim) -> Index:
        rows = unflatten(row, self.row_shape)
        if not self._conv:
            return (*unflatten(batch, self.batch_shape), *rows, column)
        return (rows[0], batch * self.columns + column, *rows[1:])

    @property
    def padded_axes(self) -> list[int]:
        """The left operand's axes on which `left` may be out of range."""
        if not self._conv:
            return []
        amounts = zip(self._conv.window.before, self._conv.window.after, strict=True)
        return [axis for axis, pair in enumerate(amounts, 2) if pair != (0, 0)]


def under_window(window: p.Window, position: Sequence[Dim], tap: Sequence[Dim]) -> Index:
    """Where in the input one tap of the window at `position` is."""
    steps = zip(position, window.strides, tap, window.dilations, window.before, strict=True)
    return tuple(at * stride + t * dilation - before for at, stride, t, dilation, before in steps)

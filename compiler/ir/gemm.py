"""A matmul or a convolution, seen as a batch of GEMMs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.graph import Node, Primitive, Value
from compiler.ir.indexing import Index, unflatten
from compiler.ir.types import BYTES, F16, F32, F64, I32, DType, Shape, arithmetic_type, is_integer

SERIAL_PRODUCTS = 512
"""How many terms of a long contraction are added one after another, into one partial sum."""


def is_tiled(op: Primitive, x: Value, w: Value) -> bool:
    """Whether a tiled GEMM kernel computes it. Otherwise it is a loop in an ordinary kernel."""
    sums_bytes = isinstance(op, p.Contraction) and op.accumulator_type == I32
    if x.dtype not in (F16, F32, F64, I32) and not sums_bytes:
        return False
    if isinstance(op, p.Conv):
        return op.groups == 1 or w.shape[1] != 1
    return isinstance(op, p.MatMul | p.Attention)


def cpu_k_step(operand_type: DType) -> int:
    """How many elements of K a CPU multiplies in one 32-bit lane."""
    return 4 // operand_type.itemsize if is_integer(operand_type) else 1


def k_of(op: Primitive, w: Value) -> Dim:
    """The number of terms in each sum of a matmul or a convolution whose second input is `w`."""
    return dims.product(w.shape[1:]) if isinstance(op, p.Conv) else w.shape[-2]


@dataclass(frozen=True)
class Operand:
    """An input of a GEMM, seen as rows that each run along K. A has M such rows, and B has N."""

    value: Value
    rows: Dim
    k_shape: Shape
    k_axis: int
    """The value's axis along which K runs fastest."""
    index: Callable[[Dim, Dim, Index], Index]
    """Gives the index in the value from a batch, a row and an index in `k_shape`."""
    padded_axes: Sequence[int] = ()

    def index_at(self, batch: Dim, row: Dim, k: Dim) -> Index:
        return self.index(batch, row, unflatten(k, self.k_shape))


@dataclass(frozen=True)
class Gemm:
    """`batches` products of a matrix A of [M, K] by a matrix B of [K, N].

    A convolution is an implicit GEMM: it has a batch for each group, a row for each output pixel
    and a column for each filter, and K runs over the window's taps and then the channels.
    """

    node: Node

    @property
    def _conv(self) -> p.Conv | None:
        return self.node.op if isinstance(self.node.op, p.Conv) else None

    @property
    def dtype(self) -> DType:
        """The type in which the operands are multiplied."""
        assert isinstance(self.node.op, p.Contraction)
        return self.node.op.multiplied_as(self.node.inputs[0].dtype)

    @property
    def accumulator_type(self) -> DType:
        return I32 if is_integer(self.dtype) else arithmetic_type(self.dtype)

    def stored_type(self, operand: Operand) -> DType:
        """The type in which a GPU reads it. Unsigned bytes are multiplied by signed ones."""
        return operand.value.dtype if self.dtype in BYTES else self.dtype

    @property
    def block_weights(self) -> Value | None:
        """The result of the `BlockDecode` that B is, if the GEMM is to decode B as it loads it."""
        x, w = self.node.inputs[:2]
        is_plain = isinstance(self.node.op, p.MatMul) and x.dtype != F64
        return p.block_weights_of(w) if is_plain else None

    @property
    def batch_shape(self) -> Shape:
        return (self._conv.groups,) if self._conv else self.node.inputs[1].shape[:-2]

    @property
    def m_shape(self) -> Shape:
        shape = self.node.outputs[0].shape
        return (shape[0], *shape[2:]) if self._conv else shape[len(self.batch_shape) : -1]

    @property
    def k_shape(self) -> Shape:
        w = self.node.inputs[1]
        return (*w.shape[2:], w.shape[1]) if self._conv else (w.shape[-2],)

    @property
    def batches(self) -> Dim:
        return dims.product(self.batch_shape)

    @property
    def m(self) -> Dim:
        return dims.product(self.m_shape)

    @property
    def n(self) -> Dim:
        w = self.node.inputs[1]
        return w.shape[0] // self._conv.groups if self._conv else w.shape[-1]

    @property
    def k(self) -> Dim:
        return k_of(self.node.op, self.node.inputs[1])

    def operands(self) -> list[Operand]:
        """A and B. Attention counts as the GEMM of its scores, with V as a third operand."""
        x, w, *more = self.node.inputs
        axes = (1, 1) if self._conv else (x.rank - 1, w.rank - 2)
        operands = [
            Operand(x, self.m, self.k_shape, axes[0], self._a_index, self.padded_axes),
            Operand(w, self.n, self.k_shape, axes[1], self._b_index),
        ]
        for v in more[:1]:
            operands.append(Operand(v, self.n, v.shape[-1:], v.rank - 1, self._v_index))
        return operands

    def index_in_a(self, batches: Index, rows: Index, ks: Index) -> Index:
        """The arguments are indices in `batch_shape`, `m_shape` and `k_shape`.

        For a convolution, the result may lie in the padding.
        """
        if not self._conv:
            return (*batches, *rows, *ks)
        channel = batches[0] * self.k_shape[-1] + ks[-1]
        return (rows[0], channel, *under_window(self._conv.window, rows[1:], ks[:-1]))

    def index_in_b(self, batches: Index, columns: Index, ks: Index) -> Index:
        if not self._conv:
            return (*batches, *ks, *columns)
        *taps, channel = ks
        return (batches[0] * self.n + columns[0], channel, *taps)

    def index_in_result(self, batch: Dim, row: Dim, column: Dim) -> Index:
        rows = unflatten(row, self.m_shape)
        if not self._conv:
            return (*unflatten(batch, self.batch_shape), *rows, column)
        return (rows[0], batch * self.n + column, *rows[1:])

    @property
    def padded_axes(self) -> list[int]:
        """The axes on which `index_in_a` may be out of range."""
        if not self._conv:
            return []
        amounts = zip(self._conv.window.before, self._conv.window.after, strict=True)
        return [axis for axis, pair in enumerate(amounts, 2) if pair != (0, 0)]

    def _a_index(self, batch: Dim, row: Dim, ks: Index) -> Index:
        rows = unflatten(row, self.m_shape)
        return self.index_in_a(unflatten(batch, self.batch_shape), rows, ks)

    def _b_index(self, batch: Dim, column: Dim, ks: Index) -> Index:
        return self.index_in_b(unflatten(batch, self.batch_shape), (column,), ks)

    def _v_index(self, batch: Dim, key: Dim, ks: Index) -> Index:
        return (*unflatten(batch, self.batch_shape), key, *ks)


def under_window(window: p.Window, position: Sequence[Dim], tap: Sequence[Dim]) -> Index:
    """Where in the input one tap of the window at `position` is."""
    steps = zip(position, window.strides, tap, window.dilations, window.before, strict=True)
    return tuple(at * stride + t * dilation - before for at, stride, t, dilation, before in steps)

"""The NumPy-like vocabulary in which importers and passes write graphs.

Each method checks what can be checked now, leaves a `Require` for what cannot, and cancels what
is trivially redundant. Axes may be negative. A Python number or a `Dim` may stand for an operand,
and takes the type of the others.
"""

from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from compiler.errors import Category, Error
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Compound, Dim, Expr, Function, Symbol
from compiler.ir.emitter import Emitter
from compiler.ir.folding import dims_of, scalar_of, source_of
from compiler.ir.graph import Value, expect
from compiler.ir.primitives import Op, Relation
from compiler.ir.types import (
    BOOL,
    I64,
    DType,
    Shape,
    is_integer,
    replaced,
    value_range,
)

Operand: TypeAlias = Value | float | Dim


def normal_axis(axis: int, rank: int) -> int:
    expect(-rank <= axis < rank, f"axis {axis} is outside rank {rank}", Category.INVALID_MODEL)
    return axis % rank


class Builder(Emitter):
    def __init__(self, parent: Self | None = None) -> None:
        super().__init__(parent)
        self._reads: ChainMap[Value, list[Dim]] = (
            parent._reads.new_child() if parent else ChainMap()
        )
        self._positions: dict[Value, Value] = dict(parent._positions) if parent else {}

    def absorb(self, region: Self) -> None:
        super().absorb(region)
        self._reads.update(region._reads.maps[0])

    # Sources, and reading tensors as dimensions.

    def constant(self, contents: Any, dtype: DType | None = None) -> Value:
        with np.errstate(over="ignore"):
            return self.emit(p.Constant(np.asarray(contents, dtype)))

    def scalar(self, number: float | Dim, dtype: DType) -> Value:
        if isinstance(number, Expr):
            return self.cast(self.emit(p.Sizes((number,), (), I64)), dtype)
        return self.constant(number, dtype)

    def sizes(self, values: Sequence[Dim]) -> Value:
        """An int64 vector of dimensions."""
        return self.emit(source_of(values, (len(values),), I64))

    def full(self, shape: Iterable[Dim], number: float | Dim, dtype: DType) -> Value:
        return self.broadcast(self.scalar(number, dtype), shape)

    def iota(self, length: Dim, axis: int = 0, rank: int = 1) -> Value:
        """0, 1, ... as int64, along one axis of a shape whose other axes are 1."""
        shape = replaced((1,) * rank, normal_axis(axis, rank), length)
        return self.reshape(self.emit(p.Iota(length)), shape)

    def read(self, x: Value, low: int | None = None, high: int | None = None) -> list[Dim]:
        """The elements of a small integer or boolean tensor, as dimensions.

        Where they are not shape arithmetic, the host reads them when the program runs, and
        refuses any outside `low` to `high`. Bounds make later arithmetic on them simpler.
        """
        known = dims_of(x)
        if known is not None:
            return known
        if x not in self._reads:
            count = x.size
            if not isinstance(count, int):
                raise Error(Category.SHAPE, f"the length of {x.type} must be known to compile")
            integral = is_integer(x.dtype) or x.dtype == BOOL
            expect(integral, f"needs integers, not {x.dtype.name}", Category.INVALID_MODEL)
            least, most = map(int, value_range(x.dtype))
            limits = (least if low is None else low, most if high is None else high)
            name = f"operand of {self.origin}" if self.origin else "operand"
            symbols = tuple(Symbol(f"element {i} of an {name}", *limits) for i in range(count))
            self.emit_all(p.Read(symbols), x)
            self._reads[x] = list(symbols)
        return list(self._reads[x])

    def nonzero(self, mask: Value) -> Value:
        """Where a boolean vector is true. Asked again, it gives the same tensor and length."""
        if mask not in self._positions:
            most = min(dims.bounds(mask.size)[1], dims.MAX_SIZE)
            count = Symbol(f"the number of elements that {self.origin} finds", 0, most)
            self._positions[mask] = self.emit(p.NonZero(count), mask)
        return self._positions[mask]

    # Checks.

    def require(self, left: Dim, relation: Relation, right: Dim, message: str) -> None:
        """Refuse the model now if the relation cannot hold, or a run in which it does not."""
        holds = relation.holds(left, right)
        if holds is None:
            self.emit_all(p.Require(left, relation, right, message))
        elif not holds:
            raise Error(Category.SHAPE, f"{message}: {left} {relation.value} {right}")

    def match(self, x: Value, shape: Iterable[Dim], message: str = "sizes differ") -> Value:
        """`x`, typed with a shape that it is required to have."""
        shape = tuple(shape)
        if x.rank != len(shape):
            expect(False, f"{message}: {list(x.shape)} is not {list(shape)}")
        for actual, wanted in zip(x.shape, shape, strict=True):
            self.require(actual, Relation.EQUAL, wanted, message)
        return self._reshape(x, shape)

    # Index maps.

    def reshape(self, x: Value, shape: Iterable[Dim]) -> Value:
        shape = tuple(shape)
        if shape != x.shape:
            self.require(dims.product(shape), Relation.EQUAL, x.size, "a reshape changes the size")
        return self._reshape(x, shape)

    def _reshape(self, x: Value, shape: Shape) -> Value:
        if x.shape != shape and isinstance(x.op, p.Reshape):
            x = x.inputs[0]
        return x if x.shape == shape else self.emit(p.Reshape(shape), x)

    def unsqueeze(self, x: Value, *axes: int) -> Value:
        """The axes count in the result."""
        shape = list(x.shape)
        for axis in sorted(normal_axis(axis, x.rank + len(axes)) for axis in axes):
            shape.insert(axis, 1)
        return self._reshape(x, tuple(shape))

    def squeeze(self, x: Value, *axes: int) -> Value:
        dropped = {normal_axis(axis, x.rank) for axis in axes}
        for axis in sorted(dropped):
            self.require(x.shape[axis], Relation.EQUAL, 1, f"cannot squeeze axis {axis}")
        return self._reshape(x, tuple(n for i, n in enumerate(x.shape) if i not in dropped))

    def with_rank(self, x: Value, rank: int) -> Value:
        """`x` with axes of size 1 in front."""
        if x.rank > rank:
            expect(False, f"{x.type} has more than {rank} axes")
        return self._reshape(x, (1,) * (rank - x.rank) + x.shape)

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        op = p.Transpose(tuple(order))
        op.infer([x.type])
        if isinstance(x.op, p.Transpose):
            return self.transpose(x.inputs[0], [x.op.order[axis] for axis in op.order])
        return x if op.order == tuple(range(x.rank)) else self.emit(op, x)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        order = list(range(x.rank))
        order.insert(normal_axis(destination, x.rank), order.pop(normal_axis(source, x.rank)))
        return self.transpose(x, order)

    def broadcast(self, x: Value, shape: Iterable[Dim]) -> Value:
        """One-way broadcasting, as `numpy.broadcast_to`."""
        shape = tuple(shape)
        x = self.with_rank(x, len(shape))
        if x.shape == shape:
            return x
        for actual, wanted in zip(x.shape, shape, strict=True):
            self.require(actual, Relation.BROADCASTS, wanted, "shapes do not broadcast")
        if x.shape != shape and isinstance(x.op, p.Broadcast):
            x = x.inputs[0]
        # An axis that cannot have size 1 is not broadcast. It only takes the target's symbol for
        # its size, through a reshape, which is cheaper to index.
        pairs = zip(x.shape, shape, strict=True)
        x = self._reshape(x, tuple(b if _never_stretches(a, b) else a for a, b in pairs))
        return x if x.shape == shape else self.emit(p.Broadcast(shape), x)

    def common_shape(self, *shapes: Shape) -> Shape:
        """What `shapes` broadcast to, provided that they do."""
        longest = max(shapes, key=len)
        if all(shape == longest[len(longest) - len(shape) :] for shape in shapes):
            return longest
        rank = len(longest)
        columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
        return tuple(
            dims.broadcast(*(a for a in sizes if not any(_is_capped(a, b) for b in sizes)))
            for sizes in columns
        )

    def slice(self, x: Value, axis: int, start: Dim, length: Dim, step: Dim = 1) -> Value:
        """`length` elements of one axis. The caller sees to it that they exist."""
        axis = normal_axis(axis, x.rank)
        if (start, length, step) == (0, x.shape[axis], 1):
            return x
        shape, starts, steps = replaced(x.shape, axis, length), (0,) * x.rank, (1,) * x.rank
        outer = p.Slice(starts, steps, shape)
        if isinstance(x.op, p.Slice):
            outer = x.op
            x = x.inputs[0]
        start, step = outer.starts[axis] + start * outer.steps[axis], step * outer.steps[axis]
        op = p.Slice(replaced(outer.starts, axis, start), replaced(outer.steps, axis, step), shape)
        return self.emit(op, x)

    def pad(
        self, x: Value, before: Iterable[Dim], after: Iterable[Dim], fill: Operand = 0
    ) -> Value:
        op = p.Pad(tuple(before), tuple(after))
        if all(amount == 0 for amount in (*op.before, *op.after)):
            return x
        fill = self.reshape(self._operand(fill, x.dtype), ())
        for size in op.infer([x.type, fill.type])[0].shape:
            self.require(0, Relation.AT_MOST, size, "padding crops more than there is")
        return self.emit(op, x, fill)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        axis = normal_axis(axis, parts[0].rank)
        expect(all(x.rank == parts[0].rank for x in parts), "the inputs differ in rank")
        parts = [x for x in parts if x.shape[axis] != 0] or parts[:1]
        shape = tuple(_most_known(sizes) for sizes in zip(*(x.shape for x in parts), strict=True))
        message = "the inputs differ off the joined axis"
        parts = [self.match(x, replaced(shape, axis, x.shape[axis]), message) for x in parts]
        return parts[0] if len(parts) == 1 else self.emit(p.Concat(axis), *parts)

    def take(self, x: Value, indices: Value, axis: int = 0) -> Value:
        axis = normal_axis(axis, x.rank)
        if indices.size == 1 and (known := dims_of(indices)) is not None:
            size = x.shape[axis]
            index = known[0] + size * dims.if_less(known[0], 0)
            self.require(0, Relation.AT_MOST, index, "an index is before the start of its axis")
            self.require(index + 1, Relation.AT_MOST, size, "an index is past the end of its axis")
            return self._reshape(
                self.slice(x, axis, index, 1), replaced(x.shape, axis, *indices.shape)
            )
        return self.emit(p.Take(axis), x, indices)

    # Arithmetic.

    def cast(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.emit(p.Cast(dtype), x)

    def apply(self, op: Op, *operands: Operand) -> Value:
        """An elementwise operation, with NumPy's broadcasting.

        Adding 0 and multiplying by 1 are left out. That holds for infinities and NaN, and differs
        only in that `-0.0 + 0` stays negative. `x * 0` and `x - x` are never simplified.
        """
        typed = operands[1:] if op is Op.SELECT else operands
        dtype = next((x.dtype for x in typed if isinstance(x, Value)), I64)
        values = [self._operand(x, dtype) for x in operands]
        shape = self.common_shape(*(x.shape for x in values))
        if op in _NEUTRAL and values[0].dtype == values[1].dtype:
            for x, y in [values, values[::-1]] if op in (Op.ADD, Op.MUL) else [values]:
                if scalar_of(y) == _NEUTRAL[op] and y.size == 1 and x.shape == shape:
                    return x
        return self.emit(p.Elementwise(op), *(self._aligned(x, shape) for x in values))

    def _operand(self, x: Operand, dtype: DType) -> Value:
        return x if isinstance(x, Value) else self.scalar(x, dtype)

    def _aligned(self, x: Value, shape: Shape) -> Value:
        if x.rank == 0:
            return x
        x = self.with_rank(x, len(shape))
        return self.broadcast(x, [1 if a == 1 else b for a, b in zip(x.shape, shape, strict=True)])

    def add(self, x: Operand, y: Operand) -> Value:
        return self.apply(Op.ADD, x, y)

    def sub(self, x: Operand, y: Operand) -> Value:
        return self.apply(Op.SUB, x, y)

    def mul(self, x: Operand, y: Operand) -> Value:
        return self.apply(Op.MUL, x, y)

    def div(self, x: Operand, y: Operand) -> Value:
        return self.apply(Op.DIV, x, y)

    def minimum(self, x: Operand, y: Operand) -> Value:
        return self.apply(Op.MIN, x, y)

    def maximum(self, x: Operand, y: Operand) -> Value:
        return self.apply(Op.MAX, x, y)

    def equal(self, x: Operand, y: Operand) -> Value:
        return self.apply(Op.EQ, x, y)

    def less(self, x: Operand, y: Operand) -> Value:
        return self.apply(Op.LT, x, y)

    def where(self, condition: Value, x: Operand, y: Operand) -> Value:
        return self.apply(Op.SELECT, condition, x, y)

    def reduce(self, op: Op, x: Value, axes: Iterable[int], keep: bool = True) -> Value:
        """ADD, MUL, MIN or MAX over `axes`, which stay with size 1 if `keep`."""
        axes = sorted({normal_axis(axis, x.rank) for axis in axes})
        if real := tuple(axis for axis in axes if x.shape[axis] != 1):
            x = self.emit(p.Reduce(op, real), x)
        return x if keep else self.squeeze(x, *axes)

    def matmul(self, a: Value, b: Value) -> Value:
        """`numpy.matmul`. A right operand without real batch axes is never broadcast."""
        expect(a.rank > 0 and b.rank > 0, "cannot multiply a scalar as a matrix")
        if a.rank == 1:
            return self.squeeze(self.matmul(self.unsqueeze(a, 0), b), -2 if b.rank > 1 else -1)
        if b.rank == 1:
            return self.squeeze(self.matmul(a, self.unsqueeze(b, 1)), -1)
        depth, message = _most_known([a.shape[-1], b.shape[-2]]), "the inner sizes differ"
        a = self.match(a, replaced(a.shape, a.rank - 1, depth), message)
        b = self.match(b, replaced(b.shape, b.rank - 2, depth), message)
        batch = self.common_shape(a.shape[:-2], b.shape[:-2])
        a = self.broadcast(a, (*batch, *a.shape[-2:]))
        if all(size == 1 for size in b.shape[:-2]):
            return self.emit(p.MatMul(), a, self._reshape(b, b.shape[-2:]))
        return self.emit(p.MatMul(), a, self.broadcast(b, (*batch, *b.shape[-2:])))


_NEUTRAL = {Op.ADD: 0, Op.SUB: 0, Op.MUL: 1, Op.DIV: 1}


def _most_known(sizes: Sequence[Dim]) -> Dim:
    """Of sizes that are required to be equal, a known integer if there is one."""
    return next((size for size in sizes if isinstance(size, int)), sizes[0])


def _is_capped(size: Dim, other: Dim) -> bool:
    """Whether `size` is `min(other, n)` for an n above 1, as a slice of a position table is.

    The two broadcast only when they are equal.
    """
    if not isinstance(size, Compound) or size.function is not Function.MIN:
        return False
    rest = [operand for operand in size.operands if operand != other]
    return len(rest) < len(size.operands) and all(dims.bounds(n)[0] > 1 for n in rest)


def _never_stretches(size: Dim, target: Dim) -> bool:
    return target == 1 or dims.is_equal(size, 1) is False or _is_capped(size, target)

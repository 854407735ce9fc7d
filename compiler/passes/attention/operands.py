"""Lets attention read Q, K and V where they lie, with no kernel to scale, widen or repeat them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim, Symbol
from compiler.ir.folding import scalar_of
from compiler.ir.graph import Value
from compiler.ir.indexing import Index, aligned, through_view
from compiler.ir.primitives import Op
from compiler.ir.types import F16, F32, replaced
from compiler.passes.rewriting import is_op, with_constant

_DEEPEST = 12
"""How many nodes back from an operand the searches here look."""


def as_fp16(b: Builder, x: Value, depth: int = _DEEPEST) -> Value | None:
    """`x` as an fp16 value, if it is one or only a view of one that was widened."""
    if x.dtype == F16:
        return x
    if x.op == p.Cast(F32) and x.inputs[0].dtype == F16:
        return x.inputs[0]
    if isinstance(x.op, p.VIEWS) and depth and (source := as_fp16(b, x.inputs[0], depth - 1)):
        return b.emit(x.op, source)
    return None


def without_scale(b: Builder, x: Value, depth: int = _DEEPEST) -> tuple[Value, float]:
    """A value and a constant whose product is `x`.

    The constant is 1 unless that value is fp16 in the model, and so known to be in range.
    """
    if not depth or x.op is None:
        return x, 1
    if isinstance(x.op, p.VIEWS) or (x.op == p.Cast(F32) and x.inputs[0].dtype == F16):
        source, scale = without_scale(b, x.inputs[0], depth - 1)
        return (x, 1) if scale == 1 else (b.emit(x.op, source), scale)
    if is_op(x.op, Op.MUL) and (pair := with_constant(x.inputs)) and pair[0].shape == x.shape:
        factor = scalar_of(pair[1])
        if factor and math.isfinite(factor) and as_fp16(b, pair[0]):
            return pair[0], factor
    return x, 1


@dataclass(frozen=True)
class HeadGroups:
    """Grouped-query attention: `size` neighbouring heads of Q share one head of K and V.

    The heads are the last batch axis. A group's queries become the rows of one head, so its keys
    and values are read once. The rows go by query and then by head, which keeps the rows of a tile
    close together under a causal mask.
    """

    heads: Dim
    size: int

    @classmethod
    def of(cls, k: Value, v: Value) -> HeadGroups:
        heads = k.shape[-3] if k.rank > 2 else 1
        if not isinstance(heads, int):
            return cls(heads, 1)
        sizes = (n for n in range(heads, 1, -1) if heads % n == 0)
        return cls(heads, next((n for n in sizes if _repeats(k, n) and _repeats(v, n)), 1))

    def shared(self, b: Builder, x: Value) -> Value:
        """K or V, with one head for each group."""
        return x if self.size == 1 else b.slice(x, -3, 0, self.heads // self.size, self.size)

    def join_queries(self, b: Builder, x: Value, queries: Dim) -> Value:
        """Q, or an operand that broadcasts against the scores, with one head for each group."""
        if self.size == 1 or x.rank == 0 or x.shape[-3:-1] == (1, 1):
            return x
        *batch, heads, _, columns = x.shape
        groups = 1 if heads == 1 else heads // self.size
        x = b.broadcast(x, (*batch, groups * self.size, queries, columns))
        x = b.move_axis(b.reshape(x, (*batch, groups, self.size, queries, columns)), -3, -2)
        return b.reshape(x, (*batch, groups, queries * self.size, columns))

    def split_queries(self, b: Builder, x: Value, queries: Dim) -> Value:
        """The inverse of `join_queries`, for the result."""
        if self.size == 1:
            return x
        *batch, groups, _, columns = x.shape
        x = b.move_axis(b.reshape(x, (*batch, groups, queries, self.size, columns)), -3, -2)
        return b.reshape(x, (*batch, self.heads, queries, columns))


def _repeats(x: Value, size: int) -> bool:
    """Whether each run of `size` heads holds the same elements."""
    member = Symbol.below("member", size)
    head = Symbol.below("group", x.shape[-3] // size) * size + member
    index = tuple(0 if n == 1 else Symbol.below("at", n) for n in x.shape)
    return not _varies(x, replaced(index, x.rank - 3, head), member, _DEEPEST)


def _varies(x: Value, index: Index, symbol: Symbol, depth: int) -> bool:
    """Whether the element at `index` may depend on `symbol`."""
    if symbol not in dims.symbols_of(*index):
        return False
    if depth and isinstance(x.op, p.VIEWS):
        return _varies(x.inputs[0], through_view(x, index), symbol, depth - 1)
    if depth and isinstance(x.op, p.Elementwise | p.Cast):
        return any(_varies(each, aligned(index, each), symbol, depth - 1) for each in x.inputs)
    return True

"""Multiplies small integers in 16 bits, wherever every sum is then still the exact int32 one.

It takes the products that `byte_products` leaves, such as those of two activations.
A CPU multiplies pairs of int16. A GPU's matrix cores take fp16, which holds every integer up
to 2**11, and add in fp32, which holds every integer up to 2**24.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from compiler.hardware.architectures import CHUNK_BYTES
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.folding import array_of
from compiler.ir.gemm import is_tiled, k_of
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import F16, F32, I16, I32
from compiler.passes.ranges import are_whole_in_fp16, integer_range, largest_integer
from compiler.passes.rewriting import PassContext, Rewriter, rewrite

_WHOLE_IN_I16 = 2**15 - 1
_WHOLE_IN_F32 = 2**24
_CHUNK = CHUNK_BYTES // F16.itemsize
_MOST_PARTS = 6


def shorten_integer_products(graph: Graph, context: PassContext) -> Graph:
    """Precondition: proved bounds show that each operand, and each partial sum, is held exactly."""
    if context.architecture is None or (context.gpu and not context.architecture.matrix_cores):
        return graph

    def rule(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
        if not isinstance(op, p.Conv | p.MatMul) or inputs[0].dtype != I32:
            return None
        if op.operand_type is not None or not is_tiled(op, *inputs):
            return None
        shorten = _on_matrix_cores if context.gpu else _in_pairs
        return shorten(
            b, dataclasses.replace(op, operand_type=F16 if context.gpu else I16), *inputs
        )

    return rewrite(graph, rule)


def _in_pairs(b: Rewriter, op: p.Contraction, x: Value, w: Value) -> Value | None:
    has_weights = isinstance(w.op, p.Constant) and w.size != 0
    fits = has_weights and max(largest_integer(x), largest_integer(w)) <= _WHOLE_IN_I16
    return b.emit(op, x, w) if fits else None


def _on_matrix_cores(b: Rewriter, op: p.Contraction, x: Value, w: Value) -> Value | None:
    if not are_whole_in_fp16(x, w):
        return None
    for parts in _splits(b, op, x, w):
        if all(_adds_exactly(op, *part) for part in parts):
            sums = (b.emit(op, *(b.cast(each, F32) for each in part)) for part in parts)
            return functools.reduce(b.add, (b.cast(b.apply(Op.ROUND, y), I32) for y in sums))
    return None


def _splits(
    b: Rewriter, op: p.Contraction, x: Value, w: Value
) -> Iterator[list[tuple[Value, Value]]]:
    """The operands whole, and then cut along the summed axis into ever more parts."""
    yield [(x, w)]
    x_axis, w_axis = (1, 1) if isinstance(op, p.Conv) else (x.rank - 1, w.rank - 2)
    depth, is_grouped = w.shape[w_axis], isinstance(op, p.Conv) and op.groups > 1
    if is_grouped or not isinstance(depth, int):
        return
    for count in range(2, _MOST_PARTS + 1):
        size = -(-depth // (count * _CHUNK)) * _CHUNK
        spans = [(start, min(size, depth - start)) for start in range(0, depth, size)]
        yield [(b.slice(x, x_axis, *span), b.slice(w, w_axis, *span)) for span in spans]


def _adds_exactly(op: p.Contraction, x: Value, w: Value) -> bool:
    """Whether fp32 holds every partial sum exactly, in whatever order the terms are added."""
    worst = largest_integer(x) * largest_integer(w) * k_of(op, w)
    if dims.is_at_most(worst, _WHOLE_IN_F32):
        return True
    if (weights := array_of(w)) is None:
        return False
    axes = tuple(range(1, w.rank)) if isinstance(op, p.Conv) else w.rank - 2
    positive = np.maximum(weights, 0).sum(axes, np.int64)
    negative = positive - weights.sum(axes, np.int64)
    low, high = integer_range(x)
    down, up = max(-low, 0), max(high, 0)
    ends = positive * up + negative * down, positive * down + negative * up
    return bool(np.max(ends, initial=0) <= _WHOLE_IN_F32)

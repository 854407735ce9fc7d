"""Leaves quantised weights in one byte each where a kernel dequantises them in every run.

That is so for those with a scale for each block. As floats they would take four times the memory.
"""

from collections.abc import Sequence
from typing import TypeGuard

from compiler.ir import primitives as p
from compiler.ir.graph import Graph, Primitive, Value
from compiler.passes.rewriting import PassContext, Rewriter, rewrite


def widen_weights_in_kernels(graph: Graph, context: PassContext) -> Graph:
    """It only moves a widening cast from compile time into the kernel, so it is exact."""
    has_any = any(_is_held_in_bytes(node.op) for node in graph.walk())
    return rewrite(graph, _operands) if has_any else graph


def _is_held_in_bytes(op: Primitive | None) -> TypeGuard[p.Constant]:
    return isinstance(op, p.Constant) and op.wider is not None and op.array.itemsize == 1


def _operands(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    if not isinstance(op, p.Elementwise):
        return None
    operands = [_cast_when_read(b, x) for x in inputs]
    return None if operands == list(inputs) else b.emit(op, *operands)


def _cast_when_read(b: Rewriter, x: Value) -> Value:
    if not _is_held_in_bytes(x.op):
        return x
    return b.emit_unfolded(p.Cast(x.dtype), b.constant(x.op.array))

"""Local identities. Each makes the graph cheaper, or gives later passes one canonical form."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.folding import array_of, scalar_of
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import BOOL, F16, STRING, is_float
from compiler.passes.rewriting import (
    PassContext,
    Rewriter,
    downstream_of,
    is_op,
    rewrite,
    with_constant,
)


def simplify_algebra(graph: Graph, context: PassContext) -> Graph:
    activations = downstream_of(graph, lambda op: isinstance(op, p.Contraction))
    return rewrite(
        graph,
        _quantised_weights,
        _small_power,
        _exact_reciprocal,
        _decided_select,
        _lossless_cast,
        _broadcast_last,
        _merge_views,
        _part_of_concat,
        _shared_matrix,
        partial(_scale_after_matmul, activations=activations),
        regions=partial(_constant_captures, context=context),
    )


def _quantised_weights(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Folds the casts of constants that the importer left for `passes.qdq` to find. It is exact."""
    is_unfolded = isinstance(op, p.Cast) and isinstance(inputs[0].op, p.Constant)
    return b.emit(op, *inputs) if is_unfolded else None


def _constant_captures(
    b: Rewriter, op: Primitive, inputs: Sequence[Value], context: PassContext
) -> Sequence[Value] | None:
    """Moves constants that a region captures into it, where its contractions can pack them as
    weights. It is exact.
    """
    first = op.carried if isinstance(op, p.Loop) else 0
    known = {i: x.op for i, x in enumerate(inputs) if i >= first and isinstance(x.op, p.Constant)}
    if not known:
        return None
    regions = [simplify_algebra(_given(region, known), context) for region in op.regions]
    others = (x for i, x in enumerate(inputs) if i not in known)
    return b.emit_all(op.with_regions(regions), *others)


def _given(region: Graph, known: Mapping[int, p.Constant]) -> Graph:
    """`region`, with constants in place of some of its parameters."""
    b = Builder()
    new = {x: b.emit(known[i]) if i in known else x for i, x in enumerate(region.params)}
    for node in region.nodes:
        b.origin = node.origin
        outputs = b.emit_all(node.op, *(new[x] for x in node.inputs))
        new.update(zip(node.outputs, outputs, strict=True))
    params = [x for i, x in enumerate(region.params) if i not in known]
    return b.finish(params, [new[x] for x in region.results])


def _small_power(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Replaces common constant powers by products and square roots.

    No precondition: no step overflows unless the result does, and zeros, infinities, NaN and
    negative bases give what `pow` gives.
    """
    if not is_op(op, Op.POW) or inputs[0].shape != b.node.outputs[0].shape:
        return None
    x = inputs[0]
    match scalar_of(inputs[1]):
        case 1:
            return x
        case 2:
            return b.mul(x, x)
        case 3:
            return b.mul(b.mul(x, x), x)
        case 0.5:
            return _half_power(b, x)
        case -0.5:
            return b.div(1, _half_power(b, x))
        case 0.75:
            root = _half_power(b, x)
            return b.mul(root, b.apply(Op.SQRT, root))
        case -0.75:
            root = _half_power(b, x)
            return b.div(1, b.mul(root, b.apply(Op.SQRT, root)))
        case -1 if is_float(x.dtype):
            return b.div(1, x)
    return None


def _half_power(b: Rewriter, x: Value) -> Value:
    """`pow(x, 0.5)`. Unlike the square root, it is 0 for -0 and infinity for minus infinity."""
    return b.apply(Op.SQRT, b.where(b.equal(x, -math.inf), math.inf, b.where(b.equal(x, 0), 0, x)))


def _exact_reciprocal(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Multiplies by the reciprocal of a constant divisor.

    Precondition: the divisor is a power of two whose reciprocal is a normal number in every float
    type of 16 bits or more, so the result is exact. A quantiser's ties depend on the last bit of
    its division.
    """
    if not is_op(op, Op.DIV) or not is_float(inputs[0].dtype) or inputs[1].size != 1:
        return None
    divisor = scalar_of(inputs[1])
    if divisor is None or math.frexp(divisor)[0] != 0.5 or not 2**-14 <= divisor <= 2**14:
        return None
    return b.mul(inputs[0], b.div(1, inputs[1]))


def _decided_select(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Drops a select whose constant condition is the same everywhere. It is exact."""
    if not is_op(op, Op.SELECT) or (condition := array_of(inputs[0])) is None:
        return None
    if condition.all() or not condition.any():
        return b.broadcast(inputs[1 if condition.all() else 2], b.node.outputs[0].shape)
    return None


def _lossless_cast(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Merges two casts. Precondition: the type between them holds every value of the first type."""
    if not isinstance(op, p.Cast) or not isinstance(inputs[0].op, p.Cast):
        return None
    (between,), (first,) = inputs, inputs[0].inputs
    if STRING in (first.dtype, between.dtype, op.dtype):
        return None
    same_kind = first.dtype == BOOL or is_float(first.dtype) == is_float(between.dtype)
    standard = first.dtype.kind in "biuf" and between.dtype.kind in "iuf"
    if same_kind and standard and np.can_cast(first.dtype, between.dtype):
        return b.cast(first, op.dtype)
    return None


def _broadcast_last(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Computes on the small tensors, and broadcasts the result. It is exact."""
    if not isinstance(op, p.Elementwise | p.Cast):
        return None
    small = [_unstretched(x) for x in inputs]
    if small == list(inputs):
        return None
    return b.broadcast(b.emit(op, *small), b.node.outputs[0].shape)


def _unstretched(x: Value) -> Value:
    if isinstance(x.op, p.Broadcast):
        (source,) = x.inputs
        if all(a in (1, b) for a, b in zip(source.shape, x.shape, strict=True)):
            return source
    return x


def _merge_views(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Merges neighbouring reshapes and transposes. It is exact."""
    x = inputs[0]
    if isinstance(op, p.Transpose):
        moved = [axis for axis in op.order if x.shape[axis] != 1]
        if moved != sorted(moved):
            return b.transpose(x, op.order)
    elif not isinstance(op, p.Reshape):
        return None
    source, shape = x.inputs[0] if isinstance(x.op, p.Reshape) else x, b.node.outputs[0].shape
    return source if source.shape == shape else b.emit(p.Reshape(shape), source)


def _part_of_concat(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Replaces a slice of a concatenation by the part that it selects. It is exact.

    Detectors join the levels of their feature pyramids only to split them again.
    """
    joined = inputs[0].op
    if not isinstance(op, p.Slice) or not isinstance(joined, p.Concat):
        return None
    axis, start = joined.axis, op.starts[joined.axis]
    for part in inputs[0].inputs if op.steps[axis] == 1 else ():
        if start == 0 and op.shape[axis] == part.shape[axis]:
            for each, bounds in enumerate(zip(op.starts, op.shape, op.steps, strict=True)):
                part = part if each == axis else b.slice(part, each, *bounds)
            return part
        start -= part.shape[axis]
    return None


def _shared_matrix(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Makes one GEMM of a batch whose right operand is a broadcast matrix. It is exact."""
    if not isinstance(op, p.MatMul) or not isinstance(inputs[1].op, p.Broadcast):
        return None
    (matrix,) = inputs[1].inputs
    if any(n != 1 for n in matrix.shape[:-2]) or matrix.shape[-2:] != inputs[1].shape[-2:]:
        return None
    return b.emit(op, inputs[0], b.reshape(matrix, matrix.shape[-2:]))


def _scale_after_matmul(
    b: Rewriter,
    op: Primitive,
    inputs: Sequence[Value],
    activations: set[Value],
) -> Value | None:
    """Moves constant scales from a matmul's operands, where each takes a kernel, to its epilogue.

    Precondition: the scale is not what keeps an operand or the product in range. The unscaled
    operand must therefore be fp16 already, or be a layer's result, as attention's queries and keys
    are. A scale before a layer with weights always stays. The unscaled product is never rounded to
    16 bits (see `passes.widening`), and only factors from 1/64 to 64 move.
    """
    if not isinstance(op, p.MatMul) or not is_float(inputs[0].dtype):
        return None
    has_weights = any(isinstance(x.op, p.Constant) for x in inputs)

    def may_unscale(old: Value) -> bool:
        return not has_weights and (old.dtype == F16 or old in activations)

    (x, x_scale), (y, y_scale) = (
        _unscaled(b, new) if may_unscale(old) else (new, 1)
        for old, new in zip(b.node.inputs, inputs, strict=True)
    )
    if x_scale == y_scale == 1:
        return None
    return b.mul(b.emit(op, x, y), x_scale * y_scale)


def _unscaled(b: Rewriter, x: Value, depth: int = 8) -> tuple[Value, float]:
    """`x` without a scale that lies behind at most `depth` views, and that scale."""
    if depth and isinstance(x.op, p.Transpose | p.Reshape) and b.used_once(x):
        inner, scale = _unscaled(b, x.inputs[0], depth - 1)
        return (x, 1) if scale == 1 else (b.emit(x.op, inner), scale)
    if is_op(x.op, Op.MUL) and b.used_once(x) and (pair := with_constant(x.inputs)):
        factor = scalar_of(pair[1])
        # Only a view is free to read: any other operand needs a kernel with or without its scale.
        is_view = isinstance(pair[0].op, p.VIEWS) and pair[0].shape == x.shape
        if is_view and factor is not None and 1 / 64 <= factor <= 64:
            return pair[0], factor
    return x, 1

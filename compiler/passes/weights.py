"""Moves constant arithmetic around a contraction into its weights, its bias and its padding."""

import dataclasses
from collections.abc import Sequence
from functools import partial

import numpy as np

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.folding import array_of, is_held_narrow, scalar_of
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.primitives import Op
from compiler.ir.types import F16, F32, F64
from compiler.passes.rewriting import PassContext, Rewriter, is_op, rewrite, with_constant

_LEAST_SCALE_AT_FP16 = 2**-7
"""A smaller one, such as a layer scale, would push ordinary weights into fp16's subnormals."""
_LARGEST_SCALE = 2**40
"""A larger one might overflow the weights, although the results are in range."""


def fold_into_weights(graph: Graph, context: PassContext) -> Graph:
    least = _LEAST_SCALE_AT_FP16 if context.precision.dtype == F16 else 0
    scale = partial(_fold_scale, least=least)
    return rewrite(graph, scale, _fold_shift, _fold_padding)


def _fold_scale(b: Rewriter, op: Primitive, inputs: Sequence[Value], least: float) -> Value | None:
    """Folds the scale of `(conv(x, w) + bias) * scale`, which a batch norm leaves, into `w` and
    `bias`.

    Precondition: the weights are fp32 or wider, and the scale is finite and of moderate size.
    Precision is chosen later, from the scaled weights.
    """
    if not is_op(op, Op.MUL) or not (pair := with_constant(inputs)):
        return None
    (x, scale), bias = pair, None
    if biased := _split_bias(b, x):
        x, bias = biased
    factors = array_of(scale)
    if not _is_weighted(b, x) or factors is None:
        return None
    if not least <= np.abs(factors).max(initial=0) <= _LARGEST_SCALE or is_held_narrow(x.inputs[1]):
        return None
    assert x.op is not None
    source, weights = x.inputs
    axis = 1 if isinstance(x.op, p.Conv) else x.rank - 1
    if any(n != 1 for i, n in enumerate(scale.shape) if i != axis) or scale.size not in (
        1,
        x.shape[axis],
    ):
        return None
    if isinstance(x.op, p.Conv):
        per_filter = b.reshape(scale, (scale.size, *[1] * (weights.rank - 1)))
    elif weights.rank == 2:
        per_filter = b.reshape(scale, (1, scale.size))
    else:
        return None
    b.origin = x.origin
    scaled = b.emit(x.op, source, b.mul(weights, per_filter))
    b.origin = b.node.origin
    return scaled if bias is None else b.add(scaled, b.mul(bias, scale))


def _fold_shift(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Adds two constants after a contraction to each other first.

    Precondition: the type is fp32 or wider. It changes only the order of two additions.
    """
    if not is_op(op, Op.ADD) or not (pair := with_constant(inputs)):
        return None
    biased = _split_bias(b, pair[0])
    if not biased or not _is_weighted(b, biased[0]):
        return None
    return b.add(biased[0], b.add(biased[1], pair[1]))


def _split_bias(b: Rewriter, x: Value) -> tuple[Value, Value] | None:
    pair = with_constant(x.inputs) if is_op(x.op, Op.ADD) and b.used_once(x) else None
    return pair if pair and pair[0].shape == x.shape else None


def _is_weighted(b: Rewriter, x: Value) -> bool:
    if not isinstance(x.op, p.Conv | p.MatMul) or x.dtype not in (F32, F64):
        return False
    return b.used_once(x) and array_of(x.inputs[1]) is not None


def _fold_padding(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Makes a Pad part of the convolution that follows it. It is exact.

    Precondition: the Pad adds zeros, on spatial axes only, and crops nothing.
    """
    pad = inputs[0].op
    if not isinstance(op, p.Conv) or not isinstance(pad, p.Pad):
        return None
    x, fill = inputs[0].inputs
    spatial_only = pad.before[:2] == pad.after[:2] == (0, 0)
    never_crops = all(dims.is_at_most(0, n) for n in (*pad.before, *pad.after))
    if scalar_of(fill) != 0 or not spatial_only or not never_crops:
        return None
    window = dataclasses.replace(
        op.window,
        before=tuple(m + n for m, n in zip(op.window.before, pad.before[2:], strict=True)),
        after=tuple(m + n for m, n in zip(op.window.after, pad.after[2:], strict=True)),
    )
    return b.emit(dataclasses.replace(op, window=window), x, inputs[1])

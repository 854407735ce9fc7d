"""Gives contractions the shapes that their tiles need.

A GPU copies tiles 16 bytes at a time along the summed axis, and a CPU multiplies integers in pairs
or fours, so that axis is padded with zeros. For weights this happens now; for activations it
becomes part of the kernel that writes them.

A CPU's tiles test no borders, so its images are padded too.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from compiler.hardware.architectures import CHUNK_BYTES
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.folding import array_of
from compiler.ir.gemm import cpu_k_step, is_tiled
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.types import F32, SHORT_FLOATS, replaced
from compiler.passes.rewriting import PassContext, Rewriter, downstream_of, rewrite

_NARROWEST_GROUP = 16
_TMA_CHANNELS = 16
"""The fewest with which neighbouring taps can share a tile that TMA has loaded."""


def align_contractions(graph: Graph, context: PassContext) -> Graph:
    """No precondition: both operands are padded with zeros, so the added terms are `0 * 0` even
    where an operand has infinities or NaN.
    """
    mixed = downstream_of(graph, _mixes_all_channels)

    def align(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
        if not isinstance(op, p.Conv | p.MatMul):
            return None
        x, w = inputs
        if isinstance(op, p.Conv) and b.node.inputs[0] in mixed:
            op, w = _widen_groups(b, op, w)
        if is_tiled(op, x, w):
            # Until precision is chosen, any fp32 operand may still get the narrower type.
            may_round = x.dtype == F32 and op.operand_type is None
            dtype = context.precision.dtype if may_round else op.multiplied_as(x.dtype)
            chunk = CHUNK_BYTES // dtype.itemsize if context.gpu else cpu_k_step(dtype)
            if isinstance(op, p.Conv) and not context.gpu:
                op, x = pad_image(b, op, x, _zero(b, x))
            if isinstance(op, p.Conv) and dtype in SHORT_FLOATS and _gains_from_tma(op, w, context):
                chunk = _TMA_CHANNELS
            if isinstance(op, p.MatMul):
                x, w = pad_axis(b, x, -1, chunk), pad_axis(b, w, -2, chunk)
            else:
                x, w = _pad_groups(b, x, op.groups, chunk), pad_axis(b, w, 1, chunk)
        if _is_decoded_apart(op, w):
            reason = "their blocks do not run along K, or K is not a multiple of 16 bytes"
            context.missed.add(b.origin, "quantised weights are decoded in every run", reason)
        return b.emit(op, x, w)

    return graph if context.architecture is None else rewrite(graph, align)


def _mixes_all_channels(op: Primitive) -> bool:
    return isinstance(op, p.MatMul) or (isinstance(op, p.Conv) and op.groups == 1)


def _gains_from_tma(op: p.Conv, w: Value, context: PassContext) -> bool:
    """Whether it is a first layer, whose few channels must be padded anyway, with taps to share."""
    has_tma = context.architecture is not None and context.architecture.tma is not None
    has_few = op.groups == 1 and dims.is_at_most(w.shape[1], 7) and dims.is_multiple(w.shape[0], 8)
    return bool(has_tma and has_few and op.window.strides[-1] == 1 and op.window.size[-1] != 1)


def _is_decoded_apart(op: Primitive, w: Value) -> bool:
    """Whether `w` comes from packed blocks in a way that the GEMM's loader cannot follow."""
    source = w
    while isinstance(source.op, (*p.VIEWS, p.Pad, p.Cast)):
        source = source.inputs[0]
    is_direct = isinstance(op, p.MatMul) and p.block_weights_of(w) is not None
    return isinstance(source.op, p.BlockDecode) and not is_direct


def _widen_groups(b: Rewriter, op: p.Conv, w: Value) -> tuple[p.Conv, Value]:
    """Joins narrow groups, with weights of zero between them. A tile would waste more than the
    zeros do.

    An infinity or a NaN in one group then reaches the groups that were joined to it. Precondition:
    the input follows a layer that mixes all channels, which has already spread any that the model
    was given.
    """
    weights = array_of(w)
    if weights is None or op.groups == 1 or not 1 < weights.shape[1] < _NARROWEST_GROUP:
        return op, w
    channels, filters, taps = weights.shape[1], len(weights) // op.groups, weights.shape[2:]
    joined = max(n for n in range(1, _NARROWEST_GROUP // channels + 1) if op.groups % n == 0)
    groups = op.groups // joined
    wide = np.zeros((groups, joined, filters, joined, channels, *taps), w.dtype)
    for i in range(joined):
        wide[:, i, :, i] = weights.reshape(groups, joined, filters, channels, *taps)[:, i]
    wide = wide.reshape(len(weights), joined * channels, *taps)
    return dataclasses.replace(op, groups=groups), b.constant(wide)


def pad_image(b: Rewriter, op: p.Conv, x: Value, fill: Value) -> tuple[p.Conv, Value]:
    window, none = op.window, (0,) * len(op.window.size)
    if window.before == window.after == none:
        return op, x
    x = b.emit(p.Pad((0, 0, *window.before), (0, 0, *window.after)), x, fill)
    return dataclasses.replace(op, window=dataclasses.replace(window, before=none, after=none)), x


def pad_axis(b: Rewriter, x: Value, axis: int, chunk: int) -> Value:
    """With zeros, to a multiple of `chunk`."""
    return pad_to(b, x, axis, dims.ceil_div(x.shape[axis], chunk) * chunk)


def pad_to(b: Rewriter, x: Value, axis: int, size: Dim) -> Value:
    """With zeros, to `size`."""
    extra, none = size - x.shape[axis], (0,) * x.rank
    after = replaced(none, axis % x.rank, extra)
    return x if extra == 0 else b.emit(p.Pad(none, after), x, _zero(b, x))


def _zero(b: Rewriter, like: Value) -> Value:
    return b.scalar(0, like.dtype)


def _pad_groups(b: Rewriter, x: Value, groups: int, chunk: int) -> Value:
    channels: Dim = x.shape[1] // groups
    if groups == 1 or dims.is_multiple(channels, chunk):
        return pad_axis(b, x, 1, chunk)
    apart = pad_axis(b, b.reshape(x, replaced(x.shape, 1, groups, channels)), 2, chunk)
    return b.reshape(apart, replaced(x.shape, 1, groups * apart.shape[2]))

"""Turns the stride of a convolution with few channels into channels.

A network's first layer has three channels, which is too short a run to copy or to vectorise. With
each stride-by-stride patch of pixels stacked as channels, it is a stride-1 convolution.
"""

import math
from collections.abc import Sequence

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.types import static
from compiler.passes.rewriting import PassContext, Rewriter, rewrite

_FEW_CHANNELS = 4


def fold_strides_into_channels(graph: Graph, context: PassContext) -> Graph:
    return rewrite(graph, _fold) if context.gpu else graph


def _fold(b: Rewriter, op: Primitive, inputs: Sequence[Value]) -> Value | None:
    """Precondition: the weights are constant, and the kernel is at least as large as the stride.

    A kernel that the stride does not divide is padded with weights of zero. An infinity or a NaN in
    the image then also reaches the results whose padded window covers it: one more row and column
    at most.
    """
    if not isinstance(op, p.Conv) or op.groups != 1 or not isinstance(inputs[1].op, p.Constant):
        return None
    (x, w), window = inputs, op.window
    size, strides = static(window.size), window.strides
    if size is None or not dims.is_at_most(x.shape[1], _FEW_CHANNELS) or math.prod(strides) == 1:
        return None
    if set(window.dilations) != {1} or any(n < s for n, s in zip(size, strides, strict=True)):
        return None
    taps = tuple(-(-n // s) for n, s in zip(size, strides, strict=True))
    positions = b.node.outputs[0].shape[2:]
    patches = [count + n - 1 for count, n in zip(positions, taps, strict=True)]
    none, ones = (0,) * len(taps), (1,) * len(taps)
    stacked = p.Conv(p.Window(taps, ones, ones, none, none), 1)
    x, w = _stack(b, x, window.before, patches, strides), _stack(b, w, none, taps, strides)
    result = b.emit(stacked, x, w)
    return b.match(result, b.node.outputs[0].shape)


def _stack(
    b: Rewriter, x: Value, before: Sequence[Dim], patches: Sequence[Dim], strides: Sequence[int]
) -> Value:
    """[N, C, ...] padded or cropped to whole patches, as [N, patch * C, *patches]."""
    sizes = zip(patches, strides, before, x.shape[2:], strict=True)
    after = [count * stride - lead - size for count, stride, lead, size in sizes]
    x = b.pad(x, [0, 0, *before], [0, 0, *after])
    split = [n for pair in zip(patches, strides, strict=True) for n in pair]
    x = b.reshape(x, [*x.shape[:2], *split])
    x = b.transpose(x, [0, *range(3, x.rank, 2), 1, *range(2, x.rank, 2)])
    return b.reshape(x, [x.shape[0], math.prod(strides) * x.shape[len(strides) + 1], *patches])

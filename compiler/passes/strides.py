"""Turns the stride of a convolution with few channels into channels.

A network's first layer has three channels, which is too short a run to copy or to vectorise. With
each stride-by-stride patch of pixels stacked as channels, it is a stride-1 convolution.
"""

import math
from collections.abc import Sequence
from functools import partial

from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.dims import Dim
from compiler.ir.graph import Graph, Primitive, Value
from compiler.ir.types import static
from compiler.passes.rewriting import PassContext, Rewriter, downstream_of, rewrite

_FEW_CHANNELS = 4
_TESTS = ("IsNaN", "IsInf")
_MASKS = ("Where", "Slice", "Gather", "Compress")


def fold_strides_into_channels(graph: Graph, context: PassContext) -> Graph:
    if not context.gpu:
        return graph
    activations = downstream_of(graph, lambda op: isinstance(op, p.Contraction))
    tests_inputs = any(
        node.origin and node.origin.operator in _TESTS and activations.isdisjoint(node.outputs)
        for node in graph.walk()
        if node.inputs
    )
    return rewrite(graph, partial(_fold, tests_inputs=tests_inputs))


def _fold(b: Rewriter, op: Primitive, inputs: Sequence[Value], tests_inputs: bool) -> Value | None:
    """Precondition: the weights are constant, and the kernel is at least as large as the stride.

    A kernel that the stride does not divide is padded with weights of zero. An infinity or a NaN in
    the image then also reaches the results whose padded window covers it: one more row and column
    at most. So such a kernel is left alone in a model that seems to expect those values: one that
    `tests_inputs` for them, or that masks the convolution's result.
    """
    if not isinstance(op, p.Conv) or op.groups != 1 or not isinstance(inputs[1].op, p.Constant):
        return None
    (x, w), window = inputs, op.window
    size, strides = static(window.size), window.strides
    if size is None or not dims.is_at_most(x.shape[1], _FEW_CHANNELS) or math.prod(strides) == 1:
        return None
    if set(window.dilations) != {1} or any(n < s for n, s in zip(size, strides, strict=True)):
        return None
    is_padded = any(n % s for n, s in zip(size, strides, strict=True))
    if is_padded and (tests_inputs or _is_masked(b, b.node.outputs[0])):
        return None
    taps = tuple(-(-n // s) for n, s in zip(size, strides, strict=True))
    positions = b.node.outputs[0].shape[2:]
    patches = [count + n - 1 for count, n in zip(positions, taps, strict=True)]
    none, ones = (0,) * len(taps), (1,) * len(taps)
    stacked = p.Conv(p.Window(taps, ones, ones, none, none), 1)
    x, w = _stack(b, x, window.before, patches, strides), _stack(b, w, none, taps, strides)
    result = b.emit(stacked, x, w)
    return b.match(result, b.node.outputs[0].shape)


def _is_masked(b: Rewriter, result: Value) -> bool:
    """Whether the model drops or replaces some of its elements before the next contraction."""
    pending, seen = [result], {result}
    while pending:
        for user in b.old_users.get(pending.pop(), ()):
            if user is None or isinstance(user.op, p.Contraction):
                continue
            if user.origin and user.origin.operator in _MASKS:
                return True
            pending += [value for value in user.outputs if value not in seen]
            seen.update(user.outputs)
    return False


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

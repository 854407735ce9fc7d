"""Models whose tensors have from millions to billions of elements, for a GPU's index arithmetic.

No tensor is ever filled. The reference computes single elements on demand, and the simulator runs
a few blocks of each kernel (see `sparse.py`), trapping signed overflow and stray addresses.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx

from tests.compiler import network
from tests.compiler.differential.comparison import OPTIONS, ROUNDING
from tests.compiler.differential.draft import Rejected, require
from tests.compiler.differential.sparse import PATTERN_LENGTH, pattern, run_sparsely

_MAX_ELEMENTS = 5 * 2**30
_MAX_LOADS = 1 << 17
"""The most input elements that one output element may depend on."""
_CHECKED_ELEMENTS = 12
_FACTORS = (2, 2, 2, 3, 4, 4, 5, 7, 8, 10, 16, 32, 32, 33, 64, 127, 320)


@dataclass(frozen=True)
class _Lazy:
    tensor: network.Tensor
    shape: tuple
    at: Callable
    """From a list with an array of indices for each axis, to the elements there."""
    loads: int = 1


@dataclass(frozen=True)
class SparseCase:
    model: onnx.ModelProto
    shapes: dict
    dtype: type
    output: _Lazy
    needed_passes = ()

    def check(self, target, precision, options=OPTIONS):
        """Returns the number of elements that were computed, and so could be compared."""
        result = run_sparsely(self.model, target, precision, options, self.shapes, self.dtype)
        assert result.shape == self.output.shape
        flat, count = result.reshape(-1), min(result.size, 1 << 16)
        ends = np.union1d(np.arange(count), np.arange(result.size - count, result.size))
        computed = ends[~np.isnan(flat[ends])]
        chosen = computed[:: 1 + len(computed) // _CHECKED_ELEMENTS]
        expected = self.output.at(list(np.unravel_index(chosen, result.shape)))
        rounding = ROUNDING["fp16" if self.dtype == np.float16 else precision]
        allowed = 4 * rounding * np.abs(expected).max(initial=2)
        np.testing.assert_allclose(flat[chosen], expected, rtol=0, atol=allowed)
        return len(chosen)


def large_model(g, precision):
    """`precision` is not needed, since the case applies its own."""
    drawing = _Drawing(g)
    elements = g.choice(g.magnitude(2**21, 2**30), g.magnitude(2**30, 2**31), 2**31, 2**32)
    factors = []
    while math.prod(factors) * 2 <= elements:
        factors.append(g.choice(*(n for n in _FACTORS if math.prod(factors) * n <= elements)))
    x, steps = drawing.input(_grouped(g, factors)), g.choice(1, 2, 3, 4, 5, 6)
    while steps:
        with contextlib.suppress(Rejected):
            x = g.choice(*_STEPS)(drawing, x)
            steps -= 1
    model = _without_unused_nodes(drawing.net.model(drawing.net.Neg(x.tensor), opset=21))
    negated = _Lazy(None, x.shape, lambda index: -x.at(index))
    return SparseCase(model, drawing.shapes, drawing.dtype, negated)


def _without_unused_nodes(model):
    """A step that was rejected leaves its nodes behind."""
    needed = {model.graph.output[0].name}
    for at, node in reversed(list(enumerate(model.graph.node))):
        if needed.isdisjoint(node.output):
            del model.graph.node[at]
        else:
            needed.update(node.input)
    return model


class _Drawing:
    def __init__(self, g):
        self.g, self.net, self.shapes = g, network.Network(), {}
        self.dtype = g.choice(np.float32, np.float32, np.float16)
        self._has_open_sizes = g.chance(0.35)

    def input(self, shape):
        require(max(shape) < 2**31)
        name = f"x{len(self.shapes)}"
        self.shapes[name] = shape = tuple(shape)
        is_open = [self._has_open_sizes and self.g.chance(0.6) for _ in shape]
        declared = [None if each else n for n, each in zip(shape, is_open, strict=True)]
        return _Lazy(
            self.net.input(name, declared, self.dtype),
            shape,
            lambda index: pattern()[np.ravel_multi_index(index, shape, "clip") % PATTERN_LENGTH],
        )

    def weights(self, *shape):
        return (self.g.numbers.integers(-8, 9, shape) / 32).astype(self.dtype)

    def axis(self, x):
        return self.g.random.randrange(len(x.shape))


def _result(tensor, shape, at, loads):
    require(math.prod(shape) * loads >= 2**18 and math.prod(shape) <= _MAX_ELEMENTS)
    require(max(shape) < 2**31 and loads <= _MAX_LOADS)
    return _Lazy(tensor, tuple(shape), at, loads)


def _with(items, axis, item):
    return [*items[:axis], item, *items[axis + 1 :]]


def _grouped(g, factors):
    """A shape whose axes are products of runs of `factors`."""
    rank = min(g.choice(2, 3, 4, 4, 4, 5), len(factors))
    cuts = sorted(g.random.sample(range(1, len(factors)), rank - 1))
    return [math.prod(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


def _prime_factors(number):
    factors, divisor = [], 2
    while divisor * divisor <= number:
        if number % divisor:
            divisor += 1
        else:
            factors.append(divisor)
            number //= divisor
    return [*factors, number]


def _along(x, index, axis, positions):
    """The elements at `positions` along `axis`, on a new last axis."""
    return x.at(np.broadcast_arrays(*_with([i[..., None] for i in index], axis, positions)))


# Views.


def _reshaped(d, x, shape):
    def at(index):
        return x.at(list(np.unravel_index(np.ravel_multi_index(index, shape, "clip"), x.shape)))

    return _result(d.net.Reshape(x.tensor, shape), shape, at, x.loads)


def _reshape(d, x):
    factors = [factor for size in x.shape for factor in _prime_factors(size)]
    if d.g.chance(0.3):
        d.g.random.shuffle(factors)
    return _reshaped(d, x, _grouped(d.g, factors))


def _transpose(d, x):
    order = d.g.random.sample(range(len(x.shape)), len(x.shape))
    return _result(
        d.net.Transpose(x.tensor, perm=order),
        [x.shape[axis] for axis in order],
        lambda index: x.at([index[order.index(axis)] for axis in range(len(order))]),
        x.loads,
    )


def _slice(d, x):
    axis, step = d.axis(x), d.g.choice(1, 1, 2, 3, -1, -2)
    start = x.shape[axis] // d.g.choice(2, 7, 1000) if step > 0 else x.shape[axis] - 1
    end = network.END if step > 0 else -network.END
    return _result(
        d.net.Slice(x.tensor, [start], [end], [axis], [step]),
        _with(x.shape, axis, len(range(x.shape[axis])[start::step])),
        lambda index: x.at(_with(index, axis, start + step * index[axis])),
        x.loads,
    )


def _concat(d, x):
    axis = d.axis(x)
    other = d.input(_with(x.shape, axis, d.g.choice(x.shape[axis], x.shape[axis] // 2 + 1)))
    a, b = d.g.random.sample([x, other], 2)

    def at(index):
        beyond = index[axis] - a.shape[axis]
        return np.where(beyond < 0, a.at(index), b.at(_with(index, axis, beyond)))

    shape = _with(x.shape, axis, a.shape[axis] + b.shape[axis])
    return _result(d.net.Concat(a.tensor, b.tensor, axis=axis), shape, at, x.loads + 1)


def _padded(x, axis, amount):
    def at(index):
        inner = index[axis] - amount
        return np.where((inner >= 0) & (inner < x.shape[axis]), x.at(_with(index, axis, inner)), 0)

    return _Lazy(None, tuple(_with(x.shape, axis, x.shape[axis] + 2 * amount)), at)


def _pad(d, x):
    axis, amount = d.axis(x), d.g.choice(1, 3)
    padded = _padded(x, axis, amount)
    return _result(
        d.net.Pad(x.tensor, [amount] * 2, None, [axis]), padded.shape, padded.at, x.loads
    )


def _tile(d, x):
    axis, times = d.axis(x), d.g.choice(2, 3, 16)
    return _result(
        d.net.Tile(x.tensor, _with([1] * len(x.shape), axis, times)),
        _with(x.shape, axis, x.shape[axis] * times),
        lambda index: x.at(_with(index, axis, index[axis] % x.shape[axis])),
        x.loads,
    )


def _gather(d, x):
    axis = d.axis(x)
    picks = np.append(d.g.numbers.integers(0, x.shape[axis], d.g.choice(1, 7, 100)), -1)
    return _result(
        d.net.Gather(x.tensor, picks, axis=axis),
        _with(x.shape, axis, len(picks)),
        lambda index: x.at(
            _with(index, axis, picks.take(index[axis], mode="clip") % x.shape[axis])
        ),
        x.loads,
    )


# Arithmetic.


def _add(d, x):
    other = d.input([d.g.choice(1, n, n) for n in x.shape])
    return _result(
        x.tensor + other.tensor, x.shape, lambda index: x.at(index) + other.at(index), x.loads + 1
    )


def _mean(d, x, axis=None):
    """The mean along an axis, or the deviations from it."""
    centres = axis is not None or d.g.chance(0.5)
    if axis is None:
        axis = d.axis(x)
        # One block may sum hundreds of columns, and the simulator is slow.
        require(x.shape[axis] <= 1024)
    mean, loads = d.net.ReduceMean(x.tensor, [axis]), x.loads * (x.shape[axis] + 1)

    def at(index):
        return _along(x, index, axis, np.arange(x.shape[axis])).mean(-1)

    if centres:
        return _result(x.tensor - mean, x.shape, lambda index: x.at(index) - at(index), loads)
    return _result(mean, _with(x.shape, axis, 1), at, loads)


def _group_mean(d, x):
    """Deviations from the mean of each run of elements, as in a group norm."""
    group, total = 1, math.prod(x.shape)
    for factor in [factor for size in x.shape for factor in _prime_factors(size)][::-1]:
        if group * factor * x.loads < _MAX_LOADS:
            group *= factor
    rows = _reshaped(d, x, [total // group, group])
    return _reshaped(d, _mean(d, rows, 1), x.shape)


def _running_sum(d, x):
    axis = d.axis(x)
    require(x.shape[axis] <= 128)
    positions = np.arange(x.shape[axis])

    def at(index):
        return (_along(x, index, axis, positions) * (positions <= index[axis][..., None])).mean(-1)

    y = d.net.CumSum(x.tensor, axis) / d.dtype(x.shape[axis])
    return _result(y, x.shape, at, x.loads * x.shape[axis])


def _matmul(d, x):
    depth, last = x.shape[-1], len(x.shape) - 1
    require(depth <= 128)
    weights = d.weights(depth, d.g.choice(depth, 8, 40, 256))

    def at(index):
        columns = weights.T.take(index[-1], axis=0, mode="clip")
        return (_along(x, index, last, np.arange(depth)) * columns).sum(-1)

    shape = _with(x.shape, last, weights.shape[1])
    return _result(d.net.MatMul(x.tensor, weights), shape, at, x.loads * depth)


def _window(d, x):
    """A convolution or an average over a window. Their results are stored with channels last."""
    require(len(x.shape) == 4)
    side, stride, channels = d.g.choice(1, 3), d.g.choice(1, 1, 2), x.shape[1]
    window = {"kernel_shape": [side] * 2, "pads": [side // 2] * 4, "strides": [stride] * 2}
    padded = _padded(_padded(x, 2, side // 2), 3, side // 2)
    is_dense = channels <= 64 and d.g.chance(0.8)
    if is_dense:
        weights = d.weights(d.g.choice(8, 64, 320, 1280), channels, side, side)
        y = d.net.Conv(x.tensor, weights, **window)
    elif channels <= 4096 and d.g.chance(0.7):
        weights = d.weights(channels, 1, side, side)
        y = d.net.Conv(x.tensor, weights, group=channels, **window)
    else:
        weights = np.broadcast_to(1 / side**2, (channels, 1, side, side))
        y = d.net.AveragePool(x.tensor, count_include_pad=1, **window)
    taps = np.indices(weights.shape[1:]).reshape(3, -1)

    def at(index):
        image, filter_, row, column = (i[..., None] for i in index)
        where = (
            image,
            taps[0] if is_dense else filter_,
            row * stride + taps[1],
            column * stride + taps[2],
        )
        factors = weights[(filter_.clip(0, len(weights) - 1), *taps)]
        return (padded.at(np.broadcast_arrays(*where)) * factors).sum(-1)

    shape = [x.shape[0], len(weights), *((n - 1) // stride + 1 for n in x.shape[2:])]
    return _result(y, shape, at, x.loads * taps.shape[1])


_STEPS = (
    *[_reshape, _transpose, _window] * 3,
    *[_concat, _group_mean] * 2,
    *[_slice, _pad, _tile, _gather, _add, _mean, _running_sum, _matmul],
)

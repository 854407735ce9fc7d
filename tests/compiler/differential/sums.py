"""Reductions of up to four million elements, along any axes, against float64.

The data are those on which a serial sum does worst: their rounding errors all have one sign. A sum
may be off by `ROUNDING` of itself, which at fp32 is a few times the bound on pairwise summation.
"""

import math

import numpy as np

from tests.compiler.differential.comparison import ROUNDING, Case, Expected
from tests.compiler.network import Network

_MAX_ELEMENTS = 1 << 22
_EPSILON = 1e-9

_REDUCTIONS = {
    "ReduceSum": lambda x, axes: x.sum(axes),
    "ReduceMean": lambda x, axes: x.mean(axes),
    "ReduceL1": lambda x, axes: np.abs(x).sum(axes),
    "ReduceL2": lambda x, axes: np.sqrt(np.square(x).sum(axes)),
    "ReduceSumSquare": lambda x, axes: np.square(x).sum(axes),
}


def long_sum_model(g, precision):
    kinds = (_reduction, _reduction, _norm, _norm, _image, _image, _softmax, _scan, _dot_product)
    net = Network()
    x, y, expected, scale = g.choice(*kinds)(g, net)
    allowed = ROUNDING[precision] * scale
    output = Expected(y.name, np.dtype(np.float32), expected, allowed)
    return Case(net.model(y, opset=21), [{"x": x}], [[output]])


# Each kind returns the input, the output, its value, and the number that errors are relative to.


def _shape(g, long_axes, other_axes):
    """The lengths of the axes that are summed, and those of the others."""
    others = [g.choice(1, 2, 3, 8, 17) for _ in range(other_axes)]
    most = _MAX_ELEMENTS // math.prod(others)
    length = g.magnitude(most / 8, most)
    first = g.choice(3, 64, round(length**0.5)) if long_axes == 2 else 1
    lengths = [first, int(length / first)][-long_axes:]
    return g.random.sample(lengths, long_axes), others


def _input(g, net, shape, mean=None):
    """The input's contents, its tensor, and its contents as float64."""
    mean = mean or g.magnitude(0.1, 1000)
    match g.choice("flat", "flat", "uniform", "narrow"):
        case "flat":
            x = np.where(g.numbers.random(shape, np.float32) < 0.01, mean / 2, mean)
        case "uniform":
            x = g.numbers.random(shape, np.float32) * 2 * mean
        case _:
            x = mean * (1 + g.numbers.standard_normal(shape, np.float32) / g.choice(30, 1000))
    x = x.astype(np.float32)
    declared = [None if g.chance(0.3) else n for n in shape]
    return x, net.input("x", declared), x.astype(np.float64)


def _any_axes(g, net, long_axes, mean=None):
    """An input whose long axes are anywhere, perhaps transposed, and the numbers of those axes."""
    lengths, others = _shape(g, long_axes, g.choice(0, 1, 1, 2))
    shape = lengths + others
    order = g.random.sample(range(len(shape)), len(shape))
    x, tensor, exact = _input(g, net, [shape[i] for i in order], mean)
    if g.chance(0.3):
        moved = g.random.sample(range(len(shape)), len(shape))
        tensor, exact = net.Transpose(tensor, perm=moved), exact.transpose(moved)
        order = [order[i] for i in moved]
    return x, tensor, exact, tuple(axis for axis, i in enumerate(order) if i < long_axes)


def _reduction(g, net):
    x, tensor, exact, axes = _any_axes(g, net, g.choice(1, 1, 2))
    operator = g.choice(*_REDUCTIONS)
    expected = np.asarray(_REDUCTIONS[operator](exact, axes))
    return x, getattr(net, operator)(tensor, axes, keepdims=0), expected, expected.max()


def _standardised(exact, axes):
    """The error of a mean is relative to the mean, and the deviation then magnifies it."""
    mean, deviation = exact.mean(axes, keepdims=True), exact.std(axes, keepdims=True)
    expected = (exact - mean) / np.sqrt(deviation**2 + _EPSILON)
    return expected, np.abs(expected).max() + (mean / deviation).max()


def _norm(g, net):
    x, tensor, exact, axes = _any_axes(g, net, g.choice(1, 1, 2))
    if axes[0] == exact.ndim - len(axes) and g.chance(0.7):
        gain = np.ones(exact.shape[-1], np.float32)
        y = net.LayerNormalization(tensor, gain, axis=axes[0], epsilon=_EPSILON)
    else:
        centred = tensor - net.ReduceMean(tensor, axes)
        y = centred / net.Sqrt(net.ReduceMean(centred * centred, axes) + _EPSILON)
    return x, y, *_standardised(exact, axes)


def _image(g, net):
    (height, width), (channels,) = _shape(g, 2, 1)
    x, tensor, exact = _input(g, net, (1, channels, height, width))
    ones, zeros = np.ones(channels, np.float32), np.zeros(channels, np.float32)
    if g.chance(0.5):
        # It changes no value, but its result is stored with the channels last.
        tensor = net.Conv(tensor, ones.reshape(-1, 1, 1, 1), group=channels)
    means = exact.mean((2, 3), keepdims=True)
    match g.choice("Instance", "Instance", "Group", "Global", "Window"):
        case "Instance":
            y = net.InstanceNormalization(tensor, ones, zeros, epsilon=_EPSILON)
            return x, y, *_standardised(exact, (2, 3))
        case "Group":
            y = net.GroupNormalization(tensor, ones, zeros, num_groups=1, epsilon=_EPSILON)
            return x, y, *_standardised(exact, (1, 2, 3))
        case "Global":
            return x, net.GlobalAveragePool(tensor), means, means.max()
    return x, net.AveragePool(tensor, kernel_shape=[height, width]), means, means.max()


def _softmax(g, net):
    x, tensor, exact, (axis,) = _any_axes(g, net, 1, mean=g.magnitude(0.1, 3))
    powers = np.exp(exact)
    expected = powers / powers.sum(axis, keepdims=True)
    return x, net.Softmax(tensor, axis=axis), expected, expected.max()


def _scan(g, net):
    x, tensor, exact, (axis,) = _any_axes(g, net, 1)
    expected = exact.cumsum(axis)
    return x, net.CumSum(tensor, axis), expected, expected.max()


def _dot_product(g, net):
    """A mean that is spelled as a matrix product."""
    rows, columns = (g.choice(1, 1, 2, 3, 17) for _ in "mn")
    length = int(g.magnitude(0.25, 1) * _MAX_ELEMENTS / max(rows, columns))
    x, tensor, exact = _input(g, net, (rows, length), mean=g.magnitude(0.1, 10))
    is_constant = g.chance(0.5)
    if is_constant:
        # The sums of a GEMM's strips are then equal too, and so are their rounding errors.
        x[...] = exact[...] = x.flat[0]
    weights = np.full((length, columns), 0.001, np.float32)
    expected = exact @ weights.astype(np.float64)
    return x, net.MatMul(tensor, weights), expected, expected.max() * (1 + is_constant)

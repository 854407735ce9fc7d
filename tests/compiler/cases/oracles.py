"""Inputs and NumPy references that several cases share."""

import numpy as np

from tests.compiler.cases.graphs import F32, I64


def normal(rng, *shape, scale=1.0):
    return np.asarray(rng.standard_normal(shape) * scale, F32)


def spaced(rng, *shape, low=-4.0, high=4.0):
    """Shuffled, evenly spaced values, so that their order is never in doubt."""
    return rng.permutation(np.linspace(low, high, int(np.prod(shape)))).reshape(shape).astype(F32)


def ints(*values):
    return np.array(values, I64)


def softmax(x, axis=-1):
    e = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def windows(x, kernel, strides=(1, 1), pads=(0, 0, 0, 0), fill=0.0):
    """Sliding windows of an NCHW array, as [N, C, H', W', kH, kW]."""
    widths = [(0, 0), (0, 0), (pads[0], pads[2]), (pads[1], pads[3])]
    padded = np.pad(x.astype(np.float64), widths, constant_values=fill)
    view = np.lib.stride_tricks.sliding_window_view(padded, kernel, (2, 3))
    return view[:, :, :: strides[0], :: strides[1]]


def conv2d(x, w, strides=(1, 1), pads=(0, 0, 0, 0)):
    return np.einsum("nchwij,mcij->nmhw", windows(x, w.shape[2:], strides, pads), w)


def sigmoid(x):
    return 1 / (1 + np.exp(-x.astype(np.float64)))

"""Attention as exporters and libraries write it.

Each spelling takes Q, K and V of shape [batch, head, position, channel], and their element type.
"""

import numpy as np
from onnx import TensorProto, helper

from tests.compiler.checks import noise
from tests.compiler.network import Network


def cast(net, x, dtype):
    return net.Cast(x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def transposed(net, x):
    return net.Transpose(x, perm=[0, 1, 3, 2])


def length_of(net, x):
    return net.Gather(net.Shape(x), 2)


def diagonals(net, q, k):
    """Each key's position minus each query's, where the queries are the last positions."""
    keys = length_of(net, k)
    query = net.Range(keys - length_of(net, q), keys, 1)
    return net.Unsqueeze(net.Range(0, keys, 1), [0]) - net.Unsqueeze(query, [1])


def plain(net, q, k, v, dtype, change=lambda scores: scores):
    return net.MatMul(net.Softmax(change(net.MatMul(q, transposed(net, k)) / dtype(5))), v)


def sdpa(net, q, k, v, dtype, bias=None):
    """PyTorch scales both operands, and replaces the NaNs of a row that is all masked."""
    scores = net.MatMul(q * dtype(0.45), transposed(net, k) * dtype(0.45))
    if bias is None:
        return net.MatMul(net.Softmax(scores), v)
    weights = net.Softmax(cast(net, scores, np.float32) + bias)
    return net.MatMul(net.Where(net.IsNaN(weights), 0.0, weights), cast(net, v, np.float32))


def sdpa_causal(net, q, k, v, dtype):
    sizes = (net.Unsqueeze(length_of(net, x), [0]) for x in (q, k))
    lower = net.Trilu(net.Expand([1.0], net.Concat(*sizes, axis=0)), upper=0)
    return sdpa(net, q, k, v, dtype, net.Where(net.Equal(lower, 0.0), -np.inf, 0.0))


def upcast_softmax(net, q, k, v, dtype):
    """The eager attention of transformers, with the smallest finite number as its mask."""
    bias = net.Where(net.LessOrEqual(diagonals(net, q, k), 0), dtype(0), np.finfo(dtype).min)
    scores = net.MatMul(q, transposed(net, k)) * dtype(0.2) + bias
    return net.MatMul(cast(net, net.Softmax(cast(net, scores, np.float32)), dtype), v)


def sliding_window(net, q, k, v, dtype):
    offsets = diagonals(net, q, k)
    hidden = net.Or(net.Greater(offsets, 0), net.LessOrEqual(offsets, -50))
    return plain(net, q, k, v, dtype, lambda s: net.Where(hidden, dtype(-np.inf), s))


def sliced_buffer(net, q, k, v, dtype):
    """GPT-2 cuts its mask out of a constant lower triangle."""
    queries, keys = (net.Unsqueeze(length_of(net, x), [0]) for x in (q, k))
    mask = net.Slice(np.tri(400, dtype=bool)[None, None], keys - queries, keys, [2])
    mask = net.Slice(mask, [0], keys, [3])
    return plain(net, q, k, v, dtype, lambda s: net.Where(mask, s, dtype(-np.inf)))


def multiplied_mask(net, q, k, v, dtype):
    """The first GPT multiplies the scores by the mask, and subtracts 10,000 where it is zero."""
    keep = cast(net, net.LessOrEqual(diagonals(net, q, k), 0), dtype)
    return plain(net, q, k, v, dtype, lambda s: s * keep - net.Sub(dtype(1), keep) * dtype(1e4))


def soft_cap(net, q, k, v, dtype):
    return plain(net, q, k, v, dtype, lambda s: net.Tanh(s / dtype(3)) * dtype(3))


def alibi(net, q, k, v, dtype):
    distance = net.Abs(cast(net, diagonals(net, q, k), dtype))
    return plain(net, q, k, v, dtype, lambda s: net.Max(s - distance * dtype(0.1), dtype(-6)))


def heads_in_the_batch(net, q, k, v, dtype):
    """Diffusers and BART multiply tensors of rank 3. BART unfolds the heads to add its mask."""

    def folded(x):
        return net.Reshape(x, net.Concat([-1], net.Shape(x, start=2), axis=0))

    def unfolded(x):
        return net.Reshape(x, net.Concat(net.Shape(q, end=2), net.Shape(x, start=1), axis=0))

    scores = net.MatMul(folded(q), net.Transpose(folded(k), perm=[0, 2, 1])) * dtype(0.2)
    scores = folded(
        unfolded(scores) + net.Transpose(net.Slice(k, [0], [1], [3]), perm=[0, 1, 3, 2])
    )
    return unfolded(net.MatMul(net.Softmax(scores), folded(v)))


def channels_first(net, q, k, v, dtype):
    """Convolutional networks compute the result's transpose."""
    weights = net.Softmax(net.MatMul(q, transposed(net, k)) * dtype(0.2))
    return net.MatMul(transposed(net, v), transposed(net, weights))


def einsum(net, q, k, v, dtype):
    weights = net.Softmax(net.Einsum(q, k, equation="bhid,bhjd->bhij") * dtype(0.2))
    return net.Einsum(weights, v, equation="bhij,bhjd->bhid")


def operator(net, q, k, v, dtype):
    return net.Attention(q, k, v, softcap=4.0)


def causal_operator(net, q, k, v, dtype):
    return net.Attention(q, k, v, is_causal=1)


BANDED = [
    sdpa_causal,
    upcast_softmax,
    sliding_window,
    sliced_buffer,
    multiplied_mask,
    causal_operator,
]
SPELLINGS = [
    plain,
    sdpa,
    soft_cap,
    alibi,
    heads_in_the_batch,
    channels_first,
    einsum,
    operator,
    *BANDED,
]


def repeated_heads(net, x, times):
    """The `repeat_kv` of transformers."""
    stretched = net.Expand(net.Unsqueeze(x, [2]), [1, 1, times, 1, 1])
    return net.Reshape(stretched, net.Concat([0, -1], net.Shape(x, start=2), axis=0))


def attention_model(spelling, q_shape, k_shape=None, v_shape=None, dtype=np.float32):
    """Where K and V have fewer heads than Q, theirs are repeated."""
    net, k_shape = Network(), k_shape or q_shape
    shapes = {"q": q_shape, "k": k_shape, "v": v_shape or k_shape}
    q, k, v = (net.input(name, shape, dtype) for name, shape in shapes.items())
    if k_shape[1] not in (1, q_shape[1]):
        k, v = (repeated_heads(net, x, q_shape[1] // k_shape[1]) for x in (k, v))
    return net.model(net.Cast(spelling(net, q, k, v, dtype), to=TensorProto.FLOAT), opset=23)


def padded_causal_model(length, fill):
    def spelling(net, q, k, v, dtype):
        causal = net.LessOrEqual(diagonals(net, q, k), 0)
        visible = net.And(causal, net.input("present", [1, 1, 1, length], bool))
        return plain(net, q, k, v, dtype, lambda s: s + net.Where(visible, 0.0, fill))

    return attention_model(spelling, (1, 2, length, 8))


def random_feed(q_shape, k_shape=None, v_shape=None, dtype=np.float32):
    shapes = {"q": q_shape, "k": k_shape or q_shape, "v": v_shape or k_shape or q_shape}
    return {name: noise(*shapes[name], seed=i).astype(dtype) for i, name in enumerate(shapes)}

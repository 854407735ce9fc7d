"""Text recognisers and transformers."""

import numpy as np

from tests.compiler.network import Network

WIDTH, HEADS, VOCABULARY, LONGEST = 32, 2, 50, 128
DEPTH = WIDTH // HEADS


def heads(net, x):
    split = net.Reshape(net.linear(x, WIDTH), [0, 0, HEADS, DEPTH])
    return net.Transpose(split, perm=[0, 2, 1, 3])


def attend(net, x, keys, values, allowed=None):
    scores = net.MatMul(heads(net, x), net.Transpose(keys, perm=[0, 1, 3, 2])) / DEPTH**0.5
    if allowed is not None:
        scores = net.Where(allowed, scores, -1e4)
    mixed = net.Transpose(net.MatMul(net.Softmax(scores), values), perm=[0, 2, 1, 3])
    return net.linear(net.Reshape(mixed, [0, 0, WIDTH]).wide(WIDTH), WIDTH)


def attention(net, x, source, allowed=None):
    return attend(net, x, heads(net, source), heads(net, source), allowed)


def feed_forward(net, x):
    y = net.linear(x, 2 * WIDTH)
    return net.linear(y * (net.Erf(y / 2**0.5) + 1.0) * 0.5, WIDTH)


def tokens(net, name):
    return net.input(name, ["N", f"length of {name}"], np.int64)


def positions(net, ids, first=0):
    return net.Range(first, net.size(ids, 1) + first, 1)


def embed(net, ids, places):
    words = net.Gather(net.weights(VOCABULARY, WIDTH), ids)
    return (words + net.Gather(net.weights(LONGEST, WIDTH), places)).wide(WIDTH)


def crnn_lstm():
    net = Network()
    x = net.max_pool(net.Relu(net.conv(net.image(), 8)))
    x = net.MaxPool(net.unit(x, 16), kernel_shape=[2, 1], strides=[2, 1])
    x = net.Transpose(net.ReduceMean(x, axes=[2], keepdims=0), perm=[2, 0, 1])
    for _ in range(2):
        weights = [net.weights(2, 4 * 8, n, scale=n**-0.5) for n in (x.width, 8)]
        x = net.LSTM(x, *weights, net.weights(2, 8 * 8), hidden_size=8, direction="bidirectional")
        x = net.Reshape(net.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, 16]).wide(16)
    return net.model(net.LogSoftmax(net.linear(x, 37)))


def svtr():
    """Patches are mixed within a window and then globally, and merged along the height."""
    net = Network()

    def mix(x, allowed=None):
        y = net.layer_norm(x)
        x = x + attention(net, y, y, allowed)
        return x + feed_forward(net, net.layer_norm(x))

    def near(places, reach):
        return net.LessOrEqual(net.Abs(net.Unsqueeze(places, [1]) - places), reach)

    patches = net.unit(net.unit(net.image(), 16, 3, 2), WIDTH, 3, 2)
    x = net.Transpose(net.Reshape(patches, [0, 0, -1]), perm=[0, 2, 1])
    numbers, across = positions(net, x), net.size(patches, 3)
    x = mix(mix(x, net.And(near(numbers / across, 1), near(net.Mod(numbers, across), 3))))
    x = net.Reshape(net.Transpose(x, perm=[0, 2, 1]), net.Shape(patches))
    x = net.ReduceMean(net.conv(x, WIDTH, 3, [2, 1]), axes=[2], keepdims=0)
    return net.model(net.linear(net.HardSwish(net.Transpose(x, perm=[0, 2, 1])), 37))


def encode(net, ids, allowed):
    x = net.layer_norm(embed(net, ids, positions(net, ids)))
    for _ in range(2):
        x = net.layer_norm(x + attention(net, x, x, allowed))
        x = net.layer_norm(x + feed_forward(net, x))
    return x


def bert():
    net = Network()
    ids, mask = tokens(net, "ids"), tokens(net, "mask")
    x = encode(net, ids, net.Unsqueeze(net.Greater(mask, 0), [1, 2]))
    return net.model(x, net.Tanh(net.linear(net.Gather(x, 0, axis=1), WIDTH)))


def transformer():
    """An encoder and a decoder, whose lengths are unrelated."""
    net = Network()
    source, target = tokens(net, "source"), tokens(net, "target")
    present = net.Unsqueeze(net.Greater(source, 0), [1, 2])
    memory, places = encode(net, source, present), positions(net, target)
    x = embed(net, target, places)
    x = net.layer_norm(
        x + attention(net, x, x, net.LessOrEqual(places, net.Unsqueeze(places, [1])))
    )
    x = net.layer_norm(x + attention(net, x, memory, present))
    return net.model(net.linear(net.layer_norm(x + feed_forward(net, x)), VOCABULARY))


GPT2_CACHES = ("keys0", "values0", "keys1", "values1")


def gpt2():
    """It returns the logits, and each cache with the new tokens at its end."""
    net = Network()
    ids = tokens(net, "ids")
    caches = [net.input(name, ["N", HEADS, "past", DEPTH]) for name in GPT2_CACHES]
    past = net.size(caches[0], 2)
    places = positions(net, ids, past)
    causal = net.LessOrEqual(net.Range(0, past + net.size(ids, 1), 1), net.Unsqueeze(places, [1]))
    x, grown = embed(net, ids, places), []
    for pair in (caches[:2], caches[2:]):
        y = net.layer_norm(x)
        grown += [net.join(cache, heads(net, y), axis=2) for cache in pair]
        x = x + attend(net, y, *grown[-2:], causal)
        x = x + feed_forward(net, net.layer_norm(x))
    return net.model(net.linear(net.layer_norm(x), VOCABULARY), *grown)

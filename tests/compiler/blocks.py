"""The blocks that today's models are made of, in the spellings that exporters give them."""

import numpy as np


def bottleneck(net, x):
    inner = net.unit(net.unit(x, 16, 1), 16, 3)
    return net.Relu(net.batch_norm(net.conv(inner, x.width, 1)) + x)


def inverted_residual(net, x):
    def relu6(y):
        return net.Clip(y, 0.0, 6.0)

    wide = net.unit(x, 96, 1, activation=relu6)
    wide = net.unit(wide, 96, 3, groups=96, activation=relu6)
    return net.batch_norm(net.conv(wide, x.width, 1)) + x


def spelled_layer_norm(net, x):
    centred = x - net.ReduceMean(x, axes=[-1])
    variance = net.ReduceMean(net.Pow(centred, 2.0), axes=[-1])
    return centred / net.Sqrt(variance + 1e-5) * net.weights(x.width) + net.weights(x.width)


def gelu(net, x):
    return x * (net.Erf(x / 2**0.5) + 1.0) * 0.5


def tanh_gelu(net, x):
    return x * 0.5 * (net.Tanh((x + net.Pow(x, 3.0) * 0.044715) * 0.7978846) + 1.0)


def scaled_scores(net, q, k, keep):
    penalty = (net.to_float(net.Not(keep))) * float(np.finfo(np.float32).min)
    return net.Softmax(net.MatMul(q, k) / 5.0 + penalty)


def scaled_operands(net, q, k, keep):
    weights = net.Softmax(net.MatMul(q * 0.45, k * 0.45) + net.Where(keep, 0.0, -np.inf))
    return net.Where(net.IsNaN(weights), 0.0, weights)


def selected_scores(net, q, k, keep):
    return net.Softmax(net.Where(keep, net.MatMul(q, k) * 0.2, -1e4))


def unmasked(net, q, k, keep):
    return net.Softmax(net.MatMul(q * 0.2, k))


ATTENTIONS = [scaled_scores, scaled_operands, selected_scores, unmasked]


def self_attention(net, x, keep, spelling, heads=2):
    def split(order):
        apart = net.Reshape(net.linear(x, x.width), [0, 0, heads, x.width // heads])
        return net.Transpose(apart, perm=order)

    weights = spelling(net, split([0, 2, 1, 3]), split([0, 2, 3, 1]), keep)
    mixed = net.Transpose(net.MatMul(weights, split([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return net.linear(net.Reshape(mixed, [0, 0, x.width]).wide(x.width), x.width)


def encoder_layer(net, x, keep, spelling=scaled_scores, activation=gelu, norm=None):
    norm = norm or net.layer_norm
    x = norm(self_attention(net, x, keep, spelling) + x)
    return norm(net.linear(activation(net, net.linear(x, 2 * x.width)), x.width) + x)

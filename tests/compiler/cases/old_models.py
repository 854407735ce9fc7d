"""Old opsets and old IR versions."""

from tests.compiler.cases.catalog import case
from tests.compiler.cases.graphs import (
    F32,
)
from tests.compiler.cases.oracles import conv2d, normal


def upsample_then_conv(g, rng, upsample):
    w = normal(rng, 4, 3, 3, 3, scale=0.3)
    g.output(
        g.Conv(upsample(g.input("x", F32, [1, 3, 5, 4])), w, pads=[1] * 4), "y", F32, [1, 4, 10, 12]
    )
    return [(normal(rng, 1, 3, 5, 4),)], lambda x: [
        conv2d(x.repeat(2, 2).repeat(3, 3), w, pads=(1, 1, 1, 1))
    ]


@case(opset=7, ir=3)
def upsample_opset7_before_conv(g, rng):
    """An opset-7 Upsample, whose scales are an attribute, feeding a Conv."""
    return upsample_then_conv(
        g, rng, lambda x: g.Upsample(x, mode="nearest", scales=[1.0, 1.0, 2.0, 3.0])
    )


@case(opset=9)
def upsample_opset9_before_conv(g, rng):
    """An opset-9 Upsample, whose scales are an operand, feeding a Conv."""
    return upsample_then_conv(g, rng, lambda x: g.Upsample(x, [1.0, 1.0, 2.0, 3.0], mode="nearest"))


def pool_then_gemm(g, rng):
    w, bias = normal(rng, 5, 12), normal(rng, 5)
    pooled = g.AveragePool(g.input("x", F32, [2, 12, 3, 3]), kernel_shape=[3, 3])
    g.output(g.Gemm(pooled, w, bias, transB=1, broadcast=1), "y", F32, [2, 5])
    return [(normal(rng, 2, 12, 3, 3),)], lambda x: [x.mean((2, 3)) @ w.T + bias]


@case(opset=3, ir=3, numpy_only=True)
def gemm_opset3_rank4_input(g, rng):
    """An opset-3 Gemm whose A is an unflattened N x C x 1 x 1 pooling result, as early exporters
    wrote it."""
    return pool_then_gemm(g, rng)


@case(opset=6, ir=3, numpy_only=True)
def gemm_opset6_rank4_input(g, rng):
    """An opset-6 Gemm whose A is an unflattened N x C x 1 x 1 pooling result, as early exporters
    wrote it."""
    return pool_then_gemm(g, rng)


@case(opset=8, ir=3)
def initializers_listed_as_inputs(g, rng):
    """An IR-3 model whose weights and Reshape target are listed as graph inputs before the real
    input."""
    w, bias = normal(rng, 12, 5, scale=0.4), normal(rng, 5)
    g.output(
        g.Add(g.MatMul(g.Reshape(g.input("x", F32, [2, 3, 4]), [2, 12]), w), bias), "y", F32, [2, 5]
    )
    return [(normal(rng, 2, 3, 4),)], lambda x: [x.reshape(2, 12) @ w + bias]


@case()
def initializer_overridden_by_input(g, rng):
    """A graph input with an initializer as its default, which only the second data set
    overrides."""
    default = normal(rng, 4)
    x, gain = g.input("x", F32, [3, 4]), g.input(g.const(default, "gain"), F32, [4])
    g.output(g.Mul(x, g.Add(gain, 1.0)), "y", F32, [3, 4])
    sets = [(normal(rng, 3, 4),), (normal(rng, 3, 4), normal(rng, 4))]
    return sets, lambda x, gain=default: [x * (gain + 1)]

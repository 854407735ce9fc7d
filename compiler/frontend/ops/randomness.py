"""Random operators. Each element is a hash of the seed, the iteration and its position.

So a node gives the same numbers in every run and on every target, which is what lets results be
compared. Without a `seed`, the names of the node's output and of the calls around it are one.
"""

import hashlib
import math
from collections.abc import Sequence

from compiler.frontend.idioms import of_rank
from compiler.frontend.node import Node, invalid
from compiler.frontend.operands import widen
from compiler.frontend.ops.reductions import softmax
from compiler.frontend.registry import operator
from compiler.ir import dims
from compiler.ir import primitives as p
from compiler.ir.builder import Builder
from compiler.ir.dims import Dim
from compiler.ir.graph import Value
from compiler.ir.primitives import Op
from compiler.ir.types import F32, F64, I32, I64, U64, DType, Shape


def uniform(b: Builder, node: Node, shape: Sequence[Dim], dtype: DType, stream: int = 0) -> Value:
    """fp32 or fp64 numbers from 0 up to 1, by SplitMix64. Streams are independent."""
    given = node.integer if node.operator == "Dropout" else node.number
    calls = "".join(each for each in node.context.occasion if isinstance(each, str))
    seed = repr(given("seed")) if node.has("seed") else f"{calls}{node.outputs[0]}"
    key = b.scalar(int.from_bytes(hashlib.sha256(f"{stream} {seed}".encode()).digest()[:8]), U64)
    for iteration in node.context.occasion:
        if not isinstance(iteration, str):
            key = _hashed(b, key, b.scalar(iteration, I64))
    bits = _hashed(b, key, b.iota(dims.product(shape)))
    digits = 53 if dtype == F64 else 24
    whole = b.cast(b.apply(Op.SHR, bits, 64 - digits), dtype)
    return b.reshape(b.mul(whole, 2.0**-digits), shape)


def _hashed(b: Builder, key: Value, position: Value) -> Value:
    bits = b.add(b.mul(b.cast(position, U64), 0x9E3779B97F4A7C15), key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = b.mul(b.apply(Op.XOR, bits, b.apply(Op.SHR, bits, shift)), factor)
    return bits


def _result_type(node: Node) -> tuple[Shape, DType]:
    if node.operator.endswith("Like"):
        return node.input(0).shape, node.dtype("dtype", node.input(0).dtype)
    shape = node.integers("shape")
    if min(shape, default=0) < 0:
        raise invalid(f"the shape {list(shape)} has a negative size")
    return shape, node.dtype("dtype", F32)


@operator("RandomUniform", "RandomUniformLike")
def random_uniform(b: Builder, node: Node) -> Value:
    shape, dtype = _result_type(node)
    low, high = node.number("low"), node.number("high")
    y = b.mul(uniform(b, node, shape, F64 if dtype == F64 else F32), high - low)
    return b.cast(b.add(y, low), dtype)


@operator("RandomNormal", "RandomNormalLike")
def random_normal(b: Builder, node: Node) -> Value:
    """By the transform of Box and Muller."""
    shape, dtype = _result_type(node)
    first, second = (uniform(b, node, shape, F64 if dtype == F64 else F32, i) for i in (0, 1))
    radius = b.apply(Op.SQRT, b.mul(b.apply(Op.LOG, b.sub(1, first)), -2))
    y = b.mul(radius, b.apply(Op.COS, b.mul(second, math.tau)))
    return b.cast(b.add(b.mul(y, node.number("scale")), node.number("mean")), dtype)


@operator("Bernoulli", since=15)
def bernoulli(b: Builder, node: Node) -> Value:
    chance = widen(b, node.input(0))
    drawn = b.less(uniform(b, node, chance.shape, chance.dtype), chance)
    return b.cast(drawn, node.dtype("dtype", node.input(0).dtype))


@operator("Multinomial", since=7)
def multinomial(b: Builder, node: Node) -> Value:
    logits, count = of_rank(widen(b, node.input(0)), 2, "the input"), node.integer("sample_size")
    if count < 0:
        raise invalid("sample_size is negative")
    running = b.unsqueeze(b.emit(p.Cumulative(Op.ADD), softmax(b, logits, [1])), 1)
    total = b.reduce(Op.MAX, running, [2])
    draws = b.mul(uniform(b, node, (logits.shape[0], count, 1), logits.dtype), total)
    passed = b.cast(b.apply(Op.LE, running, draws), I64)
    return b.cast(b.reduce(Op.ADD, passed, [2], keep=False), node.dtype("dtype", I32))

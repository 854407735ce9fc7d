"""Independent elementwise kernels share a launch on a GPU."""

import numpy as np
import pytest

import compiler
from tests.compiler.attention import spellings
from tests.compiler.checks import assert_right, kernel_counts, launches, noise
from tests.compiler.network import END, Network

TARGET = "sim:gfx942"


def decoding_step():
    """Rotary embeddings, caches that grow by one position, and grouped heads."""
    net = Network()
    new, cos, sin = net.input("new", [1, 8, 1, 16]), *(net.input(x, [1, 16]) for x in ("c", "s"))
    q, k, v = (net.Slice(new, [first], [end], [1]) for first, end in [(0, 4), (4, 6), (6, 8)])

    def rotated(x):
        halves = net.Neg(net.Slice(x, [8], [END], [3])), net.Slice(x, [0], [8], [3])
        return x * cos + net.Concat(*halves, axis=3) * sin

    k, v = (
        net.Concat(net.input(name, [1, 2, "past", 16]), x, axis=2)
        for name, x in [("k", rotated(k)), ("v", v)]
    )
    heads = (spellings.repeated_heads(net, x, 2) for x in (k, v))
    return net.model(spellings.plain(net, rotated(q), *heads, np.float32), k, v)


def test_the_glue_before_a_decoders_attention_is_one_launch():
    model = decoding_step()
    assert kernel_counts(model, "fp32") == {"map": 1, "attention": 1}
    feed = {"new": noise(1, 8, 1, 16), "c": noise(1, 16), "s": noise(1, 16, seed=1)}
    caches = [{"k": noise(1, 2, n, 16), "v": noise(1, 2, n, 16, seed=1)} for n in (0, 70)]
    assert_right(model, "sim:sm_90", "fp32", *(feed | each for each in caches))


def test_a_kernel_is_launched_after_the_ones_that_it_reads():
    net = Network()
    x = net.input("x", [40, 40])
    first = [net.Exp(x), net.Tanh(x)]
    model = net.model(*first, *(net.Transpose(a) + b for a, b in (first, first[::-1])))
    assert [len(each.written) for each in launches(model, "fp32")] == [2, 2]
    assert_right(model, TARGET, "fp32", {"x": noise(40, 40)})


def test_an_index_out_of_range_is_blamed_on_its_own_node():
    net = Network()
    x, at = net.input("x", [5, 3]), net.input("at", [2], np.int64)
    model = net.model(net.Gather(x, at, axis=0), net.Gather(x, at, axis=1))
    assert len(launches(model, "fp32")) == 1
    gathers = [node.output[0] for node in model.graph.node if node.op_type == "Gather"]
    with pytest.raises(compiler.Error) as raised:
        compiler.compile(model, TARGET).run({"x": noise(5, 3), "at": np.array([0, 4])})
    assert raised.value.node == gathers[1]

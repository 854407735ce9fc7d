"""Every configuration that a kernel family offers is right, at sizes that no tile divides."""

import os

import pytest

from compiler import codegen, targets
from compiler.codegen.family import Variant, by_cost
from compiler.schedule import schedule_graph
from tests.compiler.checks import assert_right, noise, optimized_for
from tests.compiler.network import Network

NAMED = os.environ.get("FARM_TEST_TARGET")
SLOW = [pytest.param(f"sim:{card}", marks=pytest.mark.slow) for card in ("sm_90", "gfx942")]
TARGETS = [NAMED] if NAMED else ["cpu", *SLOW]

LAYERS = {
    "convolution": ((1, 72, 15, 14), lambda net, x: net.conv(x, 104, 3)),
    "depthwise convolution": ((1, 24, 5, 19), lambda net, x: net.conv(x, 24, 7, groups=24)),
    "map": ((3, 37, 24), lambda net, x: net.Sin(apart(net, x))),
    "reduction of rows": ((5, 7, 1048), lambda net, x: net.ReduceMean(apart(net, x), axes=[2])),
    "reduction of columns": ((3, 523, 6), lambda net, x: net.ReduceMean(apart(net, x), axes=[1])),
}


def apart(net, x):
    """A kernel between two copies of a layer, which would otherwise share one launch."""
    return net.CumSum(x, 2)


class InTurn:
    """A `Chooser` that gives like kernels one candidate each, until it has used them all."""

    def __init__(self):
        self.unused = {}
        self.most = 0

    def __call__(self, family, spec, architecture):
        candidates = tuple(filter(is_distinct, family.candidates(spec, architecture)))
        if spec.anchor is None and spec.reduced is None and not is_marked(spec):
            return by_cost(family, spec, architecture)
        self.most = max(self.most, len(candidates))
        unused = self.unused.setdefault((family.name, candidates), list(candidates))
        return [Variant(unused.pop() if unused else candidates[0])]


def is_distinct(config):
    """Split-K is alike for every tile, and a halo for every width. They have tests of their own."""
    has_halo = hasattr(config, "step") and config.step.halo
    return getattr(config, "k_splits", 1) == 1 and not (has_halo and config.tile_n != 64)


def is_marked(spec):
    return any(getattr(node.op, "scalar", None) for node in spec.nodes)


def copies(layer, count):
    """Each copy ends in a maximum with a constant of its own, so that no two specs are equal."""
    shape, build = LAYERS[layer]
    net = Network()
    inputs = [net.input(f"x{i}", shape, width=shape[1]) for i in range(count)]
    model = net.model(*(net.Max(build(net, x), -100.0 - i) for i, x in enumerate(inputs)))
    return model, {x.name: noise(*shape, seed=i) for i, x in enumerate(inputs)}


def assert_every_candidate_is_right(layer, target, precision):
    probe, chooser = InTurn(), InTurn()
    model, _ = copies(layer, 1)
    architecture = targets.resolve(target).architecture
    graph = optimized_for(model, precision, architecture)
    codegen.lower(schedule_graph(graph, architecture), architecture, probe)

    model, feed = copies(layer, probe.most)
    assert_right(model, target, precision, feed, choose=chooser)
    assert chooser.unused
    assert not any(chooser.unused.values())


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("layer", LAYERS)
def test_every_candidate_is_right(layer, target):
    assert_every_candidate_is_right(layer, target, "fp16")


@pytest.mark.parametrize("target", TARGETS)
def test_every_gemm_is_right_at_fp32(target):
    assert_every_candidate_is_right("convolution", target, "fp32")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_gemm_is_right_on_rdna(precision):
    assert_every_candidate_is_right("convolution", "sim:gfx1100", precision)

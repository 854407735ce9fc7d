import numpy as np
from onnx import helper

from tests.compiler.cases.graphs import BOOL, I64, Graph
from tests.compiler.frontend.models import build
from tests.compiler.operators.nodes import OneNode, floats, symbolic

COUNT = 40_000


def draw(operator, *operands, target="ref", **attributes):
    return OneNode(operator, *operands, **attributes).run(target)[0]


def test_uniform_numbers_fill_their_range_evenly():
    x = draw("RandomUniform", shape=[COUNT], low=-2.0, high=6.0)
    counts, _ = np.histogram(x, 8, (-2, 6))
    assert counts.sum() == COUNT
    np.testing.assert_allclose(counts, COUNT / 8, rtol=0.05)
    assert abs(np.corrcoef(x[1:], x[:-1])[0, 1]) < 0.02


def test_normal_numbers_have_their_moments():
    x = (draw("RandomNormalLike", symbolic(floats(COUNT)), mean=3.0, scale=2.0) - 3) / 2
    np.testing.assert_allclose([x.mean(), x.var(), (x**4).mean() / 3], [0, 1, 1], atol=0.04)


def test_draws_follow_their_probabilities():
    chances = np.float32([0, 0.1, 0.9, 0])
    drawn = draw("Bernoulli", np.tile(chances, (COUNT, 1)))
    np.testing.assert_allclose(drawn.mean(0), chances, atol=0.01)
    drawn = draw("Multinomial", np.log(chances[None] + 1e-30), sample_size=COUNT)
    np.testing.assert_allclose(np.bincount(drawn[0], minlength=4) / COUNT, chances, atol=0.01)


def test_a_seed_gives_the_same_numbers_on_every_target(target):
    like = symbolic(floats(3, 50))
    first = draw("RandomUniformLike", like, seed=1.0)
    np.testing.assert_array_equal(draw("RandomUniformLike", like, seed=1.0, target=target), first)
    assert not np.isin(draw("RandomUniformLike", like, seed=2.0), first).any()


def repeated(g, fill):
    """The stack of what `fill` builds in each of three iterations."""
    body = g.subgraph()
    body.input(g.fresh("i"), I64, [])
    body.result(body.Identity(body.input(g.fresh("go"), BOOL, [])), fill(body))
    return g.Loop(3, True, body=body)


def test_each_iteration_draws_new_numbers(target):
    g = Graph()
    g.result(repeated(g, lambda b: repeated(b, lambda b: b.RandomUniform(shape=[4], seed=1.0))))
    (drawn,) = build(g, target).run({})
    assert len(np.unique(drawn)) == drawn.size == 36
    np.testing.assert_array_equal(drawn, build(g).run({})[0])


def test_each_call_of_a_function_draws_new_numbers():
    g = Graph()
    model = g.result(g.Noise(), g.Noise()).model()
    nodes = [helper.make_node("RandomNormal", [], ["y"], shape=[8])]
    model.functions.append(helper.make_function("", "Noise", [], ["y"], nodes, model.opset_import))
    assert not np.isin(*build(model).run({})).any()

"""What the frontend's tests do with a model."""

import numpy as np
import pytest

import compiler
from tests.compiler.cases.graphs import Graph
from tests.compiler.references import open_session


def model_of(graph):
    return graph.model() if isinstance(graph, Graph) else graph


def build(model, target="ref", shapes=None):
    options = compiler.Options(verify=True)
    return compiler.compile(model_of(model), target, shapes=shapes, options=options)


def assert_same(output, expected):
    if isinstance(expected, list):
        assert isinstance(output, list)
        for pair in zip(output, expected, strict=True):
            assert_same(*pair)
    elif expected is None:
        assert output is None
    else:
        assert (output.dtype, output.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(output, expected, 1e-4, 1e-5)
        else:
            np.testing.assert_array_equal(output, expected)


def assert_matches_runtime(model, *feeds, target="ref"):
    """One program serves every feed."""
    program, session = build(model, target), open_session(model_of(model))
    for feed in feeds:
        feed = {name: x if isinstance(x, list) else np.asarray(x) for name, x in feed.items()}
        assert_same(program.run(feed), session.run(None, feed))


def refusal(model, category, cause, shapes=None):
    with pytest.raises(compiler.Error, match=cause) as caught:
        compiler.read(model_of(model), shapes)
    assert (caught.value.category, caught.value.stage) == (category, "parse")
    return caught.value

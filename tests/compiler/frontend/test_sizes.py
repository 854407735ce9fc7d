"""Sizes that exporters compute in floats, or that come from data."""

import numpy as np
import pytest

from compiler.frontend import import_model
from compiler.ir import dims
from compiler.ir import primitives as p
from tests.compiler.cases.graphs import F32, I64, Graph
from tests.compiler.frontend.models import assert_matches_runtime
from tests.compiler.operators.nodes import floats

IN_FLOATS = {
    "ceiling": lambda g, n: g.Mul(g.Ceil(g.Div(n, 7.0)), 7.0),
    "floor": lambda g, n: g.Floor(g.Div(g.Sub(n, 9.0), 3.0)),
    "towards zero": lambda g, n: g.Div(g.Sub(n, 9.0), 3.0),
    "by another size": lambda g, n: g.Div(g.Mul(n, 5.0), g.Add(n, 1.0)),
    "fractions": lambda g, n: g.Max(g.Add(g.Div(n, 4.0), g.Mul(n, 1.5)), 2.5),
    "views": lambda g, n: g.Slice(g.Concat(np.float32([-1]), n, n, axis=0), [0], [2]),
}
ROUNDED = {
    "a factor that floats cannot hold": lambda g, n: g.Mul(n, 0.7),
    "a quotient that is used again": lambda g, n: g.Mul(g.Div(1.0, g.Add(n, 40.0)), g.Add(n, 40.0)),
}


def of_the_length(formula):
    g = Graph()
    length = g.cast(g.Shape(g.input("x", F32, ["n"])), F32)
    return g.result(g.cast(formula(g, length), I64))


@pytest.mark.parametrize("name", [*IN_FLOATS, *ROUNDED])
def test_float_arithmetic_on_sizes_becomes_a_dimension_only_where_it_is_exact(name):
    g = of_the_length({**IN_FLOATS, **ROUNDED}[name])
    (result,) = import_model(g.model()).graph.results
    assert isinstance(result.op, p.Sizes) == (name in IN_FLOATS)
    assert_matches_runtime(g, *({"x": floats(n)} for n in range(24)))


def test_sizes_from_data_do_not_grow_with_the_model():
    g = Graph()
    y, width = g.input("x", F32, ["n", "m"]), g.input("width", I64, [1])
    for _ in range(12):
        y = g.Reshape(y, g.Concat(width, [-1], width, axis=0))
        y = g.Reshape(g.Transpose(y, perm=[1, 0, 2]), g.Concat([-1], g.dim(y, 2), axis=0))
    graph = import_model(g.result(y).model()).graph
    sizes = [size for node in graph.nodes for x in node.outputs for size in x.shape]
    assert max(dims.bounds(size)[1].bit_length() for size in sizes) < 2000
    assert_matches_runtime(g, *({"x": floats(4, 9), "width": [n]} for n in (1, 2, 3)))


def test_a_result_may_take_its_shape_from_its_own_elements(target):
    g = Graph()
    y = g.Relu(g.input("x", F32, [12]))
    rows = g.ReduceSum(g.cast(g.Greater(y, 0.0), I64))
    g.result(g.Reshape(y, g.Concat(rows, [-1], axis=0)))
    feeds = ({"x": np.float32(n - np.arange(12))} for n in (2, 3))
    assert_matches_runtime(g, *feeds, target=target)


def test_a_list_keeps_its_length_through_a_reshape_by_data():
    g = Graph()
    shape = g.Reshape([2, -1, 1], g.input("length", I64, [1]))
    g.result(g.Reshape(g.input("x", F32, ["n"]), shape))
    assert not any(isinstance(node.op, p.If) for node in import_model(g.model()).graph.walk())
    assert_matches_runtime(g, *({"x": floats(6), "length": [n]} for n in (3, -1, 0)))


def test_the_lists_of_a_slice_may_all_have_an_open_length():
    g = Graph()
    names = ("starts", "ends", "axes", "steps")
    g.result(g.Slice(g.input("x", F32, [4, 5]), *(g.input(n, I64, [None]) for n in names)))
    lists = ([[1], [4], [1], [2]], [[3, 0], [0, 2], [1, 0], [-1, 1]])
    feeds = ({"x": floats(4, 5), **dict(zip(names, each, strict=True))} for each in lists)
    assert_matches_runtime(g, *feeds)


def test_the_axes_of_unsqueeze_may_have_an_open_length():
    g = Graph()
    g.result(g.Unsqueeze(g.input("x", F32, [2, 3, 1, 2, 1, 2]), g.input("axes", I64, [None])))
    x = floats(2, 3, 1, 2, 1, 2)
    assert_matches_runtime(g, {"x": x, "axes": [1]}, {"x": x, "axes": [-1, 0]})

"""Compile work grows in proportion to the model, and the stack does not grow with it."""

import cProfile
import inspect
import pstats
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import compiler
from compiler.ir import dims
from compiler.ir.dims import Bindings, Symbol
from compiler.saved.encoding import Decoder, Encoder
from tests.compiler.checks import launches, noise
from tests.compiler.network import END, Network
from tests.compiler.references import open_session


def rows(net, x, count, height=1):
    return [net.Slice(x, [i * height], [(i + 1) * height], [0]) for i in range(count)]


def sum_of_slices(net, x, count):
    return net.Sum(*rows(net, x, count))


def mean_of_taller_slices(net, x, count):
    return net.Mean(*rows(net, x, count, 2))


def slices_added_one_by_one(net, x, count):
    total, *others = rows(net, x, count)
    return sum(others, total)


def concat_of_slices(net, x, count):
    return net.Concat(*map(net.Tanh, rows(net, x, count)), axis=0)


def slices_appended_one_by_one(net, x, count):
    result, *others = rows(net, x, count)
    for row in others:
        result = net.Concat(result, row, axis=0)
    return result


def split_by_computed_lengths(net, x, count):
    lengths = [net.Shape(row, end=1) for row in rows(net, x, count - 1)]
    last = net.Shape(net.Slice(x, [count - 1], [END], [0]), end=1)
    parts = net.Split(x, net.Concat(*lengths, last, axis=0), outputs=count)
    return net.Sum(*(net.ReduceSum(part, [0]) for part in parts))


def chain_of_sizes(step):
    def build(net, x, count):
        size = height = net.Shape(x, end=1)
        width = net.Shape(x, start=1)
        for i in range(count):
            size = step(net, size, height, width, i)
        return net.ConstantOfShape(net.Mod(size, [1009]))

    build.__name__ = step.__name__
    return build


@chain_of_sizes
def nested_quotients(net, size, height, width, i):
    return net.Max((size * [3] + width) / [4], height)


@chain_of_sizes
def nested_remainders(net, size, height, width, i):
    return net.Mod(size * [3] + width, net.Add(height, [1]))


@chain_of_sizes
def repeated_squares(net, size, height, width, i):
    return net.Mod(size * size + width, [1009])


@chain_of_sizes
def widening_maximum(net, size, height, width, i):
    return net.Max(size, height * [i] - width * [i * i])


@chain_of_sizes
def lengthening_sum(net, size, height, width, i):
    return size + height / [i + 2]


def chain_of_slices_and_pads(net, x, count):
    for _ in range(count // 4):
        x = net.Pad(net.Slice(x, [1], [END], [0], [2]), [1, 0, 3, 0])
        x = net.Slice(net.Concat(x, x, axis=0), [0], [-5], [0])
    return x


def chain_of_shuffles(net, x, count):
    """Each round nests one more division in the index, and the views are all one kernel's."""
    x = net.Reshape(net.Slice(x, [0], [30], [0]), [30, 7])
    for i in range(count):
        x = net.Transpose(net.Reshape(x, [(2, 3, 5, 7)[i % 4], -1]))
    return x


def views_before_a_matmul(net, x, count):
    for i in range(count):
        x = net.Transpose(net.Reshape(x, [(64, 7)[i % 2], -1]))
    return net.MatMul(x, noise(7, 3))


def chain_of_activations(net, x, count):
    for _ in range(count):
        x = net.Tanh(x) * 1.5
    return x


def model_of(build, count):
    net = Network()
    return net.model(build(net, net.input("x", ["n", "m"]), count))


def calls_to_lower(model):
    with cProfile.Profile() as profile:
        launches(model, "fp32")
    return pstats.Stats(profile).total_calls


@contextmanager
def stack_of(frames):
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + frames)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def slow(*builds):
    return [pytest.param(build, marks=pytest.mark.slow) for build in builds]


@pytest.mark.parametrize(
    "build",
    [
        lengthening_sum,
        *slow(sum_of_slices, mean_of_taller_slices, slices_added_one_by_one, concat_of_slices),
        *slow(split_by_computed_lengths, nested_quotients, widening_maximum),
    ],
)
def test_three_times_the_nodes_take_under_four_times_the_work(build):
    """Even the smaller model is past the size at which expressions stop growing."""
    calls_to_lower(model_of(build, 2))  # The first import loads the operators' schemas.
    assert calls_to_lower(model_of(build, 150)) < 4 * calls_to_lower(model_of(build, 50))


def test_work_does_not_double_with_each_concat_of_a_tensor_with_itself():
    small, large = (calls_to_lower(model_of(chain_of_slices_and_pads, n)) for n in (16, 48))
    assert large < 5 * small


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (nested_quotients, 200),
        (chain_of_shuffles, 100),
        (views_before_a_matmul, 60),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (nested_remainders, 200),
                (repeated_squares, 50),
                (widening_maximum, 100),
                (lengthening_sum, 100),
                (sum_of_slices, 60),
                (concat_of_slices, 40),
                (slices_appended_one_by_one, 30),
                (split_by_computed_lengths, 30),
                (chain_of_slices_and_pads, 32),
                (chain_of_activations, 400),
            ]
        ),
    ],
)
def test_a_long_chain_is_compiled_saved_and_run_on_a_small_stack(build, count, tmp_path):
    model, feed = model_of(build, count), {"x": noise(64, 7)}
    with stack_of(700):
        compiler.compile(model, "cpu").save(tmp_path / "program.farm")
        (result,) = compiler.load(tmp_path / "program.farm").run(feed)
    (expected,) = open_session(model).run(None, feed)
    assert result.shape == expected.shape
    np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)


def test_an_expression_of_any_depth_is_evaluated_substituted_and_saved():
    n, m = Symbol("n"), Symbol("m")
    size, expected = n, 3
    for _ in range(200):
        size, expected = dims.maximum((3 * size + m) // 4, n), max((3 * expected + 80) // 4, 3)
    sizes, encoder = Bindings(), Encoder(())
    sizes.values = {n: 3, m: 80}
    with stack_of(200):
        assert sizes(size) == dims.substitute(size, sizes.values) == expected
        assert dims.formulas([size], [n, m])(3, 80) == [expected]
        encoded = encoder.encode((size, n, m))
        size, *symbols = Decoder(encoder.rows, None).decode(encoded)
        assert dims.formulas([size], symbols)(3, 80) == [expected]


def test_running_totals_stay_short():
    lengths, sizes = [Symbol(f"n{i}") for i in range(100)], Bindings()
    sizes.values = {length: i for i, length in enumerate(lengths)}
    totals = list(dims.running_totals(lengths))
    assert sizes.each(totals) == tuple(i * (i - 1) // 2 for i in range(101))
    assert max(len(dims.terms_of(total)) for total in totals) <= 8

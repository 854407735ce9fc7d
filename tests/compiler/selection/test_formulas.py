import itertools

import numpy as np
import pytest

import compiler
from compiler.ir import dims
from tests.compiler.network import Network


def test_formulas_agree_with_bindings():
    a, b, c = (dims.Symbol(name, -5, 5) for name in "abc")
    long = sum(dims.maximum(a, b + n) * n for n in range(1, 200))
    wanted = [-3, a, a // b, 1 - a * c, dims.minimum(a, b, c * c), dims.broadcast(a, b, c), long]
    function = dims.formulas(wanted, [a, b], {c: a - b})
    for values in itertools.product(range(-2, 3), repeat=2):
        sizes = dims.Bindings()
        sizes.values.update({a: values[0], b: values[1], c: values[0] - values[1]})
        assert function(*values) == list(sizes.each(wanted))


def test_a_size_that_is_computed_from_the_data_is_still_checked():
    net = Network()
    length = net.input("end", [1], np.int64) - net.input("start", [1], np.int64)
    program = compiler.compile(net.model(net.Reshape(net.input("x", ["N"]), length)), "cpu")
    feed = {"x": np.ones(4, np.float32), "start": np.int64([3])}
    assert program.run(feed | {"end": np.int64([7])})[0].shape == (4,)
    with pytest.raises(compiler.Error, match="Reshape"):
        program.run(feed | {"end": np.int64([8])})

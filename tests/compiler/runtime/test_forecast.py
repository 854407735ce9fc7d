"""A GPU's next run is prepared during the last one, and a wrong guess changes no result."""

import numpy as np
import pytest

import compiler
from compiler.ir.dims import MAX_SIZE, Symbol
from compiler.plan import LaunchSequence
from compiler.runtime.sim import SimDriver
from tests.compiler.runtime.plans import Writer, vector


def program_with_one_growing_launch():
    """It returns its first element times 16, plus its length. Over 40 elements are refused."""
    writer, n = Writer("sim:sm_80"), Symbol("n")
    x, chain = vector(n), [vector(1) for _ in range(5)]
    launches = [writer.launch("y[i] = x[i] + n / 16.0f", 1, {"n": n}, y=chain[0], x=x)]
    launches += [writer.add(chain[i + 1], chain[i], chain[i]) for i in range(4)]
    slots = tuple((each,) for each in chain[:-1])
    sequence = LaunchSequence(tuple(launches), slots, (chain[-1],), (n + MAX_SIZE - 40,))
    return writer.program((x,), [sequence], (chain[-1],))


def result(program, length):
    return program.run({"x0": np.full(length, 100, np.float32)})[0].item()


def test_a_growing_size_is_in_the_graph_before_its_run_starts(monkeypatch):
    program, calls = program_with_one_growing_launch(), []
    for length in range(1, 6):
        result(program, length)
    for name in ("launch", "record", "update", "replay"):
        method = getattr(SimDriver, name)
        monkeypatch.setattr(
            SimDriver, name, lambda *given, f=method: (calls.append(f.__name__), f(*given))[1]
        )
    assert [result(program, length) for length in (6, 7)] == [1606, 1607]
    assert calls == ["replay", "update"] * 2


@pytest.mark.parametrize("last", [6, 7, 9, 1], ids=["again", "as expected", "further", "anew"])
def test_any_size_may_follow_steady_growth(last):
    program, lengths = program_with_one_growing_launch(), [*range(1, 7), last, last + 1, 6, 7]
    assert [result(program, n) for n in lengths] == [1600 + n for n in lengths]


def test_only_the_run_that_passes_a_limit_fails():
    program = program_with_one_growing_launch()
    assert [result(program, n) for n in range(34, 41)] == list(range(1634, 1641))
    with pytest.raises(compiler.Error, match="the limit is"):
        result(program, 41)

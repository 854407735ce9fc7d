"""A counted loop runs as one launch sequence."""

import numpy as np
import pytest

import compiler
from compiler.runtime import steps
from tests.compiler.checks import assert_right, kernel_counts, noise
from tests.compiler.network import Network


def recurrent(kind, hidden, directions=1):
    net, width = Network(), hidden * {"LSTM": 4, "GRU": 3}[kind]
    outputs = getattr(net, kind)(
        net.input("x", ["steps", 1, 5]),
        net.weights(directions, width, 5, scale=0.4),
        net.weights(directions, width, hidden, scale=0.3),
        hidden_size=hidden,
        direction="bidirectional" if directions == 2 else "forward",
        outputs=3 if kind == "LSTM" else 2,
    )
    return net.model(*outputs)


@pytest.fixture
def block_runs(monkeypatch):
    """Every block that the host runs, a loop's body once for each iteration."""
    runs, run = [], steps.BlockRunner.run
    monkeypatch.setattr(steps.BlockRunner, "run", lambda *x: runs.append(x[0]) or run(*x))
    return runs


@pytest.mark.parametrize(("kind", "hidden", "directions"), [("LSTM", 7, 1), ("GRU", 8, 2)])
def test_the_host_does_nothing_between_steps(target, kind, hidden, directions, block_runs):
    # A length that comes again is replayed as a graph, with new inputs.
    feeds = [{"x": noise(length, 1, 5, seed=i)} for i, length in enumerate([6, 6, 6, 6, 3, 2])]
    assert_right(recurrent(kind, hidden, directions), target, "fp32", *feeds)
    assert len(block_runs) == len(feeds)


def test_an_lstm_step_is_a_matmul_and_one_elementwise_kernel():
    assert kernel_counts(recurrent("LSTM", 64), "fp32")["matmul"] == 2
    program = compiler.compile(recurrent("LSTM", 64))
    short, long = (program.profile({"x": noise(length, 1, 5)}) for length in (4, 5))
    assert len(long) - len(short) == 2


def test_the_final_state_shares_no_memory_with_the_outputs_of_the_steps():
    every, last, _ = compiler.compile(recurrent("LSTM", 8)).run({"x": noise(4, 1, 5)})
    np.testing.assert_array_equal(every[-1], last)
    assert not np.shares_memory(every, last)


@pytest.mark.parametrize("width", [3, 4])
def test_carried_values_may_change_places(target, width):
    """Rows of three floats are not aligned in their stack, so the host runs that loop."""

    def body():
        first, second, row = (net.input(name, [width]) for name in ("first", "second", "row"))
        return net.Tanh(second), first + row, first * second

    net = Network()
    start, rows = net.input("start", [width]), net.input("rows", ["steps", width])
    outputs = net.Scan(start, start, rows, body=net.subgraph(body), num_scan_inputs=1, outputs=3)
    feeds = [{"start": noise(width), "rows": noise(length, width)} for length in (1, 4, 5)]
    assert_right(net.model(*outputs), target, "fp32", *feeds)

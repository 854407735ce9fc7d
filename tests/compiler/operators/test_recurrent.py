import numpy as np
import pytest

import compiler
from tests.compiler.operators.nodes import OneNode, floats, integers, stored, symbolic

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN, BATCH, WIDTH = 5, 3, 4


def layer(operator, direction="bidirectional", steps=6, lengths=None, extra=(), **attributes):
    count, rows = 1 + (direction == "bidirectional"), GATES[operator] * HIDDEN
    weights = floats(count, rows, WIDTH), floats(count, rows, HIDDEN), floats(count, 2 * rows)
    states = [floats(count, BATCH, HIDDEN, high=n) for n in range(1, 2 + (operator == "LSTM"))]
    x = symbolic(floats(steps, BATCH, WIDTH), 0, 1) if steps != 1 else floats(1, BATCH, WIDTH)
    operands = x, *map(stored, weights), lengths, *states, *extra
    shape = {"hidden_size": HIDDEN, "direction": direction, "outputs": 1 + len(states)}
    return OneNode(operator, *operands, **shape, **attributes)


@pytest.mark.parametrize("operator", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_sequences_of_different_lengths(operator, direction, target):
    layer(operator, direction, lengths=np.int32([6, 1, 4])).matches_runtime(target)


@pytest.mark.parametrize("operator", GATES)
def test_one_step_needs_no_loop(operator):
    node = layer(operator, steps=1, opset=7)
    node.matches_runtime()
    assert "Loop" not in compiler.read(node.model).text


def test_no_steps_leave_the_initial_state(target):
    node = layer("GRU", steps=0)
    node.gives(floats(0, 2, BATCH, HIDDEN), node.feed["x5"], target=target)


def test_gru_can_reset_after_the_product(target):
    layer("GRU", linear_before_reset=1).matches_runtime(target)


@pytest.mark.parametrize("attributes", [{}, {"clip": 0.4}, {"input_forget": 1}], ids=str)
def test_lstm_with_peepholes(attributes, target):
    layer("LSTM", extra=[floats(2, 3 * HIDDEN)], **attributes).matches_runtime(target)


@pytest.mark.parametrize(
    ("first", "alphas", "betas"),
    [
        (["HardSigmoid", "LeakyRelu", "Softsign"], [0.3, 0.1, 1.5], [0.4, 0.5]),
        (["Sigmoid", "Elu", "Affine"], [0.7, 0.5, 1.5], [0.1, 0.5]),
    ],
)
def test_each_direction_has_its_own_activations(first, alphas, betas):
    names = [*first, "Sigmoid", "ScaledTanh", "Relu"]
    node = layer("LSTM", activations=names, activation_alpha=alphas, activation_beta=betas)
    node.matches_runtime(tolerance=1e-4)


def test_the_loop_reads_nothing_back():
    assert "Read" not in compiler.read(layer("LSTM", lengths=np.int32([6, 1, 4])).model).text


@pytest.mark.parametrize("scales", [(2,), (2, 4 * HIDDEN)])
def test_dynamically_quantised_lstm(scales, target):
    w, r = (integers(2, depth, 4 * HIDDEN, dtype=np.int8) // 2 for depth in (WIDTH, HIDDEN))
    scale, zero = stored(floats(*scales, low=0.005, high=0.01)), stored(np.zeros(scales, np.int8))
    operands = floats(6, BATCH, WIDTH), stored(w), stored(r), stored(floats(2, 8 * HIDDEN))
    operands += (None,) * 4 + (scale, zero) * 2
    shape = {"hidden_size": HIDDEN, "direction": "bidirectional", "outputs": 3}
    node = OneNode("DynamicQuantizeLSTM", *operands, domain="com.microsoft", opset=1, **shape)
    node.matches_runtime(target, tolerance=1e-4)


def test_weights_that_do_not_fit_are_named():
    node = OneNode("GRU", floats(2, 1, 4), floats(1, 8, 4), floats(1, 9, 3), hidden_size=3)
    node.is_refused("W does not fit hidden_size")

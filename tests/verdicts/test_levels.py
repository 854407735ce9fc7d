"""A quantised value may change its level, but may not leave the levels."""

import numpy as np
import pytest

from farm import verdicts
from model_zoo import InputHints
from tests.model_zoo.samples import fetched, save, weights

STEP = np.float32(0.05)
X, W, BIAS = weights(100, 64), weights(64, 4) / 8, weights(4)
PRIORS = np.abs(weights(100, 2)) + np.float32(0.1)
UNQUANTISED = np.rint(X / STEP) * STEP @ W
LEVELS = np.rint(UNQUANTISED / STEP)

PRODUCT = "b = DequantizeLinear(a, step, zero) h = MatMul(b, w)"
PAIR = f"{PRODUCT} q = QuantizeLinear(h, step, zero)"
PROBABILITIES = f"{PRODUCT} p = Softmax(h) q = QuantizeLinear(p, step, zero)"
INTEGER_OPERATOR = "q = QLinearMatMul(a, step, zero, integers, fine, zero, step, zero)"


def fp16(array):
    return array.astype(np.float16).astype(np.float32)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def boxes(d, store):
    centre, size = store(d[:, :2] * store(PRIORS)), store(np.exp(d[:, 2:]))
    return np.hstack([centre - size, centre + size])


TAILS = {
    "plain": ("y = Transpose<perm = [0, 1]>(d)", lambda d, _: d),
    "bias": ("y = Add(d, bias)", lambda d, store: d + store(BIAS)),
    "sigmoid": ("y = Sigmoid(d)", lambda d, _: 1 / (1 + np.exp(-d))),
    "softmax": ("s = Add(d, bias) y = Softmax(s)", lambda d, store: softmax(store(d + BIAS))),
    "boxes": (
        """o, s = Split<axis = 1>(d, halves) c = Mul(o, priors) e = Exp(s)
        low = Sub(c, e) high = Add(c, e) y = Concat<axis = 1>(low, high)""",
        boxes,
    ),
}


@pytest.fixture
def judge_of(tmp_path):
    def make(tail, body=PAIR):
        graph = f"""(float[100, 64] x) => (float[100, 4] y) {{ a = QuantizeLinear(x, step, zero)
            {body} d = DequantizeLinear(q, step, zero) {tail} }}"""
        constants = {"w": W, "bias": BIAS, "priors": PRIORS, "halves": np.array([2, 2])}
        constants |= {"step": STEP, "zero": np.int8(0), "fine": np.float32(1 / 256)}
        constants["integers"] = np.rint(W * 256).astype(np.int8)
        model = fetched(save(tmp_path / "model.onnx", graph, **constants))
        expectation = verdicts.expect(model, hints=InputHints(values={"x": X}))

        def problem(output, precision="fp32"):
            return verdicts.judge(expectation, [[output.astype(np.float32)]], precision).message

        return problem, expectation.cases[0].expected["y"]

    return make


@pytest.mark.parametrize("name", TAILS)
def test_a_value_behind_any_tail_may_change_its_level_but_not_leave_the_levels(judge_of, name):
    nodes, tail = TAILS[name]
    problem, _ = judge_of(nodes)
    values = LEVELS * STEP
    values[::9, 2] += STEP
    values[::7, 1] -= STEP
    assert problem(tail(values, np.asarray)) is None
    assert problem(fp16(tail(fp16(values), fp16)), "fp16") is None
    assert problem(fp16(tail(values, np.asarray)), "fp16") is None

    values[7, 3] += STEP / 50
    for precision in ("fp32", "fp16"):
        message = problem(tail(values, np.asarray), precision)
        assert "between its quantisation levels" in message
        assert "element [7, " in message


def test_an_fp16_engine_may_round_its_zero_point_but_not_leave_the_levels(judge_of):
    problem, _ = judge_of(TAILS["plain"][0])
    values = fp16(fp16((LEVELS + 128) * fp16(STEP)) - fp16(128 * fp16(STEP)))
    assert problem(values, "fp16") is None
    values[7, 3] += 0.4 * STEP
    assert "between its quantisation levels" in problem(values, "fp16")


def test_an_fp32_engine_may_round_its_scale_to_fp16_but_no_further(judge_of):
    problem, _ = judge_of(TAILS["plain"][0])
    assert problem((LEVELS + 128) * fp16(STEP) - fp16(128 * STEP), "fp16") is None
    assert "between its quantisation levels" in problem(LEVELS * STEP * 1.002, "fp16")
    assert "between its quantisation levels" in problem((LEVELS + 0.02) * STEP, "fp16")


@pytest.mark.parametrize("name", ["plain", "boxes"])
def test_an_engine_may_remove_the_last_pair_of_quantising_nodes(judge_of, name):
    nodes, tail = TAILS[name]
    problem, _ = judge_of(nodes)
    assert problem(tail(UNQUANTISED, np.asarray)) is None


def test_the_result_of_an_integer_operator_must_lie_on_levels_throughout(judge_of):
    problem, expected = judge_of(TAILS["plain"][0], INTEGER_OPERATOR)
    assert "between its quantisation levels" in problem(expected + STEP / 3)


def test_a_tail_that_gives_two_levels_one_result_is_not_inverted(judge_of):
    problem, _ = judge_of("s = Sigmoid(d) y = Mul(d, s)")
    values = LEVELS * STEP
    values[::4] -= STEP
    assert problem(values / (1 + np.exp(-values))) is None


def test_an_engine_that_truncates_fails(judge_of):
    problem, _ = judge_of(TAILS["plain"][0])
    truncated = np.floor(UNQUANTISED / STEP) * STEP
    assert "differs from the reference" in problem(truncated)


def test_quantised_probabilities_may_all_be_one_level_too_low(judge_of):
    problem, expected = judge_of(TAILS["plain"][0], PROBABILITIES)
    assert problem(expected - STEP) is None
    assert "differs from the reference" in problem(expected - 2 * STEP)

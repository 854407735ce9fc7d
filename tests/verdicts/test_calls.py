"""An engine that is right on its first call and wrong on a later one fails."""

import numpy as np
import pytest

from farm import verdicts
from farm.engines import Compiled
from farm.jobs.calls import Calls, make_calls
from tests.model_zoo.samples import fetched, save, save_data, weights


class Negate(Compiled):
    def __init__(self, fault):
        self.fault, self.count, self.memory = fault, 0, {}

    def run(self, feed):
        self.count += 1
        return [self.fault(self, feed["x"], -feed["x"])]


def nan_on_replay(engine, x, y):
    return y if engine.memory.setdefault(x.tobytes(), engine.count) == engine.count else y * np.nan


def wrong_once(engine, x, y):
    return y * 1.1 if engine.count == 5 else y


def cached_by_address(engine, x, y):
    return engine.memory.setdefault(x.ctypes.data, (x, y))[1]


def wrong_on_return_to_a_later_shape(engine, x, y):
    first_call = engine.memory.setdefault(x.shape, engine.count)
    return y * 0 if 1 < first_call < engine.count else y


def reuses_its_buffers(engine, x, y):
    np.copyto(buffer := engine.memory.setdefault(x.shape, y), y)
    return buffer


def writes_over_its_input(engine, x, y):
    np.copyto(x, y)
    return x


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (nan_on_replay, "NaNs"),
        (wrong_once, "call;"),
        (cached_by_address, "new values in the same input buffers"),
        (wrong_on_return_to_a_later_shape, "in a repeated call"),
        (reuses_its_buffers, None),
        (writes_over_its_input, None),
    ],
)
def test_later_calls_are_judged_even_with_one_stored_data_set(tmp_path, fault, words, timed):
    save_data(tmp_path / "test_data_set_0", [x := weights(4, 16)], [-x])
    graph = "(float[N, 16] x) => (float[N, 16] y) { y = Neg(x) }"
    expectation = verdicts.expect(fetched(save(tmp_path / "model.onnx", graph)))
    calls = make_calls(Negate(fault), expectation.cases, timed=timed)
    verdict = verdicts.judge(expectation, calls.first, "fp32", later_calls=calls.later)
    assert bool(calls.samples_ms) == timed
    assert words in verdict.message if words else verdict.status == "pass"


@pytest.mark.parametrize("stale", ["image", "embedding"])
def test_any_float_input_that_is_kept_from_an_earlier_call_shows_with_stored_data(tmp_path, stale):
    image, embedding = weights(4, 16), weights(16, seed=1)
    save_data(tmp_path / "test_data_set_0", [image, embedding], [image + embedding])
    graph = """(float[4, 16] image, float[16] embedding) => (float[4, 16] y) {
        y = Add(image, embedding)
    }"""
    expectation = verdicts.expect(fetched(save(tmp_path / "model.onnx", graph)))
    kept = {stale: expectation.cases[0].feed[stale]}
    outputs = [[sum((case.feed | kept).values())] for case in expectation.cases]
    assert "on derived input" in verdicts.judge(expectation, outputs, "fp32").message


def test_noise_in_large_values_hides_no_wrong_call_in_small_ones():
    calls = Calls()
    calls.keep_first([first := np.array([[640, 1e-3], [320, 2e-3]])])
    for factors in ([1 + 1e-5, 1], [1, 1.5], [1 + 2e-5, 1]):
        calls.note(0, "a timed call", [first * factors])
    assert 3e-3 in [call.outputs[0][1, 1] for call in calls.later]

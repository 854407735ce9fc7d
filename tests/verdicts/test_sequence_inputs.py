"""Generated masks, lengths and positions must show up an engine that ignores or keeps them."""

import numpy as np
import pytest

from farm import verdicts
from farm.verdicts.engines import open_engine
from model_zoo import InputHints
from tests.model_zoo.samples import fetched, save

MASKED = """(float[2, 24] x, int64[2, 24] attention_mask) => (float[2, 24] y) {
    kept = Cast<to = 1>(attention_mask) y = Mul(x, kept) }"""
POOLED = """(float[ROWS, 20] x, int64[ROWS] lengths) => (float[ROWS, 20] y) {
    column = Unsqueeze(lengths, one) inside = Less(places, column)
    kept = Cast<to = 1>(inside) y = Mul(x, kept) }"""
CACHED = """(float[16, 8] cache, int64[1] cache_position) => (float[1, 8] y) {
    y = Gather(cache, cache_position) }"""
NEEDS_A_FULL_ROW = """(float[B, S] x, int64[B] lengths) => (float[B, S] y) {
    longest = ReduceMax<keepdims = 0>(lengths) places = Range(zero, longest, step)
    scale = Cast<to = 1>(places) y = Mul(x, scale) }"""


@pytest.fixture
def expect(tmp_path):
    def make(graph, hints=None):
        constants = {"one": np.int64([1]), "places": np.arange(20)}
        constants |= {"zero": np.int64(0), "step": np.int64(1)}
        model = fetched(save(tmp_path / "model.onnx", graph, **constants))
        return verdicts.expect(model, hints=hints)

    return make


def status_with(expectation, replaced):
    """The verdict on an engine that puts the `replaced` inputs in place of those it is given."""
    run = open_engine(verdicts.Reference.ONNXRUNTIME, expectation.model, 1)
    outputs = [list(run(case.feed | replaced).values()) for case in expectation.cases]
    return verdicts.judge(expectation, outputs, "fp16").status


@pytest.mark.parametrize(
    ("graph", "name"),
    [
        (MASKED, "attention_mask"),
        (POOLED.replace("ROWS", "1"), "lengths"),
        (POOLED.replace("ROWS", "4"), "lengths"),
        (CACHED, "cache_position"),
    ],
    ids=["mask", "one length", "lengths", "position"],
)
def test_an_engine_that_keeps_the_first_value_fails(expect, graph, name):
    expectation = expect(graph)
    assert status_with(expectation, {}) == "pass"
    assert status_with(expectation, {name: expectation.cases[0].feed[name]}) == "inaccurate"


@pytest.mark.parametrize("rows", [1, 4])
def test_an_engine_that_ignores_the_lengths_fails(expect, rows):
    expectation = expect(POOLED.replace("ROWS", str(rows)))
    assert status_with(expectation, {"lengths": np.full(rows, 20)}) == "inaccurate"


def test_a_model_whose_longest_sequence_must_fill_the_axis_runs_at_every_shape(expect):
    shapes = [{"x": shape} for shape in [(1, 20), (1, 33), (3, 16)]]
    expectation = expect(NEEDS_A_FULL_ROW, InputHints(shapes=shapes))
    assert [case.feed["lengths"].max() for case in expectation.cases] == [20, 20, 33, 16]

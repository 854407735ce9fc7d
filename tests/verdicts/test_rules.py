from dataclasses import replace

import numpy as np
import pytest

from farm import verdicts
from farm.verdicts import Rule, detections
from tests.model_zoo.samples import RELU, X, fetched, save, save_data


@pytest.fixture
def stored(tmp_path):
    """An expectation whose one case is stored data."""

    def make(graph, inputs, outputs, **constants):
        save_data(tmp_path / "test_data_set_0", inputs, outputs)
        expectation = verdicts.expect(fetched(save(tmp_path / "model.onnx", graph, **constants)))
        return replace(expectation, cases=expectation.cases[:1])

    return make


def outcome(expectation, outputs, precision="fp32", tolerance=None):
    verdict = verdicts.judge(expectation, [outputs], precision, tolerance)
    return verdict.status, verdict.rule


def test_the_precision_or_the_user_sets_the_tolerance(stored):
    expectation, off = stored(RELU, [X], [np.maximum(X, 0)]), [np.maximum(X, 0) * 1.01]
    assert outcome(expectation, off, "fp32") == ("inaccurate", Rule.TOLERANCE)
    assert outcome(expectation, [np.maximum(X, 0) * 1.0004], "fp16") == ("pass", Rule.TOLERANCE)
    assert outcome(expectation, [np.maximum(X, 0) * 1.0004], "fp32")[0] == "inaccurate"
    assert outcome(expectation, off, "fp32", 0.011)[0] == "pass"
    assert outcome(expectation, off, "fp16", 0.009)[0] == "inaccurate"
    assert verdicts.judge(expectation, [off], "fp16").rel_error == pytest.approx(0.01, rel=1e-3)


def test_nans_and_missing_outputs_fail(stored):
    expectation = stored(RELU, [X], [np.maximum(X, 0)])
    assert verdicts.judge(expectation, [[X * np.nan]], "fp16").category == "non_finite"
    assert "returned 0" in verdicts.judge(expectation, [[]], "fp16").message


def test_a_reference_of_nothing_but_nans_is_weak(stored):
    graph, nans = "(float[4] x) => (float[4] y) { y = Log(x) }", np.full(4, np.nan, np.float32)
    verdict = verdicts.judge(stored(graph, [-np.ones(4, np.float32)], [nans]), [[nans]], "fp32")
    assert (verdict.status, verdict.weak) == ("pass", True)


def test_a_quantised_value_may_change_its_level_only_at_a_boundary(stored):
    x = np.float32([2.50001, 4, 7, 100.2])
    graph = "(float[4] x) => (uint8[4] y) { y = QuantizeLinear(x, s) }"
    expectation = stored(graph, [x], [np.uint8([3, 4, 7, 100])], s=np.float32(1))
    assert outcome(expectation, [np.uint8([2, 4, 7, 100])]) == ("pass", Rule.ROUNDING)
    assert outcome(expectation, [np.uint8([1, 4, 7, 100])])[0] == "inaccurate"
    assert outcome(expectation, [np.uint8([3, 4, 7, 101])])[0] == "inaccurate"


def test_fp32_does_not_excuse_what_only_fp16_would_round(stored):
    x, y = np.array([2.5001, 4], np.float32), np.array([3, 4], np.float32)
    expectation = stored("(float[2] x) => (float[2] y) { y = Round(x) }", [x], [y])
    assert outcome(expectation, [np.float32([2, 4])], "fp32")[0] == "inaccurate"
    assert outcome(expectation, [np.float32([2, 4])], "fp16")[0] == "pass"


SCORES = np.array([[9, 8.999, 5, 4.99, 1]], np.float32)


@pytest.mark.parametrize(
    ("indices", "precision", "status"),
    [
        ([1, 0, 2], "fp32", "pass"),
        ([0, 1, 3], "fp32", "inaccurate"),
        ([0, 1, 3], "fp16", "pass"),
        ([0, 0, 2], "fp16", "inaccurate"),
        ([0, 1, 4], "fp16", "inaccurate"),
        ([0, 1, -3], "fp16", "inaccurate"),
    ],
)
def test_top_k_may_choose_between_near_ties(stored, indices, precision, status):
    graph = "(float[1, 5] x) => (int64[1, 3] i) { a = Abs(x) v, i = TopK(a, k) }"
    expectation = stored(graph, [SCORES], [np.array([[0, 1, 2]])], k=np.array([3]))
    rule = Rule.NEAR_TIES if status == "pass" else Rule.TOLERANCE
    assert outcome(expectation, [np.array([indices])], precision) == (status, rule)


def test_arg_max_of_an_unrounded_input_has_one_answer(stored):
    graph = """(float[1, 5] x) => (int32[1] y)
        { i = ArgMax<axis = 1, keepdims = 0>(x) y = Cast<to = 6>(i) }"""
    expectation, second = stored(graph, [SCORES], [np.int32([0])]), [np.int32([1])]
    assert outcome(expectation, second, "fp32")[0] == "inaccurate"
    assert outcome(expectation, second, "fp16") == ("pass", Rule.NEAR_TIES)


def test_a_random_output_is_checked_for_type_and_nans_only(tmp_path):
    graph = "(float[9] x) => (float[9] r, float[9] y) { r = RandomNormalLike(x) y = Neg(x) }"
    expectation = verdicts.expect(fetched(save(tmp_path / "model.onnx", graph)))

    def verdict(noise, sign=-1):
        outputs = [[noise, sign * case.feed["x"]] for case in expectation.cases]
        return verdicts.judge(expectation, outputs, "fp32")

    ones = np.ones(9, np.float32)
    assert (verdict(ones).status, verdict(ones).rule) == ("pass", Rule.RANDOM)
    assert verdict(ones, sign=1).status == verdict(ones.astype(int)).status == "inaccurate"
    assert verdict(ones * np.nan).category == "non_finite"


DETECTOR = """(float[1, 40, 4] b, float[1, 1, 40] s) => (float[?, 4] boxes, float[?] scores,
    int64[?] labels, float[?, 1, 4, 4] masks) {
    kept = NonMaxSuppression(b, s, most) at = Gather<axis = 1>(kept, two)
    boxes = Gather(all_boxes, at) scores = Gather(all_scores, at)
    labels = Gather(all_labels, at) masks = Gather(all_masks, at) }"""


@pytest.fixture
def detected(stored):
    rng = np.random.default_rng(0)
    left = np.arange(40, dtype=np.float32)[:, None] * 20.3
    outputs = {
        "boxes": left + np.float32([0, 0, 10, 10]),
        "scores": np.linspace(0.9, 0.1, 40, dtype=np.float32),
        "labels": rng.integers(5, size=40),
        "masks": rng.random((40, 1, 4, 4), np.float32),
    }
    tables = {f"all_{name}": table for name, table in outputs.items()}
    inputs = [outputs["boxes"][None], outputs["scores"][None, None]]
    expectation = stored(DETECTOR, inputs, outputs, most=np.array([99]), two=np.array(2), **tables)
    return expectation, outputs


def shuffled(outputs):
    order = np.random.default_rng(1).permutation(len(outputs["scores"]))
    return [rows[order] for rows in outputs.values()]


def test_detections_are_a_set(detected):
    expectation, outputs = detected
    assert outcome(expectation, list(outputs.values())) == ("pass", Rule.TOLERANCE)
    assert outcome(expectation, shuffled(outputs)) == ("pass", Rule.DETECTIONS)


@pytest.mark.parametrize(
    ("name", "change"), [("labels", 1), ("scores", 0.05), ("boxes", 30), ("masks", 0.5)]
)
def test_one_wrong_detection_fails(detected, name, change):
    expectation, outputs = detected
    outputs[name][7] += change
    assert outcome(expectation, shuffled(outputs))[0] == "inaccurate"


def test_rows_must_be_reordered_together(detected):
    expectation, outputs = detected
    outputs["scores"] = outputs["scores"][::-1]
    assert outcome(expectation, shuffled(outputs), "fp16")[0] == "inaccurate"


def test_a_detection_that_rounding_cannot_remove_may_not_be_lost(detected):
    expectation, outputs = detected
    verdict = verdicts.judge(expectation, [[rows[:-1] for rows in outputs.values()]], "fp32")
    assert "39 of its 39 match one of the reference's 40" in verdict.message
    assert "detection 39" in verdict.message


def test_scores_that_are_all_a_little_off_fail(detected):
    expectation, outputs = detected
    outputs["scores"] *= 0.997
    assert outcome(expectation, shuffled(outputs), "fp16")[0] == "inaccurate"


def test_a_detector_whose_scores_all_lie_at_the_cut_is_weak_but_may_invent_none(stored):
    graph = """(float[1, 1, 200] x) => (float[?, 4] boxes, float[?] scores) {
        s = Sigmoid(x) kept = NonMaxSuppression(all, s, most) at = Gather<axis = 1>(kept, two)
        table = Squeeze(all) flat = Squeeze(s)
        boxes = Gather(table, at) scores = Gather(flat, at) }"""
    table = np.arange(200, dtype=np.float32)[:, None] * 20.3 + np.float32([0, 0, 10, 10])
    x = 1 + np.random.default_rng(0).random((1, 1, 200), np.float32) / 500
    scores = 1 / (1 + np.exp(-x.ravel()))

    def best(scores):
        order = np.argsort(-scores.astype(np.float32), kind="stable")[:50]
        return [table[order], scores[order].astype(np.float32)]

    constants = {"all": table[None], "most": np.array([50]), "two": np.array(2)}
    expectation = stored(graph, [x], best(scores), **constants)
    half = verdicts.judge(expectation, [best(scores.astype(np.float16))], "fp16")
    assert (half.status, half.weak) == ("pass", True)
    assert outcome(expectation, best(scores.astype(np.float16)), "fp32")[0] == "inaccurate"

    # Any of the candidates may come, but none may be invented.
    for output, factor in [(0, 0), (0, 1.05), (1, 1.03)]:
        outputs = best(scores.astype(np.float16))
        outputs[output][20] *= factor
        message = verdicts.judge(expectation, [outputs], "fp16").message
        assert "detection 20" in message
        assert "none of the candidates" in message


def test_a_box_from_a_new_proposal_may_overlap_a_lost_one_but_not_take_its_score_elsewhere():
    corners = np.arange(60, dtype=np.float32)[:, None] * 20.3 + np.float32([0, 0, 10.1, 10.1])
    candidates = {"boxes": corners, "scores": np.linspace(0.9, 0.1, 60, dtype=np.float32)}

    def listed(moved=0, by=0.0):
        outputs = {name: rows[:40].copy() for name, rows in candidates.items()}
        outputs["boxes"][moved] += by
        return outputs

    samples = [listed(moved=30, by=60.2), *[listed()] * 15]
    noise = detections.measure(listed(), samples, 5e-4, candidates)

    def where(outputs):
        return detections.compare(outputs, listed(), noise, 0)["boxes"].where

    assert where(listed(moved=7, by=1.5)) is None
    assert "in another place" in where(listed(moved=7, by=8))


@pytest.mark.parametrize(("coarse", "allowed"), [(False, 1), (True, 0)])
def test_a_few_samples_may_miss_a_new_candidate_unless_they_are_coarse(coarse, allowed):
    candidates = {"boxes": np.arange(6, dtype=np.float32)[:, None] * np.float32([1.1, 2, 3, 4])}
    expected, sample = ({"boxes": candidates["boxes"][rows]} for rows in ([1, 2], [1, 3]))
    noise = detections.measure(expected, [sample] * 3, 2e-5, candidates, coarse=coarse)
    assert noise.most_unknown == allowed

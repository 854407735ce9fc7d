"""Detections are sets: rounding may reorder them and change a few, but may corrupt none."""

import numpy as np
import pytest

from farm import verdicts
from farm.verdicts import Rule, detections
from tests.verdicts.test_rules import outcome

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


@pytest.mark.parametrize(("coarse", "allowed"), [(False, 1), (True, 0)])
def test_a_few_samples_may_miss_a_new_candidate_unless_they_are_coarse(coarse, allowed):
    candidates = {"boxes": np.arange(6, dtype=np.float32)[:, None] * np.float32([1.1, 2, 3, 4])}
    expected, sample = ({"boxes": candidates["boxes"][rows]} for rows in ([1, 2], [1, 3]))
    noise = detections.measure(expected, [sample] * 3, 2e-5, candidates, coarse=coarse)
    assert noise.most_unknown == allowed


class TwoStages:
    """Sixty detections of 80 candidates. Runs round them, and some meet a new proposal."""

    def __init__(self, samples=16, padding=0):
        self.rng, self.padding = np.random.default_rng(0), padding
        corners = np.arange(80)[:, None] * 20.3 + [0, 0, 10.1, 10.1]
        self.candidates = {"boxes": corners, "scores": np.linspace(0.9, 0.1, 80)}
        self.expected = self.run(0)
        runs = [self.run(1) for _ in range(samples)]
        runs[0]["boxes"][30] += 8
        self.noise = detections.measure(self.expected, runs, 1e-6, self.candidates)

    def run(self, coarseness):
        def rounded(rows, error):
            moved = rows[:60] + coarseness * error * self.rng.standard_normal(rows[:60].shape)
            return np.concatenate([moved, np.zeros((self.padding, *rows.shape[1:]))])

        boxes, scores = self.candidates.values()
        return {"boxes": rounded(boxes, 0.1), "scores": rounded(scores, 1e-3)}

    def failure(self, outputs):
        return detections.compare(outputs, self.expected, self.noise, 0, adapt=True)["boxes"].where


@pytest.mark.parametrize(("samples", "padding"), [(3, 0), (16, 0), (3, 200)])
def test_an_engine_may_be_as_coarse_as_the_samples_or_any_finer(samples, padding):
    detector = TwoStages(samples, padding)
    for coarseness in np.linspace(0, 0.8, 5):
        assert detector.failure(detector.run(coarseness)) is None


@pytest.mark.parametrize("samples", [3, 16])
@pytest.mark.parametrize("rows", [np.s_[7], np.s_[40:50]])
def test_a_fine_engine_may_not_keep_a_box_and_change_its_score(samples, rows):
    detector = TwoStages(samples)
    fine, coarse = detector.run(0.1), detector.run(0.8)
    for outputs in (fine, coarse):
        outputs["scores"][rows] = detector.expected["scores"][rows] + 3.5e-3
    assert "too far from the reference's detection" in detector.failure(fine)
    assert detector.failure(coarse) is None


@pytest.mark.parametrize(
    ("samples", "row", "pixels", "passes"),
    [
        (16, 7, 0.4, False),
        (16, 7, 1.5, False),
        (16, 59, 8, False),
        (16, 30, 8, True),  # A sample had this box too.
        (3, 7, 0.4, True),
        (3, 7, 1.5, True),  # It overlaps the lost box, as a proposal that the samples missed would.
        (3, 7, 8, False),
    ],
)
def test_a_fine_engine_may_move_a_box_only_as_a_new_proposal_would(samples, row, pixels, passes):
    detector = TwoStages(samples)
    outputs = detector.run(0.1)
    outputs["boxes"][row] += pixels
    outputs["scores"][row] = detector.expected["scores"][row]
    assert (detector.failure(outputs) is None) == passes


def test_a_coarse_engine_may_have_a_new_proposal_with_a_lost_detections_score():
    detector = TwoStages()
    outputs = detector.run(1)
    outputs["boxes"][7] += 8
    assert detector.failure(outputs) is None


def test_stored_detections_in_another_order_do_not_get_each_others_noise():
    detector = TwoStages()
    detector.noise.values[:5] *= 5
    outputs = detector.run(0.1)
    outputs["scores"][:5] += 3.5e-3
    assert detector.failure(outputs) is None
    detector.expected = {name: rows[::-1] for name, rows in detector.expected.items()}
    assert detector.failure(outputs) is None


def test_no_engine_may_move_most_scores_further_than_any_sample_did():
    detector = TwoStages()
    detector.noise.columns[4] *= 3  # As when a few scores are far noisier than the rest.
    detector.noise.reach[4] *= 3
    outputs = detector.run(0.1)
    outputs["scores"] += 3e-3 * detector.rng.choice([-1, 1], 60)
    assert "too far from the reference's detection" in detector.failure(outputs)


class Masks:
    """One large mask and 29 of nine pixels. In each sample, one of masks 1 to 4 moves."""

    def __init__(self, samples):
        self.rng = np.random.default_rng(0)
        self.boxes = np.arange(30)[:, None] * 20.3 + [0, 0, 10.1, 10.1]
        self.masks = np.zeros((30, 1, 100, 100))
        self.masks[..., :3, :3] = self.rng.random((30, 1, 3, 3))
        self.masks[0, :, :50, :50] = 1
        self.expected = self.run(0, [])
        runs = [self.run(1, [1 + number % 4]) for number in range(samples)]
        self.noise = detections.measure(self.expected, runs, 2e-5)

    def run(self, coarseness, moved):
        masks = self.masks * (1 + coarseness * 1e-3 * self.rng.standard_normal((30, 1, 1, 1)))
        masks[moved] = np.roll(masks[moved], 1, axis=-1)
        boxes = self.boxes + coarseness * 0.1 * self.rng.standard_normal(self.boxes.shape)
        return {"boxes": boxes, "masks": masks}

    def passes(self, outputs):
        found = detections.compare(outputs, self.expected, self.noise, 0, adapt=True)
        return found["masks"].problem is None


def test_a_small_mask_in_a_large_image_may_move_by_a_pixel_but_not_vanish():
    detector = Masks(samples=4)
    outputs = detector.run(0.1, moved=[9, 10])
    assert detector.passes(outputs)
    assert not detector.passes(outputs | {"masks": outputs["masks"] * 0.9})
    outputs["masks"][20] = 0
    assert not detector.passes(outputs)


def test_a_fine_engine_may_move_only_the_masks_that_one_of_many_samples_moved():
    detector = Masks(samples=12)
    assert detector.passes(detector.run(0.1, moved=[2, 3]))
    assert detector.passes(detector.run(1, moved=[9]))
    assert not detector.passes(detector.run(0.1, moved=[9]))


def test_only_about_as_many_masks_may_jump_as_in_a_sample():
    detector = Masks(samples=4)
    assert detector.passes(detector.run(1, moved=[9, 10, 11]))
    assert not detector.passes(detector.run(1, moved=list(range(1, 30, 3))))


def test_an_empty_mask_may_differ_by_the_error_of_a_sigmoid():
    empty = {"boxes": Masks(samples=0).boxes, "masks": np.zeros((30, 1, 4, 4))}
    noise = detections.measure(empty, [empty] * 4, 2e-5)
    for value, passes in [(2e-9, True), (1e-4, False)]:
        found = detections.compare(empty | {"masks": empty["masks"] + value}, empty, noise, 0)
        assert (found["masks"].problem is None) == passes

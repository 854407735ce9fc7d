"""Rounding may remove a detection only in the ways that suppression has, and repeats none."""

import numpy as np
import pytest

from farm import verdicts
from farm.verdicts import detections

FORMS = {
    "boxes and scores": lambda t: {"boxes": t[:, :4], "scores": t[:, 4]},
    "scores first": lambda t: {"labels": t[:, 5].astype(int), "scores": t[:, 4], "boxes": t[:, :4]},
    "one tensor": lambda t: {"boxes": t},
    "a batch": lambda t: {"boxes": t[None]},
    "padded": lambda t: {"boxes": np.vstack([t, np.zeros((50 - len(t), 6))])[None]},
}


class Detector:
    """It keeps 30 of 40 candidates. In some samples, the last three fall under the threshold."""

    def __init__(self, form="boxes and scores", samples=16, lost_in_a_sample=None):
        self.form, self.rng = FORMS[form], np.random.default_rng(0)
        corners = np.arange(40)[:, None] * 20.3 + [0, 0, 10.1, 10.1]
        scores = np.concatenate([np.linspace(0.9, 0.4, 27), np.linspace(0.301, 0.299, 13)])
        self.table = np.column_stack([corners, scores, np.arange(40) % 3])
        self.table[6, :4] = self.table[2, :4] + 2  # It overlaps a better box.
        runs = [self.run(range(30 - number % 4), 1) for number in range(samples)]
        if lost_in_a_sample is not None:
            runs[0] = self.run(without(lost_in_a_sample), 1)
        self.expected = self.run(range(30), 0)
        self.noise = detections.measure(self.expected, runs, 1e-6)

    def run(self, rows, coarseness=0.2):
        error = np.array([0.1] * 4 + [1e-3, 0]) * self.rng.standard_normal(self.table.shape)
        return self.form((self.table + coarseness * error)[list(rows)])

    def failure(self, rows):
        found = detections.compare(self.run(rows), self.expected, self.noise, 0, adapt=True)
        return found["boxes"].where


def without(*rows):
    return [row for row in range(30) if row not in rows]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("row", [0, 2, 15])
def test_a_clear_detection_may_not_vanish(form, row):
    failure = Detector(form).failure(without(row))
    assert f"detection {row} " in failure
    assert "nothing suppresses or replaces" in failure


@pytest.mark.parametrize("form", FORMS)
def test_a_detection_may_not_be_listed_twice(form):
    assert "listed twice" in Detector(form).failure([*range(29), 4])


@pytest.mark.parametrize("form", FORMS)
def test_a_detection_may_fall_under_the_threshold_or_be_suppressed_by_a_better_one(form):
    detector = Detector(form)
    assert detector.failure(without(27, 28, 29)) is None
    assert detector.failure(without(6)) is None


def padded(table):
    return {"boxes": np.vstack([table, np.zeros((400 - len(table), 6))])[None]}


def test_padding_does_not_lower_the_noise(monkeypatch):
    monkeypatch.setitem(FORMS, "long", padded)
    plain, long = Detector("one tensor").noise, Detector("long").noise
    assert long.columns == pytest.approx(plain.columns)
    assert (long.most_changed, long.detections) == (plain.most_changed, 30)


def test_padding_does_not_hide_an_error_in_most_detections(monkeypatch):
    monkeypatch.setitem(FORMS, "long", padded)
    detector = Detector("long", samples=8)
    detector.table[:, 4] += 4e-3
    assert detector.failure(range(30)) == "column 4"


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_a_count_of_detections_must_agree_with_the_engines_own_rows(monkeypatch, dtype):
    monkeypatch.setitem(FORMS, "counted", lambda t: padded(t) | {"count": dtype([len(t)])})
    detector = Detector("counted")

    def problem(count):
        outputs = detector.run(range(28)) | {"count": dtype([count])}
        return detections.compare(outputs, detector.expected, detector.noise, 0)["count"].problem

    assert problem(28) is None
    assert "are listed" in problem(30)


@pytest.mark.parametrize("batch", [(), (1,)])
def test_a_row_may_hold_landmarks_too(monkeypatch, batch):
    def form(table):
        return {"boxes": np.hstack([table, *[table[:, :4] + 1] * 3]).reshape(*batch, -1, 18)}

    monkeypatch.setitem(FORMS, "landmarks", form)
    detector = Detector("landmarks")
    assert detector.failure([1, 0, *range(2, 28)]) is None
    assert "listed twice" in detector.failure([*range(29), 4])
    detector.table[:, 4] *= 0.97
    assert detector.failure(range(30))


def test_a_count_follows_a_list_without_padding_too(monkeypatch):
    monkeypatch.setitem(FORMS, "counted", lambda t: {"boxes": t, "count": np.array([len(t)])})
    detector = Detector("counted")
    outputs = detector.run(range(28)) | {"count": np.array([30])}
    found = detections.compare(outputs, detector.expected, detector.noise, 0)
    assert found["count"].problem == "counts [30] detections, but [28] are listed"


def test_the_scores_of_all_classes_make_no_detection_look_unstable():
    """Each class has one clear detection, whose score moves far more than the others do."""
    clear = np.where(np.eye(40, 20), 0.5, 1e-4)

    def run(rows, coarseness):
        table = np.hstack([detector.table[:, :5], clear])
        noise = coarseness * detector.rng.standard_normal(table.shape)
        return {"boxes": (table * (1 + noise))[list(rows)]}

    detector = Detector()
    samples = [run(range(30 - number % 4), 1e-3) for number in range(16)]
    noise = detections.measure(run(range(30), 0), samples, 1e-6, run(range(40), 0))
    assert (np.flatnonzero(noise.unstable).tolist(), noise.most_unknown) == ([27, 28, 29], 0)


def test_rows_that_a_top_k_selects_may_change_places(stored):
    graph = """(float[1, 200] x) => (float[1, 50, 2] points) {
        s = Sigmoid(x) best, at = TopK(s, k) points = Gather(table, at) }"""
    table = np.arange(400, dtype=np.float32).reshape(200, 2) + 0.5
    x = np.linspace(3, -3, 200, dtype=np.float32)[None]
    expectation = stored(graph, [x], [table[None, :50]], table=table, k=np.array([50]))

    def status(rows):
        return verdicts.judge(expectation, [[table[None, rows]]], "fp16").status

    assert status([1, 0, *range(2, 50)]) == "pass"
    assert status([199, *range(1, 50)]) == "inaccurate"


def test_a_worse_detection_does_not_take_the_place_of_a_better_one():
    assert "detection 0 " in Detector().failure([*without(0), 35])


def test_a_detection_may_give_way_to_one_of_nearly_its_score():
    detector = Detector()
    detector.table[35, 4] = detector.table[0, 4] - 1e-3
    assert detector.failure([35, *without(0)]) is None


def test_a_new_proposal_for_the_same_object_may_have_a_lower_score():
    detector = Detector()
    detector.table[35, :4] = detector.table[0, :4] + 2
    assert detector.failure([*without(0), 35]) is None


def test_a_detection_may_vanish_if_one_did_in_a_sample_or_the_samples_are_few():
    assert Detector(lost_in_a_sample=10).failure(without(0)) is None
    assert Detector(samples=4).failure(without(0)) is None


def test_a_twin_among_the_candidates_may_round_to_the_same_values():
    detector = Detector()
    detector.table[35] = detector.table[4]
    runs = [detector.run(range(30 - number % 4), 1) for number in range(16)]
    detector.noise = detections.measure(detector.expected, runs, 1e-6, detector.run(range(40), 0))
    assert detector.failure([*range(29), 4]) is None
    assert "listed twice" in detector.failure([*range(29), 5])


def test_the_verdict_at_fp16_names_a_lost_best_detection(stored):
    graph = """(float[1, 1, 200] x) => (float[?, 4] boxes, float[?] scores) {
        s = Sigmoid(x) kept = NonMaxSuppression(all, s, most, half, half)
        at = Gather<axis = 1>(kept, two) table = Squeeze(all) flat = Squeeze(s)
        boxes = Gather(table, at) scores = Gather(flat, at) }"""
    table = np.arange(200, dtype=np.float32)[:, None] * 20.3 + np.float32([0, 0, 10, 10])
    x = np.concatenate([np.linspace(3, 1, 50), np.linspace(5e-4, 1e-4, 4), np.full(146, -3)])
    x = x.astype(np.float32)
    outputs = [table[:54], 1 / (1 + np.exp(-x[:54]))]
    constants = {"most": np.array([99]), "two": np.array(2), "half": np.float32([0.5])}
    expectation = stored(graph, [x[None, None]], outputs, all=table[None], **constants)

    def verdict(rows):
        return verdicts.judge(expectation, [[each[rows] for each in outputs]], "fp16")

    assert verdict(np.s_[:52]).status == "pass"
    assert "detection 0 (0, 0, 10, 10, 0.95257), which nothing" in verdict(np.s_[1:]).message
    assert "listed twice" in verdict([0, *range(53)]).message

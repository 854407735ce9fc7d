"""What a report says that it could not check."""

import pytest

from tests.reports.simulation import failure, report_on, row


def remarks(rows, words, since="n0"):
    return [remark for remark in report_on(rows, since).remarks if words in remark]


@pytest.mark.parametrize(
    ("nights", "stopped"),
    [(range(36), True), (range(39), False), (range(0, 40, 7), False), ([3, 4], False)],
    ids=["stopped", "a night late", "weekly", "a trial"],
)
def test_a_target_is_named_once_its_sweeps_are_overdue(nights, stopped):
    rows = [row(n, engine="compiler") for n in range(40)]
    rows += [row(n, engine="compiler", target="hip") for n in nights]
    said = "compiler on hip was swept regularly, but not since the run n35 of 2026-02-05."
    assert remarks(rows, "swept regularly") == [said] * stopped


@pytest.mark.parametrize(
    ("old", "new", "said"), [({}, failure(), 1), ({}, {}, 0), (failure(), failure(), 0)]
)
def test_a_job_that_stopped_working_with_a_new_model_file_is_pointed_out(old, new, said):
    rows = [row(0, model_sha256="a", **old), row(1, model_sha256="b", **new)]
    assert len(remarks(rows, "1 job worked before a change of model file")) == said


@pytest.mark.parametrize(
    ("latencies", "said"), [([10, 10, None], 1), ([10, None, 10], 0), ([None] * 3, 0)]
)
def test_a_time_that_is_no_longer_measured_is_pointed_out(latencies, said):
    rows = [row(n, latency_ms=latency) for n, latency in enumerate(latencies)]
    assert len(remarks(rows, "without the latency measurement")) == said

from datetime import timedelta

import pytest

from reports.known import Known
from tests.reports.simulation import WRONG, failure, night, report_on, row, verdicts


def told(changes):
    return [(c.kind, c.first_changed.name) for c in changes]


@pytest.mark.parametrize(
    ("letters", "worse", "better"),
    [
        ("PPPP", [], []),
        ("PPPF", [("status", "n3")], []),
        ("PPFFFFFF", [("status", "n2")], []),
        ("PFFF", [], []),
        ("PPFP", [], []),
        ("FFFP", [], [("status", "n3")]),
        ("FFPF", [("status", "n3")], []),
        ("PPFG", [("status", "n2")], []),
        ("FFFG", [("cause", "n3")], []),
        ("FFGF", [], []),
        ("GFGFG", [], []),
        ("PPPI", [], []),
        ("PPIF", [("status", "n3")], []),
        ("PPFI", [("status", "n2")], []),
        ("FIIF", [], []),
        ("P--F", [("status", "n3")], []),
        ("PPF-", [("status", "n2")], []),
        ("---F", [], []),
        ("PPGC", [("status", "n2")], []),
        ("GGCG", [], []),
        ("GGCC", [], []),
        ("FFCC", [], [("status", "n2")]),
        ("CCCF", [("status", "n3")], []),
    ],
)
def test_what_changed_after_the_second_night_and_still_has(letters, worse, better):
    report = report_on(verdicts(letters) + verdicts("P" * len(letters), "calm"), since="n1")
    assert (told(report.regressions), told(report.improvements)) == (worse, better)


def test_a_regression_names_the_commits_that_bracket_it():
    (change,) = report_on(verdicts("PPIFF")).regressions
    assert (change.last_unchanged.commit, change.first_changed.commit) == ("c0ffee1", "c0ffee3")
    assert (change.before, change.after) == ("pass", "error")


def test_two_runs_inside_the_window_are_compared():
    assert told(report_on(verdicts("PF"), since="30d").regressions) == [("status", "n1")]


@pytest.mark.parametrize(
    ("letters", "flaky"),
    [("PFPFPF", True), ("PFPFP", True), ("PFPF", False), ("PFPFPFFF", False), ("PFPFPG", False)],
)
def test_a_job_is_flaky_until_it_fails_longer_or_otherwise_than_before(letters, flaky):
    report = report_on(verdicts(letters))
    assert (len(report.flaky), len(report.regressions)) == (flaky, not flaky)


def test_other_numbers_and_names_are_not_another_cause():
    rows = [row(n, **failure(f"Conv node 'c{n}': {n} groups")) for n in range(3)]
    assert not report_on(rows).regressions


def test_losing_a_blocker_is_no_regression_but_gaining_one_is():
    def nights(*lists):
        texts = [f"unsupported operators: {names}" for names in lists]
        return [row(n, **failure(t, "unsupported_operator")) for n, t in enumerate(texts)]

    assert not report_on(nights("Foo, Bar, Baz", "Foo, Bar")).regressions
    assert told(report_on(nights("Foo, Bar", "Foo, Bar, Baz")).regressions) == [("cause", "n1")]


@pytest.mark.parametrize(
    "now",
    [
        failure("no answer", "download", stage="fetch"),
        failure("stale data", "mismatch", status="bad_reference"),
        {"status": "compiled"},
    ],
)
def test_what_is_not_the_compilers_fault_is_no_regression(now):
    assert not report_on([row(0), row(1, **now)]).regressions


@pytest.mark.parametrize(
    ("field", "old", "new"),
    [
        ("hardware", "H100", "H200"),
        ("engine", "compiler", "onnxruntime"),
        ("model_sha256", "aa", "bb"),
        ("shapes", {"x": [1, 3]}, {"x": [8, 3]}),
    ],
)
def test_unlike_results_are_not_compared(field, old, new):
    report = report_on([row(0, **{field: old}), row(1, **failure(**{field: new}))])
    assert not report.regressions
    assert len(report.new) == 1


def test_a_failure_too_early_to_know_its_device_and_shapes_stays_in_its_series():
    rows = [row(0, shapes={"x": [1]}, model_sha256="aa"), row(1, **failure(hardware="unknown"))]
    assert told(report_on(rows).regressions) == [("status", "n1")]


@pytest.mark.parametrize("variants", [["304"], ["304", "38"]])
def test_a_card_keeps_its_history_when_its_name_gains_the_architecture(variants):
    later = [row(1, **failure(hardware=f"MI300X (gfx942, {units} CUs)")) for units in variants]
    report = report_on([row(0, hardware="MI300X"), *later])
    assert len(report.regressions) == (len(variants) == 1)


def test_new_and_missing_jobs():
    histories = {"calm": "PPPP", "new": "---P", "gone": "PPP-", "lost": "PPPI", "long-gone": "P---"}
    rows = [each for model, letters in histories.items() for each in verdicts(letters, model)]
    report = report_on([*rows, row(2, "elsewhere", hardware="gpu")], since="n2")
    assert [notice.series.model for notice in report.new] == ["new"]
    assert [notice.series.model for notice in report.missing] == ["gone", "lost"]


def test_a_rerun_of_a_few_jobs_leaves_none_missing():
    rows = verdicts("PF") + verdicts("PP", "calm") + [row(2, **failure(rerun_of="n1"))]
    assert not report_on(rows).missing


@pytest.mark.parametrize(
    ("letters", "days", "quiet"),
    [("PFF", 9, True), ("PFFF", 1, False), ("PFG", 9, False), ("PFPF", 9, False)],
)
def test_a_known_failure_is_quiet_until_it_expires_changes_or_returns(letters, days, quiet):
    (signature,) = report_on(verdicts("PF")).regressions[0].signatures
    entry = Known(signature=signature, since=night(1), expires=night(1) + timedelta(days))
    report = report_on(verdicts(letters), known=[entry])
    assert (len(report.known), len(report.regressions)) == (quiet, not quiet)
    assert [group.quiet for group in report.failures] == [quiet]


@pytest.mark.parametrize(
    ("hashes", "flaky"),
    [("aabccdeeeeeeef", False), ("aaaaaaaaaaaaaa", True), ("abcdefghijklmn", True)],
)
def test_failures_that_come_and_go_with_rare_new_code_are_not_flaky(hashes, flaky):
    rows = [
        row(n, code_hash=code, **WRONG if n in (2, 5, 13) else {}) for n, code in enumerate(hashes)
    ]
    report = report_on(rows, "n12")
    assert (len(report.flaky), len(report.regressions)) == (flaky, not flaky)


@pytest.mark.parametrize(("before", "worse"), [(WRONG, 1), ({}, 0)])
def test_a_pass_that_has_lost_its_outside_reference_is_missing_and_mends_nothing(before, worse):
    rows = [row(0, reference="onnxruntime"), row(1, reference="onnxruntime", **before)]
    report = report_on([*rows, row(2, reference="self")])
    assert (len(report.regressions), len(report.without_verdict)) == (worse, 1)


def test_a_job_that_only_ever_checked_itself_can_be_mended():
    report = report_on([row(0, reference="self", **WRONG), row(1, reference="self")])
    assert (len(report.improvements), len(report.missing)) == (1, 0)

"""Which level a time is measured from, after gains, drifts and changes that most jobs share."""

import pytest

from tests.reports.simulation import fleet, report_on


def test_models_that_stood_still_while_most_got_faster_have_not_regressed():
    found = report_on(fleet(300, 8, lambda n, m: 0.5 if n == 7 and m < 180 else 1), "n6")
    assert (len(found.regressions), len(found.improvements)) == (0, 180)


@pytest.mark.parametrize(
    ("everyone", "then", "worse"),
    [(0.5, [2], 1), (0.5, [1.2], 1), (2, [0.8], 0), (0.5, [2] * 10, 10)],
)
def test_a_change_is_measured_from_the_level_after_the_last_broad_one(everyone, then, worse):
    def slowdown(n, m):
        return everyone ** (n >= 15) * (then[m] if n >= 21 and m < len(then) else 1)

    found = report_on(fleet(10, 24, slowdown), "n19")
    assert [each.ratio for each in found.regressions] == pytest.approx(then[:worse], rel=0.05)


@pytest.mark.parametrize(("since", "worse"), [("n10", 1), ("n5", 0)])
def test_a_gain_that_lasted_one_run_can_be_lost(since, worse):
    rows = fleet(1, 12, lambda n, _: 0.4 if n == 10 else 1, code_hash=lambda n: str(max(n, 9)))
    assert len(report_on(rows, since).regressions) == worse


@pytest.mark.parametrize(("new_code", "worse"), [(True, 1), (False, 0)])
@pytest.mark.parametrize("fast_nights", [3, 4])
def test_a_large_gain_from_new_code_is_established_in_three_runs(fast_nights, new_code, worse):
    fast = range(19 - fast_nights, 19)
    rows = fleet(12, 20, lambda n, m: 0.2 if m == 0 and n in fast else 1, code_hash="a")
    for each in rows[::12][fast.start :] * new_code:
        each["code_hash"] = "c" if each["run"] == "n19" else "b"
    assert [c.first_changed.name for c in report_on(rows, "n12").regressions] == ["n19"] * worse


@pytest.mark.parametrize(("new_commit", "worse"), [(True, 12), (False, 0)])
def test_a_slower_compiler_is_not_cleared_by_generating_the_same_code(new_commit, worse):
    commits = {} if new_commit else {"commit": "c0ffee0"}
    rows = fleet(12, 20, compile_s=lambda n: 6 if n == 19 else 3, code_hash="same", **commits)
    assert [c.kind for c in report_on(rows, "n12").regressions] == ["compile_time"] * worse


def test_one_compile_that_doubles_with_the_same_code_may_be_a_spike():
    rows = fleet(12, 20, compile_s=3, code_hash="same")
    rows[-1]["compile_s"] = 6
    report = report_on(rows, "n12")
    assert (len(report.regressions), len(report.suspects)) == (0, 1)


@pytest.mark.parametrize("nights", [13, 14, 16])
def test_a_broad_regression_stays_in_the_models_that_its_fix_missed(nights):
    found = report_on(fleet(10, nights, lambda n, m: 2 if n >= 9 and (n < 12 or m < 3) else 1))
    assert sorted((c.series.model, c.first_changed.name) for c in found.regressions) == [
        (f"m{m}", "n9") for m in range(3)
    ]


def test_a_step_after_a_drift_is_measured_from_the_drifts_end():
    rows = fleet(1, 30, lambda n, _: 0.98 ** min(n, 22) * 1.25 ** (n >= 27))
    assert [c.first_changed.name for c in report_on(rows, "n25").regressions] == ["n27"]

import pandas as pd

from reports.rows import prepare
from reports.trends import trend_of
from tests.reports.simulation import failure, row, verdicts


def rates(rows):
    trend = trend_of(prepare(pd.DataFrame(rows)))
    return list(zip(trend.passing, trend.jobs, strict=True))


def sweep(night, count=20):
    return [row(night, f"m{n}", **(failure() if n < 2 else {})) for n in range(count)]


def test_a_rerun_or_a_sweep_of_the_failures_makes_no_fall():
    rerun = [each | {"rerun_of": "n0"} for each in sweep(1, 2)]
    assert rates([*sweep(0), *rerun, *sweep(2, 3)]) == [(18, 20)] * 3


def test_a_lost_job_keeps_its_verdict_and_a_real_fall_shows():
    rows = [*verdicts("PIPF", "a"), *verdicts("PPPP", "b")]
    assert rates(rows) == [(2, 2), (2, 2), (2, 2), (1, 2)]


def test_a_job_that_is_no_longer_swept_stops_counting():
    assert rates([*sweep(0), *sweep(1, 19)]) == [(18, 20), (17, 19)]
    assert rates([*sweep(0), *sweep(20, 5), *sweep(40, 5)]) == [(18, 20), (18, 20), (3, 5)]


def test_a_job_that_misses_a_night_still_counts():
    assert rates([*sweep(0), *sweep(1, 19), *sweep(2)]) == [(18, 20)] * 3


def test_a_cause_counts_the_jobs_that_still_have_it():
    rows = [*verdicts("FF-P", "a"), *verdicts("PFFF", "b")]
    [counts] = trend_of(prepare(pd.DataFrame(rows))).causes.values()
    assert counts == {0: 1, 1: 2, 2: 2, 3: 1}

import numpy as np
import pytest

from tests.reports.simulation import failure, noisy_nights, report_on, row, series


def told(changes):
    return [(c.kind, c.first_changed.name) for c in changes]


def noisy(levels, noise=0.02, seed=0):
    return np.asarray(levels) * np.random.default_rng(seed).normal(1, noise, len(levels))


@pytest.mark.parametrize(
    ("seed", "earliest", "spikes"),
    [(1, 5, (0.02, 1.2, 2.0)), (2, 53, (0.01, 1.1, 3.0)), (3, 30, (0.05, 1.3, 1.3))],
)
def test_steps_and_drift_are_found_among_600_noisy_series(seed, earliest, spikes):
    steps = dict(enumerate(np.random.default_rng(seed).integers(earliest, 58, 100).tolist()))
    drifts = {100: 0, 101: 20, 102: 30, 103: 40}
    rows = noisy_nights(seed, steps, drifts, spikes=spikes)
    report = report_on(rows, since=f"{60 - earliest}d")

    found = {int(c.series.model[1:]): c for c in report.regressions if c.kind == "latency"}
    nights = {f"m{model}": [] for model in range(600)}
    for each in rows:
        nights[each["model"]].append(int(each["run"][1:]))

    def runs_off(model):
        dated = int(found[model].first_changed.name[1:])
        planted, told = np.searchsorted(nights[f"m{model}"], [steps[model], dated])
        return abs(planted - told)

    assert sum(model in found and runs_off(model) <= 1 for model in steps) >= 95
    assert drifts.keys() <= found.keys()
    assert len(report.regressions) - len(found.keys() & {*steps, *drifts}) <= 1


def test_a_farm_where_nothing_changes_raises_no_alarm():
    report = report_on(noisy_nights(4, {}, {}), since="7d")
    assert not report.regressions
    assert not report.improvements
    assert report.suspects  # Last night's spikes.


@pytest.mark.parametrize(
    ("column", "before", "after", "kind"),
    [
        ("latency_ms", 10, 15, "latency"),
        ("latency_ms", 10, 11, None),
        ("latency_ms", 0.01, 0.02, None),
        ("compile_s", 2, 4, "compile_time"),
        ("compile_s", 0.05, 0.15, None),
        ("rel_error", 1e-6, 1e-4, "accuracy"),
        ("rel_error", 0, 5e-4, "accuracy"),
        ("rel_error", 1e-8, 2e-7, None),
        ("program_size", 1000, 1200, "program_size"),
        ("program_size", 1000, 1010, None),
        ("recompiles", 0, 1, "recompiles"),
        ("spills", 0, 4, "spills"),
        ("spills", 4, 5, "spills"),
    ],
)
def test_two_runs_are_enough_for_a_large_change(column, before, after, kind):
    expected = [(kind, pytest.approx(before), pytest.approx(after))] if kind else []
    worse = report_on(series(column, [before, after]))
    assert [(c.kind, c.before, c.after) for c in worse.regressions] == expected
    better = report_on(series(column, [after, before]))
    assert [(c.kind, c.after, c.before) for c in better.improvements] == expected
    assert not worse.improvements
    assert not better.regressions


def test_confidence_grows_with_the_size_and_the_number_of_runs():
    histories = [[10, 13], [10] * 9 + [10.8] * 3, [10, 110]]
    found = [report_on(series("latency_ms", each)).regressions for each in histories]
    assert [change.confidence for (change,) in found] == ["medium", "high", "high"]


@pytest.mark.parametrize(("spread", "found"), [(0.01, 1), (0.3, 0)])
def test_with_two_runs_the_samples_tell_the_noise(spread, found):
    rows = series("latency_ms", [10, 12], code_hash="old")
    rows[-1]["code_hash"] = "new"
    for each in rows:
        each["latency_min_ms"] = each["latency_ms"] * (1 - 2 * spread)
    assert len(report_on(rows).regressions) == found


def test_each_series_is_held_to_its_own_noise():
    levels = [10] * 30 + [11] * 4
    rows = series("latency_ms", noisy(levels, 0.005), "calm")
    rows += series("latency_ms", noisy(levels, 0.15), "wild")
    assert [change.series.model for change in report_on(rows).regressions] == ["calm"]


@pytest.mark.parametrize(
    ("levels", "worse", "better"),
    [
        ([10] * 5 + [13] * 25, [], []),
        ([10] * 20 + [13] * 10, ["n20"], []),
        ([10] * 20 + [13] * 5 + [10] * 5, [], []),
        ([10] * 20 + [13] * 5 + [17] * 5, ["n20"], []),
        ([10] * 20 + [30] + [10] * 9, [], []),
        ([10] * 20 + [7] * 10, [], ["n20"]),
        ([10] * 16 + [7] * 9 + [10] * 5, ["n25"], []),
        ([10] * 22 + [7] * 3 + [10] * 5, [], []),
    ],
)
def test_only_what_changed_in_the_window_and_still_has_is_told(levels, worse, better):
    report = report_on(series("latency_ms", noisy(levels)), since="n14")
    assert [change.first_changed.name for change in report.regressions] == worse
    assert [change.first_changed.name for change in report.improvements] == better


@pytest.mark.parametrize(("nights", "worse"), [(10, []), (11, []), (12, ["n9"]), (13, [])])
def test_a_report_on_one_night_tells_a_step_on_the_night_that_makes_it_sure(nights, worse):
    rows = series("latency_ms", [10] * 9 + [15] * (nights - 9), code_hash="same")
    report = report_on(rows, since=None)
    assert [change.first_changed.name for change in report.regressions] == worse
    assert len(report.suspects) == (nights < 12)


def test_noise_that_lasts_from_night_to_night_raises_no_alarm():
    logs = np.random.default_rng(0).normal(0, 0.026, (200, 40))
    for night in range(1, 40):
        logs[:, night] += 0.5 * logs[:, night - 1]
    logs[0, 33:] += 0.25
    rows = [r for m, each in enumerate(np.exp(logs)) for r in series("latency_ms", each, f"m{m}")]
    report = report_on(rows, since="n10")
    assert [change.series.model for change in (*report.regressions, *report.improvements)] == ["m0"]


def test_four_nights_are_enough_to_learn_of_spikes():
    values = np.random.default_rng(0).normal(10, 0.2, (40, 4))
    values[[0, 1, 2, 3], [1, 2, 1, 3]] *= 1.5
    report = report_on([r for m, v in enumerate(values) for r in series("latency_ms", v, f"m{m}")])
    assert (report.regressions, [c.series.model for c in report.suspects]) == ([], ["m3"])


def test_drift_is_told_though_no_night_shows_it():
    levels = 10 * 1.01 ** np.maximum(np.arange(50) - 25, 0)
    (change,) = report_on(series("latency_ms", noisy(levels, 0.03)), since="n48").regressions
    assert change.drift
    assert change.ratio == pytest.approx(1.01**24, rel=0.05)


@pytest.mark.parametrize(("since", "told"), [("n52", False), ("n10", True)])
def test_a_drift_that_has_stopped_is_told_only_in_a_window_that_holds_it(since, told):
    levels = 10 * 1.01 ** np.clip(np.arange(60) - 20, 0, 25)
    report = report_on(series("latency_ms", noisy(levels)), since=since)
    assert [change.drift for change in report.regressions] == [True] * told


@pytest.mark.parametrize(("back", "rerun", "suspects"), [(1, None, 1), (2, None, 0), (1, "n24", 0)])
def test_a_step_that_has_just_been_mended_is_no_regression(back, rerun, suspects):
    rows = series("latency_ms", noisy([10] * 10 + [7] + [10] * 9 + [14] * 5 + [10] * back))
    rows[-1]["rerun_of"] = rerun
    report = report_on(rows, since="n15")
    assert (report.regressions, len(report.suspects)) == ([], suspects)


def test_with_two_runs_a_fifth_more_is_a_suspect():
    assert told(report_on(series("latency_ms", [10, 12])).suspects) == [("latency", "n1")]


def test_the_error_of_garbage_is_a_regression_like_any_other():
    rows = series("rel_error", [0.01, 1.7e308], status="inaccurate")
    (change,) = report_on(rows).regressions
    assert np.isfinite(change.ratio)


def test_a_series_with_two_modes_has_not_regressed_when_it_is_in_the_slow_one():
    levels = ([10] * 6 + [14] * 3) * 4
    assert not report_on(series("latency_ms", noisy(levels, 0.01)), since="n31").regressions


def test_unchanged_code_makes_a_slow_night_a_suspect_until_it_lasts():
    once = report_on(series("latency_ms", [10] * 9 + [15], code_hash="same"))
    assert (told(once.regressions), told(once.suspects)) == ([], [("latency", "n9")])
    lasting = report_on(series("latency_ms", [10] * 9 + [15] * 3, code_hash="same"))
    assert told(lasting.regressions) == [("latency", "n9")]


@pytest.mark.parametrize(("again", "worse"), [(15, [("latency", "n9")]), (10, [])])
def test_a_rerun_settles_a_suspect(again, worse):
    rows = series("latency_ms", [10] * 9 + [15, again], code_hash="same")
    rows[-1]["rerun_of"] = "n9"
    report = report_on(rows)
    assert (told(report.regressions), report.suspects) == (worse, [])


@pytest.mark.parametrize(("after", "sure"), [(14, False), (20, True)])
def test_without_a_code_hash_one_commit_makes_a_modest_change_a_suspect(after, sure):
    report = report_on(series("latency_ms", [10, after], commit="abc1234"))
    assert (len(report.regressions), len(report.suspects)) == (sure, not sure)


def test_times_on_other_core_counts_are_not_compared():
    rows = [row(0, cores=16), row(1, cores=2, latency_ms=80, compile_s=9)]
    assert not report_on(rows).regressions


def test_a_tuned_result_is_compared_only_with_tuned_ones():
    rows = [row(0), row(1, tuned=True, compile_s=90), row(2, tuned=False)]
    report = report_on(rows)
    assert (report.regressions, report.improvements, report.suspects) == ([], [], [])
    assert report_on([*rows, row(3, tuned=True, compile_s=900)]).regressions


def test_a_wrong_answer_is_one_regression_whatever_else_moved():
    wrong = failure(status="inaccurate", rel_error=0.5, latency_ms=50, compile_s=20)
    assert told(report_on([row(0), row(1, **wrong), row(2, **wrong)]).regressions) == [
        ("status", "n1")
    ]


def test_a_model_that_is_back_from_failing_is_held_to_its_old_speed():
    rows = [row(0), row(1, **failure()), row(2, latency_ms=20)]
    assert told(report_on(rows).regressions) == [("latency", "n2")]


def test_a_spill_is_dated_and_forgotten_when_it_goes():
    def nights(values):
        return report_on(series("spills", values, status="compiled"), since="n1").regressions

    assert told(nights([0, 0, 0, 8, 8])) == [("spills", "n3")]
    assert told(nights([0, 0, 4, 8, 8])) == [("spills", "n2")]
    assert not nights([0, 0, 8, 8, 0])
    assert not nights([0, 8, 8, 8, 8])


@pytest.mark.parametrize("hashes", [True, False])
@pytest.mark.parametrize("fixed_for", [1, 2, 4])
@pytest.mark.parametrize("models", [1, 10])
def test_a_slowdown_from_before_the_window_that_was_fixed_and_came_back_is_told(
    models, fixed_for, hashes
):
    slow = np.repeat([False, True, False, True], [8, 9 - fixed_for, fixed_for, 3])
    rows = [
        row(n, f"m{m}", latency_ms=value, code_hash=str(slow[n]) if hashes else None)
        for m in range(models)
        for n, value in enumerate(noisy(10 + 4 * slow, 0.01, seed=m))
    ]
    assert told(report_on(rows, since="7d").regressions) == [("latency", "n17")] * models


def test_a_gain_does_not_hide_the_suspect_that_undoes_it():
    rows = series("latency_ms", [14] * 8 + [10] * 4 + [15], code_hash="same")
    report = report_on(rows, since="n5")
    assert (told(report.suspects), report.improvements) == ([("latency", "n12")], [])


@pytest.mark.parametrize("ratio", [1, 2])
def test_a_host_that_was_slow_until_its_repair_neither_hides_nor_makes_a_regression(ratio):
    levels = [10, 20] * 7 + [10] * 7 + [10 * ratio]
    rows = [
        row(n, f"m{m}", latency_ms=value, host="ab"[n % 2], code_hash=str(n == 21))
        for m in range(10)
        for n, value in enumerate(noisy(levels, seed=m))
    ]
    assert told(report_on(rows, since=None).regressions) == [("latency", "n21")] * 10 * (ratio > 1)


@pytest.mark.parametrize(("slow_runs", "worse"), [(1, []), (3, [("compile_time", "n12")])])
def test_a_compile_that_a_cache_serves_after_each_first_run_is_no_regression(slow_runs, worse):
    rows = series("compile_s", noisy([20, 2, 2, 2] * 3 + [20] * slow_runs))
    rows = [each | {"code_hash": f"h{n // 4}"} for n, each in enumerate(rows)]
    assert told(report_on(rows, since="7d").regressions) == worse


@pytest.mark.parametrize(("median", "worse"), [(10.3, 1), (13, 0)])
def test_a_light_load_excuses_a_slower_compile(median, worse):
    rows = [row(n, latency_ms=10.3, latency_min_ms=10) for n in range(6)]
    rows += [row(n, latency_ms=median, latency_min_ms=10, compile_s=3) for n in range(6, 9)]
    assert told(report_on(rows).regressions).count(("compile_time", "n6")) == worse


def test_a_few_milliseconds_of_compile_time_are_no_finding():
    report = report_on(series("compile_s", [0.04] * 9 + [0.09] * 3))
    assert (report.regressions, report.suspects) == ([], [])


def test_an_equal_spike_in_the_run_before_does_not_hide_a_doubling_with_new_code():
    rows = series("latency_ms", noisy([10] * 9 + [20] * 2), code_hash="old")
    rows[-1]["code_hash"] = "new"
    assert told(report_on(rows, since=None).regressions) == [("latency", "n10")]

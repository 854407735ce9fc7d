"""The statistics, on series with known answers and on a slice of the simulated histories."""

import math
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.history import NOISES, History, Scenario, as_panel, evaluate, simulate
from reports.detection import noise
from reports.detection.common import majority_value, split_common
from reports.detection.confirmation import Doubt
from reports.detection.panel import Context
from reports.detection.segmentation import find_spikes, segment
from reports.detection.shifts import Detector, shares_change
from reports.panels import disturbance
from tests.reports.simulation import report_on, row

ABOUT_3_PERCENT = ["independent", "wandering", "two_speed", "spiky", "shared", "mixed"]


def panel_of(logs, new_code=None):
    return as_panel(History(np.exp(logs), new_code, set()))


def regressed(logs, new_code=None, window=7):
    opens = np.full(len(logs), max(logs.shape[1] - window, 1))
    shifts = Detector(panel_of(logs, new_code)).shifts(opens)
    return {row for row, shift in shifts.items() if shift.size > 0 and not shift.doubt}


def test_without_wander_a_step_is_the_difference_of_two_means():
    values = np.array([[np.nan, 1.0, 1.2, np.nan, 1.1, 2.0, 2.2]])
    independent = noise.Prior(np.array([0.1 * math.sqrt(2)]), 1e9, (1, *[1e-300] * 4))
    scan = noise.scan(values, np.zeros(values.shape, bool), independent)
    error = 0.1 * math.sqrt(1 / 3 + 1 / 2)
    assert (scan.size[0, 5], scan.error[0, 5]) == pytest.approx((1, error), rel=1e-4)
    density = math.exp(-((1 / error) ** 2) / 2) / (error * math.sqrt(2 * math.pi))
    assert scan.evidence[0, 5] == pytest.approx(-math.log(density), rel=1e-4)
    assert np.isnan(scan.evidence[0, [0, 1, 3]]).all()


def test_the_evidence_for_a_step_is_the_same_whether_or_not_it_is_fitted():
    values = np.random.default_rng(0).normal(0, 0.03, (3, 12)) + 0.1 * (np.arange(12) >= 8)
    steps, prior = np.zeros(values.shape, bool), noise.Prior(np.full(3, 0.04))
    without = noise.scan(values, steps, prior).evidence[:, 8]
    steps[:, 8] = True
    assert noise.scan(values, steps, prior).evidence[:, 8] == pytest.approx(without, abs=0.1)


@pytest.mark.parametrize("walks", [False, True])
def test_the_prior_learns_the_scale_and_whether_noise_wanders(walks):
    values = np.random.default_rng(0).normal(0, 0.02, (200, 30))
    values = values.cumsum(axis=1) if walks else values
    fit = noise.residuals(values, np.zeros(values.shape, bool))
    prior = noise.Prior(np.full(200, 0.04))
    for _ in range(3):
        prior = noise.fit_prior(fit, prior, np.zeros(200))
    assert prior.scale[0] == pytest.approx(0.02 if walks else 0.02 * math.sqrt(2), rel=0.06)
    assert prior.weights[-1 if walks else 0] > 0.8


@pytest.mark.parametrize(
    ("values", "spikes"),
    [
        ([0, 0, 0, 9, 0, 0], [3]),
        ([0, 0, 0, 9, 9, 0, 0, 0], [3, 4]),
        ([0, 0, 0, 9, 9, 9, 0, 0, 0], []),
        ([9, 0, 0, 0, 0, 9], []),
        ([0, 0, 0, 6, 2, 5], []),
        ([0, 0, 0, -4, 9, 9, 9], []),
        ([0, 0, 0, 13, 9, 9, 9], []),
        ([0, 0, 0, 20, 5, 5, 5], [3]),
    ],
)
def test_a_spike_is_one_or_two_values_between_lower_ones(values, spikes):
    assert np.flatnonzero(find_spikes(np.array([values], float), np.ones(1))).tolist() == spikes


def test_segmentation_places_each_step():
    logs = np.random.default_rng(0).normal(0, 0.02, (1, 60)) + np.repeat([0, 0.7, 0, 0.15], 15)
    assert np.flatnonzero(segment(panel_of(logs)).steps).tolist() == [15, 30, 45]


def test_a_large_minority_does_not_move_the_majority_value():
    values = np.random.default_rng(0).normal(0, 0.03, 500) + 0.2 * (np.arange(500) < 200)
    assert abs(majority_value(values)) < 0.01 < np.median(values)


def test_the_common_level_follows_the_machine_and_not_the_spikes():
    random = np.random.default_rng(0)
    machine = random.normal(0, 0.05, 200)
    logs = machine + random.normal(0, 0.02, (40, 200)) + 0.5 * (random.random((40, 200)) < 0.05)
    _, common = split_common(panel_of(logs))
    assert np.std(common.values[0] - machine) < 0.01


def test_unchanged_models_tell_a_commit_from_a_slow_machine():
    random = np.random.default_rng(0)
    logs = random.normal(0, 0.01, (40, 20)) + random.normal(0, 0.15, 20)
    new_code = np.zeros(logs.shape, bool)
    new_code[:30, -1] = True
    logs[:, -1] += 0.2 + 0.15 * new_code[:, -1]
    assert regressed(logs, new_code) == set(range(30))


@pytest.mark.parametrize("earlier", [False, True])
def test_a_slow_night_of_the_whole_farm_is_a_regression_unless_it_has_had_one(earlier):
    logs = np.random.default_rng(0).normal(0, 0.02, (30, 25))
    logs[:, [10, -1] if earlier else [-1]] += 0.3
    assert len(regressed(logs)) == (0 if earlier else 30)


def test_a_machine_that_switches_between_two_speeds_raises_no_alarm():
    speeds = np.repeat([0, 0.3, 0, 0.3, 0, 0.3], [6, 4, 7, 3, 5, 5])
    logs = np.random.default_rng(0).normal(0, 0.02, (30, 30)) + speeds
    assert not regressed(logs, np.zeros(logs.shape, bool))


def test_a_drift_of_all_models_is_found():
    logs = np.random.default_rng(0).normal(0, 0.03, (30, 40))
    assert len(regressed(logs + 0.01 * np.maximum(np.arange(40) - 15, 0))) == 30


def test_the_series_that_a_broad_change_spared_are_left_out():
    sizes = np.random.default_rng(0).normal(0, 1, 1000) + 8 * (np.arange(1000) < 700)
    assert shares_change(sizes, np.ones(1000)).tolist() == list(range(700))


@pytest.mark.parametrize(
    ("spreads", "context", "corrected"),
    [
        ([0.1, 0.12, 1.1, 0.1], Context.UNKNOWN, [2]),
        ([0.1] * 5 + [1.1] * 3, Context.SAME_CODE, [5, 6, 7]),
        ([0.1] * 5 + [1.1] * 3, Context.NEW_CODE, []),
    ],
)
def test_a_median_far_above_the_fastest_sample_is_corrected(spreads, context, corrected):
    added = disturbance(np.array([spreads]), np.full((1, len(spreads)), context))
    assert np.flatnonzero(added).tolist() == corrected


@pytest.mark.parametrize("kind", ABOUT_3_PERCENT)
def test_steps_of_15_percent_are_found_within_three_runs(kind):
    sizes = [(200, 30, "some"), (40, 10, "all"), (1000, 6, "some"), (3, 100, "one")]
    outcomes = [evaluate(Scenario(noise=kind, series=s, runs=r, changed=c)) for s, r, c in sizes]
    assert sum(each.found for each in outcomes) >= 0.95 * sum(each.planted for each in outcomes)
    assert max(each.false_alarms for each in outcomes) <= 1


@pytest.mark.parametrize("kind", [*ABOUT_3_PERCENT, "far_speeds"])
@pytest.mark.parametrize(("series", "runs"), [(1, 2), (20, 2), (300, 15)])
@pytest.mark.parametrize("changed", ["one", "all"])
def test_a_doubling_with_new_code_is_found_in_its_first_run(kind, series, runs, changed):
    scenario = Scenario(noise=kind, series=series, runs=runs, changed=changed, ratio=2, age=1)
    outcome = evaluate(scenario)
    assert (outcome.found, outcome.false_alarms <= 1) == (outcome.planted, True)


@pytest.mark.parametrize("kind", [*ABOUT_3_PERCENT, "far_speeds"])
@pytest.mark.parametrize("code", ["churning", "unhashed"])
def test_noise_alone_raises_at_most_one_alarm(kind, code):
    assert evaluate(Scenario(noise=kind, series=200, runs=30, code=code)).false_alarms <= 1


def test_a_report_finds_what_the_benchmark_finds():
    scenario = Scenario(noise="spiky", series=60, runs=12, changed="some", code="churning")
    history = simulate(scenario)
    hashes = history.new_code.cumsum(axis=1)
    rows = [
        row(run, str(series), latency_ms=latency, code_hash=f"h{hashes[series, run]}")
        for (series, run), latency in np.ndenumerate(history.latency_ms)
    ]
    named = {int(change.series.model) for change in report_on(rows, "n4").regressions}
    assert named
    assert history.outcome(named) == evaluate(scenario)


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(noise="two_speed", series=300, runs=5, changed="one", code="unhashed"),
        Scenario(
            noise="far_speeds", series=2000, runs=8, changed="some", ratio=2, age=1, code="churning"
        ),
    ],
)
def test_a_real_step_does_not_lend_weight_to_smaller_ones_that_are_noise(scenario):
    assert evaluate(scenario).false_alarms <= 1


@pytest.mark.parametrize(
    ("kind", "code", "seed"),
    [("two_speed", "unhashed", 3), ("two_speed", "churning", 3), ("far_speeds", "unhashed", 2)],
)
def test_a_small_farm_learns_a_second_speed_from_a_few_returns(kind, code, seed):
    scenario = Scenario(noise=kind, series=40, runs=10, changed="one", code=code, seed=seed)
    outcome = evaluate(scenario)
    assert (outcome.found, outcome.false_alarms <= 1) == (1, True)


def test_a_rise_far_beyond_every_fall_is_found_however_short_the_history():
    speeds = np.random.default_rng(0).random((300, 5)) < 0.2
    logs = 0.06 * (speeds.cumsum(axis=1) % 2) + np.random.default_rng(1).normal(0, 0.01, (300, 5))
    logs[0] = [0, 0, 0.13, 0.12, 0.18]
    assert regressed(logs) == {0}


def test_a_step_that_a_switch_to_the_faster_speed_halves_is_found():
    random = np.random.default_rng(0)
    logs = NOISES["two_speed"](random, (300, 15))
    logs[0] = [0, 0, 0.06, 0, 0.06, 0.06, 0, 0, 0.06, 0.06, 0.06, 0.06, 0.14, 0.14, 0.14]
    assert regressed(logs) == {0}


@pytest.mark.parametrize("spike", [0, 1])
def test_a_spike_among_the_two_runs_before_a_step_does_not_hide_it(spike):
    logs = NOISES["spiky"](np.random.default_rng(1), (300, 5))
    new_code = np.zeros(logs.shape, bool)
    logs[0], new_code[0, 2] = [0, 0, 0.16, 0.16, 0.16], True
    logs[0, spike] += 0.5
    assert regressed(logs, new_code) == {0}


def test_of_the_spikes_that_fall_on_new_code_in_a_large_farm_only_the_largest_is_an_alarm():
    logs = np.random.default_rng(0).normal(0, 0.01, (600, 2))
    sizes = np.log(np.linspace(1.75, 2, 10))
    logs[:10, 1] += sizes
    logs[300:310, 0] += sizes
    new_code = np.zeros(logs.shape, bool)
    new_code[:300, 1] = True
    assert regressed(logs, new_code) == {np.diff(logs).argmax()}


def test_gains_from_new_code_do_not_hide_the_doublings_beside_them():
    logs = np.random.default_rng(0).normal(0, 0.03, (100, 2))
    logs[:40, 1] += np.log([2] * 5 + [0.5] * 35)
    new_code = np.zeros(logs.shape, bool)
    new_code[:40, 1] = True
    assert regressed(logs, new_code) == set(range(5))


def test_one_earlier_spike_does_not_excuse_a_much_larger_step():
    logs = np.random.default_rng(0).normal(0, 0.03, (4, 11))
    logs[0, [1, -1]] += 0.47, 0.83
    assert regressed(logs) == {0}


@pytest.mark.parametrize(("ratio", "found"), [(1.6, False), (2, True)])
def test_a_busy_machine_may_slow_even_the_fastest_sample(ratio, found):
    panel = panel_of(np.log([[1, 1, 1, ratio, ratio, ratio]]))
    panel = replace(panel, busy=np.ones((1, 6), bool), sampled=True)
    assert (Detector(panel).shifts(np.array([1]))[0].doubt is None) == found


@pytest.mark.parametrize(("spike", "step"), [(1.3, 2), (2, 4), (2, 100)])
def test_a_spike_in_another_series_of_a_short_history_does_not_excuse_a_large_step(spike, step):
    logs = np.random.default_rng(0).normal(0, 0.03, (20, 3))
    logs[5, 1] += math.log(spike)
    logs[0, 2] += math.log(step)
    assert regressed(logs) == {0}


@pytest.mark.parametrize(("spikes", "found"), [([9], True), ([4, 9], False)])
def test_without_a_hash_it_takes_two_equal_spikes_elsewhere_to_excuse_a_doubling(spikes, found):
    logs = np.random.default_rng(0).normal(0, 0.02, (20, 20))
    logs[spikes, spikes] += math.log(2)
    logs[0, -1] += math.log(2)
    assert regressed(logs) == ({0} if found else set())


def test_a_few_wild_series_do_not_excuse_a_step_in_a_calm_one():
    random = np.random.default_rng(0)
    logs = random.normal(0, 0.02, (30, 30))
    logs[-3:] += (random.random((3, 30)) < 0.25) * random.uniform(0.7, 2, (3, 30))
    logs[0, -1] += math.log(2)
    assert regressed(logs) == {0}


def test_outliers_on_both_sides_are_no_second_speed():
    logs = 0.018 * np.random.default_rng(0).standard_t(3, (100, 30))
    logs[:4, -3:] += math.log(1.15)
    assert regressed(logs) == set(range(4))


def test_a_stream_of_gains_is_not_taken_for_noise():
    logs = np.random.default_rng(0).normal(0, 0.02, (40, 7))
    for run in range(1, 7):
        logs[4 * run : 4 * run + 4, run:] -= 0.2
    logs[0, -3:] += 0.2
    assert regressed(logs) == {0}


def test_the_end_of_a_spike_in_the_first_run_is_no_gain():
    logs = NOISES["spiky"](np.random.default_rng(0), (200, 12))
    logs[0] = [0.4] + [0] * 11
    assert 0 not in Detector(panel_of(logs)).shifts(np.ones(200, int))


def test_the_common_level_does_not_wander_where_code_changes_often():
    random = np.random.default_rng(0)
    logs = random.normal(0, 0.03, (20, 120))
    _, common = split_common(panel_of(logs, random.random(logs.shape) < 0.4))
    assert np.std(common.values) < 0.02


def test_a_farm_that_turns_noisy_raises_at_most_one_alarm():
    logs = np.random.default_rng(4).normal(0, 0.01, (40, 40))
    logs[:, -8:] *= 5
    assert len(regressed(logs)) <= 1


def test_fast_nights_of_an_unsteady_machine_do_not_hide_a_step():
    machine = np.tile([0, 0.12, -0.06, 0.06, -0.12, 0, 0.1, -0.1, 0.03, -0.1], 3)
    logs = np.random.default_rng(0).normal(0, 0.015, (30, 30)) + machine
    logs[0, -3:] += math.log(1.15)
    assert regressed(logs) == {0}


@pytest.mark.parametrize(("recent", "age"), [([0, 0, 0, 0.14, 0.14, 0.14], 3), ([0.3, 0.72], 1)])
def test_a_switch_to_the_faster_speed_does_not_hide_a_step_with_new_code(recent, age):
    logs = np.random.default_rng(0).normal(0, 0.01, (20, 20))
    logs[0] += [*([0] * 4 + [0.3] * 4) * 3, *recent][-20:]
    new_code = np.zeros(logs.shape, bool)
    new_code[0, -age] = True
    assert regressed(logs, new_code) == {0}


@pytest.mark.parametrize(("busy_now", "found"), [(True, False), (False, True)])
def test_doublings_on_a_busy_machine_excuse_another_only_if_it_is_busy_again(busy_now, found):
    logs = np.random.default_rng(0).normal(0, 0.02, (4, 10))
    logs[[1, 2, 0], [2, 5, 9]] += math.log(2.2)
    busy = np.zeros(logs.shape, bool)
    busy[:, [2, 5]], busy[:, 9] = True, busy_now
    shifts = Detector(replace(panel_of(logs), busy=busy, sampled=True)).shifts(np.full(4, 9))
    assert shifts[0].doubt is (None if found else Doubt.BUSY)


def test_series_that_stood_still_while_most_drifted_down_have_not_regressed():
    logs = np.random.default_rng(0).normal(0, 0.02, (30, 40))
    logs[5:] -= 0.01 * np.maximum(np.arange(40) - 15, 0)
    assert not regressed(logs)

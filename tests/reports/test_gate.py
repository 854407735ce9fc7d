"""What could hide a finding, or blame the wrong cause, through the commands."""

import pytest

from farm.commands.rerun import rerun_verdict
from farm.store import Run, RunState, Store
from tests.farm.test_store import result
from tests.reports.simulation import (
    WRONG,
    failure,
    fleet,
    later,
    models,
    night,
    report_on,
    row,
    series,
    verdicts,
)

GATE = "--fail-on-regression"


def sweep(farm, nights, options):
    """Stores a passing run for each of `nights`, which has a letter for each model."""
    with Store.open(str(farm.folder / "farm.db")) as store:
        for n, (names, settings) in enumerate(zip(nights, options, strict=True)):
            stored = Run(name=f"n{n}", started=night(n), state=RunState.FINISHED, options=settings)
            store.import_runs([(stored, [result(name) for name in names])])


@pytest.mark.parametrize("hashes", [True, False])
def test_twenty_models_that_became_2_to_10_times_slower_all_regress(hashes):
    rows = fleet(20, 2, lambda n, m: (2 + m % 5 * 2) ** n, code_hash=lambda n: "ab"[n] * hashes)
    found = report_on([each | {"code_hash": each["code_hash"] or None} for each in rows])
    assert len(found.regressions) == 20
    assert found.regressions[0].ratio > 9 > 3 > found.regressions[-1].ratio


@pytest.mark.parametrize(
    ("field", "old", "new", "named"),
    [
        ("driver", "550.54", "570.86", "driver 550.54 -> 570.86"),
        ("toolchain", "gcc 12", "gcc 13", "toolchain gcc 12 -> gcc 13"),
        ("host", "node1", "node2", "host node1 -> node2"),
        ("versions", {"numpy": "2.4"}, {"numpy": "2.5"}, "numpy 2.4 -> 2.5"),
    ],
)
def test_a_change_of_environment_is_named_once_and_blames_no_commit(farm, field, old, new, named):
    environment = {field: lambda n: new if n == 9 else old}
    farm.load(fleet(12, 10, lambda n, _: 1.2 if n == 9 else 1, code_hash="same", **environment))
    text = farm("report", GATE, code=1)
    assert (text.count(named), "c0ffee8..c0ffee9" in text) == (1, False)
    (cause,) = farm.json("report")["common_causes"]
    assert (cause["run"], len(cause["models"])) == ("n9", 12)


def test_a_new_host_every_night_is_no_change_of_environment():
    rows = fleet(1, 10, lambda n, _: 1.5 if n >= 6 else 1, host=lambda n: f"runner-{n}")
    assert [change.environment for change in report_on(rows).regressions] == [()]


@pytest.mark.parametrize(("version", "is_named"), [(lambda n: n, False), (lambda n: n // 19, True)])
def test_an_engines_version_is_its_environment_unless_each_commit_has_its_own(version, is_named):
    rows = fleet(
        12,
        20,
        lambda n, m: 1 + ((n, m) == (19, 0)),
        engine="mycc",
        toolchain=lambda n: f"mycc 1.2.dev{version(n)}",
        code_hash="a",
    )
    report = report_on(rows, since=None)
    assert (len(report.regressions), len(report.common_causes)) == (is_named, is_named)


def test_a_failure_that_comes_with_a_new_driver_says_so():
    (cause,) = report_on([row(0, driver="1"), row(1, **failure(driver="2"))]).common_causes
    assert [vars(each) for each in cause.environment] == [
        {"name": "driver", "before": "1", "after": "2"}
    ]


def test_a_verdict_that_changed_with_the_rules_blames_no_commit(farm):
    stricter = [row(0, "stricter"), row(1, "stricter", **WRONG, rules_version=2)]
    fairer = [row(0, "fairer", **WRONG), row(1, "fairer", rules_version=2)]
    farm.load(stricter, fairer)
    assert "rules 1 -> 2" in farm("report", GATE)
    report = farm.json("report")
    assert (report["regressions"], report["improvements"]) == ([], [])
    assert {(c["model"], c["first_commit"]) for c in report["rule_changes"]} == {
        ("stricter", None),
        ("fairer", None),
    }


@pytest.mark.parametrize(("old", "new"), [("a", "b"), (None, None), (None, "b")])
@pytest.mark.parametrize(
    "now", [failure(), WRONG | {"rel_error": 0.5}, WRONG | {"category": "non_finite"}]
)
def test_new_rules_do_not_excuse_what_the_old_ones_would_have_failed(now, old, new):
    rows = [row(0, tolerance=1e-3, code_hash=old), row(1, **now, rules_version=2, code_hash=new)]
    assert len(report_on(rows).regressions) == 1


def test_a_large_error_that_new_rules_find_in_the_same_code_blames_no_commit():
    now = WRONG | {"rel_error": 0.5, "rules_version": 2}
    report = report_on([row(0, tolerance=1e-3, code_hash="a"), row(1, **now, code_hash="a")])
    assert (len(report.regressions), len(report.rule_changes)) == (0, 1)


def test_a_flaky_job_that_breaks_for_good_is_reported_once_by_nightly_reports():
    letters = "PPFPPFPPFFFFF"
    reports = [report_on(verdicts(letters[:end]), since=None) for end in range(9, 14)]
    assert [len(report.regressions) for report in reports] == [0, 0, 1, 0, 0]
    assert reports[2].regressions[0].first_changed.name == "n8"


@pytest.mark.parametrize(
    ("bad", "now", "stays"),
    [
        (failure(), failure(), True),
        (failure(), {}, False),
        ({"latency_ms": 30}, {"latency_ms": 29}, True),
        ({"latency_ms": 30}, {"latency_ms": 11}, False),
    ],
)
def test_a_new_model_file_ends_a_regression_only_if_it_is_better(bad, now, stays):
    rows = [row(n, model_sha256="a", **(bad if n == 6 else {})) for n in range(7)]
    report = report_on([*rows, row(7, model_sha256="b", **now)])
    assert [change.first_changed.name for change in report.regressions] == ["n6"] * stays


def test_a_rerun_that_passes_does_not_say_that_it_confirmed_a_failure():
    (change,) = report_on([row(0), row(1, **WRONG)]).regressions
    assert rerun_verdict(change, change, row(2)) == "not in the rerun, but still listed"


def test_a_failure_without_a_device_belongs_to_the_only_device_of_its_run():
    rows = [row(n, name) for n in range(2) for name in ("net", "other")]
    rows[2] |= failure(hardware="unknown")
    found = report_on([*rows, later(0, hardware="card"), later(1, hardware="card")])
    assert [change.series.hardware for change in found.regressions] == ["test cpu"]


@pytest.mark.parametrize(
    ("then", "kind"), [(failure(), "cause"), (WRONG | {"rel_error": 0.9}, "accuracy")]
)
def test_a_verdict_that_changed_with_the_rules_hides_no_later_fault(then, kind):
    stricter = row(1, **WRONG | {"rel_error": 1e-6}, rules_version=2)
    found = report_on([row(0), stricter, row(2, **then, rules_version=2)])
    assert [(each.kind, each.first_changed.name) for each in found.regressions] == [(kind, "n2")]


def test_memory_that_new_rules_keep_from_being_compared_is_mentioned():
    rows = [row(n, peak_device_bytes=(1 + n) << 30, rules_version=1 + n) for n in range(2)]
    assert "peak device memory" in report_on(rows).remarks[0]


def test_a_lost_reference_does_not_fix_a_wrong_answer():
    lost = failure("no reference", "reference", status="bad_reference", stage="verify")
    report = report_on([row(0), row(1, **WRONG), row(2, **lost)])
    assert (len(report.regressions), report.improvements, len(report.missing)) == (1, [], 1)


@pytest.mark.parametrize("status", ["bad_reference", "infra", "compiled"])
def test_a_job_that_lost_its_verdict_is_missing(farm, status):
    farm.load([row(0), row(1, status=status)], verdicts("PP", "calm"))
    assert models(farm.json("report", GATE)["missing"]) == ["net"]
    assert "but 1 job with no verdict" in farm("report", "--fail-on-missing", code=1)
    farm("report", "--model", "calm", "--fail-on-missing")


@pytest.mark.parametrize(("asked_for", "code"), [({}, 1), ({"name": ["a"]}, 0)])
@pytest.mark.parametrize("window", [[], ["--since", "n0"]])
def test_a_sweep_of_some_models_fails_on_missing_only_if_it_was_asked_for_all(
    farm, asked_for, code, window
):
    sweep(farm, ["ab", "ab", "a"], [{}, {}, asked_for])
    assert models(farm.json("report", *window)["missing"]) == ["b"]
    assert ("no verdict" in farm("report", *window, "--fail-on-missing", code=code)) == code


def test_a_partial_sweep_does_not_excuse_the_job_that_the_next_nightly_drops(farm):
    sweep(farm, ["ab", "b", "a"], [{}, {"name": ["b"]}, {}])
    farm("report", "--since", "n0", "--fail-on-missing", code=1)


@pytest.mark.parametrize("window", [[], ["--since", "n0"]])
@pytest.mark.parametrize(
    ("last", "code"),
    [(row(3, **WRONG), 1), (row(3), 0), (later(2, **WRONG), 0)],
    ids=["it fails", "it passes", "the old hardware ran this commit"],
)
def test_a_job_that_fails_on_new_hardware_needs_a_verdict_on_the_old(farm, window, last, code):
    farm.load(verdicts("PPP"), [last | {"hardware": "another cpu"}])
    text = farm("report", *window, GATE, "--fail-on-missing", code=code)
    assert ("run only on another cpu, where it fails" in text) == bool(code)
    farm.load([row(4)])
    farm("report", *window, GATE, "--fail-on-missing")


def test_a_known_failure_on_new_hardware_needs_no_verdict_on_the_old(farm):
    farm.load(verdicts("PPP"), [row(3, hardware="another cpu", **WRONG)])
    farm("known", "add", farm.json("triage")[0]["signature"])
    farm("report", "--since", "n0", GATE, "--fail-on-missing")


def test_a_window_without_results_fails_on_missing(farm):
    farm.load(verdicts("PP"))
    farm("report", "--since", "1h", "--fail-on-missing", code=1)


@pytest.mark.parametrize(("setting", "old", "new"), [("cores", 2, 4), ("tuned", False, True)])
def test_times_that_a_new_setting_keeps_from_being_compared_are_mentioned(farm, setting, old, new):
    farm.load(fleet(3, 6, lambda n, _: 1 + (n > 3), **{setting: lambda n: new if n > 3 else old}))
    assert "3 jobs ran with" in farm("report", "--since", "n3")
    assert farm.json("report")["remarks"] == []


def test_tables_tell_the_engines_and_batches_of_one_run_apart(farm):
    farm.load([row(0, engine=engine, batch=batch) for engine in ("a", "b") for batch in (1, 16)])
    lines = [line.split() for line in farm("results").splitlines()]
    assert lines[1][3:5] == ["engine", "batch"]
    assert len({tuple(line[3:5]) for line in lines[2:6]}) == 4
    assert "fp32 b batch 16" in farm("compare", "n0", "n0")


def test_show_lists_the_changes_that_the_report_does(farm):
    rows = fleet(30, 12, lambda n, m: 1.4 if (n + m) % 11 == 0 else 1.3 if m == 1 and n > 6 else 1)
    farm.load(rows)
    report = farm.json("report", "--since", "n0")
    assert (models(report["regressions"]), "m0" in models(report["suspects"])) == (["m1"], True)
    for model in ("m0", "m1"):
        shown = farm.json("show", model)
        for section in ("regressions", "suspects", "improvements"):
            assert shown[section] == [c for c in report[section] if c["model"] == model]


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        ({"status": "pass", "latency_ms": 10.2}, "gone"),
        ({"status": "pass", "latency_ms": 14.9}, "still a suspect"),
        ({"status": "crash", "latency_ms": None}, "fails now"),
        ({"status": "infra", "latency_ms": None}, "no verdict"),
    ],
)
def test_a_rerun_says_gone_only_if_it_measured_the_old_level(result, verdict):
    (change,) = report_on(series("latency_ms", [10] * 9 + [15], code_hash="same")).suspects
    assert rerun_verdict(change, None, result) == verdict


def test_a_finding_names_the_later_steps_that_it_includes():
    rows = series("latency_ms", [10] * 15 + [20] * 14 + [30])
    rows = [each | {"code_hash": str(each["latency_ms"])} for each in rows]
    (change,) = report_on(rows).regressions
    assert (change.first_changed.name, change.ratio) == ("n15", pytest.approx(3))
    assert "includes a further +50% in run n29" in change.detail


def test_findings_are_ranked_by_how_much_they_matter():
    rows = series("program_size", [10_000, 11_024], "grew") + series("latency_ms", [1, 11], "slow")
    rows += series("compile_s", [2, 4], "compile") + verdicts("PF", "broken")
    rows += series("peak_memory_bytes", [1e9, 3e9], "host")
    rows += series("peak_device_bytes", [1e9, 1.5e9], "device")
    assert [(c.series.model, c.confidence) for c in report_on(rows).regressions] == [
        ("broken", "high"),
        ("slow", "high"),
        ("host", "high"),
        ("compile", "medium"),
        ("device", "high"),
        ("grew", "low"),
    ]


@pytest.mark.parametrize(("fastest", "regressions"), [(2.6, 0), (5.0, 1)])
def test_on_a_busy_machine_only_slower_fastest_samples_are_a_regression(farm, fastest, regressions):
    times = [(2.7, 2.4), (2.8, 2.5), (9.8, 2.4), (2.9, 2.6), (6.4, 2.3), (11.0, fastest)]
    farm.load(
        [
            row(
                n,
                latency_ms=median,
                latency_samples_ms=[least, median, median],
                compile_s=median / 2,
            )
            for n, (median, least) in enumerate(times)
        ]
    )
    assert [c["kind"] for c in farm.json("report")["regressions"]] == ["latency"] * regressions


def test_an_accepted_level_is_quiet_until_the_job_gets_slower_still(farm):
    farm.load(series("latency_ms", [10] * 6 + [20] * 3))
    assert "--reason" in farm("accept", "net", code=2)
    farm("accept", "net", "--since", "n0", "--reason", "exact softmax")
    assert models(farm.json("report", "--since", "n0", GATE)["known"]) == ["net"]
    assert "exact softmax" in farm("accept")
    farm("accept", "net", "--undo")
    farm("report", "--since", "n0", GATE, code=1)

    farm("accept", "n*", "--since", "n0", "--reason", "exact softmax")
    farm.load(series("latency_ms", [10] * 6 + [20] * 3 + [30] * 3))
    farm("report", "--since", "n0", GATE, code=1)


def test_an_expected_refusal_covers_one_model_and_one_cause(farm):
    farm.load(verdicts("PF", "odd"), verdicts("PF", "other"), verdicts("PG", "crashes"))
    expect = ("--since", "n0", "--kind", "status", "--reason", "needs a custom operator")
    assert "nothing that matches" in farm("accept", "crashes", *expect, code=2)
    farm("accept", "odd", *expect)
    assert sorted(models(farm.json("report")["regressions"])) == ["crashes", "other"]
    assert farm.json("triage", "--model", "odd") == []
    assert "expected: needs a custom operator" in farm("triage", "--model", "odd")

    farm.load([row(2, "odd", **failure("another cause"))])
    farm("report", "--model", "odd", GATE, code=1)

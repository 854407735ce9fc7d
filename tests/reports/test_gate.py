"""What could hide a finding, or blame the wrong cause, through the commands."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from farm.commands.rerun import _batches, rerun_verdict
from farm.history import suspect_jobs
from farm.store import Run, RunState, Store
from tests.farm.test_store import result
from tests.reports.simulation import WRONG, failure, fleet, night, report_on, row, series, verdicts

GATE = "--fail-on-regression"


def models(findings):
    return [finding["model"] for finding in findings]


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


def later(number, **fields):
    """A second run on the same night."""
    started = (night(number) + timedelta(hours=2)).isoformat()
    return row(number, run=f"later{number}", started=started, **fields)


def found_by_each_command(farm):
    commands = [["report"], ["report", "--since", "n0"], ["show", "net"]]
    return [
        [(c["kind"], c["first_run"]) for c in farm.json(*each)["regressions"]] for each in commands
    ]


SLOW = {"latency_ms": 20.0, "code_hash": "b"}


@pytest.mark.parametrize(
    ("other", "bad", "kind"),
    [
        ({"tuned": True}, SLOW, "latency"),
        ({"tuned": True}, WRONG, "status"),
        ({"cores": 32}, SLOW, "latency"),
        ({"shapes": {"x": [8]}}, SLOW, "latency"),
        ({"shapes": {"x": [8]}}, WRONG, "status"),
    ],
)
def test_sweeps_whose_settings_take_turns_hide_none_of_each_others_regressions(
    farm, other, bad, kind
):
    usual = {"cores": 8, "shapes": {"x": [1]}, "code_hash": "a"}
    nightly = [row(n, **usual | (bad if n == 5 else {})) for n in range(6)]
    farm.load(nightly, [later(n, **usual | other) for n in range(6)])
    assert found_by_each_command(farm) == [[(kind, "n5")]] * 3


@pytest.mark.parametrize("other", [{"tuned": True}, {"shapes": {"x": [8]}}])
@pytest.mark.parametrize(("bad", "kind"), [(SLOW, "latency"), (WRONG, "status")])
def test_new_settings_end_a_regression_only_once_they_stay(farm, other, bad, kind):
    usual = {"shapes": {"x": [1]}, "code_hash": "a"}
    farm.load([row(n, **usual) for n in range(5)], [row(5, **usual | bad)])
    farm.load([later(5, **usual | other)])
    assert found_by_each_command(farm) == [[(kind, "n5")]] * 3
    farm.load([row(6, **usual | other)])
    assert found_by_each_command(farm) == [[]] * 3


def test_a_failure_under_both_settings_is_dated_from_the_first_to_show_it():
    rows = [row(n, **(WRONG if n >= 3 else {})) for n in range(6)]
    (change,) = report_on([*rows, later(1, tuned=True), later(5, tuned=True, **WRONG)]).regressions
    assert (change.last_unchanged.name, change.first_changed.name) == ("n2", "n3")


@pytest.mark.parametrize("own", [{"tuned": True}, {"shapes": {"x": [8]}}])
def test_a_rerun_repeats_the_sweep_whose_settings_show_the_change(farm, own):
    usual = {"source": "a.onnx", "shapes": {"x": [1]}}
    nightly = [row(n, **usual | own, **(WRONG if n == 3 else {})) for n in range(4)]
    farm.load(nightly, [later(n, **usual) for n in range(4)])
    with Store.open(str(farm.folder / "farm.db")) as store:
        assert [run for run, *_ in _batches(store, suspect_jobs(store, None))] == ["n3"]


def test_a_model_file_that_comes_back_is_held_to_its_own_last_verdict():
    rows = [row(0, model_sha256="a"), row(1, model_sha256="b"), row(2, model_sha256="a", **WRONG)]
    assert [change.last_unchanged.name for change in report_on(rows).regressions] == ["n0"]


@pytest.mark.parametrize(("bad", "kind"), [(SLOW, "latency"), (WRONG, "status")])
def test_a_sweep_of_an_older_commit_ends_no_regression_until_it_is_a_rollback(farm, bad, kind):
    old = {"commit": row(4)["commit"], "code_hash": "a"}
    farm.load([row(n, code_hash="a") for n in range(5)], [row(5, **bad), later(5, **old)])
    assert found_by_each_command(farm) == [[(kind, "n5")]] * 3
    assert "1 run of an older commit, such as later5" in farm("report")
    farm.load([row(6, **old)])
    assert found_by_each_command(farm) == [[]] * 3


@pytest.mark.parametrize(
    "back",
    [
        {"commit": row(1)["commit"]},
        {"commit": row(11)["commit"], "rerun_of": "n12"},
        {"commit": row(1)["commit"].ljust(40, "a")},
        {"commit": row(11)["commit"].ljust(40, "a")},
    ],
    ids=["a sweep of a commit from before the week", "a rerun", "an old full hash", "a full hash"],
)
def test_no_run_of_an_older_commit_ends_a_regression(farm, back):
    farm.load([row(n) for n in range(12)], [row(12, **WRONG), later(12, **back)])
    assert found_by_each_command(farm) == [[("status", "n12")]] * 3


def test_a_sweep_of_an_older_commit_hides_no_lost_verdict(farm):
    farm.load(verdicts("PPI"), [later(2, commit=row(1)["commit"])])
    farm("report", "--fail-on-missing", code=1)
    farm.load([row(3)])
    farm("report", "--fail-on-missing")


def test_a_rerun_that_passes_does_not_say_that_it_confirmed_a_failure():
    (change,) = report_on([row(0), row(1, **WRONG)]).regressions
    assert rerun_verdict(change, change, row(2)) == "not in the rerun, but still listed"


def test_sweeps_of_an_older_commit_are_no_baseline_and_make_no_job_flaky():
    rows = [row(n, **(WRONG if n >= 2 else {})) for n in range(6)]
    rows += [later(n, commit=row(0)["commit"]) for n in range(1, 5)]
    last_night = report_on(rows, since=None)
    assert (last_night.regressions, last_night.flaky) == ([], [])
    (change,) = report_on(rows).regressions
    assert (change.last_unchanged.name, change.first_changed.name) == ("n1", "n2")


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


def test_a_later_sweep_of_a_branch_hides_no_lost_verdict_of_the_main_branch(farm):
    farm.load(verdicts("PI"), [row(-1, branch="main"), later(1, branch="feature")])
    farm("report", "--fail-on-missing", code=1)
    farm("report", "--fail-on-missing", "--branch", "feature")


def test_memory_that_new_rules_keep_from_being_compared_is_mentioned():
    rows = [row(n, peak_device_bytes=(1 + n) << 30, rules_version=1 + n) for n in range(2)]
    assert "peak device memory" in report_on(rows).remarks[0]


def test_a_lost_reference_does_not_fix_a_wrong_answer():
    lost = failure("no reference", "reference", status="bad_reference", stage="verify")
    report = report_on([row(0), row(1, **WRONG), row(2, **lost)])
    assert (len(report.regressions), report.improvements, len(report.missing)) == (1, [], 1)


@pytest.mark.parametrize(
    "other", [{"engine": "onnxruntime"}, {"target": "cuda"}, {"precision": "fp16"}, {"model": "z"}]
)
def test_a_later_sweep_of_something_else_hides_no_regression(farm, other):
    farm.load(verdicts("PPF"), [row(n, **other) for n in (3, 4)])
    assert models(farm.json("report")["regressions"]) == ["net"]


@pytest.mark.parametrize("again", ["a", "bc", "bcd", "abc"])
def test_a_later_sweep_of_some_of_the_models_does_not_replace_the_nightly(farm, again):
    farm.load(verdicts("PPF", "a"), *(verdicts("PPP", name) for name in "bcd"))
    farm.load(*(verdicts("---F" if name == "a" else "---P", name) for name in again))
    report = farm.json("report")
    assert (models(report["regressions"]), len(report["runs"])) == (["a"], 2)


def test_the_last_run_of_a_dropped_model_hides_no_slowdown_of_another(farm):
    def is_fast(night):
        return 12 <= night < 15

    rows = fleet(2, 16, lambda n, _: 2 - is_fast(n), code_hash=lambda n: str(is_fast(n)))
    farm.load([each for each in rows if each["model"] == "m0"], rows[1:22:2])
    report = farm.json("report")
    assert len(report["runs"]) == 2
    assert [(each["model"], each["first_run"]) for each in report["regressions"]] == [("m0", "n15")]


def test_partial_sweeps_keep_the_slowdown_that_the_nightly_confirmed(farm):
    rows = fleet(12, 13, lambda n, m: 1.25 if m == 0 and n >= 8 else 1, code_hash="same")
    swept = {"n11": ("m0", "m1"), "n12": ("m0", "m2")}
    farm.load([r for r in rows if r["run"] not in swept or r["model"] in swept[r["run"]]])
    for window in (["--until", "n10"], []):
        assert models(farm.json("report", *window)["regressions"]) == ["m0"]


def test_a_run_dated_in_the_future_hides_no_regression_and_loses_none(farm):
    future = {"run": "typo", "started": (datetime.now(UTC) + timedelta(days=900)).isoformat()}
    farm.load(verdicts("PPF", "tonight"), verdicts("PPP", "later"))
    farm.load([row(3, "tonight") | future, row(3, "later", **failure()) | future])
    for window in ([], ["--since", "n0"]):
        assert sorted(models(farm.json("report", *window)["regressions"])) == ["later", "tonight"]
    assert "dated in the future" in farm("report")
    assert {each["run"] for each in farm.json("results")} == {"n2"}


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


def test_a_window_without_results_fails_on_missing(farm):
    farm.load(verdicts("PP"))
    farm("report", "--since", "1h", "--fail-on-missing", code=1)


@pytest.fixture
def two_branches(farm):
    """Runs alternate. `net` breaks on main in n4, and has always failed on the other branch."""
    rows = verdicts("PFPFFF") + verdicts("PPPPPG", "other")
    branches = {"n0": None, "n2": "main", "n4": "main"}
    farm.load([each | {"branch": branches.get(each["run"], "topic")} for each in rows])
    return farm


def test_a_branch_is_compared_with_its_own_runs(two_branches):
    def found(*flags):
        changes = two_branches.json("report", *flags)["regressions"]
        return {(c["model"], c["previous_run"], c["first_run"]) for c in changes}

    on_main, on_topic = {("net", "n2", "n4")}, {("other", "n3", "n5")}
    assert found("--branch", "main") == found("--branch", "main", "--since", "n1") == on_main
    assert found("--branch", "topic") == on_topic
    assert found() == on_main | on_topic
    assert "the branches are main, topic" in two_branches("report", "--branch", "mian", code=2)


def test_what_a_report_lists_of_the_main_branch_is_known_to_the_other_commands(farm):
    rows = fleet(1, 9, lambda n, _: 1 + (n == 7), code_hash=lambda n: str(n == 7))
    farm.load([each | {"branch": "topic" if each["run"] == "n8" else "main"} for each in rows])
    assert farm.json("show", "m0")["regressions"] == farm.json("report")["regressions"] != []
    assert "on branch topic" in farm("show", "m0")
    assert "--branch main" in farm("rerun", "--regressed")
    farm("accept", "m0", "--since", "n0", "--reason", "It is worth it.")
    farm("report", GATE)


def test_a_swept_branch_that_git_does_not_know_bounds_a_window(two_branches):
    by_branch, by_run = (two_branches.json("report", "--until", end) for end in ("topic", "n5"))
    assert by_branch["runs"] == by_run["runs"]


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


def test_triage_results_and_compare_select_a_branch(two_branches):
    (group,) = two_branches.json("triage", "--branch", "main")
    assert (group["first_run"], group["new"]) == ("n4", 1)
    rows = two_branches.json("results", "--branch", "main", "--all", "--model", "n*")
    assert [each["run"] for each in rows] == ["n0", "n2", "n4"]
    assert two_branches.json("compare", "main", "topic")["a"] == "branch main, run n4"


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


def test_runs_are_deleted_with_their_reruns_unless_it_is_a_dry_run(farm):
    farm.load(verdicts("PFP"), [row(3, rerun_of="n1")])
    assert "Would delete 2 runs" in farm("runs", "delete", "n1", "--dry-run")
    assert "no run 'n9'" in farm("runs", "delete", "n0", "n9", code=2)
    farm("runs", "delete", "n1")
    assert [each["run"] for each in farm.json("results", "--all")] == ["n0", "n2"]


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        (["--before", "n2"], "2345"),
        (["--before", night(4).isoformat(), "--keep", "2"], "2345"),
        (["--keep", "1"], "45"),
        (["--keep", "0", "--branch", "topic"], "024"),
    ],
)
def test_prune_deletes_old_runs(two_branches, flags, left):
    two_branches("runs", "prune", *flags)
    assert "".join(each["run"][1] for each in two_branches.json("runs")) == left


def test_a_database_named_before_the_subcommand_is_the_one_that_changes(farm):
    farm.load(verdicts("PP"))
    farm("import", "rows.json", "--db", "other.db")
    farm("runs", "--db", "other.db", "delete", "n0")
    counts = [
        len(json.loads(farm("runs", *db, "--format", "json"))) for db in ([], ["--db", "other.db"])
    ]
    assert counts == [2, 1]

"""A sweep with other settings, models or code hides no finding of the regular ones."""

from datetime import UTC, datetime, timedelta

import pytest

from farm.commands.rerun import _batches
from farm.history import suspect_jobs
from farm.results import Stage, Status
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
    verdicts,
)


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


def test_sweeps_of_an_older_commit_are_no_baseline_and_make_no_job_flaky():
    rows = [row(n, **(WRONG if n >= 2 else {})) for n in range(6)]
    rows += [later(n, commit=row(0)["commit"]) for n in range(1, 5)]
    last_night = report_on(rows, since=None)
    assert (last_night.regressions, last_night.flaky) == ([], [])
    (change,) = report_on(rows).regressions
    assert (change.last_unchanged.name, change.first_changed.name) == ("n1", "n2")


def test_a_later_sweep_of_a_branch_hides_no_lost_verdict_of_the_main_branch(farm):
    farm.load(verdicts("PI"), [row(-1, branch="main"), later(1, branch="feature")])
    farm("report", "--fail-on-missing", code=1)
    farm("report", "--fail-on-missing", "--branch", "feature")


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


@pytest.mark.parametrize(("bad", "kind"), [(SLOW, "latency"), (WRONG, "status")])
def test_a_fault_that_was_swept_before_it_was_committed_is_blamed_on_its_commit(farm, bad, kind):
    farm.load([row(n, code_hash="a") for n in range(5)], [later(4, dirty=True, **bad)])
    assert found_by_each_command(farm) == [[(kind, "later4")]] * 3
    farm.load([row(5, **bad)])
    assert found_by_each_command(farm) == [[(kind, "n5")]] * 3
    assert [group["new"] for group in farm.json("triage")] == [1] * (kind == "status")
    assert "1 run with uncommitted changes, such as later4" in farm("report", "--since", "n0")


def test_fixes_that_were_never_committed_neither_move_a_regression_nor_make_it_flaky():
    rows = [row(n, **(WRONG if n >= 2 else {})) for n in range(6)]
    rows += [later(n, dirty=True) for n in range(2, 5)]
    report = report_on(rows)
    assert ([change.first_changed.name for change in report.regressions], report.flaky) == (
        ["n2"],
        [],
    )


@pytest.mark.parametrize("last_is_dirty", [True, False])
def test_runs_with_uncommitted_changes_are_the_baseline_where_there_is_no_other(last_is_dirty):
    rows = [row(0, dirty=True), row(1, dirty=True), row(2, dirty=last_is_dirty, **WRONG)]
    assert [change.last_unchanged.name for change in report_on(rows).regressions] == ["n1"]


def sweep_with(farm, *sweeps):
    """Stores a run for each night, settings and fields of its one result. Night 1.2 repeats 1."""
    with Store.open(str(farm.folder / "farm.db")) as store:
        for number, options, fields in sweeps:
            started, commit = night(number), f"c{int(number)}"
            run = Run(
                name=f"n{number}",
                started=started,
                commit=commit,
                state=RunState.FINISHED,
                options=options,
            )
            fields = {"source": "net.onnx", "latency_ms": 10.0, "code_hash": "a"} | fields
            store.import_runs([(run, [result("net", **fields)])])


INACCURATE = {"status": Status.INACCURATE, "stage": Stage.VERIFY, "category": "mismatch"}
UNOPTIMISED = {"engine_option": {"opt_level": 0}}
LENIENT = {"tolerance": {"fp32": 0.1}}


@pytest.mark.parametrize(
    "trials", [[UNOPTIMISED], [LENIENT], [UNOPTIMISED] * 2, [UNOPTIMISED, LENIENT]]
)
@pytest.mark.parametrize("then", [[], [(2, {}, INACCURATE)]])
def test_trials_of_other_options_end_no_regression_and_move_no_blame(farm, trials, then):
    tried = [(1 + n / 10, options, {}) for n, options in enumerate(trials, 1)]
    sweep_with(farm, (0, {}, {}), (1, {}, INACCURATE), *tried, *then)
    found = found_by_each_command(farm)
    assert found == [[("status", "n1")] * (not then), *[[("status", "n1")]] * 2]
    assert [group["models"] for group in farm.json("triage")] == [["net"]]
    with Store.open(str(farm.folder / "farm.db")) as store:
        (batch,) = _batches(store, suspect_jobs(store, "n0"))
    assert batch[0] == ("n2" if then else "n1")


def test_the_times_of_a_trial_of_engine_options_are_not_compared(farm):
    sweep_with(farm, *[(n, {}, {}) for n in range(5)], (4.2, UNOPTIMISED, SLOW))
    assert found_by_each_command(farm) == [[]] * 3
    assert "1 job ran with other engine options" in farm("report")


@pytest.mark.parametrize("builds", ["abcdef", "aaaabc", "abbbcd", "aaaaab"])
def test_an_engine_option_that_names_the_build_hides_no_slowdown(farm, builds):
    options = [{"engine_option": {"build": f"builds/{each}"}} for each in builds]
    sweep_with(farm, *zip(range(6), options, [*[{}] * 5, SLOW], strict=True))
    assert found_by_each_command(farm) == [[("latency", "n5")]] * 3


def test_nightlies_whose_checkout_is_dirty_for_days_keep_their_findings():
    rows = [row(n, dirty=0 < n < 9, **(WRONG if n >= 5 else {})) for n in range(10)]
    assert [change.first_changed.name for change in report_on(rows).regressions] == ["n5"]


def test_triage_has_the_failures_of_a_plain_report_after_a_sweep_of_another_engine(farm):
    farm.load([row(0), row(1, **WRONG), later(1, engine="onnxruntime")])
    assert [(group["models"], group["new"]) for group in farm.json("triage")] == [(["net"], 1)]
    assert farm.json("triage", "--run", "later1") == []


def test_a_run_dated_in_the_future_hides_no_regression_and_loses_none(farm):
    future = {"run": "typo", "started": (datetime.now(UTC) + timedelta(days=900)).isoformat()}
    farm.load(verdicts("PPF", "tonight"), verdicts("PPP", "later"))
    farm.load([row(3, "tonight") | future, row(3, "later", **failure()) | future])
    for window in ([], ["--since", "n0"]):
        assert sorted(models(farm.json("report", *window)["regressions"])) == ["later", "tonight"]
    assert "dated in the future" in farm("report")
    assert {each["run"] for each in farm.json("results")} == {"n2"}

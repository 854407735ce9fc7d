"""Each branch has its own baseline, in every command."""

import pytest

from tests.reports.simulation import fleet, verdicts

GATE = "--fail-on-regression"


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


def load_a_break_in_the_last(farm, branches):
    rows = verdicts("P" * (len(branches) - 1) + "F")
    farm.load([each | {"branch": name} for each, name in zip(rows, branches, strict=True)])


@pytest.mark.parametrize(
    ("branches", "baseline"),
    [
        ("master master main", ["n1"]),
        ("main main trunk", ["n1"]),
        ("develop develop main", []),
        ("master develop master develop main", ["n2"]),
        ("master master develop main", ["n1"]),
        ("main develop main develop main", ["n2"]),
        ("master main master main", ["n1"]),
        ("main main develop", []),
        ("topic topic main", []),
    ],
)
def test_the_main_branch_keeps_its_baseline_when_it_is_renamed(farm, branches, baseline):
    load_a_break_in_the_last(farm, branches.split())
    assert [each["previous_run"] for each in farm.json("report")["regressions"]] == baseline


@pytest.mark.parametrize(("usual", "fork"), [("main", "master"), ("master", "main")])
def test_one_run_under_another_usual_name_ends_no_regression(farm, usual, fork):
    rows = zip(verdicts("PFP"), [usual, usual, fork], strict=True)
    farm.load([each | {"branch": branch} for each, branch in rows])
    assert [c["first_run"] for c in farm.json("report", "--since", "n0")["regressions"]] == ["n1"]


def test_a_former_name_selects_the_runs_that_recorded_it(farm):
    load_a_break_in_the_last(farm, ["master", "master", "main"])
    rows = farm.json("results", "--branch", "master", "--all")
    assert [each["run"] for each in rows] == ["n0", "n1"]
    farm("report", "--branch", "master", GATE)
    farm("report", "--branch", "origin/main", GATE, code=1)
    assert farm.json("triage", "--branch", "master", "--run", "n1") == []
    farm("runs", "prune", "--branch", "master", "--keep", "1")
    assert [each["run"] for each in farm.json("runs")] == ["n1", "n2"]


def test_a_swept_branch_that_git_does_not_know_bounds_a_window(two_branches):
    by_branch, by_run = (two_branches.json("report", "--until", end) for end in ("topic", "n5"))
    assert by_branch["runs"] == by_run["runs"]


def test_triage_results_and_compare_select_a_branch(two_branches):
    (group,) = two_branches.json("triage", "--branch", "main")
    assert (group["first_run"], group["new"]) == ("n4", 1)
    rows = two_branches.json("results", "--branch", "main", "--all", "--model", "n*")
    assert [each["run"] for each in rows] == ["n0", "n2", "n4"]
    assert two_branches.json("compare", "main", "topic")["a"] == "branch main, run n4"

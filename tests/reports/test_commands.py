import csv
import io
from datetime import UTC, datetime, timedelta

import pytest

from farm import history
from farm.store import Store
from tests.diagnose.repository import make_history
from tests.marks import quick_then_slow
from tests.reports.simulation import failure, row, series, verdicts


def models(findings):
    return [finding["model"] for finding in findings]


@pytest.mark.parametrize("flags", [[], ["--since", "2020-01-01"], ["--since", "1h"]])
def test_a_single_run_is_listed(farm, flags):
    farm.load([row(0, "good", latency_ms=12.5), row(0, "bad", **failure())])
    text = farm("report", *flags)
    assert "1 of 2 jobs pass, 1 error" in text
    assert "12.5" in next(line for line in text.splitlines() if line.startswith("  good"))


def test_a_report_names_only_what_broke_and_can_be_a_gate(farm):
    farm.load(verdicts("PPF", "broken"), verdicts("PPP", "calm"), verdicts("GGG", "hopeless"))
    text = farm("report", "--since", "n0", "--fail-on-regression", code=1)
    assert ("broken" in text, "calm" in text, "hopeless" in text) == (True, False, False)
    farm("report", "--since", "n0", "--until", "n1", "--fail-on-regression")
    farm("report", "--since", "n0", "--model", "ca*,hopeless", "--fail-on-regression")
    farm("report", "--since", "n0", "--kind", "latency", "--fail-on-regression")


def test_a_span_counts_back_from_now(farm):
    rows = verdicts("PFFF", "earlier") + verdicts("PPPF", "lately")
    for each in rows:
        age = timedelta(days=3 - int(each["run"][1:]), hours=1)
        each["started"] = (datetime.now(UTC) - age).isoformat()
    farm.load(rows)
    assert models(farm.json("report", "--since", "36h")["regressions"]) == ["lately"]
    assert models(farm.json("report", "--since", "7d")["regressions"]) == ["earlier", "lately"]


def test_a_commit_that_was_not_swept_stands_for_its_last_ancestor_that_was(farm):
    commits = make_history("", "", "", "")
    rows = verdicts("PF-F", "earlier") + verdicts("PP-F", "lately")
    farm.load([each | {"commit": commits[int(each["run"][1:])]} for each in rows])
    assert models(farm.json("report", "--since", "HEAD~1")["regressions"]) == ["lately"]


def test_without_since_a_filter_finds_the_latest_run_that_it_matches(farm):
    farm.load(verdicts("PF"), [row(2, target="cuda")])
    assert models(farm.json("report", "--target", "cpu")["regressions"]) == ["net"]


def test_a_job_that_is_swept_seldom_keeps_its_baseline(farm, monkeypatch):
    monkeypatch.setattr(history, "_BASELINE_ROWS", 20)
    farm.load(verdicts("P" + "-" * 20 + "F", "seldom"), *(verdicts("P" * 22, m) for m in "abc"))
    report = farm.json("report")
    assert (models(report["regressions"]), report["new"]) == (["seldom"], [])


@pytest.mark.parametrize(("name", "start"), [("r.html", "<!doctype"), ("r.xml", "<?xml")])
def test_the_output_files_ending_picks_the_format(farm, name, start):
    farm.load(verdicts("PF"))
    assert farm("report", "-o", name) == ""
    assert (farm.folder / name).read_text().startswith(start)


@pytest.mark.parametrize("form", ["text", "md", "html", "json", "csv", "junit"])
@pytest.mark.parametrize("letters", quick_then_slow(["F", "I", "PP"], 1))
def test_every_format_takes_a_bare_history_and_an_empty_window(farm, form, letters):
    farm.load(verdicts(letters))
    assert farm("report", "--format", form)
    assert farm("report", "--format", form, "--since", "1h")
    assert farm("report", "--format", form, "--until", "2020-01-01")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("report --since 03/04/2026", "ambiguous"),
        ("report --kind speed", "latency"),
        ("report --model nobody", "no result matches"),
        ("report -o no/such/folder", "cannot write"),
        ("triage --run n9", "no run 'n9'"),
        ("triage --stage parsing", "parse"),
        ("triage --model nobody", "matches the filters"),
        ("show nett", "did you mean net?"),
        ("compare n0 tvm", "'tvm' is no run"),
        ("known add 123456", "no stored failure"),
        ("known remove 123456", "no entry"),
    ],
)
def test_wrong_usage_gets_one_line(farm, arguments, complaint):
    farm.load(verdicts("PF"))
    (line,) = farm(*arguments.split(), code=2).splitlines()
    assert complaint in line


def test_triage_filters_and_dates_from_the_whole_history(farm):
    farm.load(verdicts("PF" + "P" * 8 + "FFFFFFF", "old"), verdicts("P" * 16 + "G", "new"))
    groups = {group["category"]: group for group in farm.json("triage")}
    assert (groups["internal"]["first_run"], groups["internal"]["last_run"]) == ("n1", "n16")
    for flags in (["--new"], ["--stage", "run"], ["--category", "crash"], ["--model", "n*"]):
        assert [group["models"] for group in farm.json("triage", *flags)] == [["new"]]
    assert farm.json("triage", "--since", "1h") == []
    assert len(farm.json("triage", "--since", "n3")) == 2
    assert "No failures in run n5" in farm("triage", "--run", "n5")


def test_triage_calls_new_what_began_in_its_window(farm):
    farm.load(verdicts("FFFFF", "old"), verdicts("PPPGG", "recent"))
    assert farm.json("triage", "--new") == []
    for since in ("n1", "2020-01-01"):
        assert [g["models"] for g in farm.json("triage", "--new", "--since", since)] == [["recent"]]


def test_a_rerun_leaves_a_failure_new(farm):
    farm.load(verdicts("PF"), [row(2, **failure(rerun_of="n1"))])
    assert len(farm.json("triage", "--new")) == 1


def test_triage_does_not_take_a_lost_night_for_a_good_one(farm):
    farm.load(verdicts("FI"))
    assert "1 infra" in farm("triage")
    assert farm("triage", "--since", "1h").startswith("No results")


def test_a_traceback_is_shown_by_its_exception(farm):
    message = "Traceback (most recent call last):\n" + "  a frame\n" * 99 + "KeyError: 'gone'"
    farm.load([row(0), row(1, **failure(message))])
    for command in (["report"], ["triage"], ["show", "net"]):
        assert "KeyError: 'gone'" in farm(*command)


def test_a_known_failure_is_quiet_until_it_returns_after_a_fix(farm):
    farm.load(verdicts("PF"))
    (group,) = farm.json("triage")
    farm("known", "add", group["signature"][:6], "--url", "https://bugs.test/1", "--expires", "9d")
    assert farm.json("triage") == []
    assert "https://bugs.test/1" in farm("triage")
    assert [entry["expired"] for entry in farm.json("known", "list")] == [False]
    farm("report", "--since", "n0", "--fail-on-regression")

    farm.load(verdicts("--PFFFFFFFF"))
    assert len(farm.json("triage")) == 1
    farm("report", "--since", "n0", "--fail-on-regression", code=1)
    farm("known", "add", group["signature"])
    assert farm.json("triage") == []
    farm("known", "remove", group["signature"])
    assert len(farm.json("triage")) == 1


def test_show_gives_one_models_changes_and_results(farm):
    farm.load(series("latency_ms", [10] * 6 + [20] * 3), verdicts("PF", "other"))
    shown = farm.json("show", "net")
    assert [change["first_run"] for change in shown["regressions"]] == ["n6"]
    assert [each["latency_ms"] for each in shown["results"]] == [10] * 6 + [20] * 3
    assert "▁▁▁▁▁▁███" in farm("show", "net")


def test_compare_sets_two_engines_side_by_side(farm):
    ours = [row(0, "a", latency_ms=10), row(0, "b", latency_ms=10), row(0, "c", **failure())]
    ours += [row(0, "d", model_sha256="1" * 64)]
    theirs = [row(1, "a", latency_ms=20), row(1, "b", latency_ms=80), row(1, "c")]
    theirs += [row(1, "d", model_sha256="2" * 64, latency_ms=1000), row(1, "e")]
    farm.load(ours, [each | {"engine": "onnxruntime"} for each in theirs])
    summary = farm.json("compare", "compiler", "onnxruntime")["summary"]
    assert (summary["both_pass"], summary["only_b_passes"]) == (3, 1)
    assert summary["latency_ratio"] == pytest.approx(4)
    assert "B's latency is 0.25x" in farm("compare", "n1", "n0")
    table = csv.DictReader(io.StringIO(farm("compare", "n0", "n1", "--format", "csv")))
    assert [each["note"] for each in table] == ["", "", "", "the model files differ", ""]


def test_suspects_are_offered_for_a_rerun(farm):
    farm.load(series("latency_ms", [10] * 9 + [15], code_hash="same"), verdicts("P" * 10, "calm"))
    with Store.open(str(farm.folder / "farm.db")) as store:
        assert [change.series.model for change in history.suspect_jobs(store, None)] == ["net"]

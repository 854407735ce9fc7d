"""From a finding to its owner: kernels, first wrong nodes, logs, tables and issue bodies."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.reports.simulation import failure, row, series, verdicts

GATE = "--fail-on-regression"


def wrong(number, model="net", operator=None, message="output 'y' differs"):
    fields = failure(message, "mismatch", status="inaccurate", stage="verify")
    return row(number, model, **fields, operator=operator, node=operator and "n1")


def test_wrong_answers_are_grouped_by_their_first_wrong_operator(farm):
    in_a_slice = wrong(0, "b", "Conv", "output 'z' differs in channel 3")
    farm.load([wrong(0, "a", "Conv"), in_a_slice, wrong(0, "c", "Add"), wrong(0, "d")])
    groups = {group["operator"]: group["models"] for group in farm.json("triage")}
    assert groups == {"Conv": ["a", "b"], "Add": ["c"], None: ["d"]}


@pytest.mark.parametrize("operators", [[None, "Conv"], ["Conv", None]])
def test_a_known_failure_and_its_date_survive_finding_or_losing_the_node(farm, operators):
    farm.load([row(0), *(wrong(number, operator=operators[0]) for number in (1, 2, 9))])
    farm("known", "add", farm.json("triage")[0]["signature"])
    farm.load([wrong(10, operator=operators[1])])
    (group,) = farm.json("triage", "--all")
    assert (group["operator"], group["first_run"], group["quiet"]) == ("Conv", "n1", True)
    assert farm.json("report", "--since", "n9")["known"] == []
    farm("report", "--since", "n0", GATE)


def test_another_wrong_node_is_another_cause(farm):
    farm.load([wrong(0, operator="Conv"), wrong(1, operator="Add")])
    assert [each["kind"] for each in farm.json("report")["regressions"]] == ["cause"]


def test_a_slowdown_names_its_kernels_in_report_and_show(farm):
    def times(ms):
        kernel = {"kind": "conv", "launches": 1}
        return [
            kernel | {"name": "steady", "ms": 5, "nodes": ["Conv 'a'"]},
            kernel | {"name": f"k{ms}", "ms": ms - 5, "nodes": ["Conv 'b'"]},
        ]

    latencies = enumerate([10] * 6 + [30] * 3)
    farm.load([row(number, latency_ms=ms, kernel_times=times(ms)) for number, ms in latencies])
    (regression,) = farm.json("report", "--since", "n0")["regressions"]
    assert [(k["nodes"], k["after_ms"]) for k in regression["kernels"]] == [(["Conv 'b'"], 25)]
    assert "k10 -> k30  Conv 'b'" in farm("show", "net")


def test_each_batch_size_is_a_series_also_after_an_export(farm, monkeypatch):
    slowed = series("latency_ms", [40] * 6 + [90] * 3, batch=16)
    farm.load(series("latency_ms", [10] * 9, batch=1), slowed)
    Path("rows.csv").write_text(farm("results", "--all", "--format", "csv"))
    monkeypatch.setenv("FARM_DB", "copy.db")
    farm("import", "rows.csv")
    assert [each["batch"] for each in farm.json("report", "--since", "n0")["regressions"]] == [16]
    assert [each["throughput"] for each in farm.json("results", "--run", "n0")] == [100, 400]
    assert [each["batch"] for each in farm.json("compare", "n0", "n8")["rows"]] == [1, 16]


def test_a_fall_in_task_accuracy_is_a_regression_unless_the_dataset_changed(farm):
    def nights(model, values, datasets="aaa"):
        pairs = enumerate(zip(values, datasets, strict=True))
        return [row(n, model, top1=value, dataset_sha256=digest) for n, (value, digest) in pairs]

    fell = [0.76, 0.76, 0.71]
    farm.load(nights("fell", fell), nights("other", fell, "aab"), nights("rose", [0.7, 0.7, 0.8]))
    report = farm.json("report")
    assert [(r["model"], r["before"], r["after"]) for r in report["regressions"]] == [
        ("fell", 0.76, 0.71)
    ]
    assert [each["model"] for each in report["improvements"]] == ["rose"]
    farm("accept", "fell", "--since", "n0", "--reason", "quantised")
    farm("report", GATE)


def test_a_log_shows_wherever_its_failure_does(farm):
    farm.load([row(0), row(1, **failure(log="first\n```\nlast \x1b[2J words"))])
    for command in (["triage"], ["show", "net"]):
        assert "| last \\x1b[2J words" in farm(*command)
    assert "````text\nfirst\n```\n" in farm("triage", "--format", "md")
    junit = ElementTree.fromstring(farm("report", "--format", "junit").encode())
    assert junit.find(".//system-err").text.startswith("first\n")


def test_the_tracking_table_has_changes_links_and_pass_rates(farm):
    histories = {"a": "FF", "b": "PF", "c": "GP", "d": "PP"}
    rows = [each for model, letters in histories.items() for each in verdicts(letters, model)]
    exporters = {"a": "pytorch", "d": "pytorch"}
    farm.load([each | {"tags": ["nlp"], "exporter": exporters.get(each["model"])} for each in rows])
    farm("known", "add", farm.json("triage")[0]["signature"], "--url", "https://example.org/7")
    table = farm("triage", "--table", "--format", "md")
    assert "| 2 | +1 | a, b | <https://example.org/7> |" in table
    assert "| 0 | -1 (gone) |" in table
    assert "| nlp | 2 | 4 | 50.0% |" in table
    assert farm.json("triage", "--table")["by_exporter"] == [
        {"exporter": "pytorch", "pass": 1, "jobs": 2}
    ]


def test_an_issue_body_has_what_its_owner_needs(farm):
    versions = json.dumps({"onnx": "1.23"})
    farm.load([row(0, **failure(log="stack", source="zoo:net", versions=versions))])
    signature = farm.json("triage")[0]["signature"]
    body = farm("triage", "--issue", signature[:6])
    for part in ("farm compile zoo:net", "```text\nstack\n", "| onnx | 1.23 |", "c0ffee0"):
        assert part in body
    assert f"--signature {signature} --output net-reduced" in body
    Path("net-reduced").mkdir()
    Path("net-reduced/model.onnx").touch()
    assert "farm verify net-reduced --target cpu" in farm("triage", "--issue", signature)
    assert "has the signature" in farm("triage", "--issue", "zz", code=2)

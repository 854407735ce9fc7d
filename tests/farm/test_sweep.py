"""`farm sweep` from end to end, on its embedded Ray."""

import ipaddress
import json
import re
import shutil

import pytest

from farm.store import Store
from model_zoo import ZOO_REPO
from tests.environment import need
from tests.farm.harness import WITH_FAULTY, wait_for, write_model
from tests.hub import serve_hub


def test_a_planted_fault_is_reported_triaged_and_confirmed(farm, cli):
    models = {"abs": ["Abs"], "abs-tanh": ["Abs", "Tanh"], "neg": ["Neg"], "tanh": ["Tanh"]}
    for name, operators in models.items():
        write_model(farm.folder / f"models/{name}.onnx", *operators)
    (farm.folder / "onnx.py").write_text("raise ImportError('the current folder is not a library')")

    before = farm.run("sweep", "models", "--run", "before", *WITH_FAULTY, "--fail-on-failure")
    assert before.out() == "Run before: 4 of 4 jobs passed\n"
    rows = farm.json("sweep", "models", "--run", "after", *WITH_FAULTY, BROKEN_OPERATOR="Tanh")
    assert {(row["run"], row["commit"], row["target"]) for row in rows} == {
        ("after", "c0ffee", "cpu")
    }

    report = farm.query("report", "--since", "before")
    broken = {(r["model"], r["after"]) for r in report["regressions"] if r["kind"] == "status"}
    assert broken == {("abs-tanh", "inaccurate"), ("tanh", "inaccurate")}
    groups = [(group["category"], group["models"]) for group in farm.query("triage")]
    assert groups == [("mismatch", ["abs-tanh", "tanh"])]

    kept = ("started", "commit", "hardware", "target", "precision", "status")
    history = [
        {key: row[key] for key in kept} | {"run": f"elsewhere-{row['run']}", "model": "imported"}
        for run in ("before", "after")
        for row in farm.query("results", "--run", run)
        if row["model"] == "tanh"
    ]
    (farm.folder / "rows.json").write_text(json.dumps(history))
    assert cli("import", "rows.json").code == 0

    again = farm.run(
        "rerun",
        "--regressed",
        "--since",
        "before",
        "--fail-on-regression",
        code=1,
        BROKEN_OPERATOR="Tanh",
    )
    assert len(re.findall(r"tanh +cpu +fp32 +status +confirmed", again.out())) == 2
    assert re.search("imported +cpu +fp32 +status +imported without a source", again.out())
    with Store.open(farm.db) as store:
        assert store.run().rerun_of == "after"
    farm.assert_no_process_is_left()


@pytest.mark.slow
def test_a_killed_driver_leaves_no_process_and_resume_runs_only_what_is_missing(farm, cli):
    write_model(farm.folder / "models/first.onnx", *["Neg"] * 9)
    write_model(farm.folder / "models/second.onnx", fault="gated")
    driver = farm.start("sweep", "models", *WITH_FAULTY, "--workers", 1, "--commit", "c0ffee1")
    wait_for(lambda: "1/2" in cli("status").out, "the first result")
    assert "running" in cli("status").out
    assert "still live" in cli("sweep", "--resume").err
    driver.kill()
    driver.wait()
    farm.assert_no_process_is_left()
    assert "interrupted" in cli("runs").out
    assert "tested c0ffee" in cli("sweep", "--resume").err

    (farm.folder / "gate").touch()
    resumed = farm.run("sweep", "--resume", "--commit", "c0ffee1d" * 5)  # The same, in full.
    assert "2 of 2 jobs passed" in resumed.out()
    assert "first" not in resumed.err()
    assert "No job" in cli("sweep", "--resume").err


@pytest.mark.slow
def test_two_sweeps_and_a_report_share_a_new_database(farm):
    for number in range(6):
        write_model(farm.folder / f"models/m{number}.onnx")
    sweeps = [farm.start("sweep", "models", *WITH_FAULTY) for _ in range(2)]
    wait_for(lambda: any("2/6" in sweep.err() for sweep in sweeps), "a result")
    farm.run("report", "--since", "1d")
    assert [sweep.wait(timeout=300) for sweep in sweeps] == [0, 0]
    assert [run["statuses"] for run in farm.query("runs")] == [{"pass": 6}] * 2


@pytest.mark.slow
def test_a_default_sweep_talks_to_loopback_only(farm):
    need(shutil.which("strace"), "strace")
    trace = farm.folder / "trace"
    calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "-qq", "--seccomp-bpf", "-s0", "-e", calls, "-o", trace]
    farm.run("sweep", "--name", "squeezenet*", "--fail-on-failure", wrapper=strace)

    found = re.findall(r'inet_(?:addr|pton)\((?:AF_INET6, )?"([^"]+)"', trace.read_text())
    addresses = {ipaddress.ip_address(text.removeprefix("::ffff:")) for text in found}
    assert addresses
    assert [address for address in addresses if not address.is_loopback] == []
    assert "htons(53)" not in trace.read_text()


@pytest.mark.slow
def test_the_next_model_downloads_while_a_job_runs(farm):
    zoo = farm.folder / "zoo"
    write_model(zoo / "Vision/first_Opset17_timm/first.onnx", *["Neg"] * 9, fault="gated")
    write_model(zoo / "Vision/second_Opset17_timm/second.onnx")
    with serve_hub({ZOO_REPO: zoo}) as hub:

        def downloads():
            fetched = (each.path for each in hub.requests if each.method == "GET")
            return sorted(path.rpartition("/")[2] for path in fetched if path.endswith(".onnx"))

        sweep = ("sweep", "zoo:all", *WITH_FAULTY, "--workers", 1, "--fail-on-failure")
        driver = farm.start(*sweep, HF_ENDPOINT=hub.url)
        wait_for(lambda: len(downloads()) == 2 or driver.poll() is not None, "both downloads")
        assert "1/2" not in driver.err()
        (farm.folder / "gate").touch()
        assert driver.wait(timeout=200) == 0, driver.err()
        assert downloads() == ["first.onnx", "second.onnx"]

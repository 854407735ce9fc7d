import dataclasses
import errno
import json
import os

import pytest

import compiler
from farm.doctor import benchmarks, selftest
from farm.doctor.cases import elementwise
from farm.doctor.layers import LAYERS

GEMM = next(each for each in LAYERS if (each.name, each.precision) == ("gemm", "fp32"))
SMALL_GEMM = dataclasses.replace(GEMM, sizes=(20, 24, 16))


@pytest.fixture
def capsys(capfd):
    """For `cli`. Each check's process needs real file descriptors."""
    return capfd


@pytest.fixture
def report(cli, tmp_path, monkeypatch):
    """Runs the command on one case and on the given layers."""
    monkeypatch.setattr(selftest, "CASES", [elementwise])
    monkeypatch.setattr(selftest, "PRECISIONS", ["fp32"])

    def run(target, *layers):
        monkeypatch.setattr(benchmarks, "LAYERS", layers)
        printed = cli("doctor", "--report", "card.json", "--target", target)
        return printed, json.loads((tmp_path / "card.json").read_text())

    return run


def test_the_file_has_the_self_test_and_each_timed_candidate(report, monkeypatch, tmp_path):
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    monkeypatch.setenv("HF_TOKEN", "secret")
    printed, found = report("cpu", SMALL_GEMM)
    assert (printed.code, found["complete"], found["simulated"]) == (0, True, False)
    assert [each["state"] for each in found["self_test"]] == ["ok"]
    (layer,) = found["benchmarks"]
    assert layer["detail"] in printed.out and ", with" not in layer["detail"]
    configurations = [str(each["configurations"]) for each in layer["candidates"]]
    assert len(set(configurations)) == len(configurations) > 0
    assert all(each["tflops"] > 0 and each["problem"] is None for each in layer["candidates"])
    assert found["variables"]["HSA_OVERRIDE_GFX_VERSION"] == "11.0.0"
    assert "secret" not in str(found)
    assert [each.name for each in tmp_path.glob("card*")] == ["card.json"]


def test_a_crash_and_a_wrong_result_are_recorded_and_the_rest_goes_on(report, monkeypatch):
    run = compiler.Program.run

    def skewed(program, feed):
        is_victim = program.target.name == "cpu" and len(feed) == 1
        return [each * (1.01 if is_victim else 1) for each in run(program, feed)]

    monkeypatch.setattr(compiler.Program, "run", skewed)
    crashing = dataclasses.replace(GEMM, name="crashing", build=lambda *_: os.abort())
    printed, found = report("cpu", crashing, SMALL_GEMM)
    assert (printed.code, found["complete"]) == (1, True)
    assert "crashing fp32, gemm fp32" in printed.err
    crashed, wrong = found["benchmarks"]
    assert (crashed["detail"], crashed["candidates"]) == ("Aborted", [])
    assert wrong["candidates"][0]["problem"].startswith("output 'y'")


def test_the_configuration_that_crashes_is_named(report, monkeypatch):
    first, *_ = report("cpu", SMALL_GEMM)[1]["benchmarks"][0]["candidates"]
    monkeypatch.setattr(compiler.Program, "benchmark", lambda *_: os.abort())
    (layer,) = report("cpu", SMALL_GEMM)[1]["benchmarks"]
    assert layer["detail"] == f"Aborted, with {', '.join(first['configurations'])}"


def test_a_symbolic_link_is_written_through(report, tmp_path):
    (tmp_path / "card.json").symlink_to("elsewhere.json")
    report("cpu")
    assert (tmp_path / "card.json").is_symlink()
    assert json.loads((tmp_path / "elsewhere.json").read_text())["complete"]


def test_a_full_disk_leaves_the_earlier_file_and_no_draft(report, monkeypatch, tmp_path):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "card.json").write_text('"earlier"')
    monkeypatch.setattr(os, "fsync", fail)
    printed, found = report("cpu")
    assert (printed.code, found) == (2, "earlier")
    assert "cannot write card.json: No space left" in printed.err
    assert [each.name for each in tmp_path.glob("card*")] == ["card.json"]


def test_an_interrupted_run_leaves_what_it_has_found(report, monkeypatch, tmp_path):
    def interrupt(target):
        raise KeyboardInterrupt

    monkeypatch.setattr(benchmarks, "benchmarks", interrupt)
    _, found = report("cpu")
    assert (found["complete"], len(found["self_test"])) == (False, 1)


@pytest.mark.parametrize("path", ["absent/card.json", "."])
def test_a_file_that_cannot_be_written_is_refused_before_any_check(cli, path):
    printed = cli("doctor", "--report", path, "--target", "cpu")
    assert printed.code == 2
    assert f"cannot write {path}" in printed.err
    assert "elementwise" not in printed.out

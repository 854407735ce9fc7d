import itertools
import json
import os
import re
import subprocess
import sys
import time

import pytest

import compiler
from compiler.toolchains.sources import KERNELS, included_files
from farm.doctor import checks, selftest
from farm.doctor.cases import CASES, elementwise
from farm.doctor.findings import State, examine
from model_zoo import ZOO_REPO
from tests.compiler.checks import launches
from tests.compiler.gpus import standin
from tests.hub import serve_hub


def by_subject(findings):
    return {each["subject"]: (each["state"], each["detail"]) for each in findings}


@pytest.mark.slow
def test_it_names_what_it_finds(farm, tmp_path):
    rocm = standin.install(tmp_path / "rocm")
    (tmp_path / "zoo").mkdir()
    (tmp_path / "zoo/README.md").write_text("The zoo")
    with serve_hub({ZOO_REPO: tmp_path / "zoo"}) as hub:
        found = by_subject(farm.json("doctor", **rocm, HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="0"))
    assert found["AMD GPU"] == ("ok", "Stand-in gfx942 (simulated) (gfx942, 8 CUs), HIP 6.3.42134")
    for subject in ("Machine", "C compiler", "Simulator", "ROCm", "Cache", "Hub"):
        assert found[subject][0] == "ok", found[subject]
    assert "Ray 2." in found["Ray"][1]
    assert found["Database"][0] == "absent"
    assert not (tmp_path / "farm.db").exists()


@pytest.mark.slow
def test_it_says_how_to_mend_what_is_missing(farm, tmp_path):
    (tmp_path / "file").write_text("not a folder, and not a database " * 10)
    broken = {"CC": "no-cc", "CXX": "no-cxx", "ROCM_PATH": "/no/such/rocm"}
    broken |= {"FARM_CACHE": str(tmp_path / "file/cache"), "FARM_DB": str(tmp_path / "file")}
    with serve_hub({}) as hub:
        endpoint = hub.url.replace("://", "://user:secret@")
        printed = farm.run("doctor", **broken, HF_ENDPOINT=endpoint, HF_HUB_OFFLINE="0").out()
    for line in (
        r"problem +C compiler +CC names 'no-cc'",
        r"absent +Simulator +CXX names 'no-cxx'",
        r"absent +ROCm +cannot load hipRTC .* set ROCM_PATH",
        r"problem +Database +cannot use the database",
        r"problem +Cache +cannot write .* set FARM_CACHE",
        r"problem +Hub +cannot list .* HTTP 40\d: set HF_ENDPOINT",
    ):
        assert re.search(f"^{line}", printed, re.MULTILINE), printed
    assert "secret" not in printed
    farm.assert_no_process_is_left()


def test_a_look_that_crashes_or_hangs_is_a_finding():
    def crash():
        os.write(2, b"the driver gives up\n")
        os.abort()

    crashed, hung = examine("a", crash, 60), examine("b", lambda: time.sleep(60), 0.2)
    assert (crashed.state, crashed.detail) == (State.PROBLEM, "Aborted: the driver gives up")
    assert (hung.state, hung.detail) == (State.PROBLEM, "no answer in 0.2 s")


def test_a_card_on_the_bus_is_told_from_its_vendors_other_devices(tmp_path):
    for name, vendor, kind in (("audio", "0x1002", "0x040300"), ("gpu", "0x10de", "0x030200")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "vendor").write_text(f"{vendor}\n")
        (tmp_path / name / "class").write_text(f"{kind}\n")
    assert checks.has_card_on_bus("0x10de", tmp_path)
    assert not checks.has_card_on_bus("0x1002", tmp_path)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--target", "cpu"], "--target goes with --self-test"),
        (["--report", "card.json", "--target", "cuda:sm_90"], "cannot test cuda:sm_90"),
        (["--self-test", "--target", "tpu"], "unknown target 'tpu'"),
        (["--self-test", "--target", "cuda:sm_90"], "cannot test cuda:sm_90"),
    ],
)
def test_a_wrong_target_is_one_line(cli, arguments, words):
    printed = cli("doctor", *arguments)
    assert (printed.code, printed.out) == (2, "")
    assert words in printed.err


def test_the_self_test_notices_a_wrong_answer(monkeypatch):
    run = compiler.Program.run

    def skewed(program, feed):
        return [each * (1.01 if program.target.name == "cpu" else 1) for each in run(program, feed)]

    assert selftest.check(elementwise(), "cpu", "fp32")[0] is State.OK
    monkeypatch.setattr(compiler.Program, "run", skewed)
    state, detail = selftest.check(elementwise(), "cpu", "fp32")
    assert (state, detail.split()[:2]) == (State.PROBLEM, ["output", "'gated'"])


@pytest.mark.slow
def test_the_cases_use_every_template():
    used = set()
    for card, precision in itertools.product(("gfx942", "sm_80", "sm_90"), ("fp32", "fp16")):
        for make in CASES:
            for launch in launches(make().model, precision, card):
                used |= included_files(launch.kernel.source).keys()
    templates = {str(path.relative_to(KERNELS)) for path in (KERNELS / "gpu").rglob("*.h")}
    assert templates - used == {"gpu/attention/warp_specialized.h"}


# The simulator runs all the cases on this card in tests/compiler/gpus.
WITH_TWO_CASES = """
import sys
from farm import cli
from farm.doctor import cases, selftest

selftest.CASES = (cases.attention, cases.elementwise)
sys.exit(cli.main())
"""


@pytest.mark.slow
def test_the_self_test_goes_on_after_a_fault_and_names_what_failed(farm, tmp_path):
    rocm = standin.install(tmp_path / "rocm") | {"STANDIN_CARDS": "gfx1201"}
    arguments = ("doctor", "--self-test", "--target", "hip", "--format", "json")
    done = subprocess.run(
        [sys.executable, "-c", WITH_TWO_CASES, *arguments],
        env=farm.environment | rocm | {"STANDIN_FAULT": "attention"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1, done.stderr
    found = by_subject(json.loads(done.stdout))
    failed = {subject: detail for subject, (state, detail) in found.items() if state != "ok"}
    assert len(found) == 1 + 2 * 2
    assert list(failed) == ["attention fp32", "attention fp16"]
    assert all("Memory access fault by GPU" in detail for detail in failed.values())

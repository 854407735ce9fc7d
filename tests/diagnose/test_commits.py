from pathlib import Path

import pytest

from tests.diagnose.repository import git, make_history


def command(commits, flags=""):
    return f"bisect chain.onnx --engine engine.py --precision fp32 --good {commits[0]} {flags}"


@pytest.mark.parametrize(
    ("fault", "flags", "kind"),
    [
        ("y = y * 2", "", "status"),
        # An error that has grown, and is still under the limit of a pass.
        pytest.param("y = y * 1.00001", "", "accuracy", marks=pytest.mark.slow),
        pytest.param("time.sleep(0.25)", "--kind speed", "latency", marks=pytest.mark.slow),
    ],
)
def test_the_guilty_commit_is_named_and_the_repository_untouched(farm, fault, flags, kind):
    commits = make_history("", "", fault, fault, fault)
    Path("engine.py").write_text("work in progress")
    before = git("status", "--short", "engine.py"), git("for-each-ref"), git("worktree", "list")
    found = farm(command(commits, flags))
    assert (found["commit"], found["kind"]) == (commits[2], kind)
    assert Path("engine.py").read_text() == "work in progress"
    assert before == (
        git("status", "--short", "engine.py"),
        git("for-each-ref"),
        git("worktree", "list"),
    )


@pytest.mark.slow
def test_a_commit_that_fails_otherwise_is_not_blamed(farm):
    commits = make_history("", "syntax error", "y = y * 2")
    found = farm(command(commits), code=1)
    assert found["commit"] is None
    assert {each["sha"] for each in found["candidates"]} == set(commits[1:])


@pytest.mark.slow
def test_ends_that_agree_leave_nothing_to_bisect(farm):
    assert "nothing to bisect" in farm(command(make_history("", ""), "--kind status"), code=1)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--good HEAD --bad HEAD~1", "not later"),
        ("--good nowhere", "has the commit 'nowhere'"),
        ("--good HEAD~1 --kind status,latency", "one kind"),
        ("--passes", "own compiler"),
        ("--passes --good HEAD", "either"),
        ("", "either"),
    ],
)
def test_wrong_usage(farm, flags, complaint):
    make_history("", "")
    assert complaint in farm(f"bisect chain.onnx --engine engine.py {flags}", code=2)


@pytest.mark.slow
def test_an_engine_may_lie_in_any_folder_of_its_repository(farm):
    Path("tools").mkdir()
    commits = make_history("", "y = y * 2", "y = y * 2", file="tools/engine.py")
    found = farm(f"bisect chain.onnx --engine tools/engine.py --precision fp32 --good {commits[0]}")
    assert found["commit"] == commits[1]

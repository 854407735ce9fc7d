import subprocess

import pytest

from farm import provenance


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """A file that a checkout tracks on the branch `topic`, outside any CI."""
    for name in (*provenance.BRANCH_VARIABLES, "GIT_DIR", "GIT_INDEX_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "checkout" / "engine.py").parent.mkdir()
    file.touch()
    for arguments in (["init", "-qb", "topic"], ["add", file.name]):
        subprocess.run(["git", *arguments], cwd=file.parent, check=True)
    return file


@pytest.mark.parametrize(
    ("variables", "branch"),
    [
        ({}, "topic"),
        ({"GITHUB_HEAD_REF": "fix/conv", "GITHUB_REF_NAME": "7/merge"}, "fix/conv"),
        ({"GITHUB_HEAD_REF": "", "GITHUB_REF_NAME": "main"}, "main"),
        ({"BUILD_SOURCEBRANCH": "refs/heads/release/2"}, "release/2"),
        ({"GIT_BRANCH": "origin/main"}, "main"),
    ],
)
def test_the_branch_comes_from_ci_or_else_from_git(engine, monkeypatch, variables, branch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert provenance.branch_of(engine) == branch


def test_code_outside_any_checkout_has_no_branch(engine, tmp_path):
    assert provenance.branch_of(tmp_path / "elsewhere.py") is None

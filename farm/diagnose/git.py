"""Asking git."""

import os
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from farm.errors import UsageError

Answer: TypeAlias = subprocess.CompletedProcess[str]

# Inside a git hook these are set, and would aim every command at the user's repository.
_REDIRECTIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def environment() -> dict[str, str]:
    """This process's, but such that git works on the repository that it is started in."""
    return {name: value for name, value in os.environ.items() if name not in _REDIRECTIONS}


def git(folder: Path, *arguments: str) -> Answer:
    command = ["git", "-C", str(folder), *arguments]
    try:
        return subprocess.run(
            command, capture_output=True, errors="surrogateescape", env=environment()
        )
    except FileNotFoundError:
        raise UsageError("this needs git, which is not on the PATH") from None


def resolve(repository: Path, revision: str) -> str:
    found = git(repository, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    if found.returncode:
        raise UsageError(f"no git repository at {repository} has the commit {revision!r}")
    return found.stdout.strip()


def repository_with(revision: str, folders: Sequence[Path]) -> Path:
    """The first of `folders` that lies in a repository with that revision; else the last."""
    for folder in folders[:-1]:
        with suppress(UsageError):
            resolve(folder, revision)
            return folder
    return folders[-1]


def lineage(revision: str) -> list[str]:
    """A revision of the repository here, or of the farm's own, and its ancestors. Newest first."""
    with suppress(UsageError):
        repository = repository_with(revision, [Path.cwd(), Path(__file__).parent])
        return git(repository, "rev-list", resolve(repository, revision), "--").stdout.split()
    return []

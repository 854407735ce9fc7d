"""Which code a run tested."""

import json
import os
import platform
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

DISTRIBUTION = "onnx-zoo-farm"
_LIBRARIES = ("numpy", "onnx", "onnxruntime", "ray", "hip-python", "cuda-bindings")

# A CI job usually has a detached HEAD. In a pull request, the source branch comes first.
BRANCH_VARIABLES = (
    "GITHUB_HEAD_REF",
    "GITHUB_REF_NAME",
    "CI_MERGE_REQUEST_SOURCE_BRANCH_NAME",  # GitLab
    "CI_COMMIT_BRANCH",
    "CI_COMMIT_REF_NAME",
    "BUILDKITE_BRANCH",
    "CIRCLE_BRANCH",
    "SYSTEM_PULLREQUEST_SOURCEBRANCH",  # Azure Pipelines
    "BUILD_SOURCEBRANCH",
    "CHANGE_BRANCH",  # Jenkins
    "BRANCH_NAME",
    "GIT_BRANCH",
)


@dataclass(frozen=True)
class Revision:
    commit: str | None
    dirty: bool | None = None


def package_version() -> str:
    try:
        return metadata.version(DISTRIBUTION)
    except metadata.PackageNotFoundError:
        return "unknown"


def versions() -> dict[str, str]:
    found = {DISTRIBUTION: package_version(), "python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found | {"system": f"{platform.system()} {platform.release()}"}


def revision_of(file: Path, distribution: str) -> Revision:
    """The checkout that tracks `file`; else the commit that pip installed; else the release."""
    # Being inside a checkout is not enough: a virtual environment often is, of another project.
    if _git(file.parent, "ls-files", "--", file.name):
        changes = _git(file.parent, "status", "--porcelain", "--untracked-files=no")
        return Revision(_git(file.parent, "rev-parse", "HEAD"), bool(changes))
    try:
        installed = metadata.distribution(distribution)
    except metadata.PackageNotFoundError:
        return Revision(None)
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if commit := origin.get("vcs_info", {}).get("commit_id"):
        return Revision(commit, dirty=False)
    return Revision(f"v{installed.version}")


def branch_of(file: Path) -> str | None:
    """The branch that CI names; else that of the checkout that tracks `file`, or of this folder."""
    for variable in BRANCH_VARIABLES:
        if name := os.environ.get(variable, "").strip():
            return branch_name(name)
    folder = file.parent if _git(file.parent, "ls-files", "--", file.name) else Path()
    return _git(folder, "branch", "--show-current") or None


def branch_name(ref: str) -> str:
    """`main` for `refs/heads/main`, `origin/main` and `refs/remotes/origin/main`."""
    return re.sub(r"^(refs/heads/)?((refs/)?(remotes/)?origin/)?", "", ref)


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", check=True, timeout=60
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()

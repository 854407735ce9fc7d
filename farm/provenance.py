"""Which code a run tested."""

import json
import platform
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

DISTRIBUTION = "onnx-zoo-farm"
_LIBRARIES = ("numpy", "onnx", "onnxruntime", "ray", "hip-python", "cuda-bindings")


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


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, errors="replace", check=True, timeout=60
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip()

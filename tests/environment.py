"""What tests need from the machine. Outside CI a missing thing skips; in CI it fails."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = Path(os.environ.get("FARM_TEST_DATA", ROOT.parent / "shared"))


def need(present, what):
    if present:
        return
    if os.environ.get("CI"):
        pytest.fail(f"CI needs {what}")
    pytest.skip(f"needs {what}")


def zoo_data(relative=""):
    """A path in the folder of third-party zoo models, which the project does not hold."""
    path = SHARED / "zoo" / relative
    need(path.exists(), f"the zoo's files at {path} (FARM_TEST_DATA names their parent)")
    return path

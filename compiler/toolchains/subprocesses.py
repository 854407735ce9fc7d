"""Runs a compiler library in a process of its own, because threads take turns inside it."""

import os
import subprocess
import sys
from collections.abc import Sequence


def run_script(
    script: str, arguments: Sequence[str], stdin: bytes
) -> subprocess.CompletedProcess[bytes]:
    """The script sees the packages that this process sees."""
    return subprocess.run(
        [sys.executable, "-P", script, *arguments],
        input=stdin,
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
    )

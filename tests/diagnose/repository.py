"""A git repository whose commits are versions of an engine."""

import subprocess
from pathlib import Path

ENGINE = """
import time
from types import SimpleNamespace
from tests.diagnose.engines import sound

def prepare(model, device):
    inner = sound.prepare(model, device)
    def run(given):
        y, = inner.run(given)
        {fault}
        return [y]
    return SimpleNamespace(run=run)
"""


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    command = ["git", *identity, "-c", "commit.gpgsign=false", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def make_history(*faults, file="engine.py"):
    """A repository here with a commit of the engine for each fault."""
    git("init")
    commits = []
    for number, fault in enumerate(faults):
        Path(file).write_text(ENGINE.format(fault=fault))
        git("add", file)
        git("commit", "--allow-empty", "-m", f"Change {number}")
        commits.append(git("rev-parse", "HEAD"))
    return commits

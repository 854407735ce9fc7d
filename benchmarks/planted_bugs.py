"""Plant a wrong answer in a pass and then a crash in a kernel, and time finding each.

python benchmarks/planted_bugs.py FOLDER

The bugs go into a copy of the project, in a git repository of its own under FOLDER. Exits 1 unless
triage gives one group with the bug's operator, bisect names the pass and the commit, and reduce
leaves at most five nodes.
"""

import argparse
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ["compiler", "farm", "kernels", "model_zoo", "reports"]
MODEL = "starter:densenet121"


@dataclass(frozen=True)
class Bug:
    subject: str
    file: str
    pattern: str
    replacement: str
    guilty_pass: str | None
    operator: str


BUGS = [
    Bug(
        "Merge a shift into the bias",
        "compiler/passes/weights.py",
        r"b\.add\(biased\[1\], pair\[1\]\)",
        "b.sub(biased[1], pair[1])",
        "fold_into_weights",
        "Add",
    ),
    Bug(
        "Tune 3x3 convolutions",
        "kernels/cpu/winograd.h",
        r"void run_winograd\([^)]*\) \{",
        r"\g<0>\n  *(volatile int *)0 = 0;",
        None,
        "Conv",
    ),
]


class Project:
    def __init__(self, folder):
        self.path = folder / "project"
        self.environment = os.environ | {"FARM_CACHE": str(folder / "cache")}
        self.environment.pop("FARM_DB", None)
        for name in PACKAGES:
            litter = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, self.path / name, ignore=litter)
        shutil.copy(ROOT / ".gitignore", self.path)
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        command = ["git", "-c", "user.name=farm", "-c", "user.email=farm@example.invalid"]
        return subprocess.check_output([*command, *arguments], cwd=self.path, text=True).strip()

    def commit(self, subject):
        self.git("add", *PACKAGES, ".gitignore")
        self.git("commit", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "HEAD")

    def plant(self, bug):
        """Among six harmless commits."""
        file = self.path / bug.file
        text, count = re.subn(bug.pattern, bug.replacement, file.read_text(), count=1)
        if not count:
            sys.exit(f"{bug.file} has changed: give this benchmark another place for its bug")
        for number in range(7):
            if number == 4:
                file.write_text(text)
                guilty = self.commit(bug.subject)
            else:
                self.commit(f"Harmless change {number}")
        return guilty

    def farm(self, *arguments):
        start, processor = time.perf_counter(), processor_seconds()
        command = [sys.executable, "-m", "farm", *arguments, "--format", "json"]
        done = subprocess.run(
            command, cwd=self.path, env=self.environment, capture_output=True, text=True
        )
        if not done.stdout:
            sys.exit(done.stderr)
        times = (
            f"{time.perf_counter() - start:5.0f} s, {processor_seconds() - processor:4.0f} s cpu"
        )
        print(f"{times}  farm {' '.join(arguments)}", flush=True)
        return json.loads(done.stdout)


def processor_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def hunt(project, bug):
    good = project.git("rev-parse", "HEAD")
    guilty = project.plant(bug)
    on_cpu = [MODEL, "--target", "cpu"]
    project.farm("sweep", *on_cpu)
    groups = project.farm("triage")
    reduced = project.farm("reduce", *on_cpu, "-o", f"../case-{guilty[:7]}")
    found_pass = project.farm("bisect", *on_cpu, "--passes")["pass"]
    found_commit = project.farm("bisect", *on_cpu, "--good", good[:10])["commit"]
    project.git("revert", "--no-edit", guilty)

    operators = [group["operator"] for group in groups]
    checks = {
        f"triage: {[group['pattern'] for group in groups]}": operators == [bug.operator],
        f"reduce: {reduced['operators']} in {reduced['trials']} trials": reduced["nodes"] <= 5,
        f"pass: {found_pass}": found_pass == bug.guilty_pass,
        f"commit: {found_commit}": found_commit == guilty,
    }
    for finding, right in checks.items():
        print(f"{'right' if right else 'WRONG'}  {finding}", flush=True)
    return all(checks.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="One that does not exist yet.")
    folder = parser.parse_args().folder.absolute()
    if folder.exists():
        parser.error(f"{folder} exists")
    project = Project(folder)
    project.commit("Start from a sound compiler")
    project.farm("sweep", MODEL, "--target", "cpu")
    outcomes = [hunt(project, bug) for bug in BUGS]
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()

"""Shows which kernels, launch plans and compiled binaries differ between two commits.

    python benchmarks/kernel_diff.py BASE [NEW] --models starter cases/ model.onnx

Each commit's own compiler lowers every model, for each target and precision. Without NEW, the
working tree is compared with BASE. Where two kernels differ in their source or their headers, each
is built alone and their machine code is compared, so a renaming is no difference. No GPU is needed,
only the toolchains. The exit status is 1 if a launch plan or any machine code differs.

Building takes nearly all the time, and `--build 0.1` builds only a repeatable tenth of the kernels.
What a commit produced is kept in `--work`, so a second comparison with it is quick.
"""

import argparse
import difflib
import io
import itertools
import json
import os
import random
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import model_zoo

ROOT = Path(__file__).resolve().parent.parent
SNAPSHOT = "benchmarks/kernel_snapshot.py"
TARGETS = "cpu,cuda:sm_90,hip:gfx942,hip:gfx1201"


@dataclass(frozen=True)
class Case:
    name: str
    path: str
    sha256: str
    target: str
    precision: str

    def __str__(self):
        return f"{self.name} {self.target} {self.precision}"

    @property
    def key(self):
        return f"{self.sha256[:20]}-{self.target.replace(':', '-')}-{self.precision}"


class Side:
    """One version of the compiler, which runs in a process of its own."""

    def __init__(self, commit, work, scratch):
        self._code = work / "code"
        self._code.mkdir(parents=True, exist_ok=True)
        if commit:
            commit = git("rev-parse", "--verify", f"{commit}^{{commit}}").decode().strip()
            tree, self._snapshots = scratch / commit, work / commit
            with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as archive:
                archive.extractall(tree, filter="data")
        else:
            tree, self._snapshots = ROOT, scratch / "working-tree"
        if not (tree / SNAPSHOT).exists():
            sys.exit(f"{commit} is too old to compare: it has no {SNAPSHOT}")
        self._snapshots.mkdir(exist_ok=True)
        self._process = subprocess.Popen(
            [sys.executable, SNAPSHOT],
            cwd=tree,
            env=os.environ | {"PYTHONPATH": str(tree)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def snapshot(self, case):
        request = {"model": case.path, "target": case.target, "precision": case.precision}
        return self._answer(self._snapshots / case.key, request)

    def machine_code(self, target, kernel):
        request = {"target": target, "source": kernel["source"]}
        return self._answer(self._code / kernel["fingerprint"], request)

    def close(self):
        self._process.communicate()

    def _answer(self, file, request):
        if not file.exists():
            print(json.dumps(request), file=self._process.stdin, flush=True)
            if not (answer := self._process.stdout.readline()):
                sys.exit("the compiler's process died; its error is above")
            file.write_text(answer)
        return json.loads(file.read_text())


def git(*arguments):
    done = subprocess.run(["git", *arguments], cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def print_diff(old, new, most=40):
    lines = difflib.unified_diff(old.splitlines(), new.splitlines(), lineterm="", n=1)
    for line in itertools.islice(lines, 2, 2 + most):
        print(f"    {line}")


def compare(case, base, new, args):
    """Prints what differs in one case, and counts the outcomes."""
    before, after = base.snapshot(case), new.snapshot(case)
    if before["plan"] != after["plan"]:
        print(f"{case}: the launch plans differ")
        if args.show:
            print_diff(*(json.dumps(each["plan"], indent=1) for each in (before, after)))
        return Counter({"launch plans differ": 1})
    counts = Counter({"launch plans are the same": 1})
    for pair in dict.fromkeys(zip(before["launched"], after["launched"], strict=True)):
        old, now = before["kernels"][pair[0]], after["kernels"][pair[1]]
        if old["fingerprint"] == now["fingerprint"]:
            counts["kernels have the same source and headers"] += 1
        elif random.Random(old["fingerprint"]).random() >= args.build:
            counts["kernels differ in their text, and were not built"] += 1
            if args.show:
                print_diff(old["source"], now["source"])
        elif base.machine_code(case.target, old) == new.machine_code(case.target, now):
            counts["kernels differ in their text, and have the same machine code"] += 1
        else:
            counts["kernels differ"] += 1
            print(f"{case}: {pair[0]} and {pair[1]} differ")
            if args.show:
                print_diff(old["source"], now["source"])
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("base", help="a commit")
    parser.add_argument("new", nargs="?", help="a commit; by default, the working tree")
    parser.add_argument("--models", nargs="+", default=["starter"], help="as for `farm sweep`")
    parser.add_argument("--targets", default=TARGETS)
    parser.add_argument("--precisions", default="fp32,fp16")
    parser.add_argument("--work", type=Path, default=ROOT / "build" / "kernel-diff")
    parser.add_argument(
        "--build", type=float, default=1, help="the share of the changed kernels to build, 0 to 1"
    )
    parser.add_argument("--show", action="store_true", help="print the lines that differ")
    args = parser.parse_args()

    counts = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        base, new = (
            Side(each, args.work.resolve(), Path(scratch)) for each in (args.base, args.new)
        )
        for ref in model_zoo.resolve(args.models):
            with model_zoo.fetch(ref) as model:
                for each in itertools.product(args.targets.split(","), args.precisions.split(",")):
                    case = Case(ref.name, str(model.path.resolve()), model.sha256, *each)
                    counts += compare(case, base, new, args)
                    sys.stdout.flush()
        base.close()
        new.close()
    for outcome, count in sorted(counts.items()):
        print(f"{count:6} {outcome}")
    sys.exit(bool(counts["launch plans differ"] or counts["kernels differ"]))


if __name__ == "__main__":
    main()

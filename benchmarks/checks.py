"""Measures `farm check` as a detector, on real timings.

    python benchmarks/checks.py [--checks N]
    python benchmarks/checks.py --lost-pass PASS MODEL

The engine, in a repository of its own, wraps ONNX Runtime and tells no hash of its code, so every
job is timed. One commit makes one of three models do 10% more work, and another wrong. Then the
unchanged code is checked N times. Exits 1 unless the first check names exactly those two models,
and at most one in twenty of the others raises an alarm.

With --lost-pass, it checks a copy of this project in which that pass is disabled.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from planted_bugs import Project

ROOT = Path(__file__).resolve().parent.parent
WIDTHS = {"steady": 128, "slowed": 256, "spoilt": 192}

ENGINE = """
import onnxruntime

SLOWED, SPOILT = {slowed!r}, {spoilt!r}


def compile(request):
    return Program(request.path)


class Program:
    def __init__(self, path):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.repeats = 11 if path.stem == SLOWED else 10
        self.scale = 1.05 if path.stem == SPOILT else 1

    def run(self, feed):
        for _ in range(self.repeats):
            (y,) = self.session.run(None, feed)
        return [y * self.scale]
"""


def write_model(path: Path, width: int) -> None:
    weights = np.random.default_rng(0).normal(0, width**-0.5, (width, width)).astype(np.float32)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["h"]), helper.make_node("Tanh", ["h"], ["y"])]
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [64, width]) for n in "xy")
    graph = helper.make_graph(nodes, "layer", [x], [y], [numpy_helper.from_array(weights, "w")])
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)


def commit(repository: Path, slowed: str | None, spoilt: str | None) -> None:
    (repository / "engine.py").write_text(ENGINE.format(slowed=slowed, spoilt=spoilt))
    git = ["git", "-c", "user.name=farm", "-c", "user.email=farm@example.invalid"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Change the engine"]):
        subprocess.run([*git, *arguments], cwd=repository, check=True)


def check(repository: Path, base: str) -> dict:
    command = [sys.executable, "-m", "farm", "check", "../models", "--base", base, "--force-timing"]
    command += ["--engine", "engine.py", "--precision", "fp32", "--format", "json"]
    environment = os.environ | {"FARM_CACHE": str(repository.parent / "cache")}
    environment["PYTHONPATH"] = str(ROOT)
    start = time.perf_counter()
    done = subprocess.run(command, cwd=repository, env=environment, capture_output=True, text=True)
    if not done.stdout:
        sys.exit(done.stderr)
    found = json.loads(done.stdout)
    jobs = [
        f"{job['model']} {job['result']}"
        + (f" ({t['ratio'] - 1:+.1%}, {t['rounds']} rounds)" if (t := job["timing"]) else "")
        for job in found["jobs"]
    ]
    seconds, load = time.perf_counter() - start, os.getloadavg()[0]
    print(f"{seconds:4.0f} s, load {load:4.1f}: {'; '.join(jobs)}", flush=True)
    return found


def lose_pass(name: str, model: str) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        project = Project(Path(scratch))
        project.commit("Start from a sound compiler")
        file = project.path / "compiler/passes/__init__.py"
        text = file.read_text()
        if f"    {name},\n" not in text:
            sys.exit(f"{name} is not in the list of passes")
        file.write_text("".join(text.rsplit(f"    {name},\n", 1)))
        command = [sys.executable, "-m", "farm", "check", model, "--base", "main"]
        command += ["--target", "cpu", "--precision", "fp32", "--cores", "1"]
        done = subprocess.run(command, cwd=project.path, env=project.environment)
    return done.returncode != 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--checks", type=int, default=20)
    parser.add_argument("--lost-pass", nargs=2, metavar=("PASS", "MODEL"))
    options = parser.parse_args()
    if options.lost_pass:
        sys.exit(lose_pass(*options.lost_pass))
    checks = options.checks
    with tempfile.TemporaryDirectory() as scratch:
        repository, models = Path(scratch, "repository"), Path(scratch, "models")
        repository.mkdir()
        models.mkdir()
        for name, width in WIDTHS.items():
            write_model(models / f"{name}.onnx", width)
        commit(repository, None, None)
        commit(repository, "slowed", "spoilt")
        named = {(r["model"], r["kind"]) for r in check(repository, "HEAD~")["regressions"]}
        commit(repository, None, None)
        unchanged = [check(repository, "HEAD") for _ in range(checks)]
    alarms = sum(bool(found["regressions"]) for found in unchanged)
    speeds = Counter(job["timing"]["speed"] for found in unchanged for job in found["jobs"])
    print(f"The changed commit: {sorted(named)}")
    print(f"Unchanged code: {alarms} alarms in {checks} checks; jobs {dict(speeds)}")
    sys.exit(named != {("slowed", "latency"), ("spoilt", "status")} or alarms > checks / 20)


if __name__ == "__main__":
    main()

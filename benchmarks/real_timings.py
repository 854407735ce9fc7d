"""The regression gate on this machine's real timings: unchanged code, then a 2x slowdown.

python benchmarks/real_timings.py FOLDER [--sweeps 10]

Four small models are swept repeatedly with this project's compiler, and with an `onnx.backend`
engine that wraps it. In one more sweep, the wrapper computes one model twice in every call. The
sweeps are kept in FOLDER, so a second run only repeats the analysis.

A wrapped engine reports no hash of its code. Its timings are therefore replayed under each set of
labels that a farm may have: with or without a hash, and with one commit or a new one per sweep.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from farm.history import History
from farm.importing import read_runs
from farm.store import Store

Rows = list[dict[str, Any]]

SLOWED = "mlp-wide"
# The operator, the shape of the input, and the shape of each layer's weights.
MODELS = {
    "mlp-narrow": ("MatMul", (64, 256), (256, 256)),
    "mlp-wide": ("MatMul", (128, 512), (512, 512)),
    "conv-large-image": ("Conv", (1, 16, 112, 112), (16, 16, 3, 3)),
    "conv-small-image": ("Conv", (1, 64, 28, 28), (64, 64, 3, 3)),
}
WRAPPER = """
import os
from compiler.backend import Backend

class Repeated:
    def __init__(self, model, device):
        self.prepared = Backend.prepare(model, device)
        self.repeats = 2 if model.graph.name == os.environ["SLOWED"] else 1

    def run(self, inputs):
        return [self.prepared.run(inputs) for _ in range(self.repeats)][-1]

prepare = Repeated
"""


def write_model(name: str, folder: Path, layers: int = 3) -> None:
    operator, input_shape, weight_shape = MODELS[name]
    random = np.random.default_rng(0)
    nodes, weights = [], []
    for layer in range(layers):
        values = random.normal(0, 0.06, weight_shape).astype(np.float32)
        weights.append(numpy_helper.from_array(values, f"w{layer}"))
        nodes.append(helper.make_node(operator, [f"x{layer}", f"w{layer}"], [f"y{layer}"]))
        nodes.append(helper.make_node("Relu", [f"y{layer}"], [f"x{layer + 1}"]))
    first = helper.make_tensor_value_info("x0", TensorProto.FLOAT, input_shape)
    last = helper.make_tensor_value_info(f"x{layers}", TensorProto.FLOAT, [None] * len(input_shape))
    graph = helper.make_graph(nodes, name, [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, folder / f"{name}.onnx")


def sweep(folder: Path, name: str, engine: str, slowed: str = "") -> Rows:
    """The rows of one sweep, which runs unless its rows are in `folder` already."""
    saved = folder / f"{name}.json"
    if not saved.exists():
        command = [sys.executable, "-m", "farm", "sweep", "models", "--run", name]
        command += ["--engine", engine, "--target", "cpu", "--precision", "fp32"]
        command += ["--cores", "1", "--workers", "1", "--format", "json"]
        environment = os.environ | {"SLOWED": slowed}
        saved.write_bytes(subprocess.check_output(command, cwd=folder, env=environment))
    return json.loads(saved.read_text())


def labelled(rows: Rows, *, hashes: bool, commits: bool) -> Rows:
    def labels(row: dict[str, Any]) -> dict[str, Any]:
        planted = row["run"] == "planted"
        code = row["code_hash"] or ("new" if planted and row["model"] == SLOWED else "old")
        commit = row["run"] if commits or planted else "unchanged"
        return {"code_hash": code if hashes else None, "commit": commit, "dirty": False}

    return [row | labels(row) for row in rows]


def replay(rows: Rows) -> tuple[int, bool]:
    """The false alarms in the reports after each sweep, and whether the slowdown was found."""
    with tempfile.TemporaryDirectory() as scratch, Store.open(f"{scratch}/farm.db") as store:
        file = Path(scratch, "rows.json")
        file.write_text(json.dumps(rows))
        store.import_runs(read_runs([file]))
        history = History(store)
        found = {
            (change.series.model, change.kind, change.first_changed.name)
            for run in history.runs
            for since in (None, history.runs[0].name)
            for change in history.report(since, run.name).regressions
        }
    planted = (SLOWED, "latency", "planted")
    return len(found - {planted}), planted in found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sweeps", type=int, default=10)
    options = parser.parse_args()
    folder = options.folder.absolute()
    (folder / "models").mkdir(parents=True, exist_ok=True)
    (folder / "wrapper.py").write_text(WRAPPER)
    for name in MODELS:
        write_model(name, folder / "models")

    own: Rows = []
    wrapped: Rows = []
    for number in range(options.sweeps):
        own += sweep(folder, f"own-{number}", "compiler")
        wrapped += sweep(folder, f"wrapped-{number}", "wrapper.py")
    wrapped += sweep(folder, "planted", "wrapper.py", SLOWED)

    for name in MODELS:
        times = [row["latency_ms"] for row in own if row["model"] == name]
        print(f"{name}: {min(times):.3g} to {max(times):.3g} ms with unchanged code")
    print(f"{'engine':<10}{'code hash':<11}{'commits':<9}{'false alarms':<14}2x found at once")
    for engine, rows, hashes in ("compiler", own, True), *(("wrapper", wrapped, h) for h in (1, 0)):
        for commits in (False, True):
            alarms, found = replay(labelled(rows, hashes=bool(hashes), commits=commits))
            cells = f"{engine:<10}{'yes' if hashes else 'no':<11}{'many' if commits else 'one':<9}"
            print(f"{cells}{alarms:<14}{'-' if rows is own else 'yes' if found else 'NO'}")


if __name__ == "__main__":
    main()

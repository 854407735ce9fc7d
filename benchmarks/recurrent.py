"""LSTM and GRU layers of several sizes on the CPU, beside ONNX Runtime, timed as in `cpu.py`.

python -m benchmarks.recurrent [--threads N]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import cpu

GATES = {"LSTM": 4, "GRU": 3}
SIZES = [(500, 1, 8, 1), (200, 1, 64, 1), (100, 1, 256, 2), (128, 1, 650, 1), (50, 16, 128, 2)]
"""Steps, batch, hidden size and directions."""


def layer(kind: str, batch: int, hidden: int, directions: int) -> onnx.ModelProto:
    random, width = np.random.default_rng(0), GATES[kind] * hidden
    shapes = {"w": (width, hidden), "r": (width, hidden), "b": (2 * width,)}
    weights = [
        numpy_helper.from_array(np.float32(random.normal(0, hidden**-0.5, (directions, *s))), name)
        for name, s in shapes.items()
    ]
    attributes = {"linear_before_reset": 1} if kind == "GRU" else {}
    attributes["direction"] = "bidirectional" if directions == 2 else "forward"
    node = helper.make_node(kind, ["x", *shapes], ["y"], hidden_size=hidden, **attributes)
    x = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["steps", batch, hidden])
    graph = helper.make_graph(
        [node], kind, [x], [helper.make_empty_tensor_value_info("y")], weights
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, default=1)
    threads, ratios = parser.parse_args().threads, []
    cpu.print_heading(threads)
    for kind in GATES:
        for steps, batch, hidden, directions in SIZES:
            x = np.random.default_rng(1).standard_normal((steps, batch, hidden), np.float32)
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "layer.onnx")
                onnx.save(layer(kind, batch, hidden, directions), path)
                name = f"{kind} {directions} x {hidden}, {steps} steps, batch {batch}"
                ratios.append(cpu.report(name, cpu.Case(path, {"x": x}, "cpu", threads, folder)))
    cpu.print_mean(ratios)


if __name__ == "__main__":
    main()

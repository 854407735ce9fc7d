"""The peak memory of compiling and running a model with large external data, over its weights.

    python benchmarks/large_weights.py [--target cpu] [--gigabytes 2.2]

The model is a chain of matrix products, once for each way to store its weights. Memory is the
host's, beyond what the process held before it compiled.
"""

import argparse
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper

import compiler

WIDTH = 4096
LAYERS = {
    "fp32": (np.float32, "{y} = MatMul({x}, {w})"),
    "fp16": (np.float16, "{y}w = Cast<to = 1>({w}) {y} = MatMul({x}, {y}w)"),
    "int8, QDQ": (
        np.int8,
        "{y}q = QuantizeLinear({x}, step) {y}x = DequantizeLinear({y}q, step)"
        " {y}w = DequantizeLinear({w}, step) {y} = MatMul({y}x, {y}w)",
    ),
    "int8, weights only": (np.int8, "{y}w = DequantizeLinear({w}, step) {y} = MatMul({x}, {y}w)"),
}


def write(path: Path, kind: str, gigabytes: float) -> int:
    """Returns the bytes of the weights."""
    dtype, layer = LAYERS[kind]
    count = round(gigabytes * 1e9 / WIDTH**2 / np.dtype(dtype).itemsize)
    body = "\n".join(layer.format(x=f"t{i}", w=f"w{i}", y=f"t{i + 1}") for i in range(count))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> chain (float[1, {WIDTH}] t0) => (t{count})'
        f" <float step = {{0.01}}> {{ {body} }}"
    )
    draw = np.random.default_rng(0).integers
    with path.with_name("weights.bin").open("wb") as file:
        for i in range(count):
            weights = draw(-3, 4, (WIDTH, WIDTH), np.int8).astype(dtype)
            tensor = model.graph.initializer.add(name=f"w{i}", dims=weights.shape)
            tensor.data_type = helper.np_dtype_to_tensor_dtype(weights.dtype)
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": "weights.bin", "offset": file.tell(), "length": weights.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            weights.tofile(file)
        onnx.save(model, path)
        return file.tell()


def added_bytes(path: Path, target: str) -> int:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    compiler.compile(path, target).run({"t0": np.zeros((1, WIDTH), np.float32)})
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--gigabytes", type=float, default=2.2)
    arguments, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool,
    ):
        path = Path(folder, "model.onnx")
        for kind in LAYERS:
            size = pool.submit(write, path, kind, arguments.gigabytes).result()
            peak = pool.submit(added_bytes, path, arguments.target).result()
            print(f"{kind}: {size / 1e9:.1f} GB of weights, peak {peak / size:.2f}x", flush=True)


if __name__ == "__main__":
    main()

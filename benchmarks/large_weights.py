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

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

import compiler

WIDTH = 4096
BLOCK = 128
IN_BLOCKS = (
    f"{{y}}w = DequantizeLinear<axis = 0, block_size = {BLOCK}>({{w}}, steps)"
    " {y} = MatMul({x}, {y}w)"
)
LAYERS = {
    "fp32": (np.float32, "{y} = MatMul({x}, {w})"),
    "fp16": (np.float16, "{y}w = Cast<to = 1>({w}) {y} = MatMul({x}, {y}w)"),
    "int8, QDQ": (
        np.int8,
        "{y}q = QuantizeLinear({x}, step) {y}x = DequantizeLinear({y}q, step)"
        " {y}w = DequantizeLinear({w}, step) {y} = MatMul({y}x, {y}w)",
    ),
    "int8, weights only": (np.int8, "{y}w = DequantizeLinear({w}, step) {y} = MatMul({x}, {y}w)"),
    "uint8, zero point": (
        np.uint8,
        "{y}w = DequantizeLinear({w}, step, zero) {y} = MatMul({x}, {y}w)",
    ),
    "int8, in blocks": (np.int8, IN_BLOCKS),
    "int4, in blocks": (ml_dtypes.int4, IN_BLOCKS),
}


def write(path: Path, kind: str, gigabytes: float) -> int:
    """Returns the bytes of the weights."""
    dtype, layer = LAYERS[kind]
    draw = np.random.default_rng(0).integers

    def packed() -> bytes:
        return numpy_helper.from_array(draw(-3, 4, WIDTH**2, np.int8).astype(dtype)).raw_data

    count = round(gigabytes * 1e9 / len(packed()))
    body = "\n".join(layer.format(x=f"t{i}", w=f"w{i}", y=f"t{i + 1}") for i in range(count))
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> chain (float[1, {WIDTH}] t0) => (t{count})'
        f" <float step = {{0.01}}, uint8 zero = {{121}}> {{ {body} }}"
    )
    steps = np.full((WIDTH // BLOCK, WIDTH), 0.01, np.float32)
    model.graph.initializer.append(numpy_helper.from_array(steps, "steps"))
    with path.with_name("weights.bin").open("wb") as file:
        for i in range(count):
            weights = packed()
            tensor = model.graph.initializer.add(name=f"w{i}", dims=(WIDTH, WIDTH))
            tensor.data_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": "weights.bin", "offset": file.tell(), "length": len(weights)}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(weights)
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

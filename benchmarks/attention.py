"""Times every candidate configuration of fused attention on a real GPU, for common shapes.

    python benchmarks/attention.py OUT.jsonl [CASE...] [--target cuda]

The cost models in `compiler/codegen/gpu/attention/` are fitted to this data. Each candidate is
replayed by itself on random data, and some rows of its result are held against NumPy's. The summary
says how much slower the cost model's choice is than the best one.
"""

import argparse
import json
import math
import multiprocessing
from array import array
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx.parser
from tilings import without_async_copies

import compiler
from compiler import frontend, passes, targets
from compiler.codegen.gpu.attention import FAMILY, Config
from compiler.codegen.rendered import BufferRef, RenderedLaunch, TensorRef
from compiler.hardware.architectures import Architecture
from compiler.ir.graph import Value
from compiler.ir.types import Array
from compiler.plan import Kernel, Launch
from compiler.runtime.device import Allocation, Tensor
from compiler.runtime.gpu import Gpu
from compiler.schedule import schedule_graph
from compiler.schedule.calls import KernelCall
from compiler.schedule.layouts import weight_of
from compiler.toolchains.toolchain import CodeObject

REPLAYS = 10


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    queries: int
    keys: int
    size: int
    shared_heads: int = 0
    is_causal: bool = False
    has_mask: bool = False
    precision: str = "fp16"

    def model(self) -> onnx.ModelProto:
        element = "float16" if self.precision == "fp16" else "float"
        q = f"{element}[{self.batch}, {self.heads}, {self.queries}, {self.size}]"
        k = f"{element}[{self.batch}, {self.shared_heads or self.heads}, {self.keys}, {self.size}]"
        mask = f", {element}[{self.batch}, 1, 1, {self.keys}] mask" * self.has_mask
        inputs = "q, k, v, mask" if self.has_mask else "q, k, v"
        return onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["": 23]>
            attention ({q} q, {k} k, {k} v{mask}) => ({q} y) {{
                y = Attention <is_causal = {int(self.is_causal)}> ({inputs})
            }}""")

    def last_head(self, q: Array, k: Array, v: Array, *mask: Array) -> Array:
        """The right result for the last 64 queries of the last head."""
        q, k, v = (x[-1, -1].astype(np.float64) for x in (q, k, v))
        logits = q[-64:] @ k.T / math.sqrt(self.size) + sum(x[-1, -1] for x in mask)
        if self.is_causal:
            logits[np.arange(self.keys) > np.arange(self.queries)[-64:, None]] = -np.inf
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        return np.asarray(weights / weights.sum(-1, keepdims=True) @ v)


CASES = {
    "attention-64": Case(2, 16, 4096, 4096, 64),
    "attention-128-causal": Case(2, 16, 4096, 4096, 128, is_causal=True),
    "llama-prefill": Case(1, 32, 2048, 2048, 64, shared_heads=4, is_causal=True),
    "llama-decode": Case(1, 32, 1, 2048, 64, shared_heads=4),
    "decode-128": Case(8, 32, 1, 4096, 128, shared_heads=8),
    "gemma-prefill": Case(1, 8, 2048, 2048, 256, shared_heads=4, is_causal=True),
    "whisper": Case(4, 12, 1500, 1500, 64),
    "sdxl-1024": Case(2, 20, 1024, 1024, 64),
    "sdxl-cross": Case(2, 10, 4096, 77, 64),
    "sd-80": Case(2, 8, 1024, 1024, 80),
    "swin": Case(512, 3, 49, 49, 32),
    **{
        f"{name}-{precision}-{batch}": Case(batch, 12, n, n, 64, 0, causal, mask, precision)
        for name, n, causal, mask in [
            ("bert", 128, False, True),
            ("vit", 197, False, False),
            ("gpt2", 128, True, False),
        ]
        for precision in ("fp16", "fp32")
        for batch in (1, 32)
    },
}


def attention_call(case: Case, architecture: Architecture) -> tuple[KernelCall, Sequence[Value]]:
    """The model's attention kernel, and the model's inputs."""
    graph = frontend.import_model(case.model(), None).graph
    graph = passes.optimize(graph, case.precision, architecture, compiler.Options())
    (call,) = (each for each in schedule_graph(graph, architecture).calls() if each.spec.anchor)
    return call, graph.params


def build(target: str, kernels: list[Kernel]) -> CodeObject:
    return targets.resolve(target).toolchain().build(kernels)


class Bench:
    """One case's inputs on the device."""

    def __init__(self, gpu: Gpu, case: Case, call: KernelCall, params: Sequence[Value]) -> None:
        noise = np.random.default_rng(0).standard_normal(999_983)
        feed = {
            x: np.resize(np.roll(noise, 7919 * i).astype(x.dtype), x.shape)
            for i, x in enumerate(params)
        }
        self._gpu, self._expected = gpu, case.last_head(*feed.values())
        self._memory: dict[object, Allocation] = {}
        for x in call.inputs:
            contents = feed[x] if x in feed else weight_of(x)
            # What is left is the operator's flag for a query that sees no key.
            contents = np.zeros(x.shape, x.dtype) if contents is None else contents
            memory = self._memory[call.values.index(x)] = gpu.allocate(contents.nbytes)
            gpu.write(memory.address, contents, x.storage)

    def _address(self, buffer: BufferRef) -> int:
        key = buffer.node if isinstance(buffer, TensorRef) else buffer
        if key not in self._memory:
            self._memory[key] = self._gpu.allocate(math.prod(buffer.shape) * buffer.dtype.itemsize)
        return self._memory[key].address

    def measure(self, launches: list[RenderedLaunch], code: CodeObject) -> tuple[float, float]:
        """The microseconds of the launches together, and the relative error of their result."""
        gpu, driver = self._gpu, self._gpu.driver
        gpu.load([code], [each.kernel for each in launches])
        bound = [
            Launch(x.kernel, x.buffers, (), x.sizes, x.blocks, (), tensor_maps=x.tensor_maps)
            for x in launches
        ]
        words = [n for x in launches for n in (x.blocks, *map(self._address, x.buffers), *x.sizes)]
        output = launches[-1].written[-1]
        skipped = (math.prod(output.shape) - self._expected.size) * output.dtype.itemsize
        result = Tensor(output.dtype, self._expected.shape, self._address(output) + skipped)
        gpu.write(result.address, np.full(result.shape, np.nan), result.dtype)

        routine = gpu.routine(bound)
        graph, samples = driver.record(routine.launches(array("q", words)) * REPLAYS), []
        for _ in range(3):
            start = driver.mark()
            driver.replay(graph)
            end = driver.mark()
            driver.synchronize()
            samples.append(driver.elapsed_ms(start, end) * 1e3 / REPLAYS)
        driver.destroy_graph(graph)
        difference = gpu.read([result])[0] - self._expected
        return min(samples), float(np.linalg.norm(difference) / np.linalg.norm(self._expected))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE")
    parser.add_argument("--target", default="cuda", choices=["cuda", "hip"])
    parser.add_argument("--candidates", type=int, default=20)
    parser.add_argument("--register-prefetch", action="store_true", help="use AMD's main loop")
    args = parser.parse_args()
    target = targets.resolve(args.target)
    architecture, gpu, wrong = target.architecture, target.open_device(1), 0
    if args.register_prefetch:
        architecture = without_async_copies(architecture)
    pool = ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))
    with args.out.open("a") as out, pool, gpu.current:
        calls = {name: attention_call(CASES[name], architecture) for name in args.cases}
        jobs: dict[str, list[tuple[Config, list[RenderedLaunch], Future[CodeObject]]]] = {}
        for name, (call, _) in calls.items():
            for config in FAMILY.ranked(call.spec, architecture)[: args.candidates]:
                launches = list(FAMILY.render(call.spec, config, architecture))
                code = pool.submit(build, args.target, [each.kernel for each in launches])
                jobs.setdefault(name, []).append((config, launches, code))
        for name, (call, params) in calls.items():
            bench, times = Bench(gpu, CASES[name], call, params), []
            for config, launches, code in jobs[name]:
                us, error = bench.measure(launches, code.result())
                used = code.result().kernels[launches[0].kernel.name]
                row = {"case": name, "config": repr(config), "us": us, "error": error}
                row |= {
                    "cycles": FAMILY.cost(call.spec, config, architecture),
                    "resources": repr(used),
                }
                print(json.dumps(row), file=out, flush=True)
                times.append(us)
                wrong += not error < (2e-3 if CASES[name].precision == "fp16" else 1e-5)
            print(f"{name}: chosen {times[0]:.1f} us, best {min(times):.1f} us", flush=True)
    if wrong:
        raise SystemExit(f"{wrong} candidates are wrong: see {args.out}")


if __name__ == "__main__":
    main()

"""Our compiler beside PyTorch on one NVIDIA GPU, timed the same way in one run.

    python benchmarks/gpu.py [--models A,B] [--batches 1,32] [--precisions fp16,fp32]

Without --models, it runs the five models that the tiles were tuned on, and then six others at the
first precision and batch, to show whether the tuning carries over.

Shapes are pinned, inputs and outputs stay on the device, and a time is the median wall clock around
a synchronised call. The peer is torch.compile with frozen weights, and `graph` is eager PyTorch;
both are replayed as a CUDA graph. fp32 is IEEE on both sides. Our outputs are checked against ONNX
Runtime's by the farm's rule. Memory is the peak beyond the weights, workspaces included.

The floor is the larger of the model's operations over the card's best matmul rate and of its
weights, input and output over its copy rate; both rates are measured here.

Each case is a process. The peer compiles --jobs cases side by side; everything else is timed one
case at a time. `cold` and `warm` run from the ONNX file to our first result.

Needs torch, torchvision, timm and transformers.
"""

import argparse
import fcntl
import gc
import importlib
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import replicas
import torch
from torch.utils.flop_counter import FlopCounterMode

import compiler
from farm.verdicts import TOLERANCES, compare

TUNED_ON = "resnet50,mobilenet-v2,vit-base,bert-base,gpt2"
OTHERS = "densenet121,inception-v3,efficientnet-b0,convnext-tiny,swin-tiny,t5-encoder"
DTYPES = {"fp16": torch.float16, "fp32": torch.float32}


@dataclass
class Case:
    model: str
    batch: int
    precision: str
    is_other: bool = False
    passed: bool = False
    kernels: int = 0
    ours_ms: float = 0
    peer_ms: float = 0
    graph_ms: float = 0
    floor_ms: float = 0
    cold_s: float = 0
    warm_s: float = 0
    peer_compile_s: float = 0
    ours_mb: float = 0
    eager_mb: float = 0


@dataclass(frozen=True)
class Setup:
    folder: Path
    scratch: str
    flops: dict[str, float]
    bandwidth: float

    @contextmanager
    def gpu(self, alone: bool) -> Iterator[None]:
        with Path(self.scratch, "gpu.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            yield


def median_ms(step: Callable[[], object]) -> float:
    times = []
    for _ in range(110):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return statistics.median(times[10:]) * 1e3


def replayed_ms(step: Callable[[], object]) -> float:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return median_ms(lambda: (graph.replay(), torch.cuda.synchronize()))


def measure_ours(case: Case, path: Path, x: np.ndarray) -> list[np.ndarray]:
    feed, seconds = {"input": x}, []
    for _cache in ("cold", "warm"):
        # Or the collection that the peer's millions of objects are due would fall in our time.
        gc.collect()
        started = time.perf_counter()
        program = compiler.compile(path, "cuda", case.precision, {"input": x.shape})
        weights = program.peak_device_bytes
        outputs = program.run(feed)
        seconds.append(time.perf_counter() - started)
    case.cold_s, case.warm_s = seconds
    on_device = program.to_device(feed)
    case.ours_ms = median_ms(lambda: program.run(on_device))
    case.ours_mb = (program.peak_device_bytes - weights) / 1e6
    case.kernels = len(program.profile(feed))
    return outputs


def prepare_peer(case: Case, setup: Setup, x: torch.Tensor) -> list[Callable[[], object]]:
    """A call of the compiled model, and one of the eager model."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    dtype = DTYPES[case.precision]
    model, x = replicas.build(case.model).to("cuda", dtype), x.cuda()
    if x.is_floating_point():
        model = model.to(memory_format=torch.channels_last)
        x = x.to(dtype, memory_format=torch.channels_last)
    with FlopCounterMode(display=False) as counter:
        moved = model(x).nbytes + x.nbytes + _streamed_bytes(model)
    seconds = counter.get_total_flops() / setup.flops[case.precision], moved / setup.bandwidth
    case.floor_ms = max(seconds) * 1e3
    # cuDNN's trials took memory in the first call, which is no part of running the model.
    torch.cuda.reset_peak_memory_stats()
    weights = sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    model(x)
    case.eager_mb = (torch.cuda.max_memory_allocated() - weights) / 1e6
    # Imports are left out of both sides' times, and torch.compile puts these off to its first call.
    for module in ("compile_fx", "freezing", "codegen.triton"):
        importlib.import_module(f"torch._inductor.{module}")
    started = time.perf_counter()
    compiled = torch.compile(model, options={"freezing": True})
    compiled(x)
    torch.cuda.synchronize()
    case.peer_compile_s = time.perf_counter() - started
    return [lambda: compiled(x), lambda: model(x)]


def _streamed_bytes(model: torch.nn.Module) -> int:
    """The weights that every call reads: all but the embedding tables."""
    layers = [m for m in model.modules() if not isinstance(m, torch.nn.Embedding)]
    return sum(p.nbytes for layer in layers for p in layer.parameters(recurse=False))


@torch.no_grad()
def measure(case: Case, setup: Setup) -> Case:
    warnings.simplefilter("ignore")
    for cache in ("FARM_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[cache] = tempfile.mkdtemp(dir=setup.scratch)
    torch.set_num_threads(2)
    replica = replicas.REPLICAS[case.model]
    x = replica.sample((case.batch, *replica.shapes[0][1:]))
    path = setup.folder / case.model / "model.onnx"
    with setup.gpu(alone=False):
        expected = replicas.reference(path).run(None, {"input": x.numpy()})
        peers = prepare_peer(case, setup, x)
    with setup.gpu(alone=True):
        case.peer_ms, case.graph_ms = map(replayed_ms, peers)
        outputs = measure_ours(case, path, x.numpy())
    pairs = zip(outputs, expected, strict=True)
    case.passed = not any(compare(*pair, TOLERANCES[case.precision]).problem for pair in pairs)
    return case


def ceilings() -> tuple[dict[str, float], float]:
    """Operations a second at each precision, and bytes a second."""
    torch.backends.cuda.matmul.allow_tf32 = False
    flops = {}
    for precision, dtype in DTYPES.items():
        a = torch.randn(4096, 4096, device="cuda", dtype=dtype)
        flops[precision] = 2 * 4096**3 / replayed_ms(lambda a=a: a @ a) * 1e3
    block = torch.rand(1 << 28, device="cuda")
    return flops, 2 * block.nbytes / replayed_ms(block.clone) * 1e3


HEADINGS = ["model", "precision", "batch", "verdict", "launches", "ours, ms", "peer, ms", "ratio"]
HEADINGS += ["graph, ms", "floor, ms", "cold, s", "warm, s", "peer's compile, s"]
HEADINGS += ["over cold", "ours, MB", "eager, MB"]


def cells_of(c: Case) -> list[object]:
    cells = [c.model, c.precision, c.batch, "pass" if c.passed else "FAIL", c.kernels]
    cells += [f"{c.ours_ms:.3f}", f"{c.peer_ms:.3f}", f"{c.peer_ms / c.ours_ms:.2f}"]
    cells += [f"{c.graph_ms:.3f}", f"{c.floor_ms:.3f}", f"{c.cold_s:.2f}", f"{c.warm_s:.2f}"]
    cells += [f"{c.peer_compile_s:.1f}", f"{c.peer_compile_s / c.cold_s:.1f}"]
    return [*cells, f"{c.ours_mb:.1f}", f"{c.eager_mb:.1f}"]


def report(results: Iterable[Case]) -> list[Case]:
    """Prints each row as it arrives."""

    def row(cells: Iterable[object]) -> None:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    row(HEADINGS)
    row(["---"] * len(HEADINGS))
    cases = []
    for case in results:
        cases.append(case)
        row(cells_of(case))
    groups = itertools.groupby(cases, lambda c: (c.precision, c.batch, c.is_other))
    for (precision, batch, _), group in groups:
        ratios = [(c.peer_ms / c.ours_ms, c.graph_ms / c.ours_ms) for c in group]
        peer, graph = map(statistics.geometric_mean, zip(*ratios, strict=True))
        means = f"geometric mean {peer:.2f}, against graph {graph:.2f}"
        print(f"{precision}, batch {batch}, {len(ratios)} models: {means}")
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models")
    parser.add_argument("--batches", default="1,32")
    parser.add_argument("--precisions", default="fp16,fp32")
    parser.add_argument("--replicas", type=Path, default=os.environ.get("FARM_REPLICAS"))
    parser.add_argument("--jobs", type=int, default=6)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    settings = itertools.product(args.precisions.split(","), map(int, args.batches.split(",")))
    models = (args.models or TUNED_ON).split(",")
    todo = [Case(model, batch, precision) for precision, batch in settings for model in models]
    if not args.models:
        batch, precision = todo[0].batch, todo[0].precision
        todo += [Case(model, batch, precision, is_other=True) for model in OTHERS.split(",")]
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(args.jobs, spawn, max_tasks_per_child=1) as pool,
    ):
        setup = Setup(args.replicas or Path(scratch), scratch, *ceilings())
        missing = {c.model for c in todo if not (setup.folder / c.model / "model.onnx").exists()}
        list(pool.map(replicas.export, missing, itertools.repeat(setup.folder)))
        cases = report(pool.map(measure, todo, itertools.repeat(setup)))
    if args.json:
        args.json.write_text(json.dumps([asdict(case) for case in cases], indent=1))
    raise SystemExit(not all(case.passed for case in cases))


if __name__ == "__main__":
    main()

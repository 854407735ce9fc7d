"""Our compiler beside PyTorch on one NVIDIA GPU, timed the same way in one run.

    python benchmarks/gpu.py [--models A,B] [--batches 1,32] [--precisions fp16,fp32] [--quick]

--models takes replicas, the heavy workloads of `workloads.py`, and the groups `heavy`, `five` and
`others`. Heavy workloads run at fp16 and at their own sizes, and the others at the first precision
and batch. docs/performance-gpu.md explains the method and the columns.

Each case is a process. Up to --jobs of them prepare side by side, and then each has the machine to
itself while it is timed. --quick leaves out torch.compile and the compile times.
"""

import argparse
import copy
import fcntl
import gc
import importlib
import itertools
import json
import math
import multiprocessing
import os
import statistics
import tempfile
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import replicas
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode
from workloads import HEAVY, Workload

import compiler
from farm.verdicts import TOLERANCES, compare

GROUPS = {
    "heavy": list(HEAVY),
    "five": ["resnet50", "mobilenet-v2", "vit-base", "bert-base", "gpt2"],
    "others": [
        "densenet121",
        "inception-v3",
        "efficientnet-b0",
        "convnext-tiny",
        "swin-tiny",
        "t5-encoder",
    ],
}
DTYPES = {"fp16": torch.float16, "fp32": torch.float32}


@dataclass
class Case:
    model: str
    batch: int | None
    precision: str
    group: str
    problem: str | None = None
    """Why our outputs fail the farm's comparison, or why the case could not be measured."""
    error: float = math.nan
    ours_ms: float = math.nan
    peer_ms: float = math.nan
    graph_ms: float = math.nan
    floor_ms: float = math.nan
    cold_s: float = math.nan
    warm_s: float = math.nan
    peer_compile_s: float = math.nan
    weights_mb: float = math.nan
    ours_mb: float = math.nan
    eager_mb: float = math.nan
    launches: list[compiler.KernelTime] = field(default_factory=list)
    missed_fast_paths: list[str] = field(default_factory=list)

    @property
    def ratio(self) -> float:
        return np.fmin(self.peer_ms, self.graph_ms) / self.ours_ms


@dataclass(frozen=True)
class Subject:
    """One model in both forms, with its inputs on the GPU."""

    workload: Workload
    path: Path
    feed: dict[str, torch.Tensor]
    expected: list[np.ndarray]


@dataclass(frozen=True)
class Setup:
    folder: Path
    scratch: str
    flops: dict[str, float]
    bandwidth: float
    is_quick: bool

    @contextmanager
    def gpu(self, alone: bool) -> Iterator[None]:
        with Path(self.scratch, "gpu.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            yield


def median_ms(step: Callable[[], object], calls: int = 100) -> float:
    times, warm_up = [], max(calls // 10, 3)
    for _ in range(warm_up + calls):
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_up:]) * 1e3


def replayed_ms(step: Callable[[], object]) -> float:
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return median_ms(lambda: (graph.replay(), torch.cuda.synchronize()))


def replica(case: Case, setup: Setup) -> Subject:
    """The file is exported at fp32, and the reference is ONNX Runtime."""
    described, dtype = replicas.REPLICAS[case.model], DTYPES[case.precision]
    x = described.sample((case.batch, *described.shapes[0][1:]))
    path = setup.folder / case.model / "model.onnx"
    expected = replicas.reference(path).run(None, {"input": x.numpy()})
    model, x = replicas.build(case.model).to("cuda", dtype), x.cuda()
    workload = Workload(model, [x])
    if x.is_floating_point():
        image = x.to(dtype, memory_format=torch.channels_last)
        workload = Workload(model, [image], torch.channels_last)
    return Subject(workload, path, {"input": x}, expected)


def heavy(case: Case, setup: Setup) -> Subject:
    """The file is exported at fp16. The reference is eager PyTorch, at fp32 on the same weights."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        workload = HEAVY[case.model]()
    model = workload.model.half().eval()
    inputs = [x.half() if x.is_floating_point() else x for x in workload.inputs]
    feed = {f"x{index}": x for index, x in enumerate(inputs)}
    path = Path(tempfile.mkdtemp(dir=setup.scratch), "model.onnx")
    options = {"dynamo": False, "opset_version": 17, "input_names": list(feed)}
    torch.onnx.export(model, tuple(inputs), str(path), **options)
    wide = (x.float() if x.is_floating_point() else x for x in inputs)
    outputs = tree_leaves(copy.deepcopy(model).float()(*wide))
    expected = [y.cpu().numpy() for y in outputs]
    return Subject(replace(workload, inputs=inputs), path, feed, expected)


def compile_ours(case: Case, subject: Subject) -> compiler.Program:
    shapes = {name: tuple(x.shape) for name, x in subject.feed.items()}
    program = compiler.compile(subject.path, "cuda", case.precision, shapes)
    case.weights_mb = program.peak_device_bytes / 1e6
    return program


def first_result(case: Case, subject: Subject) -> tuple[float, compiler.Program]:
    """The seconds from the file to the first result."""
    # Or the collection that the peer's millions of objects are due would fall in our time.
    gc.collect()
    started = time.perf_counter()
    program = compile_ours(case, subject)
    program.run(subject.feed)
    return time.perf_counter() - started, program


def measure_ours(case: Case, subject: Subject, program: compiler.Program) -> list[np.ndarray]:
    case.ours_ms = median_ms(lambda: program.run(subject.feed))
    case.ours_mb = program.peak_device_bytes / 1e6 - case.weights_mb
    outputs = [y.numpy().astype(np.float32) for y in program.run(subject.feed)]
    case.launches = program.profile(subject.feed)
    case.missed_fast_paths = list(map(str, program.missed_fast_paths))
    return outputs


def prepare_eager(case: Case, setup: Setup, workload: Workload) -> None:
    model, inputs = workload.model, workload.inputs
    if workload.memory_format != torch.preserve_format:
        model.to(memory_format=workload.memory_format)
    with FlopCounterMode(display=False) as counter:
        outputs = tree_leaves(model(*inputs))
    moved = sum(x.nbytes for x in (*inputs, *outputs)) + _streamed_bytes(model)
    flops = counter.get_total_flops() - workload.masked_flops
    case.floor_ms = max(flops / setup.flops[case.precision], moved / setup.bandwidth) * 1e3
    # cuDNN's trials took memory in the first call, which is no part of running the model.
    del outputs
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    model(*inputs)
    case.eager_mb = (torch.cuda.max_memory_allocated() - held) / 1e6


def compile_peer(case: Case, workload: Workload) -> Callable[..., object]:
    # Imports are left out of both sides' times, and torch.compile puts these off to its first call.
    for module in ("compile_fx", "freezing", "codegen.triton"):
        importlib.import_module(f"torch._inductor.{module}")
    started = time.perf_counter()
    compiled = torch.compile(workload.model, options={"freezing": True})
    compiled(*workload.inputs)
    torch.cuda.synchronize()
    case.peer_compile_s = time.perf_counter() - started
    return compiled


def _streamed_bytes(model: torch.nn.Module) -> int:
    """The weights that every call reads: all but the embedding tables."""
    layers = [m for m in model.modules() if not isinstance(m, torch.nn.Embedding)]
    return sum(p.nbytes for layer in layers for p in layer.parameters(recurse=False))


@torch.no_grad()
def measure(case: Case, setup: Setup) -> None:
    with setup.gpu(alone=False):
        subject = (heavy if case.group == "heavy" else replica)(case, setup)
        workload = subject.workload
        prepare_eager(case, setup, workload)
        program = compile_ours(case, subject) if setup.is_quick else None
        peer = None if setup.is_quick else compile_peer(case, workload)
    with setup.gpu(alone=True):
        if program is None:
            case.cold_s = first_result(case, subject)[0]
            case.warm_s, program = first_result(case, subject)
        outputs = measure_ours(case, subject, program)
        case.graph_ms = replayed_ms(lambda: workload.model(*workload.inputs))
        if peer is not None:
            case.peer_ms = replayed_ms(lambda: peer(*workload.inputs))
    pairs = zip(outputs, subject.expected, strict=True)
    compared = [compare(*pair, TOLERANCES[case.precision]) for pair in pairs]
    case.error = max(each.rel_error or 0 for each in compared)
    case.problem = next((each.problem for each in compared if each.problem), None)


def run_case(case: Case, setup: Setup) -> Case:
    """In a process of its own, with empty caches."""
    warnings.simplefilter("ignore")
    for cache in ("FARM_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[cache] = tempfile.mkdtemp(dir=setup.scratch)
    torch.set_num_threads(2)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    try:
        measure(case, setup)
    except Exception as error:  # One case's failure should not cost the others their figures.
        traceback.print_exc()
        case.problem = f"{type(error).__name__}: {error}"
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


COLUMNS = {
    "error": ("error", ".1e"),
    "ours_ms": ("ours, ms", ".3f"),
    "peer_ms": ("compiled, ms", ".3f"),
    "graph_ms": ("eager, ms", ".3f"),
    "ratio": ("ratio", ".2f"),
    "floor_ms": ("floor, ms", ".3f"),
    "cold_s": ("cold, s", ".2f"),
    "warm_s": ("warm, s", ".2f"),
    "peer_compile_s": ("peer's compile, s", ".1f"),
    "ours_mb": ("ours, MB", ".1f"),
    "eager_mb": ("eager, MB", ".1f"),
}


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def report(results: Iterable[Case], json_path: Path | None) -> list[Case]:
    """Prints and saves each case as it arrives."""
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    headings = ["model", "precision", "batch", "verdict", "launches"]
    print_row([*headings, *(heading for heading, _ in COLUMNS.values())])
    print_row(["---"] * (len(headings) + len(COLUMNS)))
    cases = []
    for case in results:
        cases.append(case)
        figures = (format(getattr(case, name), form) for name, (_, form) in COLUMNS.items())
        verdict = "FAIL" if case.problem else "pass"
        settings = [case.model, case.precision, case.batch or ""]
        print_row([*settings, verdict, len(case.launches), *figures])
        if json_path:
            json_path.write_text(json.dumps([asdict(each) for each in cases], indent=1))
    return cases


def summarize(cases: list[Case]) -> None:
    groups = defaultdict(list)
    for case in cases:
        groups[case.group, case.precision, case.batch].append(case)
        for line in filter(None, [case.problem, *case.missed_fast_paths]):
            print(f"{case.model}, {case.precision}: {line}")
    for (group, precision, batch), members in groups.items():
        ratio = statistics.geometric_mean(each.ratio for each in members)
        start = statistics.geometric_mean(each.peer_compile_s / each.cold_s for each in members)
        means = f"{ratio:.2f} of the peer's speed, {start:.1f} times as quick to start"
        print(f"{group}, {precision}, batch {batch}, mean of {len(members)}: {means}")


def cases_of(name: str, settings: list[tuple[str, int]]) -> list[Case]:
    models = GROUPS.get(name, [name])
    if models[0] in HEAVY:
        return [Case(model, None, "fp16", "heavy") for model in models]
    group = name if name in GROUPS else "replicas"
    settings = settings[:1] if name == "others" else settings
    return [Case(m, batch, precision, group) for precision, batch in settings for m in models]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", default=",".join(GROUPS))
    parser.add_argument("--batches", default="1,32")
    parser.add_argument("--precisions", default="fp16,fp32")
    parser.add_argument("--replicas", type=Path, default=os.environ.get("FARM_REPLICAS"))
    parser.add_argument("--jobs", type=int, default=10)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--json", type=Path, help="also has the time of every launch")
    args = parser.parse_args()
    batches = map(int, args.batches.split(","))
    settings = list(itertools.product(args.precisions.split(","), batches))
    todo = [case for name in args.models.split(",") for case in cases_of(name, settings)]
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(args.jobs, spawn, max_tasks_per_child=1) as pool,
    ):
        setup = Setup(args.replicas or Path(scratch), scratch, *ceilings(), args.quick)
        needed = {case.model for case in todo if case.group != "heavy"}
        missing = [name for name in needed if not (setup.folder / name / "model.onnx").exists()]
        list(pool.map(replicas.export, missing, itertools.repeat(setup.folder)))
        running = [pool.submit(run_case, case, setup) for case in todo]
        cases = report((each.result() for each in as_completed(running)), args.json)
    summarize(cases)
    raise SystemExit(any(case.problem for case in cases))


if __name__ == "__main__":
    main()

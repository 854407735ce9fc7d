"""One model of each family of the zoo, beside eager PyTorch replayed as a CUDA graph.

    python benchmarks/families.py [GLOB ...] [--batches 1,32] [--precision fp16] [--json FILE]

It looks for cliffs: kinds of model on which the compiler misses a fast path. For each family that
is slower than PyTorch, it prints the slowest kernels and the program's notes. docs/families.md has
the method and the figures.

Cases are exported and compiled on all cores, and each has the GPU to itself while it is timed.
"""

import argparse
import fcntl
import gc
import json
import math
import multiprocessing
import os
import signal
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import torch
from gpu import DTYPES, median_ms, print_row
from torch.utils._pytree import tree_leaves
from zoo_families import Family, Feed, export, families, one_line

import compiler
from farm.engines.own import CompiledProgram
from farm.jobs.profiles import profile
from farm.results import KernelTime
from farm.verdicts import TOLERANCES, compare

_CALLS = 15
_CASE_LIMIT_S = 90
_CHECKED_ITEMS = 2
_KERNELS_SHOWN = 5


@dataclass
class Case:
    family: Family
    batch: int
    precision: str
    left_out: str | None = None
    """Why PyTorch cannot build, export or run the model."""
    failure: str | None = None
    """Why we cannot compile or run it."""
    error: float = math.nan
    """The relative error of our outputs. The reference is PyTorch on the CPU, at fp32."""
    eager_error: float = math.nan
    ours_ms: float = math.nan
    eager_ms: float = math.nan
    uncaptured: str | None = None
    """Why PyTorch's time is not that of a CUDA graph."""
    export_s: float = math.nan
    compile_s: float = math.nan
    kernels: tuple[KernelTime, ...] = ()
    notes: list[str] = field(default_factory=list)

    @property
    def ratio(self) -> float:
        return self.eager_ms / self.ours_ms

    @property
    def peer(self) -> str:
        return "plain eager" if self.uncaptured else "a graph"

    def __str__(self) -> str:
        return f"{self.family.name} at batch {self.batch}"


@dataclass(frozen=True)
class SharedGpu:
    """Many cases may load at once, but one that is timed is alone, and goes before newcomers."""

    folder: Path

    @contextmanager
    def use(self, *, alone: bool) -> Iterator[None]:
        with (self.folder / "gpu.lock").open("w") as lock:
            with (self.folder / "queue.lock").open("w") as queue:
                fcntl.flock(queue, fcntl.LOCK_EX)
                fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
            yield
            torch.cuda.synchronize()


def relative_error(outputs: list[np.ndarray], expected: list[torch.Tensor], batch: int) -> float:
    """`expected` has only the first items of a batch. Rows that differ in number give infinity."""
    errors = []
    for output, due in zip(outputs, expected, strict=True):
        checked = output[: len(due)] if batch > 1 else output
        compared = compare(checked.astype(np.float32), due.float().numpy(), TOLERANCES["fp32"])
        errors.append(compared.rel_error or (math.inf if compared.problem else 0))
    return max(errors)


def eager_call(case: Case, model: torch.nn.Module, feed: Feed) -> Callable[[], object]:
    """Moves the model to the GPU. Images are channels-last, which cuDNN prefers."""
    dtype = DTYPES[case.precision]
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in feed.values()]
    model.to("cuda").to(dtype)
    if inputs[0].ndim == 4:
        inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.to(memory_format=torch.channels_last)
        # `to` does not move a tensor that a layer has cached as a plain attribute.
        for name, x in vars(layer).items():
            if isinstance(x, torch.Tensor):
                setattr(layer, name, x.cuda().to(dtype if x.is_floating_point() else x.dtype))
    return lambda: model(*inputs)


def captured(case: Case, call: Callable[[], object]) -> Callable[[], object]:
    """The replay of a warm call, or the call itself if it waits for the GPU midway."""
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            # PyTorch then raises before it waits. The wait itself would spoil the stream.
            torch.cuda.set_sync_debug_mode("error")
            try:
                call()
            finally:
                torch.cuda.set_sync_debug_mode("default")
    except RuntimeError as error:
        case.uncaptured = one_line(error)
        return call
    return graph.replay


def compile_ours(case: Case, path: Path, feed: Feed, gpu: SharedGpu) -> compiler.Program:
    shapes = {name: tuple(x.shape) for name, x in feed.items()} if case.batch > 1 else None
    with ExitStack() as loading:
        options = compiler.Options(
            threads=1, before_device=lambda: loading.enter_context(gpu.use(alone=False))
        )
        started = time.process_time()
        program = compiler.compile(path, "cuda", case.precision, shapes, options=options)
    case.compile_s = time.process_time() - started
    case.notes = list(program.missed_fast_paths)
    return program


@torch.no_grad()
def measure(case: Case, folder: Path, gpu: SharedGpu) -> None:
    started = time.process_time()
    model, feed = case.family.build(case.batch)
    # A large batch would take long to trace, so it is exported open and pinned in the compile.
    few = {name: x[:_CHECKED_ITEMS] if case.batch > 1 else x for name, x in feed.items()}
    expected = tree_leaves(model(*few.values()))
    export(model, few, folder / "model.onnx", open_batch=case.batch > 1)
    case.export_s = time.process_time() - started
    program = compile_ours(case, folder / "model.onnx", feed, gpu)

    with gpu.use(alone=False):
        feed = {name: x.cuda() for name, x in feed.items()}
        ours = {port.name: feed[port.name] for port in program.inputs}
        case.error = relative_error([y.numpy() for y in program.run(ours)], expected, case.batch)
        torch.cuda.synchronize()
        with torch.cuda.stream(_side_stream()):
            call = eager_call(case, model, feed)
            outputs = [y.cpu().numpy() for y in tree_leaves(call())]
            case.eager_error = relative_error(outputs, expected, case.batch)
            replay = captured(case, call)
    with gpu.use(alone=True):
        case.ours_ms = median_ms(lambda: program.run(ours), _CALLS)
        case.eager_ms = median_ms(lambda: (replay(), torch.cuda.synchronize()), _CALLS)
        case.kernels = profile(CompiledProgram(program), ours)


@cache
def _side_stream() -> torch.cuda.Stream:
    """A graph cannot be captured on the default stream."""
    return torch.cuda.Stream()


def start_worker() -> None:
    def give_up(*_: object) -> None:
        raise TimeoutError(f"it took over {_CASE_LIMIT_S} s")

    signal.signal(signal.SIGALRM, give_up)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    gc.freeze()  # The collector would go through the libraries' objects again and again.


def run_case(case: Case, gpu: SharedGpu) -> Case:
    gc.collect()  # An earlier case's program must not be freed in the middle of a capture.
    signal.alarm(_CASE_LIMIT_S)
    try:
        with tempfile.TemporaryDirectory(dir=gpu.folder) as folder:
            measure(case, Path(folder), gpu)
    except compiler.Error as error:
        case.failure = one_line(error)
    except Exception as error:  # PyTorch's libraries raise what they like.
        case.left_out = one_line(error)
    signal.alarm(0)
    return case


def run_all(cases: list[Case], jobs: int, gpu: SharedGpu) -> Iterator[Case]:
    """Each worker takes case after case, and is replaced if one may have spoilt its context."""
    new_worker = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), start_worker)
    idle: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()
    for _ in range(jobs):
        idle.put(new_worker())

    def run(case: Case) -> Case:
        worker = idle.get()
        try:
            case = worker.submit(run_case, case, gpu).result()
        except BrokenExecutor:
            case.failure = "its process crashed"
        if case.failure or "CUDA error" in f"{case.left_out} {case.uncaptured}":
            worker.shutdown(wait=False)
            worker = new_worker()
        idle.put(worker)
        return case

    with ThreadPoolExecutor(jobs) as threads:
        yield from (each.result() for each in as_completed([threads.submit(run, c) for c in cases]))


def summarize(cases: list[Case]) -> None:
    for case in cases:
        if case.failure:
            print(f"{case}: FAILED, {case.failure}")
        elif case.left_out:
            print(f"{case}: left out, {case.left_out}")
        elif case.ratio < 1:
            print(f"{case}: SLOWER, {case.ours_ms:.3f} ms against {case.eager_ms:.3f}")
            for kernel in sorted(case.kernels, key=lambda each: -each.ms)[:_KERNELS_SHOWN]:
                print(f"    {kernel.ms:.3f} ms in {kernel.name} ({', '.join(kernel.nodes[:3])})")
            print(*(f"    {note}\n" for note in case.notes), sep="", end="")
    groups = defaultdict(list)
    for case in cases:
        if math.isfinite(case.ratio):
            groups[case.batch, case.peer].append(case)
    for (batch, peer), timed in sorted(groups.items()):
        mean = statistics.geometric_mean(case.ratio for case in timed)
        slowest = min(timed, key=lambda case: case.ratio)
        print(
            f"batch {batch}, beside {peer}: {mean:.2f} times its speed in a mean of {len(timed)}; "
            f"the least is {slowest.ratio:.2f}, for {slowest.family.name}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("globs", nargs="*", metavar="GLOB", help="such as '*_transformers'")
    parser.add_argument("--batches", default="1,32", help="of those that families.txt lists")
    parser.add_argument("--precision", default="fp16", choices=DTYPES)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--json", type=Path, help="a line for each case, with its kernels' times")
    args = parser.parse_args()
    todo = [
        Case(family, batch, args.precision)
        for family in reversed(families(args.globs))  # The largest go first.
        for batch in family.batches
        if str(batch) in args.batches.split(",")
    ]
    print_row(["model", "batch", "error", "ours, ms", "eager, ms", "ratio", "peer"])
    print_row(["---"] * 7)
    cases = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        (args.json or Path(os.devnull)).open("w") as file,
    ):
        for case in run_all(todo, args.jobs, SharedGpu(Path(scratch))):
            cases.append(case)
            print(json.dumps(asdict(case)), file=file, flush=True)
            if math.isfinite(case.ratio):
                times = f"{case.ours_ms:.3f}", f"{case.eager_ms:.3f}", f"{case.ratio:.2f}"
                print_row([case.family.name, case.batch, f"{case.error:.1e}", *times, case.peer])
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    summarize(cases)
    raise SystemExit(any(case.failure or case.ratio < 1 for case in cases))


if __name__ == "__main__":
    main()

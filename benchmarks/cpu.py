"""The `cpu` target beside ONNX Runtime with all of its optimisations, on the same threads.

    python -m benchmarks.cpu [SOURCE ...] [--threads N] [--target cpu:avx2]

Each contender has a process of its own, so that its peak memory is its own. They take turns, so
that a change in the machine's load meets all of them. The output is a Markdown table.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

PEER = "onnxruntime"
_TURNS = 20
_TURN_SECONDS = 0.1
_PAUSE_SECONDS = 0.06
"""Idle workers spin for a while, on the cores that the next contender needs."""


@dataclass(frozen=True)
class Case:
    model: Path
    feed: dict[str, Any]
    target: str
    threads: int
    cache: str
    clock: Callable[[], float] = time.perf_counter


@dataclass(frozen=True)
class Measured:
    load_seconds: float
    ms: float
    peak_bytes: int
    output: Any


def load(case: Case, contender: str) -> tuple[Callable[[], Any], float]:
    """A call that runs the model, and the seconds that it took to make, imports aside."""
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "FARM_CACHE": case.cache}
    if contender == PEER:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        settings.intra_op_num_threads, settings.log_severity_level = case.threads, 3
        started = time.perf_counter()
        session = onnxruntime.InferenceSession(case.model, settings, ["CPUExecutionProvider"])
        return lambda: session.run(None, case.feed), time.perf_counter() - started
    import compiler

    options, started = compiler.Options(threads=case.threads), time.perf_counter()
    program = compiler.compile(case.model, case.target, contender, options=options)
    return lambda: program.run(case.feed), time.perf_counter() - started


def serve(case: Case, contender: str, parent: Connection) -> None:
    """Takes a turn whenever it is told to, and then reports."""
    run, load_seconds = load(case, contender)
    output, samples = run()[0], []
    parent.send(None)
    while parent.recv():
        run()
        until = time.perf_counter() + _TURN_SECONDS
        while time.perf_counter() < until:
            started = case.clock()
            run()
            samples.append(case.clock() - started)
        parent.send(None)
    ms = statistics.median(samples or [0]) * 1e3
    parent.send(Measured(load_seconds, ms, peak_bytes(), output))


def peak_bytes() -> int:
    """`getrusage` would count the parent's peak too."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))


def race(case: Case, contenders: list[str], turns: int) -> list[Measured]:
    context, pipes = multiprocessing.get_context("spawn"), []
    with ExitStack() as stack:
        for contender in contenders:
            ours, theirs = context.Pipe()
            child = context.Process(target=serve, args=(case, contender, theirs))
            child.start()
            theirs.close()
            stack.callback(child.join)
            pipes.append(stack.enter_context(ours))
            ours.recv()
            time.sleep(_PAUSE_SECONDS)
        for pipe in pipes * turns:
            pipe.send(True)
            pipe.recv()
            time.sleep(_PAUSE_SECONDS)
        for pipe in pipes:
            pipe.send(False)
        return [pipe.recv() for pipe in pipes]


def report(name: str, case: Case) -> float:
    """Prints a row, and returns the ratio of ONNX Runtime's time to ours at fp32."""
    fp32, fp16, peer = race(case, ["fp32", "fp16", PEER], _TURNS)
    (warm,) = race(case, ["fp32"], 0)
    expected = peer.output.astype(np.float64)
    error = np.linalg.norm(fp32.output - expected) / (np.linalg.norm(expected) or 1)
    cells = [
        name,
        *(f"{each.ms:#.3g}".rstrip(".") for each in (peer, fp32)),
        f"{peer.ms / fp32.ms:.2f}",
        f"{fp16.ms / fp32.ms:.2f}",
        *(f"{each.load_seconds:.2f}" for each in (fp32, warm)),
        f"{fp32.peak_bytes / 1e6:.0f}",
        f"{fp32.peak_bytes / peer.peak_bytes:.2f}",
        f"{error:.0e}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return peer.ms / fp32.ms


def print_heading(threads: int) -> None:
    from compiler.hardware import processors  # See `main`.

    print(f"{processors.processor_name()}, {threads} threads\n")
    columns = ["Model", "ONNX Runtime, ms", "fp32, ms", "Ratio", "fp16 / fp32", "Cold, s"]
    columns += ["Warm, s", "Peak, MB", "Peak / theirs", "Difference"]
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")


def print_mean(ratios: list[float]) -> None:
    mean = statistics.geometric_mean(ratios)
    print(f"\nRatio: geometric mean {mean:.2f}, least {min(ratios):.2f}")


def main() -> None:
    # Imported here, because each contender's process imports this file too.
    import model_zoo
    from compiler.hardware import processors

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sources", nargs="*", help="as for `farm sweep`; by default, starter")
    parser.add_argument("--threads", type=int, default=processors.usable_cores())
    parser.add_argument("--target", default="cpu")
    parser.add_argument(
        "--processor-time", action="store_true", help="for one thread on a machine that is busy"
    )
    arguments = parser.parse_args()
    clock = time.thread_time if arguments.processor_time else time.perf_counter
    print_heading(arguments.threads)
    ratios = []
    for ref in model_zoo.resolve(arguments.sources):
        with model_zoo.fetch(ref) as model, tempfile.TemporaryDirectory() as cache:
            feed = model_zoo.sample_feed(model)
            case = Case(model.path, feed, arguments.target, arguments.threads, cache, clock)
            ratios.append(report(ref.name, case))
    print_mean(ratios)


if __name__ == "__main__":
    main()

"""Models quantised to int8, beside the same models at fp16 and bf16, on one GPU.

    python benchmarks/quantised.py [--models resnet50,vit-base] [--batches 1,64] [--forms int8,bf16]

ONNX Runtime's `quantize_static` writes each replica in QDQ form, with a scale for each channel of
the weights. Of a transformer it quantises only the MatMuls. The quantised file is compiled at fp16,
which is then the precision of what is left in floats. Times are taken as in `gpu.py`.
The forms of one model take turns in one process, so that they meet the same clock speeds.
"""

from __future__ import annotations

import argparse
import itertools
import json
import logging
import multiprocessing
import os
import statistics
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import replicas
import torch
from gpu import median_ms, print_row

import compiler

CALIBRATION_SAMPLES = 2
CHECKED_SAMPLES = 2
TURNS = 5
CALLS_IN_A_TURN = 20


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    form: str
    """int8, or a precision at which the fp32 file is compiled."""
    ms: float = 0.0
    error: float = 0.0
    """The relative RMS distance from ONNX Runtime's result for the same file."""
    quantisation_error: float = 0.0
    """That of ONNX Runtime's result from its result for the fp32 file."""
    launches: list[compiler.KernelTime] = field(default_factory=list)

    def path(self, folder: Path) -> Path:
        return folder / self.model / ("int8.onnx" if self.form == "int8" else "model.onnx")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch, *replicas.REPLICAS[self.model].shapes[0][1:]


def quantise(source: Path, target: Path, samples: list[np.ndarray]) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter({"input": x} for x in samples)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.feeds, None)

    logging.disable(logging.WARNING)
    model = onnx.load(source)
    is_transformer = any(node.op_type == "Softmax" for node in model.graph.node)
    operators = ["MatMul"] if is_transformer else None
    quantization.quantize_static(
        model, target, Reader(), per_channel=True, op_types_to_quantize=operators
    )


def write_files(name: str, folder: Path, needs_int8: bool) -> None:
    source, target = (Case(name, 1, form).path(folder) for form in ("fp16", "int8"))
    if not source.exists():
        replicas.export(name, folder)
    if needs_int8 and not target.exists():
        replica = replicas.REPLICAS[name]
        samples = [replica.sample(replica.shapes[0]).numpy() for _ in range(CALIBRATION_SAMPLES)]
        quantise(source, target, samples)


def sample_of(case: Case) -> torch.Tensor:
    torch.manual_seed(1)
    return replicas.REPLICAS[case.model].sample(case.shape)


def compiled(case: Case, folder: Path) -> compiler.Program:
    precision = "fp16" if case.form == "int8" else case.form
    return compiler.compile(case.path(folder), "cuda", precision, {"input": case.shape})


def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def measure(
    cases: list[Case], folder: Path, all_compiled: threading.Barrier, gpu: threading.Lock
) -> list[Case]:
    """The forms of one model at one batch, fp16 first. They compile beside the other models."""
    try:
        programs, x = [compiled(case, folder) for case in cases], sample_of(cases[0])
        few, feed = {"input": x[:CHECKED_SAMPLES].numpy()}, {"input": x.cuda()}
        paths = [case.path(folder) for case in cases]
        expected = {path: replicas.reference(path).run(None, few)[0] for path in set(paths)}
        actual = [program.run(feed)[0].numpy()[:CHECKED_SAMPLES] for program in programs]
    finally:
        all_compiled.wait()
    with gpu:
        calls = [partial(program.run, feed) for program in programs]
        turns = [[median_ms(call, CALLS_IN_A_TURN) for call in calls] for _ in range(TURNS)]
        launches = [program.profile(feed) for program in programs]
    return [
        replace(
            case,
            ms=statistics.median(turn[i] for turn in turns),
            error=distance(actual[i], expected[paths[i]]),
            quantisation_error=distance(expected[paths[i]], expected[paths[0]]),
            launches=launches[i],
        )
        for i, case in enumerate(cases)
    ]


def report(cases: list[Case]) -> None:
    fp16 = {(each.model, each.batch): each.ms for each in cases if each.form == "fp16"}
    headings = ["model", "batch", "form", "launches", "ms", "fp16's time over it"]
    headings += ["error", "quantisation's error"]
    print_row(headings)
    print_row(["---"] * len(headings))
    ratios: dict[tuple[str, int], list[float]] = {}
    for case in cases:
        ratio = fp16[case.model, case.batch] / case.ms
        ratios.setdefault((case.form, case.batch), []).append(ratio)
        settings = case.model, case.batch, case.form, len(case.launches)
        errors = (f"{each:.1e}" for each in (case.error, case.quantisation_error))
        print_row([*settings, f"{case.ms:.3f}", f"{ratio:.2f}", *errors])
    for (form, batch), each in ratios.items():
        if form != "fp16":
            mean = statistics.geometric_mean(each)
            print(f"{form} at batch {batch}: {mean:.2f} times fp16's speed in the geometric mean")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", default="resnet50,vit-base")
    parser.add_argument("--batches", default="1,64")
    parser.add_argument("--forms", default="int8", help="int8 or bf16; fp16 is always timed")
    parser.add_argument("--replicas", type=Path, default=os.environ.get("FARM_REPLICAS"))
    parser.add_argument("--json", type=Path, help="also has the time of every launch")
    args = parser.parse_args()
    models, forms = args.models.split(","), ["fp16", *args.forms.split(",")]
    settings = itertools.product(models, map(int, args.batches.split(",")))
    todo = [[Case(model, batch, form) for form in forms] for model, batch in settings]
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(len(todo), spawn) as pool,
        spawn.Manager() as manager,
    ):
        folder = args.replicas or Path(scratch)
        for job in [pool.submit(write_files, name, folder, "int8" in forms) for name in models]:
            job.result()
        locks = manager.Barrier(len(todo)), manager.Lock()
        jobs = [pool.submit(measure, each, folder, *locks) for each in todo]
        cases = [case for job in jobs for case in job.result()]
    print(torch.cuda.get_device_name())
    report(cases)
    if args.json:
        args.json.write_text(json.dumps([asdict(each) for each in cases], indent=1))


if __name__ == "__main__":
    main()

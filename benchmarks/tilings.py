"""Times the candidate configurations of GEMMs and convolutions on a real GPU.

    python benchmarks/tilings.py OUT.jsonl [--precisions fp16,fp32] [--only TEXT]
    python benchmarks/tilings.py OUT.jsonl MODEL.onnx... [--batches 1,32]

Without models it takes the layers in `gemm_shapes.py`. This is the data to which the cost models in
`compiler/codegen/gpu/gemm/` are fitted. Each kernel is timed as `--tune` times it, and its result
must agree with the other candidates'. The summary says how much slower the cost model's choices are
than the best ones.
"""

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gemm_shapes
import numpy as np
import onnx

import compiler
from compiler import frontend, passes, targets
from compiler.codegen.gpu import block_gemm, gemm
from compiler.codegen.gpu.gemm.problem import Problem
from compiler.codegen.rendered import RenderedLaunch
from compiler.codegen.selection import family_of
from compiler.hardware.architectures import Architecture, MmaKind
from compiler.plan import Kernel
from compiler.runtime.gpu import Gpu
from compiler.schedule import schedule_graph
from compiler.toolchains.toolchain import CodeObject, Toolchain
from compiler.tuning.timer import KernelTimer

COMPARED_ELEMENTS = 1 << 16
KERNELS_IN_A_BUILD = 4


@dataclass(frozen=True)
class Case:
    name: str
    precision: str
    model: Callable[[], onnx.ModelProto | Path]
    batch: int = 1


@dataclass(frozen=True)
class Candidate:
    config: str
    cycles: float
    launches: Sequence[RenderedLaunch]


@dataclass(frozen=True)
class Layer:
    """One distinct GEMM of a case, with its cheapest candidates in order."""

    name: str
    precision: str
    problem: Problem
    candidates: list[Candidate]

    @property
    def kernels(self) -> list[Kernel]:
        every = (launch.kernel for each in self.candidates for launch in each.launches)
        return list({kernel.name: kernel for kernel in every}.values())


def pinned_shapes(path: Path, batch: int) -> dict[str, tuple[int, ...]]:
    """An open first axis is the batch. Other open axes get a usual length or side."""
    shapes = {}
    for port in compiler.read(path).inputs:
        guesses = itertools.chain([batch], itertools.repeat(128 if port.dtype.kind == "i" else 224))
        sizes = zip(port.shape, guesses, strict=False)
        shapes[port.name] = tuple(n if isinstance(n, int) else guess for n, guess in sizes)
    return shapes


def layers_of(case: Case, architecture: Architecture, count: int) -> list[Layer]:
    model = case.model()
    shapes = pinned_shapes(model, case.batch) if isinstance(model, Path) else None
    graph = frontend.import_model(model, shapes).graph
    graph = passes.optimize(graph, case.precision, architecture, compiler.Options())
    layers = []
    for spec in dict.fromkeys(call.spec for call in schedule_graph(graph, architecture).calls()):
        if (family := family_of(spec, architecture)) in (gemm.FAMILY, block_gemm.FAMILY):
            candidates = [
                Candidate(
                    str(config),
                    family.cost(spec, config, architecture),
                    family.render(spec, config, architecture),
                )
                for config in family.ranked(spec, architecture)[:count]
            ]
            layers.append(Layer(case.name, case.precision, Problem.of(spec), candidates))
    return layers


def build(target: str, kernels: Sequence[Kernel]) -> CodeObject:
    toolchain: Toolchain = targets.resolve(target).toolchain()
    return toolchain.build(kernels)


def measure(gpu: Gpu, layer: Layer, code: Sequence[CodeObject]) -> list[dict[str, Any]]:
    """A row for each candidate."""
    problem, times, results = layer.problem, [], []
    gpu.load(code, layer.kernels)
    timer = KernelTimer(gpu, scale=problem.k**-0.25)  # This keeps the sums near 1.
    for candidate in layer.candidates:
        times.append(timer.microseconds(candidate.launches))
        results.append(timer.take_ends(candidate.launches[-1].written[-1], COMPARED_ELEMENTS))
    usual = np.median(np.array(results, np.float32), axis=0)
    tolerance = 0.01 if layer.precision == "fp16" else 1e-4
    return [
        {"layer": layer.name, "precision": layer.precision}
        | {name: getattr(problem, name) for name in ("batches", "m", "n", "k")}
        | {"config": candidate.config, "cycles": round(candidate.cycles), "us": round(us, 2)}
        | {"agrees": bool(np.allclose(result, usual, tolerance, tolerance, equal_nan=True))}
        for candidate, us, result in zip(layer.candidates, times, results, strict=True)
    ]


def survey(
    target: str, preparations: Sequence[Callable[[], list[Layer]]], pool: Executor
) -> Iterator[list[dict[str, Any]]]:
    """The pool prepares and builds the later layers while the earlier ones are timed."""
    prepared, builds = [pool.submit(each) for each in preparations], {}
    for future in as_completed(prepared):
        for layer in future.result():
            kernels = layer.kernels
            parts = -(-len(kernels) // KERNELS_IN_A_BUILD)
            builds[id(layer)] = [
                pool.submit(build, target, kernels[i::parts]) for i in range(parts)
            ]
    gpu = targets.resolve(target).open_gpu()
    with gpu.current:
        for layer in (layer for future in prepared for layer in future.result()):
            yield measure(gpu, layer, [each.result() for each in builds[id(layer)]])


def without_async_copies(architecture: Architecture) -> Architecture:
    """An NVIDIA card that must use AMD's main loop, which can then be checked and timed on it."""
    warp_mma = tuple(x for x in architecture.matrix_instructions if x.kind is MmaKind.WARP)
    return dataclasses.replace(
        architecture, has_async_copy=False, tma=None, matrix_instructions=warp_mma
    )


def cases(args: argparse.Namespace) -> Iterator[Case]:
    for precision in args.precisions.split(","):
        for path, batch in itertools.product(args.models, args.batches.split(",")):
            yield Case(f"{path} at batch {batch}", precision, partial(Path, path), int(batch))
        if not args.models:
            for name, model in gemm_shapes.layers(precision):
                if args.only in name:
                    yield Case(name, precision, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--target", default="cuda", help="cuda, hip, or sim:ARCH to try it out")
    parser.add_argument("--batches", default="1,32", help="for models")
    parser.add_argument("--only", default="", help="the built-in layers with this in their name")
    parser.add_argument("--precisions", default="fp16")
    parser.add_argument("--candidates", type=int, default=12)
    parser.add_argument("--register-prefetch", action="store_true", help="use AMD's main loop")
    args = parser.parse_args()
    architecture = targets.resolve(args.target).architecture
    if architecture is None or not architecture.is_gpu:
        parser.error(f"{args.target} is not a GPU")
    if args.register_prefetch:
        architecture = without_async_copies(architecture)
    preparations = [partial(layers_of, each, architecture, args.candidates) for each in cases(args)]
    if not preparations:
        parser.error(f"no layer has {args.only!r} in its name")

    ratios, wrong = [], 0
    pool = ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))
    with args.out.open("a") as out, pool:
        for rows in survey(args.target, preparations, pool):
            out.writelines(json.dumps(row) + "\n" for row in rows)
            out.flush()
            chosen, best = rows[0], min(row["us"] for row in rows)
            flops = 2 * chosen["batches"] * chosen["m"] * chosen["n"] * chosen["k"]
            print(
                f"{chosen['layer']:50} {chosen['precision']} chosen {chosen['us']:8.1f} us "
                f"({flops / chosen['us'] / 1e6:3.0f} TFLOP/s), best {best:8.1f} us"
            )
            ratios.append(chosen["us"] / best)
            wrong += sum(not row["agrees"] for row in rows)
    mean = statistics.geometric_mean(ratios)
    print(f"Chosen over best: {mean:.3f} in the geometric mean, and {max(ratios):.2f} at most.")
    if wrong:
        raise SystemExit(f"{wrong} candidates disagree with the others: see {args.out}")


if __name__ == "__main__":
    main()

"""Times the candidate tilings of every matrix product in some models, on a real GPU.

    python benchmarks/tilings.py OUT.jsonl MODEL.onnx... [--batches 1,32] [--precisions fp16]

This is the data that the cost model in `compiler/codegen/tilings.py` is checked against. Each
product is compiled once for each plausible tiling, and each kernel is replayed by itself. The
summary says how much slower the model's choices are than the best ones.
"""

import argparse
import dataclasses
import itertools
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

import compiler
from compiler import pipeline, targets
from compiler.codegen import gpu_gemm, kernels, tilings
from compiler.runtime import gpu

REPLAYS = 10


def build_one(kernel):
    return targets.resolve("cuda").toolchain().build([kernel])


def time_alone(stretch, words):
    """Stands in for the profiler: milliseconds of each distinct kernel, back to back."""
    driver, known, times = stretch.gpu.driver, {}, []
    for call, blocks in stretch.launches(words):
        if (key := int(call.function)) not in known:
            graph, samples = driver.record([(call, blocks)] * REPLAYS), []
            for _ in range(4):
                start = driver.mark()
                driver.replay(graph)
                end = driver.mark()
                driver.synchronize()
                samples.append(driver.elapsed_ms(start, end) / REPLAYS)
            driver.destroy_graph(graph)
            known[key] = min(samples)
        times.append(known[key])
    return times


def survey(path, batch, precision, candidates, pool):
    """A row for each launch of a product, when all of its candidates are launched in turn."""
    rows, tried = [], []

    def all_plausible(architecture, gemm, lanes):
        tried[:] = tilings.ranked(architecture, gemm, lanes)[:candidates]
        return [(tiling, 1) for tiling in tried]

    def generate(context, group):
        launches, gemm = (
            gpu_gemm.generate_gpu_gemm(context, group),
            gpu_gemm.Gemm(group.anchor),
        )
        sizes = {name: getattr(gemm, name) for name in ("batches", "rows", "columns", "depth")}
        sizes |= {"taps": gemm.k // gemm.k_shape[-1], "epilogue": len(group.nodes)}
        number = len(rows)
        for rank, (tiling, launch) in enumerate(zip(tried, launches, strict=True)):
            described = {"tiling": dataclasses.astuple(tiling), "kernel": launch.kernel.name}
            rows.append({"product": number, "rank": rank, **sizes, **described})
        return launches

    with (
        mock.patch.object(gpu_gemm, "choose_tilings", all_plausible),
        mock.patch.object(kernels, "generate_gpu_gemm", generate),
        mock.patch.object(pipeline, "build", lambda _, ks, *rest: tuple(pool.map(build_one, ks))),
        mock.patch.object(gpu._GpuRoutine, "time", time_alone),
    ):
        (port,) = compiler.read(path).inputs
        usual = 128 if port.dtype.kind == "i" else 224
        shape = (batch, *(n if isinstance(n, int) else usual for n in port.shape[1:]))
        program = compiler.compile(path, "cuda", precision, {port.name: shape})
        feed = {port.name: np.random.default_rng(0).uniform(1, 3, shape).astype(port.dtype)}
        us = {each.name: each.ms * 1e3 for each in program.profile(feed)}
    registers = {each.name: each.registers for each in program.kernels}
    case = {"model": path.parent.name, "batch": batch, "precision": precision}
    return [
        row | case | {"us": us[row["kernel"]], "registers": registers[row["kernel"]]}
        for row in rows
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--batches", default="1,32")
    parser.add_argument("--precisions", default="fp16")
    parser.add_argument("--candidates", type=int, default=10)
    args = parser.parse_args()
    cases = itertools.product(args.precisions.split(","), args.batches.split(","), args.models)
    spawn = multiprocessing.get_context("spawn")
    with args.out.open("a") as out, ProcessPoolExecutor(mp_context=spawn) as pool:
        for precision, batch, path in cases:
            started = time.perf_counter()
            rows = survey(path, int(batch), precision, args.candidates, pool)
            out.writelines(json.dumps(row) + "\n" for row in rows)
            out.flush()
            products = [
                [r["us"] for r in g] for _, g in itertools.groupby(rows, lambda r: r["product"])
            ]
            chosen, best = sum(each[0] for each in products), sum(map(min, products))
            took = time.perf_counter() - started
            print(f"{path.parent.name} {precision} batch {batch}: chosen {chosen:.0f} us, "
                  f"best {best:.0f} us ({took:.0f} s)", flush=True)  # fmt: skip


if __name__ == "__main__":
    main()

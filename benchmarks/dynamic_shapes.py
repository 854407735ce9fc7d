"""What it costs to leave shapes symbolic.

    python -m benchmarks.dynamic_shapes [--target T] [--replicas FOLDER] [PART ...]

pinned      symbolic against pinned programs at fp16, and what the first call at a new shape adds
embedding   a cold compile, the program's size, and a run at every length from 1 to 65,536
memory      host and device memory over 1,000 calls at random shapes
selection   the kernels of TopK, NonMaxSuppression, NonZero and CumSum, on large inputs

`pinned` needs a folder that replicas.py has filled. The embedding's lengths take minutes, unless
--step thins them out.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

import compiler
from tests.compiler.network import END, Network
from tests.families import detectors, sequences

LONGEST = 65536
CALLS = 1000
RANDOM = np.random.default_rng(0)
PINNED = {
    "resnet50": (
        [(1, 3, 224, 224), (32, 3, 224, 224)],
        [(1, 3, n, 200) for n in range(160, 280, 8)],
    ),
    "bert-base": ([(1, 128), (32, 128)], [(1, n) for n in range(20, 200, 12)]),
}
"""The shapes that are compared, and the new ones."""


def milliseconds(call: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    call(*arguments)
    return (time.perf_counter() - started) * 1e3


def sample(shape: tuple[int, ...]) -> np.ndarray:
    return RANDOM.integers(1, 50, shape) if len(shape) == 2 else RANDOM.random(shape, np.float32)


def embedding(args: argparse.Namespace) -> None:
    net = Network()
    table, ids = net.weights(50, 16), sample((1, LONGEST))
    model = net.model(net.Gather(table, net.input("ids", ["batch", "length"], np.int64)))
    started = time.perf_counter()
    program = compiler.compile(model, args.target, options=compiler.Options(cache=False))
    seconds, expected = time.perf_counter() - started, table[ids]
    lengths = [*range(1, LONGEST, args.step), LONGEST]
    wrong = sum(
        not np.array_equal(program.run({"ids": ids[:, :n]})[0], expected[:, :n]) for n in lengths
    )
    print(
        f"embedding: compiled cold in {seconds:.2f} s to {program.size_bytes / 1e3:.1f} KB; "
        f"{wrong} of {len(lengths)} lengths wrong"
    )


def pinned(args: argparse.Namespace) -> None:
    for name, (compared, new) in PINNED.items():
        path = args.replicas / name / "model.onnx"
        symbolic = compiler.compile(path, args.target, "fp16")
        for shape in compared:
            fixed = compiler.compile(path, args.target, "fp16", {"input": shape})
            feed = {"input": sample(shape)}
            ours, best = (statistics.median(each.benchmark(feed, 50)) for each in (symbolic, fixed))
            print(f"{name} {shape}: symbolic {ours:.3f} ms, pinned {best:.3f}, {ours / best:.2f}x")
        added = []
        for shape in new:
            feed = {"input": sample(shape)}
            first = milliseconds(symbolic.run, symbolic.to_device(feed))
            added.append(first - statistics.median(symbolic.benchmark(feed)))
        print(
            f"{name}: a new shape adds {statistics.median(added):.2f} ms, at most {max(added):.2f}"
        )


def memory(args: argparse.Namespace) -> None:
    def image() -> dict[str, np.ndarray]:
        shape = (1, 3, *RANDOM.integers(32, 400, 2))
        return {"image": sample(shape), "threshold": np.array(0.3, np.float32)}

    def text() -> dict[str, np.ndarray]:
        shape = RANDOM.integers(1, 33), RANDOM.integers(1, sequences.LONGEST)
        return {"ids": sample(shape), "mask": sample(shape)}

    for family, feed in ((detectors.retinanet, image), (sequences.bert, text)):
        program, readings = compiler.compile(family(), args.target), []
        for call in range(1, CALLS + 1):
            program.run(feed())
            if call % (CALLS // 4) == 0:
                host, device = psutil.Process().memory_info().rss, program.peak_device_bytes or 0
                readings.append(f"{call}: {host / 1e6:.0f} and {device / 1e6:.0f}")
        print(f"{family.__name__}: MB of host and device memory at call {', '.join(readings)}")


def selection(args: argparse.Namespace) -> None:
    def measure(title: str, build: Callable[..., object], *arrays: np.ndarray) -> None:
        net, feed = Network(), {f"x{i}": array for i, array in enumerate(arrays)}
        inputs = (net.input(name, [None] * x.ndim, x.dtype) for name, x in feed.items())
        program = compiler.compile(net.model(build(net, *inputs)), args.target)
        call = statistics.median(program.benchmark(feed))
        kernels = " + ".join(f"{each.ms:.3f}" for each in program.profile(feed))
        print(f"{title}: {call:.3f} ms a call; kernels {kernels}")

    def noise(*shape: int) -> np.ndarray:
        return RANDOM.random(shape, np.float32)

    for rows, length, k in (
        (1, 120_000, 1000),
        (1, 30_000_000, 1000),
        (100_000, 64, 8),
        (1, 10**6, 10**6),
    ):
        title = f"TopK, {k} of {rows} x {length}"
        measure(title, lambda net, x, k=k: net.TopK(x, [k], outputs=2)[1], noise(rows, length))
    for classes, count, most in ((1, 5000, END), (80, 10647, 20)):
        corners = noise(1, count, 2) * 800
        measure(
            f"NonMaxSuppression, {classes} x {count}",
            lambda net, *both, most=most: net.NonMaxSuppression(*both, [most], [0.5]),
            np.concatenate([corners, corners + 10 + noise(1, count, 2) * 90], 2),
            noise(1, classes, count),
        )
    x = noise(30_000_000)
    measure("NonZero, 3000 of 30M", lambda net, x: net.NonZero(net.Less(x, 1e-4)), x)
    measure("CumSum of 30M", lambda net, x: net.CumSum(x, 0), x)


def main() -> None:
    parts = {part.__name__: part for part in (pinned, embedding, memory, selection)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--target", default="auto")
    parser.add_argument("--replicas", type=Path)
    parser.add_argument("--step", type=int, default=1, help="between the embedding's lengths")
    args = parser.parse_args()
    names = args.parts or list(parts)
    if unknown := set(names) - set(parts):
        parser.error(f"no part is called {unknown.pop()!r}")
    if "pinned" in names and not args.replicas:
        parser.error("the part `pinned` needs --replicas")
    sys.stdout.reconfigure(line_buffering=True)
    print(compiler.describe_target(args.target).hardware)
    for name in names:
        parts[name](args)


if __name__ == "__main__":
    main()

"""What the runtime itself costs, on plans of tiny kernels.

    python -m benchmarks.runtime [TARGET]

`null` is the GPU path over a driver that does nothing, and so shows the Python alone.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import psutil

from compiler import targets
from compiler.ir.dims import Symbol
from compiler.ir.types import F16, F32
from compiler.plan import Block, Buffer, HostLoop, LaunchSequence
from compiler.runtime.driver import Driver
from compiler.runtime.gpu import Gpu
from tests.compiler.runtime.plans import Writer, alone, vector, weight

LAUNCHES = 300
TRIPS = 1000


def null_gpu(*_: object) -> Gpu:
    addresses, pinned = itertools.count(1 << 32, 1 << 32), np.zeros(1 << 20, np.uint8)
    methods = dict.fromkeys(Driver.__abstractmethods__, lambda *_: 0) | {
        "allocate": lambda *_: next(addresses),
        "allocate_pinned": lambda *_: pinned.ctypes.data,
        "dlpack_device": (12, 0),
        "can_update_graphs": True,
        "update": lambda *_: 0,
    }
    return Gpu(type("NullDriver", (Driver,), methods)())


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def calls(writer: Writer) -> None:
    program = writer.doubling(Symbol("n"), 2)
    samples = program.benchmark({"x0": np.ones(1, F32)}, 5000)
    print(f"a call of 2 launches at a known shape: {statistics.median(samples) * 1e3:.1f} us")


def new_shapes(writer: Writer) -> None:
    """Each launch has sizes of its own, which is more than a real model has."""
    n = Symbol("n")
    chain = [vector(n) for _ in range(LAUNCHES + 1)]
    launches = tuple(
        writer.add(chain[at + 1], chain[at], chain[at], sizes={"p": (n + at) // 2 * n, "q": n + at})
        for at in range(LAUNCHES)
    )
    sequence = LaunchSequence(launches, (tuple(chain[1:-1:2]), tuple(chain[2:-1:2])), (chain[-1],))
    program, process = writer.program((chain[0],), [sequence], (chain[-1],)), psutil.Process()
    samples, resident = [], []
    for length in np.random.default_rng(0).permutation(1000) + 1:
        feed = program.to_device({"x0": np.zeros(length, F32)})
        samples.append(seconds(lambda feed=feed: program.run(feed)))
        program.run(feed)
        resident.append(process.memory_info().rss)
    print(
        f"a call of {LAUNCHES} launches at a new shape: {statistics.median(samples) * 1e3:.2f} ms"
    )
    print(f"memory from shape 100 to 1000: {(resident[-1] - resident[99]) / 1e6:+.1f} MB")


def loop(writer: Writer) -> None:
    x, state, following, at = vector(1), vector(1), vector(1), Symbol("at")
    step = alone(writer.add(following, state, state, sizes={"at": at}))
    outputs = (vector(1), Buffer(F32, (TRIPS, 1)))
    body = Block((state,), (step,), (following, following))
    program = writer.program((x,), [HostLoop(TRIPS, at, body, 1, 1, (x,), outputs, ())], outputs)
    each = statistics.median(program.benchmark({"x0": np.zeros(1, F32)}, 10)) / TRIPS
    print(f"an iteration of a loop that stacks: {each * 1e3:.1f} us")


def weights(writer: Writer) -> None:
    """As much as VGG-19 has, as one transposed matrix."""
    source = np.random.default_rng(0).standard_normal((5734, 25088), F32)
    for dtype in (F32, F16):
        buffers = (weight(source.T, dtype),)
        taken = seconds(lambda buffers=buffers: writer.program((), [], buffers))
        print(f"{source.nbytes / 1e6:.0f} MB of transposed weights to {dtype.name}: {taken:.2f} s")


def main(target: str = "cpu") -> None:
    if target == "null":
        target, targets.Target.open_device = "sim:sm_80", null_gpu
    for measure in (calls, new_shapes, loop, weights):
        measure(Writer(target))


if __name__ == "__main__":
    main(*sys.argv[1:])

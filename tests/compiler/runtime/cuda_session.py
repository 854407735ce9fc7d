"""Run by test_cuda.py, in a process whose `libcuda.so.1` is the stand-in."""

import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import compiler
from compiler.ir.dims import Symbol
from compiler.plan import LaunchSequence
from compiler.runtime.cuda import CudaDriver
from tests.compiler.runtime.plans import Writer, vector

libcuda = ctypes.CDLL("libcuda.so.1")
folder = Path(sys.argv[1])
x = np.arange(100, dtype=np.float32)

info = compiler.describe_target("auto")
assert (info.name, info.arch, info.hardware) == ("cuda", "sm_90", "Stand-in")
assert (info.driver, info.gpu, libcuda.live_objects()) == ("CUDA 13.0", True, 0)

program = Writer("cuda").doubling(Symbol("n"), 3, shared_bytes=200 << 10)
for _ in range(3):
    np.testing.assert_array_equal(program.run({"x0": x})[0], 8 * x)
assert (libcuda.launches(), libcuda.replays()) == (3, 2)
assert [each.ms for each in program.profile({"x0": x})] == [1, 1, 1]
assert program.run({"x0": x[:0]})[0].shape == (0,)

with ThreadPoolExecutor(1) as thread:
    (y,) = thread.submit(program.run, program.to_device({"x0": x})).result()
assert y.__dlpack_device__() == (2, 0)
y.__dlpack__()
np.testing.assert_array_equal(program.run({"x0": y})[0], 64 * x)

# New inputs and outputs change two launches of nine, which are then updated in one graph.
longer = Writer("cuda").doubling(100, 9)
feeds = [longer.to_device({"x0": x + i}) for i in range(5)]
launches = libcuda.launches()
results = [longer.run(feed)[0] for feed in feeds]
assert libcuda.launches() - launches == 9
np.testing.assert_array_equal([each.numpy() for each in results], [512 * (x + i) for i in range(5)])
del longer, feeds, results

# Only a graph in which a kernel stages its weights gives up L1 cache, and then all its nodes do.
assert libcuda.carveouts() == 0
writer, (a, b, c) = Writer("cuda"), [vector(100) for _ in range(3)]
first = writer.add(b, a, a)
first = replace(first, kernel=replace(first.kernel, stages_weights=True))
sequence = LaunchSequence((first, writer.add(c, b, b)), ((b,),), (c,), ())
writer.program((a,), [sequence], (c,)).benchmark({"x0": x}, 1)
assert libcuda.carveouts() == 2

driver = CudaDriver()
with driver, pytest.raises(compiler.Error, match="CUDA_ERROR_OUT_OF_MEMORY") as caught:
    driver.allocate(1 << 40)
assert caught.value.category == "oom"
with driver:
    memory = driver.allocate(256)
    driver.copy(memory + 128, memory, 128)
    driver.free(memory)
driver.close()

Writer("cuda:sm_90").doubling(100, 2).save(folder / "hopper")
np.testing.assert_array_equal(compiler.load(folder / "hopper").run({"x0": x})[0], 4 * x)
Writer("cuda:sm_80").doubling(100, 2).save(folder / "ampere")
with pytest.raises(compiler.Error, match=r"built for sm_80, and .* is sm_90"):
    compiler.load(folder / "ampere")

del program, y
assert (libcuda.live_objects(), libcuda.context_depth()) == (0, 0)
print("finished")

"""Runs a few blocks of each kernel on the simulator, over tensors too large to fill.

The simulator's large allocations read as NaN and take no memory until they are written. An input is
one short pattern of numbers, mapped again and again. Whatever depends on a block that did not run
is therefore NaN, and every other element of the result must be right.
"""

import ctypes
import mmap
import os
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np

import compiler
from compiler.runtime import sim
from compiler.runtime.device import view
from compiler.runtime.dlpack import tensor_of

PATTERN_LENGTH = 1021 * mmap.PAGESIZE // 2
"""It has a large prime factor, so an address that is off by a power of two finds another number."""

_MAP_FIXED = 0x10
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


@cache
def pattern():
    """Element `i` of every input is `pattern()[i % PATTERN_LENGTH]`. fp16 holds each exactly."""
    return np.random.default_rng(0).integers(-512, 512, PATTERN_LENGTH) / 256


@cache
def _pattern_file(dtype):
    descriptor = os.memfd_create("pattern")
    os.write(descriptor, pattern().astype(dtype).tobytes())
    return descriptor


class _SparseGpu(sim.SimulatedGpu):
    def prepare(self, stretch):
        """No two buffers share memory, or a block that did not run would leave stale numbers."""
        slots = tuple((buffer,) for slot in stretch.slots for buffer in slot)
        return super().prepare(replace(stretch, slots=slots))

    def write(self, address, source, dtype):
        if not isinstance(source.base, _Placeholder):
            super().write(address, source, dtype)
        elif source.size <= 4 * PATTERN_LENGTH:
            super().write(address, np.resize(pattern(), source.shape), dtype)
        else:
            period = PATTERN_LENGTH * dtype.itemsize
            for start in range(0, source.nbytes, period):
                place = (address + start, min(period, source.nbytes - start), mmap.PROT_READ)
                flags = mmap.MAP_PRIVATE | _MAP_FIXED
                mapped = _libc.mmap(*place, flags, _pattern_file(dtype), 0)
                assert mapped == address + start, os.strerror(ctypes.get_errno())


class _Placeholder(bytes):
    """The memory of an array that stands for the pattern."""


def run_sparsely(model, target, precision, options, shapes, dtype):
    """The model's one output, as a view of the simulator's memory. `shapes` are by input name."""
    with mock.patch.object(sim, "SimulatedGpu", _SparseGpu):
        program = compiler.compile(model, target, precision, options=options)
    feed = {
        name: np.ndarray(shape, dtype, _Placeholder(8), strides=[0] * len(shape))
        for name, shape in shapes.items()
    }
    with sim.sampling_blocks():
        (result,) = program.run(program.to_device(feed))
    return view(tensor_of(result))

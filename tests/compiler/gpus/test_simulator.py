"""What would go wrong on a GPU, perhaps only now and then, goes wrong on the simulator always."""

import os
import subprocess
import sys

import numpy as np
import pytest

from compiler.errors import Category, Error
from tests.compiler.gpus.kernels import simulate

PRELUDE = """
struct alignas(16) Four { float v[4]; };
const float TABLE[] = {1, 2, 3, 4};
#define T thread_index()
#define S reinterpret_cast<float*>(shared_memory())
DEVICE float deep(i64 n) { volatile float pad[64] = {}; return n ? deep(n + 1) + pad[n % 64] : 0; }
"""

# Each runs as 64 threads with 100 floats in x, n = 100, and 64 floats of shared memory.
FAULTS = {
    "write_past_end": ("x[n] = 1;", "writes 4 bytes at offset 400 of argument 0"),
    "read_past_padding": ("x[0] = x[128];", "reads 4 bytes at offset 512 of argument 0"),
    "read_before_start": ("x[0] = x[-1];", "reads 4 bytes at offset -4 of argument 0"),
    "wild_pointer": ("x[n << 35] = 1;", "out of bounds"),
    "past_shared": ("S[T + 1] = 1;", "thread 63 .* offset 256 of shared memory, which has 256"),
    "atomic_past_end": ("atomic_add(x + n, 1.f);", "out of bounds: it updates"),
    "misaligned": ("*(Four*)(x + 8) = *(Four*)(x + n / 100);", "misaligned: it reads 16 bytes"),
    "barrier_skipped": ("if (T != 40) barrier();", "thread 40 .* at the end of the kernel"),
    "barrier_skipped_by_warp": ("if (T < 32) barrier();", "thread 32 .* diverges"),
    "two_barriers": ("if (T & 1) barrier();\nelse barrier();", "at a barrier .* at a barrier"),
    "shuffle_by_some": ("if (T & 1) x[T] = shuffle(1.f, 1);", "diverges: it is at a shuffle"),
    "read_after_write": ("S[T] = 1; x[T] = S[T ^ 1];", "races: it writes .* thread 0 has read"),
    "write_after_read": (
        "S[T] = 1; barrier(); x[T] = S[0]; if (T == 63) S[0] = 2;",
        "thread 63 .* races: it writes byte 0",
    ),
    "read_after_atomics": ("atomic_add(S, 1.f); if (T == 63) x[0] = S[0];", "races: it reads"),
    "no_barrier_after_wait": (
        "if (T == 0) copy16(S, x, true); copy_commit(); barrier(); copy_wait<0>(); x[T] = S[0];",
        "races: it reads byte 0 of shared memory, which thread 0 has written",
    ),
    "copy_past_end": ("if (T == 0) copy16(S, x + 128, true);", "out of bounds: it reads 16"),
    "division_by_zero": ("x[T] = T / (n - 100);", "divides an integer by zero"),
    "signed_overflow": ("x[0] = (int)n * (T << 20);", "thread 21 .* overflows a signed integer"),
    "endless_recursion": ("x[0] = deep(n);", "overflows its stack"),
}
SOUND = {
    "fresh_shared": "x[T] = S[T];",
    "padding": "x[T] = x[127];",
    "constant": "x[T] = TABLE[T % 4];",
    "unread_source": "if (T == 0) copy16(S, x + 999, false); copy_commit(); copy_wait<0>();"
    "barrier(); x[T] = S[T % 4];",
    "two_groups": "if (T) return; copy16(S, x, true); copy_commit(); copy16(S + 4, x, true);"
    "copy_commit(); copy_wait<1>(); x[10] = S[1]; x[11] = S[5];",
    "whole_warp": "x[T] = shuffle(1.f, 0);",
}


@pytest.fixture(scope="module")
def run():
    bodies = {name: body for name, (body, _) in FAULTS.items()} | SOUND
    source = "".join(
        f"KERNEL(64) {name}(float* x, i64 n) {{ {body} }}\n" for name, body in bodies.items()
    )
    module = simulate("sm_80", PRELUDE + source, list(bodies))

    def run(name, threads=64, shared_bytes=256, extra=()):
        x = np.arange(100, dtype=np.float32)
        module.run(name, x, 100, *extra, threads=threads, shared_bytes=shared_bytes)
        return x

    return run


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_an_error_and_the_next_launch_works(run, name):
    with pytest.raises(Error, match=f"kernel {name} faulted on simulated sm_80") as raised:
        run(name)
    raised.match(FAULTS[name][1])
    assert raised.value.category is Category.DEVICE
    assert run("constant")[:5].tolist() == [1, 2, 3, 4, 1]


@pytest.mark.parametrize("name", ["fresh_shared", "padding"])
def test_memory_that_nobody_wrote_reads_as_nan(run, name):
    assert np.isnan(run(name)[:64]).all()


def test_a_copy_that_is_not_valid_gives_zeros_and_reads_nothing(run):
    assert not run("unread_source")[:64].any()


def test_a_copy_lands_only_when_its_group_is_waited_for(run):
    np.testing.assert_array_equal(run("two_groups")[10:12], [1, np.nan])


def test_a_warp_instruction_needs_a_whole_warp(run):
    with pytest.raises(Error, match="a shuffle with 16 of its warp's 32 lanes"):
        run("whole_warp", threads=48)


def test_a_launch_is_held_to_the_card_and_to_the_kernel(run):
    with pytest.raises(Error, match="sm_80 has 166912"):
        run("constant", shared_bytes=166913)
    with pytest.raises(Error, match="outside the limits"):
        run("constant", threads=1025)
    with pytest.raises(Error, match="number of arguments"):
        run("constant", extra=(1,))


@pytest.mark.slow
def test_the_fibers_for_other_processors_do_the_same():
    environment = os.environ | {"CXX": f"{os.environ.get('CXX', 'g++')} -DFARM_PORTABLE_FIBERS"}
    command = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider", "-mnot slow", __file__]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout

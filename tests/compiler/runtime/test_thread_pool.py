import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from compiler.hardware import processors
from compiler.ir.dims import Symbol
from compiler.ir.types import I64
from compiler.plan import LaunchSequence
from tests.compiler.runtime.plans import Writer, vector


@pytest.fixture
def many_cores(monkeypatch):
    """More threads than cores is the hardest case for the pool."""
    monkeypatch.setattr(processors, "usable_cores", lambda wanted: wanted)


def counting(threads):
    """Each of 50 launches counts in every task. The last notes the workspace that it was given."""
    writer, n = Writer("cpu"), Symbol("n")
    x, counts, spaces = vector(n), vector(n, I64), vector(n, I64)
    clear = writer.launch("y[i] = 0", n, y=counts)
    count = writer.launch("__atomic_fetch_add(&y[count - 1 - i], 1, 0)", n, y=counts)
    note = writer.launch("y[i] = (long)workspace", n, shared_bytes=100, y=spaces)
    sequence = LaunchSequence((clear, *[count] * 50, note), (), (counts, spaces))
    return writer.program((x,), [sequence], (counts, spaces), threads=threads)


def check(program, threads, tasks):
    counts, spaces = program.run({"x0": np.zeros(tasks, np.float32)})
    assert (counts == 50).all()
    distinct = np.unique(spaces)
    assert len(distinct) <= threads
    assert (distinct % 64 == 0).all()
    assert (np.diff(distinct) >= 100).all()


def test_every_task_runs_once_whatever_the_threads(many_cores):
    programs = {threads: counting(threads) for threads in (8, 1, 3, 2)}

    def stress(threads):
        for tasks in (0, 1, 2, 7, 127, 129, 20_000) * 5:
            check(programs[threads], threads, tasks)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(stress, programs))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_starts_its_own_workers(many_cores):
    program = counting(3)
    check(program, 3, 1000)
    child = os.fork()
    if not child:
        try:
            check(program, 3, 1000)
            os._exit(len(os.listdir("/proc/self/task")))  # noqa: PTH208
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    check(program, 3, 1000)


def test_threads_stay_within_the_affinity_mask(monkeypatch):
    monkeypatch.setattr(processors, "_quota", lambda: None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {2, 3, 5})
    assert [processors.usable_cores(wanted) for wanted in (None, 2, 64)] == [3, 2, 3]

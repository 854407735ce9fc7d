"""A forked child can run and compile, whatever the parent's other threads were doing."""

import multiprocessing
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import compiler
from compiler.runtime import cpu
from compiler.runtime.memory import Memory
from compiler.runtime.sim import SimDriver
from compiler.saved import file
from tests.compiler.network import Network

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

FEED = {"x": np.float32([-1, 2])}
HANG_SECONDS = 120


def relu(target):
    net = Network()
    return compiler.compile(net.model(net.Relu(net.input("x", ["n"]))), target)


def check(program):
    assert program.run(FEED)[0].tolist() == [0, 2]


@contextmanager
def thread_paused_in(owner, name, work):
    """Another thread does `work`, and stays in its first call of `owner.name` meanwhile."""
    original, arrived, resume = getattr(owner, name), threading.Event(), threading.Event()

    def paused(*arguments):
        if not arrived.is_set():
            arrived.set()
            resume.wait()
        return original(*arguments)

    thread = threading.Thread(target=work)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, paused)
        thread.start()
        try:
            assert arrived.wait(HANG_SECONDS)
            yield
        finally:
            resume.set()
            thread.join()


def succeeds_in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(HANG_SECONDS)
    child.kill()
    return child.exitcode == 0


@pytest.mark.parametrize(
    ("target", "owner", "name"), [("cpu", Memory, "arena"), ("sim:gfx942", SimDriver, "upload")]
)
def test_a_child_runs_the_program_that_another_thread_was_running(target, owner, name):
    program = relu(target)
    with thread_paused_in(owner, name, lambda: check(program)):
        assert succeeds_in_a_child(lambda: check(program))
    check(program)


def test_a_child_builds_the_runtime_that_another_thread_was_building(monkeypatch):
    monkeypatch.setattr(cpu, "_built", {})
    with thread_paused_in(cpu, "build", lambda: relu("cpu")):
        assert succeeds_in_a_child(lambda: check(relu("cpu")))


def test_a_child_computes_the_property_that_another_thread_was_computing():
    program = relu("cpu")
    with thread_paused_in(file, "size_without_weights", lambda: program.size_bytes):
        assert succeeds_in_a_child(lambda: program.size_bytes)

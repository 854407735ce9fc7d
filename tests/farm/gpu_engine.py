"""An engine for a GPU that is not there. It compiles without it, and writes down when it uses it.

A model's doc_string asks for a fault of `faulty_engine` in "prepare", "load" or "run". Each line of
the file that GPU_JOURNAL names has a node, a phase, and when it began and ended.
"""

import os
import time
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace

import onnx

compiles_without_device = True

DISTURBING = {frozenset([phase, "run"]) for phase in ("load", "run")}
"""The overlaps that would spoil a timing."""


def device_name(target):
    return "a fake GPU"


@contextmanager
def phase(name):
    began = time.monotonic()
    yield
    with Path(os.environ["GPU_JOURNAL"]).open("a") as journal:
        print(os.environ["FARM_CACHE"], os.getpid(), name, began, time.monotonic(), file=journal)


def overlaps(journal):
    """The pairs of phases in which two jobs of one node were at the same time."""
    spans = {}
    for node, job, name, began, ended in map(str.split, journal.read_text().splitlines()):
        spans.setdefault((node, job, name), [float(began), None])[1] = float(ended)
    return {
        frozenset([a[2], b[2]])
        for (a, (a_began, a_ended)), (b, (b_began, b_ended)) in combinations(spans.items(), 2)
        if a[0] == b[0] and a[1] != b[1] and a_began < b_ended and b_began < a_ended
    }


class Program:
    def __init__(self, prepared):
        self.prepared = prepared

    def run(self, feed):
        with phase("run"):
            time.sleep(0.001)
            return self.prepared.run([*feed.values()])


def compile(request):
    from tests.farm import faulty_engine

    model = onnx.load(request.path)
    with phase("compile"):
        prepared = faulty_engine.prepare(model, "CUDA")
    if request.before_device:
        request.before_device()
    with phase("load"):
        time.sleep(0.03)
        faulty_engine.misbehave(model, "load")
    return Program(prepared)


needs_the_gpu = SimpleNamespace(compile=compile, device_name=device_name)

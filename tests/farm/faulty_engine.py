"""An onnx.backend for chains of a few operators, which misbehaves as a model's doc_string asks.

BROKEN_OPERATOR names an operator that it gets wrong; BROKEN_NODE makes it crash on everything.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

OPERATORS = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Tanh": np.tanh,
    "Cast": np.copy,
    "Identity": np.copy,
}


def segfault():
    print("last words", flush=True)
    ctypes.string_at(0)


def hang():
    subprocess.Popen(["sleep", "600"])
    ctypes.CDLL(None).sleep(600)
    time.sleep(600)


def hog():
    kept = []
    while len(kept) < 60:
        kept.append(np.ones(50 << 20, np.uint8))
    time.sleep(600)


def gpu_fault():
    print("Memory access fault by GPU node-2 on address 0x7f00", file=sys.stderr, flush=True)
    os.abort()


def babble():
    os.write(2, b"\xff\xfe\0" * 1_000_000)
    raise RuntimeError("begins \0 \udcff " + "x" * 3_000_000 + " ends")


def full_disk():
    Path("/dev/full").write_text("kernel")


def kill_supervisor():
    subprocess.Popen(["sleep", "600"])
    os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)


def unsupported():
    raise NotImplementedError("unsupported operator Frobnicate")


def gated():
    Path(f"{os.environ['GATE']}-reached").touch()
    while not Path(os.environ["GATE"]).exists():
        time.sleep(0.05)


def short_of_memory():
    """Until the gate's file exists, which its first call makes: as if another job had held it."""
    if not (gate := Path(os.environ["GATE"])).exists():
        gate.touch()
        raise MemoryError("on the device")


def dawdle():
    time.sleep(0.1)


def paced():
    gated()
    dawdle()


def leave():
    sys.exit(0)


class Prepared:
    def __init__(self, model):
        self.model = model

    def run(self, inputs):
        misbehave(self.model, "run")
        (value,) = inputs
        for node in self.model.graph.node:
            value = OPERATORS[node.op_type](value)
            if node.op_type == os.environ.get("BROKEN_OPERATOR"):
                value = value + 1
        return [value]


def misbehave(model, now):
    fault, _, when = model.doc_string.partition(" in ")
    if fault and (when or "prepare") == now:
        globals()[fault]()


def prepare(model, device):
    if os.environ.get("BROKEN_NODE"):
        segfault()
    misbehave(model, "prepare")
    return Prepared(model)

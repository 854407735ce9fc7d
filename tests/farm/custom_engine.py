"""An engine to the farm's own protocol, for chains of a few operators. Its clock is made up.

A commit of a test's repository appends assignments to this text.
"""

import os
import signal

import numpy as np
import onnx

__version__ = "2.5"

OPERATORS = {"Abs": np.abs, "Neg": np.negative, "Tanh": np.tanh, "Identity": np.copy}
COST_MS = dict.fromkeys(OPERATORS, 1.0)
WRONG = CRASHES = WRONG_WHEN_TIMED = None


def device_name(target):
    return "Abacus" if target == "cpu" else None


def compile(request):
    return Program(onnx.load(request.path).graph.node, request)


class Program:
    size_bytes = 1000

    def __init__(self, nodes, request):
        self.nodes = nodes
        self.wrong = request.options.get("wrong", WRONG)
        self.crashes = request.options.get("crashes", CRASHES)
        kernels = [(n.op_type, COST_MS[n.op_type], n.op_type == self.wrong) for n in nodes]
        self.code_hash = f"{request.precision} {kernels}"

    def run(self, feed):
        values = dict(feed)
        for node in self.nodes:
            if self.crashes in (node.op_type, "*"):
                print("last words", flush=True)
                os.kill(os.getpid(), signal.SIGSEGV)
            value = OPERATORS[node.op_type](values[node.input[0]])
            values[node.output[0]] = value + (self.wrong in (node.op_type, "*"))
        return values

    def run_timed(self, feed):
        outputs = self.run(feed)
        self.timed_calls = getattr(self, "timed_calls", 0) + 1
        if self.timed_calls > 5 and any(node.op_type == WRONG_WHEN_TIMED for node in self.nodes):
            outputs = {name: 2 * value for name, value in outputs.items()}
        return outputs, sum(launch["ms"] for launch in self.kernel_times(feed))

    def kernel_times(self, feed):
        return [
            {"name": node.op_type.lower(), "ms": COST_MS[node.op_type], "nodes": [node.output[0]]}
            for node in self.nodes
        ]

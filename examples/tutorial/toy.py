"""The engine of docs/tutorial.md: an interpreter for four operators, with a kernel for each."""

import hashlib
import inspect
import time

import numpy as np
import onnx
from onnx import numpy_helper

__version__ = "1.0"


def identity(x):
    return x.copy()


def add(a, b):
    return a + b


def relu(x):
    return np.maximum(x, 0)


def tanh(x):
    return np.tanh(x)


KERNELS = {"Identity": identity, "Add": add, "Relu": relu, "Tanh": tanh}


def compile(request):
    return Program(onnx.load(request.path).graph)


class Program:
    def __init__(self, graph):
        if unknown := sorted({node.op_type for node in graph.node} - KERNELS.keys()):
            raise NotImplementedError(f"unsupported operators: {', '.join(unknown)}")
        self.nodes = list(graph.node)
        self.weights = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        code = "".join(inspect.getsource(KERNELS[node.op_type]) for node in self.nodes)
        self.code_hash = hashlib.sha256(code.encode()).hexdigest()

    def run(self, feed):
        values = self.weights | feed
        for node in self.nodes:
            self._launch(node, values)
        return values

    def kernel_times(self, feed):
        values = self.weights | feed
        for node in self.nodes:
            start = time.perf_counter()
            self._launch(node, values)
            ms = (time.perf_counter() - start) * 1e3
            yield {"name": node.op_type.lower(), "ms": ms, "nodes": [node.name]}

    def _launch(self, node, values):
        values[node.output[0]] = KERNELS[node.op_type](*(values[name] for name in node.input))

"""ONNX Runtime behind the onnx.backend interface, with a fault planted in it."""

import os
import signal
import time
from types import SimpleNamespace

import onnx
import onnxruntime
from onnx.reference import ReferenceEvaluator


def _session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [port.name for port in session.get_inputs()]
    return SimpleNamespace(
        run=lambda given: session.run(None, dict(zip(names, given, strict=True)))
    )


def _engine(tamper):
    def prepare(model, device):
        tamper(model.graph)
        return _session(model)

    return SimpleNamespace(prepare=prepare)


def _pairs(graph, first, second):
    """The second nodes of pairs that a compiler could merge."""
    outputs = {port.name for port in graph.output}
    made = {node.output[0] for node in graph.node if node.op_type == first} - outputs
    return [node for node in graph.node if node.op_type == second and node.input[0] in made]


def _wrong_kernel(graph):
    for node in graph.node:
        node.op_type = node.op_type.replace("Tanh", "Softsign")


def _wrong_at_half(graph):
    if any(
        a.name == "to" and a.i == onnx.TensorProto.FLOAT16 for n in graph.node for a in n.attribute
    ):
        _wrong_kernel(graph)


def _wrong_fusion(graph):
    for node in _pairs(graph, "Neg", "Tanh"):
        node.op_type = "Softsign"


def _crash(graph):
    if _pairs(graph, "Neg", "Tanh"):
        os.kill(os.getpid(), signal.SIGSEGV)


def _hang(graph):
    if any(node.op_type == "Tanh" for node in graph.node):
        time.sleep(600)


def _two_faults(graph):
    """A model with Neg and no Tanh fails too, but for another reason."""
    for operator in ("Tanh", "Neg"):
        if any(node.op_type == operator for node in graph.node):
            raise NotImplementedError(f"unsupported operator {operator}")


sound = _engine(lambda graph: None)
wrong_kernel = _engine(_wrong_kernel)
wrong_at_half = _engine(_wrong_at_half)
wrong_fusion = _engine(_wrong_fusion)
crash = _engine(_crash)
hang = _engine(_hang)
two_faults = _engine(_two_faults)


def _wrong_anywhere(model, device):
    """Inside subgraphs and functions too."""
    return _session(onnx.load_from_string(model.SerializeToString().replace(b"Tanh", b"Atan")))


wrong_anywhere = SimpleNamespace(prepare=_wrong_anywhere)


def _evaluator(model, device):
    """ONNX Runtime computes fp16 graphs in fp32 on a CPU. NumPy rounds after each node."""
    evaluator = ReferenceEvaluator(model)
    names = evaluator.input_names
    return SimpleNamespace(
        run=lambda given: evaluator.run(None, dict(zip(names, given, strict=True)))
    )


true_half = SimpleNamespace(prepare=_evaluator)

"""The first node at which a job goes wrong, found with as few trials as will do.

A sweep runs this for each wrong answer and crash, so that triage can group them by operator.
`farm verify --per-node` takes longer, and also says why the node is wrong.
"""

from functools import cache

import numpy as np
import onnx
from onnx import helper

from farm.diagnose.cutting import ModelGraph, Submodel, Values
from farm.diagnose.nodes import first_wrong_outputs
from farm.diagnose.recording import load_graph, recordings
from farm.diagnose.search import shortest
from farm.diagnose.trials import Trials
from farm.results import Status

_SHORT_PREFIX = 32
"""Nodes. A fault in a common operator shows this early, where trials cost little."""


def first_wrong_node(trials: Trials, status: Status) -> onnx.NodeProto | None:
    """None if no part of the model ends with `status`, or if any model at all does."""
    if trials.run_submodel(_identity()).status is status:
        return None
    graph = load_graph(trials)
    for values in recordings(trials, graph):
        if graph.nodes and (node := _search(trials, graph, values, status)) is not None:
            return graph.nodes[node]
    return None


def _search(trials: Trials, graph: ModelGraph, values: Values, status: Status) -> int | None:
    @cache
    def prefix_fails(length: int) -> bool:
        return trials.run_submodel(graph.cut(range(length), values)).status is status

    count = len(graph.nodes)
    if prefix_fails(short := min(count, _SHORT_PREFIX)):
        return shortest(short, prefix_fails) - 1
    # One trial with every value as an output finds a wrong kernel, but hides a wrong fusion.
    if count > short and status is Status.INACCURATE:
        shown = graph.computed(values)
        exposed = trials.run_submodel(graph.cut(range(count), values, shown=shown))
        if roots := first_wrong_outputs(graph, exposed):
            return roots[0]
    if not prefix_fails(count):
        return None
    return shortest(count, lambda length: length > short and prefix_fails(length)) - 1


def _identity() -> Submodel:
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [2, 8]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "identity", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
    values = np.linspace(-1, 2, 16, dtype=np.float32).reshape(2, 8)
    return Submodel(model, {"x": values}, {"y": values})

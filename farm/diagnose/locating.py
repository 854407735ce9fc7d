"""The first node at which a job goes wrong, found with as few trials as will do.

A sweep runs this for each wrong answer and crash, so that triage can group them by operator.
`farm verify --per-node` takes longer, and also says why the node is wrong.
"""

from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache

import numpy as np
import onnx
from onnx import helper

import model_zoo
from farm.diagnose.cutting import ModelGraph, Submodel, Values
from farm.diagnose.nodes import first_wrong_outputs
from farm.diagnose.recording import load_graph, recordings
from farm.diagnose.search import shortest
from farm.diagnose.trials import Trials, open_trials
from farm.jobs import Job
from farm.jobs.endings import EXTERNAL_SIGNALS
from farm.jobs.runner import JobRunner
from farm.jobs.watch import Report
from farm.results import Result, Stage, Status
from reports.signatures import LOCATED

_SHORT_PREFIX = 32
"""Nodes. A fault in a common operator shows this early, where trials cost little."""


def located(runner: JobRunner, job: Job, result: Result) -> Result:
    """With the first wrong node of a wrong answer or a crash, if it is found in time."""
    wrong = result.status in LOCATED and result.stage != Stage.FETCH
    killed = result.signal in EXTERNAL_SIGNALS
    if not (wrong and job.locate_s and result.hardware != "unknown") or killed or result.operator:
        return result

    def inner(zoo: model_zoo.Settings) -> "nullcontext[JobRunner]":
        return nullcontext(JobRunner(replace(runner.share, zoo=zoo, exclusive=False)))

    def locate(report: Report) -> None:
        with open_trials(job, runner.share.zoo, lambda _: None, inner) as trials:
            if node := _first_wrong_node(trials, result.status):
                report(place=(node.op_type, node.name or next(iter(node.output), None)))

    with suppress(OSError), runner.lease(job) as limits:
        fields = runner.watch(locate, replace(limits, seconds=job.locate_s), Stage.VERIFY)
        if "place" in fields:
            return replace(result, operator=fields["place"][0], node=fields["place"][1])
    return result


def _first_wrong_node(trials: Trials, status: Status) -> onnx.NodeProto | None:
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

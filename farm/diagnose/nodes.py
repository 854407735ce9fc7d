"""The first ONNX node that goes wrong, and whether its code or its precision is to blame."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import onnx
from onnx import helper, numpy_helper

from farm import verdicts
from farm.diagnose.cutting import ModelGraph, Submodel, Values, name_node
from farm.diagnose.recording import evaluate, load_graph, recordings
from farm.diagnose.search import shortest
from farm.diagnose.trials import Trials, works
from farm.errors import GateFailed
from farm.results import Result, Status
from farm.verdicts.overflow import FP16_MAX
from model_zoo import Array, Value
from model_zoo.skeleton import default_opset

_MOST_ROOTS = 5
_EXPLAINED = 5
"""Rounding explains an error if the reference, rounded alike, comes within this factor of it."""


class Blame(StrEnum):
    """From the most to the least likely to be why the model fails."""

    FAILS = "fails"
    WRONG_KERNEL = "wrong_kernel"
    OVERFLOW = "overflow"
    ROUNDING = "rounding"


@dataclass(frozen=True, kw_only=True)
class Culprit:
    node: onnx.NodeProto
    position: int
    blame: Blame
    evidence: str
    message: str
    together_with: Sequence[onnx.NodeProto]
    """The earlier nodes that it needs in order to fail. Alone, on exact inputs, it is right."""


@dataclass(frozen=True)
class NodeError:
    node: onnx.NodeProto
    rel_error: float | None
    passed: bool


@dataclass(frozen=True)
class Examination:
    nodes: int
    culprit: Culprit | None
    errors: Sequence[NodeError]
    """Of each node, when every value is made an output. Empty if that could not be run."""


def examine(trials: Trials, whole: Result) -> Examination:
    """`whole` is the result of the job as it is."""
    graph = load_graph(trials)
    for values in recordings(trials, graph):
        recorded = _RecordedRun(trials, graph, values)
        trials.tell("checking every node's output")
        shown = graph.computed(values)
        exposed = trials.run_submodel(graph.cut(recorded.everything, values, shown=shown))
        errors = recorded.errors(exposed)
        if works(whole):
            return Examination(len(graph.nodes), None, errors)
        if suspects := first_wrong_outputs(graph, exposed) or recorded.end_of_failing_prefix():
            culprits = [culprit for node in suspects if (culprit := recorded.blame(node))]
            if culprits:
                culprit = min(culprits, key=lambda each: list(Blame).index(each.blame))
                return Examination(len(graph.nodes), culprit, errors)
    raise GateFailed(f"the failure does not repeat on a recorded input: {whole.message}")


def first_wrong_outputs(graph: ModelGraph, exposed: Result) -> list[int]:
    """Nodes with right inputs and a wrong output, from which a wrong result descends.

    There are none if the model's own outputs came out right: making every value an output keeps
    nodes from being merged, and so hides the faults that merging brings.
    """
    wrong = {output.name for output in exposed.outputs if not output.passed}
    ends = [graph.producer[name] for name in graph.outputs if name in wrong]
    upstream = sorted({node for end in ends for node in graph.ancestors(end)})
    return [
        node
        for node in upstream
        if wrong.intersection(graph.writes[node]) and wrong.isdisjoint(graph.reads[node])
    ][:_MOST_ROOTS]


class _RecordedRun:
    """Runs parts of the model on the values that the reference computed for one input."""

    def __init__(self, trials: Trials, graph: ModelGraph, values: Values) -> None:
        self._trials, self._graph, self._values = trials, graph, values
        self.everything = range(len(graph.nodes))
        self._results: dict[tuple[int, ...], Result] = {}

    def errors(self, exposed: Result) -> list[NodeError]:
        by_name = {output.name: output for output in exposed.outputs}
        errors = []
        for node, names in zip(self._graph.nodes, self._graph.writes, strict=True):
            if found := [by_name[name] for name in names if name in by_name]:
                worst = max((o.rel_error for o in found if o.rel_error is not None), default=None)
                errors.append(NodeError(node, worst, all(output.passed for output in found)))
        return errors

    def end_of_failing_prefix(self) -> list[int]:
        """The last node of the shortest prefix of the model that fails."""
        if not self.everything or works(self._run(self.everything)):
            return []
        length = shortest(len(self.everything), lambda n: not works(self._run(range(n))))
        return [length - 1]

    def blame(self, node: int) -> Culprit | None:
        graph = self._graph
        line = graph.ancestors(node)
        if works(self._run([node])) and works(self._run(line)):
            line = list(range(node + 1))  # It may be merged with a sibling.
            if works(self._run(line)):
                return None
        nodes = line[-shortest(len(line), lambda n: not works(self._run(line[-n:]))) :]
        result = self._run(nodes)
        blame, evidence = self._explain(nodes, result)
        if blame is Blame.OVERFLOW and (overflow := self._first_overflow(nodes)):
            # An engine may keep a value in fp32 until a later node reads it: blame its producer.
            node = graph.producer.get(overflow[1], overflow[0])
            nodes = [node]
        return Culprit(
            node=graph.nodes[node],
            position=node + 1,
            blame=blame,
            evidence=evidence,
            message=(result.message or "").partition("\n")[0],
            together_with=[graph.nodes[n] for n in nodes[:-1] if not graph.is_constant(n)],
        )

    def _run(self, nodes: Sequence[int]) -> Result:
        if (key := tuple(nodes)) not in self._results:
            result = self._trials.run_submodel(self._graph.cut(nodes, self._values))
            self._trials.tell(f"nodes {nodes[0] + 1} to {nodes[-1] + 1}: {result.status}")
            self._results[key] = result
        return self._results[key]

    def _explain(self, nodes: Sequence[int], result: Result) -> tuple[Blame, str]:
        if result.status is not Status.INACCURATE:
            return Blame.FAILS, f"it ends in {result.status} at stage {result.stage}"
        submodel = self._graph.cut(nodes, self._values)
        precision, at_fp32 = self._trials.job.precision, ""
        if precision != "fp32":
            if works(self._trials.run_submodel(submodel, precision="fp32")):
                at_fp32 = "it is right at fp32, but "
            else:
                precision, at_fp32 = "fp32", "it is wrong at fp32 too, and "
        error = self._error_of_rounding(submodel, precision)
        if error is None:
            return Blame.WRONG_KERNEL, "but no reference could tell what rounding alone would do"
        rounding = f"rounding to {precision} alone gives the reference an error of {error:.2g}"
        if error * _EXPLAINED >= (result.rel_error or 1):
            if precision == "fp16" and (overflow := self._first_overflow(nodes)):
                _, name, peak = overflow
                return Blame.OVERFLOW, f"{name!r} reaches {peak:.3g}, and fp16 ends at 65504"
            return Blame.ROUNDING, rounding
        return Blame.WRONG_KERNEL, at_fp32 + rounding

    def _error_of_rounding(self, submodel: Submodel, precision: str) -> float | None:
        outputs = evaluate(self._trials, _rounded(submodel, precision))
        if not submodel.expected or outputs.keys() != submodel.expected.keys():
            return None
        differences = [
            verdicts.compare(outputs[name], submodel.expected[name], 0) for name in outputs
        ]
        return max(np.inf if d.rel_error is None else d.rel_error for d in differences)

    def _first_overflow(self, nodes: Sequence[int]) -> tuple[int, str, float] | None:
        """The first node that reads or writes a value beyond fp16, the value, and its peak."""
        graph = self._graph
        for node in nodes:
            for name in (*graph.reads[node], *graph.writes[node]):
                value = self._values[name] if name in self._values else graph.weight(name)
                if isinstance(value, np.ndarray) and value.dtype.kind == "f":
                    peak = float(np.abs(value[np.isfinite(value)]).max(initial=0))
                    if peak > FP16_MAX:
                        return node, name, peak
        return None


def _rounded(submodel: Submodel, precision: str) -> Submodel:
    """The submodel with its values rounded to 16 bits, or at fp32 moved by their last bit."""
    random = np.random.default_rng(0)
    half = {"fp16": onnx.TensorProto.FLOAT16, "bf16": onnx.TensorProto.BFLOAT16}.get(precision)

    def disturbed(array: Array) -> Array:
        if array.dtype != np.float32:
            return array
        if half:
            with np.errstate(over="ignore"):
                return array.astype(helper.tensor_dtype_to_np_dtype(half)).astype(np.float32)
        # Whole numbers are exact, and some of them are scales or exponents that must stay so.
        nudged = np.nextafter(
            array, random.choice(np.array([-np.inf, np.inf], np.float32), array.shape)
        )
        return np.where(array == np.round(array), array, nudged)

    def fed(value: Value) -> Value:
        return disturbed(value) if isinstance(value, np.ndarray) else value

    model = onnx.ModelProto()
    model.CopyFrom(submodel.model)
    for tensor in model.graph.initializer:
        array = disturbed(numpy_helper.to_array(tensor))
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    if half:
        _store_as_half(model, half)
    return Submodel(model, {name: fed(value) for name, value in submodel.feed.items()}, {})


def _store_as_half(model: onnx.ModelProto, half: int) -> None:
    """Send every fp32 result through a 16-bit type and back."""
    inferred = onnx.shape_inference.infer_shapes(model).graph
    ports = [*inferred.value_info, *inferred.output]
    floats = {p.name for p in ports if p.type.tensor_type.elem_type == onnx.TensorProto.FLOAT}
    types: Sequence[object] = (half, onnx.TensorProto.FLOAT)
    if (default_opset(model) or 0) < 6:
        types = (onnx.TensorProto.DataType.Name(half), "FLOAT")
    nodes = list(model.graph.node)
    del model.graph.node[:]
    for node in nodes:
        names = [name for name in node.output if name in floats]
        node.output[:] = [f"{name} (exact)" if name in floats else name for name in node.output]
        model.graph.node.append(node)
        for name in names:
            down = helper.make_node("Cast", [f"{name} (exact)"], [f"{name} (half)"], to=types[0])
            up = helper.make_node("Cast", [f"{name} (half)"], [name], to=types[1])
            model.graph.node.extend([down, up])


def describe(culprit: Culprit, nodes: int) -> list[str]:
    verdict = {
        Blame.FAILS: "It cannot be compiled or run",
        Blame.WRONG_KERNEL: "A wrong kernel or rewrite",
        Blame.OVERFLOW: "fp16 overflow",
        Blame.ROUNDING: "Rounding, not a wrong kernel",
    }[culprit.blame]
    lines = [
        f"The first node to go wrong is {name_node(culprit.node)} ({culprit.position} of {nodes}).",
        culprit.message,
        f"{verdict}: {culprit.evidence}.",
    ]
    if others := culprit.together_with:
        more = f" and {len(others) - 4} before them" if len(others) > 4 else ""
        names = ", ".join(map(name_node, others[-4:]))
        lines.append(f"Alone, on exact inputs, it is right. It goes wrong after {names}{more}.")
    return lines

"""ONNX's own backend tests, run through `compiler.backend` and judged by ONNX's own comparison."""

import warnings
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from pathlib import Path

import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import compiler
from tests.compiler.conformance.exceptions import DISPUTES, RANDOM, REFUSALS, listed


class Verdict(StrEnum):
    PASS = "pass"
    COMPILED = "compiled"
    """The target has no device here."""
    REFUSED = "refused as listed"
    RANDOM = "another random stream"
    DISPUTED = "disputed"
    FAIL = "FAIL"


@dataclass(frozen=True)
class Outcome:
    name: str
    verdict: Verdict
    detail: str = ""


@cache
def operator_tests():
    # Generating them overflows and divides by zero on purpose.
    with warnings.catch_warnings(action="ignore"):
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def model_tests():
    """The small whole models that the wheel holds as files."""
    return sorted(load_model_tests(kind="simple"), key=lambda case: case.name)


def judge(case, target):
    refusal = listed(case.name, REFUSALS)
    try:
        verdict = _run(case, target)
    except compiler.Error as error:
        if refusal and refusal.category == error.category:
            return Outcome(case.name, Verdict.REFUSED, refusal.reason)
        return Outcome(case.name, Verdict.FAIL, f"{error.category}: {error}")
    except AssertionError as error:
        return Outcome(case.name, Verdict.FAIL, "wrong answer: " + " ".join(str(error).split()))
    if refusal:
        return Outcome(case.name, Verdict.FAIL, "it is listed as refused, but is not")
    dispute = listed(case.name, DISPUTES) if verdict is Verdict.DISPUTED else None
    return Outcome(case.name, verdict, dispute.reason if dispute else "")


def _run(case, target):
    model = case.model or onnx.load(Path(case.model_dir) / "model.onnx")
    prepared = compiler.backend.prepare(model, target=target)
    if not prepared.program.target.runnable:
        return Verdict.COMPILED
    for inputs, expected in case.data_sets or _stored_data(Path(case.model_dir), model):
        inputs, expected = list(map(_array, inputs)), list(map(_array, expected))
        outputs = prepared.run(inputs)
        if case.name in RANDOM:
            assert [(y.dtype, y.shape) for y in outputs] == [(y.dtype, y.shape) for y in expected]
            return Verdict.RANDOM
        try:
            _compare(expected, outputs, case.rtol, case.atol)
        except AssertionError:
            if not (dispute := listed(case.name, DISPUTES)):
                raise
            _compare(expected, outputs, case.rtol, dispute.within)
            return Verdict.DISPUTED
    return Verdict.PASS


def _compare(expected, outputs, rtol, atol):
    """ONNX's comparison takes a sequence apart by rows, which misses its length and shapes."""
    assert len(outputs) == len(expected)
    for output, wanted in zip(outputs, expected, strict=True):
        if isinstance(wanted, list):
            _compare(wanted, output, rtol, atol)
        elif wanted is None:
            assert output is None
        else:
            Runner.assert_similar_outputs([wanted], [output], rtol, atol)


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _stored_data(folder, model):
    def read(path, declared):
        if declared.type.HasField("sequence_type"):
            return numpy_helper.to_list(onnx.SequenceProto.FromString(path.read_bytes()))
        return onnx.load_tensor(path)

    for data in sorted(folder.glob("test_data_set_*")):
        yield [
            list(map(read, sorted(data.glob(f"{kind}_*.pb")), declared))
            for kind, declared in (("input", model.graph.input), ("output", model.graph.output))
        ]

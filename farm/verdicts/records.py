"""What is expected of a model, and what was found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

import numpy as np

from farm.results import OutputError, Shapes, Stage, Status
from farm.verdicts.comparison import Difference
from model_zoo import Feed, Model, Settings, Value

RULES_VERSION = 8
"""Stored in each row. Raise it with any change that can alter a verdict."""

TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2, "bf16": 1e-1}
"""The nominal relative RMS error. It is the limit wherever no noise floor could be measured."""

SEPARATION = 5
"""Two inputs tell a right program from a wrong one if their outputs are this many limits apart."""

Outputs = Mapping[str, Value]


class Reference(StrEnum):
    STORED = "stored"
    ONNXRUNTIME = "onnxruntime"
    ONNX_REFERENCE = "onnx.reference"
    SELF = "self"
    """Our own `ref` target, which shares the importer with what it checks."""


class Rule(StrEnum):
    """From the strictest to the most lenient. A verdict names the most lenient that it used."""

    TOLERANCE = "tolerance"
    QUANTISED = "quantised"
    ROUNDING = "rounding"
    NEAR_TIES = "near_ties"
    DETECTIONS = "detections"
    RANDOM = "random"


class NoReference(Exception):
    """Nothing could compute what the model should return."""


@dataclass(frozen=True)
class Case:
    feed: Feed
    expected: Outputs
    label: str
    stored: bool = False
    computed: Outputs | None = None
    """For stored test data, what an outside reference computes from the same inputs."""

    @property
    def shapes(self) -> Shapes:
        return shapes_of(self.feed)


def shapes_of(feed: Feed) -> Shapes:
    """The shape of each input. For a sequence, it is that of the first tensor."""
    first = {n: v[0] if isinstance(v, list) and v else v for n, v in feed.items()}
    return {n: v.shape for n, v in first.items() if isinstance(v, np.ndarray)}


@dataclass(frozen=True, kw_only=True)
class Expectation:
    model: Model
    settings: Settings
    cases: tuple[Case, ...]
    reference: Reference
    spread: float | None = None
    """How far apart the outputs of the generated inputs are; None where there was no choice."""

    sensitivity: float = 0.0
    """The reference's own relative change when its input is rounded to fp16."""

    noise_reference: Reference | None = None
    """The outside engine with which to measure the noise floor, if one runs the model."""

    random_outputs: frozenset[str] = frozenset()
    threads: int | None = None

    @property
    def shapes(self) -> tuple[Shapes, ...]:
        return tuple({repr(case.shapes): case.shapes for case in self.cases}.values())


@dataclass(frozen=True)
class Call:
    """What a program returned for the inputs of one case."""

    case: int
    outputs: Sequence[object]
    kind: str | None = None
    """None for the case's first call; otherwise words such as "a timed call"."""


@dataclass(frozen=True)
class OutputCheck:
    case: int
    call: str | None
    """The `Call.kind`."""

    name: str
    difference: Difference

    def label(self, cases: Sequence[Case]) -> str:
        return cases[self.case].label + (f", in {self.call}" if self.call else "")


@dataclass(frozen=True, kw_only=True)
class Verdict:
    status: Literal["pass", "inaccurate", "bad_reference"]
    category: Literal["mismatch", "non_finite"] | None = None
    message: str | None = None
    node: str | None = None
    """The first node that overflows fp16, in a job that failed at that precision."""

    operator: str | None = None
    rel_error: float | None
    tolerance: float
    weak: bool
    reference: Reference
    rule: Rule
    outputs: tuple[OutputCheck, ...]

    def as_fields(self) -> dict[str, Any]:
        """Under the names, and in the form, that a `Result` has them."""
        status = Status(self.status)
        return {
            "status": status,
            "stage": None if status.ok else Stage.VERIFY,
            "category": self.category,
            "message": self.message,
            "node": self.node,
            "operator": self.operator,
            "rel_error": self.rel_error,
            "outputs": tuple(map(self._worst, dict.fromkeys(c.name for c in self.outputs))),
            "reference": str(self.reference),
            "weak_reference": self.weak,
            "rule": str(self.rule),
            "tolerance": self.tolerance,
            "rules_version": RULES_VERSION,
        }

    def checks(self, cases: Sequence[Case]) -> list[dict[str, Any]]:
        """Each check, as JSON has it."""
        return [
            {"case": check.label(cases), "shapes": cases[check.case].shapes, "name": check.name}
            | {key: value for key, value in vars(check.difference).items() if key != "non_finite"}
            for check in self.outputs
        ]

    def _worst(self, name: str) -> OutputError:
        checks = [check.difference for check in self.outputs if check.name == name]
        errors = (check.rel_error for check in checks if check.rel_error is not None)
        return OutputError(name, not any(c.problem for c in checks), max(errors, default=None))

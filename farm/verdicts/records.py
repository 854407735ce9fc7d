"""What is expected of a model, and what was found."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

import numpy as np

from farm.results import OutputError, Stage, Status
from model_zoo import Feed, Model, Settings, Value

TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2}

TELLING = 5
"""Two inputs are telling when their reference outputs differ by this many tolerances."""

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

    @property
    def shapes(self) -> dict[str, list[int]]:
        """By input; for a sequence, the shape of its first tensor."""
        first = {n: v[0] if isinstance(v, list) and v else v for n, v in self.feed.items()}
        return {n: list(v.shape) for n, v in first.items() if isinstance(v, np.ndarray)}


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

    random_outputs: frozenset[str] = frozenset()
    threads: int | None = None

    @property
    def shapes(self) -> list[dict[str, list[int]]]:
        return list({repr(case.shapes): case.shapes for case in self.cases}.values())


@dataclass(frozen=True)
class OutputCheck:
    case: int
    name: str
    rel_error: float | None
    """rms(out - ref) / rms(ref); None where the two cannot be subtracted."""

    max_error: float | None
    """max|out - ref| / max|ref|."""

    problem: str | None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    status: Literal["pass", "inaccurate", "bad_reference"]
    category: Literal["mismatch", "non_finite"] | None
    message: str | None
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
            "rel_error": self.rel_error,
            "outputs": tuple(map(self._worst, dict.fromkeys(c.name for c in self.outputs))),
            "reference": str(self.reference),
            "weak_reference": self.weak,
            "rule": str(self.rule),
            "tolerance": self.tolerance,
        }

    def _worst(self, name: str) -> OutputError:
        checks = [check for check in self.outputs if check.name == name]
        errors = (check.rel_error for check in checks if check.rel_error is not None)
        return OutputError(name, not any(c.problem for c in checks), max(errors, default=None))

"""The kinds of change that a report lists, and the definition of every metric that it watches.

To watch another column of the results, add a `Kind` and a row of the table. A higher value is
worse, except for a `share`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from reports.figures import error_figure, figure


class Kind(StrEnum):
    STATUS = "status"
    CAUSE = "cause"
    ACCURACY = "accuracy"
    COMPILE_TIME = "compile_time"
    LATENCY = "latency"
    PROGRAM_SIZE = "program_size"
    RECOMPILES = "recompiles"
    SPILLS = "spills"
    HOST_MEMORY = "host_memory"
    DEVICE_MEMORY = "device_memory"
    TOP1 = "top1"
    TOP5 = "top5"
    AGREEMENT = "agreement"


@dataclass(frozen=True, kw_only=True)
class Noise:
    """What to assume of a metric's variation between runs until a history shows the real one."""

    relative: float
    """The standard deviation, as a share of the value."""
    absolute: float = 0
    """The standard deviation in the metric's unit, which dominates for small values."""
    timing: bool = False
    """Whether a busy machine changes the value."""
    of_generated_code: bool = True
    """Whether it is the generated code that is measured, so that the same code clears a commit."""
    fastest: str | None = None
    """Where the value is a median, the column that holds the least of its samples."""


@dataclass(frozen=True, kw_only=True)
class Metric:
    kind: Kind
    column: str
    label: str
    unit: str = ""
    scientific: bool = False
    """Whether values are printed with an exponent, and a change without a percentage."""
    share: bool = False
    """Whether the value is a share of right answers, from 0 to 1, so that lower is worse."""
    threshold: float
    """The smallest ratio between the `cost` of two values that is reported."""
    negligible: Mapping[str, float] = field(default_factory=dict)
    """By precision: an amount added to both values, so that those far below it count as equal."""
    minor: float = 0
    """In the metric's unit: a smaller change has low confidence, and in a timing is left out."""
    noise: Noise | None = None
    """None for a metric that the same compiler repeats exactly."""
    depends_on: tuple[str, ...] = ()
    """The settings and facts of a job that change this metric, as columns. See `conditions`."""
    of_wrong_answers: bool = False
    """Whether the metric is watched in `inaccurate` results too."""
    weight: float = 1
    """How much a change matters in the ranking, beside the same ratio of latency."""

    @property
    def conditions(self) -> tuple[str, ...]:
        """The columns that must be equal for two values to be comparable."""
        return (*self.depends_on, "engine_options")

    def cost(self, value: float) -> float:
        """Higher is worse. For a share, a ratio of 1.01 is a loss of about one point."""
        return math.exp(-value) if self.share else value

    def format(self, value: float | None) -> str:
        """The value without its unit."""
        if self.share and value is not None:
            return f"{value:.2%}"
        return error_figure(value) if self.scientific else figure(value)


_TABLE = [
    Metric(
        kind=Kind.LATENCY,
        column="latency_ms",
        label="latency",
        unit="ms",
        threshold=1.05,
        noise=Noise(relative=0.03, absolute=0.01, timing=True, fastest="latency_min_ms"),
        depends_on=("cores", "tuned"),
    ),
    Metric(
        kind=Kind.COMPILE_TIME,
        column="compile_s",
        label="compile",
        unit="s",
        threshold=1.05,
        minor=0.1,
        noise=Noise(relative=0.05, absolute=0.05, timing=True, of_generated_code=False),
        depends_on=("cores", "tuned"),
        weight=0.5,
    ),
    Metric(
        kind=Kind.ACCURACY,
        column="rel_error",
        label="error",
        scientific=True,
        threshold=2,
        negligible={"fp32": 2e-6, "fp16": 1e-4, "bf16": 1e-3},
        noise=Noise(relative=0.15),
        depends_on=("status", "reference", "rules_version"),
        of_wrong_answers=True,
        weight=0.2,
    ),
    Metric(
        kind=Kind.HOST_MEMORY,
        column="peak_memory_bytes",
        label="peak host memory",
        unit="B",
        threshold=1.1,
        minor=32 << 20,
        noise=Noise(relative=0.03, absolute=4 << 20),
        depends_on=("cores", "rules_version", "tuned"),
        weight=0.5,
    ),
    Metric(
        kind=Kind.DEVICE_MEMORY,
        column="peak_device_bytes",
        label="peak device memory",
        unit="B",
        threshold=1.1,
        minor=1 << 20,
        noise=Noise(relative=0.01),
        depends_on=("rules_version",),
        weight=0.5,
    ),
    Metric(
        kind=Kind.PROGRAM_SIZE,
        column="program_size",
        label="program size",
        unit="B",
        threshold=1.05,
        minor=4096,
        # Kernels are built in a batch for each core, and each batch adds bytes.
        depends_on=("tuned", "cores"),
        weight=0.1,
    ),
    Metric(kind=Kind.RECOMPILES, column="recompiles", label="recompiles", threshold=1, weight=0.3),
    Metric(kind=Kind.SPILLS, column="spills", label="register spills", threshold=1, weight=0.05),
    *(
        Metric(
            kind=kind,
            column=kind.value,
            label=label,
            share=True,
            threshold=1.005,
            depends_on=("dataset_sha256",),
            weight=10,
        )
        for kind, label in [
            (Kind.TOP1, "top-1 accuracy"),
            (Kind.TOP5, "top-5 accuracy"),
            (Kind.AGREEMENT, "agreement with the reference"),
        ]
    ),
]

METRICS = {metric.kind: metric for metric in _TABLE}

HEADLINE = [METRICS[kind] for kind in (Kind.COMPILE_TIME, Kind.LATENCY, Kind.ACCURACY)]
"""The metrics that every table of results shows."""

"""What a report says, before any format."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from reports.kernels import KernelChange
from reports.metrics import Kind as Kind
from reports.rows import Row, Series

RUN_COLUMNS = ["run", "started", "commit", "branch"]
"""The columns that `Run.of` reads."""


class Confidence(StrEnum):
    HIGH = "high"
    MEDIUM = "medium"
    LOW = "low"


@dataclass(frozen=True)
class Run:
    name: str
    started: datetime
    commit: str | None
    branch: str | None = None

    @classmethod
    def of(cls, row: Row) -> "Run":
        return cls(row["run"], row["started"].to_pydatetime(), row["commit"], row["branch"])


@dataclass(frozen=True, order=True)
class EnvironmentChange:
    """A driver, toolchain, library or host that differs between two results of one job."""

    name: str
    before: str
    after: str


@dataclass(frozen=True, kw_only=True)
class Change:
    """One way in which one series ends the window differently from how it began."""

    series: Series
    kind: Kind
    worse: bool
    before: str | float
    after: str | float
    last_unchanged: Run
    first_changed: Run
    confidence: Confidence = Confidence.HIGH
    confirmed: bool = True
    """False for a suspect: a change that one more run could show to be noise."""
    drift: bool = False
    detail: str = ""
    """The failure's message, or the evidence for a change in a measurement."""
    signatures: tuple[str, ...] = ()
    source: str | None = None
    environment: tuple[EnvironmentChange, ...] = ()
    """What else changed between `last_unchanged` and `first_changed`."""
    code_changed: bool | None = None
    """Whether the generated code differs between those runs; None if it has no hash."""
    common: bool = False
    """Whether most jobs on the same device shifted in the same run."""
    rules: tuple[int, int] | None = None
    """The old and new version of the verdict rules, if they may explain the change."""
    kernels: tuple[KernelChange, ...] = ()
    """For a change in latency, the kernels behind it."""

    @property
    def ratio(self) -> float | None:
        if isinstance(self.before, str) or isinstance(self.after, str) or not self.before:
            return None
        return self.after / self.before


@dataclass(frozen=True, kw_only=True)
class CommonCause:
    """Changes that began in one run, with a change of environment or across a whole device."""

    run: Run
    environment: tuple[EnvironmentChange, ...]
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class Notice:
    """A series that is new, missing or flaky."""

    series: Series
    status: str
    detail: str
    on_purpose: bool = False
    """Whether a missing job was left out only by sweeps that were asked for other jobs."""

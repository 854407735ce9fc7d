"""What a report says, before any format."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from reports.rows import Row, Series


class Kind(StrEnum):
    """In the order of a report: what breaks a model comes before what slows it."""

    STATUS = "status"
    CAUSE = "cause"
    ACCURACY = "accuracy"
    COMPILE_TIME = "compile_time"
    LATENCY = "latency"
    PROGRAM_SIZE = "program_size"
    RECOMPILES = "recompiles"
    SPILLS = "spills"


class Confidence(StrEnum):
    HIGH = "high"
    MEDIUM = "medium"
    LOW = "low"


@dataclass(frozen=True)
class Run:
    name: str
    started: datetime
    commit: str | None

    @classmethod
    def of(cls, row: Row) -> "Run":
        return cls(row["run"], row["started"].to_pydatetime(), row["commit"])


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

    @property
    def ratio(self) -> float | None:
        if isinstance(self.before, str) or isinstance(self.after, str) or not self.before:
            return None
        return self.after / self.before


@dataclass(frozen=True)
class Notice:
    """A series that is new, missing or flaky."""

    series: Series
    status: str
    detail: str

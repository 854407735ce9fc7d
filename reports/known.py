"""Failures that someone already tracks, and changes that someone has accepted.

The store imports this module, so it stays free of pandas.
"""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from datetime import datetime
from typing import TYPE_CHECKING

from reports.metrics import METRICS, Kind

if TYPE_CHECKING:
    from reports.findings import Change
    from reports.rows import Series


@dataclass(frozen=True, kw_only=True)
class Known:
    signature: str
    since: datetime
    """The start of the run in which the failure was acknowledged."""
    url: str | None = None
    note: str | None = None
    expires: datetime | None = None

    def expired(self, now: datetime) -> bool:
        return self.expires is not None and self.expires <= now


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    """One job's worse level of a metric, or its expected refusal. Neither is a regression."""

    model: str
    target: str
    precision: str
    hardware: str
    engine: str
    batch: int = 1
    kind: str
    level: float | None = None
    """For a metric."""
    signature: str | None = None
    """For the kind `status`: the signatures of the refusal, joined by spaces."""
    since: datetime
    """The start of the latest run when it was accepted."""
    reason: str


class KnownFailures:
    """The entries that are in force at one time."""

    def __init__(
        self,
        entries: Iterable[Known],
        now: datetime,
        accepted: Iterable[Acceptance] = (),
        aliases: Mapping[str, Iterable[str]] | None = None,
    ) -> None:
        """An entry also holds for each signature in `aliases` that lists the entry's."""
        self._accepted: dict[tuple[object, ...], Acceptance] = {
            (e.model, e.target, e.precision, e.hardware, e.engine, e.batch, e.kind): e
            for e in accepted
        }
        self._entries = {entry.signature: entry for entry in entries if not entry.expired(now)}
        for signature, others in (aliases or {}).items():
            for other in sorted(self._entries.keys() & others):
                self._entries.setdefault(signature, self._entries[other])

    def get(self, signature: str) -> Known | None:
        return self._entries.get(signature)

    def accepts(self, change: "Change") -> bool:
        """Whether the change had begun when its level was accepted, and has not grown since."""
        entry = self._accepted.get((*astuple(change.series), change.kind))
        if entry is None or entry.level is None or change.first_changed.started > entry.since:
            return False
        metric = METRICS[change.kind]
        margin = metric.threshold * (1 + metric.noise.relative if metric.noise else 1)
        return metric.cost(float(change.after)) <= metric.cost(entry.level) * margin

    def expectation(self, signature: str, job: "Series") -> Acceptance | None:
        entry = self._accepted.get((*astuple(job), Kind.STATUS))
        return entry if entry and signature in (entry.signature or "").split() else None

    def excuses(self, signature: str, job: "Series", last_worked: datetime | None) -> bool:
        """Whether an entry covers this cause in a job that last worked at `last_worked`.

        A job that has worked since the entry was made has broken anew: either the fault is back
        after a fix, or a second one shares its signature.
        """
        entries = (self.get(signature), self.expectation(signature, job))
        return any(each and (last_worked is None or last_worked < each.since) for each in entries)

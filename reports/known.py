"""Failures that someone already tracks, and when they stop being an excuse."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime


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


class KnownFailures:
    """The entries that are in force at one time."""

    def __init__(self, entries: Iterable[Known], now: datetime) -> None:
        self._entries = {entry.signature: entry for entry in entries if not entry.expired(now)}

    def get(self, signature: str) -> Known | None:
        return self._entries.get(signature)

    def excuses(self, signature: str, last_worked: datetime | None) -> bool:
        """Whether an entry covers this cause in a job that last worked at `last_worked`.

        A job that has worked since the entry was made has broken anew: either the fault is back
        after a fix, or a second one shares its signature.
        """
        entry = self.get(signature)
        return entry is not None and (last_worked is None or last_worked < entry.since)

"""What the store holds beside results."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any

CLOCK_SKEW = timedelta(hours=15)
"""How far ahead a run may be dated before it counts as in the future. Covers any time zone."""

LONGEST_RUN = timedelta(hours=20)
"""Imported rows of one run name whose starts lie further apart are of different nights."""

_SELECTING = [
    "sources", "name", "exclude", "tag", "min_opset", "max_opset", "min_size", "max_size",
    "last_status", "batch",
]  # fmt: skip
"""The settings of a sweep that choose its jobs on one target, precision and engine."""


class RunState(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    INTERRUPTED = "interrupted"
    IMPORTED = "imported"


@dataclass(frozen=True, kw_only=True)
class Run:
    name: str
    started: datetime
    state: RunState
    commit: str | None = None
    dirty: bool | None = None
    branch: str | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    jobs: int = 0
    """How many were planned."""
    rerun_of: str | None = None
    """Set on a run that repeats only some jobs of the run so named."""
    finished: datetime | None = None
    heartbeat: datetime | None = None
    host: str | None = None
    pid: int | None = None

    @property
    def selection(self) -> str:
        """Equal for runs that were asked for the same jobs, and for all imported runs."""
        return repr([self.options.get(key) or None for key in _SELECTING])

    @property
    def engine_folders(self) -> list[str]:
        """Where it found the user's engines."""
        return [*filter(None, self.options.get("engine_folder", "").split(os.pathsep))]

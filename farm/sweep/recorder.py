"""Writes a run's results as they arrive, and rides out a database that is away."""

import os
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import psutil

from farm.jobs.job import Duplicate
from farm.results import Result
from farm.store import Run, RunState, Store
from farm.store.database import Unavailable

_HEARTBEAT_S = 10.0
_SILENCE = timedelta(seconds=120)
_RETRY_S = 1.0
_PATIENCE_S = 900.0


class Recorder:
    def __init__(self, store: Store, run: str, on_notice: Callable[[str], None]) -> None:
        self._store = store
        self._run = run
        self._on_notice = on_notice
        self._backlog: deque[tuple[int, Result]] = deque()
        self._state = RunState.RUNNING
        self._beat_at = self._retry_at = 0.0
        self._away_since: float | None = None

    def add(self, number: int, result: Result) -> None:
        self._backlog.append((number, result))

    def write(self) -> bool:
        """Whether all is stored. Raises `Unavailable` once the database has been away for long."""
        now = time.monotonic()
        if now < self._retry_at:
            return False
        try:
            while self._backlog:
                number, result = self._backlog[0]
                if isinstance(result, Duplicate):
                    self._store.drop_job(self._run, number)
                else:
                    self._store.finish_job(self._run, number, result)
                self._backlog.popleft()
            if now >= self._beat_at or self._state is not RunState.RUNNING:
                self._store.mark(self._run, self._state)
                self._beat_at = now + _HEARTBEAT_S
        except Unavailable as error:
            if self._away_since is None:
                self._away_since = now
                self._on_notice(f"{error}; results are kept until it is back")
            if now - self._away_since > _PATIENCE_S:
                raise
            self._retry_at = time.monotonic() + _RETRY_S
            return False
        if self._away_since is not None:
            self._away_since = None
            self._on_notice("the database is back")
        return True

    def end(self, state: RunState) -> bool:
        """One attempt to store what is left, and then the state."""
        self._state, self._retry_at = state, 0.0
        return self.write()

    def abandon(self) -> None:
        with suppress(Unavailable):  # Its dead driver marks the run as interrupted just as well.
            self.end(RunState.INTERRUPTED)


def state_now(run: Run) -> RunState:
    """A driver that was killed could not say so."""
    if run.state is not RunState.RUNNING or _driver_lives(run):
        return run.state
    return RunState.INTERRUPTED


def _driver_lives(run: Run) -> bool:
    heard = run.heartbeat or run.started
    if run.host != socket.gethostname() or run.pid is None:
        return datetime.now(UTC) - heard < _SILENCE
    try:
        process = psutil.Process(run.pid)
        same = process.create_time() < heard.timestamp() + 2  # Or the number is in use again.
        return same and run.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

"""Runs the pending jobs of one run to their end."""

import dataclasses
import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import count
from typing import Any

from farm.config import Config
from farm.engines import Device
from farm.errors import UsageError
from farm.jobs import Job
from farm.results import Result
from farm.store import Run, RunState, Store
from farm.store.store import NameTaken
from farm.sweep.code import EngineCode
from farm.sweep.display import Display
from farm.sweep.recorder import Recorder
from farm.sweep.session import Session


class Driver:
    _recorder: Recorder
    """From when the run is stored."""

    def __init__(
        self,
        store: Store,
        config: Config,
        engines: Sequence[EngineCode],
        run: Run,
        jobs: Mapping[int, Job],
    ) -> None:
        self.run = run
        self._store = store
        self._jobs = jobs
        self._display = Display(jobs.values(), run.jobs)
        history = store.latest(config.engine, None if config.target == "auto" else config.target)
        self._session = Session(config, engines, jobs, self._display, self._record, history)

    def sweep(self, *, resumed: bool, on_start: Callable[[Run], None]) -> None:
        """A run is stored once a worker is up, so a sweep that cannot start leaves none."""
        with self._session.started() as device:
            if resumed:
                self._take_over()
            else:
                self._store_run(device)
            self._recorder = Recorder(self._store, self.run.name, self._display.notice)
            on_start(self.run)
            try:
                self._session.work(f"Run {self.run.name}", self._recorder.write)
                while not self._recorder.end(RunState.FINISHED):
                    self._session.stop_if_asked()
                    time.sleep(1)
            except BaseException:
                self._recorder.abandon()
                raise

    def _record(self, number: int, result: Result) -> None:
        # The result of a lost job has the target that was asked for, which may be `auto`.
        self._recorder.add(number, dataclasses.replace(result, target=self.run.options["target"]))
        self._display.result(result)

    def _store_run(self, device: Device) -> None:
        options: dict[str, Any] = {**self.run.options, "target": device.target}
        options["at_once"] = self._session.at_once  # For the next sweep's estimate.
        run = dataclasses.replace(self.run, options=options, heartbeat=datetime.now(UTC))
        for name in [run.name] if run.name else _names(run.started):
            self.run = dataclasses.replace(run, name=name)
            try:
                self._store.start_run(self.run, (job.to_json() for job in self._jobs.values()))
                break
            except NameTaken:
                if run.name:
                    raise

    def _take_over(self) -> None:
        if not self._store.take_over(self.run, socket.gethostname(), os.getppid()):
            raise UsageError(f"another sweep has just resumed the run {self.run.name}")


def _names(started: datetime) -> Iterator[str]:
    stamp = started.strftime("%Y%m%d-%H%M%S")
    yield stamp
    yield from (f"{stamp}.{number}" for number in count(2))

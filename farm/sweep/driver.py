"""Runs the pending jobs of one run to their end."""

import dataclasses
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import Any

import model_zoo
from farm.cluster import quiet
from farm.cluster.dispatch import Dispatcher
from farm.cluster.pool import GPU_TARGETS, Pool, Request
from farm.config import Config
from farm.engines import Device
from farm.errors import UsageError
from farm.jobs import Job, Supervisor
from farm.jobs.messages import Unusable
from farm.results import Result
from farm.store import Run, RunState, Store
from farm.store.store import NameTaken
from farm.sweep.code import EngineCode, shipment
from farm.sweep.display import Display
from farm.sweep.plan import zoo_settings
from farm.sweep.recorder import Recorder
from reports.formats.document import counted

_QUEUEING_S = 30.0


class Driver:
    _recorder: Recorder
    """From when the run is stored."""

    def __init__(
        self, store: Store, config: Config, engine: EngineCode, run: Run, jobs: Mapping[int, Job]
    ) -> None:
        self.run = run
        self._store = store
        self._config = config
        self._engine = engine
        self._jobs = jobs
        self._models = list({job.model.name: job.model for job in jobs.values()}.values())
        self._display = Display([job.model.name for job in jobs.values()], run.jobs)
        self._stopping = threading.Event()

    def sweep(
        self, *, resumed: bool, stop: signal.Signals, on_start: Callable[[Run], None]
    ) -> None:
        """A run is stored once a worker is up, so a sweep that cannot start leaves none."""
        zoo = zoo_settings(self._config)
        local = (model for model in self._models if model.origin is model_zoo.Origin.LOCAL)
        dispatcher = Dispatcher(
            self._jobs,
            local=[model.name for model in local if model_zoo.is_cached(model, zoo)],
            on_result=self._record,
            on_notice=self._display.notice,
        )
        with self._ray(), self._display:
            signal.signal(stop, lambda *_: self._stopping.set())  # Heeded between two results.
            pool = Pool(self._request(), dispatcher, self._display.notice)
            try:
                device = self._first_device(pool)
                if resumed:
                    self._take_over()
                else:
                    self._store_run(device)
                self._recorder = Recorder(self._store, self.run.name, self._display.notice)
                on_start(self.run)
                self._display.notice(
                    f"Run {self.run.name}: {counted(len(self._jobs), 'job')} on {device.target} "
                    f"({device.hardware}), {counted(pool.size, 'worker')}"
                )
                self._work(pool, dispatcher)
            finally:
                pool.close()

    def _work(self, pool: Pool, dispatcher: Dispatcher) -> None:
        try:
            while dispatcher.remaining:
                self._step(pool)
                self._recorder.write()
            pool.close()
            while not self._recorder.end(RunState.FINISHED):
                self._stop_if_asked()
                time.sleep(1)
        except BaseException:
            self._recorder.abandon()
            raise

    def _step(self, pool: Pool, *, feed: bool = True) -> None:
        self._stop_if_asked()
        pool.step(feed=feed)
        self._display.activity(
            [
                f"{site.name}: {ticket.job.model.name} {ticket.job.precision}, "
                + ("waiting for another sweep's job" if progress.waiting else progress.stage)
                for site, ticket, progress in pool.activity()
            ]
        )

    def _first_device(self, pool: Pool) -> Device:
        remark_at: float | None = time.monotonic() + _QUEUEING_S
        while pool.device is None:
            self._step(pool, feed=False)
            if remark_at is not None and time.monotonic() > remark_at:
                self._display.notice("Waiting for a worker: others may be using the cluster")
                remark_at = None
        return pool.device

    def _record(self, number: int, result: Result) -> None:
        # The result of a lost job has the target that was asked for, which may be `auto`.
        self._recorder.add(number, dataclasses.replace(result, target=self.run.options["target"]))
        self._display.result(result)

    def _store_run(self, device: Device) -> None:
        options: dict[str, Any] = {**self.run.options, "target": device.target}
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

    def _request(self) -> Request:
        config = self._config
        here = config.address is None and self._engine.is_users
        return Request(
            engine=self._engine.name,
            target=config.target,
            models=self._models,
            zoo=zoo_settings(config),
            cores=config.cores,
            hardware=config.hardware,
            workers=config.workers,
            node_timeout_s=config.node_timeout,
            scale_timeout_s=config.scale_timeout,
            engine_folder=str(self._engine.location.parent) if here else None,
            embedded=config.address is None,
        )

    @contextmanager
    def _ray(self) -> Iterator[None]:
        if self._config.address is None:
            self._settle_target()
            with quiet.embedded(at_least_one_gpu=self._config.target in GPU_TARGETS):
                yield
            return
        with (
            quiet.temp_dir() as folder,
            quiet.joined(self._config.address, shipment(self._engine, Path(folder))),
        ):
            yield

    def _settle_target(self) -> None:
        """On whether there is a GPU to use, the engine's word beats Ray's, and says more."""
        target = self._config.target
        if target not in ("auto", *GPU_TARGETS) or self._engine.is_users:
            return
        with Supervisor() as supervisor:
            found = supervisor.describe(self._engine.name, target)
        if isinstance(found, Unusable):
            raise UsageError(f"cannot sweep on {target}: {found.message}")
        self._config = dataclasses.replace(self._config, target=found.target)

    def _stop_if_asked(self) -> None:
        if self._stopping.is_set():
            raise KeyboardInterrupt


def _names(started: datetime) -> Iterator[str]:
    stamp = started.strftime("%Y%m%d-%H%M%S")
    yield stamp
    yield from (f"{stamp}.{number}" for number in count(2))

"""Runs jobs on Ray: what a sweep and a check have in common."""

import dataclasses
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import model_zoo
from farm.cluster import quiet
from farm.cluster.dispatch import Dispatcher
from farm.cluster.division import GPU_TARGETS
from farm.cluster.pool import Pool, Request
from farm.config import Config
from farm.engines import Device
from farm.errors import UsageError
from farm.jobs import Job, Supervisor
from farm.jobs.messages import Unusable
from farm.jobs.trees import Tree
from farm.results import Result
from farm.sweep.child import STOP
from farm.sweep.code import EngineCode, shipment
from farm.sweep.display import Display
from farm.sweep.estimate import Forecast
from farm.sweep.plan import History, zoo_settings
from reports.figures import counted

_QUEUEING_S = 30.0
_FORECAST_S = 2.0


class Session:
    """The first engine decides which device the target stands for."""

    _pool: Pool

    def __init__(
        self,
        config: Config,
        engines: Sequence[EngineCode],
        jobs: Mapping[int, Job],
        display: Display,
        on_result: Callable[[int, Result], None],
        history: History,
    ) -> None:
        self._config = config
        self._engines = engines
        self._display = display
        self._models = list({job.model.name: job.model for job in jobs.values()}.values())
        self._stopping = threading.Event()
        zoo = zoo_settings(config)
        self._forecast = Forecast(jobs, history, zoo)
        self._forecast_at = time.monotonic()
        self._on_result = on_result
        local = (model for model in self._models if model.origin is model_zoo.Origin.LOCAL)
        self._dispatcher = Dispatcher(
            jobs,
            local=[model.name for model in local if model_zoo.is_cached(model, zoo)],
            on_result=self._finish,
            on_notice=display.notice,
        )

    @contextmanager
    def started(self, trees: Sequence[Tree] = (), ship: Sequence[Path] = ()) -> Iterator[Device]:
        """Yields once a worker is up. `ship` has further packages for a cluster's nodes."""
        with self._ray(ship), self._display:
            signal.signal(STOP, lambda *_: self._stopping.set())  # Heeded between two results.
            self._pool = Pool(self._request(trees), self._dispatcher, self._display.notice)
            try:
                yield self._first_device()
            finally:
                self._pool.close()

    def work(self, title: str, after_step: Callable[[], object] = lambda: None) -> None:
        """Returns when every job has a result."""
        device = self._pool.device
        assert device is not None
        self._display.notice(
            f"{title}: {counted(self._dispatcher.remaining, 'job')} on {device.target} "
            f"({device.hardware}), {counted(self.at_once, 'worker')}; {self._outlook()}"
        )
        while self._dispatcher.remaining:
            self._step()
            after_step()
        self._pool.close()

    @property
    def at_once(self) -> int:
        return self._pool.size

    def stop_if_asked(self) -> None:
        if self._stopping.is_set():
            raise KeyboardInterrupt

    def _step(self, *, feed: bool = True) -> None:
        self.stop_if_asked()
        self._pool.step(feed=feed)
        if time.monotonic() - self._forecast_at > _FORECAST_S and feed:
            self._forecast_at = time.monotonic()
            self._display.outlook(self._outlook())
        self._display.activity(
            [
                f"{site.name}: {each.ticket.job.model.name} {each.ticket.job.precision}, "
                f"{each.progress.waiting or each.progress.stage}"
                for site, each in self._pool.activity()
            ]
        )

    def _finish(self, number: int, result: Result) -> None:
        self._forecast.finish(number, result.duration_s)
        self._on_result(number, result)

    def _outlook(self) -> str:
        now = time.monotonic()
        running = {each.ticket.number: now - each.since for _, each in self._pool.activity()}
        return self._forecast.describe(running, self.at_once)

    def _first_device(self) -> Device:
        remark_at: float | None = time.monotonic() + _QUEUEING_S
        while self._pool.device is None:
            self._step(feed=False)
            if remark_at is not None and time.monotonic() > remark_at:
                self._display.notice("Waiting for a worker: others may be using the cluster")
                remark_at = None
        return self._pool.device

    def _request(self, trees: Sequence[Tree]) -> Request:
        config = self._config
        folders = [str(engine.location.parent) for engine in self._engines if engine.is_users]
        return Request(
            engine=self._engines[0].name,
            target=config.target,
            models=self._models,
            zoo=zoo_settings(config),
            cores=config.cores,
            hardware=config.hardware,
            workers=config.workers,
            jobs_per_gpu=1 if config.tune else config.jobs_per_gpu,
            node_timeout_s=config.node_timeout,
            scale_timeout_s=config.scale_timeout,
            engine_folders=[] if config.address or trees else folders,
            trees=tuple(trees),
            embedded=config.address is None,
        )

    @contextmanager
    def _ray(self, ship: Sequence[Path]) -> Iterator[None]:
        if self._config.address is None:
            self._settle_target()
            with quiet.embedded(at_least_one_gpu=self._config.target in GPU_TARGETS):
                yield
            return
        with quiet.temp_dir() as folder:
            # Shipped trees have the engine in them.
            packages = [*shipment([] if ship else self._engines, Path(folder)), *ship]
            with quiet.joined(self._config.address, packages):
                yield

    def _settle_target(self) -> None:
        """On whether there is a GPU to use, the engine's word beats Ray's, and says more."""
        target, engine = self._config.target, self._engines[0]
        if target not in ("auto", *GPU_TARGETS) or engine.is_users:
            return
        with Supervisor() as supervisor:
            found = supervisor.describe(engine.name, target)
        if isinstance(found, Unusable):
            raise UsageError(f"cannot sweep on {target}: {found.message}")
        self._config = dataclasses.replace(self._config, target=found.target)

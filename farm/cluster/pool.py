"""The driver's side of the workers: starting them, giving them jobs, and noticing failures."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import model_zoo
from farm.cluster.dispatch import Dispatcher, Site, Ticket
from farm.cluster.division import GPU_TARGETS, divide_cores, divide_gpus, usual_jobs_per_gpu
from farm.cluster.scaling import Demand, scale_timeout
from farm.cluster.worker import Answer, Worker
from farm.config import covers
from farm.engines import Device
from farm.errors import FarmError, UsageError
from farm.jobs import Job, machine
from farm.jobs.messages import Describe, Lost, Progress, Share, Unusable
from farm.jobs.trees import Tree
from farm.results import OWN_ENGINE, Category, Result, Status
from reports.figures import counted

_TICK_S = 0.25
_NODE_POLL_S = 2.0
_FAILED_STARTS = 3
_START_S = 30.0

_RemoteWorker = ray.remote(Worker)


@dataclass(frozen=True, kw_only=True)
class Request:
    engine: str
    target: str
    models: Sequence[model_zoo.ModelRef]
    zoo: model_zoo.Settings
    cores: int | None
    hardware: str | None
    workers: int | None
    jobs_per_gpu: int | None
    node_timeout_s: float
    scale_timeout_s: float | None
    engine_folders: Sequence[str]
    trees: tuple[Tree, ...] = ()
    """For `farm check`: where the engine is imported from."""
    embedded: bool


@dataclass
class Running:
    ticket: Ticket
    since: float = field(default_factory=time.monotonic)
    progress: Progress = field(default_factory=Progress)


@dataclass(eq=False)
class _Slot:
    """A place for one worker, and the worker that fills it for now."""

    node_id: str
    host: str
    site: Site
    share: Share
    lanes: int
    actor: Any = None
    call: Any = None
    called_at: float = 0.0
    started_at: float = 0.0
    placed: bool = False
    ready: bool = False
    failed_starts: int = 0
    running: dict[int, Running] = field(default_factory=dict)
    """By lane."""


class Pool:
    """One sweep's workers. Nodes that join during the sweep get workers too."""

    def __init__(
        self, request: Request, dispatcher: Dispatcher, on_notice: Callable[[str], None]
    ) -> None:
        self.device: Device | None = None
        """The device that the target resolved to on the first worker that started."""
        self._request = request
        self._dispatcher = dispatcher
        self._on_notice = on_notice
        self._slots: list[_Slot] = []
        self._spare: list[_Slot] = []
        self._nodes: set[str] = set()
        self._refusals: list[Unusable] = []
        self._polled_nodes_at = self._had_workers_at = time.monotonic()

        self._gpu = request.target in GPU_TARGETS
        self._demand = Demand()
        self._scale_timeout_s = (
            0.0 if request.embedded else scale_timeout(request.scale_timeout_s, _live_nodes())
        )
        self._poll_nodes()
        if not self._slots:
            if not self._scale_timeout_s:
                raise UsageError(self._shortage())
            on_notice(
                f"No node has {self._needs()}. Waiting up to {self._scale_timeout_s:g} s "
                "for the cluster to add one (--scale-timeout)"
            )

    @property
    def size(self) -> int:
        """How many jobs can run at once."""
        lanes = sum(slot.lanes for slot in self._slots if slot.site.usable)
        return min(lanes, self._request.workers or lanes)

    def activity(self) -> list[tuple[Site, Running]]:
        return [(slot.site, each) for slot in self._slots for each in slot.running.values()]

    def step(self, *, feed: bool = True) -> None:
        """Gives idle lanes a job if `feed` is set, and handles the answers that have come."""
        for slot in sorted(self._slots, key=lambda slot: len(slot.running)):
            if slot.placed and slot.call is None:
                self._exchange(slot, feed)
        calls = {slot.call: slot for slot in self._slots if slot.call is not None}
        if calls:
            ray.wait(list(calls), timeout=_TICK_S)
            now = time.monotonic()
            answered, silent = ray.wait(list(calls), num_returns=len(calls), timeout=0)
            for call in answered:
                self._receive(calls[call])
            for call in silent:
                self._check_silence(calls[call], now)
        else:
            time.sleep(_TICK_S)
        now = time.monotonic()
        if now - self._polled_nodes_at > _NODE_POLL_S:
            self._poll_nodes()
        self._check_workers_remain(now)

    def close(self) -> None:
        """Gives workers a moment to end their jobs' processes before Ray kills them."""
        self._demand.update(0)
        closing = [slot.actor.close.remote() for slot in self._slots if slot.placed]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=5)
        for slot in self._slots:
            self._stop_worker(slot)

    def _needs(self) -> str:
        cores = counted(self._request.cores or 1, "core")
        if not self._gpu:
            return cores
        return f"a GPU and {cores}" if self._request.cores else "a GPU"

    def _shortage(self) -> str:
        where = "this machine does not have" if self._request.embedded else "no node has"
        return f"a job for {self._request.target} needs {self._needs()}, which {where}"

    def _poll_nodes(self) -> None:
        """Retires the nodes that have left, starts workers on new ones, and asks for more."""
        request = self._request
        self._polled_nodes_at = time.monotonic()
        nodes = {node["NodeID"]: node for node in _live_nodes()}
        if not self._slots and request.target == "auto" and request.engine == OWN_ENGINE:
            self._gpu = any(node["Resources"].get("GPU") for node in nodes.values())
        for slot in self._slots:
            if slot.node_id not in nodes and slot.site.usable:
                self._dispatcher.retire(slot.site, "its node has left the cluster")
        # Take one slot from each node in turn, so that a limit on workers spreads them out.
        per_gpu = self._jobs_per_gpu(nodes.values())
        new = (node for id_, node in nodes.items() if id_ not in self._nodes)
        offers = [self._slots_of(node, per_gpu) for node in new]
        self._spare += filter(None, chain.from_iterable(zip_longest(*offers)))
        while self._spare and self.size < (request.workers or math.inf):
            slot = self._spare.pop(0)
            if slot.site.usable and slot.node_id in nodes:
                self._slots.append(slot)
                if slot.site not in self._dispatcher.sites:
                    self._dispatcher.sites.append(slot.site)
                self._start_worker(slot)
        if self._scale_timeout_s:
            missing = min(request.workers or 1, self._dispatcher.remaining) - self.size
            workers = math.ceil(missing / per_gpu) if self._gpu else missing
            self._demand.update(workers, request.cores or 1, int(self._gpu))

    def _jobs_per_gpu(self, nodes: Iterable[dict[str, Any]]) -> int:
        request = self._request
        if request.trees:  # A check compiles again in each round of timing, with the GPU held.
            return 1
        gpus = sum(int(node["Resources"].get("GPU", 0)) for node in nodes)
        if self._scale_timeout_s:  # The cluster is asked for a GPU for each job.
            gpus = max(gpus, request.workers or 0)
        return request.jobs_per_gpu or usual_jobs_per_gpu(request.engine, request.workers, gpus)

    def _slots_of(self, node: dict[str, Any], per_gpu: int) -> list[_Slot]:
        request = self._request
        host = node["NodeManagerHostname"]
        name = host if request.embedded else f"{host} ({node['NodeID'][:6]})"
        self._nodes.add(node["NodeID"])

        cpus, gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        if request.embedded:
            cpus = min(cpus, len(machine.usable_cores()))
        if self._gpu:
            memory = node["Resources"].get("memory", math.inf)
            division = divide_gpus(cpus, gpus, memory, request.cores, per_gpu)
        else:
            division = divide_cores(cpus, request.cores, request.workers)
        count, lanes = division.workers, division.lanes
        share = Share(
            zoo=request.zoo, cores=division.cores, exclusive=True, jobs_at_once=count * lanes
        )
        models: set[str] = set()
        if self._gpu:
            sites = [Site(f"{name} GPU {number}", models) for number in range(count)]
        else:
            sites = [Site(name, models)] * count
        return [_Slot(node["NodeID"], host, site, share, lanes) for site in sites]

    def _start_worker(self, slot: _Slot) -> None:
        slot.started_at = time.monotonic()
        slot.actor = _RemoteWorker.options(
            num_cpus=slot.lanes * (slot.share.cores or 1),
            num_gpus=int(self._gpu),
            scheduling_strategy=NodeAffinitySchedulingStrategy(slot.node_id, soft=False),
        ).remote(slot.share, slot.lanes, self._request.engine_folders)
        self._call(slot, slot.actor.cached_models.remote(self._request.models))

    def _stop_worker(self, slot: _Slot) -> None:
        if slot.actor is not None:
            with suppress(RayError):
                ray.kill(slot.actor)
        slot.actor = slot.call = None
        slot.placed = slot.ready = False

    def _call(self, slot: _Slot, call: Any) -> None:
        slot.call, slot.called_at = call, time.monotonic()

    def _exchange(self, slot: _Slot, feed: bool) -> None:
        if not (slot.site.usable or slot.running):
            self._stop_worker(slot)
            return
        jobs = self._take_jobs(slot) if feed and slot.ready else {}
        upcoming = [model for _ in jobs if (model := self._dispatcher.upcoming(slot.site))]
        if slot.running or not slot.ready:  # Until it is ready, it is describing its device.
            self._call(slot, slot.actor.exchange.remote(jobs, upcoming))

    def _take_jobs(self, slot: _Slot) -> dict[int, Job]:
        jobs = {}
        for lane in sorted(set(range(slot.lanes)) - set(slot.running)):
            active = self.activity()
            if len(active) >= (self._request.workers or math.inf):
                break
            on_this_node = (each for site, each in active if site.models is slot.site.models)
            preparing = {e.ticket.job.model.name for e in on_this_node if e.progress.preparing}
            if (ticket := self._dispatcher.take(slot.site, preparing)) is None:
                break
            slot.running[lane], jobs[lane] = Running(ticket), ticket.job
        return jobs

    def _receive(self, slot: _Slot) -> None:
        call, slot.call = slot.call, None
        try:
            answers = ray.get(call)
        except RayTaskError as error:
            return self._worker_lost(slot, f"its worker failed: {error.cause}")
        except RayError as error:
            return self._worker_lost(slot, f"its worker died: {_last_line(error)}")
        if slot.placed:
            for lane, answer in answers.items():
                self._receive_lane(slot, lane, answer)
        else:
            slot.placed = True
            slot.site.models |= answers
            describe = Describe(self._request.engine, self._request.target, self._request.trees)
            self._call(slot, slot.actor.exchange.remote({0: describe}))
        return None

    def _receive_lane(self, slot: _Slot, lane: int, answer: Answer) -> None:
        match answer:
            case Progress() if slot.ready:
                slot.running[lane].progress = answer
            case Device():
                self._accept_device(slot, answer)
            case Unusable():
                self._refuse(slot, answer)
            case Result():
                self._dispatcher.finish(slot.site, slot.running.pop(lane).ticket, answer)
            case Lost() if slot.ready:
                self._on_notice(f"{slot.site.name}: {answer.why}")
                self._job_lost(slot, slot.running.pop(lane), answer.why)
            case Lost():
                self._worker_lost(slot, answer.why)

    def _accept_device(self, slot: _Slot, device: Device) -> None:
        wanted = self._request.hardware
        if wanted is not None and not is_named(device.hardware, wanted):
            self._refuse(slot, _unfit(f"its hardware is {device.hardware}, not {wanted}"))
        elif self.device is not None and device.target != self.device.target:
            self._refuse(slot, _unfit(f"its target is {device.target}, not {self.device.target}"))
        else:
            self.device = self.device or device
            slot.site.hardware = device.hardware
            slot.ready, slot.failed_starts = True, 0

    def _refuse(self, slot: _Slot, refusal: Unusable) -> None:
        self._refusals.append(refusal)
        self._stop_worker(slot)
        self._dispatcher.retire(slot.site, refusal.message)

    def _check_silence(self, slot: _Slot, now: float) -> None:
        # Before it is placed, a worker may be waiting for resources that another sweep holds.
        if slot.placed and now - slot.called_at > self._request.node_timeout_s:
            self._worker_lost(
                slot, f"no word from its worker for {self._request.node_timeout_s:g} s"
            )

    def _worker_lost(self, slot: _Slot, why: str) -> None:
        self._on_notice(f"{slot.site.name}: {why}")
        slot.failed_starts += not slot.ready
        self._stop_worker(slot)
        lost, slot.running = slot.running, {}
        if slot.node_id not in {node["NodeID"] for node in _live_nodes()}:
            self._dispatcher.retire(slot.site, "its node has left the cluster")
        elif slot.failed_starts >= _FAILED_STARTS:
            self._refuse(slot, Unusable(Status.INFRA, Category.NODE, why))
        elif slot.site.usable:
            self._start_worker(slot)
        for running in lost.values():
            self._job_lost(slot, running, why)

    def _job_lost(self, slot: _Slot, running: Running, why: str) -> None:
        result = running.ticket.job.lost(
            f"{slot.site.name}: {why}",
            stage=running.progress.stage,
            hardware=slot.site.hardware or "unknown",
            host=slot.host,
        )
        self._dispatcher.finish(slot.site, running.ticket, result)

    def _check_workers_remain(self, now: float) -> None:
        up = [s.site for s in self._slots if s.placed or now - s.started_at < _START_S]
        for site in self._dispatcher.sites:
            site.has_worker = site in up
        # A site that has never had a worker is queueing behind other users of the cluster.
        expected = (s.has_worker or s.hardware is None for s in self._dispatcher.sites if s.usable)
        waited_s = now - self._had_workers_at
        if any(expected) or self._spare or self.activity():
            self._had_workers_at = now
        elif not self._slots:
            if waited_s > self._scale_timeout_s:
                raise UsageError(f"{self._shortage()} after {self._scale_timeout_s:g} s")
        elif self.device is None and self._refusals:
            refusal = self._refusals[-1]
            error = FarmError if refusal.status is Status.INFRA else UsageError
            raise error(f"cannot sweep on {self._request.target}: {refusal.message}")
        elif self._request.embedded or waited_s > max(
            self._request.node_timeout_s, self._scale_timeout_s
        ):
            raise FarmError("no node is left that can run jobs")


def is_named(hardware: str, pattern: str) -> bool:
    """Whether `--hardware` matches, with or without an AMD card's "(gfx942, 304 CUs)"."""
    return covers(pattern, hardware) or covers(pattern, hardware.partition(" (gfx")[0])


def _unfit(why: str) -> Unusable:
    return Unusable(Status.ERROR, Category.DEVICE, why)


def _live_nodes() -> list[dict[str, Any]]:
    try:
        return [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    except RayError as error:
        raise FarmError(f"the cluster's head does not answer: {_last_line(error)}") from None


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2][:300]

"""Takes a job through its steps, each in a watched process of its own."""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import model_zoo
from farm.engines import Device, load_engine
from farm.jobs import machine
from farm.jobs.endings import abrupt_end, disk_is_full, node_failure
from farm.jobs.gpu_access import GpuAccess
from farm.jobs.job import Duplicate, Job
from farm.jobs.messages import Describe, Progress, Share, Unusable, Wait
from farm.jobs.steps import Steps, failures_reported
from farm.jobs.trees import Tree
from farm.jobs.watch import Ending, Limits, Outcome, Report, watch
from farm.results import OWN_ENGINE, Category, Result, Stage, Status
from farm.text import storable

_DESCRIBE_S = 300.0
_FETCH_S = 2 * 3600.0

# A job's expected peak of memory, which it leases. If that proves too little, it runs again alone.
_BYTES_OF_ANY_JOB = 768 << 20
_COPIES_OF_WEIGHTS = 6


class JobRunner:
    """The process that it lives in must have one thread and no GPU context."""

    def __init__(
        self,
        share: Share,
        on_progress: Callable[[Progress], None] = lambda _: None,
        on_fork: Callable[[], None] = lambda: None,
    ) -> None:
        self._locks = share.locks or share.zoo.cache_folder / "leases"
        self.share = replace(share, locks=self._locks)
        self._on_progress = on_progress
        self._on_fork = on_fork
        self._cores = share.cores or len(machine.usable_cores())
        self._memory_bytes = machine.memory_share(share.jobs_at_once)
        self._devices: dict[tuple[str, str, Tree | None], Device] = {}
        self._progress = Progress()
        self._ran_short = False
        """Whether a step found no memory although it had stayed under its own cap."""

    def describe(self, request: Describe) -> Device | Unusable:
        for tree in request.trees or [None]:
            if isinstance(found := self._device(request.engine, request.target, tree), Device):
                break
        return found

    def run(self, job: Job) -> Result:
        start = time.monotonic()
        device = self._device(job.engine, job.target, job.tree)
        if isinstance(device, Unusable):
            return job.result(hardware="unknown", stage=Stage.CODEGEN, **vars(device))
        try:
            fields = self._run_steps(self.steps(job))
        except OSError as error:
            fields = node_failure(error) | {"stage": self._progress.stage}
        if fields is None:
            return Duplicate(**vars(job.result(hardware=device.hardware, status=Status.COMPILED)))
        return job.result(
            target=device.target,
            hardware=device.hardware,
            toolchain=device.toolchain,
            driver=device.driver,
            host=socket.gethostname(),
            cores=self._cores,
            duration_s=time.monotonic() - start,
            **fields,
        )

    def steps(self, job: Job) -> Steps:
        """For a job whose engine has a device here."""
        device = self._devices[job.engine, job.target, job.tree]
        return Steps(job, self.share.zoo, device, self._cores)

    @contextmanager
    def lease(self, job: Job, *, all_memory: bool = False) -> Iterator[Limits]:
        """Waits for cores that no other job holds. On a GPU, it waits for memory too."""
        limits = Limits(seconds=job.timeout_s, memory_bytes=job.memory_bytes or self._memory_bytes)
        if not self.share.exclusive:
            yield limits
            return
        expected = min(_BYTES_OF_ANY_JOB + _COPIES_OF_WEIGHTS * job.model.size, limits.memory_bytes)
        memory = machine.usable_memory() if all_memory else expected if self.share.gpu else 0
        with machine.lease(self._locks, self._cores, memory, self._waiting(Wait.CORES)) as cores:
            yield replace(limits, cores=cores)

    @contextmanager
    def gpu(self, *, whole: bool) -> Iterator[GpuAccess | None]:
        """Take it inside a `lease`. With `whole`, it waits until no other job uses the GPU."""
        if self.share.gpu is None:
            yield None
            return
        with GpuAccess.open(self._locks, self.share.gpu) as access:
            if whole:
                access.reserve(self._waiting(Wait.GPU))
            yield access

    def watch(self, work: Callable[[Report], None], limits: Limits, first: Stage) -> dict[str, Any]:
        """What `work` reported, and why it ended if it did not return."""

        def forked(report: Report) -> None:
            self._on_fork()
            work(report)

        def tick(outcome: Outcome) -> None:
            stage = Stage(outcome.fields.get("stage") or first)
            self._tell(stage=stage, waiting=outcome.fields.get("waiting"))

        outcome = watch(forked, limits, tick)
        fields: dict[str, Any] = {"stage": first} | outcome.fields
        fields.pop("waiting", None)
        if outcome.ending is not Ending.RETURNED:
            fields |= abrupt_end(outcome, limits) | {"stage": fields["stage"] or Stage.VERIFY}
        if "status" in fields and not fields["status"].ok:
            if disk_is_full(fields, outcome.log):
                message = f"a disk or the temporary folder is full: {fields['message']}"
                fields |= {"status": Status.INFRA, "category": Category.DISK, "message": message}
            fields |= {"message": storable(fields["message"]), "log": storable(outcome.log) or None}
            fields.setdefault("peak_memory_bytes", outcome.peak_memory_bytes)
            under_cap = outcome.peak_memory_bytes <= limits.memory_bytes
            self._ran_short |= fields["status"] is Status.OOM and under_cap
        return fields

    def _tell(self, **changes: Any) -> None:
        self._progress = replace(self._progress, **changes)
        self._on_progress(self._progress)

    def _waiting(self, what: Wait) -> Callable[[], None]:
        return partial(self._tell, waiting=what)

    def _device(self, engine: str, target: str, tree: Tree | None) -> Device | Unusable:
        if (key := (engine, target, tree)) in self._devices:
            return self._devices[key]
        # Whatever the engine, each step reads its model with the compiler's parser. Imported here,
        # that is loaded once and not in every child.
        with suppress(Exception):  # The child meets the same error, and reports it.
            load_engine(OWN_ENGINE)

        def describe(report: Report) -> None:
            with failures_reported(report):
                if tree is not None:
                    tree.enter(engine)
                report(device=load_engine(engine).describe(target))

        limits = Limits(seconds=_DESCRIBE_S, memory_bytes=self._memory_bytes)
        try:
            fields = self.watch(describe, limits, Stage.CODEGEN)
        except OSError as error:
            fields = node_failure(error)
        if "device" not in fields:
            return Unusable(fields["status"], fields["category"], fields["message"])
        self._devices[key] = fields["device"]
        return self._devices[key]

    def _run_steps(self, steps: Steps) -> dict[str, Any] | None:
        """None for a job that would only repeat the one at the model's first batch size."""
        job = steps.job
        self._tell(**vars(Progress()))
        unlimited = Limits(seconds=_FETCH_S, memory_bytes=self._memory_bytes)
        if not model_zoo.is_cached(job.model, steps.zoo):
            fields = self.watch(steps.fetch, unlimited, Stage.FETCH)
            if fields.get("status") in (Status.CRASH, Status.TIMEOUT, Status.OOM):
                fields |= {"status": Status.INFRA, "category": Category.DOWNLOAD}
            if "status" in fields:
                return fields

        # A program that is only compiled is the same for every batch size, too.
        once = job.batch is not None and (
            not steps.device.runnable
            or self.watch(steps.inspect, unlimited, Stage.FETCH).get("fixed_batch")
        )
        if not once:
            return self._measure(steps)
        if not job.first_batch:
            return None
        return self._measure(replace(steps, job=replace(job, batch=None))) | {"series_batch": 1}

    def _measure(self, steps: Steps) -> dict[str, Any]:
        self._ran_short = False
        fields = self._attempt(steps, alone=False)
        if self._ran_short and self.share.gpu is not None and self.share.jobs_at_once > 1:
            # Other jobs may have held the memory that it lacked, on the host or on the GPU.
            return self._attempt(steps, alone=True)
        return fields

    def _attempt(self, steps: Steps, *, alone: bool) -> dict[str, Any]:
        with self.lease(steps.job, all_memory=alone) as limits:
            no_reference = None
            if steps.device.runnable:
                fields = self.watch(steps.reference, _for_reference(limits), Stage.VERIFY)
                if fields.get("status") is Status.INFRA:
                    return fields
                if "reference" in fields and _reference_broke(fields):
                    steps = replace(steps, minimal_reference=True)
                else:
                    no_reference = _why_no_reference(fields)
            self._tell(preparing=False)
            with self.gpu(whole=alone or not steps.shares_gpu) as gpu:
                measure = partial(replace(steps, gpu=gpu).measure, no_reference=no_reference)
                return self.watch(measure, limits, Stage.FETCH)


def _for_reference(limits: Limits) -> Limits:
    """The job's, unless they are too tight for ONNX Runtime even to load."""
    seconds, memory_bytes = max(limits.seconds, 10), max(limits.memory_bytes, 1 << 30)
    return Limits(seconds=seconds, memory_bytes=memory_bytes, cores=limits.cores)


def _reference_broke(fields: dict[str, Any]) -> bool:
    """Whether it crashed, hung or ran out of memory, as opposed to refusing the model."""
    status = fields.get("status")
    ended = status in (Status.CRASH, Status.TIMEOUT, Status.OOM)
    return ended or (status is Status.ERROR and fields["category"] == Category.INTERNAL)


def _why_no_reference(fields: dict[str, Any]) -> str | None:
    """None also for a bad file or bad test data: the job meets those itself, after its compile."""
    if fields.get("status") is Status.BAD_REFERENCE:
        return str(fields["message"])
    return f"the reference failed: {fields['message']}" if _reference_broke(fields) else None

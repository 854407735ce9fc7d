"""The supervising process: it takes requests from a pipe, and forks a child for each step.

It has the libraries loaded and never touches a GPU, so a fresh process costs a fork and no more.
"""

import errno
import os
import re
import select
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import model_zoo
from farm.engines import Device, load_engine
from farm.jobs import machine
from farm.jobs.job import Job
from farm.jobs.messages import Describe, Progress, Share, Unusable
from farm.jobs.steps import Steps, failures_reported
from farm.jobs.watch import Ending, Limits, Outcome, Report, watch
from farm.results import OWN_ENGINE, Category, Result, Stage, Status
from farm.text import storable

_HEARTBEAT_S = 1.0
_DESCRIBE_S = 300.0
_FETCH_S = 2 * 3600.0
_DISK_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "its disk is full")
# A C compiler needs about this much room in the temporary folder for one model's kernels.
_LEAST_FREE_BYTES = 16 << 20
_LEAST_FREE_INODES = 64
# Where CUDA returns an error, ROCm prints one of these and aborts.
_AMD_GPU_FAULT = re.compile(
    r"Memory access fault by GPU.*|HSA_STATUS_ERROR_\w+.*|HW Exception by GPU.*"
)


class _OwnerGone(Exception):
    pass


class Server:
    def __init__(self, owner: Connection) -> None:
        self._owner = owner
        self._share: Share = owner.recv()
        self._cores = self._share.cores or len(machine.usable_cores())
        self._memory_bytes = machine.memory_share(self._share.jobs_at_once)
        self._devices: dict[Describe, Device] = {}
        self._progress = Progress(Stage.FETCH)
        self._progress_sent_at = 0.0

    def serve(self) -> None:
        while True:
            request: Describe | Job = self._owner.recv()
            self._owner.send(
                self._run(request) if isinstance(request, Job) else self._describe(request)
            )

    def _describe(self, request: Describe) -> Device | Unusable:
        if request in self._devices:
            return self._devices[request]
        if request.engine == OWN_ENGINE:
            with suppress(Exception):  # The child meets the same error, and reports it.
                load_engine(OWN_ENGINE)

        def describe(report: Report) -> None:
            with failures_reported(report):
                report(device=load_engine(request.engine).describe(request.target))

        limits = Limits(seconds=_DESCRIBE_S, memory_bytes=self._memory_bytes)
        try:
            fields = self._watch(describe, limits, Stage.CODEGEN)
        except OSError as error:
            fields = _node_failure(error)
        if "device" not in fields:
            return Unusable(fields["status"], fields["category"], fields["message"])
        device: Device = fields["device"]
        self._devices[request] = device
        return device

    def _run(self, job: Job) -> Result:
        start = time.monotonic()
        device = self._describe(Describe(job.engine, job.target))
        if isinstance(device, Unusable):
            return job.result(hardware="unknown", stage=Stage.CODEGEN, **vars(device))
        try:
            fields = self._run_steps(Steps(job, self._share.zoo, device, self._cores))
        except OSError as error:
            fields = _node_failure(error) | {"stage": self._progress.stage}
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

    def _run_steps(self, steps: Steps) -> dict[str, Any]:
        job = steps.job
        self._send_progress(Progress(Stage.FETCH))
        if not model_zoo.is_cached(job.model, steps.zoo):
            limits = Limits(seconds=_FETCH_S, memory_bytes=self._memory_bytes)
            fields = self._watch(steps.fetch, limits, Stage.FETCH)
            if fields.get("status") in (Status.CRASH, Status.TIMEOUT, Status.OOM):
                fields |= {"status": Status.INFRA, "category": Category.DOWNLOAD}
            if "status" in fields:
                return fields

        with self._lease() as cores:
            memory_bytes = job.memory_bytes or self._memory_bytes
            limits = Limits(seconds=job.timeout_s, memory_bytes=memory_bytes, cores=cores)
            no_reference = None
            if steps.device.runnable:
                fields = self._watch(steps.reference, _for_reference(limits), Stage.VERIFY)
                if fields.get("status") is Status.INFRA:
                    return fields
                if "reference" in fields and _reference_broke(fields):
                    steps = replace(steps, minimal_reference=True)
                else:
                    no_reference = _why_no_reference(fields)
            measure = partial(steps.measure, no_reference=no_reference)
            return self._watch(measure, limits, Stage.FETCH)

    def _lease(self) -> AbstractContextManager[list[int] | None]:
        if not self._share.exclusive:
            return nullcontext()
        waiting = partial(self._send_progress, Progress(Stage.FETCH, waiting=True))
        return machine.lease(
            self._share.zoo.cache_folder / "leases", self._cores, self._share.gpu, waiting
        )

    def _watch(
        self, work: Callable[[Report], None], limits: Limits, first: Stage
    ) -> dict[str, Any]:
        def detached(report: Report) -> None:
            self._owner.close()  # Or the owner would not see this process's death.
            work(report)

        def tick(outcome: Outcome) -> None:
            self._send_progress(Progress(Stage(outcome.fields.get("stage") or first)))

        outcome = watch(detached, limits, tick)
        fields: dict[str, Any] = {"stage": first} | outcome.fields
        if outcome.ending is not Ending.RETURNED:
            fields |= _abrupt_end(outcome, limits) | {"stage": fields["stage"] or Stage.VERIFY}
        if "status" in fields and not fields["status"].ok:
            if _disk_is_full(fields, outcome.log):
                message = f"a disk or the temporary folder is full: {fields['message']}"
                fields |= {"status": Status.INFRA, "category": Category.DISK, "message": message}
            fields |= {"message": storable(fields["message"]), "log": storable(outcome.log) or None}
            fields.setdefault("peak_memory_bytes", outcome.peak_memory_bytes)
        return fields

    def _send_progress(self, progress: Progress) -> None:
        """Never blocks: a frozen owner must not keep a job from its deadline."""
        readable, writable, _ = select.select([self._owner], [self._owner], [], 0)
        if readable:  # The owner sends nothing during a job, so this is the end of the pipe.
            raise _OwnerGone
        now = time.monotonic()
        if writable and (progress != self._progress or now - self._progress_sent_at > _HEARTBEAT_S):
            self._owner.send(progress)
            self._progress, self._progress_sent_at = progress, now


def _for_reference(limits: Limits) -> Limits:
    """The job's, unless they are too tight for ONNX Runtime even to load."""
    seconds, memory_bytes = max(limits.seconds, 10), max(limits.memory_bytes, 1 << 30)
    return Limits(seconds=seconds, memory_bytes=memory_bytes, cores=limits.cores)


def _abrupt_end(outcome: Outcome, limits: Limits) -> dict[str, Any]:
    if outcome.ending is Ending.TIMEOUT:
        message = f"no result after {limits.seconds:g} s"
        return {"status": Status.TIMEOUT, "category": Category.TIMEOUT, "message": message}
    if outcome.ending is Ending.OOM:
        message = "the system killed the job for want of memory"
        if outcome.peak_memory_bytes > limits.memory_bytes:
            message = f"used more than its {model_zoo.format_size(limits.memory_bytes)} of memory"
        return {"status": Status.OOM, "category": Category.OOM, "message": message}
    name, message = None, f"exited with code {outcome.exit_code} before it had a result"
    if (number := -outcome.exit_code) > 0:
        name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
        message = f"killed by {name} ({signal.strsignal(number)})"
    crash = {"status": Status.CRASH, "category": Category.CRASH, "message": message, "signal": name}
    if fault := _AMD_GPU_FAULT.search(outcome.log):
        crash |= {"category": Category.DEVICE, "message": f"a kernel faulted: {fault[0]}"}
    return crash


def _disk_is_full(fields: dict[str, Any], log: str) -> bool:
    """The news may come through a C compiler or another engine, which need not name the cause.

    So a failure that a full disk could explain is also put down to it if there is hardly any room.
    """
    said = fields["message"] + (log if fields["status"] is Status.CRASH else "")
    if any(words in said for words in _DISK_FULL):
        return True
    if fields["category"] not in (Category.TOOLCHAIN, Category.INTERNAL, Category.CRASH):
        return False
    room = os.statvfs(tempfile.gettempdir())
    no_inodes = room.f_files > 0 and room.f_favail < _LEAST_FREE_INODES
    return no_inodes or room.f_bavail * room.f_frsize < _LEAST_FREE_BYTES


def _node_failure(error: OSError) -> dict[str, Any]:
    """No process, lock or temporary folder is to be had."""
    # On a full disk `tempfile` finds no usable folder, and says so with ENOENT.
    full = error.errno in (errno.ENOSPC, errno.EDQUOT) or "No usable temporary" in str(error)
    category = Category.DISK if full else Category.NODE
    return {"status": Status.INFRA, "category": category, "message": f"cannot run a job: {error}"}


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


if __name__ == "__main__":
    # A Ray worker blocks or ignores some, and both are inherited.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with suppress(EOFError, ConnectionError, _OwnerGone):
        Server(Connection(int(sys.argv[1]))).serve()

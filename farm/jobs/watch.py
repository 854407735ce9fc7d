"""Runs a function in a forked process, under a deadline and a memory cap."""

import faulthandler
import gc
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, NoReturn

import psutil

Report = Callable[..., None]
"""Takes keyword arguments, and hands them to the watcher at once, so that they survive a crash.

While the field `waiting` is set, the time does not count towards the deadline.
"""

_TICK_S = 0.05
_DESCENDANTS_INTERVAL_S = 0.5
_LOG_BYTES = 6000

# Leads the child's process group, and kills it when the watcher's end of the pipe closes. Unlike
# a parent-death signal, that also reaches the C compilers that the child has started.
_GROUP_LEADER = ("/bin/sh", "-c", 'read _; rm -rf -- "$0"; kill -KILL 0')


class Ending(Enum):
    RETURNED = auto()
    DIED = auto()
    TIMEOUT = auto()
    OOM = auto()


@dataclass(frozen=True, kw_only=True)
class Limits:
    seconds: float
    memory_bytes: int
    cores: Sequence[int] | None = None


@dataclass
class Outcome:
    ending: Ending = Ending.DIED
    fields: dict[str, Any] = field(default_factory=dict)
    exit_code: int = 0
    """Negative for a signal."""
    peak_memory_bytes: int = 0
    log: str = ""


@contextmanager
def waiting(report: Report, reason: object) -> Iterator[None]:
    """The deadline's clock stands still meanwhile."""
    report(waiting=reason)
    try:
        yield
    finally:
        report(waiting=None)


def watch(
    work: Callable[[Report], None], limits: Limits, on_tick: Callable[[Outcome], None]
) -> Outcome:
    """Nothing that `work` starts or leaves in its temporary folder outlives the call.

    The calling process must have one thread and no GPU context.
    """
    kills_before = _kernel_oom_kills()
    with (
        tempfile.TemporaryDirectory(prefix="farm-job-", ignore_cleanup_errors=True) as scratch,
        subprocess.Popen(
            [*_GROUP_LEADER, scratch], stdin=subprocess.PIPE, process_group=0
        ) as leader,
    ):
        child = _Child(work, limits, scratch, leader)
        try:
            child.follow(on_tick)
        finally:
            child.end()
    outcome = child.outcome
    killed = outcome.ending is Ending.DIED and outcome.exit_code == -signal.SIGKILL
    if outcome.peak_memory_bytes > limits.memory_bytes or (
        killed and _kernel_oom_kills() > kills_before
    ):
        outcome.ending = Ending.OOM
    return outcome


class _Child:
    def __init__(
        self,
        work: Callable[[Report], None],
        limits: Limits,
        scratch: str,
        leader: "subprocess.Popen[bytes]",
    ) -> None:
        self.outcome = Outcome()
        self._limits = limits
        self._group = leader.pid
        self._log = b""
        self._descendants: set[psutil.Process] = set()
        self._reports, reporting = Pipe(duplex=False)
        self._printed, printing = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.setpgid(0, self._group)
                assert leader.stdin
                leader.stdin.close()
                _set_up_child(limits, scratch, printing)
                _run_work(work, reporting)
            finally:
                os._exit(1)
        reporting.close()
        os.close(printing)
        os.set_blocking(self._printed, False)
        self._process = psutil.Process(self._pid)

    def follow(self, on_tick: Callable[[Outcome], None]) -> None:
        sources: list[Any] = [self._reports, self._printed]
        elapsed = counted = 0.0
        last = time.monotonic()
        while self.outcome.ending is Ending.DIED:
            alive = self._process.status() != psutil.STATUS_ZOMBIE
            ready = wait(sources, _TICK_S if alive else 0)
            if self._printed in ready and not self._read_log():
                sources.remove(self._printed)
            if self._reports in ready:
                if not self._read_report():
                    sources.remove(self._reports)
            elif not alive:
                return

            # A long gap means that the machine was suspended, which is not the job's fault.
            now = time.monotonic()
            elapsed += 0 if self.outcome.fields.get("waiting") else min(now - last, 1.0)
            last = now
            if elapsed - counted > _DESCENDANTS_INTERVAL_S:
                counted = elapsed
                self._find_descendants()
            self.outcome.peak_memory_bytes = max(self.outcome.peak_memory_bytes, self._resident())
            if self.outcome.peak_memory_bytes > self._limits.memory_bytes:
                self.outcome.ending = Ending.OOM
            elif elapsed > self._limits.seconds and self.outcome.ending is Ending.DIED:
                self.outcome.ending = Ending.TIMEOUT
                self._process.send_signal(signal.SIGUSR1)  # It prints where it is stuck.
                time.sleep(0.2)
            on_tick(self.outcome)

    def end(self) -> None:
        if self.outcome.ending is not Ending.RETURNED:
            self._find_descendants()
        os.killpg(self._group, signal.SIGKILL)
        for process in (self._process, *self._descendants):  # Some may have left the group.
            with suppress(psutil.Error):
                process.kill()
        _, status, usage = os.wait4(self._pid, 0)
        self._read_log()
        self._reports.close()
        os.close(self._printed)
        self.outcome.exit_code = os.waitstatus_to_exitcode(status)
        self.outcome.peak_memory_bytes = max(self.outcome.peak_memory_bytes, peak_bytes(usage))
        self.outcome.log = self._log.decode(errors="backslashreplace").strip()

    def _read_log(self) -> bool:
        try:
            chunk = os.read(self._printed, 1 << 20)
        except BlockingIOError:
            return True
        self._log = (self._log + chunk)[-_LOG_BYTES:]
        return bool(chunk)

    def _read_report(self) -> bool:
        try:
            fields = self._reports.recv()
        except (EOFError, OSError):
            return False
        if fields is None:
            self.outcome.ending = Ending.RETURNED
        else:
            self.outcome.fields.update(fields)
        return True

    def _find_descendants(self) -> None:
        with suppress(psutil.Error):
            known = {process for process in self._descendants if process.is_running()}
            self._descendants = known.union(self._process.children(recursive=True))

    def _resident(self) -> int:
        """Polled, because a limit on address space breaks GPU runtimes."""
        sizes = set()  # A set, because a forked process reports its parent's size until exec.
        for process in (self._process, *self._descendants):
            with suppress(psutil.Error):
                sizes.add(process.memory_info().rss)
        return sum(sizes)


def peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _set_up_child(limits: Limits, scratch: str, printing: int) -> None:
    gc.freeze()  # A collection would visit, and so copy, every object that the child inherited.
    os.dup2(printing, 1)
    os.dup2(printing, 2)
    os.environ["TMPDIR"] = tempfile.tempdir = scratch
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A night of core files fills a disk.
    if limits.cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, limits.cores)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # Kill the job before Ray.
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)


def _run_work(work: Callable[[Report], None], reporting: Connection) -> NoReturn:
    try:
        work(lambda **fields: reporting.send(fields))
        reporting.send(None)
    except SystemExit as exit_:
        if isinstance(exit_.code, int | None):
            os._exit(exit_.code or 0)
        print(exit_.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _kernel_oom_kills() -> int:
    with suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0

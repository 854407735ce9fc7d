"""How the jobs on one GPU take turns, so that many can compile while each is timed alone.

A job passes through these phases, and two file locks keep them apart:

    phase      what it does                          resident   active
    compile    works on its cores
    load       makes a context, uploads its weights  shared     shared
    run        is checked and timed                  shared     exclusive
    judge      works on its cores                    shared
    end        frees its memory and its context      shared     shared

Making and destroying a context are slow, and disturb a timing. So they overlap each other, and
never a run. An engine that may use the GPU while it compiles holds `resident` exclusively instead.

The supervisor opens the lock files, and the job's process locks them through the descriptors that
it inherits. A lock thus lasts until the supervisor has reaped that process, however it ends, and
the kernel releases it if both are killed.
"""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from farm.jobs.machine import open_lock, wait_for
from farm.jobs.messages import Wait
from farm.jobs.watch import Report, waiting


@dataclass
class GpuAccess:
    resident: IO[str]
    active: IO[str]
    queue: IO[str]
    """Held while waiting for `resident`, so that newcomers cannot starve a reservation."""
    _reserved: bool = False
    _loaded: bool = False

    @classmethod
    @contextmanager
    def open(cls, folder: Path, gpu: str) -> Iterator["GpuAccess"]:
        with ExitStack() as files:
            names = (f"gpu-{gpu}", f"gpu-{gpu}-active", f"gpu-{gpu}-queue")
            resident, active, queue = (files.enter_context(open_lock(folder, n)) for n in names)
            yield cls(resident, active, queue)

    def reserve(self, on_wait: Callable[[], None]) -> None:
        """In the supervisor: waits until no other job has anything on the GPU."""
        wait_for(self.queue, on_wait)
        wait_for(self.resident, on_wait)
        fcntl.flock(self.queue, fcntl.LOCK_UN)
        self._reserved = True

    def load(self, report: Report) -> None:
        """In the job's process, before it first uses the GPU."""
        self._loaded = True
        with waiting(report, Wait.GPU):
            if not self._reserved:
                fcntl.flock(self.queue, fcntl.LOCK_EX)
                fcntl.flock(self.resident, fcntl.LOCK_SH)
                fcntl.flock(self.queue, fcntl.LOCK_UN)
            fcntl.flock(self.active, fcntl.LOCK_SH)

    def pause(self) -> None:
        """For work that leaves the GPU alone."""
        fcntl.flock(self.active, fcntl.LOCK_UN)

    def run(self, report: Report) -> None:
        """Waits until no other job is loading, running or ending."""
        self.pause()
        with waiting(report, Wait.GPU):
            fcntl.flock(self.active, fcntl.LOCK_EX)

    def end(self, report: Report) -> None:
        """Before the program is freed. Waits until no other job is running."""
        if self._loaded:
            with waiting(report, Wait.GPU):
                fcntl.flock(self.active, fcntl.LOCK_SH)

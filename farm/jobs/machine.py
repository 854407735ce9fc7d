"""A job's share of this machine: cores that no other job holds, and memory."""

import fcntl
import math
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

_RETRY_S = 0.05
_MEMORY_UNITS = 256
"""The usable memory is leased in this many equal parts, each with a lock."""


def usable_cores() -> list[int]:
    """As many of the allowed cores as this process's CPU quota covers."""
    return _allowed_cores()[: cpu_quota()]


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The whole cores' worth of time that this process's control groups allow, if they limit it."""
    quotas = []
    for group in _cpu_control_groups(root):
        # The files of cgroup v2, then those of v1. No quota is `max` in one and -1 in the other.
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((group / n).read_text() for n in names).split())
                if quota > 0:
                    quotas.append(max(quota // period, 1))
    return min(quotas, default=None)


def _cpu_control_groups(root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors. A container sees its own group as the root."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
                group = Path(name.lstrip("/"))
                yield from (mount / each for each in (group, *group.parents))


def owns_its_cores() -> bool:
    """Whether pinning a job to cores keeps other jobs off them.

    A container with a CPU quota and no cpuset sees all of the host's cores, and cannot see the
    locks of its neighbours. If each pinned its jobs, all would choose the host's first cores.
    Kubernetes gives a pod cores of its own only when they equal its quota.
    """
    if (quota := cpu_quota()) is None:
        return "KUBERNETES_SERVICE_HOST" not in os.environ
    return quota >= len(_allowed_cores())


def _allowed_cores() -> list[int]:
    """The affinity mask, with each physical core's threads adjacent so that one job gets both."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0), key=lambda core: (_first_sibling(core), core))


def _first_sibling(core: int) -> int:
    siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
    with suppress(OSError, ValueError):
        return int(siblings.read_text().replace("-", ",").split(",")[0])
    return core


def usable_memory() -> int:
    """The bytes that all jobs together may use."""
    total = psutil.virtual_memory().total
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    return int(total * 0.8)


def memory_share(jobs_at_once: int) -> int:
    """A job's memory cap. Few jobs peak together, so each gets 16 GiB even if shares overlap."""
    usable = usable_memory()
    return max(usable // jobs_at_once, min(usable, 16 << 30))


def open_lock(folder: Path, name: str) -> IO[str]:
    """The locks are the kernel's, so a job that is killed releases them."""
    folder /= socket.gethostname()  # A home folder may be shared between machines.
    folder.mkdir(parents=True, exist_ok=True)
    return (folder / name).open("a")


def wait_for(lock: IO[str], on_wait: Callable[[], None]) -> None:
    """Polls, because a supervisor must go on answering its owner."""
    while not _take(lock):
        on_wait()
        time.sleep(_RETRY_S)


def _take(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def lease(
    folder: Path, cores: int, memory_bytes: int, on_wait: Callable[[], None]
) -> Iterator[list[int] | None]:
    """Waits until no other job, of any sweep, holds that many cores and that much memory.

    A job that asks for more than the machine has gets all of it. Yields the cores to pin the job
    to, or None if the kernel should place it (see `owns_its_cores`).
    """

    def gather(kind: str, candidates: Sequence[int], wanted: int) -> list[int]:
        mine: list[int] = []
        while True:
            for number in candidates:
                if len(mine) < wanted and number not in mine:
                    with ExitStack() as attempt:
                        if _take(attempt.enter_context(open_lock(folder, f"{kind}-{number}"))):
                            held.enter_context(attempt.pop_all())
                            mine.append(number)
            if len(mine) == min(wanted, len(candidates)):
                return mine
            on_wait()
            time.sleep(_RETRY_S)

    with ExitStack() as held:
        # One job gathers at a time: two could each hold half of what they need, for ever.
        with open_lock(folder, "turn") as turn:
            wait_for(turn, on_wait)
            units = math.ceil(_MEMORY_UNITS * memory_bytes / usable_memory())
            gather("memory", range(_MEMORY_UNITS), units)
            mine = gather("core", usable_cores(), cores)
        yield mine if owns_its_cores() else None

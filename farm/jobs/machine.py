"""A job's share of this machine: cores and a GPU that no other job holds, and memory."""

import fcntl
import os
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

_RETRY_S = 0.05


def usable_cores() -> list[int]:
    """With the threads of one physical core side by side, so that one job gets them all."""
    if not hasattr(os, "sched_getaffinity"):
        return list(range(os.cpu_count() or 1))
    return sorted(os.sched_getaffinity(0), key=lambda core: (_first_sibling(core), core))


def _first_sibling(core: int) -> int:
    siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")
    with suppress(OSError, ValueError):
        return int(siblings.read_text().replace("-", ",").split(",")[0])
    return core


def memory_share(jobs_at_once: int) -> int:
    """Few jobs peak together, so each may have 16 GiB even where the shares overlap."""
    total = psutil.virtual_memory().total
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            total = min(total, int(Path("/sys/fs/cgroup", limit).read_text()))
    usable = int(total * 0.8)
    return max(usable // jobs_at_once, min(usable, 16 << 30))


@contextmanager
def lease(
    folder: Path, cores: int, gpu: str | None, on_wait: Callable[[], None]
) -> Iterator[list[int]]:
    """Waits for that many cores, and the GPU, to be free of other jobs, of any sweep.

    The locks are the kernel's, so a job that is killed gives them back.
    """
    folder /= socket.gethostname()  # A home folder may be shared between machines.
    folder.mkdir(parents=True, exist_ok=True)
    candidates = usable_cores()
    wanted = min(cores, len(candidates))

    def take(name: str, holder: ExitStack) -> bool:
        with ExitStack() as attempt:
            file = attempt.enter_context((folder / name).open("a"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            holder.enter_context(attempt.pop_all())
            return True

    def wait_for(name: str, holder: ExitStack) -> None:
        while not take(name, holder):
            pause()

    def pause() -> None:
        on_wait()
        time.sleep(_RETRY_S)

    with ExitStack() as held:
        if gpu is not None:
            wait_for(f"gpu-{gpu}", held)
        # One job gathers cores at a time: two could each hold half of what they need, for ever.
        with ExitStack() as turn:
            wait_for("turn", turn)
            mine: list[int] = []
            while True:
                for core in candidates:
                    if len(mine) < wanted and core not in mine and take(f"core-{core}", held):
                        mine.append(core)
                if len(mine) == wanted:
                    break
                pause()
        yield mine

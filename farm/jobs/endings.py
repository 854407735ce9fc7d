"""Fields of `Result` for a job whose process did not say how it ended."""

import errno
import os
import re
import signal
import tempfile
from typing import Any

import model_zoo
from farm.jobs.watch import Ending, Limits, Outcome
from farm.results import Category, Status

EXTERNAL_SIGNALS = ("SIGKILL", "SIGTERM")
"""A job that ends with one of these was stopped from outside, and did not crash by itself."""

_DISK_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "its disk is full")
# A C compiler needs about this much room in the temporary folder for one model's kernels.
_LEAST_FREE_BYTES = 16 << 20
_LEAST_FREE_INODES = 64
# Where CUDA returns an error, ROCm prints one of these and aborts.
_AMD_GPU_FAULT = re.compile(
    r"Memory access fault by GPU.*|HSA_STATUS_ERROR_\w+.*|HW Exception by GPU.*"
)


def abrupt_end(outcome: Outcome, limits: Limits) -> dict[str, Any]:
    if outcome.ending is Ending.TIMEOUT:
        return timeout(limits.seconds)
    if outcome.ending is Ending.OOM:
        message = "the system killed the job for want of memory"
        if outcome.peak_memory_bytes > limits.memory_bytes:
            message = f"used more than its {model_zoo.format_size(limits.memory_bytes)} of memory"
        return {"status": Status.OOM, "category": Category.OOM, "message": message}
    return death(outcome.exit_code, outcome.log)


def timeout(seconds: float) -> dict[str, Any]:
    message = f"no result after {seconds:g} s"
    return {"status": Status.TIMEOUT, "category": Category.TIMEOUT, "message": message}


def death(exit_code: int, log: str) -> dict[str, Any]:
    """`exit_code` is negative for a signal."""
    name, message = None, f"exited with code {exit_code} before it had a result"
    if (number := -exit_code) > 0:
        name = next((each.name for each in signal.Signals if each == number), f"signal {number}")
        message = f"killed by {name} ({signal.strsignal(number)})"
    crash = {"status": Status.CRASH, "category": Category.CRASH, "message": message, "signal": name}
    if fault := _AMD_GPU_FAULT.search(log):
        crash |= {"category": Category.DEVICE, "message": f"a kernel faulted: {fault[0]}"}
    return crash


def disk_is_full(fields: dict[str, Any], log: str) -> bool:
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


def node_failure(error: OSError) -> dict[str, Any]:
    """No process, lock or temporary folder is to be had."""
    # On a full disk `tempfile` finds no usable folder, and says so with ENOENT.
    full = error.errno in (errno.ENOSPC, errno.EDQUOT) or "No usable temporary" in str(error)
    category = Category.DISK if full else Category.NODE
    return {"status": Status.INFRA, "category": category, "message": f"cannot run a job: {error}"}

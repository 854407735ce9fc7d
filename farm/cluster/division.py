"""How a node's cores and GPUs are divided among jobs."""

import math
from dataclasses import dataclass

from farm.results import OWN_ENGINE

GPU_TARGETS = ("cuda", "hip")

_CORES_PER_CPU_JOB = 4
_MOST_JOBS_PER_GPU = 16
"""Each job needs the GPU alone for a moment, so more would mostly wait for it."""
_LEAST_BYTES_PER_JOB = 2 << 30


@dataclass(frozen=True)
class Division:
    workers: int
    """One for each GPU, or on a CPU target one for each job."""
    lanes: int
    """The jobs that each worker runs at once."""
    cores: int
    """For each job."""


def divide_cores(cpus: int, cores: int | None, at_once: int | None) -> Division:
    """For a CPU target. `cores` and `at_once` are the settings `cores` and `workers`."""
    cores = cores or max(min(cpus // (at_once or 1), _CORES_PER_CPU_JOB), 1)
    return Division(cpus // cores, 1, cores)


def divide_gpus(
    cpus: int, gpus: int, memory_bytes: float, cores: int | None, per_gpu: int
) -> Division:
    """At most `per_gpu` jobs for each GPU, and as many as the cores and the memory allow.

    Much of a compile runs on one core, so many jobs with few cores finish more than few with many.
    """
    workers = min(cpus // (cores or 1), gpus)
    if not workers:
        return Division(0, 1, cores or 1)
    share = cpus // workers
    fit_memory = max(memory_bytes / workers / _LEAST_BYTES_PER_JOB, 1)
    lanes = int(min(per_gpu, share // (cores or 1), fit_memory))
    return Division(workers, lanes, cores or share // lanes)


def usual_jobs_per_gpu(engine: str, at_once: int | None, gpus: int) -> int:
    """Without the setting `jobs_per_gpu`. A limit on jobs is spread over all of the GPUs.

    Another engine may need the GPU to compile, and then more jobs would only take its cores.
    """
    if engine != OWN_ENGINE:
        return 1
    spread = math.ceil(at_once / max(gpus, 1)) if at_once else _MOST_JOBS_PER_GPU
    return min(spread, _MOST_JOBS_PER_GPU)

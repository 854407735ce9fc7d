"""A worker: the Ray actor that stands for one GPU, or one share of a node's cores."""

import dataclasses
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

import ray

import model_zoo
from farm.cluster.gpus import gpu_in_slot
from farm.engines import Device
from farm.jobs import Job, Supervisor, machine
from farm.jobs.messages import Describe, Progress, Share, Unusable
from farm.results import Result

POLL_S = 1.0

Answer = Progress | Result | Device | Unusable


class Worker:
    """Every call returns within about `POLL_S`, so silence tells the driver of a frozen node."""

    def __init__(self, share: Share, engine_folders: Sequence[str]) -> None:
        sys.path += engine_folders
        cores = min(share.cores or 1, len(machine.usable_cores()))
        self._zoo = share.zoo
        self._supervisor = Supervisor(dataclasses.replace(share, cores=cores, gpu=_assigned_gpu()))
        self._prefetching = threading.Thread()

    def cached_models(self, models: Sequence[model_zoo.ModelRef]) -> set[str]:
        """The names of the models that need no download on this node."""
        return {model.name for model in models if model_zoo.is_cached(model, self._zoo)}

    def submit(self, request: Job | Describe, upcoming: model_zoo.ModelRef | None = None) -> Answer:
        self._supervisor.submit(request)
        if upcoming is not None and not self._prefetching.is_alive():
            self._prefetching = threading.Thread(target=self._pull, args=[upcoming], daemon=True)
            self._prefetching.start()
        return self.poll()

    def poll(self) -> Answer:
        return self._supervisor.poll(POLL_S)

    def close(self) -> None:
        self._supervisor.close()

    def _pull(self, model: model_zoo.ModelRef) -> None:
        # On Linux a thread has a priority of its own, so the timed job can go first.
        if sys.platform == "linux":
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
        with suppress(model_zoo.FetchError, OSError):  # The model's own job will report it.
            model_zoo.pull(model, self._zoo)


def _assigned_gpu() -> str | None:
    """The GPU that Ray gave this actor, as the vendor's runtime numbers it."""
    context = ray.get_runtime_context()
    if not (assigned := context.get_accelerator_ids().get("GPU")):
        return None
    if context.worker.original_visible_accelerator_ids.get("GPU") is None:
        return gpu_in_slot(int(assigned[0]))
    return assigned[0]

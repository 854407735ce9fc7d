"""A worker: the Ray actor that stands for one GPU, or one share of a node's cores."""

import dataclasses
import os
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import wait

import ray

import model_zoo
from farm.cluster.gpus import gpu_in_slot
from farm.engines import Device
from farm.jobs import Job, Supervisor, SupervisorLost, machine
from farm.jobs.messages import Describe, Lost, Progress, Share, Unusable
from farm.results import Result

POLL_S = 1.0

Answer = Progress | Result | Device | Unusable | Lost


class Worker:
    """Runs a job in each of its lanes, each lane under a supervisor of its own.

    Every call returns within about `POLL_S`, so silence tells the driver of a frozen node.
    """

    def __init__(self, share: Share, lanes: int, engine_folders: Sequence[str]) -> None:
        sys.path += engine_folders
        cores = min(share.cores or 1, len(machine.usable_cores()))
        self._zoo = share.zoo
        self._share = dataclasses.replace(share, cores=cores, gpu=_assigned_gpu())
        self._supervisors = [Supervisor(self._share) for _ in range(lanes)]
        self._busy: set[int] = set()
        self._prefetching = ThreadPoolExecutor(1)

    def cached_models(self, models: Sequence[model_zoo.ModelRef]) -> set[str]:
        """The names of the models that need no download on this node."""
        return {model.name for model in models if model_zoo.is_cached(model, self._zoo)}

    def exchange(
        self, requests: Mapping[int, Job | Describe], upcoming: Sequence[model_zoo.ModelRef] = ()
    ) -> dict[int, Answer]:
        """Starts the requests, which are by lane. Returns each busy lane's answer or progress."""
        for lane, request in requests.items():
            self._busy.add(lane)
            try:
                self._supervisors[lane].submit(request)
            except SupervisorLost:  # It died while it was idle, so the request is not to blame.
                self._supervisors[lane] = Supervisor(self._share)
                self._supervisors[lane].submit(request)
        for model in upcoming:
            self._prefetching.submit(self._pull, model)

        deadline = time.monotonic() + POLL_S
        while True:
            answers = {lane: self._poll(lane) for lane in self._busy}
            self._busy = {lane for lane, each in answers.items() if isinstance(each, Progress)}
            if len(self._busy) < len(answers) or (left := deadline - time.monotonic()) <= 0:
                return answers
            wait([self._supervisors[lane].fileno() for lane in self._busy], left)

    def close(self) -> None:
        self._prefetching.shutdown(wait=False, cancel_futures=True)
        with ThreadPoolExecutor(len(self._supervisors)) as closing:
            list(closing.map(Supervisor.close, self._supervisors))

    def _poll(self, lane: int) -> Answer:
        try:
            return self._supervisors[lane].poll(0)
        except SupervisorLost as error:
            self._supervisors[lane] = Supervisor(self._share)
            return Lost(str(error))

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

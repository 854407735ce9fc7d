"""Asking an autoscaler for the nodes that a sweep needs."""

from collections.abc import Iterable, Mapping
from typing import Any

import ray

FIXED_SIZE_LABEL = "onnx-zoo-farm/fixed-size"
"""On the head of a cluster that `farm node start` began. Such a cluster has no autoscaler."""

DEFAULT_TIMEOUT_S = 600.0


def scale_timeout(setting: float | None, nodes: Iterable[Mapping[str, Any]]) -> float:
    """How long to wait for a node that can run jobs: zero where none is expected to come."""
    if setting is not None:
        return setting
    fixed = any(FIXED_SIZE_LABEL in node.get("Labels", {}) for node in nodes)
    return 0.0 if fixed else DEFAULT_TIMEOUT_S


@ray.remote(max_retries=0)
def _placeholder() -> None:
    pass


class Demand:
    """Empty tasks that each need one worker's resources. An autoscaler adds nodes while they wait.

    Ray's `request_resources` would do the same, but its request outlives a sweep that is killed,
    and replaces that of any other user of the cluster.
    """

    def __init__(self) -> None:
        self._pending: list[Any] = []

    def update(self, workers: int, cores: int = 1, gpus: int = 0) -> None:
        """Asks for room for that many more workers, in place of the last request."""
        if self._pending:
            self._pending = ray.wait(self._pending, num_returns=len(self._pending), timeout=0)[1]
        while len(self._pending) > max(workers, 0):
            ray.cancel(self._pending.pop())
        while len(self._pending) < workers:
            self._pending.append(_placeholder.options(num_cpus=cores, num_gpus=gpus).remote())

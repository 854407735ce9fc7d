"""The handle on a supervising process."""

import os
import subprocess
import sys
import time
from multiprocessing.connection import Pipe
from typing import Self

from farm.engines import Device
from farm.errors import FarmError
from farm.jobs.job import Job
from farm.jobs.messages import Describe, Progress, Share, Unusable
from farm.results import Result

_SILENCE_S = 120.0
_LONGEST_GAP_S = 2.0


class SupervisorLost(FarmError):
    """The supervising process died or froze. Its job has been ended."""


class Supervisor:
    """Runs jobs one at a time, each in a fresh process. A crash or a hang is a result."""

    def __init__(self, share: Share | None = None) -> None:
        share = share or Share()
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-Pu", "-m", "farm.server", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=_environment(share),
                start_new_session=True,  # Ctrl-C is for the owner to handle.
            )
        self._progress = Progress()
        self._silent_s, self._polled_at = 0.0, time.monotonic()
        self._send(share)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pipe.close()
        try:
            self._process.wait(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()

    def fileno(self) -> int:
        """It is readable when `poll` has news."""
        return self._pipe.fileno()

    def run(self, job: Job) -> Result:
        self.submit(job)
        while not isinstance(answer := self.poll(1.0), Result):
            pass
        return answer

    def describe(self, engine: str, target: str) -> Device | Unusable:
        self.submit(Describe(engine, target))
        while not isinstance(answer := self.poll(1.0), Device | Unusable):
            pass
        return answer

    def submit(self, request: Job | Describe) -> None:
        self._progress = Progress()
        self._send(request)

    def poll(self, seconds: float) -> Progress | Result | Device | Unusable:
        """The answer to the last request; or, if it takes longer than that, how far it has come."""
        now = time.monotonic()
        # A long gap means that this process was idle or frozen, which says nothing of the other.
        self._silent_s += min(now - self._polled_at, _LONGEST_GAP_S)
        deadline, self._polled_at = now + seconds, now
        try:
            while self._pipe.poll(max(deadline - time.monotonic(), 0)):
                self._silent_s = 0.0
                message: Progress | Result | Device | Unusable = self._pipe.recv()
                if not isinstance(message, Progress):
                    return message
                self._progress = message
        except (EOFError, OSError):
            raise self._lost("died") from None
        if self._silent_s > _SILENCE_S:
            raise self._lost("froze")
        return self._progress

    def _send(self, message: object) -> None:
        try:
            self._pipe.send(message)
        except OSError:
            raise self._lost("died") from None

    def _lost(self, how: str) -> SupervisorLost:
        self.close()
        return SupervisorLost(f"the job's supervisor {how} (exit code {self._process.returncode})")


def _environment(share: Share) -> dict[str, str]:
    environment = dict(os.environ)
    # The same code as here, wherever that came from: a checkout, a wheel or Ray's shipment.
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if share.cores is not None:
        environment["OMP_NUM_THREADS"] = str(share.cores)
    if share.gpu is not None:
        environment["CUDA_VISIBLE_DEVICES"] = environment["HIP_VISIBLE_DEVICES"] = share.gpu
    return environment

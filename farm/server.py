"""The supervising process: it takes requests from a pipe, and forks a child for each step.

It has the libraries loaded and never touches a GPU, so a fresh process costs a fork and no more.
"""

import select
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

import numpy.ma  # noqa: F401  NumPy would import it in each child, for `unique` or `median`.

from farm.check.pairs import run_pair
from farm.diagnose.locating import located
from farm.jobs.job import Job, PairedJob
from farm.jobs.messages import Describe, Progress
from farm.jobs.runner import JobRunner

_HEARTBEAT_S = 1.0


class _OwnerGone(Exception):
    pass


class Server:
    def __init__(self, owner: Connection) -> None:
        self._owner = owner
        # A child closes the pipe, or the owner would not see this process's death.
        self._runner = JobRunner(owner.recv(), self._send_progress, on_fork=owner.close)
        self._progress = Progress()
        self._progress_sent_at = 0.0

    def serve(self) -> None:
        while True:
            request: Describe | Job = self._owner.recv()
            match request:
                case PairedJob():
                    self._owner.send(run_pair(self._runner, request))
                case Job():
                    self._owner.send(located(self._runner, request, self._runner.run(request)))
                case Describe():
                    self._owner.send(self._runner.describe(request))

    def _send_progress(self, progress: Progress) -> None:
        """Never blocks: a frozen owner must not keep a job from its deadline."""
        readable, writable, _ = select.select([self._owner], [self._owner], [], 0)
        if readable:  # The owner sends nothing during a job, so this is the end of the pipe.
            raise _OwnerGone
        now = time.monotonic()
        if writable and (progress != self._progress or now - self._progress_sent_at > _HEARTBEAT_S):
            self._owner.send(progress)
            self._progress, self._progress_sent_at = progress, now


if __name__ == "__main__":
    # A Ray worker blocks or ignores some, and both are inherited.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with suppress(EOFError, ConnectionError, _OwnerGone):
        Server(Connection(int(sys.argv[1]))).serve()

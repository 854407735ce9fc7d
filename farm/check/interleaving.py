"""One round of timing for `farm check`: base and candidate, in a process each, take turns."""

import os
import signal
import statistics
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from multiprocessing.connection import Connection, Pipe
from time import perf_counter
from typing import Any, NoReturn

import model_zoo
from farm import verdicts
from farm.jobs.calls import Calls
from farm.jobs.endings import death, timeout
from farm.jobs.profiles import profile
from farm.jobs.steps import Steps, failures_reported
from farm.jobs.watch import Report
from reports.paired import FEWEST_TURNS, is_precise

_TURN_S = 0.004
"""A turn repeats a quick call for this long. Both sides should meet the machine in one state."""

_COLD_CALL_MS = 20
"""A call that is quicker than this is slowed by caches that the other side has emptied."""

_TURNS_BETWEEN_LOOKS = 8


class _SideFailed(Exception):
    def __init__(self, side: "_Side", fields: dict[str, Any]) -> None:
        self.side, self.fields = side, fields


def time_round(sides: Sequence[Steps], seconds: float, reverse: bool, report: Report) -> None:
    """Reports `turns`, `seconds` and `profiles`, or else the `failed_side` and its `failure`.

    With `reverse`, the second side starts first.
    """
    with failures_reported(report), sides[0].model() as model:
        expectation = sides[0].expect(model)
        step = -1 if reverse else 1
        started: list[_Side] = []
        try:
            for number, steps in [*enumerate(sides)][::step]:
                started.append(_Side(number, steps, model, expectation))
            start = perf_counter()
            base, candidate = started[::step]
            turns = _take_turns(base, candidate, deadline=start + seconds)
            report(seconds=perf_counter() - start)
            report(turns=turns, profiles=[side.ask("finish") for side in (base, candidate)])
        except _SideFailed as failed:
            report(failed_side=failed.side.number, failure=failed.fields)


def _take_turns(base: "_Side", candidate: "_Side", deadline: float) -> list[tuple[float, float]]:
    turns = []
    for number in count(1):
        # Each goes first in every other pair, so that a drift favours neither.
        times = {side: side.ask("turn") for side in (base, candidate)[:: 1 if number % 2 else -1]}
        turns.append((times[base], times[candidate]))
        if number >= FEWEST_TURNS and number % 2 == 0 and perf_counter() > deadline:
            break
        if number % _TURNS_BETWEEN_LOOKS == 0 and is_precise(turns):
            break
    return turns


class _Side:
    """A process that holds one compiled program. The watch over the round ends it.

    It is stopped between its turns, because an idle thread pool spins and would slow the other.
    """

    def __init__(
        self, number: int, steps: Steps, model: model_zoo.Model, expectation: verdicts.Expectation
    ) -> None:
        self.number = number
        self._timeout_s = steps.job.timeout_s
        self._pipe, theirs = Pipe()
        self._pid = os.fork()
        if self._pid == 0:
            _serve(theirs, partial(_Program, steps, model, expectation))
        theirs.close()
        self._answer()

    def ask(self, method: str) -> Any:
        self._pipe.send(method)
        os.kill(self._pid, signal.SIGCONT)
        return self._answer()

    def _answer(self) -> Any:
        if not self._pipe.poll(self._timeout_s):
            raise _SideFailed(self, timeout(self._timeout_s))
        try:
            failure, answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            raise _SideFailed(self, death(code, "")) from None
        if failure:
            raise _SideFailed(self, failure)
        os.kill(self._pid, signal.SIGSTOP)
        return answer


class _Program:
    def __init__(
        self, steps: Steps, model: model_zoo.Model, expectation: verdicts.Expectation, fail: Report
    ) -> None:
        self._job, self._expectation, self._fail = steps.job, expectation, fail
        self._compiled = steps.compile(model, lambda **_: None)
        self._feed = self._compiled.place(expectation.cases[0].feed)
        self._calls = Calls()
        self._calls.keep_first(self._compiled.to_host(self._compiled.run(self._feed)))
        for _ in range(self._compiled.warm_up_calls):
            self._call()

    def _call(self) -> tuple[list[Any], float]:
        self._compiled.restore(self._feed, self._expectation.cases[0].feed)
        return self._compiled.run_timed(self._feed)

    def turn(self) -> float:
        """The median milliseconds of a few calls."""
        deadline = perf_counter() + _TURN_S
        outputs, first_ms = self._call()
        samples = [first_ms] if first_ms > _COLD_CALL_MS else []
        while not samples or perf_counter() < deadline:
            outputs, ms = self._call()
            samples.append(ms)
        self._calls.note(0, "a timed call", self._compiled.to_host(outputs))
        return statistics.median(samples)

    def finish(self) -> object:
        """Time by kernel. What the timed calls returned is judged, if it ever changed."""
        if self._calls.later:
            job, whole = self._job, self._expectation
            verdict = verdicts.judge(
                replace(whole, cases=whole.cases[:1]),
                self._calls.first,
                job.precision,
                job.tolerance,
                self._calls.later,
                verdicts.noise_floor(whole, job.precision)[:1],
            )
            if verdict.status == "inaccurate":
                self._fail(**verdict.as_fields())
        return profile(self._compiled, self._feed)


def _serve(pipe: Connection, make: Callable[[Report], _Program]) -> NoReturn:
    def fail(**fields: Any) -> None:
        pipe.send((fields, None))

    try:
        with failures_reported(fail):
            program = make(fail)
            pipe.send((None, None))
            while True:
                pipe.send((None, getattr(program, pipe.recv())()))
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(1)

"""The result of one check, and running a check in a process of its own."""

import signal
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any

from farm.errors import FarmError
from farm.jobs import machine
from farm.jobs.watch import Ending, Limits, Outcome, Report, watch
from farm.text import one_line

_WIDEST_LOG = 300


class State(StrEnum):
    OK = auto()
    ABSENT = auto()
    """Not there, which matters only to those who want it."""
    PROBLEM = auto()


@dataclass(frozen=True)
class Finding:
    subject: str
    state: State
    detail: str
    """What was found or, for a problem, what is wrong and how to fix it."""


def examine(subject: str, check: Callable[[], tuple[State, str]], seconds: float) -> Finding:
    """Runs a check in a child process, because a broken driver may crash or hang its caller."""
    return examine_and_collect(subject, lambda _: check(), seconds)[0]


def examine_and_collect(
    subject: str, check: Callable[[Report], tuple[State, str]], seconds: float
) -> tuple[Finding, dict[str, Any]]:
    """`examine`, which also gives the fields that the check reported before it ended."""

    def work(report: Report) -> None:
        try:
            report(found=check(report))
        except FarmError as error:
            report(found=(State.PROBLEM, str(error)))

    limits = Limits(seconds=seconds, memory_bytes=machine.memory_share(1))
    outcome = watch(work, limits, lambda _: None)
    state, detail = outcome.fields.get("found") or (State.PROBLEM, _why_it_ended(outcome, seconds))
    return Finding(subject, state, one_line(detail)), outcome.fields


def _why_it_ended(outcome: Outcome, seconds: float) -> str:
    if outcome.ending is Ending.TIMEOUT:
        return f"no answer in {seconds:g} s"
    if outcome.ending is Ending.OOM:
        return "ran out of memory"
    # Python's own report of a fatal signal comes after what the library had to say.
    said = outcome.log.partition("Fatal Python error")[0].strip().rpartition("\n")[2]
    ending = signal.strsignal(-outcome.exit_code) if outcome.exit_code < 0 else "failed"
    return f"{ending}: {one_line(said, _WIDEST_LOG)}" if said else str(ending)

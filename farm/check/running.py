"""Runs the jobs of a check."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from farm.config import Config
from farm.jobs.job import Duplicate, PairedJob, PairedResult
from farm.results import Result
from farm.sweep.child import in_child
from farm.sweep.code import EngineCode
from farm.sweep.display import Display
from reports.check import Pair
from reports.formats.check import summary_of


def run_pairs(
    config: Config, engines: Sequence[EngineCode], jobs: Sequence[PairedJob], ship: Sequence[Path]
) -> list[Pair]:
    def check(tell: Callable[[object], None]) -> None:
        from farm.sweep.session import Session  # With it, Ray.

        def record(_: int, result: Result) -> None:
            display.result(result, summary_of(pair := pair_of(result)))
            if not isinstance(result, Duplicate):
                tell(pair)

        display = Display(jobs, len(jobs))
        session = Session(config, engines, dict(enumerate(jobs)), display, record, history={})
        assert jobs[0].tree is not None
        with session.started([jobs[0].base, jobs[0].tree], ship):
            session.work("Check")

    pairs, ending = in_child(config, check)
    if ending is not None:
        raise ending
    return pairs


def pair_of(result: Result) -> Pair:
    """A job that the farm lost has one result, which stands for both sides."""
    if not isinstance(result, PairedResult):
        return Pair(asdict(result), asdict(result), None)
    # An engine that does not load cannot name its device.
    known = next((r for r in (result, result.base) if r.hardware != "unknown"), result)
    base, candidate = (
        asdict(replace(side, target=known.target, hardware=known.hardware))
        for side in (result.base, result)
    )
    del candidate["base"], candidate["timing"]
    return Pair(base, candidate, result.timing)

"""Sentences on what a report could not check, where a reader would take silence for good news."""

from collections.abc import Iterator

import pandas as pd

from reports.figures import counted
from reports.metrics import HEADLINE

_RUNS_FOR_A_RHYTHM = 5
"""The number of runs from which a target's next one can be expected."""


def gaps(frame: pd.DataFrame, verdicts: pd.DataFrame) -> Iterator[str]:
    """`frame` has the rows of the window and its baseline, and `verdicts` those not lost."""
    yield from _stopped_targets(frame)
    verdicts = verdicts.sort_values("order", kind="stable")
    yield from _failures_of_new_files(verdicts)
    yield from _lost_measurements(verdicts)


def _stopped_targets(frame: pd.DataFrame) -> Iterator[str]:
    """A sweep that never starts leaves no rows, so only its rhythm shows that it is overdue."""
    setup = ["engine", "target"]
    sweeps = frame[frame["rerun_of"].isna()].drop_duplicates([*setup, "order"]).sort_values("order")
    for (engine, target), runs in sweeps.groupby(setup, observed=True):
        times, others = runs["started"], sweeps[sweeps["order"] > runs["order"].iloc[-1]]
        # Two later runs must show that the time has passed, since one may have a wrong date.
        later = others.drop_duplicates("order")["started"]
        if len(times) < _RUNS_FOR_A_RHYTHM or len(later) < 2:
            continue
        if later.iloc[-2] - times.iloc[-1] > max(1.5 * times.diff().max(), pd.Timedelta(days=1)):
            yield (
                f"{engine} on {target} was swept regularly, but not since the run "
                f"{runs['run'].iloc[-1]} of {times.iloc[-1]:%Y-%m-%d}."
            )


def _failures_of_new_files(verdicts: pd.DataFrame) -> Iterator[str]:
    """Jobs that worked until the window brought another model file or other shapes."""
    by_series = verdicts.groupby("series", sort=False)
    series = by_series.agg(
        family=("family", "first"),
        is_new=("inside", "first"),
        never_worked=("failed", "all"),
        failed=("failed", "last"),
        last=("order", "last"),
    ).sort_values("last")
    worked = ~series.groupby("family")["failed"].shift(fill_value=True)
    is_current = ~series["family"].duplicated(keep="last")
    if jobs := int((is_current & series["is_new"] & series["never_worked"] & worked).sum()):
        yield (
            f"{counted(jobs, 'job')} worked before a change of model file or shapes, and failed "
            "after it. That is listed under New, and is no regression."
        )


def _lost_measurements(verdicts: pd.DataFrame) -> Iterator[str]:
    passes = verdicts[verdicts["status"] == "pass"]
    is_current = passes["inside"] & ~verdicts["family"].duplicated(keep="last")[passes.index]
    for metric in HEADLINE:
        if metric.noise and metric.noise.timing:
            measured = passes[metric.column].notna()
            lost = is_current & ~measured & measured.groupby(passes["series"]).transform("any")
            if jobs := int(lost.sum()):
                yield (
                    f"{counted(jobs, 'job')} passed without the {metric.label} measurement "
                    "of earlier runs, so a slowdown would not show."
                )

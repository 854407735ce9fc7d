"""How many jobs pass, and how many fail for each cause, from run to run."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from reports.rows import PASSING

_NEARLY_ALL = 0.9
_FORGOTTEN = np.timedelta64(30, "D")


@dataclass
class Trend:
    runs: list[int] = field(default_factory=list)
    """The `order` of each run."""
    passing: list[int] = field(default_factory=list)
    jobs: list[int] = field(default_factory=list)
    causes: dict[str, Counter[int]] = field(default_factory=lambda: defaultdict(Counter))
    """For each signature, the number of jobs that have it, by the run's `order`."""


def trend_of(rows: pd.DataFrame) -> Trend:
    """`rows` are prepared rows of one branch and one set-up.

    Each job counts with its latest verdict, so a rerun of the failures, a sweep of a few models and
    a lost job make no fall. A job that is never run again stops counting at the first sweep that
    has nearly all the others, or after 30 days.
    """
    rows = rows.sort_values("order", kind="stable")
    job = pd.factorize(rows["family"])[0]
    started = rows["started"].dt.tz_localize(None).to_numpy()
    last_seen = pd.Series(started).groupby(job).max().to_numpy()
    key, signatures = pd.factorize(rows["signature"])
    good = rows["status"].isin(PASSING).to_numpy()
    lost, rerun = rows["lost"].to_numpy(), rows["rerun_of"].notna().to_numpy()

    counts, passes = np.zeros((2, len(last_seen)), bool)
    cause = np.full(len(last_seen), -1)
    trend = Trend()
    orders, firsts = np.unique(rows["order"], return_index=True)
    for run, places in zip(
        orders.tolist(), np.split(np.arange(len(rows)), firsts[1:]), strict=True
    ):
        judged = places[~lost[places]]
        if not len(judged):
            continue
        if not rerun[places[0]]:
            whole = counts[job[places]].sum() >= _NEARLY_ALL * counts.sum()
            now = started[places].min()
            counts &= last_seen >= (now if whole else now - _FORGOTTEN)
        counts[job[judged]] = True
        passes[job[judged]], cause[job[judged]] = good[judged], key[judged]

        trend.runs.append(run)
        trend.passing.append(int((passes & counts).sum()))
        trend.jobs.append(int(counts.sum()))
        for code, count in Counter(cause[counts & (cause >= 0)].tolist()).items():
            for signature in signatures[code].split():
                trend.causes[signature][run] += count
    return trend

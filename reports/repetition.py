"""Which runs still matter to a plain report, because no later run has repeated their jobs."""

from collections.abc import Collection

import pandas as pd

from reports.rows import FAMILY, RUN_SETTINGS, WORKING, as_texts

JOB_SETTINGS = ["shapes", "cores", "tuned"]

SETTINGS = [*JOB_SETTINGS, *RUN_SETTINGS]
"""A later sweep of the same day that differs in one of these does not repeat a job."""


def runs_not_repeated(rows: pd.DataFrame, same_day: Collection[str]) -> set[str]:
    """`rows` are in order of time. `same_day` names the runs within a day of the latest."""
    repeated = rows.duplicated([name for name in FAMILY if name != "hardware"], keep="last")
    has_a_last_job = set(rows.loc[~repeated, "run"])
    # In a mixed cluster some jobs change their hardware every night, and a job that fails early
    # has none. So a run stays for its hardware or settings only if most of its jobs are the
    # last with them.
    rows = rows[(rows["hardware"] != "unknown") | ~repeated]
    is_last = ~rows.duplicated(FAMILY, keep="last")
    is_last |= _is_last_with_its_settings(rows[rows["run"].isin(same_day)]).reindex(
        rows.index, fill_value=False
    )
    shares = is_last.groupby(rows["run"]).mean()
    return has_a_last_job | set(shares.index[shares > 0.5])


def _is_last_with_its_settings(rows: pd.DataFrame) -> "pd.Series[bool]":
    shapes = pd.Series(as_texts(rows["shapes"].tolist()), rows.index, dtype=object)
    rows = rows.assign(shapes=shapes, tuned=rows["tuned"].fillna(False))
    # A job that fails early has no shapes, so a later result with any shapes stands for it.
    failed_early = rows["shapes"].isna() & ~rows["status"].isin(WORKING)
    repeated = rows.duplicated([*FAMILY, *SETTINGS], keep="last")
    return ~(
        repeated | (failed_early & rows.duplicated([*FAMILY, "tuned", *RUN_SETTINGS], keep="last"))
    )

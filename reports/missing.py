"""The jobs that should have a verdict in a window, and have none."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import pandas as pd

from reports.commits import same_commit
from reports.findings import Notice
from reports.known import KnownFailures
from reports.rows import FAMILY, Series, records

_SETUP = ["target", "precision", "hardware", "engine"]


def missing_jobs(
    frame: pd.DataFrame, selections: Mapping[str, str], known: KnownFailures
) -> list[Notice]:
    """`selections` has, by run, a text that is equal for runs that were asked for the same jobs."""
    notices = list(_without_verdict(frame, selections))
    # A verdict on an older commit does not make up for one that the current commit lacks.
    if (frame["older"] & frame["inside"]).any():
        current = _without_verdict(frame[~frame["older"]], selections)
        notices += (notice for notice in current if not notice.on_purpose)
    notices += _failing_on_other_hardware(frame, known)
    return list({notice.series: notice for notice in notices}.values())


def _without_verdict(frame: pd.DataFrame, selections: Mapping[str, str]) -> Iterator[Notice]:
    """Jobs from the window or just before it, with no verdict in the last run like theirs."""
    setup = frame.groupby(_SETUP, observed=True, dropna=False).ngroup()
    order = frame["order"].where(frame["rerun_of"].isna())
    checked = ~frame["lost"] & frame["status"].isin(["pass", "inaccurate"])
    in_window = order.where(frame["inside"])
    selection = frame["run"].astype(object).map(lambda run: selections.get(run, ""))
    newest_alike = in_window.groupby([setup, selection]).transform("max")
    frame = frame.assign(
        newest=in_window.groupby(setup).transform("max"),
        due=newest_alike.groupby(frame["family"]).transform("max"),
        baseline=order.where(~frame["inside"]).groupby(setup).transform("max").fillna(-1),
        was_checked=checked.groupby(frame["family"]).transform("any"),
    )
    rows = frame.sort_values("order", kind="stable").drop_duplicates("family", keep="last")
    absent = (rows["order"] < rows["newest"]) & (rows["order"] >= rows["baseline"])
    unchecked = rows["was_checked"] & rows["status"].isin(["bad_reference", "compiled"])
    unchecked |= rows["only_self_checked"]
    rows = rows.assign(no_verdict=rows["inside"] & (rows["lost"] | unchecked))
    for row in records(rows[absent | rows["no_verdict"]]):
        on_purpose = not row["no_verdict"] and (row["due"] or 0) <= row["order"]
        if row["no_verdict"] and row["only_self_checked"]:
            detail = f"only self-checked in run {row['run']}: its outside reference did not run"
        elif row["no_verdict"]:
            reason = row["message"] or ("the farm failed" if row["lost"] else "it was not checked")
            detail = f"no verdict in run {row['run']}: {reason}"
        else:
            detail = f"last seen in run {row['run']}" + "; not selected since" * on_purpose
        yield Notice(Series.of(row), row["status"], detail, on_purpose)


def _failing_on_other_hardware(frame: pd.DataFrame, known: KnownFailures) -> Iterator[Notice]:
    """Jobs that worked, and have since run only on hardware where they never did.

    Such a failure is no regression, since the hardware may be its cause. But so may a commit, as
    when CI gives the nightly sweep another processor, and only the old hardware can tell.
    """
    if frame["hardware"].nunique() < 2:
        return
    verdicts = frame[~frame["lost"]].sort_values("order", kind="stable")
    by_job = verdicts.groupby("family")
    verdicts = verdicts.assign(
        is_new_failure=by_job["inside"].transform("all") & by_job["failed"].transform("all"),
        first_order=by_job["order"].transform("min"),
    )
    lasts = verdicts.drop_duplicates("family", keep="last")
    anywhere = [name for name in FAMILY if name != "hardware"]
    older = lasts[~lasts["is_new_failure"]].drop_duplicates(anywhere, keep="last")
    pairs = older[~older["failed"]].merge(
        lasts[lasts["is_new_failure"]], on=anywhere, suffixes=("", "_now")
    )
    for row in records(pairs[pairs["order"] < pairs["first_order_now"]]):
        ran_on_both = row["commit"] is not None and same_commit(row["commit"], row["commit_now"])
        job = replace(Series.of(row), hardware=row["hardware_now"])
        excused = all(known.excuses(each, job, None) for each in row["signature_now"].split())
        if not ran_on_both and not excused:
            detail = (
                f"last seen in run {row['run']}; since then it has run only on "
                f"{row['hardware_now']}, where it fails"
            )
            yield Notice(Series.of(row), row["status"], detail)

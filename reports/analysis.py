"""From a history of result rows to a report."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pandas as pd

from reports.environment import common_causes, mark_changes
from reports.figures import counted
from reports.findings import Change, CommonCause, Notice, Run
from reports.gaps import gaps
from reports.known import KnownFailures
from reports.measurements import measurement_changes, uncompared
from reports.metrics import METRICS, Kind
from reports.missing import missing_jobs
from reports.rows import FAMILY, Filter, Series, current_rows, latest, of_older_commit, records
from reports.statuses import status_changes
from reports.triage import Group, Past, group_failures, last_worked
from reports.when import Window


@dataclass(frozen=True, kw_only=True)
class Report:
    window: Window
    history: pd.DataFrame
    """The prepared rows of the window and its baseline."""
    current: pd.DataFrame
    """The latest row of each job in the window; of the last run, if the window is empty."""
    compared: int
    """Series with a result in the window and an earlier one."""
    regressions: Sequence[Change]
    suspects: Sequence[Change]
    known: Sequence[Change]
    """Regressions that a known failure or an accepted level excuses."""
    improvements: Sequence[Change]
    rule_changes: Sequence[Change]
    """Verdicts that changed along with the rules that give them."""
    new: Sequence[Notice]
    missing: Sequence[Notice]
    flaky: Sequence[Notice]
    failures: Sequence[Group]
    remarks: Sequence[str] = ()
    """What the reader should know about other runs, and about what was not compared."""

    @property
    def common_causes(self) -> Sequence[CommonCause]:
        return common_causes([*self.regressions, *self.suspects, *self.improvements])

    @property
    def without_verdict(self) -> Sequence[Notice]:
        """The missing jobs that a run should have judged."""
        return [notice for notice in self.missing if not notice.on_purpose]

    def with_regressions(self, other: "Report", remark: str) -> "Report":
        """With the regressions of a report on other runs added, and a remark that says so."""

        def key(change: Change) -> tuple[Series, Kind, Run]:
            return change.series, change.kind, change.first_changed

        merged = {key(change): change for change in (*other.regressions, *self.regressions)}
        regressions = sorted(merged.values(), key=by_importance)
        return replace(self, regressions=regressions, remarks=(*self.remarks, remark))


CHANGE_LISTS = ("regressions", "suspects", "known", "improvements", "rule_changes")
"""The fields of a `Report` that hold changes."""


def analyse(
    frame: pd.DataFrame,
    window: Window,
    known: KnownFailures,
    past: Past,
    only: Filter,
    selections: Mapping[str, str],
) -> Report:
    """Report on prepared rows of one branch, none of which is later than the window.

    `selections` has, by run, a text that is equal for the runs that were asked for the same jobs.
    """
    listed = frame["run"].isin([run.name for run in window.inside])
    opens = frame["order"].where(listed).groupby(frame["family"]).transform("min")
    commits = {run.name: run.commit for run in (*window.before, *window.inside)}
    frame = frame.assign(
        older=of_older_commit(frame.sort_values("order", kind="stable"), commits),
        inside=frame["order"] >= opens,
        gathered=listed & frame["rerun_of"].isna() & window.gathered,
        only_self_checked=_lost_outside_reference(frame),
    )
    verdicts = frame[~frame["lost"] & ~frame["experiment"]].reset_index(drop=True)

    # Noise is learnt from every series, so that a filter changes no finding.
    findings = _findings(verdicts)
    frame, verdicts = (rows[only.matches(rows)] for rows in (frame, verdicts))
    live = frame[~frame["series"].isin(_superseded(frame))]
    current = current_rows(live[live["inside"] if window.inside else _in_last_run(live)])
    jobs = set(map(Series.of, records(current[FAMILY])))
    selected = set(map(Series.of, records(verdicts[FAMILY].drop_duplicates())))
    findings = [
        each for each in findings if each.series in (jobs if _metric_of(each) else selected)
    ]
    changes = sorted((each for each in findings if isinstance(each, Change)), key=by_importance)
    # A job that has begun to give wrong answers has a larger error too, which is no second finding.
    broken = {each.series for each in changes if each.kind is Kind.STATUS and not each.rules}
    changes = [c for c in changes if c.kind is not Kind.ACCURACY or c.series not in broken]

    newest = latest(verdicts)
    failing = verdicts["family"].isin(newest.loc[newest["failed"], "family"])
    worked = last_worked(verdicts[failing & ~verdicts["failed"]], past)

    def excused(change: Change) -> bool:
        if change.kind in METRICS:
            return known.accepts(change)
        when = worked.get(change.series)
        covered = [known.excuses(each, change.series, when) for each in change.signatures]
        return bool(covered) and all(covered)

    worse = [change for change in changes if change.worse and not change.rules]
    return Report(
        window=window,
        history=frame,
        current=current,
        compared=verdicts.loc[
            verdicts["inside"] & verdicts["series"].duplicated(), "series"
        ].nunique(),
        regressions=[change for change in worse if change.confirmed and not excused(change)],
        suspects=[change for change in worse if not change.confirmed and not excused(change)],
        known=[change for change in worse if excused(change)],
        improvements=[change for change in changes if not change.worse and not change.rules],
        rule_changes=[change for change in changes if change.rules],
        new=sorted(_new(frame, live[~live["lost"]]), key=_by_series),
        missing=sorted(missing_jobs(live, selections, known), key=_by_series),
        flaky=sorted((each for each in findings if isinstance(each, Notice)), key=_by_series),
        failures=group_failures(frame, current, known, past),
        remarks=[
            *uncompared(verdicts),
            *_older_commits(verdicts),
            *_experiments(frame),
            *gaps(frame, verdicts),
        ],
    )


def _lost_outside_reference(frame: pd.DataFrame) -> "pd.Series[bool]":
    """Passes against our own `ref` target, of a series that had a reference from outside."""
    own = frame["reference"] == "self"
    outside = frame["order"].where(frame["reference"].notna() & ~own)
    had_outside = outside.groupby(frame["series"]).transform("min") < frame["order"]
    return own & had_outside & (frame["status"] == "pass")


def _findings(verdicts: pd.DataFrame) -> list[Change | Notice]:
    """A result of an older commit can add a regression, but cannot end one.

    It is no baseline either, so it counts only until its job has run at a current commit again.
    """

    def among(rows: pd.DataFrame) -> dict[tuple[Series, Kind | None], Change | Notice]:
        rows = mark_changes(rows.reset_index(drop=True))
        found = [*status_changes(rows), *measurement_changes(rows)]
        return {(each.series, _metric_of(each)): each for each in found}

    def severity(finding: Change | Notice | None) -> int:
        return 1 + finding.confirmed if isinstance(finding, Change) and finding.worse else 0

    findings = among(verdicts[~verdicts["older"]])
    newest = verdicts.sort_values("order", kind="stable").drop_duplicates("family", keep="last")
    if jobs := set(map(Series.of, records(newest.loc[newest["older"] & newest["inside"], FAMILY]))):
        for key, each in among(verdicts).items():
            if each.series in jobs and severity(each) > severity(findings.get(key)):
                findings[key] = each
    return list(findings.values())


def _metric_of(finding: Change | Notice) -> Kind | None:
    return finding.kind if isinstance(finding, Change) and finding.kind in METRICS else None


def _older_commits(verdicts: pd.DataFrame) -> Iterator[str]:
    runs = verdicts.loc[verdicts["older"] & verdicts["inside"], "run"].unique()
    if len(runs):
        yield (
            f"{counted(len(runs), 'run')} of an older commit, such as {runs[0]}, "
            "can add regressions here but cannot end any."
        )


def _experiments(frame: pd.DataFrame) -> Iterator[str]:
    runs = frame.loc[frame["experiment"] & frame["inside"], "run"].unique()
    if len(runs):
        yield (
            f"The results of {counted(len(runs), 'run')} with uncommitted changes, such as "
            f"{runs[0]}, are left out where a commit has been swept since."
        )


def by_importance(change: Change) -> tuple[int, tuple[str, ...], float, Series]:
    """Broken jobs come first, grouped by cause. Measurements follow by their weighted ratio."""
    metric = METRICS.get(change.kind)
    if metric is None:
        return int(change.kind is Kind.CAUSE), change.signatures, 0, change.series
    # A count that leaves zero has no ratio, and ranks as a tenfold change.
    size = abs(math.log(change.ratio or 10))
    return 2, (), -metric.weight * size, change.series


def _by_series(notice: Notice) -> Series:
    return notice.series


def _superseded(frame: pd.DataFrame) -> pd.Index:
    """Series whose model file or shapes have been replaced since their last run."""
    spans = frame.groupby("series").agg(
        family=("family", "first"), first=("order", "first"), last=("order", "last")
    )
    return spans.index[spans["last"] < spans.groupby("family")["first"].transform("max")]


def _in_last_run(frame: pd.DataFrame) -> "pd.Series[bool]":
    return frame["order"].eq(frame["order"].max())


def _new(frame: pd.DataFrame, verdicts: pd.DataFrame) -> Iterator[Notice]:
    """Series that began in the window. In the very first run, nothing is news."""
    firsts = verdicts.drop_duplicates("series")
    firsts = firsts[firsts["inside"] & (firsts["order"] > frame["order"].min())]
    began = frame[~frame["lost"]].groupby("family")["order"].min()
    status = latest(verdicts).set_index("series")["status"]
    for row in records(firsts):
        replaced = began[row["family"]] < row["order"]
        detail = "the model file or its shapes changed in" if replaced else "first result in"
        yield Notice(Series.of(row), str(status[row["series"]]), f"{detail} run {row['run']}")

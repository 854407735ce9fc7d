"""Reads as much of the stored history as a report needs, and no more."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import accumulate, compress

import pandas as pd

from farm.details import with_details, with_logs
from farm.diagnose.git import lineage
from farm.errors import UsageError
from farm.run_settings import RunSettings
from farm.store import Store
from farm.store.records import CLOCK_SKEW
from reports.analysis import Report, analyse
from reports.branches import Branches
from reports.figures import counted
from reports.findings import RUN_COLUMNS, Change, Notice, Run
from reports.formats.tracking import Tracking
from reports.known import KnownFailures
from reports.metrics import METRICS
from reports.repetition import JOB_SETTINGS, runs_not_repeated
from reports.rows import (
    COLUMNS,
    FAMILY,
    VARIANT,
    Filter,
    Series,
    current_rows,
    of_older_commit,
    prepare,
    records,
    signature_aliases,
)
from reports.triage import Group, Past, first_sightings, group_failures
from reports.when import WhenError, Window, choose_window, find_runs, is_time

_BASELINE_ROWS = 60_000
"""A small farm's whole history fits in this. A large one's baseline is counted in days."""

_BASELINE_DAYS = timedelta(days=14)
_BASELINE_RUNS = 400

_STILL_CURRENT = timedelta(days=7)
"""How long the last run of another engine, target or set of models stays in a plain report."""

_DAY = timedelta(days=1)

_OF_BASELINE = [name for name in COLUMNS if name not in ("source", "weak_reference")]
_OF_SITE = [*RUN_COLUMNS, "dirty", "rerun_of", *FAMILY, *VARIANT, "status", "signature"]
_OF_SITE += ["stage", "category", "message", "blockers", "operator"]
_OF_SITE += [metric.column for metric in METRICS.values()]
_EVERYTHING = Filter()

_ACTIVE = timedelta(days=30)
"""How long after its last run a branch keeps its overview in the site."""
_MOST_BRANCHES = 20


@contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except WhenError as error:
        raise UsageError(str(error)) from None


class History:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._stored = {run.name: run for run in store.runs()}
        self.now = datetime.now(UTC)
        self._every = [Run(r.name, r.started, r.commit, r.branch) for r in self._stored.values()]
        if not self._every:
            raise UsageError(f"{store.name} has no runs yet: run `farm sweep` first")
        # A run with a date in the future would be the latest for ever, and hide all others.
        self.runs = [r for r in self._every if r.started <= self.now + CLOCK_SKEW] or self._every
        self._run_settings = RunSettings(self._stored.values())
        self._branches = Branches(self._every)

    def report(
        self,
        since: str | None = None,
        until: str | None = None,
        only: Filter = _EVERYTHING,
        branch: str | None = None,
    ) -> Report:
        """A report on one branch, by default that of the latest run.

        Without `branch`, it has the main branch's regressions too, so that a sweep of another
        branch hides none.
        """
        runs = self._runs_for(since, until)
        whole = self._choose(runs, since, until)
        chosen = self._branch(branch, whole)
        report = self._report(whole, chosen, since, only)

        for other in self._branches.always_listed(chosen) if branch is None else []:
            report = _with_branch(report, self._report(whole, other, since, only), other)
        if until is None and (future := self._every[len(runs) :]):
            later = self._report(self._choose(self._every, since, None), chosen, since, only)
            remark = (
                f"{counted(len(future), 'run')} dated in the future, such as {future[0].name}, "
                "can add regressions here but cannot end any. `farm runs delete` removes a run."
            )
            report = report.with_regressions(later, remark)
        return report

    def triage(
        self,
        since: str | None = None,
        run: str | None = None,
        only: Filter = _EVERYTHING,
        branch: str | None = None,
    ) -> tuple[Window, list[Group]]:
        """The causes of what fails in a run, or as of each job's latest result since a time."""
        until = run and self.run(run, branch).name
        whole = self._choose(self._runs_for(since, until), since, until)
        window = self._branches.select(whole, self._branch(branch, whole))
        if since is None:
            choose = self._latest_run if run else self._latest_runs
            window = choose([*window.before, *window.inside], only)
        names = [each.name for each in window.inside]
        failing = set(self._store.frame(["model"], runs=names, failed=True)["model"])
        frame = self._load(window, 0, timedelta(days=2), models=failing)
        frame = frame.assign(inside=frame["run"].isin(names))[only.matches(frame)]
        current = current_rows(frame[frame["inside"]])
        known = self._known(frame)
        groups = group_failures(frame, current, known, self._past(frame, known, window))
        return window, with_logs(self._store, groups)

    def tracking(self, window: Window, groups: Sequence[Group], only: Filter) -> Tracking:
        """A triage, with every job's outcome and the causes in the last run of the same kind."""
        columns = [*FAMILY, "status", "tags", "exporter"]
        rows = self._store.frame(columns, runs=[run.name for run in window.inside])
        rows = rows[only.matches(rows)].drop_duplicates(FAMILY, keep="last")
        engines, targets = ([*rows[name].unique()] for name in ("engine", "target"))
        alike = replace(only, engines=engines, targets=targets)
        previous = self._last_with(window.before, alike)
        earlier = self.triage(None, previous.name, alike)[1] if previous else []
        # A cause of jobs that did not run this time has not gone.
        ran = set(rows["model"])
        earlier = [
            replace(group, jobs=jobs)
            for group in earlier
            if (jobs := [job for job in group.jobs if job.model in ran])
        ]
        return Tracking(
            groups=groups, rows=records(rows), previous=previous, previous_groups=earlier
        )

    def everything(self, only: Filter) -> pd.DataFrame:
        """The prepared rows of all runs, with the columns that the site shows."""
        frame = prepare(self._store.frame(_OF_SITE))
        return frame if only == _EVERYTHING else frame[only.matches(frame)].reset_index(drop=True)

    def active_branches(self, first: str | None) -> list[str | None]:
        """`first` if it is given, then the main branch, then those that were swept lately."""
        recent = [run for run in self.runs if self.runs[-1].started - run.started <= _ACTIVE]
        names = [self._branch(first, Window([], [], "")), self._branches.main]
        names += map(self._branches.of, reversed(recent))
        return list(dict.fromkeys(names))[:_MOST_BRANCHES]

    def statuses(self, window: Window, only: Filter) -> Counter[str]:
        """How many of the window's results have each status."""
        rows = self._store.frame([*FAMILY, "status"], runs=[run.name for run in window.inside])
        return Counter(rows.loc[only.matches(rows), "status"])

    def of_model(self, model: str, since: str | None, only: Filter, branch: str | None) -> Report:
        """One model's findings, as a report has them, with all of its results as the history.

        Without `since`, the findings are those of as many recent runs as a baseline holds.
        """
        rows = prepare(self._store.frame(COLUMNS, models=[model]))
        has_it = set(rows.loc[only.matches(rows), "run"])
        end = max((n for n, run in enumerate(self.runs, 1) if run.name in has_it), default=0)
        chosen = self._branch(branch, Window(self.runs[:end], [], ""))
        if since is None:
            listed = self._branches.select(Window(self.runs[:end], [], "so far"), chosen)
            older, recent = self._split_recent(listed.inside, _BASELINE_ROWS, _BASELINE_DAYS)
            window = Window(recent, older, listed.label)
        else:
            listed = window = self._branches.select(self._choose(self.runs, since, None), chosen)
        # The noise is learnt from all models, so all are read, or the findings would differ.
        report = self._analyse(window, replace(only, models=[model], exact_models=True))
        names = [run.name for run in (*listed.before, *listed.inside)]
        rows = rows[only.matches(rows) & rows["run"].isin(names)]
        inside = rows["run"].isin([run.name for run in listed.inside])
        report = replace(
            report, history=rows.assign(inside=inside), window=self._named(report.window, chosen)
        )
        for other in self._branches.always_listed(chosen) if branch is None else []:
            report = _with_branch(report, self.of_model(model, since, only, other), other)
        return report

    def models(self) -> set[str]:
        """The models of the latest runs."""
        recent = [run.name for run in self.runs[-10:]]
        return set(self._store.frame(["model"], runs=recent)["model"])

    def run(self, name: str, branch: str | None = None) -> Run:
        """The run of that name, or the last run of that commit."""
        if found := self._find(name, branch):
            return found
        where = f" on branch {branch}" if branch else ""
        raise UsageError(f"{self._store.name} has no run {name!r}{where}; `farm runs` lists them")

    def runs_in(
        self, since: str | None, until: str | None, only: Filter, branch: str | None, *, every: bool
    ) -> Sequence[Run]:
        """A window's runs, by default of any branch. Without `since`, the latest or `every` run."""
        window = self._choose(self._runs_for(since, until), since, until)
        if branch is not None:
            window = self._branches.select(window, self._branch(branch, window))
        if since is not None:
            return window.inside
        runs = [*window.before, *window.inside]
        return runs if every else self._latest_run(runs, only).inside

    def old_runs(self, before: str | None, keep: int, branch: str | None) -> list[Run]:
        """The runs from before a time or run, but for each branch's newest `keep`. No reruns."""
        early: Sequence[Run] = self.runs
        if before is not None:
            with usage_errors():
                named = find_runs(self.runs, before)
            early = self.runs[: named[0]] if named else self._choose(self.runs, before, None).before
        sweeps = [run for run in reversed(self.runs) if not self._stored[run.name].rerun_of]
        chosen = (
            {self._branch(branch, Window([], [], ""))}
            if branch
            else set(map(self._branches.of, sweeps))
        )
        spare = {
            run
            for name in chosen
            for run in [each for each in sweeps if self._branches.has(name, each)][keep:]
        }
        return [run for run in early if run in spare]

    def runs_beside(self, run: Run) -> list[Run]:
        """All runs of the same branch."""
        return [each for each in self.runs if self._branches.of(each) == self._branches.of(run)]

    def settings_of_jobs(
        self, runs: Sequence[Run], more: Sequence[str], models: Collection[str] | None = None
    ) -> pd.DataFrame:
        """Each result's job, run and `SETTINGS`, with `more` columns, in order of time."""
        columns = [*FAMILY, *JOB_SETTINGS, "run", "rerun_of", *more]
        rows = self._store.frame(columns, runs=[run.name for run in runs], models=models)
        return self._run_settings.added_to(rows)

    def side(self, name: str, only: Filter) -> tuple[str, pd.DataFrame]:
        """A description and the rows of a run, or of the last of a commit, branch or engine."""
        if run := self._find(name):
            label = f"run {run.name}"
        elif run := self._last_with(self.runs, by_engine := replace(only, engines=[name])):
            label, only = f"engine {name}, run {run.name}", by_engine
        elif run := self._last_with([each for each in self.runs if each.branch == name], only):
            label = f"branch {name}, run {run.name}"
        else:
            raise UsageError(
                f"{name!r} is no run, swept commit, branch or engine; `farm runs` lists the runs"
            )
        frame = prepare(self._store.frame(COLUMNS, runs=[run.name]))
        return label, frame[only.matches(frame)]

    def first_seen(self, runs: Sequence[Run] | None = None) -> dict[str, Run]:
        """For each stored signature, the first of `runs` that has it. Default: of all runs."""
        by_name = {run.name: run for run in runs or self._every}
        subset = None if len(by_name) == len(self._every) else by_name.keys()
        by_time = {run.started: run for run in reversed(by_name.values())}
        first: dict[str, Run] = {}
        for key, started in sorted(self._store.first_seen(subset).items(), key=lambda it: it[1]):
            for signature in key.split():
                if started in by_time:  # Otherwise it is from a sweep that began a moment ago.
                    first.setdefault(signature, by_time[started])
        return first

    def _report(self, whole: Window, branch: str | None, since: str | None, only: Filter) -> Report:
        window = self._branches.select(whole, branch)
        if since is None:
            window = self._latest_runs([*window.before, *window.inside], only)
        report = self._analyse(self._named(window, branch), only)
        missing = [*report.missing, *self._not_yet_run(report, only)]
        return replace(report, missing=sorted(missing, key=lambda notice: notice.series))

    def _named(self, window: Window, branch: str | None) -> Window:
        several = branch is not None and len(self._branches.names) > 1
        return replace(window, label=f"{window.label} on branch {branch}") if several else window

    def _not_yet_run(self, report: Report, only: Filter) -> list[Notice]:
        """The jobs that the window's last run has still to do, unless they are listed already."""
        run = next(reversed(report.window.inside), None)
        if run is None or not (pending := self._store.pending_jobs(run.name)):
            return []
        from farm.jobs import Job  # It is slow to import, and most runs have finished.

        listed = {replace(notice.series, target="", hardware="") for notice in report.missing}
        series = [
            Series(job.model.name, job.target, job.precision, "unknown", job.engine, job.batch or 1)
            for job in map(Job.from_json, pending.values())
        ]
        series = [each for each in series if replace(each, target="", hardware="") not in listed]
        wanted = replace(only, hardware=()).matches(pd.DataFrame(map(vars, series), columns=FAMILY))
        detail = f"run {run.name} has not run it"
        return [Notice(each, "pending", detail) for each in compress(series, wanted)]

    def _analyse(self, window: Window, only: Filter) -> Report:
        frame = self._load(window, _BASELINE_ROWS, _BASELINE_DAYS)
        known = self._known(frame)
        selections = {name: run.selection for name, run in self._stored.items()}
        report = analyse(frame, window, known, self._past(frame, known, window), only, selections)
        return with_details(self._store, report)

    def _find(self, name: str, branch: str | None = None) -> Run | None:
        runs = [run for run in self._every if branch is None or self._branches.has(branch, run)]
        with usage_errors():
            places = find_runs(runs, name)
        return runs[places[-1]] if places else None

    def _known(self, frame: pd.DataFrame) -> KnownFailures:
        entries, accepted = self._store.known_failures(), self._store.acceptances()
        return KnownFailures(entries, self.now, accepted, signature_aliases(frame))

    def _branch(self, asked: str | None, window: Window) -> str | None:
        """The branch that was asked for, or else that of the window's last run."""
        if asked is None:
            runs = [*window.before, *window.inside]
            return self._branches.of(runs[-1]) if runs else self._branches.main
        if asked not in self._branches.names:
            known = ", ".join(self._branches.names) or "none; give `farm sweep` a --branch"
            raise UsageError(f"no run is of the branch {asked!r}; the branches are {known}")
        return asked

    def _runs_for(self, *bounds: str | None) -> Sequence[Run]:
        """A window has the runs from the future only if one of its bounds names such a run."""
        with usage_errors():
            named = any(find_runs(self._every[len(self.runs) :], each) for each in bounds if each)
        return self._every if named else self.runs

    def _choose(self, runs: Sequence[Run], since: str | None, until: str | None) -> Window:
        with usage_errors():
            return choose_window(runs, self._swept(since), self._swept(until), self.now)

    def _swept(self, when: str | None) -> str | None:
        """A git revision that was never swept stands for its nearest ancestor that was.

        A branch that git does not know here stands for its last run.
        """
        if when is None or find_runs(self._every, when) or is_time(when, self.now):
            return when
        swept = {run.commit[:7]: run.commit for run in self.runs if run.commit}
        last_run = next((run.name for run in reversed(self.runs) if run.branch == when), when)
        return next((swept[sha[:7]] for sha in lineage(when) if sha[:7] in swept), last_run)

    def _latest_run(self, runs: Sequence[Run], only: Filter) -> Window:
        """The latest run that matches, with the reruns that repeat it in part."""
        if not runs:
            return Window([], [], "in the latest run")
        whole = [run for run in runs if not self._stored[run.name].rerun_of] or runs
        last = whole[-1] if only == _EVERYTHING else self._last_with(runs, only) or whole[-1]
        start = runs.index(last)
        later = (n for n in range(start + 1, len(runs)) if not self._stored[runs[n].name].rerun_of)
        end = next(later, len(runs))
        label = "in the latest run" if runs[end - 1] is self.runs[-1] else f"in run {last.name}"
        return Window(runs[start:end], runs[:start], label)

    def _latest_runs(self, runs: Sequence[Run], only: Filter) -> Window:
        """The latest run, and each recent one that has a job which has not been run since.

        A sweep of another engine, another target or some of the models thus hides no nightly run.
        """
        latest = self._latest_run(runs, only)
        if not latest.inside:
            return latest
        oldest = latest.inside[0].started - _STILL_CURRENT
        recent = self._split_recent(runs, 2 * _BASELINE_ROWS)[1]
        recent = [r for r in recent if r.started >= oldest and not self._stored[r.name].rerun_of]
        rows = self.settings_of_jobs(recent, ["status", "commit", "dirty"])
        older = of_older_commit(rows, {run.name: run.commit for run in runs})
        same_day = [run.name for run in recent if latest.inside[0].started - run.started < _DAY]
        current = runs_not_repeated(rows[only.matches(rows) & ~older], same_day)
        current.add(latest.inside[0].name)
        if len(current) == 1 and latest.inside[-1] is runs[-1]:
            return latest
        current |= {r.name for r in runs if self._stored[r.name].rerun_of in current}
        current |= {run.name for run in latest.inside}
        inside = [run for run in runs if run.name in current]
        before = [run for run in runs[: runs.index(inside[-1])] if run.name not in current]
        label = latest.label if len(inside) == 1 else "in the latest runs"
        return Window(inside, before, label, gathered=True)

    def _last_with(self, runs: Sequence[Run], only: Filter) -> Run | None:
        for run in reversed(runs):
            whole = not self._stored[run.name].rerun_of
            if whole and only.matches(self._store.frame(FAMILY, runs=[run.name])).any():
                return run
        return None

    def _split_recent(
        self, runs: Sequence[Run], rows: int, days: timedelta = timedelta()
    ) -> tuple[Sequence[Run], Sequence[Run]]:
        """The older runs, and the newest ones that lie within `rows` results or within `days`."""
        start = len(runs)
        while start > max(len(runs) - _BASELINE_RUNS, 0):
            if rows <= 0 and runs[-1].started - runs[start - 1].started > days:
                break
            start -= 1
            rows -= self._stored[runs[start].name].jobs
        return runs[:start], runs[start:]

    def _load(
        self, window: Window, rows: int, days: timedelta, models: Collection[str] | None = None
    ) -> pd.DataFrame:
        """The window, and the runs before it that lie within `rows` results or within `days`."""
        older, recent = self._split_recent(window.before, rows, days)
        names, baseline = [run.name for run in window.inside], [run.name for run in recent]
        parts = [
            self._store.frame(_OF_BASELINE if names else COLUMNS, runs=baseline, models=models),
            self._store.frame(COLUMNS, runs=names, models=models),
        ]
        frame = self._prepared(parts)
        # A job that is swept seldom has its last result further back, and is not new.
        firsts = frame[~frame["lost"]].sort_values("order").drop_duplicates("family")
        lacking = set(firsts.loc[~firsts["run"].isin(baseline), "model"])
        if not (older and lacking):
            return frame
        sizes = (min(self._stored[run.name].jobs, 2 * len(lacking)) for run in reversed(older))
        reach = sum(total <= _BASELINE_ROWS for total in accumulate(sizes, initial=0))
        more = self._store.frame(COLUMNS, runs=[run.name for run in older[-reach:]], models=lacking)
        return self._prepared([more, *parts]) if len(more) else frame

    def _prepared(self, parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
        return self._run_settings.added_to(prepare(pd.concat(parts)))

    def _past(self, frame: pd.DataFrame, known: KnownFailures, window: Window) -> Past:
        """First sightings, and the jobs that have worked since their failure became known."""
        failures = frame[["model", "signature"]].dropna().drop_duplicates()
        entries = [
            (model, entry)
            for model, key in failures.itertuples(index=False)
            for signature in key.split()
            if (entry := known.get(signature))
        ]
        runs = [*window.before, *window.inside]
        worked = {}
        if entries:
            rows = self._store.frame(
                [*FAMILY, "started", "status"],
                models={model for model, _ in entries},
                since=min(entry.since for _, entry in entries),
                runs=[run.name for run in runs],
            )
            rows = rows[rows["status"].isin(["pass", "compiled"])]
            last = records(rows.drop_duplicates(FAMILY, keep="last"))
            worked = {Series.of(row): row["started"] for row in last}
        return Past(self._first_seen_unlocated(frame, runs), worked)

    def _first_seen_unlocated(self, frame: pd.DataFrame, runs: Sequence[Run]) -> dict[str, Run]:
        """`first_seen`, which for a failure with a first wrong node may be before it had one."""
        first = self.first_seen(runs)
        doubtful = [new for new, old in signature_aliases(frame).items() if old & first.keys()]
        if models := set(frame.loc[frame["signature"].isin(doubtful), "model"]):
            rows = self._store.frame(_OF_BASELINE, runs=[run.name for run in runs], models=models)
            for signature, run in first_sightings(prepare(rows)).items():
                first[signature] = min(run, first.get(signature, run), key=lambda r: r.started)
        return first


def _with_branch(report: Report, other: Report, branch: str) -> Report:
    """With the regressions and the lost verdicts of a report on another branch."""
    remark = f"The regressions of branch {branch} are listed too."
    report = report.with_regressions(other, remark) if other.regressions else report
    lost = [
        replace(notice, detail=f"{notice.detail} (branch {branch})")
        for notice in other.without_verdict
    ]
    return replace(report, missing=[*report.missing, *lost])


def suspect_jobs(store: Store, since: str | None, branch: str | None = None) -> list[Change]:
    """What `farm rerun --regressed` runs again: the regressions and suspects of one branch."""
    history = History(store)
    report = history.report(since, branch=branch or history.runs[-1].branch)
    return [*report.regressions, *report.suspects]

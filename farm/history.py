"""Reads as much of the stored history as a report needs, and no more."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import accumulate

import pandas as pd

from farm.diagnose.git import lineage
from farm.errors import UsageError
from farm.store import Store
from reports.analysis import Report, analyse
from reports.findings import Change, Run
from reports.known import KnownFailures
from reports.rows import COLUMNS, FAMILY, Filter, Series, current_rows, prepare, records
from reports.triage import Group, Past, group_failures
from reports.when import WhenError, Window, choose_window, find_runs, is_time

_BASELINE_ROWS = 60_000
"""A small farm's whole history fits in this. A large one's baseline is counted in days."""

_BASELINE_DAYS = timedelta(days=14)
_BRIEF = [name for name in COLUMNS if name != "latency_samples_ms"]
_OF_BASELINE = [name for name in _BRIEF if name not in ("source", "weak_reference")]
_EVERYTHING = Filter()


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
        self.runs = [Run(run.name, run.started, run.commit) for run in self._stored.values()]
        self.now = datetime.now(UTC)
        if not self.runs:
            raise UsageError(f"{store.name} has no runs yet: run `farm sweep` first")

    def report(
        self, since: str | None = None, until: str | None = None, only: Filter = _EVERYTHING
    ) -> Report:
        window = self._window(since, until, only)
        frame = self._load(window, _BASELINE_ROWS, _BASELINE_DAYS, samples=True)
        known = self._known()
        return analyse(frame, window, known, self._past(frame, known), only)

    def triage(
        self, since: str | None = None, run: str | None = None, only: Filter = _EVERYTHING
    ) -> tuple[Window, list[Group]]:
        """The causes of what fails in a run, or as of each job's latest result since a time."""
        window = self._window(since, run and self.run(run).name, only)
        names = [each.name for each in window.inside]
        failing = set(self._store.frame(["model"], runs=names, failed=True)["model"])
        frame = self._load(window, 0, timedelta(days=2), models=failing)
        frame = frame.assign(inside=frame["run"].isin(names))[only.matches(frame)]
        current = current_rows(frame[frame["inside"]])
        known = self._known()
        return window, group_failures(frame, current, known, self._past(frame, known))

    def statuses(self, window: Window, only: Filter) -> Counter[str]:
        """How many of the window's results have each status."""
        rows = self._store.frame([*FAMILY, "status"], runs=[run.name for run in window.inside])
        return Counter(rows.loc[only.matches(rows), "status"])

    def of_model(self, model: str, since: str | None, only: Filter) -> Report:
        """A report on all of one model's results."""
        window = Window(self.runs, [], "so far") if since is None else self._choose(since, None)
        frame = prepare(self._store.frame(COLUMNS, models=[model]))
        known = self._known()
        return analyse(frame, window, known, self._past(frame, known), only)

    def models(self) -> set[str]:
        """Those of the latest runs."""
        recent = [run.name for run in self.runs[-10:]]
        return set(self._store.frame(["model"], runs=recent)["model"])

    def run(self, name: str) -> Run:
        """The run of that name, or the last of that commit."""
        if found := self._find(name):
            return found
        raise UsageError(f"{self._store.name} has no run {name!r}; `farm runs` lists them")

    def side(self, name: str, only: Filter) -> tuple[str, pd.DataFrame]:
        """A description and the rows of a run, a commit's last run, or an engine's last sweep."""
        if run := self._find(name):
            frame = prepare(self._store.frame(_BRIEF, runs=[run.name]))
            return f"run {run.name}", frame[only.matches(frame)]
        only = replace(only, engines=[name])
        if run := self._last_with(self.runs, only):
            frame = prepare(self._store.frame(_BRIEF, runs=[run.name]))
            return f"engine {name}, run {run.name}", frame[only.matches(frame)]
        raise UsageError(f"{name!r} is no run, swept commit or engine; `farm runs` lists the runs")

    def first_seen(self) -> dict[str, Run]:
        """For each signature that was ever stored, the first run that has it."""
        by_time = {run.started: run for run in reversed(self.runs)}
        first: dict[str, Run] = {}
        for key, started in sorted(self._store.first_seen().items(), key=lambda item: item[1]):
            for signature in key.split():
                if started in by_time:  # Else it is from a sweep that began a moment ago.
                    first.setdefault(signature, by_time[started])
        return first

    def _find(self, name: str) -> Run | None:
        with usage_errors():
            places = find_runs(self.runs, name)
        return self.runs[places[-1]] if places else None

    def _known(self) -> KnownFailures:
        return KnownFailures(self._store.known_failures(), self.now)

    def _choose(self, since: str | None, until: str | None) -> Window:
        with usage_errors():
            return choose_window(self.runs, self._swept(since), self._swept(until), self.now)

    def _swept(self, when: str | None) -> str | None:
        """A git revision that was never swept stands for its nearest ancestor that was."""
        if when is None or find_runs(self.runs, when) or is_time(when, self.now):
            return when
        swept = {run.commit[:7]: run.commit for run in self.runs if run.commit}
        return next((swept[sha[:7]] for sha in lineage(when) if sha[:7] in swept), when)

    def _window(self, since: str | None, until: str | None, only: Filter) -> Window:
        window = self._choose(since, until)
        if since is not None or not window.inside:
            return window
        # The latest run of interest, and the one that it repeats in part if it is a rerun.
        runs = [*window.before, *window.inside]
        last = runs[-1] if only == _EVERYTHING else self._last_with(runs, only) or runs[-1]
        end = start = runs.index(last)
        while start and self._stored[runs[start].name].rerun_of:
            start -= 1
        label = "in the latest run" if last is self.runs[-1] else f"in run {last.name}"
        return Window(runs[start : end + 1], runs[:start], label)

    def _last_with(self, runs: Sequence[Run], only: Filter) -> Run | None:
        for run in reversed(runs):
            whole = not self._stored[run.name].rerun_of
            if whole and only.matches(self._store.frame(FAMILY, runs=[run.name])).any():
                return run
        return None

    def _load(
        self,
        window: Window,
        rows: int,
        days: timedelta,
        *,
        models: Collection[str] | None = None,
        samples: bool = False,
    ) -> pd.DataFrame:
        """The window, and the runs before it that lie within `rows` results or within `days`."""
        older = list(window.before)
        names = [run.name for run in window.inside]
        baseline: list[str] = []
        while older and (rows > 0 or window.before[-1].started - older[-1].started <= days):
            baseline.append(older.pop().name)
            rows -= self._stored[baseline[-1]].jobs
        # Samples are bulky, and matter only to the newest result of a series with no history.
        newest = [names.pop()] if samples and names else []
        parts = [
            self._store.frame(
                _OF_BASELINE if names or newest else _BRIEF, runs=baseline, models=models
            ),
            self._store.frame(_BRIEF, runs=names, models=models),
            self._store.frame(COLUMNS, runs=newest, models=models),
        ]
        frame = prepare(pd.concat(parts))
        # A job that is swept seldom has its last result further back, and is not new.
        firsts = frame[~frame["lost"]].sort_values("order").drop_duplicates("family")
        lacking = set(firsts.loc[~firsts["run"].isin(baseline), "model"])
        if not (older and lacking):
            return frame
        sizes = (min(self._stored[run.name].jobs, 2 * len(lacking)) for run in reversed(older))
        reach = sum(total <= _BASELINE_ROWS for total in accumulate(sizes, initial=0))
        more = self._store.frame(_BRIEF, runs=[run.name for run in older[-reach:]], models=lacking)
        return prepare(pd.concat([more, *parts])) if len(more) else frame

    def _past(self, frame: pd.DataFrame, known: KnownFailures) -> Past:
        """First sightings, and the jobs that have worked since their failure became known."""
        failures = frame[["model", "signature"]].dropna().drop_duplicates()
        entries = [
            (model, entry)
            for model, key in failures.itertuples(index=False)
            for signature in key.split()
            if (entry := known.get(signature))
        ]
        worked = {}
        if entries:
            rows = self._store.frame(
                [*FAMILY, "started", "status"],
                models={model for model, _ in entries},
                since=min(entry.since for _, entry in entries),
                until=frame["started"].max().to_pydatetime(),
            )
            rows = rows[rows["status"].isin(["pass", "compiled"])]
            last = records(rows.drop_duplicates(FAMILY, keep="last"))
            worked = {Series.of(row): row["started"] for row in last}
        return Past(self.first_seen(), worked)


def suspect_jobs(store: Store, since: str | None) -> list[Change]:
    """What `farm rerun --regressed` should run again: the regressions, sure or not."""
    report = History(store).report(since)
    return [*report.regressions, *report.suspects]

"""The settings of whole runs that make their results incomparable, as columns of result rows."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import timedelta
from itertools import takewhile

import pandas as pd

from farm.store import Run
from reports.commits import same_commit

_SAME_DAY = timedelta(hours=20)
_BY_THE_NEXT_NIGHT = timedelta(hours=36)

Options = Mapping[str, object]


class RunSettings:
    def __init__(self, runs: Collection[Run]) -> None:
        """`runs` are in order of time."""
        alike = defaultdict(list)
        for run in runs:
            if not run.rerun_of:
                kind = [run.branch, run.options.get("engine"), run.options.get("target")]
                alike[_text(kind)].append(run)
        unusual = dict(each for sweeps in alike.values() for each in _unusual_options(sweeps))
        self._engine_options = _numbered(
            {run.name: unusual.get(run.rerun_of or run.name, {}) for run in runs}
        )
        self._tolerances = _numbered({run.name: run.options.get("tolerance") or {} for run in runs})

    def added_to(self, rows: pd.DataFrame) -> pd.DataFrame:
        """With the columns of `reports.rows.RUN_SETTINGS`."""
        return rows.assign(
            engine_options=rows["run"].map(self._engine_options).astype(float),
            given_tolerance=rows["run"].map(self._tolerances).astype(float),
        )


def _unusual_options(sweeps: Sequence[Run]) -> Iterator[tuple[str, Options]]:
    """The sweeps that ran beside the usual ones, each with the engine options in which it differs.

    Such a sweep repeats a commit on the same day, or the usual options come back after it. Other
    new options become the usual ones. An option may name each night's build, for example, and if
    that made results incomparable, no slowdown would ever be found.
    """
    usual = sweeps[0]
    for place, run in enumerate(sweeps):
        old, new = _options(usual), _options(run)
        if old != new:
            repeats = same_commit(run.commit, usual.commit)
            repeats &= run.started - usual.started < _SAME_DAY
            if repeats or old in map(_options, _soon_after(run, sweeps[place + 1 :])):
                yield run.name, {k: new.get(k) for k in {*old, *new} if old.get(k) != new.get(k)}
                continue
        usual = run


def _soon_after(run: Run, later: Sequence[Run]) -> Iterator[Run]:
    return takewhile(lambda each: each.started - run.started < _BY_THE_NEXT_NIGHT, later)


def _options(run: Run) -> Options:
    return run.options.get("engine_option") or {}


def _numbered(values: Mapping[str, object]) -> dict[str, int]:
    """Equal values get equal numbers."""
    numbers: dict[str, int] = {}
    return {key: numbers.setdefault(_text(value), len(numbers)) for key, value in values.items()}


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True)

"""The settings of whole runs that make their results incomparable, as columns of result rows."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping

import pandas as pd

from farm.store import Run

_COMMITS_TO_FOLLOW = 3


class RunSettings:
    def __init__(self, runs: Collection[Run]) -> None:
        ignored = _options_that_follow_the_commit(runs)
        self._engine_options = _numbered(
            {run.name: _without(ignored, _options(run)) for run in runs}
        )
        self._tolerances = _numbered({run.name: run.options.get("tolerance") or {} for run in runs})

    def added_to(self, rows: pd.DataFrame) -> pd.DataFrame:
        """With the columns of `reports.rows.RUN_SETTINGS`."""
        return rows.assign(
            engine_options=rows["run"].map(self._engine_options).astype(float),
            given_tolerance=rows["run"].map(self._tolerances).astype(float),
        )


def _numbered(values: Mapping[str, object]) -> dict[str, int]:
    """Equal values get equal numbers."""
    numbers: dict[str, int] = {}
    return {key: numbers.setdefault(_text(value), len(numbers)) for key, value in values.items()}


def _options(run: Run) -> Mapping[str, object]:
    return run.options.get("engine_option") or {}


def _without(keys: Collection[str], options: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in options.items() if key not in keys}


def _text(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _options_that_follow_the_commit(runs: Collection[Run]) -> set[str]:
    """Those with a new value for each commit, such as the path of a build.

    They select the code under test. If they counted as settings, no two nights would be compared.
    """
    commits: defaultdict[str, defaultdict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for run in runs:
        for key, value in _options(run).items():
            commits[key][_text(value)].add(run.commit or run.rerun_of or run.name)
    return {
        key
        for key, by_value in commits.items()
        if len({min(each) for each in by_value.values() if len(each) == 1}) >= _COMMITS_TO_FOLLOW
        and 2 * len(by_value) > sum(map(len, by_value.values()))
    }

"""What changed around a job between two of its results: its code, and its environment."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from reports.commits import longest_names
from reports.detection.panel import Context, Integers, Mask
from reports.findings import Change, CommonCause, EnvironmentChange, Run
from reports.rows import ENVIRONMENT, Row, is_dirty

_UNDER_TEST = "onnx-zoo-farm"
"""A run lists this package's version among its libraries, but the commit stands for it."""

_STEADY_RUNS = 3


def mark_changes(frame: pd.DataFrame) -> pd.DataFrame:
    """Add the column `host_moved`: a job that had kept to one host went to another, and stayed.

    On a cluster, or in CI, a job may have another host every night. That is not news. Nor is
    the version of an engine that gets a new one with each commit, so its `toolchain` is cleared.
    """
    host = frame["host"].cat.codes.to_numpy()
    follows = frame["series"].diff().to_numpy() == 0
    moves = pd.Series(follows & (host != np.roll(host, 1)) & (host >= 0) & (np.roll(host, 1) >= 0))
    nearby = moves.rolling(2 * _STEADY_RUNS - 1, min_periods=1, center=True).sum()
    return frame.assign(
        host_moved=(moves & (nearby == 1)).to_numpy(),
        toolchain=frame["toolchain"].mask(frame["toolchain"].isin(_versions_of_commits(frame))),
    )


def _versions_of_commits(frame: pd.DataFrame) -> list[str]:
    """The values of `toolchain` that are an engine's own version, where most commits change it."""
    rows = frame[["engine", "toolchain", "commit"]].drop_duplicates()
    found = []
    for engine, of_engine in rows.groupby("engine", observed=True):
        own = [
            name
            for name in of_engine["toolchain"].dropna().unique()
            if name.startswith(f"{engine} ")
        ]
        commits = of_engine["commit"].nunique()
        if commits >= _STEADY_RUNS and len(own) > max(commits / 2, _STEADY_RUNS - 1):
            found += own
    return found


def contexts(frame: pd.DataFrame, places: Integers) -> Integers:
    """The `Context` of each result. `places` holds positions in `frame`, a series in each row."""

    def compare(codes: Integers) -> tuple[Mask, Mask]:
        """Where a label is known to be the same as in the result before, and known to differ."""
        now = np.where(places >= 0, codes[places], -1)
        before = np.hstack([np.full((len(now), 1), -1), now[:, :-1]])
        known = (now >= 0) & (before >= 0)
        return known & (now == before), known & (now != before)

    def codes_of(name: str) -> Integers:
        return np.asarray(frame[name].cat.codes, np.intp)

    dirty = is_dirty(frame).to_numpy()
    commits = frame["commit"].map(longest_names(frame["commit"].cat.categories))
    same_commit, _ = compare(np.where(dirty, -1, pd.factorize(commits)[0]))
    same_code, new_code = compare(codes_of("code_hash"))
    libraries = [str(_libraries(each) or "") for each in frame["versions"].cat.categories]
    library_codes = np.append(pd.factorize(pd.Series(libraries).replace("", None))[0], -1)
    new_environment = frame["host_moved"].to_numpy()[places]
    for codes in (codes_of("driver"), codes_of("toolchain"), library_codes[codes_of("versions")]):
        new_environment |= compare(codes)[1]
    by_precedence = {
        Context.NEW_ENVIRONMENT: new_environment,
        Context.NEW_CODE: new_code,
        Context.NOTHING: same_code & same_commit,
        Context.SAME_CODE: same_code,
        Context.SAME_COMMIT: same_commit,
    }
    return np.select(list(by_precedence.values()), list(by_precedence), Context.UNKNOWN)


def environment_changes(before: Row, after: Row) -> tuple[EnvironmentChange, ...]:
    def facts(row: Row) -> dict[str, str]:
        own = {name: row[name] for name in ENVIRONMENT if name != "versions" and row[name]}
        return _libraries(row["versions"]) | own

    old, new = facts(before), facts(after)
    return tuple(
        EnvironmentChange(name, old[name], new[name])
        for name in sorted(old.keys() & new.keys())
        if old[name] != new[name] and (name != "host" or after["host_moved"])
    )


def code_changed(before: Row, after: Row) -> bool | None:
    if before["code_hash"] and after["code_hash"]:
        return bool(before["code_hash"] != after["code_hash"])
    return None


def common_causes(changes: Iterable[Change]) -> Sequence[CommonCause]:
    """Changes grouped by their change of environment, or else by the run that shifted them all."""
    groups: dict[tuple[EnvironmentChange, ...] | Run, list[Change]] = defaultdict(list)
    for change in changes:
        if change.environment or change.common:
            groups[change.environment or change.first_changed].append(change)
    causes = [
        CommonCause(
            run=min((change.first_changed for change in group), key=lambda run: run.started),
            environment=group[0].environment,
            changes=tuple(group),
        )
        for group in groups.values()
    ]
    return sorted(causes, key=lambda cause: -len(cause.changes))


@lru_cache(maxsize=256)
def _libraries(versions: str | None) -> dict[str, str]:
    recorded = json.loads(versions or "{}")
    return {name: version for name, version in recorded.items() if name != _UNDER_TEST}

"""The table of result rows that every report starts from, and the series that they form."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd

from reports.commits import longest_names
from reports.metrics import METRICS
from reports.signatures import LOCATED, Cause, causes, signature_key

NAMES = ["model", "target", "precision", "hardware", "engine"]
"""The columns that a `Filter` selects by."""

FAMILY = [*NAMES, "series_batch"]
"""The columns that identify a job from run to run."""

VARIANT = ["model_sha256", "shapes"]
"""The columns that must be equal too, for two results of a job to be compared."""

RUN_SETTINGS = ["engine_options", "given_tolerance"]
"""Numbers that stand for the `--engine-option` and `--tolerance` of a row's run. Not stored."""

ENVIRONMENT = ["driver", "toolchain", "host", "versions"]
"""What surrounds the engine. `versions` holds those of the run's libraries, as JSON."""

_LABELS = ["run", "commit", "branch", "rerun_of", *FAMILY, *VARIANT, *ENVIRONMENT]
_LABELS += ["status", "reference", "code_hash", "source", "dataset_sha256"]
_FAILURE = ["stage", "category", "message", "blockers", "operator"]
_NUMBERS = [metric.column for metric in METRICS.values()]
_NUMBERS += ["latency_min_ms", "cores", "tolerance", "rules_version", "batch", "throughput"]
_NUMBERS += ["tuned"]

COLUMNS = [*_LABELS, *_FAILURE, *_NUMBERS, "started", "dirty", "signature", "weak_reference"]
"""All that reports read."""

WORKING = ("pass", "compiled", "bad_reference")
"""The statuses that are no failure of the engine."""

PASSING = ("pass", "compiled")
"""The statuses of a job that did all that was asked of it."""

_ARCHITECTURE = re.compile(r" \(gfx\w+, \d+ CUs\)$")
"""Ends the name of an AMD card. The first release recorded the name without it."""

_TRIAL = pd.Timedelta(hours=12)
"""Settings whose results all lie closer together than this may be an afternoon's debugging."""

_LONGEST_EXPERIMENT = pd.Timedelta(days=3)

Row = Mapping[str, Any]


@dataclass(frozen=True, order=True)
class Series:
    model: str
    target: str
    precision: str
    hardware: str
    engine: str
    batch: int = 1

    @classmethod
    def of(cls, row: Row) -> "Series":
        model, target, precision, hardware, engine, batch = (row[name] or "" for name in FAMILY)
        return cls(model, target, precision, hardware, engine, int(batch or 1))


@dataclass(frozen=True)
class Filter:
    """For each field, names or shell patterns of which one must match. None given: any."""

    models: Sequence[str] = ()
    targets: Sequence[str] = ()
    precisions: Sequence[str] = ()
    hardware: Sequence[str] = ()
    engines: Sequence[str] = ()
    exact_models: bool = False
    """Whether `models` are names alone, even if they look like patterns."""

    def matches(self, frame: pd.DataFrame) -> "pd.Series[bool]":
        kept = pd.Series(True, frame.index)
        for name, patterns in zip(NAMES, astuple(self), strict=False):
            if name == "model" and self.exact_models:
                kept &= frame[name].isin(patterns)
            elif patterns:
                values = frame[name].dropna().unique()
                wanted = [value for value in values if _matches(value, patterns)]
                kept &= frame[name].isin(wanted)
        return kept


def _matches(value: str, patterns: Sequence[str]) -> bool:
    names = {value, _ARCHITECTURE.sub("", value)}
    return any(name == each or fnmatchcase(name, each) for name in names for each in patterns)


def prepare(rows: pd.DataFrame) -> pd.DataFrame:
    """Rows with every column present, ordered by series and then by time.

    The input needs the fields that `farm import` needs. Added columns: `order` (the run's place
    in time), `family` (an integer for each job), `series` (one for each variant of a job), `lost`
    (the farm failed, so there is no verdict), `failed` (the engine did) and `experiment` (the
    code had uncommitted changes, and the job has run without any before and since).
    """
    frame = rows.reindex(columns=COLUMNS).reset_index(drop=True)
    frame[RUN_SETTINGS] = 0
    frame["started"] = pd.to_datetime(frame["started"], utc=True, format="ISO8601")
    frame["series_batch"] = frame["series_batch"].fillna(1).astype(int)
    for name in ("shapes", "versions"):
        if frame[name].dtype == object:
            frame[name] = as_texts(frame[name].tolist())
    if renamed := _full_card_names(frame["hardware"].dropna().unique()):
        frame["hardware"] = frame["hardware"].replace(renamed)
    for name in _LABELS:
        # As objects, since pandas checks each element of a string column on the way.
        codes, labels = pd.factorize(frame[name].to_numpy(object))
        frame[name] = pd.Categorical.from_codes(codes, pd.Index(labels, dtype="object"))
    frame[_NUMBERS] = frame[_NUMBERS].astype(float)
    frame["rules_version"] = frame["rules_version"].fillna(1)
    frame["tuned"] = frame["tuned"].fillna(0)
    frame["lost"] = (frame["status"] == "infra") | (frame["category"] == "download")
    frame["failed"] = ~frame["lost"] & ~frame["status"].isin(WORKING)
    if "signature" not in rows:
        frame["signature"] = pd.Series(
            {index: _signature(row) for index, row in indexed(frame[frame["failed"]]).items()},
            dtype=object,
        )
    frame["order"] = frame.groupby("run", observed=True, sort=False).ngroup()
    by_time = frame.groupby("order")["started"].min().rank(method="first").to_numpy(int) - 1
    frame["order"] = by_time[frame["order"].to_numpy()]
    frame = frame.sort_values("order", kind="stable")

    # A job that fails early never learns its device, hash or shapes. It stays in its series.
    recorded = frame["hardware"]
    frame["hardware"] = recorded.mask(recorded == "unknown")
    if frame["hardware"].hasnans:
        in_run = frame.groupby(["run", "target", "engine"], observed=True, dropna=False)["hardware"]
        only_one = in_run.transform("first").where(in_run.transform("nunique") == 1)
        frame["hardware"] = frame["hardware"].fillna(only_one)
    _inherit(frame, ["hardware"], within=[name for name in FAMILY if name != "hardware"])
    frame["hardware"] = frame["hardware"].fillna(recorded)
    _inherit(frame, VARIANT, within=FAMILY)
    frame["family"] = _keys(frame, FAMILY)
    frame["series"] = _keys(frame, ["family", *VARIANT])
    frame["experiment"] = _of_past_experiment(frame)
    frame = frame.sort_values("series", kind="stable", ignore_index=True)
    _share_operators(frame)
    return frame


def records(frame: pd.DataFrame) -> list[Row]:
    """Rows as mappings, with None for what is absent."""
    names = list(frame.columns)
    table = frame.to_numpy(object, copy=True)
    table[frame.isna().to_numpy()] = None
    return [dict(zip(names, values, strict=True)) for values in table.tolist()]


def indexed(frame: pd.DataFrame) -> dict[int, Row]:
    """`records`, by the frame's index."""
    return dict(zip(frame.index, records(frame), strict=True))


def latest(frame: pd.DataFrame) -> pd.DataFrame:
    """The last row of each series."""
    return frame.drop_duplicates("series", keep="last")


def current_rows(frame: pd.DataFrame) -> pd.DataFrame:
    """The last verdict on each job, or its last row if it has none.

    Where a job's settings alternate or are on trial, a failure under any of them stands.
    """
    verdicts = frame[~frame["lost"]].sort_values("order", kind="stable")
    variant = variants(verdicts)
    stands = verdicts["failed"] & ~variant.duplicated(keep="last") & alternates(verdicts, variant)
    rows = frame.assign(stands=stands.reindex(frame.index, fill_value=False))
    rows = rows.sort_values(["lost", "stands", "order"], ascending=[False, True, True])
    return frame.loc[rows.drop_duplicates("family", keep="last").index.sort_values()]


def variants(rows: pd.DataFrame) -> "pd.Series[int]":
    """A number for each model file, set of shapes and set of settings of each job."""
    return _keys(rows, ["series", "tuned", *RUN_SETTINGS])


def alternates(rows: pd.DataFrame, variant: "pd.Series[int]") -> "pd.Series[bool]":
    """The rows of each variant of a job that came back after another, and was not replaced since.

    Tuned and untuned sweeps may alternate, for example. Neither then says how the other is doing.
    New settings are a trial until they have lasted, so the variant before them is among these.
    """
    if variant.nunique() == rows["family"].nunique():
        return pd.Series(False, rows.index)
    table = rows[["family", "order", "started"]].assign(
        variant=variant, file=_keys(rows, ["family", "model_sha256"])
    )
    table = table.sort_values(["family", "order"])
    by_variant = table.groupby("variant")
    lasted = by_variant["started"].transform("max") - by_variant["started"].transform("min")
    is_first_of_file = table["variant"] == table.groupby("file")["variant"].transform("first")
    established = table["order"].where((lasted >= _TRIAL) | is_first_of_file)
    trial = table["order"] > established.groupby(table["family"]).transform("max")
    before_trial = table["variant"].isin(table["variant"].shift()[trial])
    begins_spell = table["variant"] != table["variant"].shift()
    orders = by_variant["order"]
    newest_began = orders.transform("min").mask(trial).groupby(table["family"]).transform("max")
    came_back = begins_spell.groupby(table["variant"]).transform("sum") > 1
    still_swept = came_back & (orders.transform("max") >= newest_began)
    return (still_swept | before_trial).reindex(rows.index)


def of_older_commit(rows: pd.DataFrame, commits: Mapping[str, str | None]) -> "pd.Series[bool]":
    """The rows in which a job went back to a commit that it had left, as to check a baseline.

    Two sweeps of it in a row show a rollback, and are not among them. Nor are runs with uncommitted
    changes. Each job's rows must be in order of time. `commits` has the commit of each run of the
    branch, oldest first, which gives the order of those that were swept before the rows begin.
    """
    swept = rows[~is_dirty(rows) & rows["commit"].notna()]
    longest = longest_names([*commits.values(), *swept["commit"].unique()])
    swept = swept.assign(commit=swept["commit"].map(longest))
    names = set(rows["run"].unique())
    before_rows = takewhile(lambda run: run not in names, commits)
    earlier = dict.fromkeys(longest.get(commits[run] or "") for run in before_rows)
    places = {commit: place - len(earlier) for place, commit in enumerate(earlier)}
    job = _keys(swept, FAMILY)
    appears = _keys(swept, [*FAMILY, "commit"])  # Groups are numbered as they first appear.
    place = swept["commit"].astype(object).map(places).astype(float)
    rank = place.where(place.notna(), appears.astype(float))
    older = rank < rank.groupby(job).cummax()
    if older.any():
        spell = (rank != rank.groupby(job).shift()).groupby(job).cumsum()
        older &= swept["rerun_of"].isna().groupby([job, spell]).transform("sum") < 2
    return older.reindex(rows.index, fill_value=False)


def _of_past_experiment(rows: pd.DataFrame) -> "pd.Series[bool]":
    """No commit has that code, so these results say nothing about the commits around them.

    A long spell of them, at commits of their own, is a regular sweep whose checkout is never clean.
    Each job's rows must be in order of time.
    """
    if not (dirty := is_dirty(rows)).any():
        return dirty
    committed = ~(dirty | rows["lost"])
    times = rows["started"].where(committed).groupby(rows["family"])
    gap = times.bfill() - times.ffill()
    also_clean = committed.groupby(_keys(rows, ["family", "commit"])).transform("any")
    return dirty & gap.notna() & (also_clean | (gap <= _LONGEST_EXPERIMENT))


def is_dirty(rows: pd.DataFrame) -> "pd.Series[bool]":
    """Whether each row's code had uncommitted changes. An import need not say."""
    return rows["dirty"].astype("boolean").fillna(False).astype(bool)


def causes_of(row: Row) -> list[Cause]:
    return causes(*_failure(row))


def signatures_of(row: Row) -> frozenset[str]:
    return frozenset((row["signature"] or "").split())


def signature_aliases(frame: pd.DataFrame) -> dict[str, set[str]]:
    """For each signature with a first wrong node, those that its failures have without one."""
    located = frame[frame["status"].isin(LOCATED) & frame["operator"].notna()]
    aliases: dict[str, set[str]] = {}
    for row in records(latest(located)[["signature", "model", "status", *_FAILURE]]):
        general = _signature({**row, "operator": None}) or ""
        aliases.setdefault(row["signature"], set()).update(general.split())
    return aliases


def _share_operators(frame: pd.DataFrame) -> None:
    """While a job keeps failing in one way, a first wrong node holds for the nights around it.

    On some nights the search runs out of time, and the first release made none. The cause has not
    changed for that.
    """
    wrong = frame["status"].isin(LOCATED)
    if not (wrong & frame["operator"].notna()).any():
        return
    rows = frame.loc[~frame["lost"] & frame["series"].isin(frame.loc[wrong, "series"])]
    way = _keys(rows, ["series", "status", "stage", "category"])
    spells = (way != way.shift()).cumsum()[wrong]
    rows = rows.loc[spells.index, ["operator", "signature"]]
    shared = rows.where(rows["operator"].notna()).groupby(spells).ffill().groupby(spells).bfill()
    shared = shared.dropna()
    frame.loc[shared.index, ["operator", "signature"]] = shared


def _full_card_names(names: Iterable[str]) -> dict[str, str]:
    """From a card's short name to its full one, where it has only one."""
    short = {name: _ARCHITECTURE.sub("", name) for name in names if _ARCHITECTURE.search(name)}
    counts = Counter(short.values())
    return {old: name for name, old in short.items() if counts[old] == 1}


def _signature(row: Row) -> str | None:
    return signature_key(*_failure(row))


def _failure(row: Row) -> list[Any]:
    return [row[name] for name in ("model", "status", *_FAILURE)]


def as_texts(values: list[object]) -> list[str | None]:
    """As JSON. The store returns equal values as one object, so few need to be encoded."""
    texts = {
        key: json.dumps(value, sort_keys=True) if isinstance(value, dict | list | str) else None
        for key, value in dict(zip(map(id, values), values, strict=True)).items()
    }
    return [texts[key] for key in map(id, values)]


def _keys(frame: pd.DataFrame, names: list[str]) -> "pd.Series[int]":
    return frame.groupby(names, observed=True, dropna=False, sort=False).ngroup().astype(np.int64)


def _inherit(frame: pd.DataFrame, names: list[str], within: list[str]) -> None:
    """Fill gaps from the previous row of the same group, or else from the next."""
    partial = [name for name in names if 0 < frame[name].count() < len(frame)]
    if partial:
        keys = _keys(frame, within)
        frame[partial] = frame[partial].groupby(keys).ffill().groupby(keys).bfill()

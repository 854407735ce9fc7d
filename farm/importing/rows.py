"""From records to runs and their results."""

import difflib
import logging
import re
import reprlib
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

from farm.errors import UsageError
from farm.files import read_text
from farm.importing.tables import Record, Table, read_table
from farm.importing.values import (
    convert,
    decimal_mark,
    instant,
    is_nothing,
    may_start_with_year,
    shape_sets,
    types_of,
)
from farm.provenance import branch_name
from farm.results import Result
from farm.store import Run, RunState
from farm.store.queries import COLUMNS
from farm.store.records import LONGEST_RUN
from farm.store.schema import SERIES
from farm.text import one_line
from reports.metrics import HEADLINE, METRICS

REQUIRED = ("run", "started", "model", "target", "precision", "status")

_MEASURED = [metric.column for metric in HEADLINE]
_OF_RUN = {
    "run": str,
    "commit": str,
    "dirty": bool,
    "branch": str,
    "rerun_of": str,
    "versions": Mapping[str, str],
}
_KINDS = types_of(Result) | _OF_RUN
_OF_EXPORT = frozenset(COLUMNS)
_TEXTS = {name for name, kind in _KINDS.items() if kind in (str, str | None)}
_NAMES = ("run", "model")
_LOWER_CASE = ("target", "precision", "stage", "category")
_LONGEST_NAME = 500  # PostgreSQL indexes no more than 2,700 bytes of a row.
_SMALL = ("cores", "recompiles", "spills", "attempts", "rules_version", "batch", "series_batch")
_SHARES = [metric.column for metric in METRICS.values() if metric.share]

_instant = lru_cache(maxsize=1024)(instant)

log = logging.getLogger(__name__)


@dataclass
class _Gathered:
    run: Run
    results: dict[tuple[str, ...], tuple[str, Result]] = field(default_factory=dict)


def read_runs(paths: Sequence[Path]) -> list[tuple[Run, list[Result]]]:
    """Any fault is a `UsageError` that names the file, the row and the field.

    Runs with the same start come oldest first, which is the order that the store keeps for them.
    """
    runs: dict[str, _Gathered] = {}
    for path in paths:
        table = read_table(read_text(path), str(path), REQUIRED)
        if not table.records:
            raise UsageError(f"{path} has no rows")
        for record in {frozenset(each.values): each for each in reversed(table.records)}.values():
            _check_names(record)
        numbers = (record.values.get(name) for record in table.records for name in _MEASURED)
        mark = decimal_mark(numbers, table.separator)
        for record in table.records:
            _gather(runs, record.place, *_row(record, mark, is_json=table.separator is None))
        _warn_of_unread(path, table)
        _warn_of_short_years(table)
    ordered = _oldest_first(list(runs.values()), one_file=len(paths) == 1)
    return [(each.run, [result for _, result in each.results.values()]) for each in ordered]


def _oldest_first(runs: list[_Gathered], *, one_file: bool) -> list[_Gathered]:
    """By the numbers in their names, or else by their place, if the dates bear that order out."""
    orders = []
    if len({re.sub(r"\d+", "0", each.run.name) for each in runs}) == 1:
        orders.append(sorted(runs, key=lambda it: [*map(int, re.findall(r"\d+", it.run.name))]))
    if one_file and len({each.run.started for each in runs}) > 1:
        orders += [runs, runs[::-1]]
    for order in orders:
        if all(a.run.started <= b.run.started for a, b in pairwise(order)):
            return order
    _warn_of_unknown_order(runs)
    return runs


def _warn_of_unknown_order(runs: list[_Gathered]) -> None:
    """The order of two runs with one start matters only if they have a job in common."""
    first: dict[object, Run] = {}
    for each in runs:
        for series in each.results:
            other = first.setdefault((each.run.started, each.run.branch, series), each.run)
            if other is not each.run:
                log.warning(
                    "The order of runs with the same start is unknown, so they stay as listed: %r "
                    "before %r. If that is wrong, remove them with `farm runs delete`, add the "
                    "time of day to `started`, and import them again.",
                    other.name,
                    each.run.name,
                )
                return


def _warn_of_unread(path: Path, table: Table) -> None:
    names = set(table.unread) | {
        name or "one without a heading"
        for record in table.records
        for name in record.values.keys() - _OF_EXPORT
        if _has(record, name)
    }
    if any(
        _has(it, "latency_min_ms") and not _has(it, "latency_samples_ms") for it in table.records
    ):
        names.add("latency_min_ms")  # The store takes it from the samples.
    if names:
        log.warning(
            "%s: these fields are not imported: %s", path, one_line(", ".join(sorted(names)))
        )


def _has(record: Record, name: str) -> bool:
    return not is_nothing(record.values.get(name))


def _warn_of_short_years(table: Table) -> None:
    for record in table.records:
        if may_start_with_year(text := str(record.values["started"])):
            log.warning(
                "%s: %r is read with the year last, as %s. If it comes first, remove the runs with "
                "`farm runs delete`, write years with four digits, and import them again.",
                record.place,
                text,
                _instant(text).date(),
            )
            return


def _check_names(record: Record) -> None:
    """Other columns are passed over, but a misspelt one would silently lose its values."""
    absent = [
        name for name in (*_MEASURED, "commit", "branch", "hardware") if name not in record.values
    ]
    for name in record.values.keys() - _OF_EXPORT:
        if close := difflib.get_close_matches(name, absent, n=1, cutoff=0.8):
            raise UsageError(f"{record.place}: unknown field {name}; did you mean {close[0]}?")


def _row(record: Record, mark: str | None, *, is_json: bool) -> tuple[Run, Result]:
    fields: dict[str, Any] = {}
    for name, raw in record.values.items():
        # JSON has a null of its own, and a model may be called "none" or "NA".
        literal = name in _NAMES or (is_json and name in _TEXTS)
        if is_nothing(raw) and not (literal and isinstance(raw, str) and raw.strip()):
            continue
        if name == "started":
            fields[name] = _read(record, name, lambda value: _instant(str(value)))
        elif name == "rel_error" and str(raw).lower() in ("inf", "infinity"):
            continue  # As a sweep has it: an output that is not finite has no error to state.
        elif name == "shapes":
            if sets := _read(record, name, shape_sets):
                fields[name] = sets[0]
                fields.setdefault("checked_shapes", sets if len(sets) > 1 else ())
        elif name in _KINDS:
            fields[name] = _read(record, name, partial(_value, name, _KINDS[name], mark))
    if missing := [name for name in REQUIRED if name not in fields]:
        raise UsageError(f"{record.place} has no {', '.join(missing)}")
    if fields.get("latency_samples_ms"):
        fields.setdefault("latency_ms", statistics.median(fields["latency_samples_ms"]))
    if fields.get("batch"):
        # Another tool's rows have no `series_batch`, and each of their batch sizes is a series.
        fields.setdefault("series_batch", fields["batch"])
        if fields.get("latency_ms"):
            fields.setdefault("throughput", fields["batch"] * 1e3 / fields["latency_ms"])
    run = Run(
        name=fields.pop("run"),
        started=fields.pop("started"),
        state=RunState.IMPORTED,
        commit=fields.pop("commit", None),
        dirty=fields.pop("dirty", None),
        branch=fields.pop("branch", None),
        versions=fields.pop("versions", {}),
        rerun_of=fields.pop("rerun_of", None),
    )
    return run, Result(**{"hardware": "unknown", **fields})


def _value(name: str, kind: Any, mark: str | None, raw: object) -> Any:
    value = convert(raw, kind, mark)
    if name in _SMALL and value >= 2**31:
        raise ValueError("it is too large")
    if name in _SHARES and value > 1:
        raise ValueError("it should be a share from 0 to 1, not a percentage")
    if kind is str and len(value.encode(errors="replace")) > _LONGEST_NAME:
        raise ValueError(f"it is longer than {_LONGEST_NAME} bytes")
    if name == "branch":
        return branch_name(value.strip())
    if name in _LOWER_CASE:
        return value.strip().lower()
    return value.strip() if kind is str else value


def _read(record: Record, name: str, read: Callable[[object], Any]) -> Any:
    try:
        return read(record.values[name])
    except ValueError as error:
        shown = reprlib.repr(record.values[name])
        raise UsageError(f"{record.place}: {name} is {shown}: {error}") from None


def _gather(runs: dict[str, _Gathered], place: str, run: Run, result: Result) -> None:
    gathered = runs.setdefault(run.name, _Gathered(run))
    for name in ("commit", "branch"):
        if getattr(run, name) != getattr(gathered.run, name):
            raise UsageError(
                f"{place}: the run {run.name!r} has the {name} {getattr(gathered.run, name)} in "
                f"an earlier row, and {getattr(run, name)} here"
            )
    if abs(run.started - gathered.run.started) >= LONGEST_RUN:
        raise UsageError(
            f"{place}: the run {run.name!r} started on {gathered.run.started:%Y-%m-%d} in an "
            f"earlier row, and on {run.started:%Y-%m-%d} here: give each run a name of its own"
        )
    if run.started < gathered.run.started:
        gathered.run = replace(gathered.run, started=run.started)
    series = tuple(getattr(result, name) for name in SERIES)
    earlier, same = gathered.results.setdefault(series, (place, result))
    if same != result:
        raise UsageError(f"{place} and {earlier} are different results of one job in one run")

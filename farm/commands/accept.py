"""`farm accept`."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial
from itertools import compress
from typing import Annotated

import pandas as pd
import typer

from farm.commands import reporting
from farm.commands.options import Database, open_store
from farm.errors import UsageError
from farm.history import History
from farm.results import Status
from farm.store import Store
from reports.analysis import Report
from reports.formats.document import Section
from reports.known import Acceptance
from reports.metrics import METRICS, Kind
from reports.rows import NAMES, Filter, Series, records


def accept(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="Names or globs.")
    ] = None,
    reason: Annotated[str | None, typer.Option(help="Why the change is acceptable.")] = None,
    since: reporting.Since = "7d",
    kind: Annotated[
        list[str] | None,
        typer.Option(
            "--kind",
            metavar="KIND",
            help="A metric, or `status` for refusals. Default: all metrics.",
        ),
    ] = None,
    target: reporting.Targets = None,
    precision: reporting.Precisions = None,
    hardware: reporting.Hardware = None,
    engine: reporting.Engines = None,
    branch: reporting.Branch = None,
    undo: Annotated[bool, typer.Option("--undo", help="Report these changes again.")] = False,
    db: Database = None,
) -> None:
    """Accept a slowdown as the new level, or a model's refusal as expected.

    Without a model, it lists what has been accepted.
    """
    kinds = reporting.chosen("--kind", kind, [Kind.STATUS, *METRICS])
    only = reporting.make_filter(models, target, precision, hardware, engine)
    if not models and (reason or undo):
        raise UsageError("name the models, or give '*' for all")
    if models and not undo and not (reason or "").strip():
        raise UsageError("say why the change is acceptable: --reason")

    with open_store(db) as store:
        if undo or not models:
            entries = _stored(store, only, kinds)
            if undo and not entries:
                raise UsageError("nothing that matches is accepted; `farm accept` lists what is")
            if undo:
                store.replace_acceptances(old=entries)
        else:
            history = History(store)
            report = history.report(since, None, only, branch)
            candidates = _candidates(report, history.runs[-1].started, reason or "")
            entries = [each for each in candidates if each.kind in (kinds or METRICS)]
            if not entries:
                raise UsageError(
                    f"nothing that matches can be accepted {report.window.label}; "
                    "for a refused model, add --kind status"
                )
            store.replace_acceptances(new=entries)
    reporting.emit([_table("No longer accepted" if undo else "Accepted", entries)])


def _stored(store: Store, only: Filter, kinds: Sequence[str]) -> list[Acceptance]:
    entries = [each for each in store.acceptances() if not kinds or each.kind in kinds]
    return list(compress(entries, only.matches(pd.DataFrame(map(vars, entries), columns=NAMES))))


def _candidates(report: Report, since: datetime, reason: str) -> Iterator[Acceptance]:
    """Every measurement that got worse, and every refusal. A wrong answer or a crash is neither."""
    entry = partial(Acceptance, since=since, reason=reason)
    changes = (*report.regressions, *report.suspects, *report.known)
    # A job may have got worse on the main branch and on another. The later change gives the level.
    by_time = sorted(changes, key=lambda change: change.first_changed.started)
    for change in {(each.series, each.kind): each for each in by_time}.values():
        if change.kind in METRICS:
            yield entry(**vars(change.series), kind=change.kind, level=float(change.after))
    for row in records(report.current):
        if row["failed"] and row["status"] == Status.ERROR:
            yield entry(**vars(Series.of(row)), kind=Kind.STATUS, signature=row["signature"])


def _table(title: str, entries: Sequence[Acceptance]) -> Section:
    def cells(entry: Acceptance) -> list[str]:
        metric = METRICS.get(Kind(entry.kind))
        what = f"{metric.format(entry.level)} {metric.unit}" if metric else entry.signature or ""
        job = [*(getattr(entry, name) for name in NAMES), str(entry.batch)]
        return [*job, entry.kind, what, entry.reason]

    header = [*NAMES, "batch", "kind", "level or signature", "reason"]
    return Section(f"{title} ({len(entries):,})", (), header, [*map(cells, entries)])

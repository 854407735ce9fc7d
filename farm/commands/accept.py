"""`farm accept`."""

from collections.abc import Sequence
from typing import Annotated

import pandas as pd
import typer

from farm.commands import reporting
from farm.commands.options import Database, open_store
from farm.errors import UsageError
from farm.history import History
from reports.formats.document import Section
from reports.known import Acceptance
from reports.metrics import METRICS, Kind
from reports.rows import FAMILY


def accept(
    models: Annotated[
        list[str] | None, typer.Argument(metavar="[MODEL]...", help="Names or globs.")
    ] = None,
    reason: Annotated[str | None, typer.Option(help="Why the new level is acceptable.")] = None,
    since: reporting.Since = "7d",
    kind: Annotated[
        list[str] | None,
        typer.Option("--kind", metavar="KIND", help=f"Only these: {', '.join(METRICS)}."),
    ] = None,
    target: reporting.Targets = None,
    precision: reporting.Precisions = None,
    hardware: reporting.Hardware = None,
    engine: reporting.Engines = None,
    branch: reporting.Branch = None,
    undo: Annotated[bool, typer.Option("--undo", help="Report these changes again.")] = False,
    db: Database = None,
) -> None:
    """Accept the measured regressions of some models, so that they no longer trip the gate.

    Without a model, it lists what has been accepted. For failures, see `farm known`.
    """
    kinds = reporting.chosen("--kind", kind, list(METRICS)) or tuple(METRICS)
    only = reporting.make_filter(models, target, precision, hardware, engine)
    if not models and (reason or undo):
        raise UsageError("name the models, or give '*' for all")
    if models and not undo and not (reason or "").strip():
        raise UsageError("say why the new level is acceptable: --reason")

    with open_store(db) as store:
        if undo or not models:
            stored = store.acceptances()
            matches = only.matches(pd.DataFrame(map(vars, stored), columns=FAMILY))
            entries = [
                e for e, kept in zip(stored, matches, strict=True) if kept and e.kind in kinds
            ]
            if undo:
                if not entries:
                    raise UsageError("no accepted level matches; `farm accept` lists them")
                store.replace_acceptances(old=entries)
        else:
            history = History(store)
            report = history.report(since, None, only, branch or history.runs[-1].branch)
            entries = [
                Acceptance(
                    **vars(change.series),
                    kind=change.kind,
                    level=float(change.after),
                    since=history.runs[-1].started,
                    reason=reason or "",
                )
                for change in (*report.regressions, *report.suspects, *report.known)
                if change.kind in kinds
            ]
            if not entries:
                raise UsageError(f"no measurement that matches got worse {report.window.label}")
            store.replace_acceptances(new=entries)
    reporting.emit([_table("No longer accepted" if undo else "Accepted", entries)])


def _table(title: str, entries: Sequence[Acceptance]) -> Section:
    def cells(entry: Acceptance) -> list[str]:
        metric = METRICS[Kind(entry.kind)]
        level = f"{metric.format(entry.level)} {metric.unit}"
        return [*(getattr(entry, name) for name in FAMILY), entry.kind, level, entry.reason]

    header = [*FAMILY, "kind", "level", "reason"]
    return Section(f"{title} ({len(entries):,})", (), header, [*map(cells, entries)])

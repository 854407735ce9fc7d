"""`farm runs` and `farm status`."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from farm.commands.options import Database, Format, TextOrJson, open_store, print_json
from farm.commands.reporting import emit
from farm.results import Status
from farm.store import Run, RunState, Store
from farm.sweep.display import tally
from farm.sweep.recorder import state_now
from reports.formats.document import Section


def runs(
    limit: Annotated[int, typer.Option(min=0, help="The newest so many; 0 for all.")] = 30,
    db: Database = None,
    output: Format = TextOrJson.TEXT,
) -> None:
    """List live, finished and interrupted runs, the newest last."""
    with open_store(db) as store:
        every = store.runs()
        shown = every[-limit:]
        title = "Runs" if shown == every else f"The newest {limit} of {len(every):,} runs"
        _print(store, shown, title, output)


def status(db: Database = None, output: Format = TextOrJson.TEXT) -> None:
    """Show how far the live runs have come, and the latest run."""
    with open_store(db) as store:
        every = store.runs()
        shown = [run for run in every if run is every[-1] or state_now(run) is RunState.RUNNING]
        _print(store, shown, "Live and latest runs", output)


def _print(store: Store, shown: Sequence[Run], title: str, output: TextOrJson) -> None:
    counts = store.status_counts([run.name for run in shown])
    if output is TextOrJson.JSON:
        print_json([_as_json(run, counts[run.name]) for run in shown])
        return
    header = ["run", "state", "started (UTC)", "took", "commit", "target", "jobs", "results"]
    emit([Section(title, header=header, rows=[_as_cells(run, counts[run.name]) for run in shown])])


def _as_json(run: Run, counts: Counter[Status]) -> dict[str, Any]:
    times = {key: at.isoformat() for key, at in vars(run).items() if isinstance(at, datetime)}
    fields = vars(run) | times | {"state": state_now(run), "done": counts.total()}
    return {"run": fields.pop("name")} | fields | {"statuses": dict(counts)}


def _as_cells(run: Run, counts: Counter[Status]) -> list[str]:
    state = state_now(run)
    end = datetime.now(UTC) if state is RunState.RUNNING else run.heartbeat
    return [
        run.name,
        state,
        f"{run.started:%Y-%m-%d %H:%M}",
        str(timedelta(seconds=round((end - run.started).total_seconds()))) if end else "",
        (run.commit or "")[:12] + ("+" if run.dirty else ""),
        run.options.get("target", ""),
        f"{counts.total():,}/{run.jobs:,}",
        tally(counts),
    ]

"""`farm runs`, with `delete` and `prune`, and `farm status`."""

from collections import Counter
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from farm.commands.options import Database, Format, TextOrJson, open_store, print_json
from farm.commands.reporting import branch_option, emit
from farm.errors import UsageError
from farm.history import History
from farm.results import Status
from farm.store import Run, RunState, Store
from farm.sweep.display import tally
from farm.sweep.recorder import state_now
from reports.figures import counted
from reports.formats.document import Section

app = typer.Typer()

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only list what would be deleted.")]


@app.callback(invoke_without_command=True)
def runs(
    context: typer.Context,
    limit: Annotated[int, typer.Option(min=0, help="The newest so many; 0 for all.")] = 30,
    db: Database = None,
    output: Format = TextOrJson.TEXT,
) -> None:
    """List live, finished and interrupted runs, the newest last."""
    context.obj = db  # `--db` may come before a subcommand too.
    if context.invoked_subcommand:
        return
    with open_store(db) as store:
        every = store.runs()
        shown = every[-limit:]
        title = "Runs" if shown == every else f"The newest {limit} of {len(every):,} runs"
        _print(store, shown, title, output)


@app.command()
def delete(
    context: typer.Context,
    names: Annotated[list[str], typer.Argument(metavar="RUN", help="As `farm runs` lists it.")],
    dry_run: DryRun = False,
    db: Database = None,
) -> None:
    """Delete runs with their results and their reruns."""
    with open_store(_database(context, db)) as store:
        chosen = [store.run(name) for name in names]
        if live := [run for run in chosen if state_now(run) is RunState.RUNNING]:
            raise UsageError(f"the run {live[0].name} is still live, on {live[0].host}")
        _delete(store, {run.name for run in chosen}, dry_run)


@app.command()
def prune(
    context: typer.Context,
    before: Annotated[
        str | None,
        typer.Option("--before", metavar="WHEN", help="90d, a date, or a run."),
    ] = None,
    keep: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Spare each branch's newest N runs.")
    ] = None,
    branch: Annotated[str | None, branch_option("Only its runs.")] = None,
    dry_run: DryRun = False,
    db: Database = None,
) -> None:
    """Delete old runs. A live run is never deleted."""
    if before is None and keep is None:
        raise UsageError("say which runs are old: give --before, --keep or both")
    with open_store(_database(context, db)) as store:
        old = History(store).old_runs(before, keep or 0, branch)
        live = {run.name for run in store.runs() if state_now(run) is RunState.RUNNING}
        _delete(store, {run.name for run in old} - live, dry_run)


def _database(context: typer.Context, db: str | None) -> str | None:
    """A flag outranks $FARM_DB, on whichever side of the subcommand it stands."""
    source = context.get_parameter_source("db")
    return db if source and source.name == "COMMANDLINE" else context.obj


def _delete(store: Store, names: set[str], dry_run: bool) -> None:
    doomed = [
        run
        for run in store.runs()
        if run.name in names or (run.rerun_of in names and state_now(run) is not RunState.RUNNING)
    ]
    title = f"{'Would delete' if dry_run else 'Deleted'} {counted(len(doomed), 'run')}"
    table = _table(title, doomed, store.status_counts([run.name for run in doomed]))
    if not dry_run:
        store.delete_runs([run.name for run in doomed])
    emit([table])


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
    emit([_table(title, shown, counts)])


def _table(title: str, shown: Sequence[Run], counts: dict[str, Counter[Status]]) -> Section:
    header = ["run", "state", "started (UTC)", "took", "commit", "branch", "target", "jobs"]
    rows = [_as_cells(run, counts[run.name]) for run in shown]
    return Section(title, header=[*header, "results"], rows=rows)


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
        run.branch or "",
        run.options.get("target", ""),
        f"{counts.total():,}/{run.jobs:,}",
        tally(counts),
    ]

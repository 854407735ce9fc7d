"""`farm rerun --regressed`."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

import model_zoo
from farm.commands.options import Database
from farm.commands.reporting import Since, emit
from farm.commands.sweep import Address, ConfigFile, flag, stored_config
from farm.config import Config, load_config
from farm.errors import GateFailed, UsageError
from farm.history import suspect_jobs
from farm.store import Run, Store
from farm.sweep import plan
from farm.sweep.code import find_engine
from farm.sweep.launch import start_run
from reports.findings import Change
from reports.formats.document import Section, counted
from reports.rows import FAMILY, Series

_NO_SOURCE = "imported without a source"


def rerun(
    regressed: Annotated[bool, flag("", "Every job that a report names.", "--regressed")] = False,
    since: Since = None,
    address: Address = None,
    commit: Annotated[str | None, flag("ID", "Record this as the commit under test.")] = None,
    fail_on_regression: Annotated[
        bool, flag("", "Exit 1 if any is confirmed.", "--fail-on-regression")
    ] = False,
    config_file: ConfigFile = None,
    db: Database = None,
) -> None:
    """Run the regressed and the suspect jobs again, as their runs did, and tell which still are."""
    if not regressed:
        raise UsageError("say which jobs to run again: --regressed")
    config = load_config(config_file).with_flags({"db": db, "address": address})
    with Store.open(config.db, create=False) as store:
        before = suspect_jobs(store, since)
        if not before:
            print("Nothing has regressed, so there is nothing to run again.")
            return
        batches = _batches(store, [change.series for change in before])
        if not batches:
            raise UsageError(f"{before[0].series.model} was {_NO_SOURCE} to run it from")
        for (run, *_), sources in batches.items():
            _repeat(store, config, store.run(run), sources, commit)
        after = {(change.series, change.kind): change for change in suspect_jobs(store, since)}

    now = [after.get((change.series, change.kind)) for change in before]
    repeated = {series for sources in batches.values() for series in sources}
    verdicts = [
        _verdict(later) if change.series in repeated else _NO_SOURCE
        for change, later in zip(before, now, strict=True)
    ]
    rows = [
        [change.series.model, change.series.target, change.series.precision, change.kind, verdict]
        for change, verdict in zip(before, verdicts, strict=True)
    ]
    header = ["model", "target", "precision", "kind", "after the rerun"]
    emit([Section("Run again", header=header, rows=rows)])
    if fail_on_regression and (confirmed := sum(c is not None and c.confirmed for c in now)):
        raise GateFailed(f"{counted(confirmed, 'regression')} confirmed")


def _verdict(change: Change | None) -> str:
    return "gone" if change is None else "confirmed" if change.confirmed else "still a suspect"


def _batches(store: Store, suspects: Sequence[Series]) -> dict[tuple[str, ...], dict[Series, str]]:
    """Each job's source, grouped by its latest run and by what must be equal within one sweep."""
    columns = [*FAMILY, "run", "rerun_of", "source"]
    frame = store.frame(columns, models={series.model for series in suspects}).fillna("")
    frame = frame[frame["rerun_of"] == ""].drop_duplicates(FAMILY, keep="last")
    batches: defaultdict[tuple[str, ...], dict[Series, str]] = defaultdict(dict)
    for *family, run, _, source in frame.itertuples(index=False):
        if source and (series := Series(*family)) in suspects:
            batches[run, series.engine, series.target, series.hardware][series] = source
    return batches


def _repeat(
    store: Store, current: Config, run: Run, sources: dict[Series, str], commit: str | None
) -> None:
    first = next(iter(sources))
    config = stored_config(run)
    config = dataclasses.replace(
        config,
        engine=first.engine,
        target=first.target,
        hardware=first.hardware,
        address=current.address or config.address,
        models=current.models or config.models,
    )
    engine = find_engine(config.engine, run.options.get("engine_folder"))
    engine.check_target(config.target)
    with plan.zoo_errors():
        zoo = plan.zoo_settings(config)
        models = {source: model_zoo.resolve_one(source, zoo) for source in set(sources.values())}
    jobs = [
        plan.make_job(config, dataclasses.replace(models[source], name=each.model), each.precision)
        for each, source in sources.items()
    ]
    start_run(store, config, engine, jobs, commit=commit, rerun_of=run.name)

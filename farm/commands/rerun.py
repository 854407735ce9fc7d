"""`farm rerun --regressed`."""

import dataclasses
import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

import model_zoo
from farm.commands.options import Database
from farm.commands.reporting import Branch, Since, emit
from farm.commands.sweep import stored_config
from farm.commands.sweep_flags import Address, ConfigFile, flag
from farm.config import Config, load_config
from farm.errors import GateFailed, UsageError
from farm.history import History, suspect_jobs
from farm.results import Status
from farm.store import Run, Store
from farm.sweep import plan
from farm.sweep.code import find_engine
from farm.sweep.launch import start_run
from reports.figures import counted
from reports.findings import Change
from reports.formats.document import Section
from reports.formats.wording import batch_words, describe
from reports.metrics import METRICS
from reports.repetition import SETTINGS
from reports.rows import PASSING, WORKING, Row, Series, records

_NO_SOURCE = "imported without a source"


def rerun(
    regressed: Annotated[bool, flag("", "Every job that a report names.", "--regressed")] = False,
    since: Since = None,
    branch: Branch = None,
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
        before = suspect_jobs(store, since, branch)
        if not before:
            print(_nothing_to_do(store, since, branch))
            return
        batches = _batches(store, before)
        if not batches:
            raise UsageError(f"{before[0].series.model} was {_NO_SOURCE} to run it from")
        reruns = [
            _repeat(store, config, store.run(run), sources, commit).name
            for (run, *_), sources in batches.items()
        ]
        after = {(each.series, each.kind): each for each in suspect_jobs(store, since, branch)}
        results = {_job(Series.of(row)): row for row in store.rows(reruns)}

    repeated = {series for sources in batches.values() for series in sources}
    rows, confirmed = [], 0
    for change in before:
        job, now = change.series, after.get((change.series, change.kind))
        result = results.get(_job(job)) if job in repeated else None
        verdict = rerun_verdict(change, now, result) if job in repeated else _NO_SOURCE
        confirmed += verdict == "fails now" or (now is not None and now.confirmed)
        precision = f"{job.precision} {batch_words(job)}".strip()
        cells = [job.model, job.target, precision, change.kind, verdict, describe(change)]
        rows.append([*cells, _measured(change, result)])
    header = ["model", "target", "precision", "kind", "after the rerun", "change", "rerun"]
    emit([Section("Run again", header=header, rows=rows)])
    if fail_on_regression and confirmed:
        raise GateFailed(f"{counted(confirmed, 'regression')} confirmed")


def _nothing_to_do(store: Store, since: str | None, branch: str | None) -> str:
    """A report lists the main branch's regressions too, but the code here may not be main's."""
    if elsewhere := History(store).report(since, branch=branch).regressions:
        main = elsewhere[0].first_changed.branch or "NAME"
        return (
            f"Nothing has regressed on the latest run's branch. For the "
            f"{counted(len(elsewhere), 'regression')} of the main branch, check that out and add "
            f"--branch {shlex.quote(main)}."
        )
    return "Nothing has regressed, so there is nothing to run again."


def rerun_verdict(change: Change, now: Change | None, result: Row | None) -> str:
    """What became of `change`. `now` is the same finding in a report made after the rerun."""
    if result is None or result["status"] == Status.INFRA:
        return "no verdict"
    if now is not None and _is_as_before(change, result):
        return "not in the rerun, but still listed"
    if now is not None:
        return "confirmed" if now.confirmed else "still a suspect"
    metric = METRICS.get(change.kind)
    if metric is None:
        return "gone" if result["status"] in WORKING else "still fails"
    if result["status"] not in WORKING:
        return "fails now"
    if result[metric.column] is None:
        return "no verdict"
    # A report drops a change that the noise explains, though the value itself may be as bad.
    return "gone" if _is_as_before(change, result) else "still a suspect"


def _is_as_before(change: Change, result: Row) -> bool:
    if (metric := METRICS.get(change.kind)) is None:
        return result["status"] in PASSING
    if (value := result[metric.column]) is None:
        return False
    return bool(abs(value - float(change.before)) < abs(value - float(change.after)))


def _job(series: Series) -> Series:
    """Without the hardware, which a job that fails early does not learn."""
    return dataclasses.replace(series, hardware="")


def _measured(change: Change, result: Row | None) -> str:
    metric = METRICS.get(change.kind)
    if result is None:
        return "-"
    if metric is None or result[metric.column] is None:
        return str(result["status"])
    return f"{metric.format(result[metric.column])} {metric.unit}"


def _batches(store: Store, changes: Sequence[Change]) -> dict[tuple[str, ...], dict[Series, str]]:
    """Each job's source, grouped by its latest run and by what must be equal within one sweep.

    Sweeps with different settings may take turns, so that run has those that showed the change.
    """
    shown_in = {change.series: change.first_changed.name for change in changes}
    history = History(store)
    runs = history.runs_beside(changes[0].first_changed)
    frame = history.settings_of_jobs(runs, ["source"], {series.model for series in shown_in})
    rows = [(job, row) for row in records(frame) if (job := Series.of(row)) in shown_in]
    wanted = {job: _settings(row) for job, row in rows if row["run"] == shown_in[job]}
    latest = {job: row for job, row in rows if not row["rerun_of"]}
    latest |= {
        job: row for job, row in rows if not row["rerun_of"] and _settings(row) == wanted.get(job)
    }
    batches: defaultdict[tuple[str, ...], dict[Series, str]] = defaultdict(dict)
    for job, row in latest.items():
        if row["source"]:
            batches[row["run"], job.engine, job.target, job.hardware][job] = row["source"]
    return batches


def _settings(row: Row) -> list[object]:
    return [row[name] or None for name in SETTINGS]


def _repeat(
    store: Store, current: Config, run: Run, sources: dict[Series, str], commit: str | None
) -> Run:
    first = next(iter(sources))
    config = stored_config(run)
    config = dataclasses.replace(
        config,
        engine=(first.engine,),
        target=first.target,
        hardware=first.hardware,
        address=current.address or config.address,
        models=current.models or config.models,
    )
    engine = find_engine(first.engine, run.engine_folders)
    engine.check_target(config.target)
    with plan.zoo_errors():
        zoo = plan.zoo_settings(config)
        models = {source: model_zoo.resolve_one(source, zoo) for source in set(sources.values())}
    jobs = [
        plan.make_job(
            config,
            dataclasses.replace(models[source], name=each.model),
            each.precision,
            each.engine,
            each.batch if each.batch != 1 or 1 in config.batch else None,
        )
        for each, source in sources.items()
    ]
    return start_run(store, config, [engine], jobs, commit=commit, rerun_of=run)

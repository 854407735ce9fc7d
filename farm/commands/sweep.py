"""`farm sweep`."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any

import model_zoo
from farm.commands import sweep_flags as flags
from farm.commands.options import Database, Format, TextOrJson, print_json
from farm.commands.sweep_flags import flag
from farm.config import Config, covers, load_config, parse_config
from farm.errors import GateFailed, UsageError
from farm.jobs import Job
from farm.results import Status
from farm.store import Run, RunState, Store
from farm.store.database import Missing
from farm.sweep import estimate, plan
from farm.sweep.code import find_engine, find_engines
from farm.sweep.display import outcome, setup, summary
from farm.sweep.launch import drive, start_run
from farm.sweep.recorder import state_now
from farm.text import one_line
from reports.commits import same_commit
from reports.figures import counted

# Where a run goes on may change when it is resumed. What it runs, and how, may not.
_OF_THE_PLACE = (
    "address",
    "workers",
    "jobs_per_gpu",
    "node_timeout",
    "scale_timeout",
    "cache",
    "cache_limit",
    "mirror",
    "offline",
)


def sweep(
    sources: flags.Sources = None,
    target: flags.Target = None,
    precision: flags.Precision = None,
    batch: flags.Batch = None,
    engine: flags.Engine = None,
    engine_option: flags.EngineOption = None,
    tune: flags.Tune = None,
    dataset: flags.Dataset = None,
    tolerance: flags.Tolerance = None,
    timeout: flags.Timeout = None,
    locate_timeout: flags.LocateTimeout = None,
    memory: flags.Memory = None,
    address: flags.Address = None,
    hardware: flags.Hardware = None,
    workers: flags.Workers = None,
    jobs_per_gpu: flags.JobsPerGpu = None,
    cores: flags.Cores = None,
    scale_timeout: flags.ScaleTimeout = None,
    node_timeout: flags.NodeTimeout = None,
    name: flags.Name = None,
    exclude: flags.Exclude = None,
    tag: flags.Tag = None,
    min_opset: flags.MinOpset = None,
    max_opset: flags.MaxOpset = None,
    min_size: flags.MinSize = None,
    max_size: flags.MaxSize = None,
    last_status: flags.LastStatus = None,
    cache: flags.Cache = None,
    cache_limit: flags.CacheLimit = None,
    mirror: flags.Mirror = None,
    offline: flags.Offline = None,
    run: Annotated[str | None, flag("NAME", "The run's name. Default: its start in UTC.")] = None,
    commit: Annotated[str | None, flag("ID", "Record this as the commit under test.")] = None,
    branch: Annotated[
        str | None, flag("NAME", "Record this as its branch. Default: from CI or git.")
    ] = None,
    resume: Annotated[bool, flag("", "Finish --run, or the last cut short.", "--resume")] = False,
    dry_run: flags.DryRun = False,
    fail_on_failure: Annotated[
        bool, flag("", "Exit 1 unless every job passes.", "--fail-on-failure")
    ] = False,
    config_file: flags.ConfigFile = None,
    db: Database = None,
    output: Format = TextOrJson.TEXT,
) -> None:
    """Compile, check and time models, and store the results. A failing model is a result."""
    given = flags.settings_among(locals())
    config = load_config(config_file).with_flags(given)
    if resume:
        with Store.open(config.db, create=False) as store:
            done = _resume(store, config, given, run, commit, dry_run, output)
    else:
        done = _start(config, run, commit, branch, dry_run, output)
    if done is not None:
        with Store.open(config.db) as store:
            failed = conclude(store, done, output)
        if failed and fail_on_failure:
            raise GateFailed(f"{counted(failed, 'job')} did not pass")


def _start(
    config: Config,
    name: str | None,
    commit: str | None,
    branch: str | None,
    dry_run: bool,
    output: TextOrJson,
) -> Run | None:
    config, engines = find_engines(config)
    models = plan.select_models(config)
    jobs = plan.plan_jobs(config, models, history_of(config))
    _remark_on_unused(config, models)
    if dry_run:
        _remark_on_missing(models)
        describe_jobs(config, jobs, output)
        return None
    if not jobs:
        print(f"No job last ended as {' or '.join(config.last_status)}.", file=sys.stderr)
        if output is TextOrJson.JSON:
            print_json([])
        return None
    with Store.open(config.db) as store:
        return start_run(store, config, engines, jobs, name=name, commit=commit, branch=branch)


def _resume(
    store: Store,
    config: Config,
    given: Mapping[str, Any],
    name: str | None,
    commit: str | None,
    dry_run: bool,
    output: TextOrJson,
) -> Run | None:
    run = _run_to_resume(store, name, given.get("sources"))
    jobs = {number: Job.from_json(job) for number, job in store.pending_jobs(run.name).items()}
    if state_now(run) is RunState.RUNNING:
        raise UsageError(f"the run {run.name} is still live, as process {run.pid} on {run.host}")
    _remark_on_ignored(run, given)
    place = {key: given.get(key) for key in _OF_THE_PLACE}
    config = dataclasses.replace(stored_config(run).with_flags(place), db=config.db)
    if dry_run:
        describe_jobs(config, list(jobs.values()), output)
        return None
    if not jobs:
        print(f"No job of the run {one_line(run.name)} is missing.", file=sys.stderr)
        if run.state in (RunState.RUNNING, RunState.INTERRUPTED):
            store.mark(run.name, RunState.FINISHED)
        return run

    engines = [find_engine(name, run.engine_folders) for name in config.engine]
    now = commit or engines[0].revision().commit
    if not same_commit(now, run.commit):
        raise UsageError(
            f"the run {run.name} tested {run.commit}, but this is {now}: check that out, "
            f"or add --commit {run.commit} if the code is the same"
        )

    jobs = {number: dataclasses.replace(job, target=config.target) for number, job in jobs.items()}
    return drive(store, config, engines, run, jobs, resumed=True)


def _run_to_resume(store: Store, name: str | None, sources: Sequence[str] | None) -> Run:
    runs = store.runs()
    if name is None and sources and sources[0] in {run.name for run in runs}:
        name = sources[0]
    if name is not None or not runs:
        return store.run(name)
    alike = [run for run in runs if not sources or run.options.get("sources") == list(sources)]
    if not alike:
        raise UsageError(f"no run swept {' '.join(sources or ())}; `farm runs` lists them")
    return next((r for r in reversed(alike) if state_now(r) is RunState.INTERRUPTED), alike[-1])


def stored_config(run: Run) -> Config:
    """The settings with which a run began."""
    given = {key: value for key, value in run.options.items() if value not in ([], {}, None)}
    return parse_config({key: given[key] for key in given.keys() & flags.KEYS})


def history_of(config: Config) -> plan.History:
    try:
        with Store.open(config.db, create=False) as store:
            return store.latest(config.engine, None if config.target == "auto" else config.target)
    except Missing:
        if config.last_status:
            raise
        return {}


def _remark_on_unused(config: Config, models: Sequence[model_zoo.ModelRef]) -> None:
    unused = [p for p in config.models if not any(covers(p, model.name) for model in models)]
    if unused:
        names = one_line(", ".join(unused), 200)
        print(f"These settings match no model of this sweep: {names}", file=sys.stderr)


def _remark_on_missing(models: Sequence[model_zoo.ModelRef]) -> None:
    local = (model.path for model in models if model.origin is model_zoo.Origin.LOCAL)
    if missing := [path for path in local if not os.access(path, os.F_OK)]:
        print(f"These do not exist: {one_line(', '.join(missing), 400)}", file=sys.stderr)


def _remark_on_ignored(run: Run, given: Mapping[str, Any]) -> None:
    """Repeating the run's own flags beside `--resume` is usual, and needs no remark."""
    began = stored_config(run)
    asked = began.with_flags(given)
    asked = dataclasses.replace(
        asked,
        engine=tuple(find_engine(name, run.engine_folders).name for name in asked.engine),
        target=began.target if asked.target == "auto" else asked.target,
    )
    fixed = sorted(flags.KEYS - {"db", "sources", *_OF_THE_PLACE})
    if ignored := [key for key in fixed if getattr(asked, key) != getattr(began, key)]:
        names = ", ".join(f"--{key.replace('_', '-')}" for key in ignored)
        print(
            f"A run keeps the settings that it began with, so these are ignored: {names}",
            file=sys.stderr,
        )


def describe_jobs(config: Config, jobs: Sequence[Job], output: TextOrJson) -> None:
    models = list({job.model.name: job.model for job in jobs}.values())
    storage = estimate.Storage.of(models, plan.zoo_settings(config))
    durations = estimate.Durations.of(dict(enumerate(jobs)), history_of(config))
    at_once = estimate.jobs_at_once(config, _runs_of(config))
    seconds = estimate.wall_seconds(durations.seconds.values(), at_once)
    if output is TextOrJson.JSON:
        described = {
            "jobs": len(jobs),
            "download_bytes": sum(storage.downloads.values()),
            "disk_bytes": storage.disk_bytes,
            "seconds": round(seconds, 1),
            "jobs_at_once": at_once,
            "jobs_with_a_duration": durations.measured,
            "models": [{"name": m.name, "source": m.source, "bytes": m.size} for m in models],
        }
        print_json(described)
        return
    for model in models:
        print(f"{model_zoo.format_size(model.size):>9}  {one_line(model.name)}")
    bound = "At most " * (len(config.batch) > 1)  # A model whose batch is fixed runs once.
    print(f"{bound}{counted(len(jobs), 'job')} for {counted(len(models), 'model')}; {storage}")
    basis = "a rough guess from the models' sizes"
    if durations.measured:
        basis = f"from the last durations of {counted(durations.measured, 'job')}"
    if jobs:
        time = estimate.spelled(seconds)
        print(f"About {time} with {counted(at_once, 'job')} at once, downloads aside: {basis}")


def _runs_of(config: Config) -> list[Run]:
    with suppress(Missing), Store.open(config.db, create=False) as store:
        return store.runs()
    return []


def conclude(store: Store, run: Run, output: TextOrJson) -> int:
    """Prints a run's rows or its summary. Returns how many jobs did not pass."""
    counts = store.status_counts([run.name])[run.name]
    if output is TextOrJson.JSON:
        print_json(store.rows([run.name]))
    else:
        engines = not isinstance(run.options.get("engine", ""), str)
        failures = (
            f"{one_line(row['model'])} {setup(row, engines)}: {row['status']}: {outcome(row)}"
            for row in store.rows([run.name], failed=True)
        )
        print(summary(run.name, store.run(run.name).jobs, counts, failures))
    if run.options.get("batch") and (fixed := store.fixed_batches(run.name)):
        sizes = ", ".join(f"{model} (batch {batch})" for model, batch in fixed.items())
        print(
            f"{counted(len(fixed), 'model')} with a fixed batch size ran only once: "
            + one_line(sizes, 400),
            file=sys.stderr if output is TextOrJson.JSON else sys.stdout,
        )
    return counts.total() - counts[Status.PASS] - counts[Status.COMPILED]

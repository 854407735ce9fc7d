"""`farm sweep`."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import model_zoo
from farm.commands.options import Database, Format, TextOrJson, print_json
from farm.config import Config, covers, load_config, parse_config
from farm.errors import GateFailed, UsageError
from farm.jobs import Job
from farm.results import Status
from farm.store import Run, RunState, Store
from farm.store.database import Missing
from farm.sweep import plan
from farm.sweep.code import find_engine
from farm.sweep.display import outcome, summary
from farm.sweep.launch import drive, start_run
from farm.sweep.recorder import state_now
from farm.text import one_line
from reports.formats.document import counted


def flag(metavar: str, help_: str, *names: str) -> Any:
    """Values stay text here. `Config` reads them as it reads farm.toml's."""
    return typer.Option(*names, metavar=metavar, help=help_, show_default=False)


ConfigFile = Annotated[Path | None, flag("FILE", "Settings. Default: farm.toml here.", "--config")]
Address = Annotated[str | None, flag("HOST:PORT", "A cluster's head. Default: this machine.")]
Sources = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SOURCE",
        help="starter (the default), zoo:validated, zoo:all, zoo:GLOB, hf:REPO/FILE, @LIST, "
        "a .onnx file, a zoo tarball, or a folder of those.",
    ),
]

_KEYS = {field.name for field in dataclasses.fields(Config)}
# Where a run goes on may change when it is resumed. What it runs, and how, may not.
_OF_THE_PLACE = (
    "address",
    "workers",
    "node_timeout",
    "scale_timeout",
    "cache",
    "cache_limit",
    "mirror",
    "offline",
)


def sweep(
    sources: Sources = None,
    target: Annotated[
        str | None,
        flag("T", "auto (the default), cpu, cuda, hip, ref, sim:ARCH; hip:ARCH or cuda:ARCH."),
    ] = None,
    precision: Annotated[list[str] | None, flag("LIST", "Default: fp32,fp16.")] = None,
    engine: Annotated[
        str | None, flag("NAME", "compiler (the default), onnxruntime, or an onnx.backend module.")
    ] = None,
    tolerance: Annotated[str | None, flag("X", "Default: 1e-3 at fp32, 2e-2 at fp16.")] = None,
    timeout: Annotated[str | None, flag("S", "For each job: 90, 15m, 1h30m. Default: 15m.")] = None,
    memory: Annotated[str | None, flag("SIZE", "For each job, such as 8G.")] = None,
    address: Address = None,
    hardware: Annotated[str | None, flag("GLOB", "Only devices of this name.")] = None,
    workers: Annotated[str | None, flag("N", "At most this many jobs at once.")] = None,
    cores: Annotated[str | None, flag("N", "For each job, to itself.")] = None,
    scale_timeout: Annotated[
        str | None, flag("TIME", "How long to wait for a cluster to add a node. Default: 10m.")
    ] = None,
    node_timeout: Annotated[
        str | None, flag("S", "Silence that loses a node. Default: 60.")
    ] = None,
    name: Annotated[
        list[str] | None, flag("GLOB", "Only these models.", "--name", "--model")
    ] = None,
    exclude: Annotated[list[str] | None, flag("GLOB", "Not these models.")] = None,
    tag: Annotated[
        list[str] | None, flag("TAG", "Only models with all these tags.", "--tag")
    ] = None,
    min_opset: Annotated[str | None, flag("N", "Only models from this opset on.")] = None,
    max_opset: Annotated[str | None, flag("N", "Only models up to this opset.")] = None,
    min_size: Annotated[str | None, flag("SIZE", "Only models from this size on.")] = None,
    max_size: Annotated[str | None, flag("SIZE", "Only models up to this size.")] = None,
    last_status: Annotated[
        list[str] | None, flag("LIST", "Only jobs that last ended so: a status, failed or new.")
    ] = None,
    cache: Annotated[str | None, flag("DIR", "Each node's folder of downloaded models.")] = None,
    cache_limit: Annotated[str | None, flag("SIZE", "The cap on that folder.")] = None,
    mirror: Annotated[str | None, flag("DIR", "A copy of the zoo, in place of the hub.")] = None,
    offline: Annotated[bool | None, flag("", "Download nothing.", "--offline")] = None,
    run: Annotated[str | None, flag("NAME", "The run's name. Default: its start in UTC.")] = None,
    commit: Annotated[str | None, flag("ID", "Record this as the commit under test.")] = None,
    branch: Annotated[
        str | None, flag("NAME", "Record this as its branch. Default: from CI or git.")
    ] = None,
    resume: Annotated[bool, flag("", "Finish --run, or the last cut short.", "--resume")] = False,
    dry_run: Annotated[bool, flag("", "Only count jobs and downloads.", "--dry-run")] = False,
    fail_on_failure: Annotated[
        bool, flag("", "Exit 1 unless every job passes.", "--fail-on-failure")
    ] = False,
    config_file: ConfigFile = None,
    db: Database = None,
    output: Format = TextOrJson.TEXT,
) -> None:
    """Compile, check and time models, and store the results. A failing model is a result."""
    flags = {key: value for key, value in locals().items() if key in _KEYS and value != []}
    config = load_config(config_file).with_flags(flags)
    if resume:
        with Store.open(config.db, create=False) as store:
            done = _resume(store, config, flags, run, commit, dry_run, output)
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
    engine = find_engine(config.engine)
    engine.check_target(config.target)
    config = dataclasses.replace(config, engine=engine.name)
    models = plan.select_models(config)
    jobs = plan.plan_jobs(config, models, history_of(config))
    _remark_on_unused(config, models)
    if dry_run:
        _remark_on_missing(models)
        _describe(config, jobs, output)
        return None
    if not jobs:
        print(f"No job last ended as {' or '.join(config.last_status)}.", file=sys.stderr)
        if output is TextOrJson.JSON:
            print_json([])
        return None
    with Store.open(config.db) as store:
        return start_run(store, config, engine, jobs, name=name, commit=commit, branch=branch)


def _resume(
    store: Store,
    config: Config,
    flags: Mapping[str, Any],
    name: str | None,
    commit: str | None,
    dry_run: bool,
    output: TextOrJson,
) -> Run | None:
    run = _run_to_resume(store, name, flags.get("sources"))
    jobs = {number: Job.from_json(job) for number, job in store.pending_jobs(run.name).items()}
    if state_now(run) is RunState.RUNNING:
        raise UsageError(f"the run {run.name} is still live, as process {run.pid} on {run.host}")
    _remark_on_ignored(run, flags)
    if dry_run:
        _describe(config, list(jobs.values()), output)
        return None
    if not jobs:
        print(f"No job of the run {one_line(run.name)} is missing.", file=sys.stderr)
        if run.state in (RunState.RUNNING, RunState.INTERRUPTED):
            store.mark(run.name, RunState.FINISHED)
        return run

    config = stored_config(run).with_flags({key: flags.get(key) for key in _OF_THE_PLACE})
    engine = find_engine(config.engine, run.options.get("engine_folder"))
    if (now := commit or engine.revision().commit) != run.commit:
        raise UsageError(
            f"the run {run.name} tested {run.commit}, but this is {now}: check that out, "
            f"or add --commit {run.commit} if the code is the same"
        )

    jobs = {number: dataclasses.replace(job, target=config.target) for number, job in jobs.items()}
    return drive(store, config, engine, run, jobs, resumed=True)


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
    return parse_config({key: given[key] for key in given.keys() & _KEYS})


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


def _remark_on_ignored(run: Run, flags: Mapping[str, Any]) -> None:
    """Repeating the run's own flags beside `--resume` is usual, and needs no remark."""
    began = stored_config(run)
    asked = began.with_flags(flags)
    asked = dataclasses.replace(
        asked,
        engine=find_engine(asked.engine).name if flags.get("engine") else began.engine,
        target=began.target if asked.target == "auto" else asked.target,
    )
    fixed = sorted(_KEYS - {"db", "sources", *_OF_THE_PLACE})
    if ignored := [key for key in fixed if getattr(asked, key) != getattr(began, key)]:
        names = ", ".join(f"--{key.replace('_', '-')}" for key in ignored)
        print(
            f"A run keeps the settings that it began with, so these are ignored: {names}",
            file=sys.stderr,
        )


def _describe(config: Config, jobs: Sequence[Job], output: TextOrJson) -> None:
    models = list({job.model.name: job.model for job in jobs}.values())
    download = model_zoo.download_size(models, plan.zoo_settings(config))
    if output is TextOrJson.JSON:
        listed = [{"name": m.name, "source": m.source, "bytes": m.size} for m in models]
        print_json({"jobs": len(jobs), "download_bytes": download, "models": listed})
        return
    for model in models:
        print(f"{model_zoo.format_size(model.size):>9}  {one_line(model.name)}")
    print(
        f"{counted(len(jobs), 'job')} for {counted(len(models), 'model')}; "
        f"{model_zoo.format_size(download)} to download"
    )


def conclude(store: Store, run: Run, output: TextOrJson) -> int:
    """Prints a run's rows or its summary. Returns how many jobs did not pass."""
    counts = store.status_counts([run.name])[run.name]
    if output is TextOrJson.JSON:
        print_json(store.rows([run.name]))
    else:
        failures = (
            f"{one_line(row['model'])} {row['precision']}: {row['status']}: {outcome(row)}"
            for row in store.rows([run.name], failed=True)
        )
        print(summary(run.name, run.jobs, counts, failures))
    return counts.total() - counts[Status.PASS] - counts[Status.COMPILED]

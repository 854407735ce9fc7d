"""`farm check`."""

import tempfile
from dataclasses import replace
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from farm.check import snapshots
from farm.check.running import run_pairs
from farm.commands import reporting
from farm.commands import sweep_flags as flags
from farm.commands.options import Database, TextOrJson
from farm.commands.sweep import describe_jobs, history_of
from farm.commands.sweep_flags import flag
from farm.config import load_config
from farm.diagnose.git import git, resolve
from farm.errors import FarmError, GateFailed, UsageError
from farm.jobs.job import PairedJob
from farm.sweep import plan
from farm.sweep.code import find_engines
from reports.check import Check, compare_pairs
from reports.figures import counted
from reports.findings import Run
from reports.formats import markdown
from reports.formats.check import check_json, check_sections


class Format(StrEnum):
    TEXT = "text"
    MARKDOWN = "md"
    JSON = "json"


def check(
    base: Annotated[str, flag("REF", "The commit to compare with, such as origin/main.")],
    sources: flags.Sources = None,
    build: Annotated[str | None, flag("COMMAND", "A shell command to build each side.")] = None,
    repo: Annotated[Path | None, flag("DIR", "Default: the engine's, else this one.")] = None,
    budget: Annotated[str | None, flag("TIME", "For each job's timed calls. Default: 20s.")] = None,
    threshold: Annotated[
        str | None, flag("PERCENT", "The least change in latency that counts. Default: 5.")
    ] = None,
    force_timing: Annotated[
        bool, flag("", "Time a job even if its generated code is equal.", "--force-timing")
    ] = False,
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
    dry_run: flags.DryRun = False,
    config_file: flags.ConfigFile = None,
    db: Database = None,
    form: Annotated[
        Format | None,
        typer.Option("--format", help="Default: by the ending of --output, else text."),
    ] = None,
    output: reporting.Output = None,
) -> None:
    """Tell whether the working tree made any model slower or wrong. Exits 1 if it did.

    The base commit and the working tree take turns on the same device. Nothing is stored.
    """
    given = flags.settings_among(locals())
    config, engines = find_engines(load_config(config_file).with_flags(given))
    form = form or {f".{each}": each for each in Format}.get(
        output.suffix.lower() if output else ""
    )
    if output is not None and (output.is_dir() or not output.parent.is_dir()):
        raise UsageError(f"cannot write {output}: give a file in a folder that exists")
    repository = snapshots.find_repository(engines, repo)
    commit = resolve(repository, base)
    history = history_of(config) if config.last_status else {}
    jobs = plan.plan_jobs(config, plan.select_models(config), history)
    if dry_run:
        describe_jobs(config, jobs, TextOrJson.JSON if form is Format.JSON else TextOrJson.TEXT)
        return
    if not jobs:
        raise UsageError(f"no job last ended as {' or '.join(config.last_status)}")

    runs, remarks = _ends(repository, base, commit)
    with tempfile.TemporaryDirectory(prefix="farm-check-", ignore_cleanup_errors=True) as scratch:
        sides = snapshots.take_snapshots(repository, commit, engines, build, Path(scratch))
        ship = []
        if config.address is not None:
            sides, package = snapshots.packed(sides, Path(scratch))
            ship.append(package)
        paired = [
            PairedJob(
                **vars(replace(job, tree=sides.candidate)),
                base=sides.base,
                budget_s=config.budget,
                threshold=1 + config.threshold / 100,
                force_timing=force_timing,
            )
            for job in jobs
        ]
        pairs = run_pairs(config, engines, paired, ship)
    found = compare_pairs(pairs, *runs, 1 + config.threshold / 100, [*remarks, *sides.remarks])

    if form is Format.JSON:
        reporting.emit(reporting.as_json(check_json(found)), output)
    else:
        sections = check_sections(found)
        reporting.emit(markdown.render(sections) if form is Format.MARKDOWN else sections, output)
    _gate(found)


def _ends(repository: Path, base: str, commit: str) -> tuple[tuple[Run, Run], list[str]]:
    """The two sides as runs, and what a reader should know about them."""
    now, head = datetime.now(UTC), resolve(repository, "HEAD")
    branch = git(repository, "branch", "--show-current").stdout.strip() or None
    remarks = []
    if git(repository, "--no-optional-locks", "status", "--porcelain", "-uno").stdout:
        remarks.append("The working tree has uncommitted changes, and they were checked too.")
    shared = git(repository, "merge-base", commit, head).stdout.strip()
    if shared and shared != commit:
        remarks.append(
            f"{base} has commits that this tree lacks, so what they improved shows as a "
            f"regression. The two part at {shared[:10]}."
        )
    return (Run(base, now, commit), Run("working tree", now, head, branch)), remarks


def _gate(found: Check) -> None:
    if found.regressions:
        raise GateFailed(f"{counted(len(found.regressions), 'regression')} against the base")
    if found.missing:
        raise FarmError(f"no verdict on {counted(len(found.missing), 'job')}")
    if not found.any_works:
        raise UsageError("no job works on either side, so nothing was compared")

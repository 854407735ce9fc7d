"""Starts or resumes a run, with its driver in a child process."""

import os
import shlex
import socket
import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from farm import provenance
from farm.config import Config
from farm.errors import FarmError, UsageError
from farm.jobs import Job
from farm.store import Run, RunState, Store
from farm.sweep.child import in_child
from farm.sweep.code import EngineCode
from farm.text import one_line


def start_run(
    store: Store,
    config: Config,
    engines: Sequence[EngineCode],
    jobs: Sequence[Job],
    *,
    name: str | None = None,
    commit: str | None = None,
    branch: str | None = None,
    rerun_of: Run | None = None,
) -> Run:
    """Run the jobs as a new run, of the first engine's commit.

    A rerun is of the same branch as the run that it repeats.
    """
    engine = engines[0]
    if name is not None and (not name or name != one_line(name, 200)):
        raise UsageError("a run's name is one line of at most 200 characters")
    if name in {run.name for run in store.runs()}:
        raise UsageError(f"there is a run {name!r} already: add --resume, or give another name")
    revision = provenance.Revision(commit) if commit else engine.revision()
    options = _as_json(vars(config))
    del options["db"]  # It may hold a password.
    options["engine"] = config.engine[0] if len(config.engine) == 1 else config.engine
    if folders := [str(each.location.parent) for each in engines if each.is_users]:
        options["engine_folder"] = os.pathsep.join(folders)
    run = Run(
        name=name or "",
        started=datetime.now(UTC),
        state=RunState.RUNNING,
        commit=revision.commit,
        dirty=revision.dirty,
        versions=provenance.versions(),
        options=options,
        jobs=len(jobs),
        branch=rerun_of.branch
        if rerun_of
        else provenance.branch_name((branch or "").strip()) or engine.branch(),
        rerun_of=rerun_of.name if rerun_of else None,
        host=socket.gethostname(),
        pid=os.getpid(),
    )
    return drive(store, config, engines, run, dict(enumerate(jobs)), resumed=False)


def drive(
    store: Store,
    config: Config,
    engines: Sequence[EngineCode],
    run: Run,
    jobs: Mapping[int, Job],
    *,
    resumed: bool,
) -> Run:
    """Returns the run, under the name that it was stored with, once every job has a result."""

    def sweep(tell: Callable[[object], None]) -> None:
        from farm.sweep.driver import Driver  # With it, Ray.

        Driver(store, config, engines, run, jobs).sweep(resumed=resumed, on_start=tell)

    store.close()  # A connection must not cross a fork.
    told, ending = in_child(config, sweep)
    started: Run | None = next(iter(told), None)
    if started is None:
        raise ending or AssertionError("a sweep ends well only after it has started")
    if ending is None:
        return started
    resume = f"`farm sweep --resume --run {shlex.quote(started.name)}` finishes the run"
    if isinstance(ending, KeyboardInterrupt):
        print(f"Interrupted; {resume}", file=sys.stderr)
        raise ending
    raise FarmError(f"{ending}; {resume}")


def _as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _as_json(value)
        return str(value.absolute()) if isinstance(value, Path) else value

    return {key: plain(value) for key, value in settings.items()}

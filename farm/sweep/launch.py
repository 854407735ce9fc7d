"""Starts or resumes a run, with its driver in a child process.

When its node or the cluster's head goes, Ray ends the process that it is in, at once and with
exit code 1, which for the farm means a failed gate. The parent outlives that and says what it was.
"""

import multiprocessing
import os
import shlex
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import model_zoo
from farm import provenance
from farm.config import Config
from farm.errors import FarmError, UsageError
from farm.jobs import Job
from farm.store import Run, RunState, Store
from farm.sweep.code import EngineCode
from farm.sweep.plan import zoo_settings
from farm.text import one_line

# Ctrl-C reaches parent and child, and `kill` only the parent. So the child heeds only this one.
STOP = signal.SIGUSR1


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
        branch=rerun_of.branch if rerun_of else (branch or "").strip() or engine.branch(),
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


def in_child(
    config: Config, work: Callable[[Callable[[object], None]], None]
) -> tuple[list[Any], BaseException | None]:
    """What `work`, which may use Ray, passed to its argument, and why it stopped if it did."""
    if config.address is None:
        _check_cache(config)
    context = multiprocessing.get_context("fork")
    news, telling = context.Pipe(duplex=False)

    def child() -> None:
        with _told(telling):
            work(telling.send)

    process = context.Process(target=child)
    process.start()
    telling.close()
    told = []
    ending: BaseException | None = FarmError("Ray stopped the sweep: its node or its head is gone")
    with _forwarded(process) as asked_to_stop, suppress(EOFError):
        while not isinstance(message := news.recv(), BaseException | None):
            told.append(message)
        ending = message
    process.join()
    return told, KeyboardInterrupt() if ending is not None and asked_to_stop.is_set() else ending


def _as_json(settings: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return _as_json(value)
        return str(value.absolute()) if isinstance(value, Path) else value

    return {key: plain(value) for key, value in settings.items()}


def _check_cache(config: Config) -> None:
    """Every job takes its locks there, so without it a night would yield only `infra`."""
    try:
        model_zoo.Cache(zoo_settings(config)).check_writable()
    except model_zoo.FetchError as error:
        raise UsageError(f"{error}; name another folder with --cache or FARM_CACHE") from None


@contextmanager
def _told(parent: Connection) -> Iterator[None]:
    """The child's life: it dies with its parent, and tells the parent how it ended."""

    def follow_parent() -> None:
        process = multiprocessing.parent_process()
        assert process is not None
        process.join()
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=follow_parent, daemon=True).start()
    signal.signal(STOP, signal.default_int_handler)
    for number in _stopping_signals():
        signal.signal(number, lambda *_: None)
    try:
        yield
    except FarmError as error:
        parent.send(error)
    except (KeyboardInterrupt, SystemExit):  # Ray turns SIGTERM into the second.
        parent.send(KeyboardInterrupt())
    except Exception as error:
        parent.send(FarmError(f"the sweep failed with {type(error).__name__}: {error}"))
        raise
    else:
        parent.send(None)


@contextmanager
def _forwarded(child: "multiprocessing.process.BaseProcess") -> Iterator[threading.Event]:
    """The first signal asks for an orderly stop. The second is not so patient."""
    asked = threading.Event()

    def forward(*_: object) -> None:
        assert child.pid is not None
        os.kill(child.pid, signal.SIGKILL if asked.is_set() else STOP)
        asked.set()

    before = {number: signal.signal(number, forward) for number in _stopping_signals()}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _stopping_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]

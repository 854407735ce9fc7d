"""The child process in which a sweep or a check uses Ray.

When its node or the cluster's head goes, Ray ends the process that it is in, at once and with
exit code 1, which for the farm means a failed gate. The parent outlives that and says what it was.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import model_zoo
from farm.config import Config
from farm.errors import FarmError, UsageError
from farm.sweep.plan import zoo_settings

# Ctrl-C reaches parent and child, and `kill` only the parent. So the child heeds only this one.
STOP = signal.SIGUSR1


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

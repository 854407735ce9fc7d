"""Locks that a forked child can use.

A child inherits every lock as it was, but only the thread that forked. A lock that another thread
held at that moment would never be released.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

T = TypeVar("T")


class ProcessLock:
    """A lock of which each process has its own. Use it as `with lock.current:`.

    What it guards must be valid wherever its holder stops, as it must be for an exception.
    """

    def __init__(self) -> None:
        self.current = threading.Lock()
        _LOCKS.add(self)


_LOCKS: weakref.WeakSet[ProcessLock] = weakref.WeakSet()


def _replace_locks() -> None:
    for lock in _LOCKS:
        lock.current = threading.Lock()


os.register_at_fork(after_in_child=_replace_locks)


class cached_property(functools.cached_property[T]):
    """Python 3.12's `cached_property`. That of 3.11 holds a lock while it computes the value."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = nullcontext()

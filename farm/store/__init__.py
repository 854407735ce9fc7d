"""Runs and their results, in SQLite or PostgreSQL."""

from farm.store.records import KnownFailure, Run, RunState
from farm.store.store import Store

__all__ = ["KnownFailure", "Run", "RunState", "Store"]

"""Runs and their results, in SQLite or PostgreSQL."""

from farm.store.records import Run, RunState
from farm.store.store import Store

__all__ = ["Run", "RunState", "Store"]

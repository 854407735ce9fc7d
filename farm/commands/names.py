"""Lets the names that reports print stand as arguments: of models, engines, runs and branches."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import model_zoo
from farm.config import Config
from farm.diagnose.git import git
from farm.errors import UsageError
from farm.sweep import plan
from farm.sweep.code import EngineCode, find_engine

if TYPE_CHECKING:
    from farm.store import Store


def model_named(typed: str, config: Config) -> model_zoo.ModelRef:
    """A source, or else the model that the results know by this name."""
    settings = plan.zoo_settings(config)
    if not os.access(typed, os.F_OK) and not re.match(r"(starter|zoo|hf):|@", typed):
        with _results(config) as store:
            source = store and store.source_of(typed)
        if source:
            return replace(model_zoo.resolve_one(source, settings), name=typed)
    return model_zoo.resolve_one(typed, settings)


def engine_named(typed: str, config: Config) -> EngineCode:
    """Rows name a user's engine without its folder, which its runs have recorded."""
    try:
        return find_engine(typed)
    except UsageError:
        with _results(config) as store:
            runs = store.runs() if store else []
        return find_engine(typed, [folder for run in runs[::-1] for folder in run.engine_folders])


def revision_named(typed: str, config: Config, folders: list[Path]) -> str:
    """The commit of a run; else a revision that git knows; else a branch's last swept commit."""
    with _results(config) as store:
        runs = [run for run in store.runs() if run.commit] if store else []
    commits = {run.name: run.commit for run in runs}
    revision = f"{typed.removesuffix('+')}^{{commit}}"
    known = (git(each, "rev-parse", "--verify", "--end-of-options", revision) for each in folders)
    if typed not in commits and all(answer.returncode for answer in known):
        commits = {run.branch: run.commit for run in runs if run.branch}
    return commits.get(typed) or typed.removesuffix("+")


@contextmanager
def _results(config: Config) -> "Iterator[Store | None]":
    """These commands need no database, so there may be none."""
    from farm.store import Store
    from farm.store.database import Missing

    try:
        store = Store.open(config.db, create=False)
    except Missing:
        yield None
        return
    with store:
        yield store

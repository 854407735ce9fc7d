"""Flags that several commands share."""

import json
import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from farm.store import Store

Database = Annotated[
    str | None,
    typer.Option(
        "--db",
        envvar="FARM_DB",
        metavar="URL",
        help="A SQLite file or a postgresql:// URL. Default: `db` in farm.toml, else farm.db.",
    ),
]


class TextOrJson(StrEnum):
    TEXT = "text"
    JSON = "json"


Format = Annotated[TextOrJson, typer.Option("--format", help="How to print.")]


def open_store(db: str | None, *, create: bool = False) -> "Store":
    """The store that `--db` names. Unless `create`, a SQLite file that is not there is an error."""
    from farm.config import load_config
    from farm.store import Store

    return Store.open(db or load_config().db, create=create)


def print_json(value: object) -> None:
    json.dump(value, sys.stdout, indent=2, allow_nan=False)
    print()

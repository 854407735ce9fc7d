"""What a release promises to keep, as lines of text. `promises.txt` holds the released ones."""

import contextlib
import dataclasses
import enum
import inspect
import io
import json
import sqlite3
from pathlib import Path

import typer

import compiler
from compiler.saved.encoding import _classes
from compiler.saved.file import VERSION
from farm import cli
from farm.commands.sweep import stored_config
from farm.config import load_config
from farm.jobs import Job
from farm.store import Store

FOLDER = Path(__file__).parent
PROMISES = FOLDER / "promises.txt"
SAVED = f"saved-{VERSION} "
"""Begins the lines about the present format of saved programs."""

_DATABASE = FOLDER.parent / "farm" / "databases" / "revision-0002.sql"
_INTERNAL = {"Port.is_packed", "Port.is_plain", "Port.parts"}
_QUERIES = [
    "report --since night-1",
    "triage --run night-2 --all",
    "triage --run night-2 --all --table",
    "show net --since night-1",
    "compare night-1 night-2",
    "runs",
]


def released():
    return set(PROMISES.read_text().splitlines())


def python_interface():
    for name in compiler.__all__:
        value = getattr(compiler, name)
        yield f"python {name}"
        if isinstance(value, enum.EnumType):
            yield from (f"python {name}.{each.name} = {each.value}" for each in value)
        elif inspect.isclass(value):
            members = {*vars(value), *vars(value).get("__annotations__", ())}
            for member in members:
                if not member.startswith("_") and f"{name}.{member}" not in _INTERNAL:
                    yield f"python {name}.{member}"
                    yield from _parameters(f"{name}.{member}", getattr(value, member, None))
        else:
            yield from _parameters(name, value)


def _parameters(name, function):
    if inspect.isfunction(function):
        for place, each in enumerate(inspect.signature(function).parameters.values()):
            position = "keyword" if each.kind is each.KEYWORD_ONLY else place
            default = "" if each.default is each.empty else f" = {each.default!r}"
            yield f"python {name}({position}: {each.name}{default})"


def command_line():
    def lines(path, command):
        flags = [flag for each in command.params for flag in each.opts if flag.startswith("-")]
        yield " ".join(path)
        yield from (" ".join([*path, flag]) for flag in flags)
        for name, child in getattr(command, "commands", {}).items():
            yield from lines([*path, name], child)

    for name in cli.COMMANDS:
        root = typer.main.get_command(cli._application(name))
        yield from lines(["farm", name], root.commands[name])


def saved_classes():
    """A field that a file must have ends in `required`."""
    for name, cls in _classes().items():
        yield f"{SAVED}{name}"
        if issubclass(cls, enum.Enum):
            yield from (f"{SAVED}{name}.{each.name}" for each in cls)
            continue
        for each in dataclasses.fields(cls):
            yield f"{SAVED}{name}.{each.name}"
            if each.default is each.default_factory is dataclasses.MISSING:
                yield f"{SAVED}{name}.{each.name} required"


def settings():
    yield from _values("farm.toml", dataclasses.asdict(load_config(FOLDER / "farm.toml")))


def database(folder):
    """The values that a stored database gives back, and the JSON fields of the reports on it."""
    path = str(folder / "farm.db")
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(_DATABASE.read_text())

    def output(query, form):
        with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "utf-8")) as printed:
            assert cli.main([*query.split(), "--db", path, "--format", form]) == 0
            printed.flush()
        return printed.buffer.getvalue().decode()

    def ask(query):
        return json.loads(output(query, "json"))

    for query in ("results", "report", "compare night-1 night-2"):
        header = output(query, "csv").partition("\n")[0].split(",")
        yield from (
            f"csv {query.split()[0]}: {place:02} {name}" for place, name in enumerate(header)
        )

    for row in ask("results --run night-2"):
        del row["signature"]  # A migration may compute it anew.
        if row["model"] != "expected":
            yield from _values(f"result {row['model']}", row)
    with Store.open(path) as store:
        (job,) = store.pending_jobs("rerun").values()
        yield from _values("pending job", Job.from_json(job).to_json() | {"model": None})
        yield f"resumed with {stored_config(store.run('rerun')).engine_option}"
    yield from (f"excused {each['model']}" for each in ask(_QUERIES[0])["known"])
    for query in _QUERIES:
        name = query.split()[0] + " --table" * ("--table" in query)
        yield from (f"json {name}: {field}" for field in _fields(ask(query)))


def _values(name, mapping):
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield from _values(f"{name} {key}", value)
        elif value not in (None, []):
            yield f"{name} {key} = {json.dumps(value, default=str)}"


def _fields(value, parent=""):
    if isinstance(value, list):
        for each in value:
            yield from _fields(each, parent)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield parent + key
            if key not in ("options", "versions", "statuses", "expected"):  # Their keys are data.
                yield from _fields(each, f"{parent}{key}.")


def promises(folder):
    parts = python_interface(), command_line(), saved_classes(), settings(), database(folder)
    return {line for part in parts for line in part}

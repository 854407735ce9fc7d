"""Reaching a database, and bringing its tables up to date. No message here shows a password."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy import exc

from farm.errors import FarmError, UsageError
from farm.store.schema import REVISION

_MIGRATIONS = Path(__file__).with_name("migrations")
_MIGRATION_LOCK = 0x6661726D
_BUSY_S = 60
# A server that vanishes must become an error, not a wait of hours.
_POSTGRES_WAITS = {"connect_timeout": 10, "keepalives_idle": 20, "tcp_user_timeout": 60_000}


class Unavailable(FarmError):
    """The database did not take a transaction. It may take the same one later."""


class Missing(UsageError):
    """There is no such SQLite file, or it holds something else."""


class Database:
    def __init__(self, location: str, *, create: bool) -> None:
        self._url = _parse(location)
        self.name = _shown(self._url)
        self._sqlite = self._url.get_backend_name() == "sqlite"
        self._read_only = False
        if self._sqlite:
            path = Path(self.name)
            _check_file(path, create)
            archived = _is_archived(path)
            self._read_only = not create and (archived or not os.access(path, os.W_OK))
            if self._read_only and archived:
                place = path.absolute().as_uri()
                self._url = self._url.set(database=place, query={"uri": "1", "immutable": "1"})
        self._engine = self._create_engine()
        try:
            self._migrate(create)
        except UsageError:
            self.close()
            raise
        except Unavailable as error:
            self.close()
            raise UsageError(str(error)) from None

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._connection() as connection:
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        """One transaction."""
        if self._read_only:
            raise UsageError(f"cannot change the database {self.name}: it is read-only")
        with self._transaction() as connection:
            yield connection

    @contextmanager
    def _transaction(self) -> Iterator[sa.Connection]:
        with self._connection() as connection, connection.begin():
            if self._sqlite:
                # A transaction that reads first cannot wait for the write lock later: it fails.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    @contextmanager
    def _connection(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.connect() as connection:
                yield connection
        except exc.IntegrityError:
            raise
        except exc.DBAPIError as error:
            cause = str(error.orig).strip().partition("\n")[0]
            for secret in _secrets(self._url):
                cause = cause.replace(secret, "***")
            raise Unavailable(f"cannot use the database {self.name}: {cause}") from None

    def _create_engine(self) -> sa.Engine:
        waits = {"timeout": _BUSY_S} if self._sqlite else _POSTGRES_WAITS
        try:
            engine = sa.create_engine(
                self._url,
                connect_args={key: waits[key] for key in waits.keys() - self._url.query.keys()},
                pool_pre_ping=not self._sqlite,
                json_serializer=lambda value: json.dumps(value, separators=(",", ":")),
            )
        except ImportError as error:
            raise UsageError(
                f"PostgreSQL needs {error.name}: install this package with its `postgres` extra"
            ) from None
        except (exc.ArgumentError, ValueError) as error:
            raise UsageError(f"cannot use the database {self.name}: {error}") from None
        if self._sqlite:
            sa.event.listen(engine, "connect", _configure_sqlite)
        return engine

    def _migrate(self, create: bool) -> None:
        with self.reading() as connection:
            if _revision(connection) == REVISION:
                return
            tables = sa.inspect(connection).get_table_names()
            if tables and "alembic_version" not in tables and not create:
                raise Missing(f"the database {self.name} is another program's: it has no results")
            if self._read_only:
                self._switch_to_copy(connection)
            elif self._sqlite:
                # Lets a report read while sweeps write. The file keeps the setting.
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")

        # Alembic takes longer to import than most commands take to run.
        from alembic import command, config, util

        settings = config.Config()
        settings.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
        with self._transaction() as connection:
            if not self._sqlite:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            settings.attributes["connection"] = connection
            try:
                command.upgrade(settings, "head")
            except util.CommandError:
                raise UsageError(
                    f"the database {self.name} has schema {_revision(connection)}, which a newer "
                    f"release or another program wrote; this release knows up to {REVISION}"
                ) from None

    def _switch_to_copy(self, connection: sa.Connection) -> None:
        """A read-only file of an earlier release cannot be migrated, but a temporary copy can."""
        self._scratch = tempfile.TemporaryDirectory(prefix="farm-db-")
        copy = str(Path(self._scratch.name, "copy.db"))
        connection.exec_driver_sql("VACUUM INTO ?", (copy,))
        connection.invalidate()
        self._url = sa.URL.create("sqlite", database=copy)
        self._engine = self._create_engine()


def _parse(location: str) -> sa.URL:
    expected = "give a file, sqlite:///FILE or postgresql://USER@HOST/NAME"
    if "://" not in location:
        if re.match(r"(sqlite|postgres\w*)(\+\w+)?:|.*:.*@|.*password=", location):
            raise UsageError(f"the database URL is malformed: {expected}")
        location = f"sqlite:///{location}"
    if location.startswith("sqlite:///"):
        # Not through the URL parser, to which `?` and `%` in a file's name mean something.
        path = location.removeprefix("sqlite:///")
        if path in ("", ":memory:"):
            raise UsageError(f"the database URL names no file: {expected}")
        return sa.URL.create("sqlite", database=str(Path(path).expanduser()))
    try:
        url = sa.make_url(location)
    except (exc.ArgumentError, ValueError):
        raise UsageError(f"the database URL is malformed: {expected}") from None
    if "@" in f"{url.host}{url.database}":
        raise UsageError("the database URL is malformed: write an @ in a password as %40")
    if url.drivername in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "postgresql":
        raise UsageError(f"cannot use this {url.drivername}:// database URL: {expected}")
    return url


def _shown(url: sa.URL) -> str:
    if url.get_backend_name() == "sqlite":
        return str(url.database)
    return url.set(drivername="postgresql", query={}).render_as_string(hide_password=True)


def _secrets(url: sa.URL) -> list[str]:
    given = [url.password, *url.normalized_query.get("password", ())]
    return [secret for secret in given if secret]


def _check_file(path: Path, create: bool) -> None:
    if path.is_dir():
        raise UsageError(f"the database {path} is a folder: name a file in it")
    if path.exists():
        return
    if not create:
        raise Missing(f"there is no database at {path}: run `farm sweep` first, or give --db")
    if not path.parent.is_dir():
        raise UsageError(f"cannot create the database {path}: there is no folder {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise UsageError(f"cannot create the database {path}: its folder is read-only")


def _is_archived(path: Path) -> bool:
    """Whether no sweep has it open, and this user cannot make the log that even a reader needs."""
    path = path.resolve()
    return not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists()


def _configure_sqlite(connection: Any, _record: object) -> None:
    connection.isolation_level = None  # `writing` begins transactions; the driver would guess.
    connection.execute("PRAGMA foreign_keys = ON")


def _revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table("alembic_version"):
        return None
    revision: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
    return revision

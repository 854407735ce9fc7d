"""A throw-away PostgreSQL server on loopback, from the installed binaries."""

import importlib.util
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.environment import need
from tests.farm.harness import free_port

PASSWORD = "s3cret-Pa55"


def _binaries():
    on_path = shutil.which("initdb")
    found = [Path(on_path).resolve()] if on_path else []
    found += sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    need(found, "PostgreSQL's server (Debian: apt-get install postgresql)")
    need(importlib.util.find_spec("psycopg"), "the `postgres` extra")
    return found[0].parent


class Server:
    def __init__(self, folder):
        self._binaries = _binaries()
        self._folder = folder
        self._port = free_port()
        self._databases = 0
        self._user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to be root.
        (folder / "password").write_text(PASSWORD)
        if self._user:
            for path in (folder, folder / "password"):
                shutil.chown(path, self._user)
        self._call("initdb", "-U", "farm", "--pwfile=password", "-A", "md5", "-E", "UTF8", "-N")

    def start(self):
        options = f"-p {self._port} -h 127.0.0.1 -k {self._folder} -c fsync=off"
        self._call("pg_ctl", "start", "-w", "-t", "200", "-l", "log", "-o", options)

    def crash(self):
        self._call("pg_ctl", "stop", "-w", "-m", "immediate")

    def new_database(self):
        import psycopg

        self._databases += 1
        url = f"postgresql://farm:{PASSWORD}@127.0.0.1:{self._port}"
        with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE farm{self._databases}")
        return f"{url}/farm{self._databases}"

    def over_socket(self, url):
        """The same database through the server's socket file, which any network namespace sees."""
        return f"{url}?host={self._folder}&port={self._port}".replace(f"127.0.0.1:{self._port}", "")

    def _call(self, program, *arguments):
        subprocess.run(
            [self._binaries / program, "-D", "data", *arguments],
            cwd=self._folder,
            user=self._user,
            env=os.environ | {"LC_ALL": "C"},
            stdout=subprocess.DEVNULL,
            check=True,
        )


@contextmanager
def postgres_server():
    # Not under tmp_path, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="farm-postgres-") as folder:
        server = Server(Path(folder))
        server.start()
        try:
            yield server
        finally:
            if Path(folder, "data/postmaster.pid").exists():
                server.crash()

from dataclasses import dataclass

import pytest

from farm.cli import main
from tests.farm.harness import Farm
from tests.farm.postgres import postgres_server


@pytest.fixture
def farm(tmp_path):
    farm = Farm(tmp_path)
    yield farm
    farm.close()


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "results.db")
    return request.getfixturevalue("postgres").new_database()


@dataclass
class Printed:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """`farm` within the test's own process, for commands that start no Ray."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARM_CACHE", str(tmp_path / "cache"))
    for name in ("FARM_DB", "FARM_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    return lambda *arguments: Printed(main(list(map(str, arguments))), *capsys.readouterr())

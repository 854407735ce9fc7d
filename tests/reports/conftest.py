import json

import pytest

from farm.cli import main
from tests.reports.simulation import verdicts


class Farm:
    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys

    def __call__(self, *arguments, code=0):
        exit_code = main(list(map(str, arguments)))
        out, err = self.capsys.readouterr()
        assert exit_code == code, err
        return err if code > 1 else out

    def json(self, *arguments):
        return json.loads(self(*arguments, "--format", "json"))

    def load(self, *histories):
        path = self.folder / "rows.json"
        path.write_text(json.dumps([each for rows in histories for each in rows]))
        self("import", path)


@pytest.fixture
def farm(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FARM_DB", str(tmp_path / "farm.db"))
    return Farm(tmp_path, capsys)


@pytest.fixture
def two_branches(farm):
    """Runs alternate. `net` breaks on main in n4, and has always failed on the other branch."""
    rows = verdicts("PFPFFF") + verdicts("PPPPPG", "other")
    branches = {"n0": None, "n2": "main", "n4": "main"}
    farm.load([each | {"branch": branches.get(each["run"], "topic")} for each in rows])
    return farm

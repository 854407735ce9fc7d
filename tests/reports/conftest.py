import json

import pytest

from farm.cli import main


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

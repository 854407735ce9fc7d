import json
from dataclasses import dataclass

import pytest

from farm.cli import main
from tests.model_zoo.conftest import hub, own_environment, pauses

__all__ = ["hub", "own_environment", "pauses"]


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def farm(capsys):
    def call(*arguments):
        return Outcome(main(list(map(str, arguments))), *capsys.readouterr())

    return call

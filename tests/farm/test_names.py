"""The names that reports print, as arguments."""

import json
from pathlib import Path

import pytest

from farm.commands.names import model_named, revision_named
from farm.config import Config
from tests.diagnose.repository import git, make_history
from tests.farm.harness import write_model
from tests.reports.simulation import row


def load(cli, *rows):
    Path("rows.json").write_text(json.dumps(rows))
    assert cli("import", "rows.json").code == 0


def test_a_model_is_found_by_its_name_unless_a_file_has_that_name(cli, tmp_path):
    moved = write_model(tmp_path / "new/model.onnx")
    load(cli, row(0, "net", source="/gone.onnx"), row(1, "net", source=str(moved)))
    assert (
        json.loads(cli("verify", "net", "--target", "ref", "--format", "json").out)["model"]
        == "net"
    )
    here = write_model(tmp_path / "net/model.onnx")
    assert model_named("net", Config()).path == str(here)


@pytest.mark.parametrize("typed", ["n0", "swept-only", "COMMIT+"])
def test_a_run_a_swept_branch_and_a_marked_commit_name_a_commit(cli, tmp_path, typed):
    first, _ = make_history("", "")
    load(cli, row(0, commit=first, branch="swept-only"))
    revision = revision_named(typed.replace("COMMIT", first[:12]), Config(), [tmp_path])
    assert git("rev-parse", revision) == first

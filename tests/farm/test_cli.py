import os
import subprocess
import sys

import pytest

from farm.cli import COMMANDS
from farm.provenance import revision_of
from tests.environment import ROOT
from tests.farm.harness import free_port


def test_help_imports_nothing_heavy():
    code = "import sys, farm.cli; farm.cli.main(['--help']); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert set(COMMANDS) <= set(printed)
    assert not {"numpy", "onnx", "pandas", "ray", "rich", "sqlalchemy"} & set(printed)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(cli, command):
    printed = cli(command, "--help")
    assert (printed.code, printed.out.split()[:3]) == (0, ["Usage:", "farm", command])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("swep", "No such command"),
        ("sweep --tagret cpu", "--tagret"),
        ("sweep --target tpu", "tpu"),
        ("sweep --target ref --engine onnxruntime", "unknown target 'ref'"),
        ("sweep --precision fp64", "--precision cannot be"),
        ("sweep --timeout soon", "--timeout cannot be 'soon'"),
        ("sweep --memory lots", "--memory cannot be 'lots'"),
        ("sweep --workers 0", "--workers cannot be '0'"),
        ("sweep --engine no_such_engine", "cannot find the engine"),
        ("sweep --name nothing", "the filters leave none"),
        ("sweep --config missing.toml", "cannot read missing.toml"),
        ("sweep --db ftp://x/y", "ftp://"),
        ("sweep --db no/folder/x.db", "there is no folder"),
        ("sweep --db junk", "not a database"),
        ("sweep --resume", "there is no database"),
        ("results", "there is no database"),
        ("results --format xml", "xml"),
        ("import missing.json", "cannot read missing.json"),
        ("rerun", "--regressed"),
        ("zoo", "see `farm zoo --help`"),
        ("sweep --cache junk", "cannot write the cache"),
        ("node start", "give --head"),
        ("node start --address 127.0.0.1:PORT", "no cluster answers"),
        ("sweep --address 127.0.0.1:PORT", "no cluster answers"),
        ("sweep --address ray://127.0.0.1:PORT", "is not HOST:PORT"),
    ],
)
def test_wrong_usage_is_one_line_and_exit_2(cli, tmp_path, arguments, cause):
    (tmp_path / "junk").write_text("not what SQLite wrote")
    printed = cli(*arguments.replace("PORT", str(free_port())).split())
    assert (printed.code, printed.out, printed.err.count("\n")) == (2, "", 1)
    assert cause in printed.err


GATE = """
import sys, farm.cli, farm.errors, farm.provenance
def gate():
    print("x" * 100_000)
    raise farm.errors.GateFailed("it got worse")
farm.provenance.package_version = gate
sys.exit(farm.cli.main(["--version"]))
"""


@pytest.mark.parametrize(("arguments", "code"), [(("-m", "farm", "-h"), 0), (("-c", GATE), 1)])
def test_a_reader_that_leaves_does_not_change_the_exit_code(arguments, code):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as gone:
        command = [sys.executable, *arguments]
        assert subprocess.call(command, cwd=ROOT, stdout=gone, stderr=gone) == code


def test_output_that_does_not_fit_its_disk_is_one_line_and_exit_3():
    command = ["sh", "-c", '"$0" -m farm --version > /dev/full', sys.executable]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (3, 1)
    assert "cannot write the output" in done.stderr


def test_the_commit_is_that_of_the_checkout_which_tracks_the_code(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=t", "-c", "user.email=t@example.org"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    tracked, installed = tmp_path / "engine.py", tmp_path / "installed.py"
    tracked.touch()
    installed.touch()
    git("init", "-q")
    git("add", "engine.py")
    git("commit", "-qm", "first")
    head = git("rev-parse", "HEAD").strip()
    assert vars(revision_of(tracked, "engine")) == {"commit": head, "dirty": False}
    tracked.write_text("changed")
    assert revision_of(tracked, "engine").dirty
    assert revision_of(installed, "pytest").commit == f"v{pytest.__version__}"

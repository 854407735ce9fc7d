"""`farm runs delete` and `farm runs prune`."""

import json

import pytest

from tests.reports.simulation import night, row, verdicts


def test_runs_are_deleted_with_their_reruns_unless_it_is_a_dry_run(farm):
    farm.load(verdicts("PFP"), [row(3, rerun_of="n1")])
    assert "Would delete 2 runs" in farm("runs", "delete", "n1", "--dry-run")
    assert "no run 'n9'" in farm("runs", "delete", "n0", "n9", code=2)
    farm("runs", "delete", "n1")
    assert [each["run"] for each in farm.json("results", "--all")] == ["n0", "n2"]


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        (["--before", "n2"], "2345"),
        (["--before", night(4).isoformat(), "--keep", "2"], "2345"),
        (["--keep", "1"], "45"),
        (["--keep", "0", "--branch", "topic"], "024"),
    ],
)
def test_prune_deletes_old_runs(two_branches, flags, left):
    two_branches("runs", "prune", *flags)
    assert "".join(each["run"][1] for each in two_branches.json("runs")) == left


def test_a_database_named_before_the_subcommand_is_the_one_that_changes(farm):
    farm.load(verdicts("PP"))
    farm("import", "rows.json", "--db", "other.db")
    farm("runs", "--db", "other.db", "delete", "n0")
    counts = [
        len(json.loads(farm("runs", *db, "--format", "json"))) for db in ([], ["--db", "other.db"])
    ]
    assert counts == [2, 1]

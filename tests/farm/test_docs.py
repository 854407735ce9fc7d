"""The examples in docs/ work as they are written."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa

from farm.store import schema
from farm.store.database import Database
from tests.environment import ROOT
from tests.farm.harness import write_model
from tests.reports.simulation import failure, row


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / "docs" / page).read_text(), re.M | re.S)
    return [(language, text) for language, text in found if language in languages]


@pytest.fixture
def load(cli):
    def load(database):
        kernels = [{"name": "k", "kind": "conv", "ms": 2, "launches": 1, "nodes": []}]
        rows = [
            row(0, "resnet50", precision="fp16", latency_ms=3, kernel_times=kernels),
            row(1, "resnet50", precision="fp16", latency_ms=4, kernel_times=kernels),
            row(1, "other", **failure()),
        ]
        Path("rows.json").write_text(json.dumps(rows))
        assert cli("import", "rows.json", "--db", database).code == 0

    return load


def test_the_sql_examples(load, database):
    load(database)
    opened = Database(database, create=False)
    with opened.reading() as connection:
        rates, latencies = (
            connection.execute(sa.text(text)).all() for _, text in blocks("results.md", "sql")
        )
    opened.close()
    assert rates == [("n0", 100), ("n1", 50)]
    assert latencies == [("c0ffee0", 3), ("c0ffee1", 4)]


def test_the_pandas_example(load):
    load("farm.db")
    ((_, text),) = blocks("results.md", "python")
    exec(text, names := {})
    assert names["latency"]["resnet50"].to_dict() == {"n0": 3, "n1": 4}
    assert names["by_kind"].to_dict() == {"conv": 4}


def test_every_table_and_column_is_documented():
    named = set(re.findall(r"`(\w+)`", (ROOT / "docs/results.md").read_text()))
    tables = schema.metadata.tables.values()
    assert {each.name for table in tables for each in (table, *table.c)} - named == set()


@pytest.mark.slow
def test_the_smallest_engine(farm):
    ((_, text),) = blocks("engines.md", "python")
    (farm.folder / "mine.py").write_text(text)
    write_model(farm.folder / "open.onnx", shape=("N", 16))
    write_model(farm.folder / "fixed.onnx")
    flags = ("--engine", "mine.py,onnxruntime", "--batch", "1,4", "--precision", "fp32")
    printed = farm.run("sweep", "open.onnx", "fixed.onnx", *flags).out()
    assert "6 of 6 jobs passed" in printed
    assert "1 model with a fixed batch size ran only once: fixed (batch 2)" in printed
    assert [(r["model"], r["engine"], r["batch"]) for r in farm.query("results")] == [
        (model, engine, batch)
        for model, batches in (("fixed", [2]), ("open", [1, 4]))
        for engine in ("mine", "onnxruntime")
        for batch in batches
    ]


@pytest.mark.slow
def test_the_tutorial(farm, tmp_path_factory):
    """Each command exits as its comment says, and prints the lines that the page shows."""
    script = [f'farm() {{ "{sys.executable}" -Pm farm "$@"; }}', "set -e"]
    expected = []
    for language, text in blocks("tutorial.md", "sh", "text"):
        if language == "text":
            expected += text.splitlines()
        else:
            script.append(re.sub(r"(.*?) +# exits 1", r"\1 && exit 9 || test $? = 1", text))
    identity = {"NAME": "test", "EMAIL": "test@example.invalid"}
    environment = farm.environment | {
        "TMPDIR": str(tmp_path_factory.mktemp("t")),
        "PATH": f"{Path(sys.executable).parent}:{farm.environment['PATH']}",
        **{f"GIT_{who}_{k}": v for who in ("AUTHOR", "COMMITTER") for k, v in identity.items()},
    }
    done = subprocess.run(
        ["bash", "-c", "\n".join(script)], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    printed = (" ".join(line.split()) for line in done.stdout.splitlines())
    for line in expected:
        pattern = re.escape(" ".join(line.split())).replace(r"\.\.\.", ".*")
        assert any(re.fullmatch(pattern, each) for each in printed), f"{line}\n{done.stdout}"

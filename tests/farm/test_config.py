import json

import pytest

from farm.config import load_config, parse_config
from farm.errors import UsageError
from farm.results import Status
from farm.store import Store
from farm.sweep import plan
from tests.farm.harness import write_model
from tests.farm.test_store import result, run

SETTINGS = """\
version = 1
db = "results/nightly.db"
sources = ["models", "zoo:validated"]
precision = "FP16"
timeout = "10m"
max-size = "1G"

[models.yolo]
timeout = 30
shapes = { image = "1x3x416x416" }
tolerance = { fp16 = 0.05 }

[models."y*"]
timeout = "1h"
tolerance = 0.01
ranges = { image = [0, 255] }
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "farm.toml").write_text(SETTINGS, encoding, newline="\r\n")
    config = load_config(tmp_path / "farm.toml")
    assert config.db == str(tmp_path / "results/nightly.db")
    assert config.sources == (str(tmp_path / "models"), "zoo:validated")
    assert (config.precision, config.model("other").timeout) == (("fp16",), 600)
    yolo = config.model("yolo")
    assert (yolo.timeout, yolo.tolerance) == (30, {"fp32": 0.01, "fp16": 0.05, "bf16": 0.01})
    assert (yolo.shapes, yolo.ranges) == (({"image": (1, 3, 416, 416)},), {"image": (0, 255)})
    assert config.with_flags({"timeout": "5", "memory": None}).model("other").timeout == 5


def test_only_the_paths_that_a_file_gives_are_relative_to_it(tmp_path):
    (path := tmp_path / "farm.toml").write_text('engine = "mine.py:Backend"\nsources = "@list"')
    config = load_config(path)
    assert (config.db, config.sources) == ("farm.db", (f"@{tmp_path}/list",))
    assert config.engine == (f"{tmp_path}/mine.py:Backend",)
    path.write_text('db = "sqlite:///night.db"')
    assert load_config(path).db == f"sqlite:///{tmp_path}/night.db"


@pytest.mark.parametrize(
    ("given", "seconds"), [(90, 90), ("0.5s", 0.5), ("15 min", 900), ("1h30m", 5400)]
)
def test_durations(given, seconds):
    assert parse_config({"timeout": given}).timeout == seconds


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("timout = 3", "unknown key timout; did you mean timeout?"),
        ("[model.a]\ntimeout = 3", "unknown key model; did you mean models?"),
        ("[models.a]\ntolerence = 1", 'models."a".tolerence; did you mean tolerance?'),
        ("timeout = -1", "timeout cannot be -1"),
        ('timeout = "0m"', "a time above 0"),
        ('timeout = "500ms"', "a time above 0"),
        ("workers = true", "workers cannot be True"),
        ("memory = 8", "with its unit"),
        ('precision = ["fp8"]', "choose from fp32, fp16"),
        ('[models.a]\nshapes = { x = [1, "n"] }', "write a shape as"),
        ("[models.a]\nranges = { x = [9, 1] }", "[least, greatest]"),
        ("models = 3", '[models."NAME"]'),
        ("version = 2", "reads version 1"),
        ("target = cpu", "line 1"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, cause):
    (tmp_path / "farm.toml").write_text(text + "\n")
    with pytest.raises(UsageError, match=r"farm\.toml") as raised:
        load_config(tmp_path / "farm.toml")
    assert cause in str(raised.value)


def test_models_that_took_long_go_first_with_their_own_settings(tmp_path):
    sources = [str(write_model(tmp_path / f"{name}.onnx")) for name in "abc"]
    config = parse_config({"sources": sources, "models": {"b": {"tolerance": {"fp16": 0.5}}}})
    history = {
        ("b", "fp32", "compiler", 1): (Status.PASS, 60.0),
        ("c", "fp16", "compiler", 1): (Status.PASS, 5.0),
    }
    jobs = plan.plan_jobs(config, plan.select_models(config), history)
    assert "".join(job.model.name for job in jobs) == "bbccaa"
    assert [job.tolerance for job in jobs[:3]] == [None, 0.5, None]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ((), "abc"),
        (("--name", "a,b", "--exclude", "b"), "a"),
        (("--last-status", "failed"), "b"),
        (("--last-status", "pass,new"), "ac"),
        (("--last-status", "failed", "--batch", "16"), "b"),
        (("--last-status", "new", "--batch", "16"), "ac"),
    ],
)
def test_a_dry_run_counts_what_the_filters_leave(cli, tmp_path, flags, expected):
    for name in "abc":
        write_model(tmp_path / f"models/{name}.onnx")
    with Store.open("farm.db") as store:
        store.import_runs([(run("old", -1), [result("a", Status.CRASH), result("b")])])
        fixed = result("b", Status.OOM, fixed_batch=True)
        store.import_runs([(run("new"), [result("a"), fixed])])
    printed = cli("sweep", "models", "--precision", "fp32", "--dry-run", "--format", "json", *flags)
    planned = json.loads(printed.out)
    assert "".join(model["name"] for model in planned["models"]) == expected
    assert (planned["jobs"], planned["download_bytes"]) == (len(expected), 0)
    assert planned["models"][0]["bytes"] == (tmp_path / "models/a.onnx").stat().st_size


def test_a_dry_run_names_the_paths_that_are_missing(cli, tmp_path):
    printed = cli("sweep", write_model(tmp_path / "here.onnx"), "gone.onnx", "--dry-run")
    assert (printed.code, printed.err) == (0, f"These do not exist: {tmp_path}/gone.onnx\n")


def test_resuming_says_which_flags_it_does_not_heed(cli):
    options = {"timeout": 60.0, "precision": ["fp32"], "target": "cpu"}
    with Store.open("farm.db") as store:
        store.start_run(run(options=options), [])
    same = ("--timeout", "1m", "--target", "auto", "--workers", "3")
    assert "ignored" not in cli("sweep", "--resume", *same).err
    printed = cli("sweep", "--resume", "--timeout", "5", "--precision", "fp16")
    assert "ignored: --precision, --timeout" in printed.err

"""Published models, swept by the real command on the CPU at both precisions."""

import json
import subprocess
import sys

import pytest

import model_zoo
from tests.environment import need, zoo_data
from tests.hub import serve_hub

pytestmark = pytest.mark.slow

MINILM = "hf:Xenova/all-MiniLM-L6-v2/onnx/model.onnx"


def sweep(*arguments):
    command = [sys.executable, "-m", "farm", "sweep", *arguments, "--target=cpu", "--format=json"]
    return json.loads(subprocess.check_output(command))


def assert_all_pass(rows, models):
    assert [(r["model"], r["precision"], r["message"]) for r in rows if r["status"] != "pass"] == []
    assert len({(row["model"], row["precision"]) for row in rows}) == len(rows) == 2 * models


def test_the_zoos_float_models_are_pulled_from_a_hub_and_pass(monkeypatch):
    with serve_hub({model_zoo.ZOO_REPO: zoo_data("mirror")}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        rows = sweep("zoo:all", "--exclude", "*-int8,*-qdq,resnet-preproc*")
    assert_all_pass(rows, models=9)
    assert len(hub.downloads(".onnx")) == 9
    assert not any(row["weak_reference"] for row in rows)


def test_models_pass_against_the_zoos_own_outputs():
    rows = sweep(zoo_data("with-data/mnist-8"), zoo_data("with-data/super-resolution-10"))
    assert_all_pass(rows, models=2)
    assert {row["reference"] for row in rows} == {"stored"}


def test_a_model_with_no_metadata_passes_at_three_shapes():
    need(model_zoo.resolve_one(MINILM).files, "the Hugging Face hub")
    rows = sweep(MINILM)
    assert_all_pass(rows, models=1)
    assert all(len(row["checked_shapes"]) == 3 and row["recompiles"] == 0 for row in rows)

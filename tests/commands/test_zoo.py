import json

import pytest

from model_zoo import Cache, Settings
from tests.hub import Fault
from tests.model_zoo.samples import fetched, save


def listed(farm, *flags):
    return [row["name"] for row in farm("zoo", "list", "--format", "json", *flags).json]


def test_list_filters_and_downloads_no_model(farm, hub):
    assert len(listed(farm)) == 4
    assert listed(farm, "--tag", "validated", "--min-opset", "8") == ["relu-12"]
    assert "4 models" in farm("zoo", "list").out
    assert not hub.downloads(".onnx")


def test_pull_makes_models_available_offline_until_they_are_pruned(farm, hub):
    assert farm("zoo", "pull", "zoo:validated").code == 0
    hub.requests.clear()
    assert listed(farm, "--offline", "--cached") == ["negate-7-int8", "relu-12"]
    assert not hub.requests
    assert farm("zoo", "prune", "--unused-days", "1").out.startswith("freed 0 B")
    used = sum(entry.size for entry in Cache(Settings()).entries())
    assert farm("zoo", "prune", "--cache-limit", used - 1).code == 0
    assert len(listed(farm, "--cached")) == 1
    assert farm("zoo", "prune", "--all").code == 0
    assert listed(farm, "--cached") == []


def test_pull_goes_on_past_a_failure_and_exits_3(farm, hub):
    hub.faults.append(Fault("negate", 500, times=99))
    outcome = farm("zoo", "pull", "zoo:all")
    assert (outcome.code, "1 of 4 models" in outcome.err) == (3, True)
    assert len(listed(farm, "--cached")) == 3


def test_pull_refuses_more_than_the_cache_can_hold(farm, hub):
    outcome = farm("zoo", "pull", "zoo:all", "--cache-limit", "100")
    assert (outcome.code, "raise --cache-limit" in outcome.err) == (2, True)
    assert not hub.downloads(".onnx")


def test_list_by_last_status(farm, hub, tmp_path):
    (tmp_path / "rows.csv").write_text(
        "run,started,commit,hardware,model,target,precision,status,stage,category,message,"
        "compile_s,latency_ms,rel_error\n"
        "r,2026-01-01T00:00:00Z,c,h,relu-12,cpu,fp32,crash,run,crash,signal 11,,,\n"
    )
    assert farm("import", "rows.csv").code == 0
    assert listed(farm, "--last-status", "failed") == ["relu-12"]


def test_a_hub_that_is_down_is_one_line_and_exit_3(farm, hub):
    hub.faults.append(Fault("/tree/", 503, times=99))
    outcome = farm("zoo", "list")
    assert (outcome.code, outcome.err.count("\n"), "503" in outcome.err) == (3, 1, True)


@pytest.mark.parametrize("tarballs", [False, True])
@pytest.mark.parametrize("manifest", [False, True])
@pytest.mark.parametrize("stats", [False, True])
def test_a_copy_of_the_zoo_needs_only_its_onnx_files(
    farm, hub, tmp_path, tarballs, manifest, stats
):
    zoo, relu = tmp_path / "zoo", "validated/vision/relu/model/relu-12"
    if not tarballs:
        (zoo / f"{relu}.tar.gz").unlink()
    if manifest:
        entry = {"model_path": f"{relu}.onnx", "metadata": {"tags": ["activation"]}}
        (zoo / "ONNX_HUB_MANIFEST.json").write_text(json.dumps([entry]))
    net = zoo / "Computer_Vision/net_Opset16_timm/net_Opset16.onnx"
    save(net, "(float[N, 3] x) => (float[N, 3] y) { y = Relu(x) }")
    if stats:
        net.with_name("turnkey_stats.yaml").write_text("onnx_input_dimensions: {x: [7, 3]}")

    row = farm("zoo", "list", "zoo:relu-12", "--format", "json").json[0]
    assert (row["opset"], row["test_data"]) == (12, tarballs)
    assert ("activation" in row["tags"]) == manifest
    assert f"{int(tarballs)} with stored test data" in farm("zoo", "list").out
    assert fetched("zoo:net_Opset16_timm").shapes == ({"x": (7, 3)} if stats else {})
    for name, stored in (("relu-12", tarballs), ("net_Opset16_timm", False)):
        row = farm("verify", f"zoo:{name}", "--target", "ref", "--format", "json").json
        assert (row["status"], row["reference"]) == ("pass", "stored" if stored else "onnxruntime")

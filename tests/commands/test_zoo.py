from model_zoo import Cache, Settings
from tests.hub import Fault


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

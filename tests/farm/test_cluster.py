import ast
import inspect
import re
import secrets
import shutil
import subprocess
import sys

import pytest

from farm.cluster.pool import is_named
from farm.cluster.scaling import FIXED_SIZE_LABEL, scale_timeout
from tests.environment import ROOT
from tests.farm.harness import (
    FAULTY,
    WITH_FAULTY,
    free_port,
    marked_processes,
    wait_for,
    write_model,
)


def test_the_method_that_holds_rays_metadata_probe_is_still_the_one_replaced():
    from farm.cluster import quiet

    source = ast.parse(inspect.getsource(inspect.getmodule(quiet.Node)))
    callers = {
        function.name
        for function in ast.walk(source)
        if isinstance(function, ast.FunctionDef)
        and "services.start_api_server(" in ast.unparse(function)
    }
    assert callers == {"start_api_server"}


def test_only_the_cluster_package_imports_ray():
    importers = {
        path.parent.relative_to(ROOT).as_posix()
        for package in ("farm", "compiler", "model_zoo", "reports", "benchmarks")
        for path in (ROOT / package).rglob("*.py")
        if re.search(r"^\s*(import|from) ray\b", path.read_text(), re.MULTILINE)
    }
    assert importers == {"farm/cluster"}


RAY_THAT_TIMES_OUT = """
import sys
from farm import cli
from farm.cluster import quiet

def time_out(*_, **__):
    raise Exception("The current node timed out during startup.")

quiet.ray.init = quiet.Node.__init__ = time_out
sys.exit(cli.main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("command", ["sweep m.onnx", "node start --head --port {port}"])
def test_a_ray_that_times_out_as_it_starts_costs_one_line(farm, command):
    write_model(farm.folder / "m.onnx")
    done = subprocess.run(
        [sys.executable, "-c", RAY_THAT_TIMES_OUT, *command.format(port=free_port()).split()],
        cwd=farm.folder,
        env=farm.environment,
        capture_output=True,
        text=True,
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 3
    assert "timed out during startup" in line


def signed_copy(code):
    """A copy of the farm, which names its hardware `shipped`."""
    for package in ("farm", "compiler", "kernels", "model_zoo", "reports"):
        shutil.copytree(ROOT / package, code / package)
    with (code / "farm/engines/interface.py").open("a") as source:
        source.write("def processor_name(): return 'shipped'\n")
    return code


@pytest.mark.slow
def test_workers_on_this_machine_run_the_drivers_code_and_not_the_installed(farm):
    model, code = write_model(farm.folder / "m.onnx"), signed_copy(farm.folder / "driver")
    (row,) = farm.json("sweep", model, *WITH_FAULTY, PYTHONPATH=str(code))
    assert (row["status"], row["hardware"]) == ("pass", "shipped")


@pytest.mark.slow
def test_a_cluster_runs_the_drivers_code_and_sets_a_broken_node_aside(farm):
    for number in range(30):
        write_model(farm.folder / f"models/m{number}.onnx", fault="dawdle")
    head = farm.head("--host", "127.0.0.2")
    farm.node("--address", head.address, "--host", "127.0.0.3", BROKEN_NODE="1")

    code = signed_copy(farm.folder / "driver")
    shutil.copy(FAULTY, code)
    (farm.folder / "model_zoo.py").write_text("raise ImportError('a stale checkout')")
    sweep = ("sweep", "models", "--address", head.address, "--precision", "fp32")
    sweep += ("--engine", code / "faulty_engine.py", "--commit", "c0ffee")

    rows = farm.json(*sweep, PYTHONPATH=str(code))
    assert [(row["status"], row["hardware"]) for row in rows] == [("pass", "shipped")] * 30
    assert "is set aside: it fails jobs that pass elsewhere" in farm.started[-1].err()

    assert "needs a GPU" in farm.run(*sweep, "--target", "hip", code=2).err()
    refused = farm.run(*sweep, RAY_AUTH_TOKEN=secrets.token_hex(32), code=2)
    assert "no valid token" in refused.err()
    assert len(farm.query("runs")) == 1


@pytest.mark.slow
def test_a_sweep_that_loses_its_own_node_exits_3_and_says_how_to_go_on(farm):
    write_model(farm.folder / "m.onnx", fault="gated")
    driver = farm.start("sweep", "m.onnx", "--run", "night", *WITH_FAULTY)
    wait_for(lambda: "Run night" in driver.err(), "the run to start")
    next(p for p in marked_processes(farm.mark) if p.name() == "raylet").kill()
    assert driver.wait(timeout=200) == 3
    assert "`farm sweep --resume --run night` finishes the run" in driver.err()
    farm.assert_no_process_is_left()


@pytest.mark.parametrize(
    ("setting", "labels", "seconds"),
    [(None, {}, 600), (None, {FIXED_SIZE_LABEL: "true"}, 0), (5, {FIXED_SIZE_LABEL: "true"}, 5)],
)
def test_only_a_cluster_that_may_grow_is_waited_for(setting, labels, seconds):
    assert scale_timeout(setting, [{"Labels": {}}, {"Labels": labels}]) == seconds


# What an autoscaler sees: the resources that waiting tasks ask for.
SHOW_DEMAND = """
import sys
from farm.cluster import quiet
from ray._raylet import GcsClient
from ray.autoscaler.v2.sdk import get_cluster_resource_state
for each in get_cluster_resource_state(GcsClient(sys.argv[1])).pending_resource_requests:
    print(each.count, sorted(each.request.resources_bundle.items()))
"""


@pytest.mark.slow
def test_a_sweep_asks_an_empty_cluster_for_nodes_and_waits_up_to_a_limit(farm):
    for name in "ab":
        write_model(farm.folder / f"models/{name}.onnx")
    head = farm.head(cores=0)
    sweep = ("sweep", "models", "--address", head.address, *WITH_FAULTY)

    def demand():
        command = [sys.executable, "-c", SHOW_DEMAND, head.address]
        environment = farm.environment | {"RAY_AUTH_MODE": "token"}
        return subprocess.check_output(command, env=environment, text=True).strip()

    refused = farm.run(*sweep, "--target", "hip", "--scale-timeout", 1, code=2)
    assert "needs a GPU, which no node has after 1 s" in refused.err()

    killed = farm.start(*sweep, "--target", "hip", "--scale-timeout", "5m", "--workers", 8)
    wait_for(lambda: demand() == "2 [('CPU', 1.0), ('GPU', 1.0)]", "a request for each job")
    killed.kill()
    wait_for(lambda: not demand(), "the request to end with its sweep")

    driver = farm.start(*sweep, "--scale-timeout", "5m")
    wait_for(lambda: "Waiting up to 300 s" in driver.err(), "the sweep to wait")
    farm.node("--address", head.address)
    assert driver.wait(timeout=200) == 0, driver.err()
    assert [row["status"] for row in farm.query("results")] == ["pass"] * 2


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [("AMD Radeon Graphics", True), ("*gfx1201*", True), ("*96 CUs)", False), ("AMD", False)],
)
def test_an_amd_card_is_chosen_by_its_name_or_by_its_details(pattern, matches):
    assert is_named("AMD Radeon Graphics (gfx1201, 64 CUs)", pattern) == matches

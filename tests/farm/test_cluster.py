import ast
import inspect
import re
import secrets
import shutil

import pytest

from farm.cluster import environment
from tests.environment import ROOT
from tests.farm.harness import FAULTY, WITH_FAULTY, marked_processes, wait_for, write_model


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


@pytest.fixture
def amd_machine(tmp_path, monkeypatch):
    """A processor, and three cards of which this container has two."""
    for name in ("HIP", "CUDA", "ROCR"):
        monkeypatch.setenv(f"{name}_VISIBLE_DEVICES", "")
        monkeypatch.delenv(f"{name}_VISIBLE_DEVICES")
    for number, (simds, minor) in enumerate([(0, 0), (1216, 128), (1216, 129), (1216, 130)]):
        node = tmp_path / f"sys/class/kfd/kfd/topology/nodes/{number}"
        node.mkdir(parents=True)
        (node / "properties").write_text(f"simd_count {simds}\ndrm_render_minor {minor}\n")
    (tmp_path / "dev/dri").mkdir(parents=True)
    for minor in (128, 130):
        (tmp_path / f"dev/dri/renderD{minor}").touch()
    return tmp_path


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["0", "1"]),
        ({"HIP_VISIBLE_DEVICES": "1"}, ["1"]),
        ({"HIP_VISIBLE_DEVICES": ""}, []),
        ({"ROCR_VISIBLE_DEVICES": "GPU-4f2a"}, ["0"]),
    ],
)
def test_amd_gpus_are_found_without_amds_python_package(
    amd_machine, monkeypatch, variables, expected
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    environment.prepare()
    assert environment.amd_gpus(amd_machine) == expected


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
    sweep = ("sweep", "models", "--address", head.address, *WITH_FAULTY)
    sweep += ("--engine", code / "faulty_engine.py")

    rows = farm.json(*sweep, PYTHONPATH=str(code))
    assert [(row["status"], row["hardware"]) for row in rows] == [("pass", "shipped")] * 30
    assert "is set aside: it fails jobs that pass elsewhere" in farm.started[-1].err()

    assert "needs a GPU" in farm.run(*sweep, "--target", "hip", code=2).err()
    refused = farm.run(*sweep, RAY_AUTH_TOKEN=secrets.token_hex(32), code=2)
    assert "no valid token" in refused.err()
    assert len(farm.json("runs")) == 1


@pytest.mark.slow
def test_a_sweep_that_loses_its_own_node_exits_3_and_says_how_to_go_on(farm):
    write_model(farm.folder / "m.onnx", fault="gated")
    driver = farm.start("sweep", "m.onnx", "--run", "night", *WITH_FAULTY)
    wait_for(lambda: "Run night" in driver.err(), "the run to start")
    next(p for p in marked_processes(farm.mark) if p.name() == "raylet").kill()
    assert driver.wait(timeout=200) == 3
    assert "`farm sweep --resume --run night` finishes the run" in driver.err()
    farm.assert_no_process_is_left()

"""`farm` on an AMD GPU: the real hip-python and hipRTC, over the stand-in for the runtime."""

import onnx
import pytest

from farm.doctor.cases import attention
from tests.compiler.gpus import standin
from tests.environment import zoo_data
from tests.farm.harness import write_model
from tests.marks import quick_then_slow


@pytest.fixture(scope="module")
def rocm(tmp_path_factory):
    return standin.install(tmp_path_factory.mktemp("rocm"))


@pytest.fixture
def models(tmp_path):
    write_model(tmp_path / "models/plain.onnx", "Neg", "Exp")
    write_model(tmp_path / "models/softmax.onnx", "Softmax", shape=(4, 300))
    return tmp_path / "models"


def sweep(farm, *sources, precision="fp32", **environment):
    farm.run("sweep", *sources, "--target", "hip", "--precision", precision, **environment)
    return {(row["model"], row["precision"]): row for row in farm.query("results")}


def test_a_sweep_passes_and_out_of_memory_and_a_fault_are_results(farm, rocm, models):
    write_model(models / "large.onnx", "Neg", shape=(1000, 1000))
    rows = sweep(farm, models, **rocm, STANDIN_MEMORY="1000000", STANDIN_FAULT="reduce")
    plain, large, faulty = (rows[name, "fp32"] for name in ("plain", "large", "softmax"))
    assert (plain["status"], plain["target"]) == ("pass", "hip")
    assert plain["hardware"] == "Stand-in gfx942 (simulated) (gfx942, 8 CUs)"
    assert plain["toolchain"].startswith("hipRTC")
    assert (large["status"], large["category"], large["stage"]) == ("oom", "oom", "run")
    assert (faulty["status"], faulty["category"], faulty["stage"]) == ("crash", "device", "run")
    assert "Memory access fault by GPU" in faulty["message"]


@pytest.mark.slow
def test_a_fault_that_the_runtime_returns_is_a_device_error(farm, rocm, models):
    rows = sweep(farm, models, **rocm, STANDIN_FAULT="reduce", HIP_SKIP_ABORT_ON_GPU_ERROR="1")
    faulty = rows["softmax", "fp32"]
    assert (faulty["status"], faulty["category"], faulty["stage"]) == ("error", "device", "run")
    assert "hipErrorIllegalAddress" in faulty["message"]
    assert rows["plain", "fp32"]["status"] == "pass"


@pytest.mark.slow
def test_matrix_kernels_pass_a_sweep_at_both_precisions(farm, rocm, tmp_path):
    onnx.save(attention().model, tmp_path / "attention.onnx")
    sources = (zoo_data("with-data/mnist-8"), tmp_path / "attention.onnx")
    rows = sweep(farm, *sources, precision="fp32,fp16", **rocm)
    assert [row["status"] for row in rows.values()] == ["pass"] * 4


UNUSABLE = {
    "no library": ({"ROCM_PATH": "/no/such/rocm"}, "cannot load the HIP runtime"),
    "no device": ({"STANDIN_CARDS": ""}, "HIP finds no AMD GPU"),
    "unknown card": ({"STANDIN_CARDS": "gfx803"}, "is gfx803; supported are"),
}


@pytest.mark.parametrize("trouble", quick_then_slow(UNUSABLE, 1))
def test_an_unusable_gpu_is_one_clear_line(farm, rocm, models, trouble):
    environment, words = UNUSABLE[trouble]
    arguments = ("run", models / "plain.onnx", "--target", "hip")
    (line,) = farm.run(*arguments, code=2, **rocm | environment).err().splitlines()
    assert words in line


@pytest.mark.slow
def test_a_sweep_does_not_start_on_an_unusable_gpu(farm, rocm, models):
    environment, words = UNUSABLE["no device"]
    process = farm.run("sweep", models, "--target", "hip", code=2, **rocm | environment)
    assert words in process.err().splitlines()[-1]


# Enough of AMD's package for Ray to count three cards, and so to set HIP's variable.
AMDSMI = """
from unittest.mock import Mock
amdsmi_get_processor_handles = lambda: [0, 1, 2]
AmdSmiException = AmdSmiLibraryException = RuntimeError
def __getattr__(name): return Mock()
"""


@pytest.mark.slow
@pytest.mark.parametrize("with_amdsmi", [False, True])
def test_each_job_sees_only_its_own_card(farm, rocm, models, tmp_path, with_amdsmi):
    cards = {"STANDIN_CARDS": "gfx90a,gfx942,gfx1100", "HIP_VISIBLE_DEVICES": "2,1"}
    if with_amdsmi:
        (tmp_path / "amdsmi.py").write_text(AMDSMI)
        cards["PYTHONPATH"] = f"{tmp_path}:{farm.environment['PYTHONPATH']}"
    head = farm.head("--gpus", 2, cores=2, **rocm | cards)
    farm.run("sweep", models, "--target", "hip", "--address", head.address, **rocm)
    rows = farm.query("results")
    assert {row["status"] for row in rows} == {"pass"}
    assert {row["hardware"].split()[1] for row in rows} == {"gfx942", "gfx1100"}

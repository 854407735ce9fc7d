"""Whole models on each card: run on the simulator, and built by the real compilers."""

import dataclasses
import os
from pathlib import Path

import pytest

import compiler
import model_zoo
from compiler.runtime import sim
from farm import verdicts
from farm.doctor import selftest
from farm.doctor.cases import CASES, attention, convolution, large_gemms, matmul
from farm.doctor.findings import State
from tests.compiler.checks import every_candidate
from tests.compiler.gpus.kernels import AMD
from tests.compiler.gpus.matrix import PRECISIONS, has_matrix_cores, inspect
from tests.compiler.gpus.toolchains import real_toolchain
from tests.environment import need, zoo_data
from tests.marks import quick_then_slow

REPLICAS = ("resnet50", "mobilenet-v2", "vit-base", "bert-base", "gpt2")
TRANSFORMER = "mirror/Generative_AI/gptneox_Opset16_transformers/gptneox_Opset16.onnx"
NO_HINTS = model_zoo.InputHints()


@pytest.fixture
def settings(tmp_path):
    return model_zoo.Settings(cache=tmp_path)


def assert_passes(source, settings, architecture, precision):
    with model_zoo.fetch(model_zoo.resolve_one(str(source), settings), settings) as model:
        shapes = model_zoo.pinned_shapes(model, NO_HINTS)
        program = compiler.compile(model.path, f"sim:{architecture}", precision, shapes)
        expectation = verdicts.expect(model, settings, NO_HINTS)
        outputs = [program.run(case.feed) for case in expectation.cases]
        verdict = verdicts.judge(expectation, outputs, precision)
    assert verdict.status == "pass", verdict.message


@pytest.mark.parametrize("architecture", AMD)
def test_mnist_passes_on_the_simulator(settings, architecture):
    assert_passes(zoo_data("with-data/mnist-8"), settings, architecture, "fp16")


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("architecture", AMD)
def test_a_small_transformer_passes_on_the_simulator(settings, architecture, precision):
    assert_passes(zoo_data(TRANSFORMER), settings, architecture, precision)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [*AMD, "sm_80", "sm_90"])
def test_every_template_is_right_on_the_simulator(architecture):
    for make in CASES:
        state, detail = selftest.check(make(), f"sim:{architecture}", "fp16")
        assert state is State.OK, f"{make.__name__}: {detail}"


def test_a_kernel_is_held_to_its_own_buffers(monkeypatch):
    """Here each buffer is said to be a byte short, so the last store is out of bounds."""

    def shortened(launch, real=sim._with_extents):
        sizes, first = list(real(launch).sizes), len(launch.sizes)
        sizes[first:-1:2] = [each - 1 for each in sizes[first:-1:2]]
        return dataclasses.replace(launch, sizes=tuple(sizes))

    monkeypatch.setattr(sim, "_with_extents", shortened)
    case = CASES[0]()
    with pytest.raises(compiler.Error, match="out of bounds: it writes"):
        compiler.compile(case.model, "sim:gfx942").run(case.feed)


@pytest.mark.parametrize("precision", quick_then_slow(["fp16", "fp32"], 1))
@pytest.mark.parametrize(
    "architecture",
    quick_then_slow(["gfx942", "gfx1100", "sm_90", "gfx90a", "gfx1030", "gfx1201"], 3),
)
def test_tiled_kernels_use_the_matrix_cores_and_spill_nothing(architecture, precision):
    card = real_toolchain(architecture).architecture
    has_cores = has_matrix_cores(card, precision.replace("fp", "float"))
    for make in (matmul, convolution, attention):
        found = inspect(make().model, architecture, precision)
        assert found.problems == []
        assert found.tiled > 0
        assert (found.on_matrix_cores > 0) == has_cores


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("architecture", AMD)
def test_no_tile_that_a_card_may_be_given_spills(architecture, precision):
    real_toolchain(architecture)
    found = inspect(large_gemms().model, architecture, precision, choose=every_candidate)
    assert found.problems == []
    assert found.tiled > 8


def assert_compiles(model, shapes):
    for architecture in ("gfx942", "gfx1100"):
        real_toolchain(architecture)
        found = inspect(model, architecture, "fp16", shapes)
        assert found.problems == [], architecture
        assert found.on_matrix_cores > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "reference", model_zoo.resolve(["starter"], model_zoo.Settings()), ids=lambda each: each.name
)
def test_starter_compiles_for_amd(settings, reference):
    with model_zoo.fetch(reference, settings) as model:
        assert_compiles(model.path, None)


@pytest.mark.slow
@pytest.mark.parametrize("name", REPLICAS)
def test_the_replicas_compile_for_amd(settings, name):
    folder = Path(os.environ.get("FARM_REPLICAS", "FARM_REPLICAS"), name)
    need(folder.is_dir(), f"the replica {name} in the folder that FARM_REPLICAS names")
    with model_zoo.fetch(model_zoo.resolve_one(str(folder), settings), settings) as model:
        feed = model_zoo.sample_feed(model, NO_HINTS)
        assert_compiles(model.path, {name: array.shape for name, array in feed.items()})

"""`Options.tune`, on the simulator. Its times mean nothing, so most tests supply their own."""

import dataclasses

import pytest

import compiler
from compiler.hardware.architectures import GPUS
from compiler.toolchains import cache
from compiler.tuning import tuner
from compiler.tuning.timer import KernelTimer
from tests.compiler.checks import noise
from tests.compiler.network import Network

TUNE = compiler.Options(tune=True)


def layer(rows=3):
    net = Network()
    return net.model(net.Relu(net.linear(net.input("x", [rows, 16], width=16), 8)))


@pytest.fixture
def times(monkeypatch, tmp_path):
    """Each candidate is really run, and then takes the first time out of this list."""
    remaining, run = [], KernelTimer.microseconds

    def microseconds(timer, launches):
        assert run(timer, launches) > 0
        return remaining.pop(0)

    monkeypatch.setattr(tuner, "CANDIDATES", 2)
    monkeypatch.setattr(KernelTimer, "microseconds", microseconds)
    compiler.compile(layer(), "sim:gfx942")  # This builds the simulator in the shared cache.
    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    return remaining


def kernels(options=TUNE, rows=3, target="sim:gfx942"):
    program = compiler.compile(layer(rows), target, options=options)
    expected = compiler.compile(layer(rows), "ref").run({"x": noise(3, 16)})[0]
    assert program.run({"x": noise(3, 16)})[0] == pytest.approx(expected, abs=1e-5)
    return [each.name for each in program.kernels]


def test_the_quickest_candidate_is_built_and_is_timed_again_only_for_another_card(
    times, monkeypatch
):
    untuned = kernels(compiler.Options())
    times += [10.0, 5.0]
    tuned = kernels()
    assert tuned != untuned
    assert kernels() == tuned

    monkeypatch.setitem(GPUS, "gfx950", dataclasses.replace(GPUS["gfx942"], name="gfx950"))
    times += [10.0, 9.9]  # This gain is within noise.
    assert kernels(target="sim:gfx950") == untuned
    assert times == []


def test_a_kernel_with_open_sizes_is_left_to_the_cost_model(times):
    assert kernels(rows="rows") == kernels(compiler.Options(), rows="rows")


@pytest.mark.parametrize("target", ["cpu", "ref", "cuda:sm_90"])
def test_tuning_needs_a_gpu_to_run_on(target):
    with pytest.raises(compiler.Error, match=f"cannot tune for '{target}'"):
        compiler.compile(layer(), target, options=TUNE)

"""A few random models. `python -m tests.compiler.differential` runs any number."""

import pytest

from tests.compiler.differential.comparison import check
from tests.compiler.differential.rules import generate

SIM = "sim:gfx942"


@pytest.mark.parametrize("seed", range(100))
def test_ref_agrees_with_onnx_runtime(seed):
    check(*generate(seed), "ref")


@pytest.mark.parametrize("seed", range(100, 125))
def test_cpu_agrees_with_onnx_runtime(seed):
    check(*generate(seed), "cpu")


@pytest.mark.parametrize("seed", range(125, 131))
def test_gpu_kernels_agree_with_onnx_runtime(seed):
    check(*generate(seed), SIM)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", SIM, "sim:sm_80"])
@pytest.mark.parametrize("seed", range(131, 139))
def test_fp16_stays_within_its_rounding(seed, target):
    check(*generate(seed), target, "fp16")


def test_a_wrong_element_is_noticed():
    model, inputs, outputs = generate(0)
    spoiled = next(x for x in outputs if x.arrays[0].size)
    wrong = spoiled.arrays[0].copy()
    wrong.flat[-1] = not wrong.flat[-1]
    spoiled.arrays[0] = spoiled.shadows[0] = wrong
    with pytest.raises(AssertionError, match="is off by"):
        check(model, inputs, outputs, "ref")


def test_a_seed_always_gives_the_same_model():
    assert generate(7)[0] == generate(7)[0] != generate(8)[0]

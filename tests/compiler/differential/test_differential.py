"""A few seeds of each suite. `python -m tests.compiler.differential` runs any number."""

from dataclasses import replace

import pytest

from tests.compiler.differential.comparison import check_with_each_pass_off
from tests.compiler.differential.suites import SIM, SUITES


def check(suite, seed, target, precision="fp32"):
    return SUITES[suite].generate(seed, precision).check(target, precision)


@pytest.mark.parametrize("seed", range(100))
def test_ref_agrees_with_onnx_runtime_with_each_pass_on_and_off(seed):
    check_with_each_pass_off(SUITES["operators"].generate(seed, "fp32"), "ref", "fp32")


@pytest.mark.parametrize("seed", range(100, 125))
def test_cpu_agrees_with_onnx_runtime(seed):
    check("operators", seed, "cpu")


@pytest.mark.parametrize("seed", range(125, 131))
def test_gpu_kernels_agree_with_onnx_runtime(seed):
    check("operators", seed, SIM)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", SIM, "sim:sm_80"])
@pytest.mark.parametrize("seed", range(131, 139))
def test_fp16_stays_within_its_rounding(seed, target):
    check("operators", seed, target, "fp16")


@pytest.mark.parametrize("suite", ["operators", "ranges", "masks"])
def test_a_wrong_element_is_noticed(suite):
    case = SUITES[suite].generate(0, "fp32")
    outputs = case.outputs[0]
    at = next(i for i, each in enumerate(outputs) if each.array.size)
    wrong = outputs[at].array.copy()
    wrong.flat[-1] = not wrong.flat[-1]
    outputs[at] = replace(outputs[at], array=wrong)
    with pytest.raises(AssertionError, match="is off by"):
        case.check("ref", "fp32")


@pytest.mark.parametrize("suite", SUITES)
def test_a_seed_always_gives_the_same_model(suite):
    generate = SUITES[suite].generate
    assert generate(7, "fp32").model == generate(7, "fp16").model != generate(8, "fp32").model

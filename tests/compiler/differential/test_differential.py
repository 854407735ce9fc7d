"""A few seeds of each suite. `python -m tests.compiler.differential` runs any number."""

import itertools
from dataclasses import replace

import pytest

from tests.compiler.differential.comparison import check_with_each_pass_off
from tests.compiler.differential.suites import SIM, SUITES
from tests.marks import quick_then_slow

pytestmark = pytest.mark.usefixtures("reused_kernels")


def check(suite, seed, target, precision="fp32"):
    return SUITES[suite].generate(seed, precision).check(target, precision)


@pytest.mark.parametrize("seed", quick_then_slow(range(70), 35))
def test_ref_agrees_with_onnx_runtime_with_each_pass_on_and_off(seed):
    check_with_each_pass_off(SUITES["operators"].generate(seed, "fp32"), "ref", "fp32")


@pytest.mark.parametrize("seed", quick_then_slow(range(100, 125), 12))
def test_cpu_agrees_with_onnx_runtime(seed):
    check("operators", seed, "cpu")


@pytest.mark.parametrize("seed", quick_then_slow(range(125, 131), 3))
def test_gpu_kernels_agree_with_onnx_runtime(seed):
    check("operators", seed, SIM)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", SIM, "sim:sm_80"])
@pytest.mark.parametrize("seed", range(131, 139))
def test_fp16_stays_within_its_rounding(seed, target):
    check("operators", seed, target, "fp16")


def seeded_slice(suite, quick, slow):
    """The first seeds of a suite. They take its targets and precisions in turn, like --rotate."""
    pairs = list(itertools.product(SUITES[suite].targets, SUITES[suite].precisions))
    for seed in range(quick + slow):
        marks = [pytest.mark.slow] if seed >= quick else []
        yield pytest.param(suite, seed, *pairs[seed % len(pairs)], marks=marks)


@pytest.mark.parametrize(
    ("suite", "seed", "target", "precision"),
    [
        *seeded_slice("indices", 4, 20),
        *seeded_slice("sums", 3, 9),
        *seeded_slice("ranges", 1, 5),
        *seeded_slice("fp16-models", 1, 5),
        *seeded_slice("masks", 1, 7),
    ],
)
def test_extreme_models_are_right_with_each_pass_on_and_off(suite, seed, target, precision):
    check_with_each_pass_off(SUITES[suite].generate(seed, precision), target, precision)


def test_a_wrong_element_of_a_huge_tensor_is_noticed():
    case = SUITES["indices"].generate(0, "fp32")
    assert case.check(SIM, "fp32") > 0
    shifted = replace(case.output, at=lambda index: case.output.at([*index[:-1], index[-1] ^ 1]))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        replace(case, output=shifted).check(SIM, "fp32")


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

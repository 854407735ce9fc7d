import numpy as np
import pytest

from farm import verdicts
from farm.verdicts import Rule
from tests.model_zoo.samples import RELU, X, fetched, save


def outcome(expectation, outputs, precision="fp32", tolerance=None):
    verdict = verdicts.judge(expectation, [outputs], precision, tolerance)
    return verdict.status, verdict.rule


def test_the_precision_or_the_user_sets_the_tolerance(stored):
    expectation, off = stored(RELU, [X], [np.maximum(X, 0)]), [np.maximum(X, 0) * 1.01]
    assert outcome(expectation, off, "fp32") == ("inaccurate", Rule.TOLERANCE)
    assert outcome(expectation, [np.maximum(X, 0) * 1.0004], "fp16") == ("pass", Rule.TOLERANCE)
    assert outcome(expectation, [np.maximum(X, 0) * 1.0004], "fp32")[0] == "inaccurate"
    assert outcome(expectation, off, "fp32", 0.011)[0] == "pass"
    assert outcome(expectation, off, "fp16", 0.009)[0] == "inaccurate"
    assert verdicts.judge(expectation, [off], "fp16").rel_error == pytest.approx(0.01, rel=1e-3)


def test_nans_and_missing_outputs_fail(stored):
    expectation = stored(RELU, [X], [np.maximum(X, 0)])
    assert verdicts.judge(expectation, [[X * np.nan]], "fp16").category == "non_finite"
    assert "returned 0" in verdicts.judge(expectation, [[]], "fp16").message


def test_a_reference_of_nothing_but_nans_is_weak(stored):
    graph, nans = "(float[4] x) => (float[4] y) { y = Log(x) }", np.full(4, np.nan, np.float32)
    verdict = verdicts.judge(stored(graph, [-np.ones(4, np.float32)], [nans]), [[nans]], "fp32")
    assert (verdict.status, verdict.weak) == ("pass", True)


def test_a_quantised_value_may_change_its_level_only_at_a_boundary(stored):
    x = np.float32([2.50001, 4, 7, 100.2])
    graph = "(float[4] x) => (uint8[4] y) { y = QuantizeLinear(x, s) }"
    expectation = stored(graph, [x], [np.uint8([3, 4, 7, 100])], s=np.float32(1))
    assert outcome(expectation, [np.uint8([2, 4, 7, 100])]) == ("pass", Rule.ROUNDING)
    assert outcome(expectation, [np.uint8([1, 4, 7, 100])])[0] == "inaccurate"
    assert outcome(expectation, [np.uint8([3, 4, 7, 101])])[0] == "inaccurate"


def test_fp32_does_not_excuse_what_only_fp16_would_round(stored):
    x, y = np.array([2.5001, 4], np.float32), np.array([3, 4], np.float32)
    expectation = stored("(float[2] x) => (float[2] y) { y = Round(x) }", [x], [y])
    assert outcome(expectation, [np.float32([2, 4])], "fp32")[0] == "inaccurate"
    assert outcome(expectation, [np.float32([2, 4])], "fp16")[0] == "pass"


SCORES = np.array([[9, 8.999, 5, 4.99, 1]], np.float32)


@pytest.mark.parametrize(
    ("indices", "precision", "status"),
    [
        ([1, 0, 2], "fp32", "pass"),
        ([0, 1, 3], "fp32", "inaccurate"),
        ([0, 1, 3], "fp16", "pass"),
        ([0, 0, 2], "fp16", "inaccurate"),
        ([0, 1, 4], "fp16", "inaccurate"),
        ([0, 1, -3], "fp16", "inaccurate"),
    ],
)
def test_top_k_may_choose_between_near_ties(stored, indices, precision, status):
    graph = "(float[1, 5] x) => (int64[1, 3] i) { a = Abs(x) v, i = TopK(a, k) }"
    expectation = stored(graph, [SCORES], [np.array([[0, 1, 2]])], k=np.array([3]))
    rule = Rule.NEAR_TIES if status == "pass" else Rule.TOLERANCE
    assert outcome(expectation, [np.array([indices])], precision) == (status, rule)


@pytest.mark.parametrize("mask", [-100, -1e4, -1e9, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("masked", [1, 95])
def test_a_mask_does_not_make_the_values_that_it_leaves_near_ties(stored, mask, masked):
    graph = "(float[100] x) => (int64[1] y) { z = Add(x, mask) y = ArgMax(z) }"
    x = np.float32([0.002, 0.001, -0.5, *[-1] * 97])
    masks = np.float32([0] * (100 - masked) + [mask] * masked)
    expectation = stored(graph, [x], [np.array([0])], mask=masks)
    assert outcome(expectation, [np.array([1])], "fp16") == ("pass", Rule.NEAR_TIES)
    assert outcome(expectation, [np.array([2])], "fp16")[0] == "inaccurate"


@pytest.mark.parametrize("element", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("rounded", "status"),
    [
        (np.trunc, "pass"),
        (np.rint, "pass"),
        (lambda y: np.trunc(y + np.sign(y) / 2), "pass"),
        (lambda y: np.rint(y) + 1, "inaccurate"),
    ],
)
def test_interpolated_integers_may_be_truncated_or_rounded(stored, element, rounded, status):
    graph = f"""({element}[1, 1, 2, 400] x) => ({element}[1, 1, 1, 200] y)
        {{ y = Resize<mode = "linear">(x, , , sizes) }}"""
    x = np.random.default_rng(0).integers(-100, 100, (1, 1, 2, 400)).astype(element)
    exact = x.reshape(1, 1, 2, 200, 2).mean((2, 4))[:, :, None]
    expectation = stored(graph, [x], [exact.astype(element)], sizes=np.array(exact.shape))
    assert outcome(expectation, [rounded(exact).astype(element)])[0] == status


def test_arg_max_of_an_unrounded_input_has_one_answer(stored):
    graph = """(float[1, 5] x) => (int32[1] y)
        { i = ArgMax<axis = 1, keepdims = 0>(x) y = Cast<to = 6>(i) }"""
    expectation, second = stored(graph, [SCORES], [np.int32([0])]), [np.int32([1])]
    assert outcome(expectation, second, "fp32")[0] == "inaccurate"
    assert outcome(expectation, second, "fp16") == ("pass", Rule.NEAR_TIES)


def test_a_random_output_is_checked_for_type_and_nans_only(tmp_path):
    graph = "(float[9] x) => (float[9] r, float[9] y) { r = RandomNormalLike(x) y = Neg(x) }"
    expectation = verdicts.expect(fetched(save(tmp_path / "model.onnx", graph)))

    def verdict(noise, sign=-1):
        outputs = [[noise, sign * case.feed["x"]] for case in expectation.cases]
        return verdicts.judge(expectation, outputs, "fp32")

    ones = np.ones(9, np.float32)
    assert (verdict(ones).status, verdict(ones).rule) == ("pass", Rule.RANDOM)
    assert verdict(ones, sign=1).status == verdict(ones.astype(int)).status == "inaccurate"
    assert verdict(ones * np.nan).category == "non_finite"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_mask_of_floats_may_differ_only_where_rounding_flips_it(stored, precision):
    graph = """(float[64, 64] x) => (float[64, 64] mask) {
        s = Sigmoid(x) above = Greater(s, cut) mask = Cast<to = 1>(above) }"""
    x = np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32)
    x[:, 0] = np.log(0.3 / 0.7) + 3e-7
    mask = (x > np.log(0.3 / 0.7)).astype(np.float32)
    expectation = stored(graph, [x], [mask], cut=np.float32(0.3))

    def verdict(output):
        return verdicts.judge(expectation, [[output]], precision)

    flipped, wrong_tile = mask.copy(), mask.copy()
    flipped[:4, 0] = 0
    wrong_tile[8:16, 8:16] = 0
    passed = verdict(flipped)
    assert (passed.status, passed.rule, passed.weak) == ("pass", "rounding", False)
    for wrong in (mask * 0, mask * 0.97, wrong_tile):
        assert verdict(wrong).status == "inaccurate"

"""Faults in a part of an output fail, and the errors of correct engines pass."""

from contextlib import nullcontext

import ml_dtypes
import numpy as np
import onnx.parser
import pytest

from farm import verdicts
from farm.verdicts import rounding
from farm.verdicts.precisions import PRECISIONS
from farm.verdicts.probabilities import check_sums
from farm.verdicts.slices import check_floats
from model_zoo import InputHints
from reports.signatures import signature_key
from tests.model_zoo.samples import fetched, save, weights

W = weights(32, 5) / 6
# Four corners in pixels and a score under 1, in one tensor.
HEAD = """(float[1, 203, 32] x) => (float[1, 203, 5] y)
    { h = MatMul(x, w) s = Sigmoid(h) y = Mul(s, scale) }"""
SCALE = np.float32([640, 480, 640, 480, 1])


@pytest.fixture
def expect(tmp_path):
    def make(graph, x, **constants):
        model = fetched(save(tmp_path / "model.onnx", graph, **constants))
        return verdicts.expect(model, hints=InputHints(values={"x": x}))

    return make


def rounded(array, dtype=np.float16):
    return array.astype(dtype).astype(np.float32)


def head(x, precision):
    store = rounded if precision == "fp16" else np.asarray
    return store(SCALE / (1 + np.exp(-store(store(x) @ store(W)))))


def judged(expectation, output, precision, tolerance=None):
    return verdicts.judge(expectation, [[output]], precision, tolerance)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(
    ("index", "factor", "place"),
    [
        (np.s_[..., 4], 0, "slice [0, :, 4]"),
        (np.s_[..., 4], 0.99, "slice [0, :, 4]"),
        (np.s_[0, -1], 1.02, "slice [0, 202, "),
        (np.s_[0, 200:, 4], 0.95, ", 4]; element [0, 20"),
        (np.s_[0, 77, 4], 0.9, "element [0, 77, 4]"),
    ],
)
def test_a_fault_in_a_small_slice_is_found_and_placed(expect, precision, index, factor, place):
    expectation = expect(HEAD, x := weights(1, 203, 32), w=W, scale=SCALE)
    output = head(x, precision)
    assert judged(expectation, output, precision).status == "pass"
    output[index] *= factor
    verdict = judged(expectation, output, precision)
    assert verdict.status == "inaccurate"
    assert place in verdict.message


@pytest.mark.parametrize("rows", [30, 60, 300])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_small_scores_are_not_held_to_the_noise_of_boxes_that_are_as_small(expect, precision, rows):
    graph = f"""(float[1, {rows}, 32] x) => (float[1, {rows}, 5] y) {{
        h = MatMul(x, w) b = Mul(h, spread) c = Sub(h, offset) s = Sigmoid(c) y = Add(b, s) }}"""
    spread, offset = np.float32([100, 100, 100, 100, 0]), np.float32([50, 50, 50, 50, 7])
    expectation = expect(graph, weights(1, rows, 32), w=W, spread=spread, offset=offset)
    output = expectation.cases[0].expected["y"].copy()
    assert judged(expectation, output * np.float32(1.00001), precision).status == "pass"
    output[..., 4] *= 1.5
    assert judged(expectation, output, precision).status == "inaccurate"


def test_a_mismatch_keeps_the_signature_by_which_known_failures_match_it(expect):
    expectation = expect(HEAD, x := weights(1, 203, 32), w=W, scale=SCALE)
    message = judged(expectation, head(x, "fp32") * 2, "fp32").message
    released = (
        "output 'y' differs from the reference: relative RMS error 1 (limit 0.001), "
        "largest error 1 (limit 0.01)\non generated input 0 (onnxruntime); 2 of 2 checks failed"
    )
    failure = ("model", "inaccurate", "verify", "mismatch")
    assert signature_key(*failure, message) == signature_key(*failure, released)


def test_the_users_tolerance_loosens_slices_too_but_does_not_hide_them(expect):
    expectation = expect(HEAD, x := weights(1, 203, 32), w=W, scale=SCALE)
    output = head(x, "fp32") * (1 + 0.01 * weights(1, 203, 5, seed=1))
    statuses = [judged(expectation, output, "fp32", t).status for t in (None, 0.005, 0.02)]
    assert statuses == ["inaccurate", "inaccurate", "pass"]
    output[..., 4] = 0
    assert judged(expectation, output, "fp32", 0.02).status == "inaccurate"


def test_a_class_that_clearly_wins_must_win():
    expected, noise = np.float32([[0, 3.6, 1, 0]]), np.ones((1, 4))
    assert check_floats(np.float32([[0, 2.2, 2.1, 0]]), expected, noise).problem is None
    problem = check_floats(np.float32([[0, 2.1, 2.2, 0]]), expected, noise).problem
    assert "ranks class 2 first in row 0, but in the reference class 1 clearly wins" in problem


def test_a_model_that_amplifies_rounding_is_a_weak_reference_and_not_the_engines_fault(expect):
    graph = "(float[300] x) => (float[300] y) { a = Add(x, k) y = Sub(a, k) }"
    expectation = expect(graph, x := weights(300), k=np.float32(1000))
    verdict = judged(expectation, rounded(x + 1000) - 1000, "fp16")
    assert (verdict.status, verdict.weak) == ("pass", True)
    assert judged(expectation, rounded(x + 1000) - 1000, "fp32").status == "inaccurate"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_image_of_bytes_may_differ_only_at_rounding_boundaries(expect, precision):
    graph = """(float[200, 300] x) => (uint8[200, 300] y)
        { s = Sigmoid(x) m = Mul(s, k) y = Cast<to = 2>(m) }"""
    expectation = expect(graph, x := weights(200, 300), k=np.float32(255))
    shades = 255 / (1 + np.exp(-x))
    image = (rounded(shades) if precision == "fp16" else shades * (1 + 1e-6)).astype(np.uint8)
    verdict = judged(expectation, image, precision)
    assert (verdict.status, verdict.rule) == ("pass", "rounding")
    assert judged(expectation, np.rint(shades).astype(np.uint8), precision).status == "inaccurate"
    image[-1] += 1
    assert "slice [199, :]" in judged(expectation, image, precision).message


def test_a_quantised_model_that_takes_only_token_ids_has_a_noise_floor(expect):
    graph = """(int64[64] x) => (float[64, 48] y) {
        e = Gather(table, x) t = Tanh(e) q, s, z = DynamicQuantizeLinear(t)
        p = MatMulInteger(q, w, z) f = Cast<to = 1>(p) y = Mul(f, s) }"""
    table, w = weights(64, 512), (weights(512, 48) * 30).astype(np.int8)
    expectation = expect(graph, np.arange(64), table=table, w=w)
    t = np.tanh(table) * (1 + 1e-5 * weights(64, 512, seed=1))
    scale = np.ptp(t) / 255
    zero = np.rint(-t.min() / scale)
    output = (np.clip(np.rint(t / scale) + zero, 0, 255) - zero) @ w * scale
    verdict = judged(expectation, output, "fp32")
    assert (verdict.status, verdict.rule) == ("pass", "quantised")
    output[:, 7] *= 0.8
    assert judged(expectation, output, "fp32").status == "inaccurate"


def test_small_probabilities_may_be_stored_as_fp16_subnormals(expect):
    graph = "(float[1, 4000] x) => (float[1, 4000] y) { y = Softmax(x) }"
    expectation = expect(graph, x := np.linspace(-20, 0, 4000, dtype=np.float32)[None])
    assert judged(expectation, rounded(np.exp(x) / np.exp(x).sum()), "fp16").status == "pass"


def test_a_bf16_model_is_held_to_bf16(expect):
    graph = "(bfloat16[40, 32] x) => (bfloat16[40, 5] y) { h = MatMul(x, w) y = Mul(h, h) }"
    x, w = (each.astype(ml_dtypes.bfloat16) for each in (weights(40, 32), W))
    expectation = expect(graph, x, w=w)
    output = ((x.astype(np.float32) @ w.astype(np.float32)) ** 2).astype(x.dtype)
    assert judged(expectation, output, "fp32").status == "pass"
    output[:, 3] *= 1.5
    assert judged(expectation, output, "fp32").status == "inaccurate"


def test_the_full_floor_is_measured_only_for_a_program_that_fails_the_quick_one(expect):
    expectation, measured = expect(HEAD, x := weights(1, 203, 32), w=W, scale=SCALE), []

    def status(output):
        def while_measuring():
            measured.append(True)
            return nullcontext()

        verdict = verdicts.judge(expectation, [[output]], "fp16", while_measuring=while_measuring)
        return verdict.status, len(measured)

    assert status(head(x, "fp16")) == ("pass", 0)
    assert status(head(x, "fp16") * np.float32(1.02)) == ("inaccurate", 1)


def test_rounding_leaves_masks_shapes_and_branches_working(expect):
    graph = """(float[300] x) => (float[600] y) {
        masked = Add(x, mask) p = Softmax(masked) big = Resize(p, "", two)
        y = If(yes) <then_branch = a () => (float[600] t) { u = Add(big, k) t = Sub(u, k) },
                     else_branch = b () => (float[600] e) { e = Neg(big) }> }"""
    mask = np.where(np.arange(300) % 3, 0, -np.inf).astype(np.float32)
    constants = {"mask": mask, "two": np.float32([2]), "yes": True, "k": np.float32(0.1)}
    (noise,) = verdicts.noise_floor(expect(graph, weights(300), **constants), "fp16")
    assert not noise.shapes
    assert 1e-5 < np.median(noise.floats["y"]) < 1e-3


@pytest.mark.parametrize(
    ("body", "constant", "is_guarded"),
    [
        ("y = Add(h, c)", 2, False),
        ("y = Div(h, c)", 2, False),
        ("y = Add(h, c)", -3e38, True),
        ("y = Div(h, c)", 0, True),
        ("y = Div(c, h)", 2, True),
        ("y = Mul(h, x)", 2, True),
        ("e = Exp(h) y = Mul(e, c)", 2, True),
    ],
)
def test_only_what_may_be_infinite_pays_for_a_guard(body, constant, is_guarded):
    model = onnx.parser.parse_model(
        f"""<opset_import: ["": 17]> g (float[4, 4] x) => (float[4, 4] y)
        <float c = {{{constant:e}}}> {{ h = MatMul(x, x) {body} }}"""
    )
    rounding.add_rounding(model, rounding.declared_types(model))
    assert (model.graph.node[-1].op_type == "Where") == is_guarded


def test_the_first_node_to_overflow_fp16_is_named_and_a_mask_is_not(expect):
    graph = """(float[8, 32] x) => (float[8, 5] y) {
        [masking] m = Add(x, mask) p = Softmax(m) [gain] g = Mul(x, k) s = Add(g, p)
        r = Relu(s) y = MatMul(r, w) }"""
    constants = {"mask": np.float32(-1e9), "k": np.float32(6e4), "w": W / 100}
    expectation = expect(graph, weights(8, 32), **constants)
    verdict = judged(expectation, np.full((8, 5), np.inf, np.float32), "fp16")
    assert (verdict.category, verdict.node, verdict.operator) == ("non_finite", "gain", "Mul")
    assert "Run this model at bf16 or fp32" in verdict.message


@pytest.mark.parametrize(("flag", "node"), [(True, "up"), (False, "down")])
def test_an_overflow_is_found_in_the_branch_that_was_taken(expect, flag, node):
    graph = """(float[8, 32] x) => (float[8, 5] y) { y = If(flag) <
        then_branch = a () => (float[8, 5] p) { [up] h = Mul(x, k) p = MatMul(h, w) },
        else_branch = b () => (float[8, 5] q) { [down] g = Div(x, r) q = MatMul(g, w) }> }"""
    constants = {"flag": np.array(flag), "k": np.float32(6e4), "r": np.float32(1e-5), "w": W / 100}
    expectation = expect(graph, weights(8, 32), **constants)
    assert judged(expectation, np.full((8, 5), np.inf, np.float32), "fp16").node == node


@pytest.mark.parametrize(
    ("node", "exact"),
    [
        ("ReduceSum(x)", 100_000),
        ("ReduceL2(x)", 100),
        ("GlobalAveragePool(x)", 0.1),
        ("AveragePool<kernel_shape = [1000000]>(x)", 0.1),
    ],
)
def test_an_engine_may_sum_more_exactly_than_the_reference(expect, node, exact):
    graph = f"(float[1, 1, 1000000] x) => (float[1, 1, 1] y) {{ y = {node} }}"
    expectation = expect(graph, np.full((1, 1, 1_000_000), 0.1, np.float32))
    output = np.full((1, 1, 1), exact, np.float32)
    assert judged(expectation, output, "fp32").status == "pass"
    assert judged(expectation, output * 1.05, "fp32").status == "inaccurate"


@pytest.mark.parametrize("node", ["DFT<onesided = 1>(x)", "STFT(x, step, window)"])
def test_an_engine_may_transform_more_exactly_than_the_reference(expect, node):
    graph = f"(float[4, 400, 1] x) => (y) {{ y = {node} }}"
    x = weights(4, 400, 1)
    expectation = expect(graph, x, step=np.int64(160), window=np.ones(400, np.float32))
    spectrum = np.fft.rfft(x[..., 0].astype(np.float64))
    output = np.stack([spectrum.real, spectrum.imag], -1).astype(np.float32)
    output = output.reshape(expectation.cases[0].expected["y"].shape)
    assert judged(expectation, output, "fp32").message is None
    assert judged(expectation, output * np.float32(1.01), "fp32").status == "inaccurate"


def standardised(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


@pytest.mark.parametrize(
    ("node", "exact"),
    [
        ("Softmax(x)", lambda x: softmax(x)),
        ("LogSoftmax(x)", lambda x: np.log(softmax(x))),
        ("LpNormalization(x)", lambda x: x / np.linalg.norm(x)),
        ("LayerNormalization(x, gain)", lambda x: 2 * standardised(x)),
        ("InstanceNormalization(x, gain, bias)", lambda x: 2 * standardised(x) + 3),
    ],
)
def test_an_engine_may_normalise_more_exactly_than_the_reference(expect, node, exact):
    graph = f"(float[1, 1, 200000] x) => (float[1, 1, 200000] y) {{ y = {node} }}"
    x = np.where(weights(1, 1, 200_000) > 1, np.float32(0.8), np.float32(0.1))
    x[..., 0] = 17
    expectation = expect(graph, x, gain=np.float32([2]), bias=np.float32([3]))
    output = exact(x.astype(np.float64)).astype(np.float32)
    assert judged(expectation, output, "fp32").message is None
    assert judged(expectation, output * 1.02, "fp32").status == "inaccurate"


@pytest.mark.parametrize("shape", [(2, 3, 50), (2, 3, 6, 7)])
def test_the_rounding_copy_normalises_each_image_and_channel(expect, shape):
    graph = f"""(float{list(shape)} x) => (float{list(shape)} y)
        {{ y = InstanceNormalization<epsilon = 0.1>(x, gain, bias) }}"""
    expectation = expect(graph, weights(*shape), gain=weights(3), bias=weights(3, seed=1))
    assert 0 < verdicts.noise_floor(expectation, "fp32")[0].floats["y"].max() < 1e-4


def test_the_tail_of_a_softmax_is_checked_however_small_it_is(expect):
    graph = "(float[1, 400] x) => (float[1, 400] y) { y = Softmax(x) }"
    expectation = expect(graph, x := np.linspace(0, -120, 400, dtype=np.float32)[None])
    output = np.exp(x) / np.exp(x).sum()
    assert judged(expectation, output, "fp32").status == "pass"
    output[0, 128:] = 0
    assert judged(expectation, output, "fp32").status == "inaccurate"


STEP = np.float32(0.05)
CLASSIFIER = weights(64, 10) / 8
LOGITS = weights(40, 64) @ CLASSIFIER


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def test_probabilities_must_add_up_to_one_however_noisy_each_is(expect):
    graph = """(float[40, 10] x) => (float[40, 10] y)
        { a = Add(x, k) b = Sub(a, k) y = Softmax(b) }"""
    expectation = expect(graph, LOGITS, k=np.float32(30))
    output = rounded(softmax(rounded(LOGITS + 30) - 30))
    assert judged(expectation, output, "fp16").status == "pass"
    output[5] *= 1.005
    assert "add up to 1.00" in judged(expectation, output, "fp16").message
    assert judged(expectation, output, "fp16", 0.02).status == "pass"


def test_the_probabilities_of_a_quantised_model_must_add_up_to_one(expect):
    graph = """(float[400, 64] x) => (float[400, 2] y) {
        h = MatMul(x, w) q = QuantizeLinear(h, step, zero) d = DequantizeLinear(q, step, zero)
        a = Add(d, k) b = Sub(a, k) y = Softmax(b) }"""
    constants = {"w": CLASSIFIER[:, :2], "k": np.float32(30), "step": STEP, "zero": np.int8(0)}
    expectation = expect(graph, weights(400, 64), **constants)
    output = expectation.cases[0].expected["y"]
    assert judged(expectation, rounded(output), "fp16").status == "pass"
    assert "add up to 1.00" in judged(expectation, output * 1.003, "fp16").message


def test_an_engine_that_is_more_exact_overall_has_less_room_in_a_slice():
    expected, noise = np.ones((64, 64)), np.full((64, 64), 1e-3)
    errors = noise * np.random.default_rng(0).standard_normal(noise.shape)

    def problem(overall, in_one_row):
        actual = expected + overall * errors
        actual[9] = 1 + in_one_row * noise[9]
        return check_floats(actual, expected, noise, adapt=True).problem

    assert problem(overall=0.5, in_one_row=1.3) is None
    assert problem(overall=0.05, in_one_row=1.3) is not None
    assert problem(overall=0, in_one_row=0.99) is None


@pytest.mark.parametrize("others", [0, 0.02])
def test_exact_elements_do_not_lower_the_limits_of_rounded_ones_beside_them(others):
    expected, noise = np.ones((30_000, 2)), np.full((30_000, 2), 1e-3)
    errors = noise * np.random.default_rng(0).standard_normal(noise.shape)
    errors *= np.where(np.arange(30_000) % 10, others, 0.45)[:, None]
    adapted, plain = (
        check_floats(expected + errors, expected, noise, adapt=a) for a in (True, False)
    )
    assert adapted.limit_used == pytest.approx(plain.limit_used)


def test_a_fault_in_a_small_slice_does_not_raise_its_own_limit():
    expected, noise = np.ones((3000, 8)), np.full((3000, 8), 1e-3)
    actual = expected.copy()
    actual[9] += 1.5 * noise[9]
    assert check_floats(actual, expected, noise).problem is None
    assert "slice [9, :]" in check_floats(actual, expected, noise, adapt=True).where


def test_probabilities_add_up_along_the_axis_of_the_softmax_alone():
    expected = np.array([[0.50002, 0.50002], [0.49998, 0.49998]])
    change = np.array([0.01, -0.01])
    assert check_sums(expected + change[:, None], expected, PRECISIONS["fp16"]).problem is None
    assert check_sums(expected + change, expected, PRECISIONS["fp16"]).where == "slice [:, 0]"


def test_the_error_of_subnormal_weights_grows_with_the_activations(expect):
    graph = "(float[300, 32] x) => (float[300, 5] y) { y = MatMul(x, w) }"
    w = W * np.float32([1, 1, 1, 1, 1e-5])
    expectation = expect(graph, x := 200 * weights(300, 32), w=w)
    output = rounded(rounded(x) @ rounded(w))
    assert judged(expectation, output, "fp16").status == "pass"
    assert judged(expectation, output * np.float32([1, 1, 1, 1, 0.9]), "fp16").status != "pass"
    exact = x @ w
    exact[:, 4] = output[:, 4]
    assert judged(expectation, exact, "fp32").status == "inaccurate"


def test_a_channel_of_tiny_weights_may_be_off_by_fp16_subnormals(expect):
    graph = "(float[300, 32] x) => (float[300, 5] y) { y = MatMul(x, w) }"
    w = W * np.float32([1, 1, 1, 1, 1e-6])
    expectation = expect(graph, x := weights(300, 32), w=w)
    stored = np.copysign(np.maximum(np.abs(rounded(w)), 1e-7), w)
    assert judged(expectation, rounded(rounded(x) @ stored), "fp16").status == "pass"

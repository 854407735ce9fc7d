import numpy as np
import pytest

from farm import verdicts
from farm.verdicts import Reference, engines
from model_zoo import FetchError, InputHints, Settings
from tests.environment import zoo_data
from tests.model_zoo.samples import NEGATE, RELU, X, fetched, save, save_data, weights

DYNAMIC = "(float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Tanh(x) }"


@pytest.fixture
def expect(tmp_path):
    def make(graph, hints=None, opset=17, **constants):
        model = fetched(save(tmp_path / "model.onnx", graph, opset, **constants))
        return verdicts.expect(model, hints=hints)

    return make


def due(expectation):
    return [list(case.expected.values()) for case in expectation.cases]


def test_a_dynamic_model_has_two_inputs_that_differ_and_two_more_shapes(expect):
    expectation = expect(DYNAMIC)
    assert expectation.reference is Reference.ONNXRUNTIME
    assert (len(expectation.cases), len(expectation.shapes)) == (4, 3)
    for case in expectation.cases:
        np.testing.assert_allclose(case.expected["y"], np.tanh(case.feed["x"]), atol=1e-6)
    assert not verdicts.judge(expectation, due(expectation), "fp16").weak


def test_a_program_that_ignores_its_input_fails(expect):
    expectation = expect("(float[1, 99] x) => (float[1, 99] y) { y = Sigmoid(x) }")
    verdict = verdicts.judge(expectation, due(expectation)[:1] * 2, "fp16")
    assert (verdict.status, verdict.category) == ("inaccurate", "mismatch")
    assert [bool(check.difference.problem) for check in verdict.outputs] == [False, True]


def test_other_scales_are_tried_until_the_output_moves(expect):
    graph = "(float[1, 8, 8] x) => (float[1, 8, 8] y) { y = Max(x, floor) }"
    assert expect(graph, floor=np.float32(100)).spread > 0.1


def test_inputs_that_give_nans_are_passed_over(expect):
    expectation = expect("(float[1, 99] x) => (float[1, 99] y) { y = Log(x) }")
    assert all(np.isfinite(case.expected["y"]).all() for case in expectation.cases)


def test_a_model_that_amplifies_rounding_on_all_but_uniform_noise_is_given_that(expect):
    graph = """(float[1, 64, 64] x) => (float[1, 64, 64] y) {
        rest = Slice(x, one, end, two)
        front = Slice(x, zero, last, two)
        steps = Sub(rest, front)
        sizes = Abs(steps)
        roughness = ReduceMean(sizes)
        mean = ReduceMean(x)
        a = Sub(roughness, third)
        b = Sub(mean, half)
        aa = Abs(a)
        bb = Abs(b)
        distance = Add(aa, bb)
        is_far = Greater(distance, near)
        frequency = Where(is_far, high, half)
        angle = Mul(x, frequency)
        y = Sin(angle)
    }"""
    indices = {"zero": 0, "one": 1, "two": 2, "last": -1, "end": 64}
    numbers = {"third": 1 / 3, "half": 0.5, "near": 0.04, "high": 1e5}
    constants = {name: np.array([value]) for name, value in indices.items()}
    expectation = expect(graph, **constants, **{n: np.float32(v) for n, v in numbers.items()})
    assert expectation.sensitivity < 1e-3
    assert not verdicts.judge(expectation, due(expectation), "fp16").weak


def test_a_reference_is_weak_at_the_precision_at_which_it_cannot_tell_inputs_apart(expect):
    graph = "(float[99] x) => (float[99] y) { t = Tanh(x) y = Add(t, bias) }"
    expectation = expect(graph, bias=np.float32(50))
    weak = [verdicts.judge(expectation, due(expectation), p).weak for p in ("fp32", "fp16")]
    assert weak == [False, True]


def test_shapes_that_the_model_rejects_are_passed_over(expect):
    graph = "(float[N, 3, H, W] x) => (float[N, 3, H, W] y) { y = Add(x, grid) }"
    expectation = expect(graph, grid=weights(160, 192))
    assert {tuple(shapes["x"][2:]) for shapes in expectation.shapes} == {(160, 192)}


def test_each_requested_shape_is_run_and_one_that_cannot_be_is_an_error(expect):
    graph = "(float[N] x) => (float[?, 2] y) { y = Reshape(x, pairs) }"
    pairs = np.array([-1, 2])
    hints = InputHints(shapes=[{"x": (4,)}, {"x": (10,)}])
    assert expect(graph, hints, pairs=pairs).shapes == ({"x": (4,)}, {"x": (10,)})
    with pytest.raises(verdicts.NoReference, match="Reshape"):
        expect(graph, InputHints(shapes=[{"x": (4,)}, {"x": (5,)}]), pairs=pairs)


def test_a_reference_is_computed_once_for_each_model_and_input(expect, monkeypatch):
    opened, real = [], engines.open_engine
    monkeypatch.setattr(
        "farm.verdicts.expecting.open_engine", lambda *a: opened.append(a) or real(*a)
    )
    np.testing.assert_equal(due(expect(DYNAMIC)), due(expect(DYNAMIC)))
    assert len(opened) == 1
    expect(DYNAMIC, InputHints(ranges={"x": (0, 1)}))
    expect(DYNAMIC.replace("Tanh", "Abs"))
    assert len(opened) == 3


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    model = fetched(save(tmp_path / "model.onnx"))
    assert verdicts.expect(model, Settings(cache=model.path / "cache")).cases


@pytest.mark.parametrize(
    ("operator", "data", "kernel"),
    [("MatMulInteger", np.uint8, np.int8), ("ConvInteger", np.int8, np.uint8)],
)
def test_the_largest_8_bit_products_are_exact_on_any_processor(expect, operator, data, kernel):
    hints = InputHints(values={"x": np.iinfo(data).max})
    graph = f"({data.__name__}[1, 8, 8, 8] x) => (int32[] y) {{ y = {operator}(x, w) }}"
    (case,) = expect(graph, hints, w=np.full((1, 8, 8, 8), np.iinfo(kernel).max, kernel)).cases
    depth = 8**3 if operator == "ConvInteger" else 8
    assert set(case.expected["y"].flat) == {255 * 127 * depth}


def test_types_that_onnx_runtime_cannot_return_go_to_onnx_reference(expect):
    expectation = expect("(float[9] x) => (bfloat16[9] y) { y = Cast<to = 16>(x) }")
    assert expectation.reference is Reference.ONNX_REFERENCE


CUBE, ROW = weights(3, 3, 3), weights(3, seed=1)


@pytest.mark.parametrize(
    ("opset", "node", "function"),
    [
        (6, "Add<broadcast = 1, axis = 0>(x, row)", lambda x: x + ROW[:, None, None]),
        (1, "Div<broadcast = 1, axis = 1>(x, row)", lambda x: x / ROW[:, None]),
        (6, "Mul<broadcast = 1>(x, row)", lambda x: x * ROW),
        (6, "PRelu(x, row)", lambda x: np.where(x < 0, x * ROW[:, None], x)),
        (1, "Reshape<shape = [0, 9]>(x)", lambda x: x.reshape(3, 9)),
        (1, "Concat(x, x)", lambda x: np.concatenate([x, x], 1)),
        (1, "Relu<consumed_inputs = [0]>(x)", lambda x: np.maximum(x, 0)),
        (6, "Dropout<is_test = 1>(x)", lambda x: x),
        (1, "Pad<paddings = [1, 0, 0, 0, 0, 2]>(x)", lambda x: np.pad(x, [(1, 0), (0, 0), (0, 2)])),
        (
            3,
            "Gemm<broadcast = 1>(x, table, row)",
            lambda x: x.reshape(3, 9) @ CUBE.reshape(9, 3) + ROW,
        ),
    ],
)
def test_a_model_from_before_opset_7_has_an_outside_reference(expect, opset, node, function):
    graph = f"(float[3, 3, 3] x) => (float[] y) {{ y = {node} }}"
    expectation = expect(graph, opset=opset, row=ROW, table=CUBE.reshape(9, 3))
    case = expectation.cases[0]
    assert expectation.reference is Reference.ONNXRUNTIME
    np.testing.assert_allclose(case.expected["y"], function(case.feed["x"]), atol=1e-5)


def test_what_onnx_reference_gets_wrong_is_self_checked(expect):
    graph = """(float[2, 3, 4] x) => (bfloat16[2, 3, 4] y)
        { p = MaxPool<kernel_shape = [1], ceil_mode = 1>(x) y = Cast<to = 16>(p) }"""
    expectation = expect(graph)
    assert expectation.reference is Reference.SELF
    outputs = due(expectation)
    assert verdicts.judge(expectation, outputs, "fp32").status == "pass"
    outputs[0][0] = -outputs[0][0]
    assert verdicts.judge(expectation, outputs, "fp32").status == "inaccurate"


@pytest.mark.parametrize(
    "node", ["RNN<clip = 0.1,", 'RNN<activations = ["Relu"],', "RNN<", "GRU<clip = 0.1,"]
)
def test_recurrent_options_that_onnx_reference_ignores_are_not_put_to_it(expect, node):
    lengths, gates = ', "", n' * node.endswith("<"), 3 if "GRU" in node else 1
    graph = f"""(float[2, 3, 4] x) => (float[2, 3, 1, 5] y)
        {{ y = {node} hidden_size = 5, layout = 1>(x, w, r{lengths}) }}"""
    constants = {
        "w": weights(1, 5 * gates, 4),
        "r": weights(1, 5 * gates, 5),
        "n": np.int32([3, 1]),
    }
    assert expect(graph, **constants).reference is not Reference.ONNX_REFERENCE


def test_a_users_own_input_is_not_called_generated(expect):
    (case,) = expect(NEGATE, InputHints(values={"x": X})).cases
    assert case.label == "given input 0 (onnxruntime)"


def test_a_file_that_is_replaced_leaves_no_reference_under_its_digest(tmp_path, monkeypatch):
    path, real = save(tmp_path / "model.onnx", NEGATE), engines.open_engine

    def open_the_other_version(*arguments):
        save(tmp_path / "other.onnx", RELU).replace(path)
        engine = real(*arguments)
        save(tmp_path / "other.onnx", NEGATE).replace(path)
        return engine

    with monkeypatch.context() as patch:
        patch.setattr("farm.verdicts.expecting.open_engine", open_the_other_version)
        with pytest.raises(FetchError, match="changed while") as caught:
            verdicts.expect(fetched(path))
    assert caught.value.transient
    case = verdicts.expect(model := fetched(path)).cases[0]
    np.testing.assert_equal(case.expected["y"], -case.feed["x"])
    save(path, RELU)
    with pytest.raises(FetchError, match="changed while"):
        verdicts.expect(model, hints=InputHints(ranges={"x": (0, 1)}))


def test_with_no_reference_each_engines_reason_is_given(expect):
    with pytest.raises(verdicts.NoReference, match=r"(?s)onnxruntime: .*onnx.reference: .*self: "):
        expect("(float[2] x) => (float[2] y) { y = Imagined(x) }")


def test_strings_come_from_the_models_vocabulary(expect):
    graph = """(string[40] words) => (int64[40] ids) { ids = ai.onnx.ml.CategoryMapper
        <cats_strings = ["cat", "dog"], cats_int64s = [1, 2], default_int64 = -1>(words) }"""
    assert set(expect(graph).cases[0].expected["ids"]) == {1, 2}


def test_stored_data_comes_first_and_a_dynamic_model_gains_a_shape(expect, tmp_path):
    image = weights(1, 3, 4, 4)
    save_data(tmp_path / "test_data_set_0", [image], [np.tanh(image)])
    expectation = expect(DYNAMIC)
    assert expectation.reference is Reference.STORED
    assert expectation.shapes == ({"x": (1, 3, 4, 4)}, {"x": (2, 3, 36, 68)})
    first, same_shape, _ = expectation.cases
    assert same_shape.shapes == first.shapes
    assert not np.array_equal(same_shape.expected["y"], first.expected["y"])


@pytest.mark.parametrize("item", [(3, 8, 8), (4,)])
def test_a_batch_that_is_derived_from_one_stored_item_has_different_items(expect, tmp_path, item):
    save_data(tmp_path / "test_data_set_0", [x := weights(1, *item)], [-x])
    port = f"float[N, {', '.join(map(str, item))}]"
    first, second, *_ = expect(f"({port} x) => ({port} y) {{ y = Neg(x) }}").cases[-1].expected["y"]
    assert not np.array_equal(first, second)


@pytest.mark.parametrize("port", ["int64[1]", "int32", "bool[1]", "bool[2]"])
@pytest.mark.parametrize("name", ["timestep", "flag", "t"])
def test_an_input_with_few_possible_values_differs_between_calls(expect, port, name):
    graph = f"""(float[16, 2] x, {port} {name}) => (float[16, 2] y)
        {{ shift = Cast<to = 1>({name}) y = Add(x, shift) }}"""
    first, second = expect(graph).cases
    assert not np.array_equal(first.feed[name], second.feed[name])


@pytest.mark.parametrize("port", ["int64[1]", "bool[1]"])
def test_two_inputs_with_few_possible_values_differ_from_each_other(expect, port):
    graph = f"""(float[64] x, {port} a, {port} b) => (float[64] y)
        {{ u = Cast<to = 1>(a) v = Cast<to = 1>(b) w = Mul(x, u) y = Add(w, v) }}"""
    assert all(case.feed["a"] != case.feed["b"] for case in expect(graph).cases)


def test_stored_token_ids_beside_a_larger_input_vary_between_calls_and_items(expect, tmp_path):
    graph = """(float[N, 6, 8] audio, int64[N, 5] ids) => (float[N, 11, 8] y)
        { words = Gather(table, ids) y = Concat<axis = 1>(audio, words) }"""
    audio, ids, table = weights(1, 6, 8), np.arange(5)[None], weights(20, 8)
    save_data(tmp_path / "test_data_set_0", [audio, ids], [np.hstack([audio, table[ids]])])
    _, same_shape, batch = (case.feed["ids"] for case in expect(graph, table=table).cases)
    assert not np.array_equal(same_shape, ids)
    assert not np.array_equal(*batch)


@pytest.mark.parametrize("points", [2, 100])
def test_stored_data_that_is_small_or_whose_order_does_not_matter_gets_other_values(
    expect, tmp_path, points
):
    graph = f"(float[{points}, 3] x) => (float[1, 3] y) {{ y = ReduceMax<axes = [0]>(x) }}"
    save_data(tmp_path / "test_data_set_0", [x := weights(points, 3)], [x.max(0, keepdims=True)])
    expectation = expect(graph)
    assert verdicts.judge(expectation, due(expectation)[:1] * 2, "fp16").status == "inaccurate"


def test_an_output_that_was_not_stored_is_checked_too(expect, tmp_path):
    save_data(tmp_path / "test_data_set_0", [X], [-X])
    graph = "(float[2, 3] x) => (float[2, 3] y, float[2, 3] z) { y = Neg(x) z = Abs(x) }"
    stored, *derived = due(expectation := expect(graph))
    np.testing.assert_array_equal(stored, [-X, abs(X)])
    assert verdicts.judge(expectation, [stored, *derived], "fp32").status == "pass"
    assert verdicts.judge(expectation, [[-X, X], *derived], "fp32").status == "inaccurate"


@pytest.mark.parametrize(
    ("stored", "ours", "status"),
    [
        (2, 1, "bad_reference"),
        (2, 3, "inaccurate"),
        (1, 2, "inaccurate"),
        (2, 2, "pass"),
        (0.9993, 1, "pass"),
        (0.9993, 1.004, "inaccurate"),
    ],
)
def test_stored_data_is_bad_only_when_two_engines_agree_against_it(
    expect, tmp_path, stored, ours, status
):
    save_data(tmp_path / "test_data_set_0", [X], [X * stored])
    expectation = expect("(float[2, 3] x) => (float[2, 3] y) { y = Identity(x) }")
    outputs = [[case.feed["x"] * (ours if case.stored else 1)] for case in expectation.cases]
    assert verdicts.judge(expectation, outputs, "fp32").status == status


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_zoos_stale_tarball_is_a_bad_reference(precision):
    model = fetched(zoo_data("with-data/shufflenet-v2-12-int8-2021.tar.gz"))
    expectation, run = verdicts.expect(model), engines.open_engine(Reference.ONNXRUNTIME, model)
    outputs = [list(run(case.feed).values()) for case in expectation.cases]
    assert verdicts.judge(expectation, outputs, precision).status == "bad_reference"


@pytest.mark.parametrize(
    "name", ["mnist-1", "mnist-12-int8", "version-RFB-320", "feastconv*", "gptneox*"]
)
def test_zoo_models_that_noise_does_not_move_get_inputs_that_do(name):
    expectation = verdicts.expect(fetched(f"zoo:{name}", Settings(mirror=zoo_data("mirror"))))
    assert expectation.reference is Reference.ONNXRUNTIME
    assert not verdicts.judge(expectation, due(expectation), "fp16").weak

import numpy as np
import pytest

from model_zoo import STYLES, FetchError, InputGenerator, InputHints, pinned_shapes, sample_feed
from tests.model_zoo.samples import fetched, save, weights


@pytest.fixture
def model(tmp_path):
    return lambda graph, **constants: fetched(save(tmp_path / "m.onnx", graph, **constants))


def taking(inputs):
    return f"({inputs}) => (float y) {{ y = Constant<value_float = 0.0>() }}"


def shapes_of(feed):
    return {name: value.shape for name, value in feed.items()}


def test_indices_stay_within_the_smallest_table_that_they_reach(model):
    graph = """(int32[B, S] a) => (float[] y, float[] z) {
        wide = Cast<to = 7>(a) flat = Flatten<axis = 0>(wide)
        y = Gather(big, a) z = Gather<axis = -1>(small, flat) }"""
    feed = sample_feed(model(graph, big=weights(900, 8), small=weights(300, 7)))
    assert set(feed["a"].flat) == set(range(7))


def test_indices_into_another_input_follow_its_size(model):
    graph = "(float[rows, 16] x, int64[2, 500] e) => (float[] y) { h = Relu(x) y = Gather(h, e) }"
    hints = InputHints(shapes=[{"x": (11, 16)}])
    assert set(sample_feed(model(graph), hints)["e"].flat) == set(range(11))


def test_axes_are_distinct_and_in_range(model):
    graph = "(float[2, 6] x, int64[2] axes) => (float[] y) { y = ReduceSum(x, axes) }"
    assert sample_feed(model(graph))["axes"].tolist() == [0, 1]


def test_a_decoder_gets_a_prompt_and_then_a_step_whose_inputs_agree(model):
    inputs = """int64[batch, seq] ids, int64[batch, total] attention_mask,
        int64[batch, seq] position_ids, float[batch, 2, past_len, 8] key, bool[1] use_cache"""
    generator = InputGenerator(model(taking(inputs)))
    prompt, step = (generator.feed(each, STYLES[0]) for each in generator.proposed_shapes()[:2])
    assert list(shapes_of(prompt).values())[:4] == [(1, 24), (1, 24), (1, 24), (1, 2, 0, 8)]
    assert prompt["attention_mask"].all()
    assert prompt["position_ids"].tolist() == [list(range(24))]
    assert list(shapes_of(step).values())[:4] == [(2, 1), (2, 20), (2, 1), (2, 2, 19, 8)]
    assert step["attention_mask"].tolist() == [[1] * 20, [0] * 6 + [1] * 14]
    assert step["position_ids"].tolist() == [[19], [13]]
    assert [prompt["use_cache"].item(), step["use_cache"].item()] == [False, True]


def test_group_query_attention_says_what_its_cache_and_its_lengths_are(model):
    graph = """(float[B, S, 64] x, float[B, H, P, D] k, float[B, H, P, D] v, int32[B] a, int32 b)
        => (float[] y) { y =
        com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(x, , , k, v, a, b) }"""
    generator = InputGenerator(model(graph))
    step = generator.feed(generator.proposed_shapes()[1], STYLES[0])
    assert (step["x"].shape, step["k"].shape) == ((2, 1, 64), (2, 2, 19, 8))
    assert (step["a"].tolist(), step["b"]) == ([19, 19], 20)


def test_tokens_stay_within_the_tables_of_fused_embeddings(model):
    graph = """(int32[B, S] a, int32[B, S] b, int64[B, S] c) => (float[] y, float[] z) {
        y = com.microsoft.EmbedLayerNormalization(a, b, words, places, kinds, gamma, gamma)
        z = com.microsoft.GatherBlockQuantized(words, c, gamma) }"""
    tables = {"words": weights(9, 8), "places": weights(200, 8), "kinds": weights(2, 8)}
    feed = sample_feed(model(graph, gamma=weights(8), **tables))
    assert [int(feed[name].max()) for name in "abc"] == [8, 1, 8]


@pytest.mark.parametrize(
    ("inputs", "shapes"),
    [
        ("float[N, 3, ?, ?] input_1, float[N, 2] image_shape", [(1, 3, 416, 416), (1, 2)]),
        ("float[3, height, width] image", [(3, 224, 224)]),
        ("uint8[unk_1, unk_2, unk_3, 3] image_tensor", [(1, 224, 224, 3)]),
    ],
    ids=["yolov3", "r-cnn", "ssd_mobilenet"],
)
def test_the_zoos_detectors_get_their_shapes_with_no_settings(model, inputs, shapes):
    assert list(shapes_of(sample_feed(model(taking(inputs)))).values()) == shapes


def test_an_image_size_input_holds_the_images_size(model):
    detector = model(taking("float[N, 3, ?, ?] input_1, float[N, 2] image_shape"))
    feed = sample_feed(detector, InputHints(shapes=[{"input_1": (2, 3, 416, 320)}]))
    assert feed["image_shape"].tolist() == [[416, 320]] * 2


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("float[3, h, w]", (3, 160, 192)),
        ("uint8[a, b, c, 3]", (2, 160, 192, 3)),
        ("float[?, ?, ?, ?]", (2, 3, 160, 192)),
        ("float[n, 3, side, side]", (2, 3, 160, 160)),
        ("float[seq_len, batch, 32]", (17, 2, 32)),
        ("float[2, ?, 128]", (2, 2, 128)),
    ],
)
def test_open_axes_are_sized_by_their_place_and_name(model, declared, expected):
    assert InputGenerator(model(taking(f"{declared} x"))).proposed_shapes()[1] == {"x": expected}


def test_an_input_of_unknown_rank_is_pinned_as_its_weights_demand(model):
    conv = model("(float[] x) => (float[] y) { y = Conv(x, w) }", w=weights(4, 5, 3, 3))
    assert pinned_shapes(conv) == {"x": (1, 5, 224, 224)}
    assert InputGenerator(conv).proposed_shapes() == [{"x": (1, 5, 224, 224)}]


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (7,), (1, 40), (2, 9, 3), (1, 1, 1, 1, 6, 5)])
def test_every_style_fills_every_shape_repeatably(model, shape):
    generator = InputGenerator(model(taking("float[] x, uint8[] p, bool[] q, string[] s")))
    for style in STYLES:
        feed, again = (generator.feed(dict.fromkeys("xpqs", shape), style) for _ in range(2))
        np.testing.assert_equal(feed, again)
        assert set(shapes_of(feed).values()) == {shape}
        assert ((style.low <= feed["x"]) & (feed["x"] <= style.high)).all()


def test_hints_give_values_and_ranges(model):
    hints = InputHints(values={"a": 3, "b": [[1, 2]]}, ranges={"c": (5, 6)})
    feed = sample_feed(model(taking("float[2] a, int64[n, m] b, int64[99] c")), hints)
    assert (feed["a"].tolist(), feed["b"].tolist(), set(feed["c"])) == ([3, 3], [[1, 2]], {5, 6})


@pytest.mark.parametrize(
    ("hints", "cause"),
    [
        (InputHints(values={"z": 1}), "no input 'z'; its inputs are 'x'"),
        (InputHints(shapes=[{"x": (1, 4)}]), "cannot be"),
        (InputHints(values={"x": [1, 2, 3]}), r"not \(3,\)"),
        (InputHints(values={"x": "many"}), "unusable"),
        (InputHints(values={"x": 1.5}), "unusable"),
        (InputHints(ranges={"x": (0, 300)}), "beyond"),
        (InputHints(shapes=[{"x": (10**12, 3)}]), "too large"),
    ],
)
def test_hints_that_do_not_fit_are_refused(model, hints, cause):
    with pytest.raises(FetchError, match=cause):
        sample_feed(model(taking("uint8[n, 3] x")), hints)

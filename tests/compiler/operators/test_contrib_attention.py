"""The attentions of the com.microsoft domain, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.compiler.operators.nodes import MICROSOFT, OneNode, floats, integers, stored, symbolic


def ints(*values):
    return np.array(values, np.int32)


X = symbolic(floats(2, 3, 8), 0, 1)
WEIGHTS, BIAS = stored(floats(8, 24)), stored(floats(24))
PADDING = ints([1, 1, 0], [0, 0, 0])
MASKS = {
    "none": None,
    "lengths": symbolic(ints(2, 3)),
    "ends and starts": symbolic(ints(3, 2, 1, 0)),
    "by key": symbolic(PADDING),
    "by query and key": (floats(2, 3, 3) > -0.5).astype(np.int32),
}


def contrib(operator, *operands, **attributes):
    return OneNode(operator, *operands, **attributes, **MICROSOFT)


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_each_form_of_mask(mask, unidirectional):
    node = contrib(
        "Attention", X, WEIGHTS, BIAS, MASKS[mask], num_heads=2, unidirectional=unidirectional
    )
    # Scores that are lowered by 10,000 keep three decimals.
    node.matches_runtime(tolerance=1e-3 if "by" in mask or "starts" in mask else 1e-5)


def test_attention_with_a_past(target):
    mask, past = ints([0, 1, 1, 1, 1], [1] * 5), symbolic(floats(2, 2, 2, 2, 4), 1, 3)
    options = {"num_heads": 2, "unidirectional": 1, "scale": 0.7, "mask_filter_value": -3.0}
    contrib("Attention", X, WEIGHTS, BIAS, mask, past, outputs=2, **options).matches_runtime(target)


def test_attention_with_narrower_values_and_a_bias_on_the_scores():
    operands = X, WEIGHTS, BIAS, None, None, floats(1, 2, 3, 3)
    contrib("Attention", *operands, num_heads=2, qkv_hidden_sizes=[10, 10, 4]).matches_runtime()


@pytest.mark.parametrize("columns", [(), (24,)])
def test_quantised_attention(columns, target):
    x, w = symbolic(integers(2, 3, 8), 0, 1), stored(integers(8, 24))
    scales = np.float32(0.01), stored(floats(*columns, low=0.001, high=0.01))
    zeros = np.uint8(120), stored(np.full(columns, 131, np.uint8))
    operands = x, w, BIAS, *scales, ints(4, 5), *zeros, floats(2, 2, 2, 2, 4)
    node = contrib("QAttention", *operands, num_heads=2, unidirectional=1, outputs=2)
    node.matches_runtime(target)


K, V = symbolic(floats(2, 4, 8), 0, 1), symbolic(floats(2, 4, 8, high=2), 0, 1)
PAST = symbolic(floats(2, 2, 2, 4), 0, 2), symbolic(floats(2, 2, 2, 4, high=2), 0, 2)


@pytest.mark.parametrize(
    ("operands", "options"),
    [
        ((X, K, floats(2, 4, 6), stored(floats(22))), {}),
        ((X, K, V, None, ints(2, 4), floats(2, 1, 3, 4)), {"scale": 0.3}),
        ((X, K, V, None, ints([1, 0, 1, 1], [1, 1, 0, 0])), {}),
        ((X, floats(2, 2, 4, 4), floats(2, 2, 4, 4, high=2), BIAS), {}),
        ((X, X, X, BIAS, None, None, *PAST), {"unidirectional": 1, "outputs": 3}),
        ((X, X, X), {"unidirectional": 1, "outputs": 3}),
    ],
)
def test_multi_head_attention(operands, options, target):
    contrib("MultiHeadAttention", *operands, num_heads=2, **options).matches_runtime(target)


def test_multi_head_attention_gives_its_scores():
    node = contrib("MultiHeadAttention", X, K, V, None, ints(2, 4), num_heads=2, outputs=4)
    node.model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    node.matches_runtime(tolerance=1e-7)


def test_packed_layouts_give_what_separate_inputs_do():
    """ONNX Runtime has these on GPUs only."""
    qkv = floats(2, 3, 2, 3, 4)
    q, k, v = (qkv[:, :, :, i].reshape(2, 3, 8) for i in range(3))
    expected = contrib("MultiHeadAttention", q, k, v, num_heads=2).run()
    contrib("MultiHeadAttention", qkv, num_heads=2).gives(*expected)
    contrib("MultiHeadAttention", q, qkv[:, :, :, 1:], num_heads=2).gives(*expected)


def test_a_shared_buffer_is_filled_where_a_past_would_grow(target):
    x, past = X.array, floats(2, 2, 2, 2, 4)
    y, present = contrib("Attention", x, WEIGHTS, BIAS, None, past, num_heads=2, outputs=2).run()

    def buffer(state):
        return np.pad(state, [(0, 0)] * 3 + [(0, 7 - state.shape[3]), (0, 0)], constant_values=9)

    operands = x, WEIGHTS, BIAS, None, buffer(past), None, ints(2)
    node = contrib("Attention", *operands, num_heads=2, past_present_share_buffer=1, outputs=2)
    node.gives(y, buffer(present), target=target)


ANGLES = floats(16, 8, low=-3, high=3)
TABLES = stored(np.cos(ANGLES)), stored(np.sin(ANGLES))


def grouped(lengths, queries, held, *more, packed=False, total=None, outputs=3, **options):
    """Four query heads and two of keys, 16 wide. `held` is the length of the past's buffer."""
    batch = len(lengths)
    q, k, v = (floats(batch, queries, 16 * n, high=1 + i) for i, n in enumerate((4, 2, 2)))
    new = [np.concatenate([q, k, v], 2), None, None] if packed else [q, k, v]
    new = [x if x is None else symbolic(x, 0, 1) for x in new]
    past = [
        None if held is None else symbolic(floats(batch, 2, held, 16, high=n), 0, 2) for n in (1, 2)
    ]
    sizes = symbolic(ints(*lengths) - 1), np.int32(total or max(lengths))
    heads = {"num_heads": 4, "kv_num_heads": 2}
    return contrib(
        "GroupQueryAttention", *new, *past, *sizes, *more, **heads, outputs=outputs, **options
    )


@pytest.mark.parametrize(
    ("lengths", "queries", "held"),
    [
        pytest.param([4, 4], 4, None, id="prompt without a cache"),
        pytest.param([4, 4], 4, 0, id="prompt"),
        pytest.param([4, 2], 4, 0, id="padded prompt"),
        pytest.param([4], 4, 9, id="prompt into a buffer"),
        pytest.param([7], 3, 4, id="second prompt"),
        pytest.param([6, 6], 1, 5, id="step"),
        pytest.param([6, 3], 1, 5, id="step at two lengths"),
        pytest.param([6, 3], 1, 9, id="step in a buffer"),
    ],
)
def test_group_query_attention_through_a_generation(lengths, queries, held, target):
    grouped(lengths, queries, held, *TABLES, do_rotary=1, packed=True).matches_runtime(target)


@pytest.mark.parametrize(
    ("more", "options"),
    [
        ((), {"scale": 0.4, "softcap": 1.5}),
        ((), {"local_window_size": 2}),
        ((), {"smooth_softmax": 1}),
        ((), {"causal": 0}),
        ((), {"qk_output": 1, "outputs": 4}),
        ((), {"qk_output": 2, "outputs": 4}),
        (TABLES, {"do_rotary": 1, "rotary_interleaved": 1}),
        ((*TABLES, np.array([[9, 2, 5]])), {"do_rotary": 1}),
        ((None, None, None, floats(1, 4, 3, 7)), {"softcap": 2.0}),
        ((None, None, None, None, stored(floats(4, high=3))), {}),
    ],
)
def test_the_options_of_group_query_attention(more, options):
    grouped([7], 3, 4, *more, **options).matches_runtime()


@pytest.mark.parametrize(
    ("lengths", "queries", "capacity", "resident"),
    [([2], 2, 3, 2), ([9], 9, 3, 3), ([9], 9, 5, 3), ([11], 4, 5, 5), ([9, 2], 1, 5, 2)],
)
def test_a_cache_that_is_a_sliding_window(lengths, queries, capacity, resident, target):
    """ONNX Runtime leaves the rows after the resident ones uninitialised."""
    bias = floats(1, 1, queries, max(lengths))
    options = {"do_rotary": 1, "local_window_size": 3, "sliding_window_cache": 1}
    node = grouped(lengths, queries, capacity, *TABLES, None, bias, **options)
    for ours, theirs in zip(node.run(target), node.expected(), strict=True):
        rows = slice(resident if ours.ndim == 4 else None)
        np.testing.assert_allclose(ours[..., rows, :], theirs[..., rows, :], atol=1e-5)


@pytest.mark.parametrize(("kind", "scales"), [("PER_TENSOR", 1), ("PER_CHANNEL", 32)])
def test_a_cache_in_int8(kind, scales):
    scale = stored(floats(scales, low=0.02, high=0.03))
    options = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": 8}
    past = [integers(1, 2, 4, 16, dtype=np.int8) // n for n in (2, 3)]
    new = floats(1, 3, 64), floats(1, 3, 32), floats(1, 3, 32, high=2)
    operands = *new, *past, ints(6), np.int32(7), *[None] * 5, scale, scale
    node = contrib(
        "GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=3, **options
    )
    node.matches_runtime()


def test_group_query_attention_normalises_queries_and_keys():
    """ONNX Runtime does so on GPUs only, so it is given normalised inputs."""
    weights = floats(16), floats(16, high=2)
    fused = grouped([7], 3, 4, *TABLES, *[None] * 5, *weights, do_rotary=1)
    plain = grouped([7], 3, 4, *TABLES, do_rotary=1)
    for name, weight in zip(("x0", "x1"), weights, strict=True):
        x = plain.feed[name].reshape(1, 3, -1, 16)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight
        plain.feed[name] = x.reshape(1, 3, -1)
    fused.gives(*plain.expected())


@pytest.mark.parametrize(
    ("shape", "positions", "options"),
    [
        ((2, 3, 32), [[4, 0, 9], [1, 2, 3]], {}),
        ((2, 3, 32), [5], {"interleaved": 1}),
        ((2, 3, 48), [5], {"num_heads": 2, "rotary_embedding_dim": 16}),
        ((2, 4, 3, 16), [[4, 0, 9], [1, 2, 3]], {}),
    ],
)
def test_rotary_embedding(shape, positions, options, target):
    operands = symbolic(floats(*shape), 0), np.array(positions), *TABLES
    contrib("RotaryEmbedding", *operands, **options).matches_runtime(target)


@pytest.mark.parametrize("layout", [0, 1])
def test_multimodal_rotary_embedding(layout):
    positions = floats(3, 2, 3, low=0, high=15).astype(np.int64)
    options = {"mrope_section": [3, 3, 2], "mrope_layout": layout, "scale": 0.5, "num_heads": 2}
    contrib("MRotaryEmbedding", floats(2, 3, 32), positions, *TABLES, **options).matches_runtime()


@pytest.mark.parametrize("held", [None, 0, 4])
def test_a_past_that_is_shorter_than_the_lengths_say_is_refused(held):
    grouped([6], 1, held).is_refused("more than the past and the new tokens")


@pytest.mark.parametrize("held", [4, 12])
def test_with_padded_chunks_the_total_is_only_a_bound(held):
    """The results for the padding are unspecified."""
    node = grouped([7, 5], 4, held, *TABLES, *[None] * 7, ints(3, 1), total=12, do_rotary=1)
    (ours, *_), (theirs, *_) = node.run(), node.expected()
    is_token = np.arange(4) < [[3], [1]]
    np.testing.assert_allclose(ours[is_token], theirs[is_token], atol=1e-5)
    assert np.isfinite(ours).all()


@pytest.mark.parametrize(
    ("lengths", "queries", "held"), [([4, 4], 4, 4), ([7], 3, 7), ([6, 3], 1, 9)]
)
def test_a_layer_without_new_keys_reads_the_cache_of_another(lengths, queries, held, target):
    batch = len(lengths)
    query, empty = symbolic(floats(batch, queries, 64), 1), floats(batch, 0, 32)
    past = [symbolic(floats(batch, 2, held, 16, high=n), 2) for n in (1, 2)]
    operands = query, empty, empty, *past, ints(*lengths) - 1, np.int32(max(lengths)), *TABLES
    options = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": 3}
    contrib("GroupQueryAttention", *operands, **options).matches_runtime(target)


@pytest.mark.parametrize(
    ("is_bidirectional", "buckets"),
    [(1, [3, 3, 2, 2, 2, 1, 0, 5, 6, 6, 6, 7, 7]), (0, [5, 4, 4, 3, 2, 1, 0, 0, 0, 0, 0, 0, 0])],
)
def test_relative_position_bias_has_the_buckets_of_t5(is_bidirectional, buckets):
    """ONNX Runtime has it on GPUs only."""
    table = np.arange(16, dtype=np.float32).reshape(8, 2)
    options = {"max_distance": 12, "is_bidirectional": is_bidirectional}
    (y,) = contrib("RelativePositionBias", table, np.int64(13), np.int64(13), **options).run()
    assert y[0, :, 6].tolist() == [buckets, [8 + each for each in buckets]]


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        (contrib("Attention", X, WEIGHTS), "'num_heads' is required"),
        (contrib("Attention", X, WEIGHTS, num_heads=0), "num_heads is 0"),
        (contrib("Attention", X, WEIGHTS, num_heads=2.0), "must be INT"),
        (contrib("Attention", X, WEIGHTS, num_heads=2, heads=2), "no attribute 'heads'"),
        (contrib("Attention", X, num_heads=2), "at least 2"),
        (contrib("Attention", X, WEIGHTS, None, floats(2), num_heads=2), "'mask_index'.*float"),
        (contrib("Attention", X, WEIGHTS, num_heads=3), "multiple of the 3 heads"),
        (contrib("Attention", X, WEIGHTS, floats(23), num_heads=2), "bias has the wrong size"),
        (contrib("MultiHeadAttention", X, K, num_heads=2), r"input 2 \(value\) is required"),
        (grouped([4], 4, 0, do_rotary=1), r"input 7 \(cos_cache\) is required"),
        (contrib("Attention", X, WEIGHTS, num_heads=2, unidirectional=2), "must be 0 or 1"),
        (contrib("RotaryEmbedding", X, np.int64(0), floats(4, 0), floats(4, 0)), "is empty"),
        (grouped([4], 4, 0, local_window_size=-2), "local_window_size"),
    ],
)
def test_a_malformed_node_is_invalid(node, cause):
    node.is_invalid(cause)

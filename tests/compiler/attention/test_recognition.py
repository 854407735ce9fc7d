"""The pass that fuses attention. Its graphs are evaluated in NumPy, against ONNX Runtime."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import compiler
from compiler import frontend, passes
from compiler.hardware.architectures import GPUS
from compiler.ir import primitives as p
from compiler.ir.dims import Bindings, Symbol
from compiler.ir.evaluate import evaluate
from compiler.ir.graph import Graph
from compiler.ir.missed import MissedFastPaths
from farm.verdicts import TOLERANCES, compare
from tests.compiler.attention import spellings
from tests.compiler.attention.spellings import attention_model, padded_causal_model, random_feed
from tests.compiler.checks import VERIFY, kernel_counts, launches, noise, optimized
from tests.compiler.network import Network
from tests.compiler.passes.test_widening import retyped
from tests.compiler.references import open_session

TYPES = pytest.mark.parametrize("dtype", [np.float32, np.float16])


def fused(model, precision="fp16"):
    """The optimised graph, and its Attention node."""
    graph = optimized(model, precision)
    assert not any(isinstance(node.op, p.MatMul) for node in graph.walk())
    return graph, next(node for node in graph.walk() if isinstance(node.op, p.Attention))


def results_of(graph, feed):
    sizes = Bindings()
    for param, array in zip(graph.params, feed.values(), strict=True):
        for dim, size in zip(param.shape, array.shape, strict=True):
            if isinstance(dim, Symbol):
                sizes.bind(dim, size)
    return evaluate(graph, list(feed.values()), sizes)


def assert_same_meaning(model, graph, feed):
    (actual,), (expected,) = results_of(graph, feed), open_session(model).run(None, feed)
    assert compare(actual, expected, TOLERANCES["fp16"]).problem is None


def key_ranges(graph, node, feed):
    ranges = results_of(Graph(graph.params, graph.nodes, node.op.key_ranges(node.inputs)), feed)
    return [each.ravel().tolist() for each in np.broadcast_arrays(*ranges)]


@TYPES
@pytest.mark.parametrize("batch_and_heads", [(2, 3), (1, 1)])
@pytest.mark.parametrize("spelling", spellings.SPELLINGS)
def test_each_spelling_is_fused_and_keeps_its_meaning(spelling, batch_and_heads, dtype):
    shape = (*batch_and_heads, 60, 20)
    model = attention_model(spelling, shape, dtype=dtype)
    assert_same_meaning(model, fused(model)[0], random_feed(shape, dtype=dtype))


@pytest.mark.parametrize("length", [60, 300, "length"], ids=["folded", "computed", "open"])
@pytest.mark.parametrize("spelling", spellings.BANDED)
def test_a_band_becomes_key_ranges_and_its_mask_is_not_read(spelling, length):
    net = Network()
    x = net.input("q", [1, 2, length, 16])
    model = net.model(spelling(net, x, x, x, np.float32), opset=23)
    graph, node = fused(model)
    count = 70 if length == "length" else length
    feed = {"q": random_feed((1, 2, count, 16))["q"]}
    first, end = key_ranges(graph, node, feed)
    window = 50 if spelling is spellings.sliding_window else count
    assert np.maximum(first, 0).tolist() == [max(i + 1 - window, 0) for i in range(count)]
    assert end == list(range(1, count + 1))
    assert node.op.steps == ()
    assert_same_meaning(model, graph, feed)


@pytest.mark.parametrize("spelling", [spellings.upcast_softmax, spellings.sliced_buffer])
def test_the_band_of_new_tokens_starts_after_the_cache(spelling):
    shapes = (1, 2, 3, 16), (1, 2, 40, 16)
    graph, node = fused(attention_model(spelling, *shapes))
    assert key_ranges(graph, node, random_feed(*shapes))[1] == [38, 39, 40]


@pytest.mark.parametrize("length", [40, 1024])
def test_a_query_that_a_finite_mask_hides_everything_from_still_sees_later_keys(length):
    model = padded_causal_model(length, float(np.finfo(np.float32).min))
    feed = random_feed((1, 2, length, 8)) | {"present": np.arange(length).reshape(1, 1, 1, -1) > 2}
    graph, node = fused(model)
    assert_same_meaning(model, graph, feed)
    assert node.op.has_key_ranges == (length == 1024)
    if node.op.has_key_ranges:
        first, end, needs_mask = key_ranges(graph, node, feed)
        assert needs_mask == [True] * 3 + [False] * (length - 3)
        assert (first[2:5], end[2:5]) == ([0, 3, 3], [length, 4, 5])


def test_padding_does_not_stop_a_band_of_minus_infinity_from_being_skipped():
    graph, node = fused(padded_causal_model(40, -np.inf))
    feed = random_feed((1, 2, 40, 8)) | {"present": np.ones((1, 1, 1, 40), bool)}
    assert key_ranges(graph, node, feed)[1] == list(range(1, 41))


@pytest.mark.parametrize("mask_shape", [(2, 1, 1, 7), (1, 1, 1, 1), (2, 1, 7, 7)])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_mask_whose_open_sizes_are_other_symbols_than_the_keys(batch, mask_shape):
    net = Network()
    q, kv = net.input("q", ["batch", 4, "length", 8]), net.input("kv", ["batch", 2, "length", 8])
    mask, kv = net.input("mask", ["b", 1, "m", "n"]), spellings.repeated_heads(net, kv, 2)
    model = net.model(spellings.plain(net, q, kv, kv, np.float32, lambda s: s + mask))
    graph, node = fused(model)
    assert node.inputs[1].shape[1] == 2
    feed = {"q": noise(batch, 4, 7, 8), "kv": noise(batch, 2, 7, 8), "mask": noise(*mask_shape)}
    assert_same_meaning(model, graph, feed)


def test_values_whose_open_batch_is_another_symbol_than_the_weights():
    net = Network()
    q, v = net.input("q", ["a", 2, 5, 8]), net.input("v", ["b", 2, 5, 8])
    model = net.model(spellings.plain(net, q, q, v, np.float32))
    assert_same_meaning(model, fused(model)[0], {"q": noise(1, 2, 5, 8), "v": noise(3, 2, 5, 8)})


@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_every_card_has_a_kernel_for_the_largest_heads_with_open_sizes_and_masks(precision):
    def spelling(net, q, k, v, dtype):
        bias = spellings.transposed(net, net.Slice(k, [0], [1], [3]))
        return spellings.plain(net, q, k, v, dtype, lambda s: net.Max(s + bias, bias))

    for card in ("sm_86", "sm_90", "gfx908", "gfx1030", "gfx1100"):
        size = 256 if precision == "fp16" and GPUS[card].matrix_cores else 128
        net = Network()
        x = net.input("x", [2, 2, "length", size])
        counts = kernel_counts(net.model(spelling(net, x, x, x, np.float32)), precision, card)
        assert ("attention" in counts) == ((card, precision) != ("gfx908", "fp32"))


def test_a_bf16_model_is_fused():
    model = retyped(attention_model(spellings.plain, (1, 2, 30, 8)), ml_dtypes.bfloat16)
    assert fused(model)[1].op.operand_type == np.float16


def test_a_mild_penalty_is_no_mask():
    def spelling(net, q, k, v, dtype):
        penalty = np.triu(np.full((30, 30), -3, dtype), 1)
        return spellings.plain(net, q, k, v, dtype, lambda s: s + penalty)

    assert not fused(attention_model(spelling, (1, 2, 30, 8)))[1].op.has_key_ranges


@pytest.mark.parametrize("spelling", [spellings.sdpa_causal, spellings.alibi, spellings.operator])
@pytest.mark.parametrize("shared_heads", [1, 2])
def test_grouped_heads_are_one_kernel_that_reads_each_key_once(spelling, shared_heads):
    shapes = (2, 6, 9, 16), (2, shared_heads, 9, 16)
    model = attention_model(spelling, *shapes, dtype=np.float16)
    graph, node = fused(model)
    assert node.inputs[1].shape[1] == shared_heads
    assert_same_meaning(model, graph, random_feed(*shapes, dtype=np.float16))
    assert kernel_counts(model) == {"attention": 1}


@pytest.mark.parametrize("spelling", [spellings.sdpa, spellings.sdpa_causal, spellings.operator])
def test_fp16_operands_are_not_copied_to_be_scaled_or_widened(spelling):
    model = attention_model(spelling, (2, 3, 300, 64), dtype=np.float16)
    assert kernel_counts(model) == {"attention": 1}


def test_a_scale_that_brings_an_operand_into_range_stays_before_the_product():
    def spelling(net, q, k, v, dtype):
        return spellings.plain(net, q * 0.03, k * 1e-3, v, dtype)

    model, feed = attention_model(spelling, (1, 2, 9, 8)), random_feed((1, 2, 9, 8))
    feed["q"] *= 1e5
    feed["k"] /= 3
    assert_same_meaning(model, fused(model)[0], feed)


@pytest.mark.parametrize(("precision", "size"), [("fp16", 256), ("fp32", 128)])
def test_heads_that_are_too_large_stay_two_products(precision, size):
    def kinds(size):
        return kernel_counts(attention_model(spellings.plain, (1, 2, 9, size)), precision)

    assert "matmul" not in kinds(size)
    assert kinds(size + 8)["matmul"] == 2


@pytest.mark.parametrize(
    ("before", "after", "size", "reason"),
    [
        ("Identity", "Identity", 264, "its head size of 264 is not between 1 and 256"),
        ("Identity", "Identity", "size", "its head size is open"),
        ("Erf", "Identity", 8, "Erf stands between the scores and the softmax"),
        ("Identity", "Sqrt", 8, "Sqrt changes the weights after the softmax"),
        ("Identity", "Identity", 8, None),
    ],
)
def test_an_attention_that_is_not_fused_says_why(before, after, size, reason):
    def spelling(net, q, k, v, dtype):
        scores = getattr(net, before)(net.MatMul(q, spellings.transposed(net, k)))
        return net.MatMul(getattr(net, after)(net.Softmax(scores)), v)

    graph = frontend.import_model(attention_model(spelling, (1, 2, 9, size)), None).graph
    passes.optimize(graph, "fp16", GPUS["sm_90"], VERIFY, missed := MissedFastPaths())
    notes = [each.partition(" (MatMul")[0] for each in missed.sentences()]
    assert notes == ([f"attention is not fused, because {reason}"] if reason else [])


def test_a_program_keeps_its_missed_fast_paths_when_it_is_saved(tmp_path):
    program = compiler.compile(attention_model(spellings.plain, (1, 1, 4, 8)), "sim:gfx942")
    program.save(tmp_path / "saved")
    (note,) = compiler.load(tmp_path / "saved").missed_fast_paths
    assert "fp32 matrix instructions" in note


def projected(spelling, dtype):
    def with_projection(net, q, k, v, dtype):
        heads = net.Transpose(spelling(net, q, k, v, dtype), perm=[0, 2, 1, 3])
        return net.MatMul(net.Reshape(heads, [1, 40, 64]), np.eye(64, dtype=np.float32))

    return attention_model(with_projection, (1, 4, 40, 16), (1, 2, 40, 16), dtype=dtype)


def test_the_fp32_mask_of_an_fp16_export_does_not_put_the_next_layer_in_fp32():
    graph = optimized(projected(spellings.sdpa_causal, np.float16))
    (product,) = (node.op for node in graph.nodes if isinstance(node.op, p.MatMul))
    assert product.operand_type == np.float16


def test_the_heads_are_stored_side_by_side_for_the_projection():
    attention, _ = launches(projected(spellings.sdpa_causal, np.float16))
    assert attention.written[0].shape == (1, 40, 64)


def test_an_interpreted_attention_of_format_1_keeps_its_scale_and_bias(tmp_path):
    def spelling(net, q, k, v, dtype):
        return spellings.plain(net, q, k, v, dtype, lambda s: s + np.arange(6, dtype=dtype))

    released = Path(__file__).parent / "released" / "version-1-interpreted.farm"
    compiler.load(released).save(tmp_path / "again")
    feed = random_feed((1, 2, 6, 8))
    (expected,) = open_session(attention_model(spelling, (1, 2, 6, 8))).run(None, feed)
    for path in (released, tmp_path / "again"):
        (actual,) = compiler.load(path).run(feed)
        assert compare(actual, expected, TOLERANCES["fp16"]).problem is None

"""The attention kernels on the simulator, or on the card that FARM_TEST_TARGET names."""

import os

import numpy as np
import pytest

import compiler
from compiler.codegen.family import Variant, by_cost
from compiler.codegen.gpu import attention
from compiler.ir import dims
from compiler.ir.dims import Bindings
from compiler.pipeline import compile_with
from compiler.runtime.sim import counting_bank_conflicts
from farm.verdicts import TOLERANCES, compare
from tests.compiler.attention import spellings
from tests.compiler.attention.spellings import attention_model, padded_causal_model, random_feed
from tests.compiler.checks import VERIFY, assert_right, launches, noise
from tests.compiler.network import END, Network
from tests.compiler.references import open_session

NAMED = os.environ.get("FARM_TEST_TARGET", "cpu")


def on(*cards, quick=()):
    """Runs a test on those simulated cards. It is slow on all but the `quick` ones."""
    simulated = [
        pytest.param(f"sim:{card}", marks=[] if card in quick else [pytest.mark.slow])
        for card in (*quick, *cards)
    ]
    return pytest.mark.parametrize("gpu", simulated if NAMED == "cpu" else [NAMED])


def awkward_model():
    """Open sizes, odd and unequal heads, a band with two edges, and operands along both axes."""
    net = Network()
    q, cache = net.input("q", [1, 2, "queries", 40]), net.input("cache", [1, 2, "keys", 112])
    k, v = net.Slice(cache, [0], [40], [3]), net.Slice(cache, [40], [END], [3])
    offsets = spellings.diagonals(net, q, k)
    hidden = net.Or(net.Greater(offsets, 0), net.Less(offsets, -150))
    factor, bias = (net.Slice(x, [0], [1], [3]) for x in (q, k))

    def change(scores):
        return net.Where(hidden, -np.inf, scores * factor + spellings.transposed(net, bias))

    return net.model(spellings.plain(net, q, k, v, np.float32, change))


def check_every_candidate(gpu, precision):
    model, remaining, used = awkward_model(), [], []

    def next_candidate(family, spec, architecture):
        if family is not attention.FAMILY:
            return by_cost(family, spec, architecture)
        if not used:
            # One that may split the keys does not at some sizes, and so covers its twin.
            remaining.extend(
                x for x in family.candidates(spec, architecture) if getattr(x, "splits_keys", True)
            )
        used.append(remaining.pop())
        return [Variant(used[-1])]

    session = open_session(model)
    while remaining or not used:
        program = compile_with(next_candidate, model, gpu, precision, None, VERIFY)
        tile = used[-1].tiling.tile_n
        for queries, keys in [(min(131, 4 * tile - 3), 4 * tile - 3), (3, 5 * tile + 170), (1, 1)]:
            feed = {"q": noise(1, 2, queries, 40), "cache": noise(1, 2, keys, 112)}
            (actual,), (expected,) = program.run(feed), session.run(None, feed)
            assert compare(actual, expected, TOLERANCES[precision]).problem is None, used[-1]
    assert len(used) > 1


@on("sm_90", "sm_80", "gfx942")
def test_every_candidate_on_matrix_cores_is_right_at_awkward_sizes(gpu):
    check_every_candidate(gpu, "fp16")


@on("sm_90")
def test_every_candidate_with_multiply_adds_is_right_at_awkward_sizes(gpu):
    check_every_candidate(gpu, "fp32")


@on("gfx1100", "gfx1201")
def test_the_chosen_kernels_of_other_cards_are_right_at_awkward_sizes(gpu):
    sizes = [(131, 150), (3, 400)]
    feeds = [{"q": noise(1, 2, m, 40), "cache": noise(1, 2, n, 112)} for m, n in sizes]
    assert_right(awkward_model(), gpu, "fp16", *feeds)


@on("sm_90")
def test_persistent_blocks_take_several_tiles_of_queries_of_grouped_heads(gpu):
    def last_candidate(family, spec, architecture):
        return [Variant(family.candidates(spec, architecture)[-1])]

    # There are 2 tiles of queries for each of 68 heads, and the card has 132 multiprocessors.
    shapes = (34, 4, 70, 8), (34, 2, 70, 8)
    model = attention_model(spellings.sliding_window, *shapes, dtype=np.float16)
    feed = random_feed(*shapes, dtype=np.float16)
    assert_right(model, gpu, "fp16", feed, choose=last_candidate)


@on("sm_90", "gfx1100")
def test_the_largest_heads(gpu):
    shapes = (1, 1, 20, 256), (1, 1, 90, 256)
    model = attention_model(spellings.sdpa, *shapes, dtype=np.float16)
    assert_right(model, gpu, "fp16", random_feed(*shapes, dtype=np.float16))


@on("sm_90")
def test_bf16(gpu):
    shape = (1, 2, 45, 72)
    assert_right(attention_model(spellings.sdpa_causal, shape), gpu, "bf16", random_feed(shape))


@on(quick=["gfx942"])
def test_the_largest_heads_with_operands_that_do_not_fit_fp16(gpu):
    def spelling(net, q, k, v, dtype):
        return spellings.plain(net, q, k, net.Exp(v * 5.0), dtype)

    shape = (1, 1, 19, 256)
    program = assert_right(attention_model(spelling, shape), gpu, "fp16", random_feed(shape))
    (note,) = program.missed_fast_paths
    assert note.startswith("attention multiplies in fp32, because its operands may not fit fp16")


@on("sm_90")
def test_no_keys_give_zeros_and_no_queries_give_nothing(gpu):
    net = Network()
    q, k = net.input("q", ["batch", 2, "queries", 8]), net.input("k", ["batch", 2, "keys", 8])
    program = compiler.compile(net.model(spellings.plain(net, q, k, k, np.float32)), gpu, "fp16")
    for batch, queries, keys in [(1, 3, 0), (1, 0, 300), (0, 3, 300)]:
        (y,) = program.run({"q": noise(batch, 2, queries, 8), "k": noise(batch, 2, keys, 8)})
        np.testing.assert_array_equal(y, np.zeros((batch, 2, queries, 8)))


@on("gfx1030")
def test_fp16_without_matrix_cores(gpu):
    shape = (1, 2, 45, 72)
    assert_right(attention_model(spellings.sdpa_causal, shape), gpu, "fp16", random_feed(shape))


@on("gfx942", quick=["sm_90"])
def test_a_decoding_step_splits_the_keys_of_grouped_heads(gpu):
    shapes = (1, 6, 1, 16), (1, 2, 2000, 16)
    model = attention_model(spellings.sdpa, *shapes, dtype=np.float16)
    main, merge = launches(model)
    assert (main.kernel.kind, merge.kernel.kind) == ("attention", "attention_merge")
    assert main.blocks > 32
    assert_right(model, gpu, "fp16", random_feed(*shapes, dtype=np.float16))


@on(quick=["sm_90"])
def test_what_a_where_hides_has_no_effect(gpu):
    def spelling(net, q, k, v, dtype):
        used = net.input("used", [1, 1, 1, 150], bool)
        return spellings.plain(net, q, k, v, dtype, lambda s: net.Where(used, s, -1e4))

    shapes = (1, 2, 5, 16), (1, 2, 150, 16)
    feed = random_feed(*shapes) | {"used": np.arange(150).reshape(1, 1, 1, -1) % 50 < 7}
    feed["k"][:, :, ~feed["used"].ravel()] = [np.nan, np.inf] * 8
    assert_right(attention_model(spelling, *shapes), gpu, "fp16", feed)


@on(quick=["sm_90"])
def test_scores_may_grow_from_tile_to_tile_and_far_beyond_fp16(gpu):
    shapes = (1, 1, 9, 16), (1, 1, 400, 16)
    feeds = [random_feed(*shapes) for _ in range(3)]
    # Whole numbers are exact in fp16, so rounding cannot change which key wins.
    for feed, q_scale, k_scale in zip(feeds, (1, 64, 4096), (1, 8, 64), strict=True):
        feed["q"] = feed["q"].round() * q_scale
        feed["k"] = (
            feed["k"] * np.linspace(0, 30, 400, dtype=np.float32)[:, None]
        ).round() * k_scale
    assert_right(attention_model(spellings.plain, *shapes), gpu, "fp16", *feeds)


@on("sm_90")
def test_ranges_that_are_found_when_the_program_runs(gpu):
    model, position = padded_causal_model(1024, -1e30), np.arange(1024).reshape(1, 1, 1, -1)
    feed = random_feed((1, 2, 1024, 8)) | {"present": (position > 140) & (position != 900)}
    assert_right(model, gpu, "fp16", feed)


def test_cdna_reads_and_writes_its_tiles_without_bank_conflicts():
    shape = (1, 1, 64, 128)
    model = attention_model(spellings.plain, shape, dtype=np.float16)
    with counting_bank_conflicts() as cycles:
        assert_right(model, "sim:gfx942", "fp16", random_feed(shape, dtype=np.float16))
    assert cycles.needed > 0
    assert cycles.lost_to_conflicts == 0


@pytest.mark.parametrize(
    ("length", "expected"), [(128, "double_buffered"), (4096, "warp_specialized")]
)
def test_open_sizes_launch_the_main_loop_that_suits_their_length(length, expected):
    net = Network()
    x = net.input("x", [2, 16, "length", 128], np.float16)
    found = launches(net.model(spellings.upcast_softmax(net, x, x, x, np.float16)))
    sizes = Bindings()
    for symbol in dims.symbols_of(*(each.blocks for each in found)):
        sizes.bind(symbol, length)
    (launched,) = (each for each in found if sizes(each.blocks))
    assert f"attention::{expected}<" in launched.kernel.source

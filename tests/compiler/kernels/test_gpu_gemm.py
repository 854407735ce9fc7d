"""The GPU's GEMM kernels: which is chosen, its results, and NVIDIA's machine code for it."""

import dataclasses
import itertools
import os
import re

import numpy as np
import pytest

import compiler
from compiler import codegen, targets
from compiler.codegen.family import Variant, by_cost
from compiler.codegen.gpu import gemm
from compiler.codegen.gpu.gemm.gemv import GemvConfig
from compiler.codegen.gpu.gemm.tiled import TiledConfig
from compiler.codegen.gpu.gemm.warp_specialized import WarpSpecializedConfig
from compiler.hardware.architectures import GPUS
from compiler.ir.missed import MissedFastPaths
from compiler.pipeline import compile_with
from compiler.runtime.sim import SimDriver
from compiler.schedule import schedule_graph
from farm.verdicts import TOLERANCES, compare
from tests.compiler.checks import VERIFY, kernel_counts, launches, noise, optimized
from tests.compiler.gpus.machine_code import disassemble
from tests.compiler.gpus.toolchains import real_toolchain
from tests.compiler.network import Network
from tests.compiler.references import open_session

NAMED = os.environ.get("FARM_TEST_TARGET")


@pytest.fixture
def small_hopper(monkeypatch):
    """With two multiprocessors, a block of a small GEMM has several tiles."""
    if NAMED and (architecture := targets.resolve(NAMED).architecture) and architecture.tma:
        return NAMED
    monkeypatch.setitem(GPUS, "sm_90", dataclasses.replace(GPUS["sm_90"], multiprocessors=2))
    return "sim:sm_90"


def choosing(kind, pick):
    """A chooser that gives each GEMM `pick(candidates)`, out of its candidates of one class."""

    def choose(family, spec, architecture):
        if family is not gemm.FAMILY:
            return by_cost(family, spec, architecture)
        found = [each for each in family.candidates(spec, architecture) if isinstance(each, kind)]
        return [Variant(config) for config in pick(found)]

    return choose


def first(kind, is_wanted):
    return choosing(kind, lambda configs: [next(filter(is_wanted, configs))])


def having(**fields):
    return first(WarpSpecializedConfig, lambda c: fields.items() <= dataclasses.asdict(c).items())


def in_turn(kind, used):
    def pick(configs):
        used.append((configs[len(used) % len(configs)], len(configs)))
        return [used[-1][0]]

    return choosing(kind, pick)


def assert_matches(program, model, precision, *feeds):
    session = open_session(model)
    for feed in feeds:
        for actual, expected in zip(program.run(feed), session.run(None, feed), strict=True):
            assert compare(actual, expected, TOLERANCES[precision]).problem is None


def check(choose, model, target, *feeds, precision="fp16"):
    program = compile_with(choose, model, target, precision, None, VERIFY)
    assert_matches(program, model, precision, *feeds)
    return program


def gelu(net, x):
    return x * (net.Erf(x / 2**0.5) + 1.0) * 0.5


def test_ping_pong_in_clusters_at_any_size_when_replayed_and_when_saved(small_hopper, tmp_path):
    net = Network()
    x = net.input("x", ["rows", 200], width=200)
    model = net.model(net.linear(x, 200))
    feeds = [{"x": noise(rows, 200)} for rows in (700, 5, 0, 129, 129, 129)]
    program = check(having(ping_pong=True, cluster_m=2), model, small_hopper, *feeds)
    program.save(tmp_path / "saved.farm")
    assert_matches(compiler.load(tmp_path / "saved.farm"), model, "fp16", *feeds[1:4])


def test_an_epilogue_that_is_a_loop_with_a_residual(small_hopper):
    net = Network()
    x = net.input("x", [300, 136], width=136)
    model = net.model(gelu(net, net.linear(x, 136)) + x)
    choose = having(tile_n=128, ping_pong=True, unroll_passes=False)
    check(choose, model, small_hopper, {"x": noise(300, 136)})


def test_batches_of_products_whose_operands_are_views(small_hopper):
    net = Network()
    a, b = net.input("a", ["batch", 70, 96]), net.input("b", ["batch", 40, 64])
    product = net.MatMul(net.cut(net.Relu(a), 16, 80), net.Transpose(b, perm=[0, 2, 1]))
    feed = {"a": noise(3, 70, 96), "b": noise(3, 40, 64)}
    check(having(tile_n=32, consumers=1), net.model(net.Transpose(product)), small_hopper, feed)


WINDOWS = [
    (
        (2, 72, 9, 11),
        (40, 72, 3, 2),
        {"strides": [2, 1], "dilations": [1, 3], "pads": [0, 2, 1, 1]},
    ),
    ((3, 128, 50), (48, 64, 5), {"group": 2, "pads": [4, 0]}),
    ((2, 16, 5, 6, 7), (24, 16, 3, 1, 3), {"strides": [1, 2, 1], "pads": [1, 0, 1, 1, 0, 1]}),
]


@pytest.mark.parametrize(("shape", "filters", "window"), WINDOWS)
def test_im2col_loads_windows_of_every_kind(small_hopper, shape, filters, window):
    net = Network()
    x = net.input("x", ["batch", *shape[1:]])
    model = net.model(net.Conv(x, noise(*filters) / 8, **window))
    check(having(tile_n=32, consumers=1), model, small_hopper, {"x": noise(*shape)})


HALOS = [
    ((2, 32, 9, 11), (40, 32, 3, 3), {"pads": [1, 1, 1, 1], "strides": [2, 1]}),
    ((2, 3, 5, 6, 7), (24, 3, 3, 2, 5), {"pads": [1, 0, 3, 1, 0, 0]}),
    ((2, 80, 50), (32, 80, 3), {"pads": [2, 2], "dilations": [2]}),
    ((2, 32, 4, 40), (48, 16, 1, 2), {"group": 2}),
]


@pytest.mark.parametrize(("shape", "filters", "window"), HALOS)
def test_neighbouring_taps_share_a_tile_at_any_width(small_hopper, shape, filters, window):
    net = Network()
    x = net.input("x", ["batch", *shape[1:-1], "width"])
    model = net.model(net.Conv(x, noise(*filters) / 8, **window))
    choose = first(WarpSpecializedConfig, lambda c: c.step.halo and c.tile_n == 32)
    check(choose, model, small_hopper, {"x": noise(*shape)}, {"x": noise(1, *shape[1:-1], 5)})


@pytest.mark.parametrize(
    ("card", "precision", "columns"), [("sm_90", "fp32", 21), ("gfx942", "fp16", 24)]
)
def test_split_k_adds_uneven_shares_of_batched_products(card, precision, columns):
    net = Network()
    a, b = net.input("a", [2, 20, 1064]), net.input("b", [2, 1064, columns])
    model = net.model(net.Relu(net.MatMul(a, b) + noise(columns)))
    choose = first(TiledConfig, lambda c: c.k_splits == 3 and c.tile_m == 64)
    feed = {"a": noise(2, 20, 1064), "b": noise(2, 1064, columns) / 32}
    check(choose, model, NAMED or f"sim:{card}", feed, precision=precision)


@pytest.mark.parametrize(
    ("card", "precision"),
    [("sm_90", "fp16"), pytest.param("gfx942", "fp32", marks=pytest.mark.slow)],
)
def test_every_configuration_for_a_few_rows_at_ragged_sizes(card, precision):
    net, used = Network(), []
    x = net.input("x", ["rows", 2100], width=2100)
    model = net.model(*(net.MatMul(x + float(i), net.weights(2100, 9 + i)) for i in range(5)))
    feeds = [{"x": noise(rows, 2100)} for rows in (1, 7)]
    check(in_turn(GemvConfig, used), model, NAMED or f"sim:{card}", *feeds, precision=precision)
    assert len(set(used)) == used[0][1]


def templates(m, n, k, precision="fp16", card="sm_90"):
    net = Network()
    model = net.model(net.MatMul(net.input("x", [m, k]), np.ones((k, n), np.float32)))
    sources = [each.kernel.source for each in launches(model, precision, card)]
    found = (re.findall(r"^  (\w*gemm|GemvTile)<", source, re.MULTILINE) for source in sources)
    return set(itertools.chain(*found))


def test_the_kernel_is_chosen_by_shape_and_card():
    assert templates(4096, 768, 768) == {"warp_specialized_gemm"}
    assert templates(1, 1024, 2048) == templates(1, 1024, 2048, "fp32", "gfx942") == {"GemvTile"}
    assert templates("rows", 1024, 2048) >= {"GemvTile", "warp_specialized_gemm"}
    assert templates(32, 1000, 2048) == {"gemm"}
    assert templates(4096, 765, 768) == templates(4096, 768, 768, card="sm_80") == {"gemm"}


@pytest.mark.parametrize(("columns", "notes"), [(1024, 0), (1023, 1)])
def test_a_large_gemm_that_cannot_use_tma_says_why(columns, notes):
    net, missed = Network(), MissedFastPaths()
    model = net.model(net.MatMul(net.input("x", [1024, 1024]), noise(1024, columns)))
    schedule = schedule_graph(optimized(model), GPUS["sm_90"])
    codegen.note_missed_fast_paths(schedule, GPUS["sm_90"], missed)
    assert ["1023, is not a multiple of 8" in each for each in missed.sentences()] == [True] * notes


def test_a_long_sum_with_few_results_is_split_along_k():
    net = Network()
    model = net.model(net.MatMul(net.input("x", [32, 8192]), np.ones((8192, 512), np.float32)))
    for card in ("sm_90", "gfx942"):
        *_, multiply, add = launches(model, card=card)
        assert multiply.blocks >= 100
        assert "split_k.h" in add.kernel.source


def test_a_small_fp32_grid_asks_for_enough_shared_memory_to_be_spread_out(monkeypatch):
    net, asked, run = Network(), {}, SimDriver.launch
    model = net.model(net.MatMul(net.input("x", ["rows", 8]), noise(8, 16)))
    monkeypatch.setitem(GPUS, "sm_90", dataclasses.replace(GPUS["sm_90"], multiprocessors=2))

    def launch(driver, call, blocks):
        asked[blocks] = call.shared_bytes
        run(driver, call, blocks)

    monkeypatch.setattr(SimDriver, "launch", launch)
    feeds = [{"x": noise(16 * blocks, 8)} for blocks in (2, 4, 5)]
    check(
        first(TiledConfig, lambda c: c.tile_n == 16), model, "sim:sm_90", *feeds, precision="fp32"
    )
    # A multiprocessor has 228 KiB, and CUDA takes one for each block.
    resident = {blocks: (228 << 10) // (size + 1024) for blocks, size in asked.items()}
    assert (resident[2], resident[4]) == (1, 2)
    assert resident[5] > 2


@pytest.mark.parametrize("channels", [1, 32, 64])
def test_a_large_convolution_with_few_filters_shares_its_taps(channels):
    net = Network()
    x = net.input("x", [1, channels, 64, 64, 64])
    model = net.model(net.Conv(x, noise(32, channels, 3, 3, 3), pads=[1] * 6))
    assert any("skipping_halo<2>" in each.kernel.source for each in launches(model))


@pytest.mark.parametrize("kind", ["matmul", "conv"])
def test_a_gated_unit_that_is_one_product_needs_no_kernel_for_its_gate(kind):
    net = Network()
    x = net.input("x", [2, 16, 5, 16], width=16)
    both, axis = (net.linear(x, 48), -1) if kind == "matmul" else (net.conv(x, 48), 1)
    value, gate = net.Split(both, axis=axis, outputs=2)
    model, feed = net.model(value * gelu(net, gate)), {"x": noise(2, 16, 5, 16)}
    assert kernel_counts(model) == {"map": 1, kind: 2}  # The map converts the input.
    check(by_cost, model, NAMED or "sim:sm_90", feed)


def machine_code(choose, model, precision="fp16"):
    real_toolchain("sm_90")
    program = compile_with(choose, model, "cuda:sm_90", precision, None, compiler.Options())
    kernels = {each.name: each for each in program.kernels if each.kind in ("matmul", "conv")}
    assert [name for name, kernel in kernels.items() if kernel.spills] == []
    listings = (disassemble("sm_90", code.image) for code in program._compiled.code)
    return ["\n".join(each[name]) for each in listings for name in each if name in kernels]


def layer(rows, epilogue):
    net = Network()
    x = net.input("x", [rows, 768], width=768)
    return net.model(net.linear(epilogue(net, net.linear(x, 768), x).wide(768), 768))


def test_a_large_gemm_has_tma_overlapping_mmas_and_wide_stores_from_registers():
    for code in machine_code(by_cost, layer(4096, lambda net, y, x: net.Relu(y))):
        for instruction in ("UTMALDG", "HGMMA", "USETMAXREG", "DEPBAR.LE gsb0, 0x1", "STG.E.128"):
            assert instruction in code
        # The assembler would wait after every MMA if it could not keep the accumulators in place.
        assert code.count("WARPGROUP.DEPBAR") == 2
        assert not re.search(r"\b(LDS|STS|LDL|STL|STG\.E\.U16)\b", code)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [4000, "rows"])
@pytest.mark.parametrize("epilogue", [lambda net, y, x: y + x, lambda net, y, x: gelu(net, y)])
def test_the_largest_accumulators_that_are_offered_do_not_spill(rows, epilogue):
    def largest(configs):
        groups = ([c for c in configs if c.consumers == n and c.cluster == 1] for n in (2, 3))
        return [max(each, key=lambda c: c.accumulators_per_thread) for each in groups if each]

    assert machine_code(choosing(WarpSpecializedConfig, largest), layer(rows, epilogue))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [[32, 256, 56, 56], ["N", 256, "H", "W"]])
def test_the_largest_fp32_tile_that_is_offered_does_not_spill(shape):
    def largest(configs):
        return [max(configs, key=lambda c: c.accumulators_per_thread(GPUS["sm_90"]))]

    net = Network()
    x = net.input("x", shape, width=256)
    assert machine_code(choosing(TiledConfig, largest), net.model(net.conv(x, 256) + x), "fp32")


@pytest.mark.slow
def test_the_producer_has_registers_for_a_halo_at_open_sizes():
    net = Network()
    y = net.conv(net.input("x", ["N", 256, "H", "W"], width=256), 256)
    choose = first(WarpSpecializedConfig, lambda c: c.step.halo and c.ping_pong and c.tile_n == 96)
    assert machine_code(choose, net.model(net.GlobalAveragePool(y)))


def test_gelu_in_an_fp16_model_uses_fast_math():
    net = Network()
    x = net.input("x", [4096, 768], np.float16)
    model = net.model(net.Gelu(net.MatMul(x, noise(768, 768).astype(np.float16))), opset=20)
    (launch,) = launches(model)
    assert "fast_erf(" in launch.kernel.source

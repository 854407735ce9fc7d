"""AMD's GEMM main loop: what hipRTC makes of it, and its bank conflicts on the simulator."""

import numpy as np
import pytest

from compiler.codegen.family import Variant, by_cost
from compiler.codegen.gpu import gemm
from compiler.runtime.sim import counting_bank_conflicts
from tests.compiler.checks import assert_right, launches, noise, optimized, plan_of
from tests.compiler.gpus.amd_kernels import CARDS, build_with_hiprtc, tiled_kernels
from tests.compiler.gpus.main_loops import main_loops
from tests.compiler.network import Network


def square(size):
    net = Network()
    a, b = (net.input(name, [size, size], np.float16) for name in "ab")
    return net.model(net.MatMul(a, net.Transpose(b)))


def convolution(shape):
    net = Network()
    x = net.input("x", shape, width=shape[1])
    return net.model(net.Relu(net.conv(x, shape[1]) + x))


def choosing(pick):
    def choose(family, spec, architecture):
        if family is not gemm.FAMILY:
            return by_cost(family, spec, architecture)
        return [Variant(x) for x in pick(family.candidates(spec, architecture)) if x.k_splits == 1]

    return choose


def test_a_large_gemm_on_gfx942_has_a_large_tile_and_little_but_mfmas_in_its_loop():
    (launch,) = launches(square(4096), card="gfx942")
    assert 4096 * 4096 // launch.blocks >= 128 * 128
    (built,) = build_with_hiprtc("gfx942", [launch.kernel])
    assert built.loops[0].other_vector_instructions <= built.loops[0].matrix_instructions
    assert built.faults == []


@pytest.mark.slow
@pytest.mark.parametrize("card", CARDS)
def test_no_main_loop_spills_or_waits_for_a_load_in_the_step_that_issued_it(card):
    """With open sizes and padding, which take the most registers."""
    graph = optimized(convolution(["N", 256, "H", "W"]), card=card)
    tiled = choosing(lambda configs: [x for x in configs if hasattr(x, "tile_m")])
    results = build_with_hiprtc(card, tiled_kernels(plan_of(graph, card, tiled).main.launches()))
    assert len(results) >= 5
    for each in results:
        assert each.loops[0].global_bytes > 0
        assert each.faults == []


@pytest.mark.parametrize(("tile_m", "tile_k_bytes"), [(128, 128), (256, 64)])
def test_the_large_tiles_have_no_bank_conflicts(tile_m, tile_k_bytes):
    def pick(configs):
        wanted = (tile_m, tile_k_bytes, 1)
        return [next(x for x in configs if (x.tile_m, x.tile_k_bytes, x.k_splits) == wanted)]

    feed = {name: noise(136, 136, seed=i).astype(np.float16) for i, name in enumerate("ab")}
    with counting_bank_conflicts() as cycles:
        assert_right(square(136), "sim:gfx942", "fp16", feed, choose=choosing(pick))
    assert cycles.needed > 0
    assert cycles.lost_to_conflicts == 0


LOAD, MFMA = "global_load_dwordx4 v[0:3], v4, s[0:1]", "v_mfma_f32_16x16x16_f16 a[0:3]"


def loop_of(*body):
    branch = f"s_cbranch_scc1 {0xFFFF - len(body)}"
    return main_loops({4 * i: each for i, each in enumerate([*body, branch, "s_endpgm"])})[0]


def test_a_wait_just_after_its_load_is_seen():
    assert loop_of(LOAD, "s_waitcnt vmcnt(0)", MFMA, MFMA).load_cover == 0
    assert loop_of(LOAD, "s_waitcnt vmcnt(1)", MFMA, MFMA).load_cover == 2
    assert loop_of(LOAD, MFMA, "s_wait_loadcnt_dscnt 0x1", MFMA).load_cover == 1


def test_every_way_round_a_loop_counts():
    """The first backward branch skips the load, and the forward one skips a move."""
    skip_one, to_the_start = "s_cbranch_scc0 1", f"s_cbranch_scc0 {0xFFFF - 3}"
    loop = loop_of(MFMA, skip_one, "v_mov_b32 v0, 0", to_the_start, LOAD, "s_waitcnt vmcnt(0)")
    assert (loop.load_cover, loop.other_vector_instructions, loop.on_shortest_trip) == (0, 1, 0)

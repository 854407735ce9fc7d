"""What the vendors' compilers make of the attention kernels."""

import numpy as np
import pytest

from compiler.codegen.family import by_cost
from tests.compiler.attention import spellings
from tests.compiler.checks import every_candidate, launches, optimized, plan_of
from tests.compiler.gpus.amd_kernels import CARDS, build_with_hiprtc, tiled_kernels
from tests.compiler.gpus.machine_code import disassemble, uses_matrix_cores
from tests.compiler.gpus.toolchains import real_toolchain
from tests.compiler.network import Network


def long_causal(card, size, choose):
    model = spellings.attention_model(spellings.sdpa_causal, (2, 16, 4096, size), dtype=np.float16)
    return tiled_kernels(plan_of(optimized(model, card=card), card, choose).main.launches())


@pytest.mark.slow
@pytest.mark.parametrize(("card", "size"), [("sm_90", 64), ("sm_90", 256), ("sm_80", 128)])
def test_nvidia_uses_matrix_instructions_and_does_not_spill(card, size):
    code = real_toolchain(card).build(long_causal(card, size, by_cost))
    ((name, resources),) = code.kernels.items()
    assert uses_matrix_cores(disassemble(card, code.image)[name])
    assert resources.spills == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [128, 256])
@pytest.mark.parametrize("card", CARDS)
def test_no_amd_main_loop_spills_or_waits_for_a_load_in_the_step_that_issued_it(card, size):
    for each in build_with_hiprtc(card, long_causal(card, size, every_candidate)):
        assert each.loops[0].global_bytes > 0
        assert each.faults == []


def open_mask(net, scores):
    return scores + net.input("mask", ["batch", 1, "length", "length"], np.float16)


def bias_with_heads_last(net, scores):
    return scores + net.Transpose(net.input("bias", [512, 512, 8], np.float16), perm=[2, 0, 1])


def four_operands(net, scores):
    shape = [1, 1, "length", "length"]
    a, b, c = (net.input(name, shape, np.float16) for name in "abc")
    visible = net.Equal(net.input("mask", shape, np.int64), 1)
    return net.Where(visible, scores * a + b + c, np.float16(-1e4))


@pytest.mark.slow
@pytest.mark.parametrize("card", ["gfx942", "gfx1100"])
@pytest.mark.parametrize(
    ("change", "shape"),
    [
        (open_mask, ("batch", 8, "length", 256)),
        (bias_with_heads_last, (2, 8, 512, 64)),
        (four_operands, (1, 16, "length", 128)),
    ],
)
def test_amd_loads_masks_and_biases_a_step_ahead_without_spilling(card, change, shape):
    def spelling(net, *operands):
        return spellings.plain(net, *operands, lambda scores: change(net, scores))

    model = spellings.attention_model(spelling, shape, dtype=np.float16)
    for each in build_with_hiprtc(card, tiled_kernels(launches(model, card=card))):
        assert each.loops[0].global_bytes > 0
        assert each.faults == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "precision", "count"), [("gfx1201", "fp32", 2), ("gfx942", "fp16", 4)]
)
def test_an_amd_tile_leaves_room_to_prefetch_several_biases(card, precision, count):
    """Large tiles run short of registers with multiply-adds, and of loads in flight with MFMAs."""

    def spelling(net, *operands):
        biases = [net.input(f"bias{i}", [16, 1, 1001, 1001]) for i in range(count)]
        return spellings.plain(net, *operands, lambda scores: sum(biases, start=scores))

    model = spellings.attention_model(spelling, (16, 8, 1001, 64))
    results = build_with_hiprtc(card, tiled_kernels(launches(model, precision, card)))
    assert {each.kernel.kind for each in results} == {"attention"}
    assert [fault for each in results for fault in each.faults] == []


@pytest.mark.slow
def test_amd_does_not_wait_to_copy_a_load_where_keys_and_values_are_one_tensor():
    net = Network()
    q, k = (
        net.input("q", [2, 10, 4096, 64], np.float16),
        net.input("k", [2, 10, 77, 64], np.float16),
    )
    found = launches(net.model(spellings.plain(net, q, k, k, np.float16)), card="gfx1201")
    (built,) = build_with_hiprtc("gfx1201", tiled_kernels(found))
    assert built.loops[0].global_bytes > 0
    assert built.faults == []


def test_cdna_reads_v_in_vectors_and_needs_at_most_6_other_instructions_for_each_mfma():
    (built,) = build_with_hiprtc("gfx942", long_causal("gfx942", 128, by_cost))
    assert built.loops[0].other_vector_instructions <= 6 * built.loops[0].matrix_instructions
    moves = {x.split()[0] for x in built.instructions if x.startswith(("ds_read", "ds_write"))}
    assert moves == {"ds_read_b64", "ds_read_b128", "ds_write_b128"}

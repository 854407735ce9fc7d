"""What the vendors' compilers make of the attention kernels."""

import numpy as np
import pytest

from compiler.codegen.family import by_cost
from tests.compiler.attention import spellings
from tests.compiler.checks import every_candidate, optimized, plan_of
from tests.compiler.gpus.machine_code import amd_listings, disassemble, uses_matrix_cores
from tests.compiler.gpus.main_loops import main_loop
from tests.compiler.gpus.toolchains import real_toolchain


def built(card, size, choose):
    """The machine code of a long causal attention."""
    model = spellings.attention_model(spellings.sdpa_causal, (2, 16, 4096, size), dtype=np.float16)
    found = plan_of(optimized(model, card=card), card, choose).main.launches()
    return real_toolchain(card).build([each.kernel for each in found])


@pytest.mark.slow
@pytest.mark.parametrize(("card", "size"), [("sm_90", 64), ("sm_90", 256), ("sm_80", 128)])
def test_nvidia_uses_matrix_instructions_and_does_not_spill(card, size):
    code = built(card, size, by_cost)
    ((name, resources),) = code.kernels.items()
    assert uses_matrix_cores(disassemble(card, code.image)[name])
    assert resources.spills == 0


@pytest.mark.slow
@pytest.mark.parametrize("size", [128, 256])
@pytest.mark.parametrize("card", ["gfx90a", "gfx942", "gfx1100", "gfx1201"])
def test_no_amd_main_loop_spills_or_waits_for_a_load_in_the_step_that_issued_it(card, size):
    code = built(card, size, every_candidate)
    for name, listing in amd_listings(card, code.image).items():
        loop = main_loop(listing)
        assert code.kernels[name].spills == 0
        assert loop.load_cover >= loop.matrix_instructions


def test_cdna_reads_v_in_vectors_and_needs_at_most_6_other_instructions_for_each_mfma():
    (listing,) = amd_listings("gfx942", built("gfx942", 128, by_cost).image).values()
    loop = main_loop(listing)
    assert loop.other_vector_instructions <= 6 * loop.matrix_instructions
    assert not any(each.startswith(("ds_read_u16", "ds_write_b16")) for each in listing.values())

"""Each card's own compiler gives quantised kernels matrix instructions, and no spills."""

import pytest

from tests.compiler.attention.test_quantised import layer, padding
from tests.compiler.gpus.matrix import inspect
from tests.compiler.gpus.toolchains import real_toolchain
from tests.compiler.kernels.test_gpu_bytes import CARDS, both_signs

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("card", CARDS)
def test_products_of_bytes(card):
    real_toolchain(card)
    found = inspect(both_signs()[0], card, "fp32")
    assert (found.problems, found.on_matrix_cores) == ([], 2)


@pytest.mark.parametrize("card", ["sm_90", "gfx942"])
def test_attention_with_quantised_weights(card):
    real_toolchain(card)
    found = inspect(layer(150, padding(150)), card, "fp16")
    assert (found.problems, found.on_matrix_cores) == ([], 2)

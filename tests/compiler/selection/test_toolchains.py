import numpy as np
import pytest

import compiler
from tests.compiler.gpus.toolchains import real_toolchain
from tests.compiler.network import END, Network


@pytest.mark.slow
@pytest.mark.parametrize("card", ["cuda:sm_90", "hip:gfx942", "hip:gfx1100"])
def test_the_cards_own_compilers_build_every_template_without_spills(card):
    real_toolchain(card.partition(":")[2])
    net = Network()
    boxes, scores = net.input("boxes", [1, "N", 4]), net.input("scores", [1, "C", "N"])
    image, rois = net.input("image", [1, 8, "H", "W"]), net.input("rois", ["R", 4])
    model = net.model(
        net.NonMaxSuppression(boxes, scores, [END], [0.5]),
        net.TopK(net.input("wide", ["M"], np.float64), net.input("k", [1], np.int64), outputs=2)[1],
        net.CumSum(scores, 2),
        net.RoiAlign(image, rois, net.input("images", ["R"], np.int64)),
    )
    kernels = compiler.compile(model, card).kernels
    assert {kernel.kind for kernel in kernels} >= {"nms", "nonzero", "topk", "scan", "pool"}
    assert [kernel.name for kernel in kernels if kernel.spills] == []

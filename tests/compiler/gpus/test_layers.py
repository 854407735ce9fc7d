"""The heavy layers on AMD cards: their machine code, and their small forms on the simulator."""

import re

import pytest

import compiler
from compiler.codegen.family import Variant, by_cost
from compiler.pipeline import compile_with
from farm.doctor import selftest
from farm.doctor.layers import LAYERS
from tests.compiler.checks import VERIFY, launches, optimized, plan_of
from tests.compiler.gpus.amd_kernels import (
    CARDS,
    build_with_clang,
    build_with_hiprtc,
    tiled_kernels,
)

pytestmark = pytest.mark.slow

ONE_ROW = ("mlp-decode", "int4-decode")


def matrix_instruction(layer, card):
    """A pattern for the instruction that the layer must use, or None for multiply-adds."""
    if layer.name in ONE_ROW or (layer.precision == "fp32" and not card.startswith("gfx9")):
        return None
    if "int8" in layer.name:
        return r"v_(mfma|wmma)_i32_"
    operands = {"fp16": r"\d_?f16", "bf16": "bf16", "fp32": "x4_?f32"}[layer.precision]
    return rf"v_(mfma|wmma)_\w*{operands}"


def check_machine_code(layers, card, build):
    kernels = {
        x: tiled_kernels(launches(x.workload().case.model, x.precision, card)) for x in layers
    }
    together = list({kernel: None for each in kernels.values() for kernel in each})
    built = dict(zip(together, build(card, together), strict=True))
    for layer in layers:
        found = [built[each] for each in kernels[layer]]
        assert [fault for each in found for fault in each.faults] == [], layer
        if pattern := matrix_instruction(layer, card):
            looping = [text for each in found if each.loops for text in each.instructions]
            assert any(re.match(pattern, text) for text in looping), layer


@pytest.mark.parametrize("card", CARDS)
def test_each_layer_uses_matrix_instructions_hides_its_loads_and_does_not_spill(card):
    check_machine_code(LAYERS, card, build_with_hiprtc)


def test_the_same_holds_for_gfx950_with_clang():
    names = ("gemm", "gemm-int8", "int4-prefill", "conv-2d", "causal", "masked")
    check_machine_code([x for x in LAYERS if x.name in names], "gfx950", build_with_clang)


def as_at_full_size(layer, card):
    """A `Chooser` for the small form that takes the full size's configurations where it can."""
    chosen = []

    def remember(family, spec, architecture):
        variants = by_cost(family, spec, architecture)
        chosen.extend(each.config for each in variants if spec.anchor is not None)
        return variants

    def choose(family, spec, architecture):
        same = [x for x in family.candidates(spec, architecture) if x in chosen]
        return [Variant(same[0])] if same else by_cost(family, spec, architecture)

    plan_of(optimized(layer.workload().case.model, layer.precision, card), card, remember)
    return choose


@pytest.mark.parametrize(
    ("layer", "card"),
    [
        pytest.param(layer, CARDS[i % len(CARDS)], id=f"{layer.name}-{layer.precision}")
        for i, layer in enumerate(LAYERS)
    ],
)
def test_a_small_form_is_right_on_the_simulator(layer, card):
    """The cards take turns. `farm doctor --report` runs every layer on one of them."""
    case, choose = layer.workload(small=True).case, as_at_full_size(layer, card)
    program = compile_with(choose, case.model, f"sim:{card}", layer.precision, None, VERIFY)
    expected = compiler.compile(case.model, "ref").run(case.feed)
    problem, _ = selftest.differences(program, program.run(case.feed), expected)
    assert problem is None

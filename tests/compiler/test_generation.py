"""The example's generation loop, on a small decoder."""

import itertools

import pytest

import compiler
from compiler.ir.primitives import MatMul
from examples.generate import empty_cache, greedy_tokens
from tests.compiler.checks import optimized
from tests.compiler.decoders import decoder
from tests.compiler.references import open_session


@pytest.mark.parametrize("target", ["cpu", pytest.param("sim:gfx942", marks=pytest.mark.slow)])
def test_one_program_generates_the_tokens_that_onnx_runtime_does(target):
    program = compiler.compile(decoder(), target, options=compiler.Options(in_place=["past*"]))
    session = open_session(decoder())
    cache, kernels = empty_cache(program, {"head_size": 16}), program.compile_count
    ours, theirs = (
        list(itertools.islice(greedy_tokens(run, [3, 14, 15, 9, 26], cache), 64))
        for run in (program.run, lambda feed: session.run(None, feed))
    )
    assert ours == theirs
    assert len(set(ours)) > 8
    assert program.compile_count == kernels


def test_shared_heads_are_multiplied_without_being_repeated():
    graph = optimized(decoder(), "fp32", card=None)
    products = [node for node in graph.walk() if isinstance(node.op, MatMul)]
    assert [w.shape[1] for node in products if (w := node.inputs[1]).rank == 4] == [2, 2]

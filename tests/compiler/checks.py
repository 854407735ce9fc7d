"""Compiling a model to look at its plan, or to hold its results against ONNX Runtime's."""

from collections import Counter

import numpy as np

import compiler
from compiler import codegen, frontend, passes
from compiler.hardware.architectures import GPUS
from farm.verdicts import TOLERANCES, compare
from tests.compiler.references import open_session

VERIFY = compiler.Options(verify=True)


def optimized(model, precision="fp16", card="sm_90"):
    """Without a card, as for `ref`."""
    graph = frontend.import_model(model, None).graph
    return passes.optimize(graph, precision, card and GPUS[card], VERIFY)


def launches(model, precision="fp16", card="sm_90"):
    return list(codegen.lower(optimized(model, precision, card), GPUS[card]).main.launches())


def kernel_counts(model, precision="fp16", card="sm_90"):
    """By kind. The tile variants of one product write the same buffer, and count once."""
    distinct = {(each.kernel.kind, each.written) for each in launches(model, precision, card)}
    return dict(Counter(kind for kind, _ in distinct))


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def assert_right(model, target, precision, *feeds):
    program, session = (
        compiler.compile(model, target, precision, options=VERIFY),
        open_session(model),
    )
    for feed in feeds:
        for actual, expected in zip(program.run(feed), session.run(None, feed), strict=True):
            assert compare(actual, expected, TOLERANCES[precision]).problem is None
    return program

"""Compiling a model to look at its plan, or to hold its results against ONNX Runtime's."""

from collections import Counter

import numpy as np

import compiler
from compiler import codegen, frontend, passes
from compiler.codegen.family import Variant, by_cost
from compiler.hardware.architectures import GPUS
from compiler.pipeline import compile_with
from compiler.schedule import schedule_graph
from farm.verdicts import TOLERANCES, compare
from tests.compiler.references import open_session

VERIFY = compiler.Options(verify=True)


def optimized(model, precision="fp16", card="sm_90"):
    """Without a card, as for `ref`."""
    return optimized_for(model, precision, card and GPUS[card])


def optimized_for(model, precision, architecture):
    graph = frontend.import_model(model, None).graph
    return passes.optimize(graph, precision, architecture, VERIFY)


def launches(model, precision="fp16", card="sm_90"):
    return list(plan_of(optimized(model, precision, card), card).main.launches())


def plan_of(graph, card="sm_90", choose=by_cost):
    return codegen.lower(schedule_graph(graph, GPUS[card]), GPUS[card], choose)


def every_candidate(family, spec, architecture):
    """A `Chooser` that builds all of a kernel's configurations. Each overwrites the last."""
    return [Variant(config) for config in family.candidates(spec, architecture)]


def kernel_counts(model, precision="fp16", card="sm_90"):
    """By kind. The tile variants of one product write the same buffer, and count once.

    So do those of an attention, with the merge that follows one of them at some sizes.
    """
    distinct = {
        (each.kernel.kind, each.written[:1] if each.kernel.kind == "attention" else each.written)
        for each in launches(model, precision, card)
        if each.kernel.kind != "attention_merge"
    }
    return dict(Counter(kind for kind, _ in distinct))


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def assert_right(model, target, precision, *feeds, choose=by_cost):
    program = compile_with(choose, model, target, precision, None, VERIFY)
    session = open_session(model)
    for feed in feeds:
        for actual, expected in zip(program.run(feed), session.run(None, feed), strict=True):
            assert compare(actual, expected, TOLERANCES[precision]).problem is None
    return program

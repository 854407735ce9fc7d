"""Control flow."""

import numpy as np

from tests.compiler.cases.catalog import case
from tests.compiler.cases.graphs import (
    BOOL,
    F32,
    I64,
    INT64_MAX,
    tensor,
)
from tests.compiler.cases.oracles import ints, normal, softmax, spaced


@case()
def loop_int64_max_trip_count(g, rng):
    """A Loop with trip count INT64_MAX that ends on its condition and stacks scan outputs."""
    x = g.input("x", F32, ["steps", 4])
    count = g.Gather(g.Shape(x), 0)
    body = g.subgraph()
    i, _, state = (
        body.input("i", I64, []),
        body.input("go", BOOL, []),
        body.input("state", F32, [4]),
    )
    new = body.Add(body.Mul(state, 0.5), body.Gather(x, i))
    body.output(body.Less(body.Add(i, 1), count), "go_on", BOOL, [])
    body.output(new, "next_state", F32, [4])
    body.output(body.Tanh(new), "row", F32, [4])
    last, rows = g.Loop(INT64_MAX, g.Greater(count, 0), np.ones(4, F32), body=body, out=2)
    g.output(last, "last", F32, [4])
    g.output(rows, "rows", F32, ["steps", 4])

    def oracle(x):
        states = [np.ones(4)]
        for row in x:
            states.append(states[-1] * 0.5 + row)
        return [states[-1], np.tanh(states[1:])]

    return [(normal(rng, n, 4),) for n in [5, 1, 137]], oracle


@case()
def loop_body_input_shadows_outer_name(g, rng):
    """A Loop body input that shadows an outer name, as old exporters wrote and the specification
    now forbids."""
    x, trips = g.input("x", F32, [2, 3]), g.input("trips", I64, [])
    body = g.subgraph()
    body.input("i", I64, [])
    body.output(body.Identity(body.input("go", BOOL, [])), "go_on", BOOL, [])
    body.output(body.Add(body.Mul(body.input("x", F32, [2, 3]), 0.5), 1.0), "next", F32, [2, 3])
    g.output(g.Sub(g.Loop(trips, True, g.Tanh(x), body=body), x), "y", F32, [2, 3])
    sets = [(normal(rng, 2, 3), I64(n)) for n in [3, 1, 0]]
    return sets, lambda x, n: [(np.tanh(x) - 2) * 0.5**n + 2 - x]


@case()
def sibling_subgraphs_reuse_names(g, rng):
    """Four If branches that each define their own values under the same names."""
    x, flag, weights = g.input("x", F32, [2, 3]), g.input("flag", BOOL, []), normal(rng, 4, 3)

    def branch(source, weight):
        b = g.subgraph()
        b.output(
            b.Tanh(b.Mul(source, b.const(weight, "weight"), out=["scaled"])), "result", F32, [2, 3]
        )
        return b

    first = g.If(flag, then_branch=branch(x, weights[0]), else_branch=branch(x, weights[1]))
    second = g.If(
        g.Not(flag), then_branch=branch(first, weights[2]), else_branch=branch(first, weights[3])
    )
    g.output(second, "y", F32, [2, 3])

    def oracle(x, flag):
        return [np.tanh(np.tanh(x * weights[0 if flag else 1]) * weights[3 if flag else 2])]

    return [(normal(rng, 2, 3), flag) for flag in [True, False]], oracle


@case(opset=13)
def if_empty_int64_constant_branch(g, rng):
    """An If that yields either an empty int64 constant or a non-empty index vector."""
    x, skip = g.input("x", F32, ["n", 5]), g.input("skip", BOOL, [])
    empty, full = g.subgraph(), g.subgraph()
    empty.output(empty.Constant(value=tensor([], I64)), "none", I64, [0])
    full.output(full.ArgMax(x, axis=1, keepdims=0), "best", I64, ["n"])
    picked = g.If(skip, then_branch=empty, else_branch=full)
    g.output(picked, "picked", I64, ["count"])
    g.output(g.Gather(x, picked, axis=1), "columns", F32, ["n", "count"])

    def oracle(x, skip):
        picked = ints() if skip else x.argmax(1)
        return [picked, x[:, picked]]

    return [(spaced(rng, n, 5), skip) for n, skip in [(4, False), (3, True), (7, False)]], oracle


@case(opset=13)
def if_branches_differ_in_rank(g, rng):
    """An If that squeezes the last axis only when it has length one, so that its branches differ in
    rank."""
    x = g.input("x", F32, ["rows", "cols"])
    squeeze, keep = g.subgraph(), g.subgraph()
    squeeze.output(squeeze.Squeeze(x, [1]), "squeezed", F32, ["rows"])
    keep.output(keep.Identity(x), "kept", F32, ["rows", "cols"])
    y = g.If(g.Equal(g.dim(x, 1), [1]), then_branch=squeeze, else_branch=keep)
    g.output(g.Reshape(g.Softmax(y, axis=-1), [-1]), "flat", F32, ["size"])
    g.output(g.Shape(y), "shape", I64, ["rank"])

    def oracle(x):
        y = x[:, 0] if x.shape[1] == 1 else x
        return [softmax(y).ravel(), y.shape]

    return [(normal(rng, *s),) for s in [(5, 1), (4, 3), (2, 1)]], oracle


@case()
def nested_if_outer_values(g, rng):
    """Nested Ifs whose inner branches read values of both enclosing graphs, with Casts across the
    scopes."""
    x, outer, inner = (
        g.input("x", F32, [2, 4]),
        g.input("outer", BOOL, []),
        g.input("inner", BOOL, []),
    )
    whole, bias = g.cast(x, I64), normal(rng, 4)
    shared = g.const(bias)
    then, other, a, b = (g.subgraph() for _ in range(4))
    middle = then.Mul(then.cast(whole, F32), shared)
    a.output(a.Add(middle, x), "sum", F32, [2, 4])
    b.output(b.Sub(b.cast(b.Abs(whole), F32), middle), "difference", F32, [2, 4])
    then.output(then.If(inner, then_branch=a, else_branch=b), "chosen", F32, [2, 4])
    other.output(other.Add(x, shared), "shifted", F32, [2, 4])
    g.output(g.If(outer, then_branch=then, else_branch=other), "y", F32, [2, 4])

    def oracle(x, outer, inner):
        t = np.trunc(x)
        return [x + bias if not outer else t * bias + x if inner else np.abs(t) - t * bias]

    flags = [(True, True), (True, False), (False, True)]
    return [(spaced(rng, 2, 4, low=-4.6, high=5.2), *f) for f in flags], oracle

"""A decoder's cache that is not updated in place is copied once in a step, and no more."""

import numpy as np
import onnx.parser

from tests.compiler.checks import assert_right, launches, noise

HEADER = '<ir_version: 10, opset_import: ["" : 21]>'


def test_a_cache_is_extended_in_the_layout_in_which_it_leaves(target):
    model = onnx.parser.parse_model(f"""{HEADER}
        step (float[1, 2, P, 8] past, float[1, S, 2, 8] new, float[1, 2, 1, 8] query)
            => (float[1, 2, T, 8] present, float[1, 2, 1, T] scores) {{
            by_head = Transpose<perm = [0, 2, 1, 3]>(new)
            present = Concat<axis = 2>(past, by_head)
            keys = Transpose<perm = [0, 1, 3, 2]>(present)
            scores = MatMul(query, keys)
        }}""")
    assert [each.kernel.kind for each in launches(model, "fp32")].count("map") == 1
    feed = {"past": noise(1, 2, 5, 8), "new": noise(1, 3, 2, 8), "query": noise(1, 2, 1, 8)}
    assert_right(model, target, "fp32", feed)


def test_a_reshaped_input_enters_nested_branches_without_a_copy(target):
    model = onnx.parser.parse_model(f"""{HEADER}
        merged (float[N, 6] x, bool outer, bool inner) => (float[N, 2, 3] y)
            <int64[3] shape = {{0, 2, 3}}> {{
            heads = Reshape(x, shape)
            y = If(outer) <
                then_branch = nested () => (float[N, 2, 3] z) {{
                    z = If(inner) <
                        then_branch = first () => (float[N, 2, 3] a) {{ a = Exp(heads) }},
                        else_branch = second () => (float[N, 2, 3] b) {{ b = Neg(heads) }}>
                }},
                else_branch = third () => (float[N, 2, 3] c) {{ c = Abs(heads) }}>
        }}""")
    assert len(launches(model, "fp32")) == 3
    feeds = [
        {"x": noise(4, 6), "outer": np.array(outer), "inner": np.array(inner)}
        for outer, inner in [(True, True), (True, False), (False, True)]
    ]
    assert_right(model, target, "fp32", *feeds)

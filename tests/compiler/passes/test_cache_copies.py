"""What a step of a decoder does to a whole cache that is not updated in place."""

import numpy as np
import onnx.parser

from compiler.hardware.processors import LEVELS
from compiler.ir.primitives import Reduce
from tests.compiler.checks import assert_right, launches, noise, optimized_for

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


def test_a_cpu_computes_the_new_tokens_before_it_copies_the_cache():
    model = onnx.parser.parse_model(f"""{HEADER}
        step (float[2, P, 8] past, float[2, S, 8] new) => (float[2, T, 8] present) {{
            costly = Tanh(new)
            present = Concat<axis = 1>(past, costly)
        }}""")
    feed = {"past": noise(2, 5, 8), "new": noise(2, 1, 8)}
    timings = assert_right(model, "cpu", "fp32", feed).profile(feed)
    assert [len(each.origins) for each in timings] == [1, 1]


def test_a_cpu_takes_the_range_of_shared_heads_one_axis_first():
    model = onnx.parser.parse_model(f"""{HEADER}
        quantise (float[2, 1, T, 8] cache) => (uint8[6, T, 8] y, float scale, uint8 zero)
            <int64[4] copies = {{1, 3, 1, 1}}, int64[3] heads = {{6, -1, 8}}> {{
            apart = Expand(cache, copies)
            repeated = Reshape(apart, heads)
            y, scale, zero = DynamicQuantizeLinear(repeated)
        }}""")
    nodes = optimized_for(model, "fp32", LEVELS["avx2"].architecture).walk()
    assert {node.op.axes for node in nodes if isinstance(node.op, Reduce)} == {(3,), (0, 1, 2)}
    assert_right(model, "cpu", "fp32", {"cache": noise(2, 1, 5, 8)})

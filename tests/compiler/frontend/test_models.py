"""Validation, limits, functions, and the model's inputs and outputs."""

import sys

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper, numpy_helper

import compiler
from compiler.frontend import import_model, limits
from tests.compiler.cases.graphs import BOOL, F32, I64, Graph
from tests.compiler.frontend.models import assert_matches_runtime, assert_same, build, refusal
from tests.compiler.operators.nodes import floats


@pytest.fixture
def g():
    graph = Graph()
    graph.input("x", F32, ["n", 3])
    return graph


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda g: g.Add("x", "nowhere"), "input 'nowhere' is never defined"),
        (lambda g: g.Add("x"), "the number of inputs is 1, and must be at least 2"),
        (lambda g: g.Add("x", ""), "input 'B' is required"),
        (lambda g: g.Add("x", 1), r"'B' is a tensor\(int64\), and must match a tensor\(float\)"),
        (lambda g: g.Not("x"), r"'X' of Not-1 cannot be a tensor\(float\)"),
        (lambda g: g.Relu("x", alpha=1.0), "Relu-14 has no attribute 'alpha'"),
        (lambda g: g.Concat("x", "x"), "attribute 'axis' is required"),
        (lambda g: g.Softmax("x", axis=1.0), "attribute 'axis' must be INT, not FLOAT"),
        (lambda g: g.Softmax("x", axis=2), "axis 2 is outside rank 2"),
        (lambda g: g.Neg("x", out=["x"]), "'x' is defined twice"),
        (lambda g: g.Mish("x"), "first appears in opset 18"),
        (lambda g: g.Add("x", g.Neg("y"), out=["y"]), "has a cycle: .*Neg"),
    ],
)
def test_an_invalid_node_is_refused_by_name_and_rule(g, write, cause):
    error = refusal(g.result(write(g)), "invalid_model", cause)
    assert (error.operator, error.node) in [(node.op_type, node.name) for node in g.nodes]


def test_every_blocker_is_in_one_error(g):
    branch = g.subgraph()
    branch.result(branch.Inner("x"))
    y = g.Pad(g.Frobnicate(g.Frobnicate("x")), [0, 0, 0, 0], mode="sideways")
    g.result(g.If(True, then_branch=branch, else_branch=branch), g.MatMul(y, y), g.Not("x"))
    error = refusal(g, "unsupported_operator", "4 blockers")
    assert {(each.operator, each.category) for each in error.blockers} == {
        ("Frobnicate", "unsupported_operator"),
        ("Inner", "unsupported_operator"),
        ("Pad", "unsupported_attribute"),
        ("Not", "invalid_model"),
    }


def test_a_refused_node_that_nothing_needs_still_refuses_the_model(g):
    branch, other = g.subgraph(), g.subgraph()
    branch.result(branch.Frobnicate("x"))
    g.result(g.If(False, then_branch=branch, else_branch=other.result(other.Neg("x"))))
    refusal(g, "unsupported_operator", "Frobnicate")


def test_unknown_opsets_and_types_are_refused(g):
    refusal(g.result(g.Neg("x")).model(99, ir=10), "unsupported_operator", "opset 99")
    g.input("z", np.complex64, [2])
    refusal(g, "unsupported_type", "'z': complex")


def test_unsorted_nodes_and_stale_declarations_do_no_harm(g):
    g.output(g.Exp(g.Neg("x")), "y", F32, [7])
    g.nodes.reverse()
    assert_same(build(g).run({"x": floats(2, 3)}), [np.exp(-floats(2, 3))])


def test_ports_keep_the_files_names_for_symbolic_sizes(g):
    g.input("y", I64, [None, -1, 2])
    g.output(g.Transpose("x"), "t", F32, ["three", "rows"])
    summary = compiler.read(g.model(), {"y": (None, 5, -1)})
    assert [port.shape for port in summary.inputs] == [("n", 3), ("?", 5, 2)]
    assert summary.outputs[0].shape == (3, "rows")


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ({"z": (1,)}, "'z', which is not one of the inputs"),
        ({"x": (1,)}, "'x' has 2 axes"),
        ({"x": (1, 4)}, "axis 1 of input 'x' is 3 in the model, not 4"),
        ({"x": (-2, 3)}, "is not a shape"),
        ({"x": (1.5, 3)}, "is not a shape"),
        ({"x": "13"}, "is not a shape"),
    ],
)
def test_wrong_pins_are_refused(g, shapes, cause):
    refusal(g.result(g.Neg("x")), "shape", cause, shapes)


def test_an_unknown_rank_must_be_pinned():
    g = Graph()
    g.result(g.Neg(g.input("x", F32, None)))
    refusal(g, "shape", "rank of input 'x'")
    assert_same(build(g, shapes={"x": [None]}).run({"x": floats(5)}), [-floats(5)])


@pytest.mark.parametrize(
    ("feed", "cause"),
    [
        ({}, "input 'x' is missing"),
        ({"x": floats(1, 3), "y": 1}, "has no input 'y'"),
        ({"x": np.zeros((1, 3))}, "must be float32, not float64"),
        ({"x": floats(3)}, "must have 2 axes"),
        ({"x": floats(1, 4)}, "axis 1 of input 'x' must be 3, not 4"),
        ({"x": [[1], [2, 3]]}, "is not an array of float32"),
        ([floats(1, 3)], "as a dict"),
    ],
)
def test_a_wrong_feed_is_refused(g, feed, cause):
    with pytest.raises(compiler.Error, match=cause):
        build(g.result(g.Neg("x"))).run(feed)


def test_lists_and_other_byte_orders_are_taken(g):
    program = build(g.result(g.Neg("x")))
    for x in ([[1, 2, 3]], np.array([[1, 2, 3]], ">f4")):
        assert_same(program.run({"x": x}), [-F32([[1, 2, 3]])])


def test_weights_that_are_all_listed_as_inputs_are_compiled_in_unless_pinned(g):
    weights = [g.input(g.const(np.ones((4096, 3), F32), f"w{i}"), F32, [4096, 3]) for i in range(5)]
    g.result(g.ReduceMax(g.Sum("x", *weights), keepdims=0))
    feed = {"x": np.zeros((1, 3), F32), "w0": np.zeros((4096, 3), F32)}
    with pytest.raises(compiler.Error, match="'w0' was compiled in as a weight"):
        build(g).run(feed)
    program = build(g, shapes={"w0": (4096, 3)})
    assert [(port.name, port.required) for port in program.inputs] == [("x", True), ("w0", False)]
    assert (program.run(feed)[0], program.run({"x": feed["x"]})[0]) == (4, 5)


def function(name, nodes, inputs=("a",), **more):
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, ["b"], nodes, opsets, **more)


def call(name, a="a", b="b"):
    return helper.make_node(name, [a], [b], domain="local")


def with_functions(g, *functions):
    model = g.model(ir=10)
    model.functions.extend(functions)
    model.opset_import.append(helper.make_opsetid("local", 1))
    return model


def test_a_function_takes_attributes_defaults_and_optional_inputs(g):
    leaky = helper.make_node("LeakyRelu", ["a"], ["t"])
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=AttributeProto.FLOAT)
    body = [leaky, helper.make_node("Clip", ["t", "", "cap"], ["b"])]
    default = [helper.make_attribute("slope", 0.5)]
    inner = function("Inner", body, ("a", "cap"), attribute_protos=default)
    g.result(g.Inner("x", 0.25, domain="local", slope=2.0), g.Outer("x", domain="local"))
    model = with_functions(g, inner, function("Outer", [call("Inner")]))
    assert_matches_runtime(model, {"x": floats(4, 3)})


def test_a_function_that_calls_itself_is_refused(g):
    g.result(g.F("x", domain="local"))
    model = with_functions(g, function("F", [call("G")]), function("G", [call("F")]))
    refusal(model, "invalid_model", "'F' calls itself")


@pytest.mark.parametrize(("levels", "calls", "cause"), [(30, 2, "nodes"), (500, 1, "nested")])
def test_functions_that_expand_past_the_limits_are_refused(g, levels, calls, cause):
    names = ["a", *(f"t{i}" for i in range(calls - 1)), "b"]
    functions = [
        function(f"F{level}", [call(f"F{level + 1}", *names[i : i + 2]) for i in range(calls)])
        for level in range(levels)
    ]
    last = function(f"F{levels}", [helper.make_node("Neg", ["a"], ["b"])])
    refusal(with_functions(g.result(g.F0("x", domain="local")), *functions, last), "limit", cause)


def test_subgraphs_nested_past_the_limit_are_refused(g):
    model = g.result("y").model()
    graph = model.graph
    for _ in range(limits.MAX_NESTING + 8):
        node = graph.node.add(op_type="If", input=["x"], output=["y"])
        graph = node.attribute.add(name="then_branch", type=AttributeProto.GRAPH).g
    refusal(model, "limit", "nested")
    refusal(model.SerializeToString(), "limit", "nested")


def test_too_many_open_ranks_are_refused():
    g = Graph()
    g.result(g.Squeeze(g.input("x", F32, [None] * 7)))
    refusal(g, "limit", f"over {limits.MAX_PATHS} cases")


def test_a_huge_constant_is_not_computed_while_importing(g):
    huge = g.ConstantOfShape([2**20, 2**20])
    graph = import_model(g.result(g.ReduceSum(g.Exp(huge))).model()).graph
    assert max(getattr(node.op, "array", np.empty(0)).size for node in graph.nodes) == 1


def test_an_axis_past_the_longest_is_refused(g):
    refusal(g.result(g.Tile(floats(4), [2**30])), "limit", "longer than")


@pytest.mark.parametrize(("count", "cause"), [(20, "a run may pick"), (2**30, "longer than")])
def test_too_many_axes_from_the_run_are_refused(g, count, cause):
    refusal(g.result(g.Unsqueeze("x", g.input("axes", I64, [count]))), "limit", cause)


def chain(length, link):
    g = Graph()
    x, flag = g.input("x", F32, ["n"]), g.input("flag", BOOL, [])
    for _ in range(length):
        x = link(g, x, flag)
    return g.result(x).model()


def branching(g, x, flag):
    then, otherwise = g.subgraph(), g.subgraph()
    then.result(then.Sin(x))
    return g.If(flag, then_branch=then, else_branch=otherwise.result(otherwise.Cos(x)))


def calls_to_import(model):
    calls = []
    sys.setprofile(lambda *event: calls.append(None))
    try:
        import_model(model)
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize(
    "link", [lambda g, x, _: g.Reshape(g.Add(g.Tanh(x), 1.5), g.Shape(x)), branching]
)
def test_work_grows_linearly_with_the_number_of_nodes(link):
    import_model(chain(1, link))
    assert calls_to_import(chain(400, link)) < 11 * calls_to_import(chain(40, link))


def test_every_element_type_passes_through():
    complex_types = (TensorProto.COMPLEX64, TensorProto.COMPLEX128)
    for code in set(helper.get_all_tensor_dtypes()) - {*complex_types, TensorProto.STRING}:
        g, ones = Graph(), np.ones(3, helper.tensor_dtype_to_np_dtype(code))
        g.initializers.append(numpy_helper.from_array(ones, "w"))
        (output,) = build(g.result("w")).run({})
        assert (output.dtype, output.tobytes()) == (ones.dtype, ones.tobytes())

import numpy as np
import pytest
from onnx import TensorProto, helper

import compiler
from compiler.frontend import import_model
from compiler.ir import primitives as p
from tests.compiler.cases.graphs import BOOL, F32, I64, Graph
from tests.compiler.frontend.models import assert_matches_runtime, assert_same, build, refusal
from tests.compiler.operators.nodes import floats


def choose(g, condition, then, otherwise):
    arms = [g.subgraph(), g.subgraph()]
    arms[0].result(then(arms[0]))
    arms[1].result(otherwise(arms[1]))
    return g.If(condition, then_branch=arms[0], else_branch=arms[1])


def loop_body(g):
    body = g.subgraph()
    counter = body.input(g.fresh("i"), I64, [])
    body.result(body.Identity(body.input(g.fresh("go"), BOOL, [])))
    return body, counter


def count(model, primitive, shapes=None):
    return sum(isinstance(n.op, primitive) for n in import_model(model, shapes).graph.walk())


def maybe_squeezed(g):
    x = g.input("x", F32, ["n", "m"])
    is_column = g.Equal(g.dim(x, 1), [1])
    return choose(g, is_column, lambda b: b.Squeeze(x, [1]), lambda b: b.Identity(x))


def test_a_condition_that_shapes_decide_leaves_no_branch():
    g = Graph()
    g.result(g.Exp(maybe_squeezed(g)))
    assert count(g.model(), p.If) == 1
    assert count(g.model(), p.If, {"x": (4, 1)}) == 0


def test_an_output_may_have_the_rank_of_either_branch(target):
    g = Graph()
    g.result(g.Exp(maybe_squeezed(g)))
    assert compiler.read(g.model()).outputs[0].shape is None
    assert_matches_runtime(g, {"x": floats(3, 1)}, {"x": floats(2, 3)}, target=target)


def test_nodes_are_copied_into_the_branches_only_until_ranks_agree():
    g = Graph()
    flat = g.Reshape(g.Exp(maybe_squeezed(g)), [-1])
    g.result(g.Sin(flat))
    operations = [n.op.op for n in import_model(g.model()).graph.walk() if hasattr(n.op, "op")]
    assert sorted(operations) == ["exp", "exp", "sin"]


def test_ranks_may_differ_across_nested_branches(target):
    g = Graph()
    x, a, c = g.input("x", F32, [2, 3]), g.input("a", BOOL, []), g.input("c", BOOL, [1])

    def inner(b):
        return choose(b, c, lambda b: b.Unsqueeze(x, [0]), lambda b: b.ReduceSum(x, keepdims=0))

    y = choose(g, a, inner, lambda b: b.Neg(x))
    g.result(g.Reshape(g.Reshape(y, [-1]), g.Shape(y)), g.Size(g.Shape(y)))
    feeds = [{"x": floats(2, 3), "a": a, "c": [c]} for a in (True, False) for c in (True, False)]
    assert_matches_runtime(g, *[{**f, "c": np.array(f["c"])} for f in feeds], target=target)


@pytest.mark.parametrize("inside", [True, False])
def test_an_ill_typed_branch_is_an_error_only_when_taken(inside, target):
    g = Graph()
    x, flag = g.input("x", F32, [2, 3]), g.input("flag", BOOL, [])
    if inside:
        g.result(choose(g, flag, lambda b: b.Neg(x), lambda b: b.MatMul(x, x)))
    else:
        y = choose(g, flag, lambda b: b.Neg(x), lambda b: b.Unsqueeze(x, [0]))
        g.result(g.Transpose(y, perm=[0, 1]))
    program = build(g, target)
    assert_same(program.run({"x": floats(2, 3), "flag": True}), [-floats(2, 3)])
    with pytest.raises(compiler.Error, match=r"branch that cannot work \((MatMul|Transpose) node"):
        program.run({"x": floats(2, 3), "flag": False})


def test_two_ill_typed_branches_are_refused():
    g = Graph()
    x, flag = g.input("x", F32, [2, 3]), g.input("flag", BOOL, [])
    g.result(choose(g, flag, lambda b: b.MatMul(x, x), lambda b: b.Squeeze(x, [0])))
    assert refusal(g, "shape", "inner sizes differ").operator == "MatMul"


def test_branches_of_different_types_are_refused():
    g = Graph()
    x, flag = g.input("x", F32, [2]), g.input("flag", BOOL, [])
    g.result(choose(g, flag, lambda b: b.Neg(x), lambda b: b.cast(x, I64)))
    assert refusal(g, "invalid_model", "float32.* int64").operator == "If"


def test_a_shape_chosen_by_a_branch_stays_shape_arithmetic(target):
    g = Graph()
    x = g.input("x", F32, ["n", 6])
    is_long = g.Greater(g.dim(x, 0), [2])
    shape = choose(g, is_long, lambda b: b.Identity([-1, 2]), lambda b: b.Identity([3, -1]))
    g.result(g.Reshape(x, shape))
    assert count(g.model(), p.Read) == 0
    assert_matches_runtime(g, {"x": floats(1, 6)}, {"x": floats(4, 6)}, target=target)


def test_squeeze_without_axes_follows_the_sizes_of_the_run(target):
    g = Graph()
    g.result(g.Squeeze(g.input("x", F32, ["a", 1, "b"])))
    shapes = [(1, 1, 1), (1, 1, 3), (2, 1, 1), (2, 1, 3)]
    assert_matches_runtime(g, *({"x": floats(*shape)} for shape in shapes), target=target)


def test_a_shape_of_unknown_length_reshapes(target):
    g = Graph()
    g.result(g.Reshape(g.input("x", F32, [12]), g.input("shape", I64, ["rank"])))
    shapes = [[12], [3, -1], [2, 2, 3]]
    assert_matches_runtime(g, *({"x": floats(12), "shape": I64(s)} for s in shapes), target=target)


def test_a_carried_value_grows_and_scan_outputs_stack(target):
    g = Graph()
    x, (body, i) = g.input("x", F32, ["n", 2]), loop_body(g)
    row = body.Gather(x, body.Unsqueeze(i, [0]))
    body.result(body.Concat(body.input("seen", F32, [None, 2]), row, axis=0), body.Neg(row))
    g.result(*g.Loop(g.Gather(g.Shape(x), 0), "", np.zeros((0, 2), F32), body=body, out=2))
    assert_matches_runtime(g, {"x": floats(1, 2)}, {"x": floats(5, 2)}, target=target)


def test_a_carried_value_may_change_rank(target):
    g = Graph()
    body, _ = loop_body(g)
    body.result(body.Add(body.input("total", F32, None), g.input("x", F32, [2, 3])))
    g.result(g.Loop(g.input("n", I64, []), True, 0.5, body=body))
    assert_matches_runtime(g, *({"x": floats(2, 3), "n": n} for n in (0, 1, 4)), target=target)


def test_a_loop_that_cannot_end_is_refused():
    g = Graph()
    body, _ = loop_body(g)
    body.result(body.Neg(body.input("y", F32, [])))
    refusal(g.result(g.Loop("", "", 1.0, body=body)), "invalid_model", "never ends")


def test_scan_follows_its_axes_and_directions(target):
    g = Graph()
    body = g.subgraph()
    state, a, c = (body.input(name, F32, [2]) for name in ("state", "a", "c"))
    total = body.Add(body.Mul(state, a), c)
    body.result(total, body.Neg(total))
    x, y = g.input("x", F32, [2, "n"]), g.input("y", F32, ["n", 2])
    attributes = {"scan_input_axes": [-1, 0], "scan_input_directions": [0, 1]}
    attributes |= {"scan_output_axes": [1], "scan_output_directions": [1]}
    g.result(*g.Scan([1.0, 2.0], x, y, body=body, num_scan_inputs=2, out=2, **attributes))
    assert_matches_runtime(
        g, *({"x": floats(2, n), "y": floats(n, 2)} for n in (1, 4)), target=target
    )


def test_the_first_scan_has_a_length_for_each_batch_entry(target):
    g = Graph()
    body = g.subgraph()
    total = body.Add(body.input("state", F32, [2]), body.input("row", F32, [2]))
    body.result(total, body.Neg(total))
    operands = g.input("lengths", I64, [2]), floats(2, 2), g.input("x", F32, [2, 3, 2])
    g.result(*g.Scan(*operands, body=body, num_scan_inputs=1, directions=[1], out=2))
    assert_matches_runtime(
        g.model(8), {"lengths": I64([3, 2]), "x": floats(2, 3, 2)}, target=target
    )


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_sequence_built_in_a_loop_concatenates(axis, target):
    g = Graph()
    x, (body, i) = g.input("x", F32, [4, 4, 4]), loop_body(g)
    body.inputs.append(helper.make_tensor_sequence_value_info("parts", TensorProto.FLOAT, None))
    body.result(body.SequenceInsert("parts", body.Slice(x, [0], body.Unsqueeze(i, [0]), [axis])))
    parts = g.Loop(g.input("n", I64, []), True, g.SequenceEmpty(), body=body)
    g.result(g.ConcatFromSequence(parts, axis=axis), parts, g.SequenceLength(parts))
    assert_matches_runtime(g, *({"x": floats(4, 4, 4), "n": n} for n in (2, 4)), target=target)


def test_a_sequence_of_mixed_ranks_is_edited_at_positions_from_the_run(target):
    g = Graph()
    at, x = g.input("at", I64, []), g.input("x", F32, ["n", 2])
    first = g.SequenceConstruct(x, g.Reshape(x, [-1]), g.ReduceSum(x, keepdims=0))
    longer = g.SequenceInsert(first, g.Neg(x), at)
    g.result(longer, g.SequenceErase(first, at), g.SequenceAt(first, at))
    assert_matches_runtime(g, *({"x": floats(3, 2), "at": n} for n in range(-3, 3)), target=target)
    with pytest.raises(compiler.Error, match="past the end of the sequence"):
        build(g, target).run({"x": floats(3, 2), "at": 3})


@pytest.mark.parametrize("split", [None, 2, "given"])
def test_a_symbolic_axis_splits_into_a_sequence(split, target):
    g = Graph()
    x = g.input("x", F32, [2, "n", 3])
    lengths = g.input("lengths", I64, ["count"])
    parts = g.SplitToSequence(x, {None: "", 2: 2, "given": lengths}[split], axis=1)
    g.result(parts, g.ConcatFromSequence(parts, axis=1), g.SequenceAt(parts, -1))
    feeds = [{"x": floats(2, sum(n), 3), "lengths": I64(n)} for n in ([1, 4], [2, 0, 1, 1])]
    assert_matches_runtime(g, *feeds, target=target)


def test_a_mapped_body_keeps_the_models_opset(target):
    g = Graph()
    g.inputs.append(helper.make_tensor_sequence_value_info("xs", TensorProto.FLOAT, [None, None]))
    body = g.subgraph()
    body.output(body.ReduceMax(body.input("x", F32, [None, None]), [1]), "y", F32, [None, 1])
    g.result(g.SequenceMap("xs", body=body))
    assert_matches_runtime(g.model(18), {"xs": [floats(2, 3), floats(4, 1)]}, target=target)


def test_elements_that_differ_in_shape_do_not_stack():
    g = Graph()
    g.inputs.append(helper.make_tensor_sequence_value_info("xs", TensorProto.FLOAT, [None, None]))
    program = build(g.result(g.ConcatFromSequence("xs", axis=1, new_axis=1)))
    xs = [floats(2, 3), -floats(2, 3)]
    assert_same(program.run({"xs": xs}), [np.stack(xs, 1)])
    with pytest.raises(compiler.Error, match="differ in shape"):
        program.run({"xs": [floats(2, 3), floats(3, 2)]})


def test_an_optional_input_may_be_left_out(target):
    g = Graph()
    declared = helper.make_optional_type_proto(helper.make_tensor_type_proto(1, ["n", 2]))
    g.inputs.append(helper.make_value_info("x", declared))
    given = g.OptionalHasElement("x")
    y = choose(g, given, lambda b: b.Neg(b.OptionalGetElement("x")), lambda b: b.Identity([[7.0]]))
    program = build(g.result(y, g.Identity("x")), target)
    assert_same(program.run({"x": floats(3, 2)}), [-floats(3, 2), floats(3, 2)])
    for feed in ({}, {"x": None}):
        assert_same(program.run(feed), [F32([[7]]), None])


def test_axes_of_one_name_get_a_variant_without_broadcasts_and_may_still_differ(target):
    g = Graph()
    g.result(g.Add(g.input("x", F32, ["n", 2]), g.input("y", F32, ["n", 2])))
    (guard,) = [n.op for n in import_model(g.model()).graph.nodes if isinstance(n.op, p.If)]
    assert not any(isinstance(node.op, p.Broadcast) for node in guard.then.nodes)
    sizes = [(3, 3), (1, 3), (3, 1), (0, 0)]
    assert_matches_runtime(
        g, *({"x": floats(a, 2), "y": -floats(b, 2)} for a, b in sizes), target=target
    )
    with pytest.raises(compiler.Error, match="axis 0 of input 'y' is 2"):
        build(g, target).run({"x": floats(3, 2), "y": floats(2, 2)})


def test_axes_of_one_name_that_never_meet_get_no_variant():
    g = Graph()
    g.result(g.Concat(g.input("x", F32, ["n", 2]), g.input("y", F32, ["n", 2]), axis=0))
    assert count(g.model(), p.If) == 0


def test_a_body_that_never_runs_need_not_make_sense():
    g = Graph()
    x = g.input("x", F32, [0, 3])
    body, counter = loop_body(g)
    row = body.Gather(x, counter)
    body.result(body.Add(body.input("total", F32, [3]), row))
    body.output(body.Neg(row), "negated", F32, [3])
    g.result(*g.Loop(g.Gather(g.Shape(x), 0), True, floats(3), body=body, out=2))
    assert_matches_runtime(g, {"x": floats(0, 3)})


def test_a_carried_value_may_gain_an_axis_in_each_iteration():
    g = Graph()
    body, _ = loop_body(g)
    body.result(body.Unsqueeze(body.input("carried", F32, None), [0]))
    g.result(g.Loop(g.input("trips", I64, []), True, floats(2), body=body))
    assert_matches_runtime(g, *({"trips": n} for n in (0, 1, 3)))


def test_a_loop_whose_first_iteration_is_apart_may_end_on_its_counter():
    g = Graph()
    body = g.subgraph()
    body.result(body.Less(body.input("i", I64, []), 2))
    body.input("go", BOOL, [])
    body.result(body.Add(body.input("total", F32, None), g.input("x", F32, [2])))
    assert_matches_runtime(g.result(g.Loop("", True, 0.0, body=body)), {"x": floats(2)})


def test_a_rank_in_a_body_may_follow_from_the_sizes_outside_it():
    g = Graph()
    x = g.input("x", F32, ["n", "m"])
    body, _ = loop_body(g)
    is_column = body.Equal(body.dim(x, 1), [1])
    body.result(choose(body, is_column, lambda b: b.Squeeze(x, [1]), lambda b: b.Neg(x)))
    g.result(g.Loop(2, True, body=body))
    assert_matches_runtime(g, {"x": floats(3, 1)}, {"x": floats(2, 3)})


def test_a_rank_that_an_iteration_decides_must_be_the_declared_one():
    g = Graph()
    x = g.input("x", F32, ["n", 2])
    body, counter = loop_body(g)
    found = body.NonZero(body.Greater(body.Gather(x, counter), 0.0))
    body.output(body.Squeeze(found), "place", I64, [])
    g.result(g.Loop(g.Gather(g.Shape(x), 0), True, body=body))
    assert_matches_runtime(g, {"x": np.float32([[0, 1], [1, 0]])})
    with pytest.raises(compiler.Error, match="would not have its declared rank"):
        build(g).run({"x": np.float32([[1, 1]])})
